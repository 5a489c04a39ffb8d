//! Undoes an earlier command by new events.
//!
//! The costly part is done on a snapshot, outside the leader's loop:
//!
//! 1. [`LoggedChange::find`] finds the command in the log.
//! 2. A [`ChangeTrace`] replays the log from before it to the present.
//! 3. [`UndoSteps::plan`] works out every step, and the lines that the user is shown.
//!
//! The user's `Undo` then names those steps by a hash. It reaches the leader's loop with a
//! [`PreparedUndo`], and [`undo`] decides a page of the steps again on the leader's own state. So
//! nothing of the past comes from the client, and a step that no longer holds is not done.

mod cancellation;
mod change;
mod deletion;
mod hold;
mod places;
mod report;
mod site;
mod trace;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cancellation::restore::JobRestorer;
pub use change::LoggedChange;
use hold::HoldReverser;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Caller, Refusal, Undo, UndoPlan, Undone, User, reply};
use muster_slurm::cost::{Cost, CostGauge, SLICE};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::units::{JobId, Uid};
use report::UndoReport;
pub use trace::ChangeTrace;
use trace::KindTrace;

use super::Decision;
use super::cluster::format;
use super::history::EndedJobs;
use super::select::CommandContext;
use crate::state::State;

/// A page's events are applied twice, to a copy and then to the state, so it has half a slice.
const PAGE_COST: Cost = Cost(SLICE.0 / 2);
const PAGE_BYTES: usize = 1 << 20;

fn refuse_undo(cause: impl Into<String>) -> Refusal {
    refuse_with(Code::CannotUndo, cause)
}

/// The refusal of an `Undo` whose steps are no longer those of its plan.
pub fn refuse_as_changed() -> Refusal {
    refuse_undo("something has changed since the plan was shown; run the command again")
}

/// The steps of one undo, for one user.
pub struct UndoSteps {
    /// For a command on jobs, each step's job. Any other command is undone in one step.
    jobs: Vec<JobId>,
    /// For each step, the hash of it and all later steps. The last entry stands for no step.
    fingerprints: Vec<u64>,
    owners: BTreeMap<Uid, Option<User>>,
}

/// What the leader's loop is handed with an `Undo`.
pub struct PreparedUndo {
    pub trace: ChangeTrace,
    pub steps: Arc<UndoSteps>,
    pub is_at_console: bool,
}

/// The events that undo a command in one step.
struct Reversal {
    undone: Undone,
    events: Vec<Kind>,
    /// What the events do. An `Undo` names them by the hash of these lines.
    lines: Vec<String>,
}

impl Reversal {
    fn fingerprint(&self) -> u64 {
        fingerprint(self.lines.join("\n").as_bytes(), 0)
    }
}

fn fingerprint(step: &[u8], later: u64) -> u64 {
    let mut bytes = [0; 8];
    blake3::Hasher::new().update(step).update(&later.to_le_bytes()).finalize_xof().fill(&mut bytes);
    u64::from_le_bytes(bytes)
}

impl ChangeTrace {
    /// The owners whose groups [`UndoSteps::plan`] needs.
    pub fn owners_wanted(&self, user: &User) -> BTreeSet<Uid> {
        match &self.of_kind {
            KindTrace::Cancellation(trace) if trace.concerns(&self.change, user) => trace.owners(),
            _ => BTreeSet::new(),
        }
    }

    fn undone(&self) -> Undone {
        Undone { index: self.change.index, ordinal: self.change.ordinal, usage: Vec::new() }
    }

    fn refuse_if_undone(&self) -> Result<(), Refusal> {
        let index = self.change.index;
        let refusal = |by| refuse_undo(format!("#{index} is already undone, by #{by}"));
        self.undone_by.map_or(Ok(()), |by| Err(refusal(by)))
    }
}

impl UndoSteps {
    /// Works out what is left to undo. `trace` must have followed the log up to `state`, and `owners`
    /// must have those that it [wants](ChangeTrace::owners_wanted).
    pub fn plan(
        state: &State,
        caller: &Caller,
        trace: &ChangeTrace,
        owners: BTreeMap<Uid, Option<User>>,
    ) -> Result<(Self, UndoPlan), Refusal> {
        let user = caller.user.as_ref().ok_or_else(|| refuse(Code::AccessDenied))?;
        check_host(user)?;
        format::check(state, &[Kind::Undone(trace.undone())])?;
        let past = EndedJobs { owners, ..EndedJobs::default() };
        let context = CommandContext { state, past: &past, user };
        let change = &trace.change;
        let mut report = UndoReport::default();
        let mut fingerprints = vec![0];
        let mut whole = |reversal: Reversal, report: &mut UndoReport| {
            fingerprints.push(reversal.fingerprint());
            reversal.lines.into_iter().for_each(|line| report.step(|| line));
            Vec::new()
        };
        let jobs = match &trace.of_kind {
            KindTrace::Cancellation(it) => {
                JobRestorer::new(context, change, it).plan(&mut report)?
            }
            KindTrace::Hold(it) => HoldReverser::new(context, change, it).plan(&mut report)?,
            KindTrace::Deletion(it) => whole(it.reverse(context, trace)?, &mut report),
            KindTrace::Site(it) => {
                it.note_losses(&mut report);
                whole(it.reverse(context, trace, caller.console)?, &mut report)
            }
        };
        let mut later = 0;
        for job in jobs.iter().rev() {
            later = fingerprint(&job.0.to_le_bytes(), later);
            fingerprints.push(later);
        }
        if fingerprints.len() == 1 {
            trace.refuse_if_undone()?;
            let causes = report.losses().join("; ");
            return Err(refuse_undo(format!("nothing of #{} comes back: {causes}", change.index)));
        }
        fingerprints.reverse();
        let steps = Self { jobs, fingerprints, owners: past.owners };
        let plan = UndoPlan {
            undo: Some(steps.rest(change, 0)),
            time_ms: change.time.0,
            by: change::who(&change.caller),
            change: change.kind.name().into(),
            steps: report.steps(),
            losses: report.losses(),
        };
        Ok((steps, plan))
    }

    /// How many of these steps are done, if `request` names the others.
    pub fn done_before(&self, request: &Undo) -> Option<usize> {
        let done = (self.fingerprints.len() - 1).checked_sub(request.steps.try_into().ok()?)?;
        (request.steps > 0 && self.fingerprints[done] == request.fingerprint).then_some(done)
    }

    /// The command for the steps after the first `done`.
    fn rest(&self, change: &LoggedChange, done: usize) -> Undo {
        Undo {
            index: change.index,
            ordinal: change.ordinal,
            steps: (self.fingerprints.len() - 1 - done) as u64,
            fingerprint: self.fingerprints[done],
        }
    }
}

/// A compute node is not trusted with its users' groups, or with more than its own jobs.
fn check_host(user: &User) -> Result<(), Refusal> {
    let Some(limit) = &user.limit else { return Ok(()) };
    let detail = format!("{} is a compute node; do that on a login host", limit.node);
    Err(refuse_with(Code::AccessDenied, detail))
}

/// Decides the next page of an undo. It is refused as `Busy` if the trace lacks an event that bears
/// on it. The caller then follows the log further, and retries.
pub(super) fn undo(context: CommandContext, request: Undo) -> Result<Decision, Refusal> {
    let state = context.state;
    let prepared = context.past.undo.clone().ok_or_else(|| refuse(Code::Busy))??;
    let PreparedUndo { trace, steps, is_at_console } = &*prepared;
    check_host(context.user)?;
    // Every undo, revival and erasure raises the revision.
    if state.history_revision() != trace.facts.history_revision() {
        return Err(refuse(Code::Busy));
    }
    let done = steps.done_before(&request).ok_or_else(refuse_as_changed)?;
    let past = EndedJobs { owners: steps.owners.clone(), ..EndedJobs::default() };
    let context = CommandContext { past: &past, ..context };
    let change = &trace.change;
    let whole = |reversal: Reversal| match reversal.fingerprint() == request.fingerprint {
        true => Ok((reversal.undone, reversal.events, 1)),
        false => Err(refuse_as_changed()),
    };
    let (undone, events, count) = match &trace.of_kind {
        KindTrace::Cancellation(it) => {
            it.check_is_current(&trace.facts, state)?;
            let mut restorer = JobRestorer::new(context, change, it);
            page(trace, &steps.jobs[done..], |job| restorer.step(job))?
        }
        KindTrace::Hold(it) => {
            let mut reverser = HoldReverser::new(context, change, it);
            page(trace, &steps.jobs[done..], |job| reverser.step(job))?
        }
        KindTrace::Deletion(it) => whole(it.reverse(context, trace)?)?,
        KindTrace::Site(it) => whole(it.reverse(context, trace, *is_at_console)?)?,
    };
    Ok(Decision {
        events: [Kind::Undone(undone)].into_iter().chain(events).collect(),
        result: reply::Result::Undoing(steps.rest(change, done + count)),
    })
}

/// Takes steps until the page is full. Returns their events and how many steps they are.
fn page(
    trace: &ChangeTrace,
    jobs: &[JobId],
    mut step: impl FnMut(JobId) -> Result<Vec<Kind>, Refusal>,
) -> Result<(Undone, Vec<Kind>, usize), Refusal> {
    let gauge = CostGauge::start();
    let mut events = Vec::new();
    let mut bytes = 0;
    let mut count = 0;
    for job in jobs {
        let caused = step(*job)?;
        bytes += caused.iter().map(Kind::encoded_len).sum::<usize>();
        events.extend(caused);
        count += 1;
        if bytes >= PAGE_BYTES || gauge.read() >= PAGE_COST {
            break;
        }
    }
    Ok((trace.undone(), events, count))
}
