//! The cgroup of a job, script, step, hook or login: sets its limits, moves processes in and reads
//! its counters.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::cpuset::CpuSetController;
use cgroups_rs::fs::memory::MemController;
use muster_proto::v1::{Share, Site};
use muster_slurm::units::{Attempt, StepId};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::members::CgroupMembers;
use super::{
    CgroupTree, GpuFilter, LOGINS, MemoryLimit, SCRIPT, at, devices, get, job_name, set, step_name,
};
use crate::machine::{counter, counter_in};

pub struct Cgroup {
    tree: CgroupTree,
    pub members: CgroupMembers,
    must_move_in: bool,
}

/// The memory that the kernel charges to a cgroup.
#[derive(Clone, Copy)]
pub struct MemoryCharge {
    /// Anonymous and shared memory, including files in a tmpfs.
    pub resident_bytes: u64,
    /// The page cache.
    pub cached_bytes: u64,
    /// The peak of all kinds of memory together. Cgroup v2 has this counter since Linux 5.19.
    pub peak_bytes: Option<u64>,
}

/// Each constructor returns `None` if the tree has no usable hierarchy.
impl Cgroup {
    pub fn for_job(
        agent: &CgroupTree,
        attempt: Attempt,
        share: &Share,
        site: &Site,
        gpu_filter: Option<&GpuFilter>,
    ) -> io::Result<Option<Self>> {
        let rules = site.enforcement.unwrap_or_default();
        let gpu_filter = gpu_filter.filter(|_| !rules.ignores_devices);
        let node_cpus = site.node.as_ref().map_or(0, |node| node.cpus);
        let mut tree = agent.for_job(&share.cpus, node_cpus, gpu_filter);
        if rules.ignores_cpus {
            tree = tree.without_cpu_limits();
        }
        Self::create(tree.below(&job_name(attempt)), |job| {
            job.limit(&share.cpus, MemoryLimit::of_job(site, share.memory_mib))?;
            job.deny_gpus(gpu_filter)?;
            job.tree.pass_controllers_on()
        })
    }

    pub fn for_script(job: &CgroupTree, share: &Share) -> io::Result<Option<Self>> {
        let cpus = share.cpus.len() as u64;
        Self::create(job.below(SCRIPT), |cgroup| cgroup.set_cpu_weight(cpus))
    }

    pub fn for_step(
        job: &CgroupTree,
        step: StepId,
        share: &Share,
        site: &Site,
        gpu_filter: Option<&GpuFilter>,
    ) -> io::Result<Option<Self>> {
        let memory = MemoryLimit::of_share(site, share.memory_mib);
        Self::create(job.below(&step_name(step)), |cgroup| {
            cgroup.limit(&share.cpus, memory)?;
            cgroup.deny_gpus(gpu_filter)
        })
    }

    pub fn for_hook(job: &CgroupTree, share: &Share) -> io::Result<Option<Self>> {
        let cpus = share.cpus.len() as u64;
        Self::create(job.below("hook"), |cgroup| cgroup.set_cpu_weight(cpus))
    }

    pub fn for_logins(job: &CgroupTree) -> io::Result<Option<Self>> {
        Self::create(job.below(LOGINS), |cgroup| cgroup.set_cpu_weight(1))
    }
}

impl Cgroup {
    fn create(
        tree: CgroupTree,
        set_up: impl Fn(&Self) -> io::Result<()>,
    ) -> io::Result<Option<Self>> {
        let members = CgroupMembers(tree.folders().into_iter().map(PathBuf::from).collect());
        if members.0.is_empty() {
            return Ok(None);
        }
        let cgroup = Self { tree, members, must_move_in: false };
        let made = cgroup
            .members
            .0
            .iter()
            .try_for_each(|folder| fs::create_dir(folder).map_err(|e| at(folder, e)));
        made.and_then(|()| set_up(&cgroup)).inspect_err(|_| drop(cgroup.members.remove()))?;
        Ok(Some(cgroup))
    }

    pub fn tree(&self) -> &CgroupTree {
        &self.tree
    }

    fn memory(&self) -> Option<&Path> {
        self.tree.memory.as_deref().map(Path::new)
    }

    fn limit(&self, cpus: &[u32], memory: Option<MemoryLimit>) -> io::Result<()> {
        memory.map_or(Ok(()), |limit| self.limit_memory(limit))?;
        self.pin(cpus)?;
        self.set_cpu_weight(cpus.len() as u64)
    }

    fn deny_gpus(&self, gpu_filter: Option<&GpuFilter>) -> io::Result<()> {
        let Some((folder, gpu_filter)) = self.tree.devices.as_ref().zip(gpu_filter) else {
            return Ok(());
        };
        devices::deny(folder, self.tree.unified, &gpu_filter.denied())
    }

    /// Makes the OOM killer take all of this cgroup's processes together. Cgroup v1 cannot, so
    /// there the caller kills them when `memory_alarm` fires.
    pub fn enable_oom_group(&self) -> io::Result<()> {
        let folder = self.memory().filter(|_| self.tree.unified);
        folder.map_or(Ok(()), |folder| set(folder, "memory.oom.group", "1"))
    }

    fn limit_memory(&self, limit: MemoryLimit) -> io::Result<()> {
        let Some(folder) = self.memory() else { return Ok(()) };
        let signed = |bytes: u64| i64::try_from(bytes).unwrap_or(i64::MAX);
        let bytes = signed(limit.ram_bytes);
        let memory = MemController::new(folder.into(), folder.into(), self.tree.unified);
        memory.set_limit(bytes).map_err(failed_in(folder))?;
        // v1 limits memory and swap together, and v2 limits swap alone.
        let (limit_file, swap_file, counted_ram) = match self.tree.unified {
            true => ("memory.max", "memory.swap.max", 0),
            false => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", limit.ram_bytes),
        };
        match limit.swap_bytes {
            Some(swap) if folder.join(swap_file).exists() => {
                let most = signed(swap.saturating_add(counted_ram));
                memory.set_memswap_limit(most).map_err(failed_in(folder))?;
            }
            Some(0) if !self.tree.unified => memory.set_swappiness(0).map_err(failed_in(folder))?,
            Some(_) | None => {}
        }
        match get(folder, limit_file).parse::<i64>() {
            Ok(limit) if limit <= bytes => Ok(()),
            _ => Err(at(folder, io::Error::other("the memory limit did not take"))),
        }
    }

    fn pin(&self, indexes: &[u32]) -> io::Result<()> {
        let Some((folder, cpus)) = self.tree.cpuset.as_ref().zip(self.tree.pinned(indexes)) else {
            return Ok(());
        };
        let cpuset = CpuSetController::new(folder.into(), folder.into(), self.tree.unified);
        let list = Vec::from_iter(cpus.iter().map(u32::to_string)).join(",");
        cpuset.set_cpus(&list).map_err(failed_in(folder.as_ref()))
    }

    /// A weight counts only against the weights of sibling cgroups. Both scales cover the largest
    /// node.
    fn set_cpu_weight(&self, cpus: u64) -> io::Result<()> {
        let Some(folder) = self.tree.cpu.as_ref().map(PathBuf::from) else { return Ok(()) };
        let weight =
            if self.tree.unified { cpus.clamp(1, 10_000) } else { cpus.clamp(1, 16_384) * 16 };
        let cpu = CpuController::new(folder.clone(), folder.clone(), self.tree.unified);
        cpu.set_shares(weight).map_err(failed_in(&folder))
    }

    /// Opens the cgroup's folder for `CLONE_INTO_CGROUP`. Returns `None` on v1, or after
    /// `stop_cloning_into`.
    pub fn clone_target(&self) -> Option<File> {
        File::open(self.members.0.first().filter(|_| self.tree.unified && !self.must_move_in)?).ok()
    }

    /// Makes later processes move in after their fork. Once `cgroup.kill` has been written, some
    /// kernels kill every process that is cloned into the cgroup from outside.
    pub fn stop_cloning_into(&mut self) {
        self.must_move_in = true;
    }

    /// Moves the calling process, which must have one thread, into the cgroup.
    pub fn enter(&self) -> io::Result<()> {
        // Writing to `cgroup.procs` waits many milliseconds for a machine-wide lock. A thread that
        // moves itself through `tasks` avoids that lock.
        let file = if self.tree.unified { "cgroup.procs" } else { "tasks" };
        self.members.0.iter().try_for_each(|folder| set(folder, file, "0"))
    }

    /// Moves another process in, with all its threads.
    pub fn admit(&self, pid: i32) -> io::Result<()> {
        self.members.0.iter().try_for_each(|folder| set(folder, "cgroup.procs", &pid.to_string()))
    }

    /// Returns an eventfd that fires when this cgroup or an ancestor runs out of memory. Returns
    /// `None` on v2, which has `enable_oom_group`.
    pub fn memory_alarm(&self) -> Option<EventFd> {
        let folder = self.memory().filter(|_| !self.tree.unified)?;
        let alarm = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).ok()?;
        let watched = File::open(folder.join("memory.oom_control")).ok()?;
        let request = format!("{} {}", alarm.as_raw_fd(), watched.as_raw_fd());
        set(folder, "cgroup.event_control", &request).ok().map(|()| alarm)
    }

    /// Counts the cgroup's processes that the OOM killer has killed.
    pub fn oom_kills(&self) -> u64 {
        let file = if self.tree.unified { "memory.events" } else { "memory.oom_control" };
        self.memory().and_then(|folder| counter(folder.join(file), "oom_kill")).unwrap_or(0)
    }

    /// User and system time, in microseconds.
    pub fn cpu_time(&self) -> Option<(u64, u64)> {
        let folder = Path::new(self.tree.cpuacct.as_ref()?);
        if self.tree.unified {
            let stat = folder.join("cpu.stat");
            return counter(&stat, "user_usec").zip(counter(&stat, "system_usec"));
        }
        // The total is exact, but the split between user and system time is only sampled at ticks.
        let read = |file| get(folder, file).parse::<u128>().ok();
        let user = read("cpuacct.usage_user")?;
        let system = read("cpuacct.usage_sys")?;
        let total_us = read("cpuacct.usage")? / 1000;
        let system_us = (total_us * system).checked_div(user + system).unwrap_or(0);
        Some(((total_us - system_us) as u64, system_us as u64))
    }

    pub fn charge(&self) -> Option<MemoryCharge> {
        let (peak_file, keys) = match self.tree.unified {
            true => ("memory.peak", ["anon", "file", "shmem"]),
            false => ("memory.max_usage_in_bytes", ["total_rss", "total_cache", "total_shmem"]),
        };
        // The peak is read first, so that it excludes cache that grows between the two reads.
        let peak_bytes = get(self.memory()?, peak_file).parse().ok();
        let stat = get(self.memory()?, "memory.stat");
        let [anonymous, files, shared] = keys.map(|key| counter_in(&stat, key));
        Some(MemoryCharge {
            resident_bytes: anonymous? + shared?,
            cached_bytes: files?.saturating_sub(shared?),
            peak_bytes,
        })
    }
}

fn failed_in(folder: &Path) -> impl Fn(cgroups_rs::fs::error::Error) -> io::Error {
    move |error| at(folder, io::Error::other(error.to_string()))
}
