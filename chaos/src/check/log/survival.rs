//! Checks the jobs that outlive a node: those that shrink, and those that are expedited.

use std::collections::BTreeSet;

use muster_proto::v1::expedite_lapsed::Cause;
use muster_proto::v1::outcome::Kind as Ending;
use muster_proto::v1::{
    Allocation, Charge, ExpediteLapsed, Hold, JobExpedited, JobShrunk, JobState, Outcome, Share,
};

use super::job::{LoggedJob, LoggedLoss};
use super::model::LogModel;
use crate::check::{Rule, RuleResult, require};

const KEEP_MS: i64 = 600_000;

impl LogModel {
    pub(super) fn shrink(&mut self, shrunk: &JobShrunk) -> RuleResult {
        let id = shrunk.attempt.unwrap_or_default().job;
        let now = self.time_ms;
        let may = self.jobs.get(&id).is_some_and(|job| job.spec.no_kill);
        require!(LegalTransitions, may, "job {id} shrinks without --no-kill");
        let states = [JobState::Running, JobState::Suspended];
        let attempt = self.attempt(shrunk.attempt, &states, "shrinks")?;
        let before = attempt.allocation.clone().unwrap_or_default();
        let is_lost = |share: &Share| shrunk.nodes.contains(&share.node);
        let (lost, left): (Vec<_>, Vec<_>) = before.shares.iter().cloned().partition(is_lost);
        let cpus = left.iter().map(|share| share.cpus.len() as u32).sum();
        let price = |charge: &Option<Charge>| charge.as_ref().map(|it| it.billing_millionths);
        let is_sound = !left.is_empty()
            && lost.len() == shrunk.nodes.len()
            && attempt.setup.is_none()
            && shrunk.left.map(|it| (it.nodes as usize, it.cpus)) == Some((left.len(), cpus))
            && price(&shrunk.charge) <= price(&before.charge);
        require!(LegalTransitions, is_sound, "{shrunk:?} does not fit {before:?}");
        let outcome = Outcome { kind: Ending::Lost.into(), ..Outcome::default() };
        attempt.parts.extend(shrunk.nodes.iter().map(|node| (node.clone(), outcome.clone())));
        attempt.allocation =
            Some(Allocation { shares: left, charge: shrunk.charge.clone(), ..before.clone() });
        attempt.losses.push(LoggedLoss { at_ms: now, paused_ms: attempt.paused_ms(now), before });
        self.ledger.release_shares(id, &lost);
        Ok(())
    }

    /// Only the failure of a node expedites a job, and it keeps only nodes that it had.
    pub(super) fn expedite(&mut self, expedited: &JobExpedited) -> RuleResult {
        let id = expedited.attempt.unwrap_or_default().job;
        self.attempt(expedited.attempt, &[JobState::Pending], "is expedited")?;
        let logged_job = &self.jobs[&id];
        let [.., before, _] = &logged_job.attempts[..] else {
            return Err(Rule::Order.broken(format!("job {id} is expedited, and never ran")));
        };
        let has_lost_a_node = |job: &LoggedJob| {
            let end =
                job.attempts.get(logged_job.attempts.len() - 2).and_then(|it| it.end.as_ref());
            end.is_some_and(|end| {
                end.state() == JobState::NodeFail || end.outcome.iter().any(|it| it.epilog_failed)
            })
        };
        let is_earned = self.components(logged_job).chain([logged_job]).any(has_lost_a_node);
        require!(
            Order,
            logged_job.spec.expedite && is_earned,
            "job {id} is expedited without cause"
        );
        let own = BTreeSet::from_iter(before.nodes());
        let is_healthy = |node: &String| {
            own.contains(&**node)
                && !self.outages.contains_key(node)
                && before.parts.get(node).is_none_or(|part| part.kind() != Ending::Lost)
        };
        let keep_ms = match self.config.scheduler.unwrap_or_default().expedite_keep_s {
            0 => KEEP_MS,
            seconds => i64::from(seconds) * 1000,
        };
        let is_bounded = expedited.kept_nodes.iter().all(is_healthy)
            && expedited.kept_until_ms <= self.time_ms + keep_ms;
        require!(Order, is_bounded, "{expedited:?} keeps too much");
        self.attempt(expedited.attempt, &[JobState::Pending], "is expedited")?.expedited =
            Some(expedited.clone());
        Ok(())
    }

    pub(super) fn lapse(&mut self, lapsed: &ExpediteLapsed) -> RuleResult {
        let now = self.time_ms;
        let attempt = self.attempt(lapsed.attempt, &[JobState::Pending], "lapses")?;
        let is_held = attempt.hold != Hold::None;
        let Some(expedited) = &mut attempt.expedited else {
            return Err(Rule::LegalTransitions.broken(format!("{lapsed:?} was never expedited")));
        };
        let is_due = match lapsed.cause() {
            Cause::KeepTime => expedited.kept_until_ms <= now,
            Cause::Held => is_held,
            Cause::Barred | Cause::Changed | Cause::Outranked => true,
        };
        require!(Order, is_due, "{lapsed:?} is early");
        expedited.kept_nodes.clear();
        Ok(())
    }

    /// Checks that a job which is about to start leaves other jobs their kept nodes, and that no node
    /// is kept past its time or for a held job.
    pub(super) fn check_kept_nodes(&self, id: u64, allocation: &Allocation) -> RuleResult {
        let starter = &self.jobs[&id];
        let waiting = self.jobs.iter().filter(|(_, job)| job.state() == JobState::Pending);
        let keeps = waiting.filter_map(|(id, job)| Some((id, job, job.last().expedited.as_ref()?)));
        let keeps = Vec::from_iter(keeps.filter(|(.., kept)| !kept.kept_nodes.is_empty()));
        for (keeper, job, kept) in &keeps {
            let stands = self.time_ms < kept.kept_until_ms && job.last().hold == Hold::None;
            require!(Order, stands, "job {keeper} still has {kept:?}");
        }
        for node in allocation.shares.iter().map(|share| &share.node) {
            let keepers = || keeps.iter().filter(|(.., kept)| kept.kept_nodes.contains(node));
            let has_kept = |job: &LoggedJob| {
                job.last().expedited.as_ref().is_some_and(|it| it.kept_nodes.contains(node))
            };
            let reservation = &starter.spec.reservation;
            let may = self.components(starter).chain([starter]).any(has_kept)
                || keepers().all(|(_, job, _)| {
                    !reservation.is_empty() && job.spec.reservation != *reservation
                });
            require!(Order, may, "job {id} starts on {node}, which is kept for another");
        }
        Ok(())
    }
}
