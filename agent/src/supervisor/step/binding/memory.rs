//! `--mem-bind`: the NUMA nodes that a task's memory comes from.

use std::collections::BTreeSet;

use muster_slurm::syntax::binding;
use muster_slurm::syntax::binding::MemoryKind;
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::machine::topology::{Cpu, SYSFS, numa_nodes};
use crate::supervisor::error_line::print_error;
use crate::supervisor::step::local_step::LocalStep;

/// Call this once the task is bound to its CPUs. As in Slurm, a task that cannot be bound still runs.
pub fn apply(local_step: &LocalStep, index: usize) {
    let binding = binding::parse_memory(&local_step.options.mem_bind).unwrap_or_default();
    let listed = || binding.list_of(index).iter().copied().collect();
    let (kind, nodes): (_, BTreeSet<u32>) = match binding.kind.unwrap_or_default() {
        MemoryKind::None if !binding.verbose => return,
        MemoryKind::None => ("NONE", numa_nodes(SYSFS.as_ref()).into_iter().collect()),
        MemoryKind::Local => ("LOC ", nodes_of_own_cpus()),
        MemoryKind::Rank => {
            ("RANK", numa_nodes(SYSFS.as_ref()).into_iter().cycle().skip(index).take(1).collect())
        }
        MemoryKind::Map => ("MAP ", listed()),
        MemoryKind::Mask => ("MASK", listed()),
    };
    let is_bound = binding.kind.unwrap_or_default() != MemoryKind::None;
    match is_bound.then(|| set_policy(&nodes, binding.is_preference)) {
        Some(Err(errno)) => {
            let mask = binding::mask(nodes);
            print_error(&format!("cannot bind memory to the NUMA nodes {mask}: {}", errno.desc()));
        }
        _ if binding.verbose => {
            let mode = if binding.is_preference { " PREFER " } else { "=" };
            super::report(local_step, index, &format!("mem-bind{mode}{kind}"), &nodes);
        }
        _ => {}
    }
}

fn nodes_of_own_cpus() -> BTreeSet<u32> {
    let own = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let cpus = (0..CpuSet::count()).filter(|cpu| own.is_set(*cpu) == Ok(true));
    cpus.map(|cpu| Cpu::read(SYSFS.as_ref(), cpu as u32).numa_node).collect()
}

/// A preference is for the first of the nodes.
fn set_policy(nodes: &BTreeSet<u32>, is_preference: bool) -> nix::Result<()> {
    let bits = libc::c_ulong::BITS;
    let mut mask: Vec<libc::c_ulong> =
        vec![0; nodes.last().map_or(0, |last| last / bits) as usize + 1];
    nodes.iter().for_each(|node| mask[(node / bits) as usize] |= 1 << (node % bits));
    let mode = if is_preference { libc::MPOL_PREFERRED } else { libc::MPOL_BIND };
    // The kernel reads one bit fewer than it is told.
    let count = mask.len() * bits as usize + 1;
    // SAFETY: the kernel only reads the mask, which has that many bits.
    Errno::result(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), count) })
        .map(drop)
}
