//! Gives an ended attempt's time back to those who paid for it: at an administrator's word, or by
//! itself under `CreditNodeFailures`.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{CreditAttempts, CreditedPayer, JobCredited, JobState, Refusal};
use muster_slurm::failure::follows_lost_component;
use muster_slurm::limits::{CREDITS_PER_COMMAND, NAME_BYTES};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::tres::{BILLION, MILLION, Tres};
use muster_slurm::units::{Attempt, Minutes, Time};

use super::final_state::has_lost_its_node;
use crate::decide::Decision;
use crate::decide::cluster::import::{half_life, mean_remainder};
use crate::decide::select::CommandContext;
use crate::facts::{Job, Payer, RunSize, rate_of};
use crate::state::State;

pub(in crate::decide) fn credit(
    CommandContext { state, past, .. }: CommandContext,
    CreditAttempts { attempts, reason }: CreditAttempts,
) -> Result<Decision, Refusal> {
    if attempts.len() > CREDITS_PER_COMMAND || reason.len() > NAME_BYTES {
        let detail = format!(
            "a credit may have {CREDITS_PER_COMMAND} attempts, and a reason of {NAME_BYTES} bytes"
        );
        return Err(refuse_with(Code::TooLarge, detail));
    }
    let event = |attempt: Attempt| {
        let refused = |code, cause: &str| {
            refuse_with(
                code,
                format!("attempt {} of job {} {cause}", attempt.number, attempt.job.0),
            )
        };
        let is_live = state.job(attempt.job).is_some_and(|job| job.attempt == attempt);
        match past.attempts.get(&attempt) {
            None if is_live => Err(refused(Code::NotEnded, "has not ended")),
            None => Err(refused(Code::InvalidJobId, "does not exist")),
            Some(job) if job.is_imported() => Err(refused(Code::Disabled, "was imported")),
            Some(_) if past.credited.contains(&attempt) => {
                Err(refused(Code::Disabled, "is credited already"))
            }
            Some(job) => {
                credited(state, job, &reason).ok_or_else(|| refused(Code::Disabled, "never ran"))
            }
        }
    };
    let attempts = BTreeSet::from_iter(attempts.into_iter().map(Attempt::from));
    attempts.into_iter().map(event).collect::<Result<_, _>>().map(Decision::done)
}

/// The credits that follow once these attempts have ended.
pub fn credit_node_failures(state: &State, ended: &[Job]) -> Vec<Kind> {
    let is_on = state.config().credits_node_failures;
    let lost = ended.iter().filter(|job| is_on && is_lost(job));
    lost.filter_map(|job| credited(state, job, "CreditNodeFailures")).collect()
}

fn is_lost(job: &Job) -> bool {
    let stop = job.end().and_then(|end| end.stop.as_ref());
    lost_node(job).is_some() || stop.is_some_and(follows_lost_component)
}

/// The node whose loss ended the attempt.
pub(super) fn lost_node(job: &Job) -> Option<&str> {
    let (end, run) = (job.end().filter(|end| end.state == JobState::NodeFail)?, job.run()?);
    let parts = run.nodes().filter_map(|node| Some((node, run.progress.ended.get(node)?)));
    // The attempt's own outcome is that of its first node.
    let mut outcomes = parts.chain(run.nodes().zip(&end.outcome));
    outcomes.find(|(_, it)| has_lost_its_node(it)).map(|(node, _)| node)
}

/// `None` unless the attempt has run and ended.
fn credited(state: &State, job: &Job, reason: &str) -> Option<Kind> {
    let (run, end) = (job.run()?, job.end()?.at);
    let payers = Payer::all(&job.spec, run.allocation.charge.as_ref());
    let payers = payers.filter_map(|payer| heir(state, job, payer));
    let mut charged = Vec::from_iter(payers.map(|payer| (payer, Tres::default())));
    let mut ran_ms = 0;
    run.each_size(end, |RunSize { allocation, start, end, paused }| {
        let (lasted_ms, rate) = (end.since(start).as_millis(), rate_of(allocation));
        let running_ms = lasted_ms.saturating_sub(paused.as_millis());
        ran_ms += running_ms as u64;
        for (payer, usage) in &mut charged {
            let counted_ms = still_counted(state, payer, start, end).as_millis() * running_ms;
            usage.add(&rate.scaled(counted_ms / lasted_ms.max(1), 1));
        }
    });
    let payers = charged.into_iter().map(|(payer, usage)| {
        let whole = |millionths: u128| millionths.div_ceil(MILLION).try_into().unwrap_or(u64::MAX);
        let usage = usage.iter().map(|(tres, amount)| (tres.into(), whole(amount))).collect();
        CreditedPayer { payer: Some(payer.into()), usage }
    });
    let attempt = Some(job.attempt.into());
    let payers = payers.collect();
    Some(Kind::JobCredited(JobCredited { attempt, reason: reason.into(), ran_ms, payers }))
}

/// Who has the payer's usage today. That of a deleted association has passed to the nearest account
/// above it.
fn heir(state: &State, job: &Job, payer: Payer) -> Option<Payer> {
    let directory = state.directory();
    if !matches!(payer, Payer::Association(id) if directory.association(id).is_none()) {
        return Some(payer);
    }
    let above = directory.accounts_above(&job.spec, job.submitted);
    let mut accounts = above.iter().chain([&job.spec.account]).rev();
    accounts.find_map(|name| directory.own(name)).map(|own| Payer::Association(own.id))
}

/// The part of a charge from `start` to `end` that resets and decay have left in the payer's usage.
fn still_counted(state: &State, payer: &Payer, start: Time, end: Time) -> Duration {
    let meters = state.meters();
    let start = start.max(meters.last_reset(payer, state.directory())).min(end);
    let last_decay = meters.last_decay().unwrap_or_default();
    let decayed_until = last_decay.clamp(start, end);
    // A decay applies its whole period to all usage, even to what is only a moment old.
    let period = Minutes(state.config().priorities.unwrap_or_default().period_minutes).horizon();
    let left =
        mean_remainder(last_decay + period / 2, start, decayed_until, half_life(state, payer));
    let left_ms = decayed_until.since(start).as_millis() * u128::from(left) / BILLION;
    Duration::from_millis(left_ms as u64) + end.since(decayed_until)
}
