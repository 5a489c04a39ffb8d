//! The node daemon: it relays commands and runs jobs under supervisors.
//!
//! `node` and `leader` decide, and do no I/O. `session`, `host` and `link` carry their decisions out.
//! `relay` serves the host's commands, and `steps` joins them to the supervisors of their steps.

mod cgroup;
mod controllers;
mod daemon;
mod equipment;
mod gpu;
mod health;
mod host;
pub mod leader;
pub mod lease;
pub mod link;
mod machine;
pub mod node;
mod process;
mod relay;
mod renewal;
mod room;
mod roster;
mod session;
mod spool;
mod steps;
mod supervisor;
mod topology;

pub use cgroup::unenforced;
pub use daemon::{Options, end_all, run};
pub use supervisor::supervise;
