//! Whether a job fits on a set of nodes, and how much of each node it would take. Nothing here ranks jobs.

pub(super) mod demand;
pub(super) mod obstacle;
pub(super) mod offer;
pub(super) mod place;
pub mod reserved;
pub(super) mod sharing;
pub mod sizing;
pub(super) mod topology;
