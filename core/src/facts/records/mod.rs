//! The record of a job and of its run, and the table of live jobs.

pub(super) mod ended_row;
pub(super) mod interner;
pub(super) mod job;
pub(super) mod labels;
pub(super) mod live_jobs;
pub(super) mod live_unit;
pub(super) mod node_positions;
pub(super) mod payload;
pub(super) mod run;
pub(super) mod saved_jobs;
pub(super) mod sizes;
pub(super) mod sizing;
mod step_files;
mod used;
