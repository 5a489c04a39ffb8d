//! The controller daemon: the core, run on the replicated log.
//!
//! [`Controller`] is all of it but the process and the wire, which `daemon` and `grpc` add. Time, disk,
//! network and randomness reach it through [`World`], the log's seams and the [`replica::Shelf`].

mod address;
mod answer;
pub mod audit;
mod daemon;
mod grpc;
mod leader;
mod meter;
mod names;
mod peers;
mod read;
mod recall;
pub mod replica;
mod service;
mod site;
mod turnstile;
mod upkeep;
mod usage;

pub use address::Address;
pub use daemon::{Options, found, repair, run};
pub use service::{Controller, Error, Unavailable, World};
pub use site::Call;
