//! Which mail a job's events call for. What is due stays in the [`Outbox`] until the log says that
//! it was handled, so a new leader sends what the last one had not.

mod letter;
mod outbox;

use std::collections::BTreeSet;

pub use letter::{Exits, Letter, check_address};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{AttemptId, Event, JobState, MailDue, MailHandled, MailType, Milestone};
use muster_slurm::limits::MAILS_WAITING;
use muster_slurm::units::{Attempt, Time};
pub use outbox::Outbox;

use crate::schedule::dependency;
use crate::state::{Job, State};

/// In percent of the time limit.
const FRACTIONS: [(MailType, u32); 3] =
    [(MailType::TimeLimit50, 50), (MailType::TimeLimit80, 80), (MailType::TimeLimit90, 90)];

/// The next moment that a job wants mail about, and that no other event would mark.
pub fn next_milestone(state: &State, job: &Job) -> Option<(Time, MailType)> {
    let is_awaited = |kind| wants(job, kind) && !state.outbox().has_passed(job.id(), kind);
    let Some(run) = job.running() else {
        let is_due = is_awaited(MailType::InvalidDepend) && dependency::is_hopeless(state, job);
        return is_due.then_some((job.submitted, MailType::InvalidDepend));
    };
    let (kind, percent) = FRACTIONS.into_iter().find(|(kind, _)| is_awaited(*kind))?;
    let left = job.time_limit().duration()? * (100 - percent) / 100;
    (!run.suspension.is_on).then_some((job.expiry(state.now())? - left, kind))
}

pub fn pass(job: &Job, milestone: MailType) -> Kind {
    Kind::MilestonePassed(Milestone { attempt: Some(job.attempt.into()), kind: milestone.into() })
}

/// The mail that follows from `events`, which led to `state` and ended these attempts.
/// What the outbox has no room for is left out.
pub fn called_for(state: &State, events: &[Event], ended: &[Job]) -> Vec<Kind> {
    let live = |id: Option<AttemptId>| state.job(Attempt::from(id?).job).map(|job| &**job);
    let of_live = events.iter().filter_map(|event| match event.kind.as_ref()? {
        Kind::JobStarted(started) => live(started.attempt).zip(Some(MailType::Begin)),
        Kind::JobRevived(revived) => live(revived.attempt).zip(Some(MailType::Requeue)),
        Kind::MilestonePassed(passed) => live(passed.attempt).zip(Some(passed.kind())),
        _ => None,
    });
    let of_ended = ended.iter().flat_map(|job| endings(job).map(move |kind| (job, kind)));
    let (outbox, mut arrays) = (state.outbox(), BTreeSet::new());
    let wanted = of_live.chain(of_ended).filter(|(job, kind)| wants(job, *kind));
    let unsaid = wanted.filter(|(job, kind)| {
        let array = (job.family(), *kind);
        !speaks_for_array(job) || !outbox.has_spoken_for(array) && arrays.insert(array)
    });
    let room = MAILS_WAITING.saturating_sub(outbox.waiting());
    let mails =
        (outbox.next_serial()..).zip(unsaid.take(room)).map(|(serial, (job, kind))| MailDue {
            serial,
            attempt: Some(job.attempt.into()),
            kind: kind.into(),
            array: speaks_for_array(job).then(|| job.family().0),
        });
    mails.map(Kind::MailDue).collect()
}

/// Takes a mail out of the outbox, if it is still there.
pub fn handled(state: &State, handled: MailHandled) -> Vec<Kind> {
    Vec::from_iter(state.outbox().has(handled.serial).then_some(Kind::MailHandled(handled)))
}

/// A failure is mailed as an end to those who asked only for ends.
fn endings(job: &Job) -> impl Iterator<Item = MailType> {
    let kinds = job.end().map(|end| {
        let has_failed = match speaks_for_array(job) {
            true => end.tally.as_ref().map(|it| !it.to_message(job.family()).failed.is_empty()),
            false => Some(!matches!(end.state, JobState::Completed | JobState::Cancelled)),
        };
        let last = match has_failed {
            _ if end.requeued => Some(MailType::Requeue),
            Some(true) if wants(job, MailType::Fail) => Some(MailType::Fail),
            is_over => is_over.and(Some(MailType::End)),
        };
        [(end.state == JobState::Timeout).then_some(MailType::TimeLimit), last]
    });
    kinds.into_iter().flatten().flatten()
}

fn wants(job: &Job, kind: MailType) -> bool {
    job.spec.mail_types.contains(&kind.into())
}

fn speaks_for_array(job: &Job) -> bool {
    job.part.is_some() && !wants(job, MailType::ArrayTasks)
}
