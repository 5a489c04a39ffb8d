//! Why a request gets no answer, and why a controller stops.

use std::io;
use std::sync::Arc;

use muster_proto::v1::{Refusal, Reply, reply};

/// This controller does not lead, or stopped leading before it could answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unavailable;

/// Why a controller stopped.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ControllerError {
    #[error(transparent)]
    Log(#[from] muster_raft::Error),
    #[error("cannot read what is stored: {0}")]
    Storage(Arc<io::Error>),
    #[error("the state at log entry {0} differs from that of the other controllers")]
    Diverged(u64),
    #[error("{0} met a bug that is no one job's")]
    Panicked(String),
}

/// Why a command or a query was not carried out.
pub enum RequestError {
    Refused(Refusal),
    Storage(io::Error),
    Unavailable,
}

impl From<Refusal> for RequestError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for RequestError {
    fn from(error: io::Error) -> Self {
        Self::Storage(error)
    }
}

pub(crate) fn refused(refusal: Refusal) -> Reply {
    Reply { result: Some(reply::Result::Refused(refusal)) }
}
