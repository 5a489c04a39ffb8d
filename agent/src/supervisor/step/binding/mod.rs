//! Binds each task to CPUs, to memory and to GPUs, as `--cpu-bind`, `--mem-bind` and `--gpu-bind` say.

mod cpus;
pub mod gpus;
mod memory;

use std::collections::BTreeSet;
use std::io;
use std::io::Write;

use muster_proto::v1::CpuBind;
use muster_proto::v1::cpu_bind::Kind;
use muster_slurm::shape::usable_cpus;
use muster_slurm::syntax::binding::{cpu_kind_name, mask};
use muster_slurm::syntax::distribution;
use muster_slurm::syntax::distribution::CpuOrder;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use self::cpus::StepCpus;
use super::local_step::LocalStep;
use crate::machine::topology::{Cpu, SYSFS};
use crate::supervisor::environment::{Described, always};
use crate::supervisor::error_line::print_error;
use crate::supervisor::fault::{OrFault, StartFault};

/// The binding of a node's tasks to CPUs. The supervisor works it out once, before it forks them.
pub struct CpuBinding {
    bind: CpuBind,
    /// The machine's CPUs for each task. Empty on a node where jobs are not pinned.
    sets: Vec<BTreeSet<u32>>,
}

impl CpuBinding {
    /// `None` if the tasks are neither asked to be bound nor bound unasked.
    pub fn plan(local_step: &LocalStep) -> Option<Self> {
        let LocalStep { job, options, share, .. } = local_step;
        let site = job.site.binding.unwrap_or_default();
        let is_automatic =
            site.is_automatic && !local_step.is_launcher && local_step.cpus.is_some();
        let unasked = CpuBind { is_default: true, verbose: site.verbose, ..CpuBind::default() };
        let mut bind = options.cpu_bind.clone().or(is_automatic.then_some(unasked))?;
        let Some(numbers) = &local_step.cpus else { return Some(Self { bind, sets: Vec::new() }) };
        let distribution = distribution::parse(&options.distribution).unwrap_or_default();
        let by_default = if site.fills_sockets { CpuOrder::Block } else { CpuOrder::Cyclic };
        let mut layout = StepCpus {
            cpus: numbers.iter().map(|&number| Cpu::read(SYSFS.as_ref(), number)).collect(),
            tasks: local_step.ranks.len(),
            cpus_per_task: local_step.cpus_per_task.unwrap_or(1).max(1) as usize,
            socket_order: distribution.socket_order().unwrap_or(by_default),
            core_order: distribution.cores.unwrap_or(CpuOrder::Block),
            tasks_per_core: local_step.tasks_per_core,
            tasks_per_socket: options.tasks_per_socket,
        };
        local_step.threads_per_core.into_iter().for_each(|threads| layout.keep_threads(threads));
        // A declared CPU may be a core of several threads.
        layout.cpus_per_task *= layout.cpus.len().div_ceil(usable_cpus(share).max(1) as usize);
        if bind.is_default && is_automatic {
            let chosen =
                options.implied_bind.or(site.kind).or(layout.fitting_kind().map(i32::from));
            bind.kind = chosen.or(site.fallback).unwrap_or(Kind::None.into());
        }
        Some(Self { sets: layout.choose(&bind), bind })
    }

    pub fn of_task(&self, index: usize) -> Option<&BTreeSet<u32>> {
        self.sets.get(index)
    }

    fn apply(&self, local_step: &LocalStep, index: usize) -> Result<(), StartFault> {
        let bind = &self.bind;
        let Some((chosen, cpus)) = self.of_task(index).zip(local_step.cpus.as_ref()) else {
            if index == 0 && (bind.verbose || bind.kind() != Kind::None) {
                let node = &local_step.share.node;
                print_error(&format!(
                    "--cpu-bind has no effect on {node}, where jobs are not pinned to CPUs"
                ));
            }
            return Ok(());
        };
        if chosen.is_empty() || !chosen.iter().all(|cpu| cpus.contains(cpu)) {
            let allocated = mask(cpus.iter().copied());
            return Err(StartFault::job(format!(
                "CPU binding outside of job step allocation, allocated CPUs are: {allocated}"
            )));
        }
        let mut set = CpuSet::new();
        let bound = chosen.iter().try_for_each(|&cpu| set.set(cpu as usize));
        bound
            .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
            .or_fault(StartFault::job, "cannot bind to CPUs")?;
        if bind.verbose {
            report(local_step, index, label(bind), chosen);
        }
        Ok(())
    }
}

/// Binds the calling process as the task at `index`.
pub fn apply(local_step: &LocalStep, index: usize) -> Result<(), StartFault> {
    local_step.cpu_binding.iter().try_for_each(|binding| binding.apply(local_step, index))?;
    memory::apply(local_step, index);
    gpus::report(local_step, index);
    Ok(())
}

/// The start of the verbose line.
fn label(bind: &CpuBind) -> &'static str {
    match bind.kind() {
        Kind::None if bind.is_default => "cpu-bind=MASK",
        Kind::None => "cpu-bind=NONE",
        Kind::Threads => "cpu-bind-threads=MASK",
        Kind::Cores => "cpu-bind-cores=MASK",
        Kind::Sockets => "cpu-bind-sockets=MASK",
        Kind::Ldoms => "cpu-bind-ldoms=MASK",
        Kind::Rank => "cpu-bind=RANK",
        Kind::Map => "cpu-bind=MAP ",
        Kind::Mask => "cpu-bind=MASK",
        Kind::RankLdom => "cpu-bind=LDRANK",
        Kind::MapLdom => "cpu-bind=LDMAP ",
        Kind::MaskLdom => "cpu-bind=LDMASK",
    }
}

fn report(local_step: &LocalStep, index: usize, label: &str, numbers: &BTreeSet<u32>) {
    let (node, rank) = (&local_step.share.node, local_step.ranks[index]);
    let (pid, mask) = (std::process::id(), mask(numbers.iter().copied()));
    let line = format!("{label} - {node}, task {rank:2} {index:2} [{pid}]: mask {mask} set\n");
    let _ = io::stderr().write_all(line.as_bytes());
}

pub fn describe(binding: Option<&CpuBinding>) -> Described {
    let values = binding.map(|CpuBinding { bind, .. }| {
        let entries = bind.lists.iter().map(|list| match bind.kind() {
            Kind::Map | Kind::MapLdom => list.cpus.first().map(u32::to_string).unwrap_or_default(),
            _ => mask(list.cpus.iter().copied()),
        });
        let kind = cpu_kind_name(bind.kind());
        let list = Vec::from_iter(entries).join(",");
        let verbosity = if bind.verbose { "verbose" } else { "quiet" };
        [format!("{verbosity},{kind}{list}"), list, kind.into(), verbosity.into()].map(always)
    });
    let names =
        ["SLURM_CPU_BIND", "SLURM_CPU_BIND_LIST", "SLURM_CPU_BIND_TYPE", "SLURM_CPU_BIND_VERBOSE"];
    names.into_iter().zip(values.unwrap_or_default()).collect()
}
