//! The controller daemon: the core, run on the replicated log.
//!
//! [`Controller`] is all of it but the process and the wire, which `daemon` adds. Time, disk,
//! network and randomness reach it through [`World`], the log's seams and the [`replica::Shelf`].

mod answer;
pub mod audit;
mod daemon;
pub mod data;
mod guard;
mod hosts;
mod leader;
mod meter;
mod names;
mod owners;
mod past;
mod payload;
mod peers;
mod pool;
mod read;
mod recall;
mod relayed;
pub mod replica;
mod selection;
mod service;
mod site;
#[cfg(test)]
mod tests;
mod turnstile;
mod upkeep;
mod usage;
mod wakeups;
mod watchers;

pub use daemon::{Options, run};
pub use guard::abort_on_panic;
pub use leader::Task;
pub use service::{Controller, Error, Space, Unavailable, World};
pub use site::{CANNOT_RUN, Call};
