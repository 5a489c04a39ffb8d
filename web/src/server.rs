//! The HTTP server: its routes, and the threads on which pages are rendered.

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use clap::Args;
use muster_audit::LogSource;
use muster_client::console;
use muster_client::console::Exit;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::access::TokenGuard;
use crate::dashboard::Dashboard;
use crate::request::PageError;
use crate::url::{DashboardPage, PageUrl, UrlParam, UrlParams};
use crate::{access, layout};

/// Limits the requests in progress. Each visible browser tab holds one permit, and further requests are
/// refused.
static REQUESTS: Semaphore = Semaphore::const_new(32);

const ASSETS: [(&str, &str, &str); 2] = [
    ("/style.css", "text/css; charset=utf-8", include_str!("assets/style.css")),
    ("/live.js", "text/javascript; charset=utf-8", include_str!("assets/live.js")),
];

#[derive(Args)]
pub struct WebArgs {
    #[command(flatten)]
    source: LogSource,
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long, short)]
    port: Option<u16>,
}

impl WebArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let dashboard = Arc::new(Dashboard::open(&self.source)?);
        let token_guard = Arc::new(TokenGuard::new()?);
        let port = self.port.unwrap_or(0);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener
            .map_err(|cause| Exit::error(format!("cannot listen on port {port}: {cause}")))?;
        let root = token_guard.root();
        console::print(format!("http://{}{root}\n", listener.local_addr()?))?;
        console::advise(
            "muster",
            "whoever has this address sees what you may see, until you press Ctrl-C",
        );
        let router = Router::new().nest(&root, routes().with_state(dashboard));
        let router = router.layer(middleware::from_fn_with_state(token_guard, access::guard));
        axum::serve(listener, router).await.map_err(Exit::error)
    }
}

fn routes() -> Router<Arc<Dashboard>> {
    let router = Router::new().route("/news", get(news)).route("/verify", post(verify));
    let router = ASSETS.into_iter().fold(router, |router, (path, kind, text)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    });
    DashboardPage::ALL.into_iter().fold(router, |router, page| {
        let show =
            move |State(dashboard), Query(params)| show(dashboard, PageUrl::new(page, params));
        router.route(&format!("/{}", page.path()), get(show))
    })
}

async fn show(dashboard: Arc<Dashboard>, url: PageUrl) -> Response {
    on_blocking_thread(async move || {
        let (error, page) = layout::render(&dashboard, &url).await;
        (status(error.as_ref()), Html(page.into_string())).into_response()
    })
    .await
}

/// Answers once the log has an event after an index, or after a few seconds without one.
async fn news(
    State(dashboard): State<Arc<Dashboard>>,
    Query(params): Query<UrlParams>,
) -> Response {
    let after = params.get(&UrlParam::After).and_then(|index| index.parse().ok()).unwrap_or(0);
    on_blocking_thread(async move || {
        status(dashboard.await_events_after(after).await.err().as_ref()).into_response()
    })
    .await
}

async fn verify(
    State(dashboard): State<Arc<Dashboard>>,
    Query(params): Query<UrlParams>,
) -> Redirect {
    dashboard.verify();
    Redirect::to(&PageUrl::new(DashboardPage::Audit, params).to_string())
}

fn status(error: Option<&PageError>) -> StatusCode {
    match error {
        None => StatusCode::OK,
        Some(PageError::Refused(_)) => StatusCode::BAD_REQUEST,
        Some(PageError::Unavailable(_)) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// Runs `work` on a thread of its own, since replaying a copy and drawing a page both block.
async fn on_blocking_thread(work: impl AsyncFnOnce() -> Response + Send + 'static) -> Response {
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
