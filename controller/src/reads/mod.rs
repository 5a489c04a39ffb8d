//! Serves users' queries on a running controller. `serve` takes each query in, and [`crate::query`]
//! works out most answers.

mod events;
mod hosts;
pub mod pages;
mod past;
mod receipts;
mod rehearsal;
mod serve;
mod tokens;
mod verify;
