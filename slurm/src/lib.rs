//! How Slurm writes things, and the types that they are read into. The crate does no I/O.
//!
//! [`syntax`] parses and formats single values, such as host lists, times, sizes, GRES, constraints
//! and file patterns. [`config`] reads the configuration files. [`associations`] holds the tree of
//! accounts. The other modules have the ids, units, limits and refusals that the commands, the
//! controllers and the agents share.

pub mod associations;
pub mod brief;
pub mod changes;
pub mod config;
pub mod cost;
pub mod curves;

pub mod error_numbers;
pub mod failure;
pub mod job_options;
pub mod limits;
pub mod lists;
pub mod network;
pub mod outline;
pub mod pmi;
pub mod power;
pub mod private_dirs;
pub mod private_texts;
pub mod recurrence;
pub mod refusal;
pub mod shape;
pub mod shrink;
pub mod syntax;
pub mod tasks;
pub mod tres;
pub mod units;
pub mod usage;
pub mod usage_period;
pub mod variables;
pub mod xid;
