//! The error for an event that cannot be applied, and helpers that read an event's required fields.

use muster_proto::v1;
use muster_proto::v1::{AttemptId, UnitId};
use muster_slurm::units::{Attempt, JobId, Unit};

use crate::facts::format::FORMAT_VERSION;
use crate::facts::records::payload::PayloadNames;

/// An event that cannot be applied. The caller must stop, since skipping an event would make its
/// state diverge.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum ApplyError {
    #[error("the log has format {0}, and this build reads formats up to {FORMAT_VERSION}")]
    NewerFormat(u32),
    #[error("an event lacks its {0}")]
    Incomplete(&'static str),
    #[error("an event does not fit the state of job {0}")]
    Illegal(JobId),
    #[error("a period cannot be closed: {0}")]
    Unclosable(&'static str),
}

pub(super) type Result<T> = std::result::Result<T, ApplyError>;

pub(crate) fn need<T>(field: Option<T>, name: &'static str) -> Result<T> {
    field.ok_or(ApplyError::Incomplete(name))
}

pub(super) fn attempt(id: Option<AttemptId>) -> Result<Attempt> {
    need(id, "attempt").map(Attempt::from)
}

pub(super) fn unit(id: Option<UnitId>) -> Result<Unit> {
    need(id, "unit").map(Unit::from)
}

pub(super) fn payload(names: Option<&v1::PayloadNames>) -> Result<PayloadNames> {
    need(names.and_then(|names| names.try_into().ok()), "payload")
}
