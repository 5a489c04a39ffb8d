//! Reads and proves a Muster log, either on a live cluster or from a copy of one controller's files.
//!
//! Each `...Args` type is one `muster` command: clap fills it in, and its `run` prints the result and
//! returns the exit status. Every command but `log erase`, `logs`, `retry` and `undo` reads through a
//! [`LogSource`], which is the `--from` option.
//!
//! The dashboard keeps an [`OpenLog`] instead, and shares [`describe`] and [`WhyReport`]
//! with the commands, so both use the same sentences.

mod attempts;
mod consent;
mod credit;
pub mod describe;
pub mod describe_changes;
mod erase;
mod fairness;
mod job_id;
pub mod log_time;
mod open_log;
mod output;
mod period;
mod postmortem;
mod progress;
mod proofs;
mod retry;
mod show;
mod source;
mod statement;
pub mod suspects;
mod undo;
mod verify;
mod wait;
mod whatif;
mod why;

pub use attempts::attempts_query;
pub use credit::CreditArgs;
pub use erase::LogEraseArgs;
pub use fairness::LogOverridesArgs;
pub use job_id::{events_of_jobs, parse_job_id};
pub use open_log::OpenLog;
pub use output::LogsArgs;
pub use period::PeriodCommand;
pub use progress::TerminalProgress;
pub use proofs::{LogCheckpointArgs, ReceiptArgs, print_log_key, read_key};
pub use retry::RetryArgs;
pub use show::LogShowArgs;
pub use source::{LogSource, past_the_end, read_events};
pub use statement::StatementArgs;
pub use undo::UndoArgs;
pub use verify::{LogHeadArgs, LogVerifyArgs, VerificationReport, unsigned_head};
pub use wait::WaitArgs;
pub use whatif::WhatifArgs;
pub use why::{WhyArgs, WhyReport};

/// The name with which these commands begin their messages.
pub const PROGRAM_NAME: &str = "muster";
