//! How long jobs run past their time limit, by `OverTimeLimit`, and past their reservation, by
//! `ResvOverRun`.

use muster_slurm::units::{Minutes, Time};

use crate::facts::Job;
use crate::index::reserved::end_of_jobs;
use crate::state::State;

/// The `OverTimeLimit` of the jobs in a partition.
pub fn over_time(state: &State, partition: &str) -> Minutes {
    let own = state.layout().find_partition(partition).and_then(|it| it.config.over_time_minutes);
    Minutes(own.unwrap_or(state.config().over_time_minutes))
}

/// When a running job should end. That is at its time limit or with its reservation, and once it
/// has run past either, at the end of the extra time. If that time has no end, the job is given
/// half its limit more.
pub fn expected_end(state: &State, job: &Job) -> Option<Time> {
    let now = state.now();
    let (run, mut end) = job.running().zip(job.expiry(now))?;
    if end <= now {
        let more = over_time(state, &run.allocation.partition).duration();
        end = more.map_or(now + job.time_limit().horizon() / 2, |more| end + more);
    }
    let name = &job.spec.reservation;
    let overrun = state.reservation(name).and_then(|it| it.overrun_end_ms).map(Time);
    Some(overrun.or_else(|| end_of_jobs(state, name)).map_or(end, |last| last.min(end)))
}
