//! Undoes a hold or a release: each job gets back the kind of hold that it had, and its age.

use std::sync::Arc;

use imbl::OrdMap;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Hold, Refusal};
use muster_slurm::cost::{Work, charge};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::{JobId, Time};

use super::change::LoggedChange;
use super::places::AccrualPlaces;
use super::report::{UndoReport, describe};
use super::trace::EventSource;
use super::{refuse_as_changed, refuse_undo};
use crate::decide::jobs::control::held;
use crate::decide::select::CommandContext;
use crate::facts::{ApplyError, Facts, FactsChange, Job};
use crate::policy::access::{Permission, permit};
use crate::policy::privacy::PrivacyFilter;

#[derive(Clone)]
struct HeldJob {
    /// The job just before the command.
    before: Arc<Job>,
    accruing: Option<Time>,
    /// The hold that the command gave it.
    given: Hold,
    /// Whether something else has held or released the job since.
    is_overridden: bool,
}

/// The jobs whose holds the command changed, until an undo changes them back.
#[derive(Clone, Default)]
pub(super) struct HoldTrace(OrdMap<JobId, HeldJob>);

impl HoldTrace {
    pub fn apply(
        &mut self,
        facts: &mut Facts,
        event: &Kind,
        source: EventSource,
    ) -> Result<(), ApplyError> {
        if let Kind::JobHeld(it) = event
            && let Some(job) = facts.job(JobId(it.job))
        {
            let id = job.id();
            match source {
                EventSource::Command => {
                    let accruing = facts.accruing().get(&id).copied();
                    let before = job.clone();
                    self.0.insert(
                        id,
                        HeldJob { before, accruing, given: it.hold(), is_overridden: false },
                    );
                }
                EventSource::Undo => _ = self.0.remove(&id),
                EventSource::Leader | EventSource::Other => {
                    self.0.get_mut(&id).into_iter().for_each(|held| held.is_overridden = true);
                }
            }
        }
        // Tasks that leave an array take its hold with them.
        if let (FactsChange::Split { old, split_off, .. }, _) = facts.apply(event)?
            && let Some(held) = self.0.get(&old.id())
        {
            let Job { attempt, part, .. } = Job::clone(&split_off);
            let before = Arc::new(Job { attempt, part, ..Job::clone(&held.before) });
            self.0.insert(split_off.id(), HeldJob { before, accruing: None, ..held.clone() });
        }
        Ok(())
    }
}

/// Why a job's hold stays as it is.
enum Obstacle {
    Denied,
    Lost(&'static str),
    Overridden,
}

pub(super) struct HoldReverser<'a> {
    context: CommandContext<'a>,
    change: &'a LoggedChange,
    trace: &'a HoldTrace,
    places: AccrualPlaces,
}

impl<'a> HoldReverser<'a> {
    pub fn new(
        context: CommandContext<'a>,
        change: &'a LoggedChange,
        trace: &'a HoldTrace,
    ) -> Self {
        Self { context, change, trace, places: AccrualPlaces::default() }
    }

    /// Tries every job, and returns those whose holds are changed back.
    pub fn plan(mut self, report: &mut UndoReport) -> Result<Vec<JobId>, Refusal> {
        let CommandContext { state, user, .. } = self.context;
        let trace = self.trace;
        if !trace.0.is_empty() && !trace.0.values().any(|held| self.may_reverse(held)) {
            return Err(refuse(Code::AccessDenied));
        }
        let privacy = PrivacyFilter::new(state, state, user);
        let mut reversed = Vec::new();
        for (id, held) in &trace.0 {
            let job = &*held.before;
            match self.reverse(held) {
                Ok(_) => {
                    reversed.push(*id);
                    report.step(|| step_line(&describe(&privacy, job), job.hold));
                    if job.is_pending() && job.hold == Hold::None && !self.change.keeps_age(state) {
                        report.lose(&privacy, job, "its age, since the hold is over an hour old");
                    }
                }
                Err(Obstacle::Denied) => report.lose(&privacy, job, "not yours to change"),
                Err(Obstacle::Lost(cause)) => report.lose(&privacy, job, cause),
                Err(Obstacle::Overridden) => {
                    let job = describe(&privacy, job);
                    return Err(refuse_undo(format!("the hold of {job} has been changed since")));
                }
            }
        }
        Ok(reversed)
    }

    /// The events of one step of a plan.
    pub fn step(&mut self, id: JobId) -> Result<Vec<Kind>, Refusal> {
        let trace = self.trace;
        trace.0.get(&id).and_then(|held| self.reverse(held).ok()).ok_or_else(refuse_as_changed)
    }

    /// `job_submit.lua` judges each hold and release, and is not asked about an undo. So where there
    /// is one, a user may take back only their own command.
    fn may_reverse(&self, held: &HeldJob) -> bool {
        let CommandContext { state, user, .. } = self.context;
        let job = state.job(held.before.id()).unwrap_or(&held.before);
        let needs_operator = [held.before.hold, held.given].contains(&Hold::Admin)
            || state.config().lua_filter.is_some() && !self.change.is_by(user);
        permit(state, user, Permission::ChangeJob, Some(job)).is_ok()
            && (!needs_operator || self.context.may(Permission::AdminHold))
    }

    fn reverse(&mut self, held_job: &HeldJob) -> Result<Vec<Kind>, Obstacle> {
        let state = self.context.state;
        let HeldJob { before, accruing, given, is_overridden } = held_job;
        if !self.may_reverse(held_job) {
            return Err(Obstacle::Denied);
        }
        let job = state.job(before.id()).ok_or(Obstacle::Lost("ended since"))?;
        if job.hold == before.hold {
            return Err(Obstacle::Lost("already changed back"));
        } else if *is_overridden || job.hold != *given {
            return Err(Obstacle::Overridden);
        } else if before.is_pending() && !job.is_pending() {
            return Err(Obstacle::Lost("started since"));
        }
        let mut events = vec![held(job, before.hold)];
        let is_same_wait = before.is_pending()
            && (job.attempt, job.spec.begin_ms) == (before.attempt, before.spec.begin_ms);
        if is_same_wait && before.eligible.is_some() && self.change.keeps_age(state) {
            let age = self.places.age(state, job, before.eligible, *accruing);
            events.push(Kind::JobAgeRestored(age));
        }
        charge(Work::Job, 2 * events.len());
        Ok(events)
    }
}

fn step_line(job: &str, hold: Hold) -> String {
    match hold {
        Hold::None => format!("release {job}"),
        hold => {
            let kind = hold.as_str_name().trim_start_matches("HOLD_").replace('_', " ");
            format!("hold {job} as before ({})", kind.to_lowercase())
        }
    }
}
