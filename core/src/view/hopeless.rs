//! Finds the pending jobs that can never start as they stand, and those that wait for such a job.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_proto::v1::condition::Kind as Condition;
use muster_slurm::units::{JobId, Uid};

use crate::facts::Job;
use crate::index::Ineligibility;
use crate::schedule::blocked;
use crate::state::State;

/// An awaited array with more live parts than this is taken to be under way.
const MOST_PARTS: usize = 64;

/// Remembers its verdicts, so use one for a whole list, and for only one state.
#[derive(Default)]
pub struct HopelessJobs {
    reasons: BTreeMap<JobId, Option<String>>,
    /// By the owner, and the address of the interned specification.
    blocked: BTreeMap<(Uid, usize), Option<String>>,
}

/// One unmet condition of a dependency.
struct AwaitedJobs {
    has_failed: bool,
    parts: Vec<JobId>,
    /// Whether one part that does run could still meet the condition.
    one_may_do: bool,
}

impl HopelessJobs {
    /// The pending reason that will never pass unless somebody changes something. A hold is no such
    /// reason.
    pub fn reason(&mut self, state: &State, job: &Job) -> Option<String> {
        job.is_pending().then_some(())?;
        let asked = job.first_component().unwrap_or(job.id());
        // A chain of dependencies may be too long for recursion. Each job is visited twice: before
        // and after the jobs that it waits for.
        let mut stack = vec![(asked, false)];
        while let Some((id, is_second_visit)) = stack.pop() {
            let Some(job) = state.job(id).filter(|job| job.is_pending()) else { continue };
            if is_second_visit {
                let reason = self.waits_in_vain(state, job).then(|| "Dependency".to_owned());
                self.reasons.insert(id, reason);
            } else if !self.reasons.contains_key(&id) {
                let own = self.own_reason(state, job);
                if own.is_none() {
                    stack.push((id, true));
                    let parts = awaited(state, job).into_iter().flat_map(|it| it.parts);
                    stack.extend(parts.map(|part| (part, false)));
                }
                self.reasons.insert(id, own);
            }
        }
        self.reasons.get(&asked)?.clone()
    }

    fn own_reason(&mut self, state: &State, job: &Job) -> Option<String> {
        if state.is_never_satisfied(job) {
            let by_default = state.config().kill_on_invalid_dependency;
            let is_about_to_end = job.spec.kill_on_invalid_dependency.unwrap_or(by_default);
            return (!is_about_to_end).then(|| "DependencyNeverSatisfied".into());
        }
        let others = job.component_ids().filter_map(|id| state.job(id)).map(|other| &**other);
        [job].into_iter().chain(others).find_map(|job| {
            if state.eligibility(job).err() == Some(Ineligibility::NoReservation) {
                return Some("ReservationDeleted".into());
            }
            let find = || Some(blocked(state, job.uid(), &job.spec)?.first()?.reason());
            let key = (job.uid(), Arc::as_ptr(&job.spec).addr());
            self.blocked.entry(key).or_insert_with(find).clone()
        })
    }

    fn waits_in_vain(&self, state: &State, job: &Job) -> bool {
        // A job with a deadline ends when that has passed.
        let never_ends = |id: &JobId| {
            self.reasons.get(id).is_some_and(Option::is_some)
                && state.job(*id).is_some_and(|job| job.spec.deadline_ms.is_none())
        };
        let is_stuck = |it: &AwaitedJobs| match it.one_may_do {
            true => !it.parts.is_empty() && it.parts.iter().all(never_ends),
            false => it.parts.iter().any(never_ends),
        };
        let conditions = awaited(state, job);
        let is_any_stuck = conditions.iter().any(is_stuck);
        match job.dependency.as_ref().is_some_and(|dependency| dependency.any) {
            true => is_any_stuck && conditions.iter().all(|it| it.has_failed || is_stuck(it)),
            false => is_any_stuck,
        }
    }
}

fn awaited(state: &State, job: &Job) -> Vec<AwaitedJobs> {
    let Some(dependency) = &job.dependency else { return Vec::new() };
    let unmet = state.unmet(job).map(|(condition, has_failed)| {
        let id = match condition.kind() {
            Condition::Singleton => state.first_with_name(job).unwrap_or_default(),
            _ => JobId(condition.job),
        };
        let live = state.array_parts().parts(id).chain([id]).filter_map(|id| state.job(id));
        let mut live = Vec::from_iter(live.take(MOST_PARTS + 1));
        if live.len() > MOST_PARTS {
            live.clear();
        }
        if let Some(task) = condition.task {
            live.retain(|job| job.part.as_ref().is_some_and(|part| part.tasks.contains(task)));
        }
        AwaitedJobs {
            has_failed,
            parts: live.iter().map(|job| job.first_component().unwrap_or(job.id())).collect(),
            one_may_do: matches!(condition.kind(), Condition::AfterCorr | Condition::AfterNotOk),
        }
    });
    let unmet = Vec::from_iter(unmet);
    let is_met = dependency.any && unmet.len() < dependency.conditions.len();
    if is_met { Vec::new() } else { unmet }
}
