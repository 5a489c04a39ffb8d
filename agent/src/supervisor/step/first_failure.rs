//! Picks the task that failed first on this node, among those that failed by themselves.

use muster_proto::v1::{FailedTask, TaskEnd, Usage};
use muster_slurm::units::Time;

use crate::supervisor::process::start::TaskProcess;

/// The signals with which Muster ends a task. A task may catch one, and exit in any way.
const ENDING_SIGNALS: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGKILL];
/// How the detail of a task's fault begins if its program could not be executed.
const NOT_EXECUTED: &str = "execve()";

#[derive(Default)]
pub struct FirstFailure(Option<FailedTask>);

impl FirstFailure {
    /// Considers a task that has just ended. Tasks that were reaped together must have the same `time`.
    pub fn note(&mut self, end: &TaskEnd, task: &TaskProcess, time: Time) {
        let mut provoking = ENDING_SIGNALS.into_iter().chain([end.signal as i32]);
        if (end.exit_code, end.signal) == (0, 0) || provoking.any(|it| task.was_sent(it)) {
            return;
        }
        let failed = FailedTask {
            rank: end.rank,
            node: String::new(),
            exit_code: end.exit_code,
            signal: end.signal,
            out_of_memory: end.out_of_memory,
            not_executed: end.failure.starts_with(NOT_EXECUTED),
            time_ms: time.0,
        };
        let candidates = self.0.take().into_iter().chain([failed]);
        self.0 = candidates.min_by_key(muster_slurm::failure::order);
    }

    /// Accounts for an OOM kill that names no one task: that of a child whose task went on, or that
    /// of all tasks together. `usage` must have ranks, not indexes.
    pub fn note_oom_kill(&mut self, usage: Option<Usage>, killed_all: bool, now: Time) {
        let Some(largest) = usage.and_then(|usage| usage.resident) else { return };
        let unknown = || FailedTask { out_of_memory: true, time_ms: now.0, ..<_>::default() };
        let is_unknown = self.0.is_none();
        let first = self.0.get_or_insert_with(unknown);
        if is_unknown || first.out_of_memory && killed_all {
            first.rank = largest.max_rank;
        }
    }

    pub fn take(&mut self) -> Option<Box<FailedTask>> {
        self.0.take().map(Box::new)
    }
}
