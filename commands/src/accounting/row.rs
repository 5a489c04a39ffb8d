//! A row of accounting: an attempt of a job, or one of its steps.

use std::collections::BTreeMap;

use muster_proto::v1::{ContainerImage, GpuUsage, JobState, Usage};
use muster_slurm::syntax::duration;
use muster_slurm::usage::add_peaks;

use super::memory::ResidentMemory;
use crate::table::CellValue;
use crate::views::job::{DisplayedJob, JobExitCode, seconds_between};
use crate::views::states;
use crate::views::states::JobStateName;
use crate::views::step::DisplayedStep;
use crate::views::tres::DisplayedTres;

#[derive(Clone, Copy)]
pub struct AccountingRow<'a> {
    pub job: DisplayedJob<'a>,
    pub step: Option<DisplayedStep<'a>>,
    /// The row's start and end, which `--truncate` may have moved.
    pub start_ms: Option<i64>,
    pub end_ms: Option<i64>,
    /// The CPU time summed over all nodes, and the highest of their memory peaks.
    pub usage: Option<Usage>,
    /// The resident memory, which only a step has.
    pub rss: Option<ResidentMemory>,
    pub submit_line: &'a [u8],
    /// 0 unless the command has looked it up.
    pub qos_id: u32,
}

/// The job's state in accounting, which has no state for a job that is configuring or being
/// stopped, or for a special hold.
pub fn state_of(job: &DisplayedJob) -> &'static JobStateName {
    match job.state() {
        JobState::Configuring | JobState::Completing => states::of(JobState::Running),
        JobState::SpecialExit => states::of(JobState::Pending),
        state @ (JobState::NodeFail | JobState::Preempted) => states::of(state),
        _ if job.view.requeued => &states::REQUEUED,
        state => states::of(state),
    }
}

/// Counts jobs by the name of their state in accounting. Each waiting task of an array counts.
pub fn count_by_state(jobs: &[DisplayedJob]) -> BTreeMap<&'static str, usize> {
    let mut counts = BTreeMap::new();
    for job in jobs {
        *counts.entry(state_of(job).long).or_default() += job.unfolded().count();
    }
    counts
}

/// Adds the CPU times, and takes the higher memory peak.
pub fn combined_usage(a: Usage, b: Usage) -> Usage {
    Usage {
        user_us: a.user_us.saturating_add(b.user_us),
        system_us: a.system_us.saturating_add(b.system_us),
        peak_memory_bytes: a.peak_memory_bytes.max(b.peak_memory_bytes),
        gpus: a.gpus.or(b.gpus),
        resident: None,
        virtual_size: add_peaks(a.virtual_size, b.virtual_size),
        read: add_peaks(a.read, b.read),
        written: add_peaks(a.written, b.written),
    }
}

impl<'a> AccountingRow<'a> {
    /// The row of a job, whose usage is the combined usage of its steps.
    pub fn of_job(job: DisplayedJob<'a>) -> Self {
        let usage = DisplayedStep::all(job).filter_map(|step| step.usage()).reduce(combined_usage);
        let start_ms = job.start_ms();
        let end_ms = job.view.end_ms;
        Self { job, step: None, start_ms, end_ms, usage, rss: None, submit_line: &[], qos_id: 0 }
    }

    pub fn of_step(step: DisplayedStep<'a>) -> Self {
        Self {
            job: step.job,
            step: Some(step),
            start_ms: step.start_ms(),
            end_ms: step.end_ms(),
            usage: step.usage(),
            rss: ResidentMemory::of_step(step),
            submit_line: &[],
            qos_id: 0,
        }
    }

    pub fn id(&self) -> CellValue<'a> {
        self.step.map_or_else(|| self.job.full_id(), |step| step.full_id())
    }

    /// The numeric id. Each task of an array has its own.
    pub fn raw_id(&self) -> CellValue<'a> {
        let job = self.job.view.id;
        self.step.map_or(job.into(), |step| format!("{job}.{}", step.id()).into())
    }

    pub fn nodes(&self) -> CellValue<'a> {
        self.step.map_or_else(|| self.job.nodes().or("None assigned".into()), |step| step.nodes())
    }

    /// The state to print. The user who cancelled a step is named only if no user cancelled the
    /// job.
    pub fn state(&self) -> CellValue<'a> {
        let of_job = self.job.view.stop.as_ref().and_then(|stop| stop.by_uid);
        let (name, by) = match self.step {
            None => (state_of(&self.job), of_job),
            Some(step) => {
                let own = step.view.and_then(|view| view.stop.as_ref()?.by_uid);
                (states::of(step.shown_state()), own.filter(|_| of_job.is_none()))
            }
        };
        match by.filter(|_| name.state == Some(JobState::Cancelled)) {
            Some(uid) => format!("CANCELLED by {uid}").into(),
            None => name.long.into(),
        }
    }

    /// A job that was stopped shows 0:0, and its step shows the signal.
    pub fn exit_status(&self) -> Option<JobExitCode> {
        let has_code = self.job.view.outcome.as_ref().is_some_and(|it| it.exit_code > 0);
        let own = match self.job.state() {
            JobState::Requeued => has_code && self.job.view.stop.is_none(),
            state => matches!(state, JobState::Failed | JobState::OutOfMemory),
        };
        match self.step {
            Some(step) => step.exit_code(),
            None => Some(self.job.exit_code().filter(|_| own).unwrap_or_default()),
        }
    }

    pub fn exit_code(&self) -> CellValue<'a> {
        self.exit_status().into()
    }

    /// What the row's container was made from, which is known once the row has ended.
    pub fn image(&self) -> Option<&'a ContainerImage> {
        let of_step = self.step.and_then(|step| step.view);
        of_step.map_or(&self.job.view.outcome, |step| &step.outcome).as_ref()?.container.as_deref()
    }

    /// The image that ran, or else the one that was asked for.
    pub fn image_name(&self) -> Option<&'a str> {
        let asked = || self.step.map_or_else(|| self.job.image_name(), |step| step.image_name());
        self.image().map(|image| image.name.as_str()).or_else(asked)
    }

    pub fn allocated(&self) -> DisplayedTres {
        self.step.map_or_else(|| self.job.allocated(), |step| step.tres())
    }

    /// The allocated resources, or the requested resources if there is no allocation.
    pub fn tres(&self) -> DisplayedTres {
        self.step.map_or_else(|| self.job.tres(), |step| step.tres())
    }

    /// The requested resources. `--mem=0` asks for all memory of the job's nodes, so it shows the
    /// allocated memory.
    pub fn requested(&self) -> DisplayedTres {
        match self.step.map_or_else(|| self.job.requested(), |step| step.tres()) {
            asked if asked.memory_mib > 0 => asked,
            asked => DisplayedTres { memory_mib: self.allocated().memory_mib, ..asked },
        }
    }

    /// The current priority of a pending job, or else the priority that the log recorded.
    pub fn priority(&self) -> Option<u32> {
        let view = self.job.view;
        if self.job.is_pending() { Some(view.priority) } else { view.recorded_priority }
    }

    pub fn suspended_ms(&self) -> i64 {
        self.step.map_or(self.job.suspended_ms(), |step| step.suspended_ms())
    }

    pub fn elapsed_s(&self) -> u64 {
        let end = self.end_ms.unwrap_or(self.job.now_ms) - self.suspended_ms();
        self.start_ms.map_or(0, |start| seconds_between(start, end))
    }

    pub fn cpu_time_s(&self) -> u64 {
        self.elapsed_s().saturating_mul(self.tres().cpus)
    }

    /// How long the job was eligible before it started.
    pub fn waited_s(&self) -> u64 {
        let start = self.job.start_ms().unwrap_or(self.job.now_ms);
        self.job.view.eligible_ms.map_or(0, |eligible| seconds_between(eligible, start))
    }

    pub fn waited_cpu_s(&self) -> u64 {
        self.waited_s().saturating_mul(self.job.requested().cpus)
    }

    pub fn max_rss(&self) -> Option<u64> {
        Some(self.rss?.max_bytes)
    }

    pub fn max_rss_node(&self) -> Option<String> {
        self.step?.node(self.rss?.max_node?)
    }

    pub fn max_rss_task(&self) -> Option<u32> {
        self.rss?.max_rank
    }

    pub fn mean_rss(&self) -> Option<u64> {
        self.rss?.mean_bytes()
    }

    pub fn total_rss(&self) -> Option<u64> {
        self.rss?.total_bytes
    }

    pub fn size(&self, bytes: Option<u64>) -> Option<String> {
        bytes.map(|bytes| self.job.units.bytes(bytes))
    }

    /// The tasks of lost nodes have left no figures, and so do not count.
    pub fn per_task(&self, total: Option<u64>) -> Option<u64> {
        let step = self.step?;
        let has_lost_nodes = step.view.is_some_and(|view| !view.lost_nodes.is_empty());
        let measured = self.usage?.resident.filter(|it| has_lost_nodes && it.tasks > 0);
        total?.checked_div(measured.map_or(step.tasks_left(), |it| it.tasks).into())
    }

    pub fn used_cpu_s(&self) -> Option<u64> {
        self.usage.map(|usage| usage.user_us.saturating_add(usage.system_us) / 1_000_000)
    }

    /// The CPU time of a step's only task.
    pub fn task_cpu_s(&self) -> Option<u64> {
        self.measured_task().and(self.used_cpu_s())
    }

    /// Lists the figures that are known. The GPU figures are listed only along with a CPU time.
    pub fn used_tres(&self, cpu_s: Option<u64>, memory_bytes: Option<u64>) -> String {
        let cpu = cpu_s.map(|seconds| format!("cpu={}", duration::padded(seconds)));
        let gpus = cpu_s.and_then(|_| self.used_gpus(self.usage?.gpus));
        let memory = self.size(memory_bytes).map(|size| format!("mem={size}"));
        Vec::from_iter([cpu, gpus, memory].into_iter().flatten()).join(",")
    }

    /// The GPU usage of a job without a script. GPUs are measured per job, and a batch job shows
    /// them in its script's row.
    pub fn allocation_gpus(&self) -> Option<String> {
        let usage = self.job.view.outcome.as_ref()?.usage.filter(|_| !self.job.is_batch())?;
        self.used_gpus(usage.gpus)
    }

    /// Writes the GPU memory and utilisation. The utilisation is a percentage of one GPU.
    fn used_gpus(&self, usage: Option<GpuUsage>) -> Option<String> {
        let GpuUsage { busy_ms, peak_memory_bytes } = usage?;
        let start = self.job.view.start_ms?;
        let end = self.job.view.end_ms.unwrap_or(self.job.now_ms);
        let ran_ms = (end - start - self.job.suspended_ms()).max(1).unsigned_abs();
        let memory = self.job.units.bytes(peak_memory_bytes);
        let busy = busy_ms.saturating_mul(100);
        Some(format!("gres/gpumem={memory},gres/gpuutil={}", busy / ran_ms))
    }

    /// The node on which the usage was measured, if the step has only one.
    pub fn sole_node(&self) -> Option<&'a str> {
        self.usage.and(self.step?.sole_node())
    }

    /// The rank whose CPU time is known. CPU time is not measured per task, so this needs a step of
    /// one task.
    pub fn measured_task(&self) -> Option<u32> {
        self.usage.and((self.step?.tasks() == 1).then_some(0))
    }

    /// Writes a CPU time, with milliseconds if it is under an hour.
    pub fn used(&self, microseconds: fn(Usage) -> u64) -> CellValue<'a> {
        let milliseconds = self.usage.map_or(0, microseconds) / 1000;
        let seconds = milliseconds / 1000;
        if milliseconds == 0 || seconds >= 3600 {
            return CellValue::Padded(seconds);
        }
        format!("{:02}:{:02}.{:03}", seconds / 60, seconds % 60, milliseconds % 1000).into()
    }
}
