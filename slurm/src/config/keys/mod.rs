//! The tables of keys, one for each kind of line or file.
//!
//! `cluster`, `accounting`, `layout`, `priority`, `programs`, `scheduler` and `deferred` have the
//! cluster-wide keys of `slurm.conf`, and `unbuilt` the rest of Slurm's. `node` and `partition`
//! have its other lines. `cgroup`, `gres`, `job_container`, `plugstack`, `slurmdbd` and `topology`
//! read the files of those names.

mod accounting;
pub mod cgroup;
pub mod cluster;
pub mod containers;
pub mod deferred;
pub mod gres;
mod idle_gpus;
pub mod job_container;
pub mod job_programs;
mod launch;
pub mod layout;
mod losses;
pub mod lua;
pub mod node;
pub mod partition;
pub mod plugstack;
pub mod power;
mod priority;
pub mod programs;
mod scheduler;
pub mod slurmdbd;
mod suspects;
pub mod topology;
pub mod trust;
pub mod unbuilt;

use muster_proto::v1::Config;

/// Lists the cluster-wide keys and their values, sorted by name, as `scontrol show config` does.
pub fn describe(config: &Config) -> Vec<(&'static str, String)> {
    let mut shown = cluster::TABLE.describe(config);
    shown.extend(deferred::describe(config));
    shown.sort_by_key(|(name, _)| name.to_ascii_lowercase());
    shown
}
