//! `muster web`: the cluster in a browser, for the user who starts it.
//!
//! Pages are made here, from the queries that the commands use. The browser's script only fetches its
//! page again when the log has grown.

mod address;
mod chart;
mod frame;
mod gate;
mod pages;
mod parts;
mod site;
mod visit;

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use clap::Args;
use muster_audit::Source;
use muster_client::console;
use muster_client::console::Exit;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use self::address::{Address, Page, Param, Params};
use self::gate::Gate;
use self::site::Site;
use self::visit::Trouble;

/// Each open tab that is in sight takes one. More are refused.
static REQUESTS: Semaphore = Semaphore::const_new(32);

const ASSETS: [(&str, &str, &str); 2] = [
    ("/style.css", "text/css; charset=utf-8", include_str!("assets/style.css")),
    ("/live.js", "text/javascript; charset=utf-8", include_str!("assets/live.js")),
];

#[derive(Args)]
pub struct Web {
    #[command(flatten)]
    source: Source,
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long, short)]
    port: Option<u16>,
}

impl Web {
    pub async fn run(self) -> Result<(), Exit> {
        let (site, gate) = (Arc::new(Site::open(&self.source).await?), Arc::new(Gate::new()?));
        let port = self.port.unwrap_or(0);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener
            .map_err(|cause| Exit::error(format!("cannot listen on port {port}: {cause}")))?;
        let root = gate.root();
        console::print(format!("http://{}{root}\n", listener.local_addr()?))?;
        console::advise(
            "muster",
            "whoever has this address sees what you may see, until you press Ctrl-C",
        );
        let router = Router::new().nest(&root, routes().with_state(site));
        let router = router.layer(middleware::from_fn_with_state(gate, gate::guard));
        axum::serve(listener, router).await.map_err(Exit::error)
    }
}

fn routes() -> Router<Arc<Site>> {
    let router = Router::new().route("/news", get(news)).route("/verify", post(verify));
    let router = ASSETS.into_iter().fold(router, |router, (path, kind, text)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    });
    Page::ALL.into_iter().fold(router, |router, page| {
        let show = move |State(site), Query(params)| show(site, Address::new(page, params));
        router.route(&format!("/{}", page.path()), get(show))
    })
}

async fn show(site: Arc<Site>, address: Address) -> Response {
    apart(async move || {
        let (trouble, page) = frame::render(&site, &address).await;
        (status(trouble.as_ref()), Html(page.into_string())).into_response()
    })
    .await
}

/// Answers once the log has an event after an index, or after a few seconds without one.
async fn news(State(site): State<Arc<Site>>, Query(params): Query<Params>) -> Response {
    let after = params.get(&Param::After).and_then(|index| index.parse().ok()).unwrap_or(0);
    apart(async move || status(site.await_news(after).await.err().as_ref()).into_response()).await
}

async fn verify(State(site): State<Arc<Site>>) -> Redirect {
    site.verify();
    Redirect::to(Page::Audit.path())
}

fn status(trouble: Option<&Trouble>) -> StatusCode {
    match trouble {
        None => StatusCode::OK,
        Some(Trouble::Refused(_)) => StatusCode::BAD_REQUEST,
        Some(Trouble::Away(_)) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// On a thread of its own, since replaying a copy and drawing a page both block.
async fn apart(work: impl AsyncFnOnce() -> Response + Send + 'static) -> Response {
    let Ok(turn) = REQUESTS.try_acquire() else {
        return (StatusCode::TOO_MANY_REQUESTS, "Too many requests are waiting.\n").into_response();
    };
    let done = spawn_blocking(move || {
        let _turn = turn;
        muster_client::runtime().map(|runtime| runtime.block_on(work()))
    });
    match done.await {
        Ok(Ok(response)) => response,
        _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
