//! Follows the jobs that a command cancelled, and the jobs that depended on them.

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{JobEnded, Refusal, Tally, User};
use muster_slurm::cost::{Work, charge};
use muster_slurm::private_texts;
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::syntax::dependency;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{AttachmentName, JobId, Time, Uid};

use crate::decide::undo::change::LoggedChange;
use crate::decide::undo::trace::EventSource;
use crate::facts::{ApplyError, Facts, FactsChange, Job, JobDependency, pairs_tasks};
use crate::state::State;

/// A job that was pending when it was cancelled, with what the history does not keep of it.
#[derive(Clone)]
pub(super) struct CancelledJob {
    /// The attempt as it ended.
    pub job: Job,
    pub dependency: Option<Arc<JobDependency>>,
    pub accruing: Option<Time>,
    /// Those of its tasks that had never started.
    pub unbegun: TaskSet,
    /// Whether it ended because its dependency could no longer be met.
    pub is_dependent: bool,
}

#[derive(Clone, Default)]
pub(in crate::decide::undo) struct CancellationTrace {
    /// The jobs that have not come back.
    pub(super) waiting: OrdMap<JobId, Arc<CancelledJob>>,
    /// The jobs that had started, and those that `scontrol requeue` has brought back since.
    pub(super) running: OrdMap<JobId, Arc<Job>>,
    pub(super) requeued: OrdMap<JobId, Arc<Job>>,
    /// The tasks of `waiting`, by submitted id. A job that is not an array has the task 0.
    tasks: OrdMap<JobId, TaskSet>,
    /// The submitted ids and the owners of all jobs that have been in `waiting`. The owners of
    /// dependents are left out.
    pub(super) submissions: OrdSet<JobId>,
    direct_owners: OrdSet<Uid>,
    /// The heterogeneous jobs that have lost a component to the command.
    broken: OrdSet<JobId>,
    /// For each owner and name, the lowest submitted id among those jobs, for `singleton`.
    names: OrdMap<(Uid, String), JobId>,
    /// For a submitted id, the first job that waited for it and has started since.
    pub(super) started: OrdMap<JobId, Arc<Job>>,
    /// The arrays of those jobs and the jobs that they wait for, each with its outcome if it has
    /// ended. The state forgets an outcome once no job waits for it.
    outcomes: OrdMap<JobId, Option<Arc<Tally>>>,
    /// For each attachment of those jobs, how many attempts had ended at its last erasure.
    erasures: OrdMap<AttachmentName, u64>,
    /// Whether mail or a site's program has been due for the end of any.
    pub(super) was_announced: bool,
}

fn tasks_of(job: &Job) -> TaskSet {
    job.part.as_ref().map_or_else(|| TaskSet::of(0), |part| part.tasks.clone())
}

fn needed_attachments(job: &Job) -> impl Iterator<Item = AttachmentName> {
    job.payload.all().into_iter().chain(private_texts::name(&job.spec.mail_attachment))
}

impl CancellationTrace {
    pub fn apply(
        &mut self,
        facts: &mut Facts,
        event: &Kind,
        source: EventSource,
    ) -> Result<(), ApplyError> {
        let cancelled = match event {
            Kind::JobEnded(ended) => self.before_end(facts, ended, source),
            _ => None,
        };
        let (change, ended) = facts.apply(event)?;
        if let Some(job) = ended {
            self.after_end(job, cancelled);
        }
        match (event, change) {
            (Kind::Stopping(_), FactsChange::Revised { old, .. })
                if source == EventSource::Command =>
            {
                self.direct_owners.insert(old.uid());
                self.running.insert(old.id(), old);
            }
            (_, FactsChange::Started { old, .. }) => {
                for cancelled in self.awaited_by(&old) {
                    self.started.entry(cancelled).or_insert_with(|| old.clone());
                }
            }
            (_, FactsChange::Revived(job)) => self.on_revival(job, source),
            (Kind::Erased(erased), _) => {
                for name in erased.attachments.iter().flat_map(|name| name[..].try_into()) {
                    if let Some(endings) = self.erasures.get_mut(&AttachmentName(name)) {
                        *endings = facts.endings();
                    }
                }
            }
            (Kind::MailDue(mail), _) => self.note_announcement(mail.attempt),
            (Kind::ProgramDue(due), _) => self.note_announcement(due.attempt),
            _ => {}
        }
        Ok(())
    }

    /// If this end is the command's doing, takes what the end is about to discard.
    fn before_end(
        &mut self,
        facts: &Facts,
        ended: &JobEnded,
        source: EventSource,
    ) -> Option<CancelledJob> {
        let job = facts.job(JobId(ended.attempt?.job)).filter(|job| job.is_pending())?;
        let is_dependent = ended.stop.as_ref()?.cause() == Cause::DependencyFailed;
        let follows = || {
            job.first_component().is_some_and(|first| self.broken.contains(&first))
                || is_dependent && !self.awaited_by(job).is_empty()
        };
        if !(source == EventSource::Command || source == EventSource::Leader && follows()) {
            return None;
        }
        let named = job.dependency.iter().flat_map(|dependency| dependency.jobs());
        for id in named.chain([job.submitted_id()]) {
            let outcome = facts.array_outcome(id).filter(|outcome| outcome.is_over());
            self.outcomes.entry(id).or_insert_with(|| Some(outcome?.to_message(id).into()));
        }
        let array = facts.array(job.submitted_id());
        Some(CancelledJob {
            job: Job::clone(job),
            dependency: job.dependency.clone(),
            accruing: facts.accruing().get(&job.id()).copied(),
            unbegun: array.map(|array| array.unbegun(tasks_of(job))).unwrap_or_default(),
            is_dependent,
        })
    }

    fn after_end(&mut self, job: Job, cancelled: Option<CancelledJob>) {
        let id = job.submitted_id();
        if let Some((known, end)) = self.outcomes.get_mut(&id).zip(job.end()) {
            let alone = (job.part.is_none() && !end.requeued).then(|| job.outcome_as_array());
            let outcome = end.array_outcome.as_ref().or(alone.as_ref());
            *known = outcome.map(|outcome| outcome.to_message(id).into());
        }
        let Some(cancelled) = cancelled else { return };
        self.tasks.entry(id).or_default().add(&tasks_of(&job));
        self.submissions.insert(id);
        self.direct_owners.extend((!cancelled.is_dependent).then(|| job.uid()));
        self.broken.extend(job.first_component());
        let first = self.names.entry((job.uid(), job.labels.name().into())).or_insert(id);
        *first = id.min(*first);
        needed_attachments(&job).for_each(|name| _ = self.erasures.entry(name).or_default());
        self.requeued.remove(&job.id());
        self.waiting.insert(job.id(), Arc::new(CancelledJob { job, ..cancelled }));
    }

    fn on_revival(&mut self, job: Arc<Job>, source: EventSource) {
        let id = job.submitted_id();
        self.outcomes.get_mut(&id).into_iter().for_each(|outcome| *outcome = None);
        if self.waiting.remove(&job.id()).is_none() {
            return;
        }
        self.tasks[&id].remove(&tasks_of(&job));
        if self.tasks[&id].is_empty() {
            self.tasks.remove(&id);
        }
        self.broken.remove(&job.id());
        if source != EventSource::Undo {
            self.requeued.insert(job.id(), job);
        }
    }

    fn note_announcement(&mut self, attempt: Option<muster_proto::v1::AttemptId>) {
        self.was_announced |= attempt.is_some_and(|it| self.waiting.contains_key(&JobId(it.job)));
    }

    /// The submitted ids of the jobs in `waiting` that a pending job waits for.
    fn awaited_by(&self, job: &Job) -> Vec<JobId> {
        let Some(dependency) = &job.dependency else { return Vec::new() };
        let named = dependency.conditions.iter().filter(|condition| {
            let Some(cancelled) = self.tasks.get(&JobId(condition.job)) else { return false };
            let is_array =
                || self.waiting.get(&JobId(condition.job)).is_none_or(|it| it.job.part.is_some());
            match (condition.task, &job.part) {
                (Some(task), _) => cancelled.contains(task),
                (None, Some(own)) if pairs_tasks(condition) && is_array() => {
                    own.tasks.common(cancelled).next().is_some()
                }
                (None, _) => true,
            }
        });
        let namesake = dependency.is_singleton.then(|| self.earlier_namesake(job)).flatten();
        named.map(|condition| JobId(condition.job)).chain(namesake).collect()
    }

    fn earlier_namesake(&self, job: &Job) -> Option<JobId> {
        let first = self.names.get(&(job.uid(), job.labels.name().into())).copied();
        first.filter(|first| *first < job.submitted_id() && self.tasks.contains_key(first))
    }

    /// Whether the user gave the command, or owns a job that it named.
    pub fn concerns(&self, change: &LoggedChange, user: &User) -> bool {
        change.is_by(user) || self.direct_owners.contains(&Uid(user.uid))
    }

    pub fn owners(&self) -> BTreeSet<Uid> {
        self.waiting.values().map(|cancelled| cancelled.job.uid()).collect()
    }

    pub(super) fn outcome(&self, id: JobId) -> Option<Tally> {
        self.outcomes.get(&id)?.as_deref().cloned()
    }

    /// Whether an attachment that the ended job needs has been erased since its end.
    pub(super) fn is_erased(&self, job: &Job) -> bool {
        let mut erasures = needed_attachments(job).filter_map(|name| self.erasures.get(&name));
        job.end().is_some_and(|end| erasures.any(|endings| end.serial < *endings))
    }

    /// Refuses as `Busy` if `state` has started a job that may be a dependent, and that start is
    /// later than the `traced` facts. A start drops the dependency, so only its text is left to go by.
    pub fn check_is_current(&self, traced: &Facts, state: &State) -> Result<(), Refusal> {
        let is_new = |job: &&Job| {
            charge(Work::Item, 1);
            !job.spec.dependency.is_empty()
                && job.running().is_some_and(|run| run.started >= traced.now())
                && traced.job(job.id()).is_none_or(|known| known.is_pending())
        };
        let may_depend = |job: &Job| {
            let conditions = dependency::parse(&job.spec.dependency).unwrap_or_default().conditions;
            conditions.iter().map(|condition| JobId(condition.job)).any(|id| match id {
                JobId(0) => self.earlier_namesake(job).is_some(),
                id => self.tasks.contains_key(&id) || self.waiting.contains_key(&id),
            })
        };
        match state.running().filter(is_new).any(may_depend) {
            true => Err(refuse(Code::Busy)),
            false => Ok(()),
        }
    }
}
