//! The controller daemon: it runs the core on the replicated log, and answers reads.
//!
//! Its inputs are users' commands and queries, agents' reports, and committed log entries. Its
//! outputs are batches proposed to the log, replies, answers, and orders to agents.
//!
//! [`run`] is the whole daemon. [`Controller`] is all of it but the process and gRPC. Time, disk,
//! network and randomness reach a controller only through [`Platform`], the log's own interfaces
//! and [`replica::HistoryStore`], so the simulator runs the same code.
//!
//! A command passes from `daemon` through `commands` and `leader_loop` to `leader`, which decides
//! it. Once its batch is committed, `replica` applies it on every controller, and `agents` sends
//! the orders. A query passes from `daemon` through `reads` to `query`.
//!
//! A module imports only from the rows below its own:
//!
//! | Modules | Job |
//! |---|---|
//! | `daemon` | the process, its ports, and the real [`Platform`] |
//! | `upkeep` | what a controller does without being asked |
//! | `commands`, `reads`, `agents`, `site`, `undo`, `leader_loop` | the methods of [`Controller`], by subject |
//! | `controller`, [`data`] | the state that those methods share; work on a stopped controller's folder |
//! | `leader`, [`audit`] | the leader's state machine; reading and verifying a log's files |
//! | `query`, [`tree`] | answers from one snapshot; the Merkle tree of the log's events |
//! | [`replica`] | the committed state, the history index and checkpoints |
//! | `limiter` | limits on users' calls |
//! | `platform`, `error`, `payload`, `call_names`, `panic_guard`, `lock` | small shared parts |

mod agents;
pub mod audit;
mod call_names;
mod commands;
mod controller;
mod daemon;
pub mod data;
mod error;
mod leader;
mod leader_loop;
mod limiter;
mod lock;
mod panic_guard;
mod payload;
mod platform;
mod query;
mod reads;
pub mod replica;
mod site;
#[cfg(test)]
mod tests;
pub mod tree;
mod undo;
mod upkeep;

pub use controller::Controller;
pub use daemon::{ControllerOptions, run};
pub use error::{ControllerError, Unavailable};
pub use panic_guard::abort_on_panic;
pub use platform::{DiskSpace, LeaderWork, Platform, ProgramCall, WarmProgram};
pub use site::program::CANNOT_RUN;
