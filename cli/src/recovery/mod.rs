//! The commands that back up the log, and bring a cluster back after a controller's files are lost.

pub mod backup;
pub mod repair;
pub mod restore;
