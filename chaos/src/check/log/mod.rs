//! Audits a log with a small model of the cluster that shares no code with the core.
//!
//! `model` holds the state, which is made of the records in `job`, `accounts`, `ledger` and `mail_queue`.
//! `follow` applies each event to it, and calls the checks in the other modules. The resulting record of each
//! job is compared with what clients were told and with what ran.

mod accounts;
mod components;
mod credits;
mod erasure;
mod follow;
mod goodput;
mod gpus;
mod job;
mod ledger;
mod limits;
mod mail;
mod mail_queue;
mod model;
mod order;
mod partitions;
mod periods;
mod placement;
mod power;
mod programs;
mod queue;
mod steps;
mod survival;
mod trust;
mod undo;

pub use follow::audit;
pub use job::{LoggedAttempt, LoggedJob, LoggedStep, indexes};
pub(super) use mail_queue::mail_heading;
pub use model::LogModel;
pub(super) use periods::CpuSeconds;
pub use trust::NodeQuery;
