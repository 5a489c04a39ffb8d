//! The cgroup of a job or of one of its parts: its limits, the way in, and its counters.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::cpuset::CpuSetController;
use cgroups_rs::fs::memory::MemController;
use muster_proto::v1::{Share, Site};
use muster_slurm::units::{Attempt, StepId};
use rustix::event::{EventfdFlags, eventfd};

use super::members::Members;
use super::{LOGINS, MemoryLimit, SCRIPT, Tree, at, devices, get, job_name, set, step_name};
use crate::gpu::Fence;
use crate::machine::{counter, counter_in};

pub struct Cgroup {
    tree: Tree,
    pub members: Members,
    is_used: bool,
}

/// The memory that the kernel charges to a cgroup.
#[derive(Clone, Copy)]
pub struct Charge {
    /// Anonymous and shared memory, with the files in a tmpfs.
    pub resident_bytes: u64,
    /// The page cache.
    pub cached_bytes: u64,
    /// The most that it has had of all kinds together. v2 keeps it from Linux 5.19 on.
    pub peak_bytes: Option<u64>,
}

/// Each of these gives `None` if the tree has no cgroup to offer.
impl Cgroup {
    pub fn for_job(
        agent: &Tree,
        attempt: Attempt,
        share: &Share,
        site: &Site,
        fence: Option<&Fence>,
    ) -> io::Result<Option<Self>> {
        let rules = site.enforcement.unwrap_or_default();
        let fence = fence.filter(|_| !rules.ignores_devices);
        let node_cpus = site.node.as_ref().map_or(0, |node| node.cpus);
        let mut tree = agent.for_job(&share.cpus, node_cpus, fence);
        if rules.ignores_cpus {
            tree = tree.without_cpu_limits();
        }
        Self::create(tree.below(&job_name(attempt)), |job| {
            job.limit(&share.cpus, MemoryLimit::of_job(site, share.memory_mib))?;
            job.raise(fence)?;
            job.tree.pass_controllers_on()
        })
    }

    pub fn for_script(job: &Tree, share: &Share) -> io::Result<Option<Self>> {
        let cpus = share.cpus.len() as u64;
        Self::create(job.below(SCRIPT), |it| it.weigh(cpus))
    }

    pub fn for_step(
        job: &Tree,
        step: StepId,
        share: &Share,
        site: &Site,
        fence: Option<&Fence>,
    ) -> io::Result<Option<Self>> {
        let memory = MemoryLimit::of_share(site, share.memory_mib);
        Self::create(job.below(&step_name(step)), |it| {
            it.limit(&share.cpus, memory)?;
            it.raise(fence)
        })
    }

    pub fn for_hook(job: &Tree, share: &Share) -> io::Result<Option<Self>> {
        let cpus = share.cpus.len() as u64;
        Self::create(job.below("hook"), |it| it.weigh(cpus))
    }

    pub fn for_logins(job: &Tree) -> io::Result<Option<Self>> {
        Self::create(job.below(LOGINS), |it| it.weigh(1))
    }
}

impl Cgroup {
    fn create(tree: Tree, set_up: impl Fn(&Self) -> io::Result<()>) -> io::Result<Option<Self>> {
        let members = Members(tree.folders().into_iter().map(PathBuf::from).collect());
        if members.0.is_empty() {
            return Ok(None);
        }
        let cgroup = Self { tree, members, is_used: false };
        let made =
            cgroup.members.0.iter().try_for_each(|it| fs::create_dir(it).map_err(|e| at(it, e)));
        made.and_then(|()| set_up(&cgroup)).inspect_err(|_| drop(cgroup.members.remove()))?;
        Ok(Some(cgroup))
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    fn memory(&self) -> Option<&Path> {
        self.tree.memory.as_deref().map(Path::new)
    }

    fn limit(&self, cpus: &[u32], memory: Option<MemoryLimit>) -> io::Result<()> {
        memory.map_or(Ok(()), |limit| self.limit_memory(limit))?;
        self.pin(cpus)?;
        self.weigh(cpus.len() as u64)
    }

    fn raise(&self, fence: Option<&Fence>) -> io::Result<()> {
        let Some((folder, fence)) = self.tree.devices.as_ref().zip(fence) else { return Ok(()) };
        devices::deny(folder, self.tree.unified, &fence.denied())
    }

    /// When the kernel picks one of these processes to free memory, it takes them all, and no others.
    /// On v1 it cannot, and `memory_alarm` tells the caller when to.
    pub fn die_together(&self) -> io::Result<()> {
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

    /// Weights count only against those of sibling cgroups. These scales reach the largest node.
    fn weigh(&self, cpus: u64) -> io::Result<()> {
        let Some(folder) = self.tree.cpu.as_ref().map(PathBuf::from) else { return Ok(()) };
        let weight =
            if self.tree.unified { cpus.clamp(1, 10_000) } else { cpus.clamp(1, 16_384) * 16 };
        let cpu = CpuController::new(folder.clone(), folder.clone(), self.tree.unified);
        cpu.set_shares(weight).map_err(failed_in(&folder))
    }

    /// The folder of a v2 cgroup, which a process can be born into.
    pub fn birthplace(&self) -> Option<File> {
        File::open(self.members.0.first().filter(|_| self.tree.unified && !self.is_used)?).ok()
    }

    /// Later processes must move in. Once anyone has written to `cgroup.kill`, some kernels kill every
    /// process that is born into the cgroup from outside.
    pub fn close_birthplace(&mut self) {
        self.is_used = true;
    }

    /// Moves the calling process in. It must have one thread.
    pub fn enter(&self) -> io::Result<()> {
        // A thread that moves itself through `tasks` is spared the machine-wide lock, and the wait
        // of many milliseconds for it, that `cgroup.procs` takes.
        let file = if self.tree.unified { "cgroup.procs" } else { "tasks" };
        self.members.0.iter().try_for_each(|folder| set(folder, file, "0"))
    }

    /// Moves another process in, with all its threads.
    pub fn admit(&self, pid: i32) -> io::Result<()> {
        self.members.0.iter().try_for_each(|folder| set(folder, "cgroup.procs", &pid.to_string()))
    }

    /// An eventfd that fires when this cgroup, or one above it, runs out of memory. v2 needs none,
    /// because it has `die_together`.
    pub fn memory_alarm(&self) -> Option<OwnedFd> {
        let folder = self.memory().filter(|_| !self.tree.unified)?;
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        let watched = File::open(folder.join("memory.oom_control")).ok()?;
        let request = format!("{} {}", alarm.as_raw_fd(), watched.as_raw_fd());
        set(folder, "cgroup.event_control", &request).ok().map(|()| alarm)
    }

    /// How many of these processes the kernel has killed for want of memory.
    pub fn oom_kills(&self) -> u64 {
        let file = if self.tree.unified { "memory.events" } else { "memory.oom_control" };
        self.memory().and_then(|it| counter(it.join(file), "oom_kill")).unwrap_or(0)
    }

    /// User and system time, in microseconds.
    pub fn cpu_time(&self) -> Option<(u64, u64)> {
        let folder = Path::new(self.tree.cpuacct.as_ref()?);
        if self.tree.unified {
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

    pub fn charge(&self) -> Option<Charge> {
        let (peak_file, keys) = match self.tree.unified {
            true => ("memory.peak", ["anon", "file", "shmem"]),
            false => ("memory.max_usage_in_bytes", ["total_rss", "total_cache", "total_shmem"]),
        };
        // The peak is read first, so that the cache which grows meanwhile is not in it.
        let peak_bytes = get(self.memory()?, peak_file).parse().ok();
        let stat = get(self.memory()?, "memory.stat");
        let [anonymous, files, shared] = keys.map(|key| counter_in(&stat, key));
        Some(Charge {
            resident_bytes: anonymous? + shared?,
            cached_bytes: files?.saturating_sub(shared?),
            peak_bytes,
        })
    }
}

fn failed_in(folder: &Path) -> impl Fn(cgroups_rs::fs::error::Error) -> io::Error {
    move |error| at(folder, io::Error::other(error.to_string()))
}
