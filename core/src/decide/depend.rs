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

use super::Past;
use crate::state::{State, Tally, pairs_tasks};

pub(super) fn resolve(state: &State, past: &Past, text: &str) -> Result<Dependency, Refusal> {
    let mut dependency = dependency::parse(text).or(Err(refuse(Code::InvalidDependency)))?;
    let mut recalled = BTreeMap::new();
    for condition in dependency.conditions.iter_mut().filter(|it| it.kind() != Kind::Singleton) {
        charge(Work::Name, 1);
        let typed = *condition;
        name_family(state, past, condition, &mut recalled).ok_or_else(|| {
            let task = typed.task.map(|task| format!("_{task}")).unwrap_or_default();
            refuse_with(Code::InvalidDependency, format!("there is no job {}{task}", typed.job))
        })?;
    }
    dependency.past = recalled.iter().map(|(id, tally)| tally.to_message(*id)).collect();
    Ok(dependency)
}

/// Has the condition name a task by its array and index, and recalls what the state no longer knows.
fn name_family(
    state: &State,
    past: &Past,
    condition: &mut Condition,
    recalled: &mut BTreeMap<JobId, Tally>,
) -> Option<()> {
    let typed = JobId(condition.job);
    let job = state.job(typed).or(past.jobs.get(&typed));
    if let Some(part) = job.and_then(|job| job.part.as_ref()).filter(|part| part.array != typed) {
        condition.task.is_none().then_some(())?;
        (condition.job, condition.task) = (part.array.0, part.tasks.first());
    }
    let id = JobId(condition.job);
    if state.tally(id).is_none() && state.job(id).is_none() && !recalled.contains_key(&id) {
        let alone = || job.filter(|job| job.part.is_none()).map(|job| Tally::of_ended(job));
        recalled.insert(id, past.tallies.get(&id).cloned().or_else(alone)?);
    }
    let array = state.tally(id).or(recalled.get(&id)).filter(|tally| tally.is_array);
    let exists = |task| array.is_some_and(|array| array.tasks.contains(task));
    condition.task.is_none_or(exists).then_some(())
}

/// The jobs and arrays that a dependency waits for, directly or through others.
pub(super) fn ancestors(state: &State, dependency: &Dependency) -> BTreeSet<JobId> {
    let (mut found, mut read) = (BTreeSet::new(), BTreeSet::new());
    let mut unvisited = Vec::from_iter(dependency.conditions.iter().map(|it| JobId(it.job)));
    while let Some(id) = unvisited.pop() {
        charge(Work::Glance, 1);
        if found.insert(id) {
            let jobs = state.kin().pending_parts(id).chain([id]).filter_map(|id| state.job(id));
            let awaited = jobs.flat_map(|job| &job.dependency).filter(|it| read.insert(it.id));
            unvisited.extend(awaited.flat_map(|awaited| awaited.jobs()));
        }
    }
    found
}

/// Refuses `aftercorr` conditions for an array with these tasks, if they would cost too much to follow.
pub(super) fn check_pairs(
    state: &State,
    dependency: &Dependency,
    tasks: &TaskSet,
) -> Result<(), Refusal> {
    let Some(highest) = tasks.last() else { return Ok(()) };
    let paired = dependency.conditions.iter().filter(|condition| pairs_tasks(condition));
    let paired = BTreeSet::from_iter(paired.map(|condition| JobId(condition.job)));
    let is_crowded = |job: &&JobId| state.dependents().is_fully_paired(**job);
    let detail = if paired.len() as u64 * u64::from(highest) > PAIRED_TASKS {
        format!(
            "an array's aftercorr conditions times its highest index may come to {PAIRED_TASKS}"
        )
    } else if let Some(job) = paired.iter().find(is_crowded) {
        format!("{PAIRED_JOBS} arrays wait for job {job} by aftercorr already")
    } else {
        return Ok(());
    };
    Err(refuse_with(Code::TooLarge, detail))
}
