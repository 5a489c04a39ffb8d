//! The node daemon: it relays commands to the leader, and runs jobs under supervisors.
//!
//! Its inputs are the commands on the host's Unix socket and the leader's orders. Its outputs are
//! the relayed calls, the jobs' processes and the reports of how they ended. [`run`] starts it, and
//! [`supervise`] is the entry point of each supervisor process.
//!
//! A command passes from `relay` through `link` to the leader, or through `steps` to a step's
//! supervisor. A launch order reaches `session`, `node` decides on it without I/O, and `units`
//! starts a `supervisor`. The supervisor records the outcome in the `spool`, from where `units`,
//! `node` and `session` report it.

mod blocking;
mod cgroup;
mod daemon;
mod gpu;
mod hardware;
pub mod link;
mod machine;
pub mod node;
mod relay;
mod session;
mod spool;
mod steps;
mod supervisor;
mod units;

pub use cgroup::unenforced;
pub use daemon::{AgentOptions, end_all, run};
pub use supervisor::{SUPERVISOR_NAME, supervise};
