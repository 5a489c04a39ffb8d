//! A row of accounting: an attempt of a job, or the step of its batch script.

use muster_core::syntax::duration;
use muster_proto::v1::{JobState, Usage};

use crate::table::Value;
use crate::views::job::{ExitCode, Job, seconds_between, share_tres};
use crate::views::states::{self, StateName};
use crate::views::tres::Tres;

#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub job: Job<'a>,
    pub is_step: bool,
    /// The job's own times, unless `--truncate` has moved them.
    pub start_ms: Option<i64>,
    pub end_ms: Option<i64>,
    /// `None` where steps are left out, since usage is theirs.
    pub usage: Option<Usage>,
    pub submit_line: &'a [u8],
}

/// Accounting has no state for a job that is being stopped.
pub fn state_of(job: &Job) -> &'static StateName {
    match job.state() {
        JobState::Completing => states::of(JobState::Running),
        state if job.view.requeued && state != JobState::NodeFail => &states::REQUEUED,
        state => states::of(state),
    }
}

impl<'a> Row<'a> {
    pub fn id(&self) -> Value<'a> {
        let id = self.job.view.id;
        if self.is_step { format!("{id}.batch").into() } else { id.into() }
    }

    pub fn job_state(&self) -> Value<'a> {
        let name = state_of(&self.job);
        match self.job.view.stop.as_ref().and_then(|stop| stop.by_uid) {
            Some(uid) if name.state == Some(JobState::Cancelled) => {
                format!("CANCELLED by {uid}").into()
            }
            _ => name.long.into(),
        }
    }

    pub fn step_state(&self) -> Value<'a> {
        let state = match self.job.exit_code() {
            _ if !self.job.has_ended() => JobState::Running,
            _ if self.job.state() == JobState::OutOfMemory => JobState::OutOfMemory,
            None | Some(ExitCode { signal: 1.., .. }) => JobState::Cancelled,
            Some(ExitCode { status: 1.., .. }) => JobState::Failed,
            Some(_) if self.job.state() == JobState::Completed => JobState::Completed,
            Some(_) => JobState::Cancelled,
        };
        states::of(state).long.into()
    }

    /// A job that was stopped leaves the signal to its step.
    pub fn job_exit_code(&self) -> Value<'a> {
        let own = matches!(self.job.state(), JobState::Failed | JobState::OutOfMemory);
        self.job.exit_code().filter(|_| own).unwrap_or_default().into()
    }

    pub fn step_exit_code(&self) -> Value<'a> {
        if self.job.has_ended() { self.job.exit_code().into() } else { ExitCode::default().into() }
    }

    pub fn allocated(&self) -> Tres {
        match self.job.shares() {
            [first, ..] if self.is_step => share_tres(first),
            _ => self.job.allocated(),
        }
    }

    /// What it was given, or else what it asks for.
    pub fn tres(&self) -> Tres {
        if self.is_step { self.allocated() } else { self.job.tres() }
    }

    pub fn requested(&self) -> Tres {
        if self.is_step { self.allocated() } else { self.job.requested() }
    }

    pub fn elapsed_s(&self) -> u64 {
        let end = self.end_ms.unwrap_or(self.job.now_ms);
        self.start_ms.map_or(0, |start| seconds_between(start, end))
    }

    pub fn cpu_time_s(&self) -> u64 {
        self.elapsed_s().saturating_mul(self.tres().cpus)
    }

    /// How long it was eligible before it started.
    pub fn waited_s(&self) -> u64 {
        let start = self.job.start_ms().unwrap_or(self.job.now_ms);
        self.job.view.eligible_ms.map_or(0, |eligible| seconds_between(eligible, start))
    }

    pub fn waited_cpu_s(&self) -> u64 {
        self.waited_s().saturating_mul(self.job.requested().cpus)
    }

    pub fn peak_memory(&self) -> Option<String> {
        self.usage.map(|usage| self.job.units.bytes(usage.peak_memory_bytes))
    }

    pub fn used_cpu_s(&self) -> Option<u64> {
        self.usage.map(|usage| usage.user_us.saturating_add(usage.system_us) / 1_000_000)
    }

    pub fn used_tres(&self) -> Option<String> {
        Some(format!("cpu={},mem={}", duration::padded(self.used_cpu_s()?), self.peak_memory()?))
    }

    /// Where the usage was measured.
    pub fn measured_node(&self) -> Option<&'a str> {
        self.usage.and(self.job.batch_host())
    }

    pub fn measured_task(&self) -> Option<u32> {
        self.usage.map(|_| 0)
    }

    /// Under an hour, to the millisecond.
    pub fn used(&self, microseconds: fn(Usage) -> u64) -> Value<'a> {
        let milliseconds = self.usage.map_or(0, microseconds) / 1000;
        let seconds = milliseconds / 1000;
        if milliseconds == 0 || seconds >= 3600 {
            return Value::Padded(seconds);
        }
        format!("{:02}:{:02}.{:03}", seconds / 60, seconds % 60, milliseconds % 1000).into()
    }
}
