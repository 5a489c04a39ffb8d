//! A disk and a runtime that do the same thing every time for one seed.
//!
//! They need a current-thread tokio runtime with a paused clock. Code that runs on them must itself
//! avoid what tokio does at random: `select!` without `biased`, and `tokio::sync::watch` with more
//! than one waiter.

mod disk;
mod host;

pub use self::disk::MemoryDisk;
pub use self::host::{SimulatedProcess, SimulatedRuntime, spend};
