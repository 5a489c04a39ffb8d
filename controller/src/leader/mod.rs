//! The leader's state machine, [`state::LeaderState`]. Each round is `begin`, any number of inputs,
//! then `finish`, which returns the batch to propose and the replies that wait for its commit.
//! [`crate::leader_loop`] does the I/O.

mod attachment_store;
mod commands;
pub mod handle;
mod power;
mod record;
mod refusal_log;
pub mod round;
mod scheduling;
mod sessions;
pub mod state;
pub mod stats;
mod withhold;
