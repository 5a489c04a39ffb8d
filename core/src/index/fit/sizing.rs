//! Reads the time and memory that a job was given in each of its partitions. `policy::sizing` chooses them.

use muster_proto::v1::{Config, JobSpec, Memory, PartitionConfig, Sizing};
use muster_slurm::units::Minutes;

use crate::facts::sizing_of;

pub fn in_partition(spec: &JobSpec, partition: &str) -> Sizing {
    let own = spec.sizings.iter().zip(&spec.partitions).find(|(_, name)| *name == partition);
    own.map_or_else(|| sizing_of(spec), |(sizing, _)| *sizing)
}

/// Whether the job's owner gave no time limit.
pub fn is_untimed(spec: &JobSpec) -> bool {
    spec.asked.is_some_and(|asked| asked.time_limit_minutes.is_none())
}

/// Whether the job's time limit is only a ceiling, which is cut at the start to the time left
/// before the deadline.
pub fn yields_to_deadline(spec: &JobSpec, partition: &PartitionConfig) -> bool {
    spec.deadline_ms.is_some()
        && (is_untimed(spec) && partition.default_time_minutes.is_none()
            || time_limit(spec, partition) == Minutes::UNLIMITED)
}

/// How long before its deadline the job has to start.
pub fn least_time(spec: &JobSpec, partition: &PartitionConfig) -> Minutes {
    match time_min(spec) {
        Some(least) => least.min(time_limit(spec, partition)),
        None if yields_to_deadline(spec, partition) => Minutes(1),
        None => time_limit(spec, partition),
    }
}

/// `--time-min`. The components of a heterogeneous job keep their whole limits.
pub fn time_min(spec: &JobSpec) -> Option<Minutes> {
    spec.least_minutes.filter(|_| spec.component.is_none()).map(Minutes)
}

fn time_limit(spec: &JobSpec, partition: &PartitionConfig) -> Minutes {
    Minutes(in_partition(spec, &partition.name).time_limit_minutes())
}

/// `MaxMemPerCPU` or `MaxMemPerNode`.
pub fn max_memory(config: &Config, partition: &PartitionConfig) -> Option<Memory> {
    partition.max_memory.or(config.max_memory).filter(|max| max.mib > 0)
}
