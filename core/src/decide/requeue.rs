//! Sends batch jobs back to the queue. One that runs is stopped first; one that has ended is revived.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Hold, JobRevived, JobState, Refusal, Requeue, User};
use muster_slurm::refusal::Code;
use muster_slurm::units::{Attempt, JobId};

use super::control::{held, stop_by, stop_job};
use super::select::Asking;
use super::{Decision, submit};
use crate::state::{Job, Phase};

pub(super) fn requeue(asking: Asking, request: Requeue) -> Result<Decision, Refusal> {
    let Asking { state, user, .. } = asking;
    let hold = match request.hold() {
        Hold::None => None,
        Hold::RequeuedSpecial => Some(Hold::RequeuedSpecial),
        _ => Some(Hold::Requeued),
    };
    let mut revival = Revival { asking, recalled: BTreeSet::new(), tasks: 0 };
    asking.change_jobs(request.filter, request.after, |job| {
        let again = match &job.phase {
            _ if job.spec.kind() != JobKind::Batch => return Err(Code::OnlyBatch),
            _ if !job.spec.requeue() => return Err(Code::Disabled),
            Phase::Pending if request.only_incomplete => return Ok(Vec::new()),
            Phase::Pending => return Err(Code::NotRunning),
            Phase::Running(run) => match run.progress.stop.as_ref().map(|stop| stop.cause()) {
                Some(Cause::Requeued | Cause::NodeLost) => None,
                Some(Cause::Cancelled) => return Err(Code::AlreadyEnded),
                _ => Some(stop_job(state, job, stop_by(user, Cause::Requeued))),
            },
            Phase::Ended(end) if request.only_incomplete && end.state == JobState::Completed => {
                return Ok(Vec::new());
            }
            // What it waited for is not kept, so it would run whatever became of that.
            Phase::Ended(end)
                if end.run.is_none()
                    && job.attempt.number == 0
                    && !job.spec.dependency.is_empty() =>
            {
                return Err(Code::Disabled);
            }
            Phase::Ended(_) => Some(revival.revive(job)?),
        };
        // An administrator's hold outlasts any end, and gives way to no other.
        let hold = if job.hold == Hold::Admin { job.end().and(Some(Hold::Admin)) } else { hold };
        Ok(again.into_iter().chain(hold.map(|hold| held(job, hold))).collect())
    })
}

/// What one command has brought back so far.
struct Revival<'a> {
    asking: Asking<'a>,
    /// The arrays whose tallies its events already carry.
    recalled: BTreeSet<JobId>,
    tasks: u64,
}

impl Revival<'_> {
    /// The job has to be one that its owner could submit today.
    fn revive(&mut self, job: &Job) -> Result<Kind, Code> {
        let Asking { state, past, .. } = self.asking;
        if past.erased.contains(&job.id()) {
            return Err(Code::Erased);
        }
        let owner = self.asking.owner_today(job)?;
        let mut spec = (*job.spec).clone();
        let tasks = self.tasks + u64::from(job.task_count());
        let admitted = submit::has_room(state, tasks)
            .and_then(|()| {
                super::sizes::check_lists(state, job.uid(), muster_slurm::lists::weight(&spec))
            })
            .and_then(|()| submit::complete(self.asking, &owner, &mut spec, tasks));
        admitted.map_err(|refusal| refusal.code())?;
        self.tasks = tasks;
        let is_over = job.part.is_some() && state.array(job.family()).is_none();
        let tally = is_over.then(|| past.tallies.get(&job.family()).ok_or(Code::InvalidJobId));
        let tally = tally.transpose()?.filter(|_| self.recalled.insert(job.family()));
        Ok(Kind::JobRevived(JobRevived {
            attempt: Some(Attempt { number: job.attempt.number + 1, ..job.attempt }.into()),
            owner: Some(User { groups: Vec::new(), ..owner }),
            spec: Some(spec),
            payload: Some(job.payload.into()),
            tasks: job.part.as_deref().map(Into::into),
            past: tally.map(|tally| tally.to_message(job.family())),
        }))
    }
}
