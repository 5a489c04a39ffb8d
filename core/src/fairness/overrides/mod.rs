//! Finds the requests by which people went beside the policy, and follows their effects.

mod effect;
mod kinds;
mod places;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use effect::{OverrideEffect, OverrideRequest};
use muster_proto::v1::event::Kind;
use muster_proto::v1::r#override::Kind as OverrideKind;
use muster_proto::v1::{Caller, JobSpec, LoggedEvent, Override, Transaction};
use muster_slurm::units::{JobId, Time};
pub use places::PLACES_COMPARED;

use super::queue::{Turn, Waiting};
use super::scope::{AuditScope, user_name};
use crate::facts::{ApplyError, Job};
use crate::policy::priority::Priorities;
use crate::state::State;

/// How many overrides may wait for their next starts. Beyond that, the oldest is given as it is.
const MOST_FOLLOWED: usize = 256;

#[derive(Default)]
pub struct OverrideFinder {
    /// The request that is being read. Its kind is unspecified while it may yet prove to be a `top`.
    request: Option<OverrideRequest>,
    /// The job whose nice value that request lowered first, and how that would favour it.
    lowered: Option<(JobId, Favour)>,
    effects: VecDeque<OverrideEffect>,
    favours: BTreeMap<JobId, Favour>,
}

/// The last override of a live job's turn.
#[derive(Clone)]
pub struct Favour {
    pub index: u64,
    /// As `USER@HOST`.
    pub by: String,
    /// The job before its first override, or `None` if it was submitted with one.
    original: Option<Arc<JobSpec>>,
}

impl Favour {
    /// The turn that a job would have had without its overrides.
    pub fn turn_without(
        &self,
        state: &State,
        priorities: &Priorities,
        own: &Waiting,
    ) -> Option<Turn> {
        let original = self.original.as_ref().unwrap_or(&own.job.spec);
        let spec = JobSpec { priority: None, nice: original.nice.max(0), ..(**original).clone() };
        let job = Arc::new(Job { spec: spec.into(), ..(*own.job).clone() });
        let ways = Waiting::ways_since(state, priorities, &job, own.rank.since).into_iter();
        ways.min_by_key(|way| (way.partition != own.partition, way.turn)).map(|way| way.turn)
    }
}

impl OverrideFinder {
    pub fn favours(&self) -> &BTreeMap<JobId, Favour> {
        &self.favours
    }

    /// Ends the request that is being read, unless `next` is one more of its events.
    pub fn end_request_before(&mut self, next: &LoggedEvent, state: &State, scope: &AuditScope) {
        let goes_on = self.request.as_ref().is_some_and(|OverrideRequest { first, .. }| {
            (first.index, &first.request_id, &first.caller)
                == (next.index, &next.request_id, &next.caller)
        });
        if !goes_on {
            self.end_request(state, scope);
        }
    }

    pub fn end_request(&mut self, state: &State, scope: &AuditScope) {
        self.lowered = None;
        let request = self.request.take().filter(|it| it.kind != OverrideKind::Unspecified);
        let is_listed = scope.lists_overrides && scope.period.contains(&state.now());
        self.effects
            .extend(request.filter(|_| is_listed).map(|it| OverrideEffect::new(it, state, scope)));
    }

    /// Call this before the event is applied.
    pub fn follow(
        &mut self,
        state: &State,
        logged: &LoggedEvent,
        event: &Kind,
    ) -> Result<(), ApplyError> {
        if let Kind::JobStarted(started) = event
            && let Some(job) = state.job(JobId(started.attempt.unwrap_or_default().job))
            && let Some(allocation) = &started.allocation
        {
            self.effects.iter_mut().for_each(|effect| effect.note_start(job, allocation, logged));
        } else if let Kind::JobEnded(ended) = event
            && !ended.requeue
        {
            // The cancellation of a pending job may be undone, and its overrides then count again.
            let job = state.job(JobId(ended.attempt.unwrap_or_default().job));
            if let Some(job) = job.filter(|job| !job.is_pending()) {
                self.favours.remove(&job.id());
            }
        } else if let Kind::TasksSplit(split) = event {
            let inherited = self.favours.get(&JobId(split.from)).cloned();
            self.favours.extend(inherited.map(|favour| (JobId(split.job), favour)));
            // The tasks need an id of their own before the request too, or they would seem to be new.
            if let Some(request) = &mut self.request {
                let events = Vec::from_iter(logged.event.clone());
                request.before.transact(&Transaction { origin: None, events })?;
            }
        } else if let Some(caller) = &logged.caller {
            self.follow_request(state, logged, event, caller);
        }
        Ok(())
    }

    fn follow_request(
        &mut self,
        state: &State,
        logged: &LoggedEvent,
        event: &Kind,
        caller: &Caller,
    ) {
        let Some(user) = &caller.user else { return };
        let found = kinds::classify(state, user, event);
        let reniced = renicing(state, event);
        let Some((kind, job)) =
            found.or(reniced.map(|(id, ..)| (OverrideKind::Unspecified, Some(id))))
        else {
            return;
        };
        let request = self.request.get_or_insert_with(|| OverrideRequest {
            kind: OverrideKind::Unspecified,
            first: logged.clone(),
            more_events: 0,
            jobs: Default::default(),
            before: state.clone(),
        });
        let is_first = request.first.ordinal == logged.ordinal;
        request.more_events += u64::from(!is_first);
        request.jobs.extend(job);
        if request.kind == OverrideKind::Unspecified {
            request.kind = kind;
        }
        let Some(id) = job else { return };
        let earlier = self.favours.get(&id).map(|favour| favour.original.clone());
        let favour = Favour {
            index: logged.index,
            by: format!("{}@{}", user_name(user), caller.host),
            original: earlier.unwrap_or_else(|| state.job(id).map(|job| job.spec.clone())),
        };
        // The log does not name the command. `top` lowers one nice value, and then raises others, where an
        // update would give all its jobs the same value.
        if let Some((_, old, new)) = reniced {
            if is_first && new < old {
                self.lowered = Some((id, favour.clone()));
            } else if let Some((top, favour)) = self.lowered.clone().filter(|_| new > old)
                && state.job(top).is_some_and(|top| top.spec.nice != new)
            {
                request.kind = OverrideKind::Top;
                self.favours.insert(top, favour);
            }
        }
        if matches!(kind, OverrideKind::Priority | OverrideKind::Nice | OverrideKind::Move) {
            self.favours.insert(id, favour);
        }
    }

    /// The overrides whose next starts are all known by `now`, in the order of the log.
    pub fn take_complete(
        &mut self,
        now: Time,
        scope: &AuditScope,
    ) -> impl Iterator<Item = Box<Override>> {
        let complete = std::iter::from_fn(move || {
            let is_due =
                self.effects.len() > MOST_FOLLOWED || self.effects.front()?.is_complete(now);
            is_due.then(|| self.effects.pop_front())?
        });
        complete.filter_map(|effect| effect.finish(scope))
    }
}

/// The job whose nice value an event changes, with the old value and the new.
fn renicing(state: &State, event: &Kind) -> Option<(JobId, i32, i32)> {
    let Kind::JobUpdated(updated) = event else { return None };
    let (job, new) = state.job(JobId(updated.job)).zip(updated.spec.as_ref())?;
    (job.spec.nice != new.nice).then_some((job.id(), job.spec.nice, new.nice))
}
