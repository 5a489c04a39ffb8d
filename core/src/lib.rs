//! The cluster as pure code: no I/O, clock, thread or randomness.

pub mod config;
pub mod limits;
pub mod refusal;
pub mod syntax;
pub mod units;
