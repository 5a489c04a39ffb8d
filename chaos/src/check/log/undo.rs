//! Checks the events of an undo: a job comes back only as it was, and only for those who may ask.

use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    AttemptId, Dependency, JobRevived, JobSpec, JobState, Restoration, Undone, job_spec,
};

use super::job::{LoggedAttempt, LoggedJob, indexes};
use super::model::{LogModel, caller};
use crate::check::{Rule, RuleResult, require};

/// How long the payload of a job that was cancelled while it waited must be kept.
const KEPT_MS: i64 = 3_600_000;

/// Whether the event has rules of its own on who may cause it, which this module checks.
pub(super) fn has_own_authority(event: &Kind) -> bool {
    matches!(event, Kind::Undone(_))
        || matches!(event, Kind::JobRevived(it) if it.restored.is_some())
}

impl LoggedAttempt {
    /// Whether the attempt was cancelled while it waited, or ended with a job that it waited for.
    fn can_be_undone(&self) -> bool {
        self.state() == JobState::Cancelled && self.allocation.is_none()
    }
}

impl LoggedJob {
    /// Whether an undo may still need the job's script and environment.
    pub(super) fn is_kept_for_undo(&self, now_ms: i64) -> bool {
        let [only] = &self.attempts[..] else { return false };
        let is_recent = only.end.as_ref().is_some_and(|end| now_ms < end.end_ms + KEPT_MS);
        self.spec.kind() == job_spec::Kind::Batch
            && only.can_be_undone()
            && !only.is_revived
            && is_recent
    }
}

impl LogModel {
    pub(super) fn check_undone(&self, undone: &Undone, origin: Option<&Origin>) -> RuleResult {
        let is_asked = matches!(origin, Some(Origin::Request(_)));
        require!(Authority, is_asked, "nobody asked to undo entry {}", undone.index);
        require!(LegalTransitions, undone.index < self.index, "{undone:?} is not in the past");
        Ok(())
    }

    pub(super) fn restore(
        &mut self,
        revived: &JobRevived,
        restored: &Restoration,
        origin: Option<&Origin>,
    ) -> RuleResult {
        let AttemptId { job, attempt } = revived.attempt.unwrap_or_default();
        let logged_job = self.jobs.get_mut(&job);
        let logged_job = logged_job
            .filter(|it| it.attempts.len() == attempt as usize && it.last().can_be_undone())
            .ok_or_else(|| Rule::LegalTransitions.broken(format!("job {job} was not cancelled")))?;
        let cancelled = logged_job.last();
        let stop = cancelled.end.as_ref().and_then(|end| end.stop.clone()).unwrap_or_default();
        let Some(Origin::Request(request)) = origin else {
            return Err(Rule::Authority.broken(format!("nobody asked for job {job} back")));
        };
        let uid = caller(request).uid;
        let may = [Some(logged_job.owner.uid), stop.by_uid].contains(&Some(uid))
            || stop.cause() == Cause::DependencyFailed;
        require!(Authority, may, "user {uid} brings back job {job}, which {stop:?} ended");
        require!(Erasure, logged_job.lost == [false; 3], "job {job} comes back after an erasure");

        let spec = revived.spec.clone().unwrap_or_default();
        // An address that was logged in format 1 comes back in an attachment.
        let was_in_log = !logged_job.spec.mail_user.is_empty();
        let asked = |spec: &JobSpec| {
            let mut spec =
                JobSpec { association: 0, undone_attempts: 0, undone_part: 0, ..spec.clone() };
            if was_in_log && !std::mem::take(&mut spec.mail_attachment).is_empty() {
                spec.mail_user = crate::check::MAIL_USER.into();
            }
            spec
        };
        let awaited = |dependency: &Option<Dependency>| {
            let some = dependency.as_ref().filter(|it| !it.conditions.is_empty());
            some.map(|it| (it.any, it.conditions.clone()))
        };
        let is_same = asked(&spec) == asked(&logged_job.spec)
            && revived.owner.as_ref() == Some(&logged_job.owner)
            && indexes(&revived.tasks.clone().unwrap_or_default().ranges) == logged_job.tasks
            && awaited(&restored.dependency) == awaited(&logged_job.dependency)
            && restored.hold() == cancelled.hold
            && restored.submit_ms >= logged_job.submitted_ms
            && cancelled.end.as_ref().is_some_and(|end| restored.submit_ms <= end.end_ms);
        require!(LegalTransitions, is_same, "{logged_job:?} comes back as {revived:?}");

        logged_job.earlier_specs.push(std::mem::replace(&mut logged_job.spec, spec));
        logged_job.attempts.iter_mut().last().into_iter().for_each(|it| it.was_undone = true);
        let hold = restored.hold();
        logged_job.attempts.push(LoggedAttempt { hold, is_revived: true, ..<_>::default() });
        Ok(())
    }
}
