//! The monitoring port: `/metrics` for Prometheus, and `/health`. Neither authenticates its caller,
//! so neither names a user or a job.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use muster_proto::v1::Health;
use muster_proto::v1::controller_status::Role;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::ControllerDaemon;
use crate::lock::lock;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
static SCRAPES: Semaphore = Semaphore::const_new(1);

pub(super) async fn serve(
    daemon: Arc<ControllerDaemon>,
    listener: TcpListener,
) -> std::io::Result<()> {
    let router = Router::new().route("/metrics", get(metrics)).route("/health", get(health));
    axum::serve(listener, router.with_state(daemon)).await
}

async fn metrics(
    State(daemon): State<Arc<ControllerDaemon>>,
) -> Result<impl IntoResponse, StatusCode> {
    let _turn = SCRAPES.acquire().await;
    let text = spawn_blocking(move || daemon.metrics()).await;
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text.or(Err(StatusCode::SERVICE_UNAVAILABLE))?))
}

async fn health(State(daemon): State<Arc<ControllerDaemon>>) -> impl IntoResponse {
    match daemon.problem() {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(problem) => (StatusCode::SERVICE_UNAVAILABLE, format!("{problem}\n")),
    }
}

impl ControllerDaemon {
    pub(super) fn health(&self) -> Health {
        let disk = nix::sys::statvfs::statvfs(&self.data).ok();
        Health {
            free_bytes: disk
                .as_ref()
                .map_or(0, |disk| disk.blocks_available() * disk.fragment_size()),
            disk_bytes: disk.as_ref().map_or(0, |disk| disk.blocks() * disk.fragment_size()),
            sync_us: self.controller.log.syncs().lately.as_micros() as u64,
            certificate_expires_ms: self.credentials.expires_ms(),
            daily_bytes: self.controller.platform.reserve.daily_bytes(),
        }
    }

    /// Whether this controller leads, or has lately heard from a controller that does.
    pub(super) fn has_leader(&self) -> bool {
        self.controller.status().role() == Role::Leader
            || lock(&self.controller.peers).answering().any(|(peer, _)| peer.role() == Role::Leader)
    }

    fn problem(&self) -> Option<&'static str> {
        let status = self.controller.status();
        let problems = [
            (status.stall.is_some(), "the leader's loop is stuck; run `muster doctor`"),
            (status.is_out_of_space(), "the disk is full"),
            (!self.has_leader(), "no controller leads"),
            (status.role() == Role::Learner, "it is copying the log, and has no vote yet"),
        ];
        problems.into_iter().find_map(|(holds, problem)| holds.then_some(problem))
    }
}
