//! `--gpu-bind`: which of a step's GPUs a task's variables name. The task can still open all of them.

use std::io;
use std::io::Write;

use muster_slurm::shape::visible_gpus;
use muster_slurm::syntax::binding;
use muster_slurm::syntax::binding::{Binding, GpuKind};

use crate::supervisor::step::local_step::LocalStep;

/// The node's indexes of the task's GPUs.
pub fn of_task(local_step: &LocalStep, index: usize) -> Vec<u32> {
    let binding = binding::parse_gpus(&local_step.gpu_bind).unwrap_or_default();
    choose(&binding, &visible_gpus(&local_step.share), index, |gpu| is_near(local_step, index, gpu))
}

/// A task that would get no GPU gets them all.
fn choose(
    binding: &Binding<GpuKind>,
    gpus: &[u32],
    task: usize,
    is_near: impl Fn(u32) -> bool,
) -> Vec<u32> {
    let count = binding.list_of(0).first().map_or(1, |count| *count as usize);
    let from = |first: usize| gpus.iter().copied().cycle().skip(first % gpus.len().max(1));
    let chosen: Vec<_> = match binding.kind.unwrap_or_default() {
        GpuKind::None => Vec::new(),
        GpuKind::Closest => gpus.iter().copied().filter(|gpu| is_near(*gpu)).collect(),
        GpuKind::Single => from(task / count).take(1).collect(),
        GpuKind::PerTask => from(task * count).take(count.min(gpus.len())).collect(),
        GpuKind::Map | GpuKind::Mask => binding
            .list_of(task)
            .iter()
            .filter_map(|place| gpus.get(*place as usize).copied())
            .collect(),
    };
    if chosen.is_empty() { gpus.to_vec() } else { chosen }
}

/// `Cores` in `gres.conf` goes before what the machine says.
fn is_near(local_step: &LocalStep, index: usize, gpu: u32) -> bool {
    let LocalStep { job, cpu_binding, cpus, .. } = local_step;
    let device = job.site.node.as_ref().and_then(|node| node.gpu_devices.get(gpu as usize));
    let declared = device.and_then(|device| local_step.job_cgroups.pinned(&device.near_cpus));
    let near = declared
        .or_else(|| Some(job.gpus.get(gpu as usize)?.near_cpus.clone()))
        .unwrap_or_default();
    match cpu_binding.as_ref().and_then(|binding| binding.of_task(index)) {
        Some(own) => near.iter().any(|cpu| own.contains(cpu)),
        None => cpus.iter().flatten().any(|cpu| near.contains(cpu)),
    }
}

/// Writes the line of `--gpu-bind=verbose`.
pub fn report(local_step: &LocalStep, index: usize) {
    let all = visible_gpus(&local_step.share);
    if binding::parse_gpus(&local_step.gpu_bind).is_ok_and(|it| it.verbose) && !all.is_empty() {
        let own = of_task(local_step, index);
        let places = (0..).zip(&all).filter(|(_, gpu)| own.contains(gpu)).map(|(place, _)| place);
        let (usable, allocated) = (binding::mask(places), binding::mask(all.iter().copied()));
        let own = Vec::from_iter(own.iter().map(u32::to_string)).join(",");
        let line =
            format!("gpu-bind: usable_gres={usable}; bit_alloc={allocated}; global_list={own}\n");
        let _ = io::stderr().write_all(line.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_picks_among_the_steps_gpus() {
        let tasks = |text| {
            let binding = binding::parse_gpus(text).unwrap();
            [0, 1, 2].map(|task| choose(&binding, &[2, 5], task, |gpu| gpu == 5 && task == 1))
        };
        assert_eq!(tasks("single:2"), [[2], [2], [5]]);
        assert_eq!(tasks("per_task:1"), [[2], [5], [2]]);
        assert_eq!(tasks("map_gpu:1,0"), [[5], [2], [5]]);
        assert_eq!(tasks("closest"), [vec![2, 5], vec![5], vec![2, 5]]);
        assert_eq!(tasks("mask_gpu:0x1,0x4"), [vec![2], vec![2, 5], vec![2]]);
    }
}
