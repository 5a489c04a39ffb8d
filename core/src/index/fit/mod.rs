//! Whether a job fits on a set of nodes, and how much of each node it would take. Nothing here ranks jobs.

pub(super) mod arrange;
pub(super) mod avoid;
pub(super) mod cores;
pub(super) mod deal;
pub(super) mod demand;
mod divide;
mod fill;
pub(super) mod kept;
pub(super) mod obstacle;
pub(super) mod offer;
pub(super) mod place;
pub(super) mod reach;
pub mod reserved;
pub(super) mod sharing;
pub(super) mod size_limits;
pub mod sizing;
pub(super) mod sockets;
pub(super) mod topology;
