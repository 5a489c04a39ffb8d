//! Which running jobs a waiting one may displace, and on what terms.

use std::time::Duration;

use muster_proto::v1::{JobSpec, PreemptMode, PreemptType};

use crate::state::{Job, Partition, State};

/// How a job makes way.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub requeue: bool,
    pub grace: Duration,
}

/// `None` if a job with this QOS, in this partition, may not displace `victim`.
pub fn terms(state: &State, qos: &str, partition: &Partition, victim: &Job) -> Option<Terms> {
    let (config, all) = (state.config(), &state.directory().qos);
    let (mode, grace_s) = match config.preempt_type() {
        PreemptType::None => return None,
        PreemptType::Partition => {
            let theirs =
                &state.layout().find_partition(&victim.running()?.allocation.partition)?.config;
            (theirs.priority_tier < partition.config.priority_tier)
                .then(|| (theirs.preempt_mode(), theirs.grace_s))?
        }
        PreemptType::Qos => {
            let theirs = all.get(&victim.spec.qos)?;
            all.get(qos)?
                .preempt
                .contains(&theirs.name)
                .then(|| (theirs.preempt_mode(), theirs.grace_s))?
        }
    };
    let mode = if mode == PreemptMode::Cluster { config.preempt_mode() } else { mode };
    let requeue = mode != PreemptMode::Cancel && victim.spec.requeue();
    (mode != PreemptMode::Off)
        .then_some(Terms { requeue, grace: Duration::from_secs(grace_s.into()) })
}

/// A job's is greater than that of any that its QOS may displace. It goes before those, or a victim that
/// is requeued could take its nodes straight back.
pub fn clout(state: &State, spec: &JobSpec) -> usize {
    let by_qos = state.config().preempt_type() == PreemptType::Qos;
    if by_qos { state.directory().prey(&spec.qos).len() } else { 0 }
}

/// The least is displaced first: the lowest tier or QOS, then the smallest, then the one that has run least.
pub fn worth(state: &State, job: &Job) -> impl Ord + use<> {
    let run = job.running();
    let partition = run.and_then(|run| state.layout().find_partition(&run.allocation.partition));
    let standing = match state.config().preempt_type() {
        PreemptType::Qos => state.directory().qos.get(&job.spec.qos).map(|qos| qos.priority),
        _ => partition.map(|partition| partition.config.priority_tier),
    };
    (standing, cpus(job), std::cmp::Reverse((run.map(|run| run.started), job.id())))
}

pub fn cpus(job: &Job) -> usize {
    job.running().iter().flat_map(|run| &run.allocation.shares).map(|share| share.cpus.len()).sum()
}
