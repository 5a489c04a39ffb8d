//! Decides which of the site's programs a job's start or end calls for, and what follows when one has
//! run. A program stays [due](crate::facts::DuePrograms) until the log has its end, so a new leader
//! runs what the last leader did not.

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_programs::Completion;
use muster_proto::v1::{Event, ProgramDue, ProgramEnded, ProgramKind};
use muster_slurm::limits::{NAME_BYTES, PROGRAMS_WAITING};

use super::jobs::setup;
use crate::facts::Job;
use crate::state::State;

/// The programs that follow from `events`, which led to `state` and ended these attempts.
pub fn called_for(state: &State, events: &[Event], ended: &[Job]) -> Vec<Kind> {
    let Some(programs) = &state.config().job_programs else { return Vec::new() };
    let prologs = events.iter().filter_map(|event| match &event.kind {
        Some(Kind::JobStarted(it)) if it.setup?.awaits_prolog => {
            Some((ProgramKind::Prolog, it.attempt?))
        }
        _ => None,
    });
    let after_end = ended.iter().filter(|job| !job.is_imported()).flat_map(|job| {
        let kinds = [
            (!programs.epilogs.is_empty() && job.run().is_some()).then_some(ProgramKind::Epilog),
            (programs.completion() != Completion::None).then_some(ProgramKind::Completion),
        ];
        kinds.into_iter().flatten().map(|kind| (kind, job.attempt.into()))
    });
    let room = PROGRAMS_WAITING.saturating_sub(state.programs().waiting());
    let numbered = prologs.chain(after_end.take(room)).zip(state.programs().next_serial()..);
    let due = |((kind, attempt), serial): ((ProgramKind, _), u64)| ProgramDue {
        kind: kind.into(),
        serial,
        nodes: String::new(),
        attempt: Some(attempt),
    };
    numbered.map(due).map(Kind::ProgramDue).collect()
}

/// Decides the end of a program, if it is still due. A job whose `PrologSlurmctld` failed is stopped.
pub fn ended(state: &State, mut ended: ProgramEnded) -> Vec<Kind> {
    let Some(due) = state.programs().get(ended.kind(), ended.serial) else { return Vec::new() };
    ended.failure.truncate(ended.failure.floor_char_boundary(NAME_BYTES));
    let has_failed = due.kind() == ProgramKind::Prolog && !ended.failure.is_empty();
    let failed = due.attempt.filter(|_| has_failed).map(|it| setup::fail_prolog(state, it.into()));
    [Kind::ProgramEnded(ended)].into_iter().chain(failed.into_iter().flatten()).collect()
}
