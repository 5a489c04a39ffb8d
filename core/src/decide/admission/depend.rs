//! Resolves the ids in a dependency, against the live jobs and the history.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::condition::Kind;
use muster_proto::v1::{Condition, Dependency, Refusal};
use muster_slurm::cost::{Work, charge};
use muster_slurm::limits::{PAIRED_JOBS, PAIRED_TASKS};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::dependency;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::JobId;

use crate::decide::history::EndedJobs;
use crate::facts::{ArrayOutcome, pairs_tasks};
use crate::state::State;

pub(in crate::decide) fn resolve(
    state: &State,
    past: &EndedJobs,
    text: &str,
) -> Result<Dependency, Refusal> {
    let mut dependency = dependency::parse(text).or(Err(refuse(Code::InvalidDependency)))?;
    let mut recalled = BTreeMap::new();
    for condition in dependency.conditions.iter_mut().filter(|it| it.kind() != Kind::Singleton) {
        charge(Work::Name, 1);
        let typed = *condition;
        resolve_condition(state, past, condition, &mut recalled).ok_or_else(|| {
            let task = typed.task.map(|task| format!("_{task}")).unwrap_or_default();
            refuse_with(Code::InvalidDependency, format!("there is no job {}{task}", typed.job))
        })?;
    }
    dependency.past =
        recalled.iter().map(|(id, array_outcome)| array_outcome.to_message(*id)).collect();
    Ok(dependency)
}

/// Rewrites a condition that names a task to use its array and index. Adds to `recalled` the
/// outcome of a job that has left the state. Returns `None` if there is no such job.
fn resolve_condition(
    state: &State,
    past: &EndedJobs,
    condition: &mut Condition,
    recalled: &mut BTreeMap<JobId, ArrayOutcome>,
) -> Option<()> {
    let typed = JobId(condition.job);
    let job = state.job(typed).or(past.jobs.get(&typed));
    if let Some(part) = job.and_then(|job| job.part.as_ref()).filter(|part| part.array != typed) {
        condition.task.is_none().then_some(())?;
        condition.job = part.array.0;
        condition.task = part.tasks.first();
    }
    let id = JobId(condition.job);
    if state.array_outcome(id).is_none() && state.job(id).is_none() && !recalled.contains_key(&id) {
        let alone = || job.filter(|job| job.part.is_none()).map(|job| job.outcome_as_array());
        recalled.insert(id, past.array_outcomes.get(&id).cloned().or_else(alone)?);
    }
    let array = state
        .array_outcome(id)
        .or(recalled.get(&id))
        .filter(|array_outcome| array_outcome.is_array);
    let exists = |task| array.is_some_and(|array| array.tasks.contains(task));
    condition.task.is_none_or(exists).then_some(())
}

/// The jobs and arrays that a dependency waits for, directly or through others.
pub(in crate::decide) fn ancestors(state: &State, dependency: &Dependency) -> BTreeSet<JobId> {
    let mut found = BTreeSet::new();
    let mut read = BTreeSet::new();
    let mut unvisited = Vec::from_iter(dependency.conditions.iter().map(|it| JobId(it.job)));
    while let Some(id) = unvisited.pop() {
        charge(Work::Glance, 1);
        if found.insert(id) {
            let jobs =
                state.array_parts().pending_parts(id).chain([id]).filter_map(|id| state.job(id));
            let awaited = jobs.flat_map(|job| &job.dependency).filter(|it| read.insert(it.id));
            unvisited.extend(awaited.flat_map(|awaited| awaited.jobs()));
        }
    }
    found
}

/// Refuses `aftercorr` conditions for an array with these tasks, if they would cost too much to follow.
pub(in crate::decide) fn check_pairs(
    state: &State,
    dependency: &Dependency,
    tasks: &TaskSet,
) -> Result<(), Refusal> {
    let Some(highest) = tasks.last() else { return Ok(()) };
    let paired = dependency.conditions.iter().filter(|condition| pairs_tasks(condition));
    let paired = BTreeSet::from_iter(paired.map(|condition| JobId(condition.job)));
    let is_at_limit = |job: &&JobId| state.is_fully_paired(**job);
    let detail = if paired.len() as u64 * u64::from(highest) > PAIRED_TASKS {
        format!(
            "an array's aftercorr conditions times its highest index may come to {PAIRED_TASKS}"
        )
    } else if let Some(job) = paired.iter().find(is_at_limit) {
        format!("{PAIRED_JOBS} arrays wait for job {job} by aftercorr already")
    } else {
        return Ok(());
    };
    Err(refuse_with(Code::TooLarge, detail))
}
