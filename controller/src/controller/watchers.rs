//! Tracks which jobs are watched by their `srun` or `salloc`. A job also counts as watched, for a
//! limited time, while the watcher's agent is silent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_core::sessions::HOST_PATIENCE;
use muster_slurm::units::JobId;
use tokio::time::Instant;

/// How soon after an answer a watcher is expected to ask again.
const TURNAROUND: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct JobWatchers {
    /// The jobs that were watched since the last `take`.
    asked: BTreeSet<JobId>,
    /// The host of each job's last watcher, and when that watcher should have asked again.
    due: BTreeMap<JobId, (String, Instant)>,
    /// When each host's agent was last heard.
    heard: BTreeMap<String, Instant>,
}

impl JobWatchers {
    /// Records a watch, which will be answered within `held`.
    pub fn note(&mut self, job: JobId, host: &str, held: Duration) {
        self.asked.insert(job);
        self.due.insert(job, (host.to_owned(), Instant::now() + held + TURNAROUND));
    }

    pub fn hear(&mut self, host: String) {
        self.heard.insert(host, Instant::now());
    }

    /// Returns the jobs that count as watched since the last call. A watcher counts as gone only
    /// once its agent has been heard after the watcher was due, or the agent has long been silent.
    pub fn take(&mut self) -> BTreeSet<JobId> {
        self.due.retain(|_, (host, due)| {
            due.elapsed() < HOST_PATIENCE && self.heard.get(host).is_some_and(|heard| *heard < *due)
        });
        std::mem::take(&mut self.asked).into_iter().chain(self.due.keys().copied()).collect()
    }
}
