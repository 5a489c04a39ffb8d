//! Works out what a job asked for from a sighting, so that Muster's scheduler can be given the same job.

use muster_core::decide::settle_import;
use muster_core::state::State;
use muster_proto::v1::condition::Kind as ConditionKind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::memory::Per;
use muster_proto::v1::{Dependency, GpuRequest, JobSpec, Memory, Share, Tally, gpu_request};
use muster_slurm::syntax::dependency;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::JobId;

use super::sighting::Sighting;

/// The job's specification, without its array and its dependency.
pub fn spec(state: &State, sighting: &Sighting) -> JobSpec {
    let mut job = sighting.job.clone();
    settle_import(state, &mut job);
    let mut spec = job.spec.unwrap_or_default();
    spec.component = None;
    // Slurm does not record why a job was not yet eligible, so it is made to wait for the same time.
    spec.begin_ms = job.eligible_ms.filter(|eligible| *eligible > job.submit_ms);
    spec.requeue = Some(spec.kind() == JobKind::Batch && state.config().requeue_by_default);
    if state.reservation(&spec.reservation).is_none() {
        spec.reservation.clear();
    }
    let asked = spec.resources.get_or_insert_default();
    let mut memory_mib =
        asked.memory.unwrap_or_default().mib * u64::from(asked.min_nodes.unwrap_or(1));
    // `sacct` does not show `--exclusive` and its kin, so a job that ran asks for what it was given.
    if let Some(allocation) = &job.allocation {
        let sum =
            |count: fn(&Share) -> usize| allocation.shares.iter().map(count).sum::<usize>() as u32;
        asked.min_nodes = Some(sum(|_| 1));
        asked.max_nodes = asked.min_nodes;
        asked.tasks = Some(sum(|share| share.cpus.len()));
        asked.gpus = Some(sum(|share| share.gpus.len())).filter(|count| *count > 0).map(|count| {
            GpuRequest { count, per: gpu_request::Per::Job.into(), model: String::new() }
        });
        memory_mib = allocation.shares.iter().map(|share| share.memory_mib).sum();
    }
    let cpus = u64::from(asked.tasks.unwrap_or(1).max(1));
    asked.memory = Some(match memory_mib % cpus {
        0 => Memory { mib: memory_mib / cpus, per: Per::Cpu.into() },
        _ => {
            let nodes = asked.min_nodes.unwrap_or(1).max(1);
            Memory { mib: memory_mib / u64::from(nodes), per: Per::Node.into() }
        }
    });
    spec
}

/// Reads a dependency such as `afterok:12(unfulfilled),afterany:13_*(failed)`. A condition on a job that
/// is not live in the log is kept only if it has failed.
pub fn dependency(state: &State, shown: &str) -> Option<Dependency> {
    let mut all = Dependency { any: shown.contains('?'), ..Dependency::default() };
    for term in shown.split([',', '?']) {
        let (text, status) = term.split_once('(').unwrap_or((term, ""));
        for mut condition in dependency::parse(text).unwrap_or_default().conditions {
            let id = JobId(condition.job);
            let array = state.array(id);
            condition.task.take_if(|task| !array.is_some_and(|it| it.tasks.contains(*task)));
            let is_known = state.job(id).is_some() || state.array_outcome(id).is_some();
            if !is_known && condition.kind() != ConditionKind::Singleton {
                if status != "failed)" {
                    continue;
                }
                let tasks = TaskSet::of(0).ranges();
                let has_failed = condition.kind() != ConditionKind::AfterNotOk;
                let failed = if has_failed { tasks.clone() } else { Vec::new() };
                all.past.push(Tally { job: id.0, tasks, failed, ..Tally::default() });
            }
            all.conditions.push(condition);
        }
    }
    Some(all).filter(|all| !all.conditions.is_empty())
}

/// A dependency as `--dependency` takes it.
pub fn dependency_text(all: Option<&Dependency>) -> String {
    let Some(Dependency { any, conditions, .. }) = all else { return String::new() };
    let terms = conditions.iter().map(|condition| dependency::format(condition, false));
    Vec::from_iter(terms).join(if *any { "?" } else { "," })
}
