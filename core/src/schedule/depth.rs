//! What `SchedulerParameters` says about how far the scheduler looks: which jobs may keep nodes
//! from those behind them, and how many jobs a plan tries and books.

use std::collections::BTreeMap;

use muster_proto::v1::SchedulerParameters;
use muster_slurm::units::{JobId, Minutes, Time, Uid};

use super::permit::{PolicyVeto, StartPermit};
use crate::facts::Job;
use crate::index::{Partition, QueueGroup};
use crate::policy::priority;
use crate::state::State;

/// Whether a job that has been eligible `since` then has reached `bf_min_age_reserve` and
/// `bf_min_prio_reserve`. Until it has, it starts at once or not at all.
pub(super) fn may_keep_nodes(state: &State, since: Time, score: impl FnOnce() -> i64) -> bool {
    state.config().scheduler.is_none_or(
        |SchedulerParameters { min_age_s, min_priority, .. }| {
            state.now().since(since).as_secs() >= min_age_s.into()
                && (min_priority == 0 || priority::shown(score()) >= min_priority)
        },
    )
}

/// Whether `assoc_limit_stop` has a job keep its nodes in spite of `veto`. That is so for a limit
/// on TRES that the job breaks only together with other jobs.
pub(super) fn stops_others(
    state: &State,
    job: &Job,
    group: &QueueGroup,
    partition: &Partition,
    veto: PolicyVeto,
) -> bool {
    state.config().scheduler.is_some_and(|it| it.stops_at_limits)
        && matches!(veto, PolicyVeto::Limit(it) if !it.rule.limit.tres.is_empty() && it.others > 0)
        && !group.keeps_nothing
        && StartPermit::alone(state, job.uid(), &job.spec, &group.demand, partition).is_ok()
}

/// The jobs that one of the `bf_max_job_` options counts together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TriedJobs {
    All,
    OfUser(Uid),
    OfAssociation(u32),
    InPartition(usize),
    OfUserInPartition(Uid, usize),
}

/// Counts what one plan has done, against the options that limit backfill.
pub(super) struct BackfillDepth {
    most: SchedulerParameters,
    window_end: Time,
    tries: BTreeMap<TriedJobs, u32>,
    /// By array and the partition's index: how many tasks have booked a later time.
    array_bookings: BTreeMap<(JobId, usize), u32>,
    starts: u32,
}

impl BackfillDepth {
    pub fn new(state: &State) -> Self {
        let most = state.config().scheduler.filter(|_| state.config().backfill).unwrap_or_default();
        let window_end = match most.window_minutes {
            0 => Time::FOR_EVER,
            minutes => state.now() + Minutes(minutes).horizon(),
        };
        Self {
            most,
            window_end,
            tries: BTreeMap::new(),
            array_bookings: BTreeMap::new(),
            starts: 0,
        }
    }

    /// Whether there are jobs that backfill must leave alone, however well they would fit.
    pub fn is_limited(&self) -> bool {
        let most = &self.most;
        let tries = [
            most.tries,
            most.tries_per_user,
            most.tries_per_association,
            most.tries_per_partition,
            most.tries_per_user_and_partition,
        ];
        tries != [0; 5]
    }

    /// Counts one try of a job or a task. Returns false, and counts nothing, if it would be one too
    /// many.
    pub fn take_try(&mut self, job: &Job, partition: &Partition) -> bool {
        if !self.is_limited() {
            return true;
        }
        let most = &self.most;
        let association = job.spec.association;
        let limits = [
            (TriedJobs::All, most.tries),
            (TriedJobs::OfUser(job.uid()), most.tries_per_user),
            (
                TriedJobs::OfAssociation(association),
                if association == 0 { 0 } else { most.tries_per_association },
            ),
            (TriedJobs::InPartition(partition.index), most.tries_per_partition),
            (
                TriedJobs::OfUserInPartition(job.uid(), partition.index),
                most.tries_per_user_and_partition,
            ),
        ];
        let limits = limits.iter().filter(|(_, most)| *most > 0);
        let has_room = limits.clone().all(|(jobs, most)| self.tries.get(jobs).unwrap_or(&0) < most);
        limits
            .filter(|_| has_room)
            .for_each(|(jobs, _)| *self.tries.entry(*jobs).or_default() += 1);
        has_room
    }

    /// Whether a start is within `bf_window`.
    pub fn reaches(&self, start: Time) -> bool {
        start <= self.window_end
    }

    pub fn count_booking_ahead(&mut self, job: &Job, partition: &Partition) {
        if self.most.bookings_per_array > 0 && job.part.is_some() {
            *self.array_bookings.entry((job.submitted_id(), partition.index)).or_default() += 1;
        }
    }

    /// Whether the job's array has had its `bf_max_job_array_resv` in the partition.
    pub fn is_array_booked(&self, job: &Job, partition: &Partition) -> bool {
        self.array_bookings.get(&(job.submitted_id(), partition.index))
            >= Some(&self.most.bookings_per_array)
    }

    pub fn count_start(&mut self) {
        self.starts += 1;
    }

    /// Whether the plan has had its `bf_max_job_start`.
    pub fn has_started_enough(&self) -> bool {
        (1..=self.starts).contains(&self.most.starts_per_plan)
    }
}
