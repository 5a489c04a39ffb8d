//! The cluster as pure code: no I/O, clock, thread or randomness.
//!
//! [`decide`], [`schedule`] and [`policy`] hold the policy and yield events; [`state`] folds them; [`view`] shows
//! the result.

pub mod access;
pub mod attendance;
pub mod audit;
pub mod decide;
pub mod filter;
pub mod focus;
pub mod mail;
#[cfg(feature = "planted-faults")]
mod planted;
pub mod policy;
pub mod quota;
pub mod recent;
pub mod report;
pub mod schedule;
pub mod state;
pub mod view;
pub mod whatif;
