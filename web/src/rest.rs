//! `muster rest`: takes each HTTP request's token and body, and sends its answer as it is made.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::http::request::Parts;
use axum::http::{Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use clap::Args;
use futures_util::{StreamExt, stream};
use hyper::body::Incoming;
use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_commands::rest::{Bearer, RestError, RestRequest};
use muster_proto::v1::TokenCheck;
use percent_encoding::percent_decode_str;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::gate::{AdmittedConnection, REQUESTS_PER_SECOND};
use crate::listener::{HttpListener, HttpService, TlsArgs};

/// The requests that are served at once. Others wait up to `TURN_TIME`.
static TURNS: Semaphore = Semaphore::const_new(32);
const TURN_TIME: Duration = Duration::from_secs(10);
const BODY_BYTES: usize = 16 << 20;
/// The time in which a client must send its body, and take each part of the answer.
const TRANSFER_TIME: Duration = Duration::from_secs(30);
const PART_BYTES: usize = 64 << 10;

#[derive(Args)]
pub struct RestArgs {
    /// The IP address and port, such as 127.0.0.1:6820. Any address but loopback needs TLS
    #[arg(long, value_name = "ADDRESS")]
    listen: SocketAddr,
    #[command(flatten)]
    tls: TlsArgs,
}

impl RestArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let Self { listen, tls } = self;
        if !tls.is_given() && !listen.ip().is_loopback() {
            return Err(Exit::error(format!(
                "{listen} is not loopback, so tokens would cross the network: give --tls-cert and --tls-key"
            )));
        }
        let listener = HttpListener::bind(listen, tls).await?;
        ClusterConnection::find()?;
        console::print(listener.url()? + "\n")?;
        listener.serve(RestService).await
    }
}

#[derive(Clone)]
struct RestService;

impl HttpService for RestService {
    async fn answer(
        &self,
        request: Request<Incoming>,
        connection: &AdmittedConnection,
    ) -> Response {
        let (status, body) = match serve(request, connection).await {
            Ok(body) => (StatusCode::OK, body),
            Err(error) => (
                StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
                error.body().into(),
            ),
        };
        let challenge =
            (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (
            status,
            challenge,
            [(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")],
            body,
        )
            .into_response()
    }
}

fn token(head: &Parts) -> Result<TokenCheck, RestError> {
    let value = |name| head.headers.get(name)?.to_str().ok();
    let token =
        value("x-slurm-user-token").or_else(|| value("authorization")?.strip_prefix("Bearer "));
    let token = token.ok_or_else(|| {
        RestError::unauthenticated("send a token of `scontrol token` in X-SLURM-USER-TOKEN")
    })?;
    Ok(TokenCheck {
        token: token.trim().into(),
        user: value("x-slurm-user-name").unwrap_or_default().into(),
    })
}

/// The body is read only once the token has been accepted.
async fn serve(
    request: Request<Incoming>,
    connection: &AdmittedConnection,
) -> Result<Body, RestError> {
    let busy = |cause: String| RestError::with_status(429, cause);
    if !connection.may_ask(Instant::now()) {
        return Err(busy(format!("an address may make {REQUESTS_PER_SECOND} requests a second")));
    }
    let (head, body) = request.into_parts();
    let (token, source) = (token(&head)?, connection.peer.to_string());
    let turn = timeout(TURN_TIME, TURNS.acquire()).await.ok().and_then(Result::ok);
    let turn = turn.ok_or_else(|| busy("too many requests are waiting".into()))?;
    // The turn goes with the work, which outlasts a client that hangs up.
    let (bearer, turn) =
        spawn_blocking(|| (Bearer::check(token, source), turn)).await.map_err(io::Error::from)?;
    let bearer = bearer?;
    let body = timeout(TRANSFER_TIME, to_bytes(Body::new(body), BODY_BYTES)).await;
    let body = body.map_err(|_| RestError::with_status(408, "the body came too slowly"))?;
    let body = body.map_err(|_| {
        RestError::with_status(413, format!("a body may have {} MiB", BODY_BYTES >> 20))
    })?;
    let request = RestRequest {
        method: head.method.to_string(),
        path: head
            .uri
            .path()
            .split('/')
            .map(|it| percent_decode_str(it).decode_utf8_lossy().into())
            .collect(),
        query: serde_urlencoded::from_str(head.uri.query().unwrap_or_default())
            .map_err(|cause| RestError::invalid(cause.to_string()))?,
        body: body.into(),
    };
    respond(bearer, request, turn).await
}

async fn respond(
    bearer: Bearer,
    request: RestRequest,
    turn: SemaphorePermit<'static>,
) -> Result<Body, RestError> {
    let (sender, mut parts) = mpsc::channel(1);
    let runtime = Handle::current();
    let mut served = spawn_blocking(move || {
        let _turn = turn;
        let mut part = String::new();
        let mut write = |text: &str| {
            part += text;
            match part.len() {
                ..PART_BYTES => Ok(()),
                _ => runtime
                    .block_on(sender.send_timeout(std::mem::take(&mut part), TRANSFER_TIME))
                    .map_err(io::Error::other),
            }
        };
        bearer.serve(&request, &mut write).map(|()| part)
    });
    let Some(first) = parts.recv().await else {
        return Ok((&mut served).await.map_err(io::Error::from)??.into());
    };
    // A failure from here on breaks the connection, so that no client takes a part for the whole.
    let last = async { served.await?.map_err(|error| io::Error::other(error.body())) };
    let later = stream::poll_fn(move |context| parts.poll_recv(context));
    Ok(Body::from_stream(stream::iter([first]).chain(later).map(Ok).chain(stream::once(last))))
}
