//! `--cpu-bind`: which of the step's CPUs each task may use.

use std::collections::BTreeSet;
use std::io;
use std::io::Write;

use muster_proto::v1::CpuBind;
use muster_proto::v1::cpu_bind::Kind;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::local_step::LocalStep;
use crate::machine::topology::{Cpu, SYSFS};
use crate::supervisor::environment::{Described, always};
use crate::supervisor::error_line::print_error;
use crate::supervisor::fault::{OrFault, StartFault};

/// Binds the calling process as the task at `index`.
pub fn apply(local_step: &LocalStep, index: usize) -> Result<(), StartFault> {
    let Some(bind) = &local_step.options.cpu_bind else { return Ok(()) };
    let node = &local_step.share.node;
    let Some(cpus) = &local_step.cpus else {
        if index == 0 && (bind.verbose || bind.kind() != Kind::None) {
            print_error(&format!(
                "--cpu-bind has no effect on {node}, where jobs are not pinned to CPUs"
            ));
        }
        return Ok(());
    };
    // A declared CPU may be a core of several threads.
    let threads = cpus.len().div_ceil(local_step.share.cpus.len());
    let layout = StepCpus {
        cpus: cpus.iter().map(|&number| Cpu::read(SYSFS.as_ref(), number)).collect(),
        tasks: local_step.ranks.len(),
        cpus_per_task: local_step.cpus_per_task.unwrap_or(1).max(1) as usize * threads,
    };
    let chosen = layout.choose(bind, index);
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
        let name = names(bind.kind()).1;
        let rank = local_step.ranks[index];
        let pid = std::process::id();
        let mask = mask(chosen);
        let line = format!("{name} - {node}, task {rank:2} {index:2} [{pid}]: mask {mask} set\n");
        let _ = io::stderr().write_all(line.as_bytes());
    }
    Ok(())
}

struct StepCpus {
    /// The step's CPUs, of which there is at least one.
    cpus: BTreeSet<Cpu>,
    tasks: usize,
    cpus_per_task: usize,
}

impl StepCpus {
    fn choose(&self, bind: &CpuBind, index: usize) -> BTreeSet<u32> {
        let numbers = BTreeSet::from_iter(self.cpus.iter().map(|cpu| cpu.number));
        match bind.kind() {
            Kind::None => numbers,
            Kind::Threads => self.widen(index, self.cpus_per_task, |cpu| cpu.number),
            Kind::Cores => self.widen(index, self.stride(), |cpu| cpu.core),
            Kind::Sockets => self.widen(index, self.stride(), |cpu| cpu.socket),
            Kind::Rank => numbers.iter().cycle().nth(index).into_iter().copied().collect(),
            Kind::Map | Kind::Mask => {
                let list = bind.lists.iter().cycle().nth(index);
                list.iter().flat_map(|list| &list.cpus).copied().collect()
            }
        }
    }

    /// Returns the distance between two tasks' first CPUs. Tasks share no core if there are enough
    /// cores.
    fn stride(&self) -> usize {
        let cores = BTreeSet::from_iter(self.cpus.iter().map(|cpu| cpu.core)).len();
        let whole = self.cpus_per_task.next_multiple_of(self.cpus.len().div_ceil(cores));
        if whole * self.tasks <= self.cpus.len() { whole } else { self.cpus_per_task }
    }

    fn widen(&self, index: usize, stride: usize, domain: fn(&Cpu) -> u32) -> BTreeSet<u32> {
        let first = index * stride % self.cpus.len();
        let count = self.cpus_per_task.min(self.cpus.len());
        let domains =
            BTreeSet::from_iter(self.cpus.iter().cycle().skip(first).take(count).map(domain));
        self.cpus
            .iter()
            .filter(|cpu| domains.contains(&domain(cpu)))
            .map(|cpu| cpu.number)
            .collect()
    }
}

/// Returns the kind's name in `SLURM_CPU_BIND`, and its name in the verbose line.
fn names(kind: Kind) -> (&'static str, &'static str) {
    match kind {
        Kind::None => ("none", "cpu-bind=NONE"),
        Kind::Threads => ("threads", "cpu-bind-threads=MASK"),
        Kind::Cores => ("cores", "cpu-bind-cores=MASK"),
        Kind::Sockets => ("sockets", "cpu-bind-sockets=MASK"),
        Kind::Rank => ("rank", "cpu-bind=RANK"),
        Kind::Map => ("map_cpu:", "cpu-bind=MAP "),
        Kind::Mask => ("mask_cpu:", "cpu-bind=MASK"),
    }
}

/// Formats CPUs as a hexadecimal mask, leaving out any beyond the most that a node may have.
fn mask(cpus: impl IntoIterator<Item = u32>) -> String {
    let mut digits = vec![0_u8];
    for cpu in cpus.into_iter().filter(|&cpu| cpu < muster_slurm::limits::NODE_CPUS) {
        digits.resize(digits.len().max(cpu as usize / 4 + 1), 0);
        digits[cpu as usize / 4] |= 1 << (cpu % 4);
    }
    format!("0x{}", String::from_iter(digits.iter().rev().map(|digit| format!("{digit:x}"))))
}

pub fn describe(bind: Option<&CpuBind>) -> Described {
    let values = bind.map(|bind| {
        let entries = bind.lists.iter().map(|list| match bind.kind() {
            Kind::Map => list.cpus.first().map(u32::to_string).unwrap_or_default(),
            _ => mask(list.cpus.iter().copied()),
        });
        let kind = names(bind.kind()).0;
        let list = Vec::from_iter(entries).join(",");
        let verbosity = if bind.verbose { "verbose" } else { "quiet" };
        [format!("{verbosity},{kind}{list}"), list, kind.into(), verbosity.into()].map(always)
    });
    let names =
        ["SLURM_CPU_BIND", "SLURM_CPU_BIND_LIST", "SLURM_CPU_BIND_TYPE", "SLURM_CPU_BIND_VERBOSE"];
    names.into_iter().zip(values.unwrap_or_default()).collect()
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::CpuList;

    use super::*;

    /// Each task's mask on two sockets of two cores, where CPUs N and N+4 share a core.
    fn masks(kind: Kind, tasks: usize, cpus_per_task: usize) -> String {
        let cpus = (0..8)
            .map(|number| Cpu { socket: number & 2, numa_node: 0, core: number % 4, number })
            .collect();
        let layout = StepCpus { cpus, tasks, cpus_per_task };
        let lists = vec![CpuList { cpus: vec![1, 2] }, CpuList { cpus: vec![7] }];
        let bind = CpuBind { kind: kind.into(), lists, verbose: false };
        Vec::from_iter((0..tasks).map(|index| mask(layout.choose(&bind, index)))).join(" ")
    }

    #[test]
    fn tasks_are_dealt_their_cpus() {
        assert_eq!(masks(Kind::None, 2, 1), "0xff 0xff");
        assert_eq!(masks(Kind::Threads, 3, 1), "0x1 0x10 0x2");
        assert_eq!(masks(Kind::Cores, 3, 1), "0x11 0x22 0x44");
        assert_eq!(masks(Kind::Cores, 5, 1), "0x11 0x11 0x22 0x22 0x44");
        assert_eq!(masks(Kind::Cores, 2, 3), "0x33 0xcc");
        assert_eq!(masks(Kind::Sockets, 4, 2), "0x33 0x33 0xcc 0xcc");
        assert_eq!(masks(Kind::Rank, 3, 2), "0x1 0x2 0x4");
        assert_eq!(masks(Kind::Mask, 3, 1), "0x6 0x80 0x6");
    }
}
