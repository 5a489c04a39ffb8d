//! Which jobs are kept by an `srun` or `salloc` that watches them, or would if its host's agent were there.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_core::attendance::HOST_PATIENCE;
use muster_slurm::units::JobId;
use tokio::time::Instant;

/// How soon after an answer a watcher asks again.
const TURNAROUND: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Watchers {
    /// Since the last `take`.
    asked: BTreeSet<JobId>,
    /// The host of each job's last watcher, and when that should have asked again.
    due: BTreeMap<JobId, (String, Instant)>,
    /// When each host's agent was last heard.
    heard: BTreeMap<String, Instant>,
}

impl Watchers {
    /// A watch has come, which is answered within `held`.
    pub fn note(&mut self, job: JobId, host: &str, held: Duration) {
        self.asked.insert(job);
        self.due.insert(job, (host.to_owned(), Instant::now() + held + TURNAROUND));
    }

    pub fn hear(&mut self, host: String) {
        self.heard.insert(host, Instant::now());
    }

    /// The jobs that count as watched since the last call. A watcher's silence says nothing of it
    /// until its agent has been heard after it was due.
    pub fn take(&mut self) -> BTreeSet<JobId> {
        self.due.retain(|_, (host, due)| {
            due.elapsed() < HOST_PATIENCE && self.heard.get(host).is_some_and(|heard| *heard < *due)
        });
        std::mem::take(&mut self.asked).into_iter().chain(self.due.keys().copied()).collect()
    }
}
