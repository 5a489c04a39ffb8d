//! Decides a user's new crontab, and when a job of a crontab runs next.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{CronEntry, CrontabSet, Payload, Refusal, SetCrontab, User};
use muster_slurm::limits::{CRON_ENTRIES, CRONTAB_BYTES, NAME_BYTES};
use muster_slurm::recurrence::MOST_OFFSETS;
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::cron::CronSchedule;
use muster_slurm::units::{JobId, Time, Uid};

use super::control::{stop_by, stop_job};
use crate::decide::{Decision, sizes};
use crate::facts::{Job, PayloadNames};
use crate::state::State;

pub(in crate::decide) fn set_crontab(
    state: &State,
    user: &User,
    SetCrontab { crontab, text }: SetCrontab,
    attach: impl FnOnce(Payload) -> PayloadNames,
) -> Result<Decision, Refusal> {
    let crontab = (!text.is_empty()).then(|| crontab.unwrap_or_default());
    if let Some(crontab) = &crontab {
        if !state.config().allows_crontabs {
            return Err(refuse_with(Code::Disabled, "that needs ScronParameters=enable"));
        }
        sizes::check(&[
            ("the crontab", text.len(), CRONTAB_BYTES),
            ("the crontab's entries", crontab.entries.len(), CRON_ENTRIES),
            ("the time zone's offsets", crontab.offsets.len(), MOST_OFFSETS),
        ])?;
        crontab.entries.iter().try_for_each(|entry| check_entry(state, user, entry))?;
    }
    let before = state.crontab(Uid(user.uid));
    if before.is_none() && crontab.is_none() {
        return Ok(Decision::done(Vec::new()));
    }
    let kept =
        BTreeSet::from_iter(crontab.iter().flat_map(|it| &it.entries).map(|it| JobId(it.job)));
    let dropped = BTreeSet::from_iter(before.iter().flat_map(|it| it.jobs()));
    let waiting =
        dropped.difference(&kept).filter_map(|id| state.job(*id)).filter(|job| job.is_pending());
    let set = CrontabSet {
        owner: Some(User { groups: Vec::new(), ..user.clone() }),
        payload: crontab
            .is_some()
            .then(|| attach(Payload { script: text, ..<_>::default() }).into()),
        crontab,
        replaced: before.map(|it| it.text.into()).unwrap_or_default(),
    };
    let cancelled = waiting.map(|job| stop_job(state, job, stop_by(user, Cause::Cancelled)));
    Ok(Decision::done([Kind::CrontabSet(set)].into_iter().chain(cancelled).collect()))
}

fn check_entry(state: &State, user: &User, entry: &CronEntry) -> Result<(), Refusal> {
    sizes::check(&[("a schedule", entry.schedule.len(), NAME_BYTES)])?;
    CronSchedule::parse(&entry.schedule)
        .map_err(|it| refuse_with(Code::InvalidTime, it.to_string()))?;
    let job = state.job(JobId(entry.job)).filter(|job| job.uid() == Uid(user.uid));
    let job = job.ok_or_else(|| refuse(Code::InvalidJobId))?;
    if job.spec.kind() != JobKind::Batch || job.part.is_some() || job.spec.component.is_some() {
        return Err(refuse_with(
            Code::OnlyBatch,
            "a crontab cannot have an array or a heterogeneous job",
        ));
    }
    Ok(())
}

/// When a job whose attempt ends now is to run again, if it is in its owner's crontab.
pub(in crate::decide) fn next_run(state: &State, job: &Job) -> Option<Time> {
    let entry = state.cron_entry(job).filter(|_| state.config().allows_crontabs)?;
    CronSchedule::parse(&entry.schedule)
        .ok()?
        .next_after(state.now(), &state.crontab(job.uid())?.offsets)
}
