//! One job's cgroup: its limits, the way in, and its counters.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::cpuset::CpuSetController;
use cgroups_rs::fs::memory::MemController;
use muster_core::units::Attempt;
use muster_proto::v1::{Share, Usage};
use rustix::event::{EventfdFlags, eventfd};

use super::members::Members;
use super::{Tree, at, get, job_name, set};
use crate::machine::counter;

pub struct JobCgroup {
    unified: bool,
    memory: Option<PathBuf>,
    cpuacct: Option<PathBuf>,
    pub members: Members,
}

impl JobCgroup {
    /// `None` if the tree has no cgroup to offer.
    pub fn create(
        tree: &Tree,
        attempt: Attempt,
        share: &Share,
        node_cpus: u32,
    ) -> io::Result<Option<Self>> {
        let pinned = pinned_cpus(&tree.cpus, &share.cpus, node_cpus);
        let below = |root: &Option<String>| Some(Path::new(root.as_ref()?).join(job_name(attempt)));
        let cpuset = below(&tree.cpuset).filter(|_| pinned.is_some());
        let cpu = below(&tree.cpu).filter(|_| pinned.is_none());
        let (memory, cpuacct) = (below(&tree.memory), below(&tree.cpuacct));
        let all = [&memory, &cpu, &cpuset, &cpuacct, &below(&tree.freezer)];
        let mut folders: Vec<_> = all.into_iter().flatten().cloned().collect();
        folders.sort();
        folders.dedup();
        if folders.is_empty() {
            return Ok(None);
        }
        let job = Self { unified: tree.unified, memory, cpuacct, members: Members(folders) };
        let build = || {
            job.members.0.iter().try_for_each(|it| fs::create_dir(it).map_err(|e| at(it, e)))?;
            job.limit_memory(share.memory_mib)?;
            cpuset.zip(pinned).map_or(Ok(()), |(folder, cpus)| job.pin(folder, &cpus))?;
            cpu.map_or(Ok(()), |folder| job.weigh(folder, share.cpus.len() as u64))
        };
        build().inspect_err(|_| drop(job.members.remove()))?;
        Ok(Some(job))
    }

    fn limit_memory(&self, mib: u64) -> io::Result<()> {
        let Some(folder) = &self.memory else { return Ok(()) };
        if self.unified {
            set(folder, "memory.oom.group", "1")?;
        }
        if mib == 0 {
            return Ok(());
        }
        let bytes = i64::try_from(mib.saturating_mul(1 << 20)).unwrap_or(i64::MAX);
        let memory = MemController::new(folder.clone(), folder.clone(), self.unified);
        memory.set_limit(bytes).map_err(failed_in(folder))?;
        // v1 limits memory and swap together, and v2 limits swap alone.
        let (limit_file, swap_file, swap) = match self.unified {
            true => ("memory.max", "memory.swap.max", 0),
            false => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes),
        };
        if folder.join(swap_file).exists() {
            memory.set_memswap_limit(swap).map_err(failed_in(folder))?;
        } else if !self.unified {
            memory.set_swappiness(0).map_err(failed_in(folder))?;
        }
        match get(folder, limit_file).parse::<i64>() {
            Ok(limit) if limit <= bytes => Ok(()),
            _ => Err(at(folder, io::Error::other("the memory limit did not take"))),
        }
    }

    fn pin(&self, folder: PathBuf, cpus: &str) -> io::Result<()> {
        let cpuset = CpuSetController::new(folder.clone(), folder.clone(), self.unified);
        cpuset.set_cpus(cpus).map_err(failed_in(&folder))
    }

    /// Weights count only against other jobs' weights. These scales reach the largest node.
    fn weigh(&self, folder: PathBuf, cpus: u64) -> io::Result<()> {
        let weight = if self.unified { cpus.clamp(1, 10_000) } else { cpus.clamp(1, 16_384) * 16 };
        let cpu = CpuController::new(folder.clone(), folder.clone(), self.unified);
        cpu.set_shares(weight).map_err(failed_in(&folder))
    }

    /// The folder of a v2 cgroup, which a process can be born into.
    pub fn birthplace(&self) -> Option<File> {
        File::open(self.members.0.first().filter(|_| self.unified)?).ok()
    }

    /// Moves the calling process in. It must have one thread.
    pub fn enter(&self) -> io::Result<()> {
        // A thread that moves itself through `tasks` is spared the machine-wide lock, and the wait
        // of many milliseconds for it, that `cgroup.procs` takes.
        let file = if self.unified { "cgroup.procs" } else { "tasks" };
        self.members.0.iter().try_for_each(|folder| set(folder, file, "0"))
    }

    /// An eventfd that fires when this cgroup, or one above it, runs out of memory. v2 needs none,
    /// because there the kernel kills the whole job.
    pub fn memory_alarm(&self) -> Option<OwnedFd> {
        let folder = self.memory.as_ref().filter(|_| !self.unified)?;
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        let watched = File::open(folder.join("memory.oom_control")).ok()?;
        let request = format!("{} {}", alarm.as_raw_fd(), watched.as_raw_fd());
        set(folder, "cgroup.event_control", &request).ok().map(|()| alarm)
    }

    /// How many of the job's processes the kernel has killed for want of memory.
    pub fn oom_kills(&self) -> u64 {
        let file = if self.unified { "memory.events" } else { "memory.oom_control" };
        self.memory.as_ref().and_then(|it| counter(it.join(file), "oom_kill")).unwrap_or(0)
    }

    /// Replaces the figures of `rusage` by those that the cgroup has.
    pub fn usage(&self, rusage: Usage) -> Usage {
        let (user_us, system_us) = self.cpu_time().unwrap_or((rusage.user_us, rusage.system_us));
        let largest = rusage.peak_memory_bytes;
        Usage {
            user_us,
            system_us,
            peak_memory_bytes: self.peak_memory(largest).unwrap_or(largest),
        }
    }

    fn cpu_time(&self) -> Option<(u64, u64)> {
        let folder = self.cpuacct.as_ref()?;
        if self.unified {
            let stat = folder.join("cpu.stat");
            return counter(&stat, "user_usec").zip(counter(&stat, "system_usec"));
        }
        // The total is exact, and its two parts are only sampled at ticks.
        let read = |file| get(folder, file).parse::<u128>().ok();
        let (user, system) = (read("cpuacct.usage_user")?, read("cpuacct.usage_sys")?);
        let total_us = read("cpuacct.usage")? / 1000;
        let system_us = (total_us * system).checked_div(user + system).unwrap_or(0);
        Some(((total_us - system_us) as u64, system_us as u64))
    }

    /// The kernel's peak counts cached files. Those still cached are taken off, down to the peak of
    /// the job's largest process.
    fn peak_memory(&self, largest_process: u64) -> Option<u64> {
        let folder = self.memory.as_ref()?;
        let (peak, cache, shared) = match self.unified {
            true => ("memory.peak", "file", "shmem"),
            false => ("memory.max_usage_in_bytes", "total_cache", "total_shmem"),
        };
        let peak: u64 = get(folder, peak).parse().ok()?;
        let stat = |key| counter(folder.join("memory.stat"), key).unwrap_or(0);
        let files = stat(cache).saturating_sub(stat(shared));
        Some(peak.saturating_sub(files).max(largest_process.min(peak)))
    }
}

fn failed_in(folder: &Path) -> impl Fn(cgroups_rs::fs::error::Error) -> io::Error {
    move |error| at(folder, io::Error::other(error.to_string()))
}

/// The machine's CPUs for a share's indexes, unless the node declares more than the machine has.
fn pinned_cpus(machine: &[u32], indexes: &[u32], declared: u32) -> Option<String> {
    let fits = !indexes.is_empty() && machine.len() >= declared as usize;
    let cpus = indexes.iter().map(|&index| machine.get(index as usize).map(u32::to_string));
    Some(cpus.collect::<Option<Vec<_>>>().filter(|_| fits)?.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indexes_count_the_cpus_that_the_agent_has() {
        assert_eq!(pinned_cpus(&[2, 3, 8], &[0, 2], 3).as_deref(), Some("2,8"));
        assert_eq!(pinned_cpus(&[2, 3, 8], &[0, 2], 4), None);
        assert_eq!(pinned_cpus(&[], &[0], 0), None);
    }
}
