//! Checks each credit against the attempt that it gives back.

use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{JobCredited, JobState};

use super::job::LoggedSize;
use super::model::LogModel;
use crate::check::{Rule, RuleResult, require};

impl LogModel {
    /// `follow` has checked that only an administrator asks for a credit.
    pub(super) fn credit(&mut self, credited: &JobCredited, origin: Option<&Origin>) -> RuleResult {
        let id = credited.attempt.unwrap_or_default();
        let is_lost = self.jobs.get(&id.job).is_some_and(|own| {
            let parts = self.components(own).chain([own]);
            let mut attempts = parts.filter_map(|part| part.attempts.get(id.attempt as usize));
            attempts.any(|attempt| attempt.state() == JobState::NodeFail)
        });
        let job = self.jobs.get_mut(&id.job);
        let attempt = job.and_then(|job| job.attempts.get_mut(id.attempt as usize));
        let ran = attempt.filter(|it| it.allocation.is_some());
        let Some((end_ms, attempt)) = ran.and_then(|it| Some((it.end.as_ref()?.end_ms, it))) else {
            return Err(
                Rule::LegalTransitions.broken(format!("{credited:?} has not run and ended"))
            );
        };
        let is_allowed = match origin {
            Some(origin) => matches!(origin, Origin::Request(_)),
            None => self.config.credits_node_failures && is_lost,
        };
        require!(Authority, is_allowed, "{origin:?} causes {credited:?}");
        let was_credited = std::mem::replace(&mut attempt.is_credited, true);
        require!(ExactlyOnce, !was_credited, "{credited:?} is the attempt's second credit");

        let (mut ran_ms, mut charged) = (0, 0);
        for LoggedSize { allocation, lasted_ms, paused_ms } in attempt.sizes(end_ms) {
            let running_ms = (lasted_ms.end - lasted_ms.start - paused_ms).max(0) as u64;
            let cpus: u64 = allocation.shares.iter().map(|share| share.cpus.len() as u64).sum();
            let factor = allocation.charge.as_ref().map_or(0, |it| it.usage_factor_millionths);
            ran_ms += running_ms;
            charged += running_ms * cpus * factor;
        }
        let most = charged.div_ceil(1_000_000);
        let is_its_charge = credited.ran_ms == ran_ms
            && credited.payers.iter().all(|it| it.usage.get("cpu").is_some_and(|cpu| *cpu <= most));
        require!(Statements, is_its_charge, "{credited:?} is for {ran_ms} ms and {most} CPU ms");
        Ok(())
    }
}
