//! Which running jobs a waiting job may preempt, and on what terms.

use std::time::Duration;

use muster_proto::v1::{JobSpec, PreemptMode, PreemptType};

use crate::facts::Job;
use crate::index::Partition;
use crate::state::State;

/// Whether a preempted job is requeued, and how long it may still run.
#[derive(Clone, Copy, Debug)]
pub struct PreemptionTerms {
    pub requeue: bool,
    pub grace: Duration,
}

/// `None` if a job with this QOS, in this partition, may not preempt `victim`.
pub fn terms(
    state: &State,
    qos: &str,
    partition: &Partition,
    victim: &Job,
) -> Option<PreemptionTerms> {
    (state.config().preempt_type() != PreemptType::None).then_some(())?;
    let run = victim.running()?;
    let theirs = state.layout().find_partition(&run.allocation.partition)?;
    let terms = terms_by_rank(state, (qos, partition), (&victim.spec.qos, theirs))?;
    let exempt_s = state.directory().qos.get(&victim.spec.qos).and_then(|it| it.preempt_exempt_s);
    (state.now().since(run.started).as_secs() >= exempt_s.unwrap_or(0).into())
        .then_some(PreemptionTerms { requeue: terms.requeue && victim.spec.requeue(), ..terms })
}

/// As [`terms`], but only by the QOS and the partition of each of the two jobs.
pub fn terms_by_rank(
    state: &State,
    (qos, partition): (&str, &Partition),
    (their_qos, their_partition): (&str, &Partition),
) -> Option<PreemptionTerms> {
    let config = state.config();
    let all = &state.directory().qos;
    let (mode, grace_s) = match config.preempt_type() {
        PreemptType::None => return None,
        PreemptType::Partition => {
            let theirs = &their_partition.config;
            (theirs.priority_tier < partition.config.priority_tier)
                .then(|| (theirs.preempt_mode(), theirs.grace_s))?
        }
        PreemptType::Qos => {
            let theirs = all.get(their_qos)?;
            all.get(qos)?
                .preempt
                .contains(&theirs.name)
                .then(|| (theirs.preempt_mode(), theirs.grace_s))?
        }
    };
    let mode = if mode == PreemptMode::Cluster { config.preempt_mode() } else { mode };
    let requeue = mode != PreemptMode::Cancel;
    (mode != PreemptMode::Off)
        .then_some(PreemptionTerms { requeue, grace: Duration::from_secs(grace_s.into()) })
}

/// A job's rank is higher than that of any job that its QOS may preempt. Higher ranks are scheduled
/// first, or else a requeued victim could take its nodes straight back.
pub fn preemption_rank(state: &State, spec: &JobSpec) -> usize {
    let by_qos = state.config().preempt_type() == PreemptType::Qos;
    if by_qos { state.directory().preemptees(&spec.qos).len() } else { 0 }
}

/// A key that orders preemptees. First to be preempted is the lowest tier or QOS priority, then the
/// smallest job, then the job that started last.
pub fn preemptee_order(state: &State, job: &Job) -> impl Ord + use<> {
    let run = job.running();
    let partition = run.and_then(|run| state.layout().find_partition(&run.allocation.partition));
    let tier_or_priority = match state.config().preempt_type() {
        PreemptType::Qos => state.directory().qos.get(&job.spec.qos).map(|qos| qos.priority),
        _ => partition.map(|partition| partition.config.priority_tier),
    };
    (tier_or_priority, cpus(job), std::cmp::Reverse((run.map(|run| run.started), job.id())))
}

pub fn cpus(job: &Job) -> usize {
    job.running().iter().flat_map(|run| &run.allocation.shares).map(|share| share.cpus.len()).sum()
}
