//! The order in which cancelled jobs come back. A job that came back before one that it waits for
//! would start too soon, or be killed again.

use std::collections::BTreeMap;

use muster_slurm::units::JobId;

use super::trace::CancellationTrace;
use crate::facts::Job;

/// The id that all parts of an array share, and all components of a heterogeneous job.
fn whole_id(job: &Job) -> JobId {
    job.first_component().unwrap_or(job.submitted_id())
}

enum Visit {
    /// Visit what the job waits for, and then the job.
    Enter(JobId),
    Emit(Vec<JobId>),
}

impl CancellationTrace {
    /// The jobs by id, except that each comes after those that it waits for. A heterogeneous job is
    /// listed by its first component.
    pub(super) fn in_order(&self) -> Vec<JobId> {
        let mut unvisited = BTreeMap::<JobId, Vec<JobId>>::new();
        for (id, cancelled) in &self.waiting {
            unvisited.entry(whole_id(&cancelled.job)).or_default().push(*id);
        }
        let mut stack = Vec::from_iter(unvisited.keys().rev().copied().map(Visit::Enter));
        let mut order = Vec::new();
        while let Some(visit) = stack.pop() {
            match visit {
                Visit::Emit(parts) => {
                    let component = self.waiting[&parts[0]].job.first_component();
                    order.extend(component.map_or(parts, |first| vec![first]));
                }
                Visit::Enter(id) => {
                    let Some(parts) = unvisited.remove(&id) else { continue };
                    let dependencies = parts.iter().flat_map(|id| &self.waiting[id].dependency);
                    // The parts of an array share a dependency, which is read once.
                    let distinct = BTreeMap::from_iter(dependencies.map(|it| (it.id, it)));
                    stack.push(Visit::Emit(parts.clone()));
                    for named in distinct.values().flat_map(|dependency| dependency.jobs()) {
                        let known = self.waiting.get(&named);
                        stack.push(Visit::Enter(known.map_or(named, |it| whole_id(&it.job))));
                    }
                }
            }
        }
        order
    }
}
