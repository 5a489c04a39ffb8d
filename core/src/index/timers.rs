//! An ordered set of timers, with at most one for each job.

use imbl::{OrdMap, OrdSet};
use muster_slurm::units::{JobId, Time};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct JobTimers {
    by_job: OrdMap<JobId, Time>,
    by_time: OrdSet<(Time, JobId)>,
}

impl JobTimers {
    pub fn set(&mut self, job: JobId, time: Option<Time>) {
        if let Some(old) = self.by_job.remove(&job) {
            self.by_time.remove(&(old, job));
        }
        if let Some(time) = time {
            self.by_job.insert(job, time);
            self.by_time.insert((time, job));
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.by_time.get_min().map(|(time, _)| *time)
    }

    /// The first job whose time has come.
    pub fn due(&self, now: Time) -> Option<JobId> {
        self.by_time.get_min().filter(|(time, _)| *time <= now).map(|(_, job)| *job)
    }
}
