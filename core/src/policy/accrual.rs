//! Limits on how many pending jobs gain priority by their age. A job under such a limit gains none
//! until an event gives it a place.

use std::collections::BTreeMap;

use muster_proto::v1::event::Kind;
use muster_slurm::limits::JOBS_PER_COMMAND;
use muster_slurm::units::Time;

use super::limits::JobLimits;
use crate::facts::Job;
use crate::index::{LimitScope, priority_flags};
use crate::state::State;

fn has_limits(state: &State) -> bool {
    state.directory().limits_accrual() && !priority_flags(state.config()).accrue_always
}

/// The limits are those of the job's first partition.
fn limits(state: &State, job: &Job) -> Vec<(LimitScope, u64)> {
    let first = job.partitions().first().and_then(|name| state.layout().find_partition(name));
    let first = first.filter(|_| has_limits(state));
    let all = first.map(|partition| JobLimits::new(state, job.uid(), &job.spec, &partition.config));
    all.iter().flat_map(JobLimits::accrual_limits).collect()
}

/// Since when a pending job that has been `eligible` since then gains priority, if it does.
pub fn since(state: &State, job: &Job, eligible: Time) -> Option<Time> {
    match limits(state, job).is_empty() {
        true => always_since(state, job).or(Some(eligible)),
        false => state.accruing().get(&job.id()).map(|since| eligible.max(*since)),
    }
}

/// Under `PriorityFlags=ACCRUE_ALWAYS`, since when a job gains priority, whatever it waits for.
pub fn always_since(state: &State, job: &Job) -> Option<Time> {
    priority_flags(state.config()).accrue_always.then_some(job.submitted)
}

/// How many jobs have places in each scope. Each task of an array counts.
pub fn places(state: &State) -> BTreeMap<LimitScope, u64> {
    let mut taken = BTreeMap::new();
    for job in state.accruing().keys().filter_map(|id| state.job(*id)) {
        for scope in state.scopes(job.uid(), &job.spec, job.partitions()) {
            *taken.entry(scope).or_default() += u64::from(job.task_count());
        }
    }
    taken
}

/// Gives the free places to the jobs that have waited longest.
pub fn grant_places(state: &State) -> Vec<Kind> {
    if !has_limits(state) {
        return Vec::new();
    }
    let mut taken = places(state);
    let mut waiting = BTreeMap::new();
    for (_, ranks) in state.layout().partitions().iter().flat_map(|it| state.queue(it).groups()) {
        let mut jobs =
            ranks.iter().filter_map(|rank| Some((rank, state.job(rank.job)?))).peekable();
        let limits = jobs.peek().map(|(_, first)| limits(state, first)).unwrap_or_default();
        let free = |(scope, most): &(LimitScope, u64)| {
            most.saturating_sub(taken.get(scope).copied().unwrap_or(0)) as usize
        };
        let room = limits.iter().map(free).min().unwrap_or(0).min(JOBS_PER_COMMAND);
        let placeless = jobs.filter(|(rank, _)| !state.accruing().contains_key(&rank.job));
        waiting.extend(placeless.take(room).map(|(rank, job)| ((rank.since, rank.job), job)));
    }
    let granted = waiting.into_values().filter(|job| take_place(state, &mut taken, job));
    granted.map(|job| Kind::JobAccruing(job.id().0)).take(JOBS_PER_COMMAND).collect()
}

/// Counts the job among the places that are `taken`, if its limits have room.
pub fn take_place(state: &State, taken: &mut BTreeMap<LimitScope, u64>, job: &Job) -> bool {
    let limits = limits(state, job);
    let has_room = limits.iter().all(|(scope, most)| taken.get(scope).unwrap_or(&0) < most);
    for scope in state.scopes(job.uid(), &job.spec, job.partitions()) {
        *taken.entry(scope).or_default() += u64::from(has_room) * u64::from(job.task_count());
    }
    has_room
}
