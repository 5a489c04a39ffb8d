//! How Slurm writes things: host lists, times, sizes, GRES, constraints, file patterns and its configuration
//! files, with the ids, units and limits that they are read into.

pub mod config;
pub mod cost;
pub mod directory;
pub mod limits;
pub mod lists;
pub mod refusal;
pub mod syntax;
pub mod tasks;
pub mod tres;
pub mod units;
pub mod usage;
pub mod variables;
