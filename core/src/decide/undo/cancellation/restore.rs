//! Puts cancelled jobs back in the queue as they were. Each must be one that its owner could submit
//! today.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::{
    Dependency, Event, JobRevived, JobSpec, Refusal, Restoration, Tally, Transaction, User,
};
use muster_slurm::cost::{Work, charge};
use muster_slurm::lists;
use muster_slurm::refusal::{Code, message, refuse, refuse_with};
use muster_slurm::units::{Attempt, JobId};

use super::trace::{CancellationTrace, CancelledJob};
use crate::decide::admission::{depend, submit};
use crate::decide::select::CommandContext;
use crate::decide::sizes;
use crate::decide::undo::change::LoggedChange;
use crate::decide::undo::places::AccrualPlaces;
use crate::decide::undo::report::{UndoReport, describe};
use crate::decide::undo::{refuse_as_changed, refuse_undo};
use crate::facts::{Job, JobDependency};
use crate::policy::access::{Permission, permit};
use crate::policy::privacy::PrivacyFilter;
use crate::state::State;

/// Why a job does not come back.
enum Obstacle {
    /// The caller may not bring it back.
    Denied,
    /// The cause, for the list of what cannot come back.
    Lost(String),
    /// The whole undo is refused.
    Refused(Refusal),
}

impl Obstacle {
    fn lost(cause: &str) -> Self {
        Self::Lost(cause.into())
    }

    fn not_admitted(refusal: Refusal) -> Self {
        let cause = match (message(refusal.code()), &*refusal.detail) {
            (message, "") => message.to_owned(),
            (message, detail) => format!("{message}: {detail}"),
        };
        Self::Lost(format!("would be refused today ({cause})"))
    }
}

/// Restores jobs one step at a time. Each step is applied to a copy of the state, so that the next
/// meets the limits and the dependencies that it leaves.
pub(in crate::decide::undo) struct JobRestorer<'a> {
    context: CommandContext<'a>,
    change: &'a LoggedChange,
    trace: &'a CancellationTrace,
    state: State,
    places: AccrualPlaces,
}

impl<'a> JobRestorer<'a> {
    pub fn new(
        context: CommandContext<'a>,
        change: &'a LoggedChange,
        trace: &'a CancellationTrace,
    ) -> Self {
        let state = context.state.clone();
        Self { context, change, trace, state, places: AccrualPlaces::default() }
    }

    /// Tries every job, and returns those that come back, in the order of their steps.
    pub fn plan(mut self, report: &mut UndoReport) -> Result<Vec<JobId>, Refusal> {
        let CommandContext { state, user, .. } = self.context;
        let trace = self.trace;
        if !trace.concerns(self.change, user) {
            let detail = "only a job's owner, or whoever cancelled it, may undo its cancellation";
            return Err(refuse_with(Code::AccessDenied, detail));
        }
        let privacy = PrivacyFilter::new(state, state, user);
        let mut restored = Vec::new();
        for id in trace.in_order() {
            let result = self.restore(id);
            restored.extend(result.is_ok().then_some(id));
            for job in self.components(id).map(|cancelled| &cancelled.job) {
                match &result {
                    Ok(_) => {
                        report.step(|| format!("put {} back in the queue", describe(&privacy, job)))
                    }
                    Err(Obstacle::Denied) => report.lose(&privacy, job, "not yours to bring back"),
                    Err(Obstacle::Lost(cause)) => report.lose(&privacy, job, cause),
                    Err(Obstacle::Refused(refusal)) => return Err(refusal.clone()),
                }
            }
        }
        for job in trace.running.values() {
            report.lose(&privacy, job, "had started; `scontrol requeue` runs a batch job again");
        }
        trace.requeued.values().for_each(|job| report.lose(&privacy, job, "requeued since"));
        let is_gone = |id| trace.running.contains_key(&id) || self.stays_cancelled(id);
        for cancelled in restored.iter().flat_map(|id| self.components(*id)) {
            if cancelled.dependency.iter().flat_map(|it| it.jobs()).any(is_gone) {
                let cause = "back, but with a dependency on a job that stays cancelled";
                report.lose(&privacy, &cancelled.job, cause);
            }
        }
        if !restored.is_empty() && !self.change.keeps_age(state) {
            report.note("the jobs' age, since the cancellation is over an hour old");
        }
        if trace.was_announced && !restored.is_empty() {
            report.note("mail and completion records that have told of the cancellation");
        }
        Ok(restored)
    }

    /// The events of one step of a plan.
    pub fn step(&mut self, id: JobId) -> Result<Vec<Kind>, Refusal> {
        self.restore(id).map_err(|obstacle| match obstacle {
            Obstacle::Denied | Obstacle::Lost(_) => refuse_as_changed(),
            Obstacle::Refused(refusal) => refusal,
        })
    }

    fn stays_cancelled(&self, id: JobId) -> bool {
        self.trace.waiting.contains_key(&id) && self.state.job(id).is_none()
    }

    /// The cancelled jobs of a step: one job, or the components of a heterogeneous job.
    fn components(&self, id: JobId) -> impl Iterator<Item = &'a CancelledJob> + use<'a> {
        let waiting = &self.trace.waiting;
        let all = waiting.range(id..).map(|(_, cancelled)| &**cancelled);
        all.take_while(move |it| it.job.first_component().unwrap_or(it.job.id()) == id)
    }

    fn restore(&mut self, id: JobId) -> Result<Vec<Kind>, Obstacle> {
        let jobs = Vec::from_iter(self.components(id));
        let Some(first) = jobs.first() else { return Err(Obstacle::Denied) };
        if !jobs.iter().any(|cancelled| self.may_restore(cancelled)) {
            return Err(Obstacle::Denied);
        }
        if jobs.len() < first.job.component_ids().count() {
            return Err(Obstacle::lost("another component had started or ended"));
        }
        let mut tasks = 0;
        let mut admitted = Vec::new();
        for cancelled in &jobs {
            tasks += u64::from(cancelled.job.task_count());
            admitted.push(self.revival(cancelled, tasks)?);
        }
        let mut events = Vec::new();
        for (cancelled, mut revived) in jobs.iter().zip(admitted) {
            let CancelledJob { job, accruing, .. } = cancelled;
            let state = self.context.state;
            let age = match self.change.keeps_age(state) {
                true => self.places.age(state, job, job.eligible, *accruing),
                false => {
                    self.places.age(state, job, job.eligible.map(|it| it.max(state.now())), None)
                }
            };
            revived.restored.iter_mut().for_each(|restored| restored.age = Some(age));
            events.push(Event { kind: Some(Kind::JobRevived(revived.into())) });
        }
        let kills = self.state.config().kill_on_invalid_dependency;
        let may_be_killed = |it: &&&CancelledJob| {
            it.dependency.is_some() && it.job.spec.kill_on_invalid_dependency.unwrap_or(kills)
        };
        let before = jobs.iter().find(may_be_killed).map(|_| self.state.clone());
        let transaction = Transaction { origin: None, events };
        self.state.transact(&transaction).or(Err(Obstacle::Refused(refuse_as_changed())))?;
        let mut back = jobs.iter().filter(may_be_killed).flat_map(|it| self.state.job(it.job.id()));
        let is_hopeless = back.any(|job| self.state.is_never_satisfied(job));
        if let Some(before) = before.filter(|_| is_hopeless) {
            self.state = before;
            return Err(Obstacle::lost("its dependency can no longer be met"));
        }
        Ok(transaction.events.into_iter().flat_map(|event| event.kind).collect())
    }

    /// A killed dependent comes back with the job that it waits for, whoever owns it.
    fn may_restore(
        &self,
        CancelledJob { job, dependency, is_dependent, .. }: &CancelledJob,
    ) -> bool {
        let CommandContext { state, user, .. } = self.context;
        let is_back = |id| self.trace.submissions.contains(&id) && !self.stays_cancelled(id);
        let is_party = job.owner.uid == user.uid || self.change.is_by(user);
        is_party && permit(state, user, Permission::ChangeJob, Some(job)).is_ok()
            || *is_dependent && dependency.iter().flat_map(|it| it.jobs()).any(is_back)
    }

    /// The event for a job, without its age. `tasks` counts its tasks and those of earlier components.
    fn revival(&self, cancelled: &CancelledJob, tasks: u64) -> Result<JobRevived, Obstacle> {
        let job = &cancelled.job;
        charge(Work::Job, 1);
        if job.spec.kind() != JobKind::Batch {
            return Err(Obstacle::lost("the srun or salloc that waited for it has gone"));
        }
        if self.trace.is_erased(job) {
            return Err(Obstacle::lost("its script, environment or mail address has been erased"));
        }
        if let Some(started) = self.trace.started.get(&job.submitted_id()) {
            let CommandContext { state, user, .. } = self.context;
            let privacy = PrivacyFilter::new(state, state, user);
            let [started, job] = [&**started, job].map(|job| describe(&privacy, job));
            let cause = format!("{started} depended on {job}, and has started");
            return Err(Obstacle::Refused(refuse_undo(cause)));
        }
        let (owner, spec) = self.admit(job, tasks).map_err(Obstacle::not_admitted)?;
        let dependency = cancelled.dependency.as_ref().map(|it| self.dependency(job, it));
        let number = job.attempt.number + 1;
        let is_forgotten = job.part.is_some() && self.state.array(job.submitted_id()).is_none();
        Ok(JobRevived {
            attempt: Some(Attempt { number, ..job.attempt }.into()),
            owner: Some(User { groups: Vec::new(), ..owner }),
            spec: Some(job.spec_after_undo(spec)),
            payload: Some(job.payload.into()),
            tasks: job.part.as_deref().map(Into::into),
            past: is_forgotten.then(|| self.outcome(job.submitted_id())).transpose()?,
            restored: Some(Restoration {
                undoes: self.change.index,
                submit_ms: job.submitted.0,
                age: None,
                hold: job.hold.into(),
                dependency: dependency.transpose()?,
                node_failures: job.node_failures,
                unbegun: cancelled.unbegun.ranges(),
            }),
        })
    }

    /// The job keeps the defaults that it was given, unless it has lost a partition.
    fn admit(&self, job: &Job, tasks: u64) -> Result<(User, JobSpec), Refusal> {
        let context = CommandContext { state: &self.state, ..self.context };
        let owner = context.owner_today(job).map_err(refuse)?;
        let then = job.whole_spec();
        let mut today = then.clone();
        submit::has_room(&self.state, tasks)?;
        sizes::check_lists(&self.state, job.uid(), lists::weight(&then))?;
        submit::complete_spec(context, &owner, &mut today, tasks)?;
        match today.partitions == then.partitions {
            true => Ok((owner, JobSpec { association: today.association, ..then })),
            false => Ok((owner, today)),
        }
    }

    fn dependency(&self, job: &Job, then: &JobDependency) -> Result<Dependency, Obstacle> {
        let state = &self.state;
        charge(Work::Name, then.conditions.len());
        let is_forgotten =
            |id: &JobId| state.job(*id).is_none() && state.array_outcome(*id).is_none();
        let forgotten = BTreeSet::from_iter(then.jobs().filter(is_forgotten));
        let past = forgotten.into_iter().map(|id| self.outcome(id)).collect::<Result<_, _>>()?;
        let dependency = Dependency { any: then.any, conditions: then.conditions.clone(), past };
        let id = job.submitted_id();
        if state.dependents().is_awaited(id) && depend::ancestors(state, &dependency).contains(&id)
        {
            return Err(Obstacle::not_admitted(refuse(Code::CircularDependency)));
        }
        if let Some(part) = &job.part {
            depend::check_pairs(state, &dependency, &part.tasks).map_err(Obstacle::not_admitted)?;
        }
        Ok(dependency)
    }

    /// The trace lacks the outcome of a job that has ended since it was made.
    fn outcome(&self, id: JobId) -> Result<Tally, Obstacle> {
        self.trace.outcome(id).ok_or_else(|| Obstacle::Refused(refuse(Code::Busy)))
    }
}
