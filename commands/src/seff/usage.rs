//! The resources that an attempt held, and how much of them it used.

use muster_slurm::syntax::duration::padded;

use super::peak::peak_bytes;
use crate::accounting::row::AccountingRow;
use crate::views::job::DisplayedJob;
use crate::views::tres::DisplayedTres;

pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).clamp(2, 4);
    let unit = ["MB", "GB", "TB"][power as usize - 2];
    format!("{:.2} {unit}", bytes as f64 / 1024_f64.powi(power as i32))
}

/// The milliseconds for which CPUs or GPUs were busy and were held, each summed over the devices.
#[derive(Clone, Copy, Default)]
pub struct DeviceTime {
    busy: u64,
    held: u64,
}

impl DeviceTime {
    fn and(self, other: Self) -> Self {
        let busy = self.busy.saturating_add(other.busy);
        let held = self.held.saturating_add(other.held);
        Self { busy, held }
    }

    pub fn percent(self) -> f64 {
        percent(self.busy, self.held)
    }

    fn lines(self, device: &str, unit: &str) -> [String; 2] {
        let time = |milliseconds: u64| padded(milliseconds.saturating_add(500) / 1000);
        [
            format!("{device} Utilized: {}", time(self.busy)),
            format!(
                "{device} Efficiency: {:.2}% of {} {unit}-walltime",
                self.percent(),
                time(self.held)
            ),
        ]
    }
}

fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { 100.0 * part as f64 / whole as f64 }
}

#[derive(Clone, Copy)]
pub struct JobEfficiency {
    pub wall_s: u64,
    pub cpus: DeviceTime,
    /// The peak on any one node, and the most that was held on any one node, both in bytes.
    pub memory: u64,
    pub memory_held: u64,
    has_gpus: bool,
    /// The time of the GPUs that were measured.
    gpus: DeviceTime,
    gpu_memory: u64,
}

impl JobEfficiency {
    /// Gives `None` until the attempt has run and ended.
    pub fn of(job: &DisplayedJob) -> Option<Self> {
        job.view.end_ms.and(job.view.start_ms)?;
        let held = |count: fn(DisplayedTres) -> u64| {
            job.over_sizes(|size| {
                let span = size.view.end_ms.zip(size.view.start_ms);
                let ran_ms = span.map_or(0, |(end, start)| end - start - size.suspended_ms());
                count(size.allocated()).saturating_mul(ran_ms.max(0).unsigned_abs())
            })
        };
        let tres = job.allocated();
        let used = AccountingRow::of_job(*job).usage.unwrap_or_default();
        let gpus = job.view.outcome.as_ref().and_then(|outcome| outcome.usage?.gpus);
        let largest_share = job.shares().iter().map(|share| share.memory_mib).max();
        Some(Self {
            wall_s: job.elapsed_s(),
            cpus: DeviceTime {
                busy: used.user_us.saturating_add(used.system_us) / 1000,
                held: held(|tres| tres.cpus),
            },
            memory: peak_bytes(job),
            memory_held: largest_share?.saturating_mul(1 << 20),
            has_gpus: tres.gpus > 0,
            gpus: gpus
                .map(|gpus| DeviceTime { busy: gpus.busy_ms, held: held(|tres| tres.gpus) })
                .unwrap_or_default(),
            gpu_memory: gpus.map_or(0, |gpus| gpus.peak_memory_bytes),
        })
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            wall_s: self.wall_s.saturating_add(other.wall_s),
            cpus: self.cpus.and(other.cpus),
            memory: self.memory.max(other.memory),
            memory_held: self.memory_held.max(other.memory_held),
            has_gpus: self.has_gpus || other.has_gpus,
            gpus: self.gpus.and(other.gpus),
            gpu_memory: self.gpu_memory.max(other.gpu_memory),
        }
    }

    pub fn memory_percent(&self) -> f64 {
        percent(self.memory, self.memory_held)
    }

    pub fn of_cpus(&self) -> [String; 2] {
        self.cpus.lines("CPU", "core")
    }

    pub fn of_gpus(&self) -> Vec<String> {
        let memory = format!("GPU Memory Utilized: {}", size(self.gpu_memory));
        match self.gpus.held {
            _ if !self.has_gpus => Vec::new(),
            0 => vec!["GPU Efficiency: not measured".into()],
            _ => self.gpus.lines("GPU", "GPU").into_iter().chain([memory]).collect(),
        }
    }
}
