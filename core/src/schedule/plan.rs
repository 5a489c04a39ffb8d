//! A plan says which jobs to backfill, which to preempt, and when the rest should start. It is made
//! on a snapshot, so each step is checked again before it is taken.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use muster_proto::v1::event::Kind;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::{Event, Forecast, JobPreempted, JobSpec, JobUpdated, Signal, Transaction};
use muster_slurm::syntax::signal;
use muster_slurm::units::JobId;

use super::budget::PlanBudget;
use super::calendar::SLACK;
use super::planner::{BackfillPlanner, PlanOutcome, PlannedStart};
use super::standing::StandingPlan;
use super::start::{has_room, is_permitted, start};
use super::together::{Placement, start_together};
use crate::facts::Job;
use crate::index::{JobDemand, JobVariant, Partition};
use crate::policy::preemption;
use crate::policy::signal::signal_job;
use crate::state::State;

pub type Forecasts = Arc<BTreeMap<JobId, Forecast>>;

/// The result of one backfill run. Make it with [`new`](Self::new) on a snapshot, off the leader's
/// thread. Then call [`next`](Self::next) on the current state and apply the events, until it
/// returns `None`.
pub struct Plan {
    /// The snapshot that the plan was made on.
    basis: State,
    starts: VecDeque<PlannedStart>,
    pub forecasts: Forecasts,
    /// The bookings, if the plan was so costly that passes should use them.
    pub standing: Option<Arc<StandingPlan>>,
}

impl Plan {
    /// If `last` is given, planning ends with that job, and the job gets a forecast even if the
    /// budget runs out first.
    pub fn new(state: &State, ready: impl Fn(&str) -> bool, last: Option<JobId>) -> Self {
        let PlanOutcome { starts, forecasts, standing } =
            BackfillPlanner::new(state, ready, PlanBudget::default()).plan(last);
        Self {
            basis: state.clone(),
            starts,
            forecasts: Arc::new(forecasts),
            standing: standing.map(Arc::new),
        }
    }

    /// The events of the plan's next step that `state` still allows. Apply them before asking for more.
    pub fn next(&mut self, state: &State, ready: impl Fn(&str) -> bool) -> Option<Vec<Kind>> {
        let is_current = state.now() <= self.basis.now() + SLACK
            && std::ptr::eq(state.config(), self.basis.config())
            && state.completing().next().is_none();
        let mut starts = std::iter::from_fn(|| self.starts.pop_front()).filter(|_| is_current);
        starts.find_map(|PlannedStart { placements, victims, score, shape }| {
            let is_unchanged = |Placement { job, .. }: &Placement| {
                let both = state.job(*job).zip(self.basis.job(*job));
                both.is_some_and(|(job, planned)| {
                    job.is_pending() && job.spec == planned.spec && !state.is_set_aside(job)
                })
            };
            let Placement { job, partition, portions } = placements.first()?;
            let (job, planned) = state.job(*job).zip(self.basis.job(*job))?;
            let _outer = crate::index::focus::on(planned.submitted_id());
            placements.iter().all(is_unchanged).then_some(())?;
            if job.spec.component.is_some() {
                return start_together(state, &ready, &placements, score, true)
                    .filter(|_| state.config().backfill);
            }
            let partition = &state.layout().partitions()[*partition];
            let (variant, time_limit) = shape?;
            JobVariant::all(state, job).contains(&variant).then_some(())?;
            let demand = variant.demand(&job.spec, &partition.config, state).of_job(state, job);
            let demand = JobDemand { time_limit, ..demand };
            let job = &*variant.job(job);
            is_permitted(state, &ready, job, &demand, partition, portions).then_some(())?;
            if has_room(state, job, &demand, partition, portions) {
                return start(state, job, &demand, partition, portions, score, true)
                    .filter(|_| state.config().backfill);
            }
            // If some tasks of an array have started since the plan, the rest may need fewer
            // victims.
            (job.revision == planned.revision && state.eligibility(job).is_ok()).then_some(())?;
            let is_same = |victim: &&Arc<Job>| {
                self.basis.job(victim.id()).is_some_and(|it| it.attempt == victim.attempt)
            };
            let victims = victims.iter().filter_map(|id| state.job(*id)).filter(is_same);
            Some(Vec::from_iter(victims.flat_map(|victim| preempt(state, job, partition, victim))))
                .filter(|it| !it.is_empty())
        })
    }
}

/// Makes plans only to ask whether a job would start. All of them share the budget of one plan.
#[derive(Default)]
pub struct TrialPlans(PlanBudget);

impl TrialPlans {
    /// Whether the job would start now if it asked for `spec`. Always false once the budget is
    /// spent.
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
        let mut state = state.clone();
        let events = vec![Event { kind: Some(Kind::JobUpdated(Box::new(updated))) }];
        let applied = state.transact(&Transaction { origin: None, events }).ok();
        let Some(job) = applied.and(state.job(job)) else { return false };
        let (starts, work) =
            BackfillPlanner::new(&state, ready, std::mem::take(&mut self.0)).books_now(job);
        self.0 = work;
        starts
    }
}

/// The events that preempt `victim`. As in Slurm, a victim with a grace time is told by a SIGTERM
/// to its steps.
fn preempt(state: &State, job: &Job, partition: &Partition, victim: &Job) -> Vec<Kind> {
    let terms = preemption::terms(state, &job.spec.qos, partition, victim);
    let Some(terms) = terms.filter(|_| victim.running().is_some_and(|run| !run.is_leaving()))
    else {
        return Vec::new();
    };
    let preempted = JobPreempted {
        attempt: Some(victim.attempt.into()),
        by: job.submitted_id().0,
        grace_end_ms: (state.now() + terms.grace).0,
        requeue: terms.requeue,
    };
    let signal = Signal { number: signal::TERM, scope: Scope::Steps.into() };
    let signals =
        (!terms.grace.is_zero()).then(|| signal_job(state, victim, signal).unwrap_or_default());
    [Kind::JobPreempted(preempted)].into_iter().chain(signals.into_iter().flatten()).collect()
}
