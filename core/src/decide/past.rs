//! What a command needs to know of jobs that have left the state. The history is read outside, on a
//! snapshot, and the decision takes what was read only if the state still asks the same question.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_proto::v1::command::Action;
use muster_proto::v1::erase::Whose;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::{Erase, User};
use muster_slurm::syntax::dependency;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{AttachmentName, JobId, Uid};

use crate::filter::Filter;
use crate::state::{Job, State, Tally};

/// What to look up in the history.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recall {
    pub jobs: BTreeSet<JobId>,
    /// The jobs that hold these tasks of each array, or with `None` any of its tasks.
    pub tasks: BTreeMap<JobId, Option<TaskSet>>,
    /// Whose attachments are wanted.
    pub secrets: Option<Holder>,
    revision: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// With every attempt and, of an array, every task.
    Job(JobId),
    User(Uid),
    /// Of anyone.
    Environments,
}

#[derive(Clone, Default)]
pub struct Past {
    pub recall: Recall,
    /// The last attempt of each.
    pub jobs: BTreeMap<JobId, Arc<Job>>,
    /// All the attempts of those that were imported.
    pub imported: BTreeMap<JobId, Vec<Arc<Job>>>,
    /// Of the arrays that those belong to, if they are over.
    pub tallies: BTreeMap<JobId, Tally>,
    /// Those of them that have lost a part of their payload.
    pub erased: BTreeSet<JobId>,
    /// The attachments that are still kept: all, or more than one command erases.
    pub secrets: BTreeSet<AttachmentName>,
    /// What the name service says of the owners that were [wanted](Self::owners_wanted).
    pub owners: BTreeMap<Uid, Option<User>>,
}

impl Recall {
    pub fn new(state: &State, action: &Action) -> Self {
        let has_left = |id: &JobId| state.has_issued(*id) && state.job(*id).is_none();
        let mut recall = Self::default();
        for text in dependencies(action) {
            let conditions = dependency::parse(text).unwrap_or_default().conditions;
            let ids = conditions.iter().map(|condition| JobId(condition.job));
            recall.jobs.extend(ids.filter(|id| has_left(id) && state.tally(*id).is_none()));
        }
        if let Action::Requeue(requeue) = action
            && let Ok(filter) = Filter::new(requeue.filter.clone())
        {
            recall.jobs.extend(filter.ids.iter().copied().filter(has_left));
            let some = filter.tasks.iter().map(|(array, tasks)| (*array, Some(tasks)));
            for (array, named) in some.chain(filter.ids.iter().map(|id| (*id, None))) {
                let ended = match (state.array(array), named) {
                    (Some(live), named) => {
                        Some(live.ended.common(named.unwrap_or(&live.ended)).collect())
                    }
                    (None, named) if has_left(&array) => named.cloned(),
                    (None, _) => continue,
                };
                if !ended.as_ref().is_some_and(TaskSet::is_empty) {
                    recall.tasks.insert(array, ended);
                }
            }
        }
        if let Action::Import(import) = action {
            let ids = import.jobs.iter().filter_map(|job| Some(JobId(job.attempt?.job)));
            recall.jobs.extend(ids.filter(has_left));
        }
        if let Action::Erase(Erase { whose: Some(whose) }) = action {
            recall.secrets = match whose {
                Whose::Job(id) => Some(JobId(*id)).filter(has_left).map(Holder::Job),
                Whose::User(user) => Some(Holder::User(Uid(user.uid))),
                Whose::Environments(_) => Some(Holder::Environments),
            };
            if let Some(Holder::Job(id)) = recall.secrets {
                recall.jobs.insert(id);
            }
        }
        recall.revision = if recall.is_empty() { 0 } else { state.history_revision() };
        recall
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.tasks.is_empty() && self.secrets.is_none()
    }
}

fn dependencies(action: &Action) -> Vec<&String> {
    match action {
        Action::Submit(submit) => submit.spec.iter().map(|spec| &spec.dependency).collect(),
        Action::UpdateJobs(update) => {
            let fields = update.changes.iter().flat_map(|change| &change.field);
            fields
                .filter_map(|it| if let Field::Dependency(text) = it { Some(text) } else { None })
                .collect()
        }
        _ => Vec::new(),
    }
}
