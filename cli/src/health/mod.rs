//! The commands that report on a running cluster and change nothing.

pub mod doctor;
pub mod status;
