//! Decides which mail a job's events call for. A mail stays in the
//! [outbox](crate::facts::MailOutbox) until the log says that it was handled, so a new leader sends
//! what the last leader did not.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{AttemptId, Event, JobState, MailDue, MailHandled, MailType, Milestone};
use muster_slurm::limits::MAILS_WAITING;
use muster_slurm::units::Attempt;

use crate::facts::Job;
use crate::state::State;

pub fn pass(job: &Job, milestone: MailType) -> Kind {
    Kind::MilestonePassed(Milestone { attempt: Some(job.attempt.into()), kind: milestone.into() })
}

/// The mail that follows from `events`, which led to `state` and ended these attempts. Mail that
/// does not fit in the outbox is dropped.
pub fn called_for(state: &State, events: &[Event], ended: &[Job]) -> Vec<Kind> {
    let live = |id: Option<AttemptId>| state.job(Attempt::from(id?).job).map(|job| &**job);
    let of_live = events.iter().filter_map(|event| match event.kind.as_ref()? {
        Kind::JobStarted(started) => live(started.attempt).zip(Some(MailType::Begin)),
        Kind::JobRevived(revived) => live(revived.attempt).zip(Some(MailType::Requeue)),
        Kind::MilestonePassed(passed) => live(passed.attempt).zip(Some(passed.kind())),
        _ => None,
    });
    let of_ended = ended.iter().flat_map(|job| endings(job).map(move |kind| (job, kind)));
    let outbox = state.outbox();
    let mut arrays = BTreeSet::new();
    let wanted = of_live.chain(of_ended).filter(|(job, kind)| job.wants_mail(*kind));
    let unsent = wanted.filter(|(job, kind)| {
        let array = (job.submitted_id(), *kind);
        !is_array_summary(job) || !outbox.has_array_mail(array) && arrays.insert(array)
    });
    let room = MAILS_WAITING.saturating_sub(outbox.waiting());
    let mails =
        (outbox.next_serial()..).zip(unsent.take(room)).map(|(serial, (job, kind))| MailDue {
            serial,
            attempt: Some(job.attempt.into()),
            kind: kind.into(),
            array: is_array_summary(job).then(|| job.submitted_id().0),
            address: job.spec.mail_attachment.clone(),
        });
    mails.map(Kind::MailDue).collect()
}

/// Takes a mail out of the outbox, if it is still there.
pub fn handled(state: &State, handled: MailHandled) -> Vec<Kind> {
    Vec::from_iter(state.outbox().has(handled.serial).then_some(Kind::MailHandled(handled)))
}

/// The kinds of mail that an ended attempt may call for. A failure is mailed as END unless the job
/// asked for FAIL.
fn endings(job: &Job) -> impl Iterator<Item = MailType> {
    let kinds = job.end().map(|end| {
        let has_failed = match is_array_summary(job) {
            true => end
                .array_outcome
                .as_ref()
                .map(|outcome| !outcome.to_message(job.submitted_id()).failed.is_empty()),
            false => Some(!matches!(end.state, JobState::Completed | JobState::Cancelled)),
        };
        let last = match has_failed {
            _ if end.requeued => Some(MailType::Requeue),
            Some(true) if job.wants_mail(MailType::Fail) => Some(MailType::Fail),
            is_over => is_over.and(Some(MailType::End)),
        };
        [(end.state == JobState::Timeout).then_some(MailType::TimeLimit), last]
    });
    kinds.into_iter().flatten().flatten()
}

fn is_array_summary(job: &Job) -> bool {
    job.part.is_some() && !job.wants_mail(MailType::ArrayTasks)
}
