//! What the site's submit filters said about a command. They run before the command reaches the
//! leader's loop, and the decision takes their words from here.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::mem::discriminant;
use std::sync::Arc;

use muster_proto::v1::job_change::Field;
use muster_proto::v1::{JobMessage, JobRefusal, JobSpec, JobsChanged, Refusal, reply};
use muster_slurm::refusal::Code;
use muster_slurm::units::JobId;

use super::Decision;
use super::filter::JobMatcher;
use crate::facts::Job;

#[derive(Clone, Debug, Default)]
pub struct FilterVerdicts {
    /// Lines for the user about the whole command. Each ends in a newline.
    pub message: String,
    /// Whether a new job's priority and nice value need no right, since the user raised neither.
    pub grants_priority: bool,
    /// The same for its `admin_comment`.
    pub grants_admin_comment: bool,
    /// Set if `slurm_job_modify` must judge each job. A page then ends before the first live job
    /// without a verdict, and the next command of the client has that one judged.
    pub jobs: Option<BTreeMap<JobId, JobVerdict>>,
}

/// What `slurm_job_modify` said about one job.
#[derive(Clone, Debug, Default)]
pub struct JobVerdict {
    /// The job as the script saw it. If another command has changed it since, it is judged again.
    pub spec: Arc<JobSpec>,
    pub refused: Option<Code>,
    pub slurm_error: i32,
    pub message: String,
    /// The user's changes of these kinds are left out, and then `added` are made.
    pub dropped: Vec<Field>,
    pub added: Vec<Field>,
}

impl FilterVerdicts {
    fn of(&self, job: JobId) -> Option<&JobVerdict> {
        self.jobs.as_ref()?.get(&job)
    }

    pub(super) fn lacks(&self, job: &Job) -> bool {
        let is_judged = self.of(job.id()).is_some_and(|verdict| verdict.spec == job.spec);
        self.jobs.is_some() && job.end().is_none() && !is_judged
    }

    pub(super) fn admit(&self, job: JobId) -> Result<(), Code> {
        self.of(job).and_then(|verdict| verdict.refused).map_or(Ok(()), Err)
    }

    /// The changes to make to a job, given those that the user asked for.
    pub(super) fn changes<'a>(&self, job: JobId, asked: &'a [Field]) -> Cow<'a, [Field]> {
        let Some(JobVerdict { dropped, added, .. }) = self.of(job) else { return asked.into() };
        let stays =
            |field: &&Field| dropped.iter().all(|it| discriminant(it) != discriminant(*field));
        asked.iter().filter(stays).chain(added).cloned().collect()
    }

    /// Adds the script's words about a job to the job's refusal, or else to the reply.
    pub(super) fn report<T>(
        &self,
        job: &Job,
        picked: &JobMatcher,
        outcome: Result<T, JobRefusal>,
        changed: &mut JobsChanged,
    ) -> Result<T, JobRefusal> {
        let Some(verdict) = self.of(job.id()) else { return outcome };
        let text = verdict.message.clone();
        if outcome.is_ok() && !text.is_empty() {
            let all = || job.part.as_ref().map(|part| part.tasks.clone());
            let mut tasks = picked.some_tasks(job).or_else(all).unwrap_or_default().ranges();
            muster_slurm::refusal::span(&mut tasks, super::select::RANGES_REFUSED);
            let job = job.submitted_id().0;
            changed.filter_messages.push(JobMessage { job, tasks, text: text.clone() });
        }
        let slurm_error = verdict.slurm_error;
        outcome.map_err(|refusal| JobRefusal { slurm_error, filter_message: text, ..refusal })
    }

    /// Adds the lines about the whole command to its reply or its refusal.
    pub(super) fn with_message(
        &self,
        mut decided: Result<Decision, Refusal>,
    ) -> Result<Decision, Refusal> {
        if self.message.is_empty() {
            return decided;
        }
        let text = self.message.clone();
        match decided.as_mut().map(|decision| &mut decision.result) {
            Ok(reply::Result::Submitted(submitted)) => submitted.filter_message = text,
            Ok(reply::Result::JobsChanged(changed)) => {
                changed.filter_messages.insert(0, JobMessage { text, ..JobMessage::default() });
            }
            Ok(_) => {}
            Err(refusal) => refusal.detail.insert_str(0, &text),
        }
        decided
    }
}
