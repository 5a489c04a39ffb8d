//! Publishes what the leader's loop is doing, so that other threads can report it if the loop is
//! stuck.

use std::sync::Mutex;
use std::time::Duration;

use muster_core::index::focus::CurrentJob;
use muster_proto::v1::Stall;
use muster_slurm::cost::{Cost, CostGauge};
use muster_slurm::units::JobId;
use tokio::time::Instant;

use crate::lock::lock;
use crate::panic_guard::contain;
use crate::platform::LeaderWork;

/// Work that lasts this long is reported as a stall. No work within the limits takes a fifth as
/// long.
const STUCK: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct LeaderActivity {
    current: Mutex<Option<(Instant, LeaderWork)>>,
    focus: CurrentJob,
}

impl LeaderActivity {
    /// Runs `work`, and returns its result and its cost. If it panics, the error is the job that it
    /// was working on, if any.
    pub fn run<T>(
        &self,
        task: &LeaderWork,
        work: impl FnOnce() -> T,
    ) -> Result<(T, Cost), Option<JobId>> {
        self.focus.begin();
        *lock(&self.current) = Some((Instant::now(), task.clone()));
        let gauge = CostGauge::start();
        let result = contain(work);
        *lock(&self.current) = None;
        CurrentJob::end();
        result.map(|result| (result, gauge.read())).map_err(|_| self.focus.job())
    }

    pub fn stall(&self) -> Option<Stall> {
        let (since, task) =
            lock(&self.current).clone().filter(|(since, _)| since.elapsed() >= STUCK)?;
        let lasted_ms = since.elapsed().as_millis() as u64;
        let job = self.focus.job();
        Some(Stall { lasted_ms, activity: task.to_string(), job: job.unwrap_or_default().0 })
    }
}
