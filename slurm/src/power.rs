//! The settings of power saving with their defaults filled in, and the node states that they name.

use std::time::Duration;

use muster_proto::v1::{Config, PowerSaving, PowerTimes};

/// `SuspendTime=INFINITE`.
pub const NEVER: u32 = u32::MAX;
pub const SUSPEND_TIMEOUT_S: u32 = 30;
pub const RESUME_TIMEOUT_S: u32 = 60;
/// Nodes a minute.
pub const RESUME_RATE: u32 = 300;
pub const SUSPEND_RATE: u32 = 60;
/// The part of its `RealMemory` that a cloud node must have, unless `node_reg_mem_percent` is given.
pub const CLOUD_MEMORY_PERCENT: u32 = 90;

/// What `SuspendExcStates` may name. No node here is in the last two.
pub const KEPT_STATES: [&str; 12] = [
    "CLOUD",
    "DOWN",
    "DRAIN",
    "DYNAMIC_NORM",
    "FAIL",
    "INVALID_REG",
    "MAINTENANCE",
    "NOT_RESPONDING",
    "PLANNED",
    "RESERVED",
    "DYNAMIC_FUTURE",
    "PERFCTRS",
];

/// The settings, if nodes can be powered down and up.
pub fn saving(config: &Config) -> Option<&PowerSaving> {
    let has_programs = |power: &&PowerSaving| {
        !power.resume_program.is_empty() && !power.suspend_program.is_empty()
    };
    config.power.as_ref().filter(has_programs)
}

/// The times that hold for one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeTimes {
    /// For how long the node may be idle before it is powered down. `None` is for ever.
    pub idle: Option<Duration>,
    pub suspend_timeout: Duration,
    pub resume_timeout: Duration,
}

impl NodeTimes {
    /// `of_partitions` has the longest of each time that the node's partitions give.
    pub fn new(cluster: PowerTimes, of_partitions: PowerTimes) -> Self {
        let seconds = |pick: fn(PowerTimes) -> Option<u32>, default: u32| {
            pick(of_partitions).or(pick(cluster)).unwrap_or(default)
        };
        let duration = |seconds: u32| Duration::from_secs(seconds.into());
        Self {
            idle: Some(seconds(|it| it.idle_s, NEVER)).filter(|it| *it != NEVER).map(duration),
            suspend_timeout: duration(seconds(|it| it.suspend_timeout_s, SUSPEND_TIMEOUT_S)),
            resume_timeout: duration(seconds(|it| it.resume_timeout_s, RESUME_TIMEOUT_S)),
        }
    }
}

/// The longer of each time.
pub fn longest(one: PowerTimes, other: PowerTimes) -> PowerTimes {
    PowerTimes {
        idle_s: one.idle_s.max(other.idle_s),
        suspend_timeout_s: one.suspend_timeout_s.max(other.suspend_timeout_s),
        resume_timeout_s: one.resume_timeout_s.max(other.resume_timeout_s),
        powers_down_on_idle: false,
    }
}

/// Whether the configuration names a program that changes the cluster through `scontrol`, for which
/// `SlurmUser` needs an administrator's rights.
pub fn has_administrative_programs(config: &Config) -> bool {
    let of_jobs = config.job_programs.as_ref();
    saving(config).is_some()
        || config.power.as_ref().is_some_and(|power| power.reboots_from_controller)
        || of_jobs.is_some_and(|it| !it.prologs.is_empty() || !it.epilogs.is_empty())
}
