//! Sends batch jobs back to the queue. A running job is stopped first, and an ended job is revived.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Hold, JobRevived, JobState, Refusal, Requeue, User, reply};
use muster_slurm::refusal::Code;
use muster_slurm::units::{Attempt, JobId};

use super::control::{held, stop_by, stop_job};
use crate::decide::Decision;
use crate::decide::admission::submit;
use crate::decide::select::CommandContext;
use crate::facts::{Job, JobPhase};

pub(in crate::decide) fn requeue(
    context: CommandContext,
    request: Requeue,
) -> Result<Decision, Refusal> {
    let CommandContext { state, user, .. } = context;
    let hold = match request.hold() {
        Hold::None => None,
        Hold::RequeuedSpecial => Some(Hold::RequeuedSpecial),
        _ => Some(Hold::Requeued),
    };
    let mut revival = JobReviver { context, recalled: BTreeSet::new(), tasks: 0 };
    let before = if request.before == 0 { state.next_job_id() } else { JobId(request.before) };
    let mut decision = context.change_jobs(request.filter, request.after, |job| {
        let again = match &job.phase {
            // A task that has started since the first page was pending then, or was revived by it.
            _ if request.before != 0 && job.id() >= before => return Ok(Vec::new()),
            _ if job.spec.kind() != JobKind::Batch => return Err(Code::OnlyBatch),
            _ if !job.spec.requeue() => return Err(Code::Disabled),
            JobPhase::Pending if request.only_incomplete => return Ok(Vec::new()),
            JobPhase::Pending => return Err(Code::NotRunning),
            JobPhase::Running(run) => match run.progress.stop.as_ref().map(|stop| stop.cause()) {
                Some(Cause::Requeued | Cause::NodeLost) => None,
                Some(Cause::Cancelled) => return Err(Code::AlreadyEnded),
                _ => Some(stop_job(state, job, stop_by(user, Cause::Requeued))),
            },
            JobPhase::Ended(end) if request.only_incomplete && end.state == JobState::Completed => {
                return Ok(Vec::new());
            }
            // The job's dependency is not kept, so a revived job would run even if the dependency
            // had failed.
            JobPhase::Ended(end)
                if end.run.is_none() && job.restarts() == 0 && !job.spec.dependency.is_empty() =>
            {
                return Err(Code::Disabled);
            }
            JobPhase::Ended(_) if job.spec.component.is_some() => return Err(Code::Disabled),
            JobPhase::Ended(_) => Some(revival.revive(job)?),
        };
        // An administrator's hold survives the job's end, and no other hold replaces it.
        let hold = if job.hold == Hold::Admin { job.end().and(Some(Hold::Admin)) } else { hold };
        Ok(again.into_iter().chain(hold.map(|hold| held(job, hold))).collect())
    })?;
    if let reply::Result::JobsChanged(changed) = &mut decision.result
        && changed.resume_after.is_some()
    {
        changed.resume_before = before.0;
    }
    Ok(decision)
}

/// Revives the ended jobs of one command, and counts what the command has revived so far.
struct JobReviver<'a> {
    context: CommandContext<'a>,
    /// The arrays whose outcomes are already in the command's events.
    recalled: BTreeSet<JobId>,
    tasks: u64,
}

impl JobReviver<'_> {
    /// The job must be one that its owner could submit today.
    fn revive(&mut self, job: &Job) -> Result<Kind, Code> {
        let CommandContext { state, past, .. } = self.context;
        if past.erased.contains(&job.id()) {
            return Err(Code::Erased);
        }
        let owner = self.context.owner_today(job)?;
        let mut spec = job.whole_spec();
        let tasks = self.tasks + u64::from(job.task_count());
        let admitted = submit::has_room(state, tasks)
            .and_then(|()| {
                crate::decide::sizes::check_lists(
                    state,
                    job.uid(),
                    muster_slurm::lists::weight(&spec),
                )
            })
            .and_then(|()| submit::complete_spec(self.context, &owner, &mut spec, tasks));
        admitted.map_err(|refusal| refusal.code())?;
        self.tasks = tasks;
        let is_over = job.part.is_some() && state.array(job.submitted_id()).is_none();
        let array_outcome =
            is_over.then(|| past.array_outcomes.get(&job.submitted_id()).ok_or(Code::InvalidJobId));
        let array_outcome =
            array_outcome.transpose()?.filter(|_| self.recalled.insert(job.submitted_id()));
        Ok(Kind::JobRevived(Box::new(JobRevived {
            attempt: Some(Attempt { number: job.attempt.number + 1, ..job.attempt }.into()),
            owner: Some(User { groups: Vec::new(), ..owner }),
            spec: Some(spec),
            payload: Some(job.payload.into()),
            tasks: job.part.as_deref().map(Into::into),
            past: array_outcome.map(|array_outcome| array_outcome.to_message(job.submitted_id())),
            restored: None,
        })))
    }
}
