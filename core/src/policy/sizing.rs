//! The time, memory and CPUs that a job gets in each of its partitions, from their defaults and limits.

use muster_proto::v1::memory::Per;
use muster_proto::v1::{Config, JobSpec, Memory, PartitionConfig, Sizing};
use muster_slurm::units::{Minutes, Uid};

use super::limits::Limits;
use crate::state::{Partition, State};

/// What the job's own fields say.
pub fn of(spec: &JobSpec) -> Sizing {
    let asked = spec.resources.as_ref();
    Sizing {
        time_limit_minutes: spec.time_limit_minutes,
        memory: asked.and_then(|asked| asked.memory),
        cpus_per_task: asked.and_then(|asked| asked.cpus_per_task),
        min_cpus_per_node: asked.and_then(|asked| asked.min_cpus_per_node),
        cpus_per_gpu: asked.and_then(|asked| asked.cpus_per_gpu),
    }
}

pub fn put(spec: &mut JobSpec, sizing: Sizing) {
    let asked = spec.resources.get_or_insert_default();
    spec.time_limit_minutes = sizing.time_limit_minutes;
    asked.memory = sizing.memory;
    asked.cpus_per_task = sizing.cpus_per_task;
    asked.min_cpus_per_node = sizing.min_cpus_per_node;
    asked.cpus_per_gpu = sizing.cpus_per_gpu;
}

pub fn in_partition(spec: &JobSpec, partition: &str) -> Sizing {
    let own = spec.sizings.iter().zip(&spec.partitions).find(|(_, name)| *name == partition);
    own.map_or_else(|| of(spec), |(sizing, _)| *sizing)
}

/// Takes the job back to what its owner asked for.
pub fn restore(spec: &mut JobSpec) {
    spec.sizings.clear();
    if let Some(asked) = spec.asked.take() {
        put(spec, asked);
    }
}

/// Makes a value that somebody has set hold in every partition, in place of any default.
pub fn fix(spec: &mut JobSpec, copy: fn(&mut Sizing, Sizing)) {
    let own = of(spec);
    spec.asked.iter_mut().chain(&mut spec.sizings).for_each(|sizing| copy(sizing, own));
}

/// Fills in a job that is as its owner asked for it. `partitions` are its own, and at least one.
pub fn fill(state: &State, owner: Uid, partitions: &[&Partition], spec: &mut JobSpec) {
    let asked = of(spec);
    let sizings = partitions.iter().map(|partition| {
        let time = asked.time_limit_minutes;
        let time = time.unwrap_or_else(|| default_time(state, owner, spec, &partition.config).0);
        with_memory(state, partition, Sizing { time_limit_minutes: Some(time), ..asked })
    });
    let sizings = Vec::from_iter(sizings);
    put(spec, sizings[0]);
    spec.asked = sizings.iter().any(|sizing| *sizing != asked).then_some(asked);
    if sizings.iter().any(|sizing| *sizing != sizings[0]) {
        spec.sizings = sizings;
    }
}

/// Whether its owner gave it no time limit.
pub fn is_untimed(spec: &JobSpec) -> bool {
    spec.asked.is_some_and(|asked| asked.time_limit_minutes.is_none())
}

/// Whether its time limit is only a ceiling, which is cut as it starts to what its deadline leaves.
pub fn yields_to_deadline(spec: &JobSpec, partition: &PartitionConfig) -> bool {
    spec.deadline_ms.is_some()
        && (is_untimed(spec) && partition.default_time_minutes.is_none()
            || time_limit(spec, partition) == Minutes::UNLIMITED)
}

/// How long before its deadline it has to start.
pub fn least_time(spec: &JobSpec, partition: &PartitionConfig) -> Minutes {
    if yields_to_deadline(spec, partition) { Minutes(1) } else { time_limit(spec, partition) }
}

fn time_limit(spec: &JobSpec, partition: &PartitionConfig) -> Minutes {
    Minutes(in_partition(spec, &partition.name).time_limit_minutes())
}

/// `MaxMemPerCPU` or `MaxMemPerNode`.
pub fn max_memory(config: &Config, partition: &PartitionConfig) -> Option<Memory> {
    partition.max_memory.or(config.max_memory).filter(|max| max.mib > 0)
}

fn default_time(state: &State, owner: Uid, spec: &JobSpec, partition: &PartitionConfig) -> Minutes {
    let limits = Limits::new(state, owner, spec, partition);
    let longest = || Minutes(partition.max_time_minutes).min(limits.group_wall());
    partition.default_time_minutes.map_or_else(longest, Minutes).min(limits.max_wall())
}

/// Under a limit per CPU, a job that wants more memory is given more CPUs.
fn with_memory(state: &State, partition: &Partition, mut sizing: Sizing) -> Sizing {
    let default = partition.config.default_memory.or(state.config().default_memory);
    let memory = *sizing.memory.get_or_insert(default.unwrap_or_default());
    let max = max_memory(state.config(), &partition.config);
    let Some(max) = max.filter(|max| max.per() == Per::Cpu) else { return sizing };
    // A job that takes all memory gets still more CPUs on a larger node, as it is placed.
    let sizes = partition.nodes.iter().map(|node| state.layout().capacity(*node).memory.0);
    let (per, mib) = match memory.mib {
        0 => (Per::Node, sizes.min().unwrap_or(0)),
        mib => (memory.per(), mib),
    };
    let multiple = u32::try_from(mib.div_ceil(max.mib)).unwrap_or(u32::MAX);
    match per {
        _ if multiple <= 1 => {}
        Per::Node => sizing.min_cpus_per_node = sizing.min_cpus_per_node.max(Some(multiple)),
        Per::Gpu => sizing.cpus_per_gpu = sizing.cpus_per_gpu.max(Some(multiple)),
        Per::Cpu => {
            sizing.cpus_per_task = Some(sizing.cpus_per_task.unwrap_or(1).saturating_mul(multiple));
            sizing.memory = Some(Memory { mib: mib.div_ceil(multiple.into()), ..memory });
        }
    }
    sizing
}
