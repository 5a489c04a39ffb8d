//! Chooses the time, memory and CPUs that a job gets in each of its partitions, from their defaults
//! and limits.

use muster_proto::v1::memory::Per;
use muster_proto::v1::{JobSpec, Memory, PartitionConfig, Sizing};
use muster_slurm::units::{Minutes, Uid};

use super::limits::JobLimits;
use crate::facts::{set_sizing, sizing_of};
use crate::index::Partition;
pub use crate::index::sizing::{in_partition, is_untimed, max_memory, yields_to_deadline};
use crate::state::State;

/// Removes the partitions' defaults from the job, leaving what its owner asked for.
pub fn restore(spec: &mut JobSpec) {
    spec.sizings.clear();
    if let Some(asked) = spec.asked.take() {
        set_sizing(spec, asked);
    }
}

/// Makes a value that was just set apply in every partition, in place of any default. `copy` copies
/// that one field.
pub fn fix(spec: &mut JobSpec, copy: fn(&mut Sizing, Sizing)) {
    let own = sizing_of(spec);
    spec.asked.iter_mut().chain(&mut spec.sizings).for_each(|sizing| copy(sizing, own));
}

/// Fills in the defaults. `spec` must be as its owner asked for it, and `partitions` must be the
/// job's and not empty.
pub fn fill(state: &State, owner: Uid, partitions: &[&Partition], spec: &mut JobSpec) {
    let asked = sizing_of(spec);
    let sizings = partitions.iter().map(|partition| {
        let time = asked.time_limit_minutes;
        let time = time.unwrap_or_else(|| default_time(state, owner, spec, &partition.config).0);
        let mut sizing = Sizing { time_limit_minutes: Some(time), ..asked };
        if spec.resources.iter().flat_map(|asked| &asked.gpus).any(|gpus| gpus.count > 0) {
            fill_per_gpu(state, &partition.config, &mut sizing);
        }
        with_memory(state, partition, sizing)
    });
    let sizings = Vec::from_iter(sizings);
    set_sizing(spec, sizings[0]);
    spec.asked = sizings.iter().any(|sizing| *sizing != asked).then_some(asked);
    if sizings.iter().any(|sizing| *sizing != sizings[0]) {
        spec.sizings = sizings;
    }
}

fn default_time(state: &State, owner: Uid, spec: &JobSpec, partition: &PartitionConfig) -> Minutes {
    let limits = JobLimits::new(state, owner, spec, partition);
    let longest = || Minutes(partition.max_time_minutes).min(limits.group_wall());
    partition.default_time_minutes.map_or_else(longest, Minutes).min(limits.max_wall())
}

/// Applies `DefCpuPerGPU` and `DefMemPerGPU` to a job with GPUs.
fn fill_per_gpu(state: &State, partition: &PartitionConfig, sizing: &mut Sizing) {
    let defaults = || partition.gpu_defaults.into_iter().chain(state.config().gpu_defaults);
    let cpus = defaults().map(|default| default.cpus).find(|cpus| *cpus > 0);
    sizing.cpus_per_gpu = sizing.cpus_per_gpu.or(cpus.filter(|_| sizing.cpus_per_task.is_none()));
    let mib = defaults().map(|default| default.memory_mib).find(|mib| *mib > 0);
    sizing.memory = sizing.memory.or(mib.map(|mib| Memory { mib, per: Per::Gpu.into() }));
}

/// Fills in the memory. Under `MaxMemPerCPU`, a job that wants more memory is given more CPUs.
fn with_memory(state: &State, partition: &Partition, mut sizing: Sizing) -> Sizing {
    let default = partition.config.default_memory.or(state.config().default_memory);
    let memory = *sizing.memory.get_or_insert(default.unwrap_or_default());
    let max = max_memory(state.config(), &partition.config);
    let Some(max) = max.filter(|max| max.per() == Per::Cpu) else { return sizing };
    // A job that takes all memory is sized for the smallest node here, and gets more CPUs if it is
    // placed on a larger one.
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
