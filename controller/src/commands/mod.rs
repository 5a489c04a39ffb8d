//! Serves users' commands. Whatever may block is done here, before a command reaches the leader's
//! loop.
//!
//! A command goes from `relayed` to `execute`, which uses `hosts` and `owners`.

mod execute;
mod hosts;
mod owners;
mod relayed;
