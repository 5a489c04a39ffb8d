//! Text that people add to jobs: a message to a running job, and remarks on one that has ended.

use muster_proto::v1::event::Kind;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::{JobRemarks, Notify, Refusal, Signal, Signalled};
use muster_slurm::limits::{MESSAGES_PER_ATTEMPT, NAME_BYTES, REMARK_BYTES};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::units::{JobId, Unit};

use crate::decide::Decision;
use crate::decide::select::CommandContext;
use crate::policy::access::{Permission, permit};

pub(in crate::decide) fn notify(
    context: CommandContext,
    request: Notify,
) -> Result<Decision, Refusal> {
    if !(1..=NAME_BYTES).contains(&request.text.len()) {
        return Err(refuse_with(Code::TooLarge, format!("a message has 1 to {NAME_BYTES} bytes")));
    }
    // The line is written to the owner's file with the owner's rights, and may reach a terminal.
    let message = request.text.replace(char::is_control, " ");
    context.change_jobs(request.filter, request.after, |job| {
        let run =
            job.running().filter(|run| run.progress.stop.is_none()).ok_or(Code::NotRunning)?;
        if run.progress.messages.len() >= MESSAGES_PER_ATTEMPT {
            return Err(Code::TooLarge);
        }
        Ok(vec![Kind::Signalled(Signalled {
            unit: Some(Unit::from(job.attempt).into()),
            signal: Some(Signal { number: 0, scope: Scope::Script.into() }),
            message: message.clone(),
        })])
    })
}

pub(in crate::decide) fn remark(
    context: CommandContext,
    remarks: JobRemarks,
) -> Result<Decision, Refusal> {
    let CommandContext { state, past, user } = context;
    let JobRemarks { job, comment, extra, admin_comment, system_comment, wckey, .. } = &remarks;
    let id = JobId(*job);
    let absent = if state.job(id).is_some() { Code::NotEnded } else { Code::InvalidJobId };
    let job = past.jobs.get(&id).ok_or_else(|| refuse(absent))?;
    permit(state, user, Permission::ChangeJob, Some(job))?;
    if [admin_comment, system_comment, wckey].iter().any(|text| text.is_some()) {
        permit(state, user, Permission::ChangeShape, Some(job))?;
    }
    let is_within = |text: &Option<String>, bytes| text.as_ref().is_none_or(|it| it.len() <= bytes);
    if !is_within(admin_comment, REMARK_BYTES)
        || ![comment, extra, system_comment, wckey].iter().all(|text| is_within(text, NAME_BYTES))
    {
        let detail =
            format!("a remark may have {NAME_BYTES} bytes, and an AdminComment {REMARK_BYTES}");
        return Err(refuse_with(Code::TooLarge, detail));
    }
    Ok(Decision::done(vec![Kind::JobRemarked(remarks)]))
}
