//! `scontrol top`, which puts a pending job ahead of its owner's other jobs by their nice values.

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Hold, JobSpec, JobUpdated, Refusal};
use muster_slurm::limits::JOBS_PER_COMMAND;
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::JobId;

use crate::decide::Decision;
use crate::decide::select::{CommandContext, why_absent};
use crate::facts::Job;
use crate::index::JobDemand;
use crate::policy::access::{Permission, permit};
use crate::policy::priority::Priorities;

/// Only jobs with the same partitions, account and QOS are passed. They lose together what the job
/// gains, so their owner gains nothing against other users.
pub(in crate::decide) fn top(context: CommandContext, id: JobId) -> Result<Decision, Refusal> {
    let CommandContext { state, user, .. } = context;
    let job = state.job(id).ok_or_else(|| refuse(why_absent(state, id, None)))?;
    let needed = match state.config().allows_user_top {
        true => Permission::ChangeJob,
        false => Permission::RaisePriorityOrTime,
    };
    permit(state, user, needed, Some(job))?;
    if !job.is_pending() {
        return Err(refuse(Code::NotPending));
    }
    let priorities = Priorities::new(state.now());
    let score = |job: &Job| {
        let partition = state.layout().find_partition(job.partitions().first()?)?;
        let demand = JobDemand::anywhere(&job.spec, &partition.config, state);
        let eligible = state.eligibility(job).map_or(state.now(), |ready| ready.since);
        let since = priorities.accruing_since(state, job, eligible);
        let is_movable = job.is_pending() && job.hold == Hold::None && job.spec.priority.is_none();
        is_movable.then(|| priorities.score(state, &job.spec, &demand, partition, since))
    };
    let own = score(job).ok_or_else(|| refuse(Code::Disabled))?;
    let payer =
        |job: &'_ Job| (job.spec.association, job.spec.qos.clone(), job.partitions().to_vec());
    let peers = state
        .owned_after(job.uid(), JobId(0))
        .filter_map(|id| state.job(id))
        .filter(|it| it.id() != id && payer(it) == payer(job));
    let mut ahead = Vec::from_iter(peers.filter_map(|peer| Some((score(peer)?, peer))));
    ahead.retain(|(score, _)| *score >= own);
    ahead.sort_by_key(|(score, _)| *score);
    let Some(gain) = ahead.last().map(|(best, _)| best - own + 1) else {
        return Ok(Decision::done(Vec::new()));
    };
    // The last of them pay, so that their order stays as it is.
    ahead.truncate(JOBS_PER_COMMAND - 1);
    let loss = gain.unsigned_abs().div_ceil(ahead.len() as u64).cast_signed();
    let reniced = |job: &Job, change: i64| {
        let nice = (i64::from(job.spec.nice) + change).clamp(i32::MIN.into(), i32::MAX.into());
        let spec = Some(JobSpec { nice: nice as i32, ..job.whole_spec() });
        Kind::JobUpdated(Box::new(JobUpdated { job: job.id().0, spec, ..JobUpdated::default() }))
    };
    let others = ahead.into_iter().map(|(_, peer)| reniced(peer, loss));
    Ok(Decision::done([reniced(job, -gain)].into_iter().chain(others).collect()))
}
