//! Calls a Muster cluster through the agent on this host, and waits out restarts and elections.
//!
//! The inputs are the commands and queries of `muster_proto`, and the outputs are their replies and
//! answers.
//!
//! 1. Open a [`ClusterConnection`], or a [`BlockingClient`] in a program that is not async. With a
//!    [`HistoricalSource`], the same reads are answered for a past moment or from a copied log.
//! 2. Call `execute` and `read` on it.
//! 3. To follow something over time, make a [`JobWatch`], an [`EventStream`] or a [`StepStream`]
//!    from the connection.
//! 4. End the program with [`console::finish`], which prints any error and gives the exit status.

mod blocking;
mod connection;
pub mod console;
mod defaults;
mod error;
mod events;
mod historical;
pub mod keep_alive;
mod keep_alive_process;
mod plain_call;
mod prologs;
mod socket;
mod step_stream;
#[cfg(test)]
mod tests;
pub mod visible;
mod watch;

pub use blocking::{BlockingClient, block_on, runtime};
pub use connection::{AgentStub, ClusterConnection};
pub use defaults::{DEFAULT_CONF, DEFAULT_SOCKET};
pub use error::{Error, OutageCause};
pub use events::{EventStream, STILL_WAITING};
pub use historical::{HistoricalSource, LogCopyMoment, now};
pub use keep_alive_process::KeepAliveProcess;
pub use prologs::await_prologs;
pub use step_stream::{StepStream, StepStreamEvent};
pub use watch::{JobWatch, JobWatchError};
