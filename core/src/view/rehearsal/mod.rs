//! `--dry-run`: what some commands would do to the queue.
//!
//! Two copies of a snapshot are scheduled until nothing more starts, one of them after the commands.
//! No time passes in either. What differs between the two is the commands' effect.
//!
//! | Module | Job |
//! |---|---|
//! | `job_set` | sets of jobs that mean the same in both copies |
//! | `report` | the bounded lists of the answer |
//! | `branch` | one copy, and what happens in it |
//! | `prospects`, `places` | compare the jobs that still wait: whether each can start, and its place |

mod branch;
mod job_set;
mod places;
mod prospects;
mod report;

use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Refusal, Rehearsal, Reply, User};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::Time;
use prost::Message;

use self::branch::Branch;
use self::prospects::Prospects;
use self::report::RehearsalReport;
use super::soft_state::SoftState;
use crate::decide::{EndedJobs, HistoryLookup};
use crate::policy::privacy::PrivacyFilter;
use crate::state::State;

/// The most that all replies may take. They grow with the jobs that are named and refused.
const REPLY_BYTES: usize = 8 << 20;

/// What a rehearsal needs from the program that runs it.
pub trait RehearsalHost {
    type Error: From<Refusal>;

    /// Reads what a command needs of the history.
    fn recall(&self, lookup: HistoryLookup) -> Result<EndedJobs, Self::Error>;

    /// Refuses a decision that the leader could not log.
    fn admit(&self, events: &[Kind]) -> Result<(), Refusal>;

    /// Is called often. An error ends the rehearsal.
    fn proceed(&self) -> Result<(), Self::Error>;
}

/// A host with no history and no limits, for tests and benchmarks.
pub struct BareHost;

impl RehearsalHost for BareHost {
    type Error = Refusal;

    fn recall(&self, lookup: HistoryLookup) -> Result<EndedJobs, Refusal> {
        Ok(EndedJobs { lookup, ..EndedJobs::default() })
    }

    fn admit(&self, _: &[Kind]) -> Result<(), Refusal> {
        Ok(())
    }

    fn proceed(&self) -> Result<(), Refusal> {
        Ok(())
    }
}

/// Works out what `user`'s commands would do. If one of them would be refused, so is the rehearsal.
pub fn rehearse<H: RehearsalHost>(
    host: &H,
    state: &State,
    soft_state: &SoftState,
    now: Time,
    user: &User,
    actions: Vec<Action>,
) -> Result<Rehearsal, H::Error> {
    let mut snapshot = state.clone();
    snapshot.advance(now);
    let privacy = PrivacyFilter::new(&snapshot, &snapshot, user);
    let mut before = Branch::new(host, &privacy, soft_state);
    let mut after = Branch::new(host, &privacy, soft_state);

    let mut replies = Vec::new();
    let mut reply_bytes = 0;
    for action in actions {
        let reply = Reply { result: Some(after.execute(user, rehearsable(action)?)?) };
        reply_bytes += reply.encoded_len();
        if reply_bytes > REPLY_BYTES {
            return Err(refuse_with(Code::TooLarge, "too many of the jobs are refused").into());
        }
        replies.push(reply);
    }

    let mut report = RehearsalReport::new(&snapshot);
    if after.has_changed() {
        before.settle()?;
        after.settle()?;
        after.report_events(&before, &mut report);
        let (before, after) = (Prospects::of(&before)?, Prospects::of(&after)?);
        prospects::compare(&before, &after, &mut report)?;
        places::compare(&before, &after, &mut report)?;
    }
    let has_pending_jobs = snapshot.jobs(..).any(|job| job.is_pending());
    Ok(Rehearsal { replies, affected: report.finish(), has_pending_jobs })
}

/// Most other commands need more than a snapshot, such as a submit filter or a name look-up.
fn rehearsable(action: Action) -> Result<Action, Refusal> {
    match action {
        Action::Configure(_) | Action::EditDirectory(_) | Action::Remark(_) | Action::Cancel(_) => {
            Ok(action)
        }
        _ => Err(refuse_with(Code::Disabled, "that command has no dry run")),
    }
}
