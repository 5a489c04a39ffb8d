//! The messages between an agent and a supervisor, and between the supervisors of a job and its steps.
//!
//! An upgraded agent adopts the supervisors of the last release, so no tag or framing may change.

pub mod ending;
pub mod fork_request;
pub mod orders;
pub mod socket;
