//! Which jobs belong to a span of history.

use muster_proto::v1::JobState;
use muster_slurm::units::Time;

use crate::decide::JobMatcher;
use crate::facts::Job;

#[derive(Clone, Copy)]
pub struct TimeWindow {
    pub since: Time,
    pub until: Time,
}

impl TimeWindow {
    pub fn new(since_ms: Option<i64>, until_ms: Option<i64>) -> Self {
        Self { since: Time(since_ms.unwrap_or(0)), until: until_ms.map_or(Time::FOR_EVER, Time) }
    }

    /// Whether the job existed within the window, in one of the filter's states if it names any.
    pub fn holds(self, job: &Job, filter: &JobMatcher) -> bool {
        let started = job.run().map(|run| run.started);
        let ended = job.end().map_or(Time::FOR_EVER, |end| end.at);
        let overlaps = |from: Time, to: Time| from <= self.until && self.since <= to;
        let was_in = |state: &JobState| match state {
            JobState::Pending => overlaps(job.submitted, started.unwrap_or(ended)),
            JobState::Running => started.is_some_and(|started| overlaps(started, ended)),
            JobState::Resizing => {
                let mut losses = job.run().into_iter().flat_map(|run| &run.losses);
                losses.any(|loss| overlaps(Time(loss.at_ms), Time(loss.at_ms)))
            }
            JobState::Configuring
            | JobState::Completing
            | JobState::Suspended
            | JobState::SpecialExit => job.state() == *state,
            _ => job.state() == *state && overlaps(ended, ended),
        };
        let in_window = if filter.states.is_empty() {
            overlaps(job.submitted, ended)
        } else {
            filter.states.iter().any(was_in)
        };
        in_window && filter.has_matched(job)
    }
}
