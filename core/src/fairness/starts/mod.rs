//! Judges each start by the order, the limits and the rules of access that were in force.
//!
//! The scheduler's own word counts for nothing: the order is worked out anew, and a start that is marked as
//! a backfill must be one. But a start is called unexplained only if no honest scheduler could have made it.

mod confirm;
mod line;
mod order;
mod priority;
mod proof;
mod recent;
mod room;
mod rules;
mod start;

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{JobStarted, LoggedEvent};
use muster_slurm::units::{JobId, Time};
use order::{OrderCase, OrderJudge};
use recent::MEMORY;
use start::Start;

use super::exception::{Cause, Exception};
use super::overrides::Favour;
use super::scope::AuditScope;
use crate::facts::Job;
use crate::state::State;

#[derive(Default)]
pub struct StartJudge {
    order: OrderJudge,
    /// The entry of the last event.
    index: u64,
    prelude: Option<Prelude>,
    pub starts: u64,
}

/// A start may begin by splitting a task from its array, and by fitting the job to its partition.
struct Prelude {
    job: JobId,
    /// The id under which the job waited, and the state before those events.
    queued: JobId,
    state: State,
}

type JobCause = (Option<Arc<Job>>, Cause);

impl StartJudge {
    /// Call this before the state's clock is set to the event's time.
    pub fn remember(&mut self, state: &State, logged: &LoggedEvent, scope: &AuditScope) {
        let now = Time(logged.time_ms);
        let hindsight = &mut self.order.hindsight;
        if std::mem::replace(&mut self.index, logged.index) != logged.index {
            self.prelude = None;
            if *scope.period.start() <= now + MEMORY {
                hindsight.recent.add(state, now);
            }
        }
        if now != state.now() || logged.caller.is_some() || !logged.reporter.is_empty() {
            hindsight.round = None;
        }
    }

    /// Call this before the event is applied.
    pub fn follow(
        &mut self,
        state: &State,
        logged: &LoggedEvent,
        event: &Kind,
        scope: &AuditScope,
        favours: &BTreeMap<JobId, Favour>,
    ) -> Vec<Exception> {
        let prelude = self.prelude.take();
        let begin = |job, queued| Prelude { job, queued, state: state.clone() };
        let continued = |job| prelude.filter(|it| it.job == job).unwrap_or_else(|| begin(job, job));
        let (job, causes) = if !scope.period.contains(&state.now()) {
            return Vec::new();
        } else if let Kind::JobStarted(started) = event {
            let id = JobId(started.attempt.unwrap_or_default().job);
            let Some(job) = state.job(id).filter(|job| job.is_pending()) else { return Vec::new() };
            (job, self.judge(state, job, started, continued(id), (scope, favours.get(&id))))
        } else if let (Kind::JobUpdated(updated), None) = (event, &logged.caller) {
            let id = JobId(updated.job);
            self.prelude = Some(continued(id));
            let Some(job) = state.job(id).filter(|job| scope.has_job(job)) else {
                return Vec::new();
            };
            let field = updated.spec.as_ref().and_then(|it| rules::unasked_change(&job.spec, it));
            (job, Vec::from_iter(field.map(|field| (None, Cause::Unasked(field)))))
        } else {
            if let (Kind::TasksSplit(split), None) = (event, &logged.caller) {
                self.prelude = Some(begin(JobId(split.job), JobId(split.from)));
            }
            return Vec::new();
        };
        let exception = |(passed, cause): JobCause| Exception {
            index: logged.index,
            time: state.now(),
            job: (&**job).into(),
            passed: passed.map(|passed| (&*passed).into()),
            cause,
        };
        causes.into_iter().map(exception).collect()
    }

    fn judge(
        &mut self,
        state: &State,
        job: &Arc<Job>,
        started: &JobStarted,
        prelude: Prelude,
        (scope, favour): (&AuditScope, Option<&Favour>),
    ) -> Vec<JobCause> {
        self.order.hindsight.round.get_or_insert_with(|| prelude.state.clone());
        let is_own = scope.has_job(job);
        self.starts += u64::from(is_own);
        if !is_own && scope.pending(state).next().is_none() {
            return Vec::new();
        }
        let queued = prelude.state.job(prelude.queued).unwrap_or(job);
        let (waited_in, queued, since) = match prelude.state.eligibility(queued) {
            Ok(ready) => (&prelude.state, queued, ready.since),
            Err(_) => (state, job, state.eligibility(job).map_or(state.now(), |it| it.since)),
        };
        let Some(start) = Start::new(state, queued, since, started) else {
            let breach = Cause::Breach("in a partition or on a node that does not exist".into());
            return Vec::from_iter(is_own.then_some((None, breach)));
        };
        let breach = is_own.then(|| rules::breach(state, &start)).flatten();
        let mut causes = Vec::from_iter(breach.map(|words| (None, Cause::Breach(words))));
        // The later components of a heterogeneous job have no turn of their own.
        if !job.is_later_component() {
            causes.extend(self.order.judge(&OrderCase {
                state: waited_in,
                start: &start,
                favour,
                scope,
            }));
        }
        causes
    }
}
