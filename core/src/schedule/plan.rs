//! A plan: what is to start out of turn, what is to make way, and when the rest should start. It is made
//! on a snapshot, so each step is checked again before it is taken.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::{Event, Forecast, JobPreempted, JobSpec, JobUpdated, Signal, Transaction};
use muster_slurm::syntax::signal;
use muster_slurm::units::JobId;

use super::planner::{Planner, Start};
use super::reserved::{self, is_open};
use super::work::Work;
use super::{Demand, Permit, Portion, Tenant, has_licenses, in_service, start, wait};
use crate::decide::signal_job;
use crate::policy::preemption;
use crate::state::{Job, Partition, State};

/// How long after it was made a plan may be acted on. Every booking is this much longer than its job.
pub const SLACK: Duration = Duration::from_secs(3);

pub type Forecasts = Arc<BTreeMap<JobId, Forecast>>;

pub struct Plan {
    /// The snapshot that it was made on.
    basis: State,
    starts: VecDeque<Start>,
    pub forecasts: Forecasts,
}

impl Plan {
    /// With `last`, the plan ends with that job, and forecasts it even if it stops short of it.
    pub fn new(state: &State, ready: impl Fn(&str) -> bool, last: Option<JobId>) -> Self {
        let (starts, forecasts) = Planner::new(state, ready, Work::default()).plan(last);
        Self { basis: state.clone(), starts, forecasts: Arc::new(forecasts) }
    }

    /// The events of the plan's next step that `state` still allows. Apply them before asking for more.
    pub fn next(&mut self, state: &State, ready: impl Fn(&str) -> bool) -> Option<Vec<Kind>> {
        let is_current = state.now() <= self.basis.now() + SLACK
            && std::ptr::eq(state.config(), self.basis.config());
        let mut starts = std::iter::from_fn(|| self.starts.pop_front()).filter(|_| is_current);
        starts.find_map(|Start { job, partition, portions, victims, score }| {
            let planned = self.basis.job(job)?;
            let _outer = crate::focus::on(planned.family());
            let job = state.job(job).filter(|job| job.is_pending() && job.spec == planned.spec)?;
            (!state.is_set_aside(job)).then_some(())?;
            let partition = &state.layout().partitions()[partition];
            let demand = Demand::new(&job.spec, &partition.config, state);
            let span = reserved::span(state, &demand, state.now());
            let is_usable = |it: &Portion| {
                in_service(state, &ready, it.node) && is_open(state, &demand, it.node, &span)
            };
            let permit = Permit::new(state, job, &demand, partition, state.holdings());
            (portions.iter().all(is_usable) && permit.and_then(|it| it.covers(&portions)).is_ok())
                .then_some(())?;

            let tenant = Tenant::new(job, Some(partition));
            let is_free = |it: &Portion| {
                tenant.room(state, 0, it.node).is_some_and(|room| room.covers(&it.load))
            };
            if has_licenses(state, &demand) && portions.iter().all(is_free) {
                return start(state, job, &demand, partition, &portions, score, true)
                    .filter(|_| state.config().backfill);
            }
            // If some of an array has started since, the rest may need less.
            (job.revision == planned.revision && wait(state, job).is_ok()).then_some(())?;
            let is_same = |victim: &&Arc<Job>| {
                self.basis.job(victim.id()).is_some_and(|it| it.attempt == victim.attempt)
            };
            let victims = victims.iter().filter_map(|id| state.job(*id)).filter(is_same);
            Some(Vec::from_iter(victims.flat_map(|victim| preempt(state, job, partition, victim))))
                .filter(|it| !it.is_empty())
        })
    }
}

/// Plans that are made only to ask whether a job would start. Together they may do the work of one.
#[derive(Default)]
pub struct Trials(Work);

impl Trials {
    /// Whether the job would start now if it asked for `spec`. False too once the work is spent.
    pub fn starts(
        &mut self,
        state: &State,
        ready: impl Fn(&str) -> bool,
        job: JobId,
        spec: &JobSpec,
    ) -> bool {
        if self.0.is_spent() {
            return false;
        }
        let updated = JobUpdated { job: job.0, spec: Some(spec.clone()), ..JobUpdated::default() };
        let (mut state, events) =
            (state.clone(), vec![Event { kind: Some(Kind::JobUpdated(updated)) }]);
        let applied = state.transact(&Transaction { origin: None, events }).ok();
        let Some(job) = applied.and(state.job(job)) else { return false };
        let (starts, work) =
            Planner::new(&state, ready, std::mem::take(&mut self.0)).books_now(job);
        self.0 = work;
        starts
    }
}

/// A job that has a grace is told so, as in Slurm, by a SIGTERM to its steps.
fn preempt(state: &State, job: &Job, partition: &Partition, victim: &Job) -> Vec<Kind> {
    let terms = preemption::terms(state, &job.spec.qos, partition, victim);
    let Some(terms) = terms.filter(|_| victim.running().is_some_and(|run| !run.is_leaving()))
    else {
        return Vec::new();
    };
    let preempted = JobPreempted {
        attempt: Some(victim.attempt.into()),
        by: job.family().0,
        grace_end_ms: (state.now() + terms.grace).0,
        requeue: terms.requeue,
    };
    let signal = Signal { number: signal::TERM, scope: Scope::Steps.into() };
    let signals =
        (!terms.grace.is_zero()).then(|| signal_job(state, victim, signal).unwrap_or_default());
    [Kind::JobPreempted(preempted)].into_iter().chain(signals.into_iter().flatten()).collect()
}
