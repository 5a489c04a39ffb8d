//! The controller daemon: the core, run on the replicated log.
//!
//! [`Controller`] is all of it but the process and the wire, which `daemon` adds. Time, disk,
//! network and randomness reach it through [`World`], the log's seams and the [`replica::Shelf`].

mod answer;
pub mod audit;
mod daemon;
pub mod data;
mod hosts;
mod leader;
mod meter;
mod names;
mod owners;
mod past;
mod payload;
mod peers;
mod read;
mod recall;
pub mod replica;
mod service;
mod site;
mod turnstile;
mod upkeep;
mod usage;
mod watchers;

pub use daemon::{Options, run};
pub use service::{Controller, Error, Unavailable, World};
pub use site::{CANNOT_RUN, Call};
