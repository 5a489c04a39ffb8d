//! What a command needs to know about jobs that have left the state. The caller reads the history
//! on a snapshot. The decision uses the result only if the current state would ask for the same
//! lookup.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_proto::v1::command::Action;
use muster_proto::v1::erase::Whose;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::{Erase, User};
use muster_slurm::limits::CREDITS_PER_COMMAND;
use muster_slurm::syntax::dependency;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{AttachmentName, Attempt, JobId, Uid};

use super::filter::JobMatcher;
use crate::facts::{ArrayOutcome, Job};
use crate::state::State;

/// What to look up in the history.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HistoryLookup {
    pub jobs: BTreeSet<JobId>,
    /// For each array, the tasks whose jobs are wanted. `None` means all tasks.
    pub tasks: BTreeMap<JobId, Option<TaskSet>>,
    /// Attempts that need not be their jobs' last.
    pub attempts: BTreeSet<Attempt>,
    /// Set for a command that works in pages. It has already dealt with the jobs up to this id.
    pub after: Option<JobId>,
    /// Whose attachments are wanted.
    pub secrets: Option<AttachmentOwner>,
    revision: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachmentOwner {
    /// All attempts of a job, and all tasks of an array.
    Job(JobId),
    User(Uid),
    /// The environments of all users.
    Environments,
}

/// What the caller read from the history in answer to a [`HistoryLookup`].
#[derive(Clone, Default)]
pub struct EndedJobs {
    pub lookup: HistoryLookup,
    /// The last attempt of each job that was looked up.
    pub jobs: BTreeMap<JobId, Arc<Job>>,
    /// The attempts that were looked up and have ended, and which of them are credited.
    pub attempts: BTreeMap<Attempt, Arc<Job>>,
    pub credited: BTreeSet<Attempt>,
    /// Set if there are wanted jobs above this id that were not read. The command's page ends here.
    pub through: Option<JobId>,
    /// All attempts of each imported job that was looked up.
    pub imported: BTreeMap<JobId, Vec<Arc<Job>>>,
    /// The outcomes of those jobs' arrays, for arrays that have ended.
    pub array_outcomes: BTreeMap<JobId, ArrayOutcome>,
    /// The jobs in `jobs` that have had a part of their payload erased.
    pub erased: BTreeSet<JobId>,
    /// The owner's attachments that are not erased: all of them, or at least more than one command
    /// erases.
    pub secrets: BTreeSet<AttachmentName>,
    /// What the name service says of the owners that were [wanted](Self::owners_wanted).
    pub owners: BTreeMap<Uid, Option<User>>,
    /// What the submit filters said, which is also learnt outside the leader's loop.
    pub filtered: super::FilterVerdicts,
    /// For an undo, what was read from the log, or why there is nothing to undo.
    pub undo: Option<Result<Arc<super::PreparedUndo>, muster_proto::v1::Refusal>>,
}

impl HistoryLookup {
    pub fn new(state: &State, action: &Action) -> Self {
        let has_left = |id: &JobId| state.has_issued(*id) && state.job(*id).is_none();
        let mut lookup = Self::default();
        for text in dependencies(action) {
            let conditions = dependency::parse(text).unwrap_or_default().conditions;
            let ids = conditions.iter().map(|condition| JobId(condition.job));
            lookup.jobs.extend(ids.filter(|id| has_left(id) && state.array_outcome(*id).is_none()));
        }
        if let Action::Requeue(requeue) = action
            && let Ok(filter) = JobMatcher::new(requeue.filter.clone())
        {
            lookup.after = Some(JobId(requeue.after));
            let later = filter.ids.iter().copied().filter(|id| id.0 > requeue.after);
            lookup.jobs.extend(later.filter(has_left));
            let some = filter.tasks.iter().map(|(array, tasks)| (*array, Some(tasks)));
            for (array, named) in some.chain(filter.ids.iter().map(|id| (*id, None))) {
                let ended = match (state.array(array), named) {
                    (Some(live), None) => Some(live.ended.clone()),
                    (Some(live), Some(named)) => Some(live.ended.common(named).collect()),
                    (None, named) if has_left(&array) => named.cloned(),
                    (None, _) => continue,
                };
                if !ended.as_ref().is_some_and(TaskSet::is_empty) {
                    lookup.tasks.insert(array, ended);
                }
            }
        }
        if let Action::Remark(remarks) = action {
            lookup.jobs.extend(Some(JobId(remarks.job)).filter(has_left));
        }
        if let Action::Credit(credit) = action {
            let named = credit.attempts.iter().take(CREDITS_PER_COMMAND);
            lookup.attempts.extend(named.map(|id| Attempt::from(*id)));
        }
        if let Action::Import(import) = action {
            let ids = import.jobs.iter().filter_map(|job| Some(JobId(job.attempt?.job)));
            lookup.jobs.extend(ids.filter(has_left));
        }
        if let Action::Erase(Erase { whose: Some(whose) }) = action {
            lookup.secrets = match whose {
                Whose::Job(id) => Some(JobId(*id)).filter(has_left).map(AttachmentOwner::Job),
                Whose::User(user) => Some(AttachmentOwner::User(Uid(user.uid))),
                Whose::Environments(_) => Some(AttachmentOwner::Environments),
            };
            if let Some(AttachmentOwner::Job(id)) = lookup.secrets {
                lookup.jobs.insert(id);
            }
        }
        match lookup.is_empty() {
            true => Self::default(),
            false => Self { revision: state.history_revision(), ..lookup },
        }
    }

    /// Whether the action needs nothing of the history in any state.
    pub fn is_never_needed(action: &Action) -> bool {
        matches!(action, Action::Submit(_)) && dependencies(action).iter().all(|it| it.is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
            && self.attempts.is_empty()
            && self.tasks.is_empty()
            && self.secrets.is_none()
    }
}

fn dependencies(action: &Action) -> Vec<&String> {
    match action {
        Action::Submit(submit) => submit.spec.iter().map(|spec| &spec.dependency).collect(),
        Action::UpdateJobs(update) => {
            let fields = update.changes.iter().flat_map(|change| &change.field);
            fields
                .filter_map(
                    |field| if let Field::Dependency(text) = field { Some(text) } else { None },
                )
                .collect()
        }
        _ => Vec::new(),
    }
}
