//! The witness protocol over HTTP, and the announcement of an alarm.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::http::{Method, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use jiff::Timestamp;
use muster_audit::PROGRAM_NAME;
use muster_client::console;
use muster_tlog::witness::{ADD_CHECKPOINT, ConsistencyProof, Objection, SIZE_MEDIA_TYPE};
use tokio::process::Command;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::cosigner::{Alarm, Cosigner, Verdict};
use crate::gate::AdmittedConnection;
use crate::listener::HttpService;

const BODY_BYTES: usize = 64 << 10;
const BODY_TIME: Duration = Duration::from_secs(10);
const ALARM_PROGRAM_TIME: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct WitnessService {
    pub cosigner: Arc<Mutex<Cosigner>>,
    pub alarm_program: Option<PathBuf>,
}

type HttpError = (StatusCode, String);

fn http_error(status: StatusCode, cause: impl std::fmt::Display) -> HttpError {
    (status, format!("{cause}\n"))
}

impl HttpService for WitnessService {
    async fn answer(&self, request: Request<Incoming>, from: &AdmittedConnection) -> Response {
        match read_proof(request, from).await {
            Ok(proof) => self.judge(proof).await.map_or_else(failure, respond),
            Err(error) => error.into_response(),
        }
    }
}

impl WitnessService {
    async fn judge(&self, proof: ConsistencyProof) -> io::Result<Verdict> {
        let Self { cosigner, alarm_program } = self.clone();
        // This task goes on if the client hangs up, so no alarm is lost.
        let judged = spawn_blocking(move || {
            let mut cosigner = cosigner.lock().unwrap_or_else(PoisonError::into_inner);
            let (verdict, alarm) = cosigner.add_checkpoint(proof, Timestamp::now())?;
            if let Some(alarm) = alarm {
                tokio::spawn(announce(alarm, alarm_program));
            }
            Ok(verdict)
        });
        judged.await?
    }
}

async fn read_proof(
    request: Request<Incoming>,
    from: &AdmittedConnection,
) -> Result<ConsistencyProof, HttpError> {
    if !from.may_ask(Instant::now()) {
        return Err(http_error(StatusCode::TOO_MANY_REQUESTS, "this address asks too often"));
    }
    if request.uri().path().rsplit('/').next() != Some(ADD_CHECKPOINT) {
        return Err(http_error(StatusCode::NOT_FOUND, "a witness serves only /add-checkpoint"));
    }
    if request.method() != Method::POST {
        return Err(http_error(StatusCode::METHOD_NOT_ALLOWED, "use POST"));
    }
    let body = timeout(BODY_TIME, to_bytes(Body::new(request.into_body()), BODY_BYTES))
        .await
        .map_err(|_| http_error(StatusCode::REQUEST_TIMEOUT, "the body came too slowly"))?
        .map_err(|_| http_error(StatusCode::PAYLOAD_TOO_LARGE, "a body may have 64 KiB"))?;
    let text = str::from_utf8(&body).map_err(|cause| http_error(StatusCode::BAD_REQUEST, cause))?;
    text.parse().map_err(|cause| http_error(StatusCode::BAD_REQUEST, cause))
}

fn respond(verdict: Verdict) -> Response {
    let error = match verdict {
        Verdict::Cosigned(signature) => return signature.to_string().into_response(),
        Verdict::UnknownLog => {
            http_error(StatusCode::NOT_FOUND, "the witness lacks this log's key")
        }
        Verdict::Unsigned(cause) => http_error(StatusCode::FORBIDDEN, cause),
        Verdict::Refused {
            objection: Objection::OtherOldSize | Objection::OtherRoot,
            seen_size,
        } => {
            let media_type = [(header::CONTENT_TYPE, SIZE_MEDIA_TYPE)];
            return (StatusCode::CONFLICT, media_type, format!("{seen_size}\n")).into_response();
        }
        Verdict::Refused { objection: Objection::Shrunk, .. } => {
            http_error(StatusCode::BAD_REQUEST, "the old size is above the checkpoint's")
        }
        Verdict::Refused { objection: Objection::NotExtended, .. } => http_error(
            StatusCode::UNPROCESSABLE_ENTITY,
            "the proof does not lead from the tree that the witness has cosigned",
        ),
    };
    error.into_response()
}

fn failure(cause: io::Error) -> Response {
    console::notice(PROGRAM_NAME, format_args!("error: {cause}"));
    http_error(StatusCode::INTERNAL_SERVER_ERROR, "the witness cannot use its folder")
        .into_response()
}

async fn announce(alarm: Alarm, program: Option<PathBuf>) {
    let Alarm { summary, report } = alarm;
    console::notice(PROGRAM_NAME, format_args!("ALARM: {summary}; see {}", report.display()));
    let Some(program) = program else { return };
    let run = async {
        let mut command = Command::new(&program);
        command.stdin(File::open(&report)?).kill_on_drop(true);
        let status = timeout(ALARM_PROGRAM_TIME, command.status()).await??;
        status.success().then_some(()).ok_or_else(|| io::Error::other(status.to_string()))
    };
    if let Err(cause) = run.await {
        console::notice(PROGRAM_NAME, format_args!("error: {}: {cause}", program.display()));
    }
}
