//! Reads and writes the fields of a job's specification that a partition may fill in: time, memory and CPUs.

use muster_proto::v1::{JobSpec, Sizing};

/// The sizing in the specification's own fields, without regard to any partition.
pub fn sizing_of(spec: &JobSpec) -> Sizing {
    let asked = spec.resources.as_ref();
    Sizing {
        time_limit_minutes: spec.time_limit_minutes,
        memory: asked.and_then(|asked| asked.memory),
        cpus_per_task: asked.and_then(|asked| asked.cpus_per_task),
        min_cpus_per_node: asked.and_then(|asked| asked.min_cpus_per_node),
        cpus_per_gpu: asked.and_then(|asked| asked.cpus_per_gpu),
    }
}

pub fn set_sizing(spec: &mut JobSpec, sizing: Sizing) {
    let asked = spec.resources.get_or_insert_default();
    spec.time_limit_minutes = sizing.time_limit_minutes;
    asked.memory = sizing.memory;
    asked.cpus_per_task = sizing.cpus_per_task;
    asked.min_cpus_per_node = sizing.min_cpus_per_node;
    asked.cpus_per_gpu = sizing.cpus_per_gpu;
}
