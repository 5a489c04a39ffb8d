//! Tracks the peak resident memory of each task and of all tasks together, without the page cache.
//! The same samples give each task's virtual size, and what it has read and written.
//!
//! Samples give the sum over a task's processes. The kernel's high-water mark for each process
//! catches peaks between samples. That mark includes mapped files, so `peak_of` limits its use.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use muster_proto::v1::TaskPeaks;

use crate::cgroup::MemoryCharge;
use crate::machine::process::{ProcessMemory, Traffic};

const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
/// Slurm's default for `JobAcctGatherFrequency`.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(30);
/// A pause is at most the time run so far divided by this, so that a short task also gets several
/// samples.
const PAUSES_IN_AGE: u32 = 4;
/// A pause is at least this many times a sample's CPU time, unless the requested interval is
/// shorter.
const PAUSE_PER_COST: u32 = 100;
/// A process that maps more than this is assumed to map data files, and not only its own code.
const MANY_FILE_BYTES: u64 = 32 << 20;

/// When the next sample is due.
pub struct SampleSchedule {
    started: Instant,
    interval: Duration,
    pub due: Instant,
}

impl SampleSchedule {
    /// An interval of 0 selects the default.
    pub fn start(now: Instant, interval_s: u32) -> Self {
        let asked = (interval_s > 0).then(|| Duration::from_secs(interval_s.into()));
        Self {
            started: now,
            interval: asked.unwrap_or(DEFAULT_INTERVAL),
            due: now + SHORTEST_PAUSE,
        }
    }

    /// Schedules the next sample, after one that began at `now` and took `cost` of CPU time.
    pub fn advance(&mut self, now: Instant, cost: Duration) {
        let by_age = (now - self.started) / PAUSES_IN_AGE;
        self.due = now + by_age.max(SHORTEST_PAUSE).max(cost * PAUSE_PER_COST).min(self.interval);
    }
}

#[derive(Clone, Copy, Default)]
struct TaskPeak {
    /// The highest sampled sum over the task's processes.
    sampled: u64,
    /// The largest high-water mark of any of the task's processes.
    high_water: u64,
    maps_many_files: bool,
    virtual_bytes: u64,
    /// Of the processes that the supervisor has reaped, and the most that was seen with the live ones.
    reaped_traffic: Traffic,
    traffic: Traffic,
}

#[derive(Default)]
pub struct MemoryPeaks {
    /// Maps the pid of each task's first process, which is also its session id, to the task's
    /// index.
    first_pids: BTreeMap<i32, usize>,
    tasks: Vec<TaskPeak>,
    /// The task of each process in the last sample, in case the process has since been orphaned.
    owners: BTreeMap<i32, usize>,
    /// The resident bytes of all tasks together, at the last sample.
    pub now_bytes: u64,
    sampled_bytes: u64,
    most_cached_bytes: u64,
    /// The cgroup's peak minus the most cache that was seen, if the kernel keeps a peak.
    ceiling: Option<u64>,
}

impl MemoryPeaks {
    pub fn new(first_pids: impl Iterator<Item = i32>) -> Self {
        let first_pids = BTreeMap::from_iter(first_pids.zip(0..));
        Self { tasks: vec![TaskPeak::default(); first_pids.len()], first_pids, ..Self::default() }
    }

    pub fn sample(
        &mut self,
        processes: &BTreeMap<i32, ProcessMemory>,
        charge: Option<MemoryCharge>,
    ) {
        // Processes of an unknown task are grouped by session, and their group is not added to any
        // task's sum.
        let mut groups = BTreeMap::<Result<usize, i32>, Vec<&ProcessMemory>>::new();
        let mut owners = BTreeMap::new();
        for (&pid, process) in processes {
            let owner = self.owner(pid, processes);
            owners.extend(owner.map(|task| (pid, task)));
            groups.entry(owner.ok_or(process.session)).or_default().push(process);
        }
        self.owners = owners;
        // Forked processes each count the pages that they share. The cgroup counts those pages
        // once, so it caps the sum.
        let sum_of = |group: &[&ProcessMemory]| {
            let sizes = || group.iter().map(|process| process.resident_bytes);
            let most = charge.map_or(u64::MAX, |charge| charge.resident_bytes);
            sizes().sum::<u64>().min(most).max(sizes().max().unwrap_or(0))
        };
        for (owner, group) in &groups {
            let Some(task) = self.tasks.get_mut(owner.unwrap_or(0)) else { continue };
            task.sampled = task.sampled.max(sum_of(group));
            task.virtual_bytes =
                task.virtual_bytes.max(group.iter().map(|it| it.virtual_bytes).sum());
            for way in 0..task.traffic.len() {
                let live: u64 = group.iter().map(|process| process.traffic[way]).sum();
                task.traffic[way] = task.traffic[way].max(task.reaped_traffic[way] + live);
            }
            for process in group {
                task.high_water = task.high_water.max(process.high_water_bytes);
                task.maps_many_files |= process.file_bytes > MANY_FILE_BYTES;
            }
        }
        let summed = || groups.values().map(|group| sum_of(group)).sum();
        self.now_bytes = charge.map_or_else(summed, |charge| charge.resident_bytes);
        self.sampled_bytes = self.sampled_bytes.max(self.now_bytes);
        if let Some(charge) = charge {
            self.most_cached_bytes = self.most_cached_bytes.max(charge.cached_bytes);
            let uncached =
                charge.peak_bytes.map(|peak| peak.saturating_sub(self.most_cached_bytes));
            self.ceiling = self.ceiling.max(uncached);
        }
    }

    /// Records the high-water mark of a reaped process, which covers the children that it had
    /// reaped.
    pub fn reaped(&mut self, pid: i32, high_water_bytes: u64, traffic: Traffic) {
        let owner = self.known_owner(pid).or((self.tasks.len() == 1).then_some(0));
        if let Some(task) = owner.and_then(|index| self.tasks.get_mut(index)) {
            task.high_water = task.high_water.max(high_water_bytes);
            for (way, bytes) in traffic.into_iter().enumerate() {
                task.reaped_traffic[way] += bytes;
                task.traffic[way] = task.traffic[way].max(task.reaped_traffic[way]);
            }
        }
    }

    fn owner(&self, pid: i32, processes: &BTreeMap<i32, ProcessMemory>) -> Option<usize> {
        if self.tasks.len() == 1 {
            return Some(0);
        }
        // Pids that are reused during a sample could make the chain of parents a loop.
        std::iter::successors(Some(pid), |pid| Some(processes.get(pid)?.parent))
            .take(processes.len())
            .find_map(|pid| {
                self.known_owner(pid).or_else(|| self.known_owner(processes.get(&pid)?.session))
            })
    }

    fn known_owner(&self, pid: i32) -> Option<usize> {
        self.first_pids.get(&pid).or_else(|| self.owners.get(&pid)).copied()
    }

    fn peak_of(&self, task: &TaskPeak) -> u64 {
        let mark = if task.maps_many_files { 0 } else { task.high_water };
        task.sampled.max(mark.min(self.ceiling.unwrap_or(u64::MAX)))
    }

    /// Returns `None` if there is no task. `max_rank` is the largest task's index on this node.
    pub fn resident(&self) -> Option<TaskPeaks> {
        self.of_tasks(|task| self.peak_of(task))
    }

    /// The virtual size, which is unknown if no sample saw a task, and the bytes read and written.
    pub fn size_and_traffic(&self) -> [Option<TaskPeaks>; 3] {
        [
            self.of_tasks(|task| task.virtual_bytes).filter(|peaks| peaks.max_bytes > 0),
            self.of_tasks(|task| task.traffic[0]),
            self.of_tasks(|task| task.traffic[1]),
        ]
    }

    fn of_tasks(&self, figure: impl Fn(&TaskPeak) -> u64) -> Option<TaskPeaks> {
        let peaks = Vec::from_iter(self.tasks.iter().map(figure));
        let max_bytes = *peaks.iter().max()?;
        Some(TaskPeaks {
            max_bytes,
            max_rank: peaks.iter().position(|&peak| peak == max_bytes)? as u32,
            max_node: 0,
            total_bytes: peaks.iter().sum(),
            tasks: peaks.len() as u32,
        })
    }

    /// Returns the peak of all tasks together. Only the cgroup can tell whether tasks peaked at the
    /// same time between two samples.
    pub fn whole_bytes(&self) -> u64 {
        let TaskPeaks { max_bytes, total_bytes, .. } = self.resident().unwrap_or_default();
        self.sampled_bytes.max(max_bytes).max(total_bytes.min(self.ceiling.unwrap_or(0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Each tuple is a pid, its parent, its session and its MiB.
    fn processes(list: &[(i32, i32, i32, u64)]) -> BTreeMap<i32, ProcessMemory> {
        let entry = |&(pid, parent, session, mib): &(i32, i32, i32, u64)| {
            (
                pid,
                ProcessMemory {
                    parent,
                    session,
                    resident_bytes: mib * MIB,
                    ..ProcessMemory::default()
                },
            )
        };
        list.iter().map(entry).collect()
    }

    fn charge(resident: u64, cached: u64, peak: Option<u64>) -> Option<MemoryCharge> {
        Some(MemoryCharge {
            resident_bytes: resident * MIB,
            cached_bytes: cached * MIB,
            peak_bytes: peak.map(|mib| mib * MIB),
        })
    }

    /// The largest task's MiB and index, and the MiB of all together.
    fn figures(peaks: &MemoryPeaks) -> (u64, u32, u64) {
        let resident = peaks.resident().unwrap();
        (resident.max_bytes / MIB, resident.max_rank, peaks.whole_bytes() / MIB)
    }

    #[test]
    fn a_task_has_its_descendants_and_orphans_and_no_others() {
        let mut peaks = MemoryPeaks::new([10, 20].into_iter());
        let first = [(10, 1, 10, 50), (20, 1, 20, 10), (21, 20, 21, 30), (22, 1, 20, 30)];
        peaks.sample(&processes(&first), None);
        assert_eq!(figures(&peaks), (70, 1, 120));
        let second = [(10, 1, 10, 50), (20, 1, 20, 10), (21, 1, 21, 80), (30, 1, 30, 60)];
        peaks.sample(&processes(&second), None);
        assert_eq!(figures(&peaks), (90, 1, 200));
    }

    #[test]
    fn pages_that_forks_share_count_once_in_a_cgroup() {
        let mut peaks = MemoryPeaks::new([10].into_iter());
        peaks.sample(&processes(&[(10, 1, 10, 100), (11, 10, 10, 100)]), charge(110, 0, None));
        assert_eq!(figures(&peaks), (110, 0, 110));
    }

    #[test]
    fn the_cache_moves_no_figure_with_or_without_a_kernels_peak() {
        for kernels in [None, Some(702), Some(1000)] {
            let mut peaks = MemoryPeaks::new([10].into_iter());
            peaks.sample(&processes(&[(10, 1, 10, 150), (11, 10, 10, 150)]), charge(300, 0, None));
            peaks.reaped(10, 150 * MIB, [0; 2]);
            peaks.sample(&processes(&[]), charge(0, 0, kernels));
            assert_eq!(figures(&peaks), (300, 0, 300));
        }
    }

    #[test]
    fn a_peak_between_samples_counts_unless_it_was_of_mapped_files() {
        let unsampled = |charge| {
            let mut peaks = MemoryPeaks::new([10, 20].into_iter());
            peaks.reaped(10, 100 * MIB, [0; 2]);
            peaks.reaped(20, 200 * MIB, [0; 2]);
            peaks.sample(&processes(&[]), charge);
            figures(&peaks)
        };
        assert_eq!(unsampled(None), (200, 1, 200));
        assert_eq!(unsampled(charge(0, 0, Some(300))), (200, 1, 300));
        assert_eq!(unsampled(charge(0, 296, Some(300))), (4, 0, 4));

        let mut peaks = MemoryPeaks::new([10].into_iter());
        let mut mapping = processes(&[(10, 1, 10, 5)]);
        mapping.entry(10).or_default().file_bytes = 700 * MIB;
        peaks.sample(&mapping, None);
        peaks.reaped(10, 705 * MIB, [0; 2]);
        assert_eq!(figures(&peaks), (5, 0, 5));
    }

    #[test]
    fn samples_thin_out_to_the_interval_and_never_beyond() {
        let start = Instant::now();
        let pause = |interval_s, age_s, cost_ms| {
            let mut schedule = SampleSchedule::start(start, interval_s);
            let now = start + Duration::from_secs(age_s);
            schedule.advance(now, Duration::from_millis(cost_ms));
            (schedule.due - now).as_millis()
        };
        assert_eq!([pause(0, 0, 0), pause(0, 8, 0), pause(0, 9999, 0)], [50, 2000, 30_000]);
        assert_eq!([pause(0, 0, 20), pause(1, 0, 20), pause(1, 9999, 0)], [2000, 1000, 1000]);
    }
}
