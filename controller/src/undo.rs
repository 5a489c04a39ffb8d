//! Does the part of an undo that reads the log, outside the leader's loop: for the query that shows
//! the plan, and for each command that carries out a page of it.

use std::io;
use std::sync::Arc;

use muster_core::decide::{ChangeTrace, EndedJobs, LoggedChange, PreparedUndo, UndoSteps};
use muster_proto::v1::command::Action;
use muster_proto::v1::{Batch, Caller, Command, Moment, Refusal, Undo, UndoPlan, UndoQuery, User};
use muster_raft::{Committed, Log, Runtime};
use muster_slurm::limits::UNDO_LOG_BYTES;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::Uid;

use crate::controller::Controller;
use crate::controller::undo_cache::TracedUndo;
use crate::error::RequestError;
use crate::limiter::per_user::CallSlot;
use crate::limiter::read_pool;
use crate::platform::Platform;
use crate::replica::{HistoryStore, ReplicaSnapshot, ReplicaView, batch, unfit};

/// How many entries are read at once on the way back through the log.
const ENTRIES_AT_ONCE: u64 = 64;

impl<P: Platform> Controller<P> {
    /// Answers what an undo would do.
    pub(crate) async fn plan_undo(
        &self,
        caller: &Caller,
        query: UndoQuery,
        slot: &CallSlot,
    ) -> Result<UndoPlan, RequestError> {
        let view = self.replica.view();
        let traced = self.trace_change(caller, query, &view, slot).await?;
        let (traced, _, plan) = self.plan_steps(caller, traced, view, slot).await?;
        self.undo_cache.put(uid(caller), traced);
        Ok(plan)
    }

    /// Adds to `past` what the leader's loop needs for an `Undo`. A refusal goes there too, since
    /// only the loop knows whether an earlier copy of the command was carried out.
    pub(crate) async fn with_undo(
        &self,
        caller: &Caller,
        command: &Command,
        past: EndedJobs,
    ) -> Result<EndedJobs, RequestError> {
        let Some(Action::Undo(request)) = command.action else { return Ok(past) };
        let prepared = match self.prepare_undo(caller, request).await {
            Ok(prepared) => Ok(Arc::new(prepared)),
            Err(RequestError::Refused(refusal)) => Err(refusal),
            Err(failure) => return Err(failure),
        };
        Ok(EndedJobs { undo: Some(prepared), ..past })
    }

    async fn prepare_undo(
        &self,
        caller: &Caller,
        request: Undo,
    ) -> Result<PreparedUndo, RequestError> {
        let slot = self.reads.admit(uid(caller))?;
        let view = self.replica.view();
        let query = UndoQuery { index: Some(request.index), ordinal: Some(request.ordinal) };
        let traced = self.trace_change(caller, query, &view, &slot).await?;
        // Before the first page the whole plan is made again, so that a conflict stops all of it.
        let begun = traced.steps.clone().filter(|steps| steps.done_before(&request) > Some(0));
        let (traced, steps) = match begun {
            Some(steps) => (traced, steps),
            None => {
                let (traced, steps, _) = self.plan_steps(caller, traced, view, &slot).await?;
                // A request for fewer steps than the plan has was not made from this plan.
                if steps.done_before(&request) != Some(0) {
                    return Err(muster_core::decide::refuse_as_changed().into());
                }
                (traced, steps)
            }
        };
        self.undo_cache.put(uid(caller), traced.clone());
        Ok(PreparedUndo { trace: traced.trace, steps, is_at_console: caller.console })
    }

    /// Finds the command, and follows the log from before it up to `view`.
    async fn trace_change(
        &self,
        caller: &Caller,
        query: UndoQuery,
        view: &ReplicaView,
        slot: &CallSlot,
    ) -> Result<TracedUndo, RequestError> {
        let reader = ChangeReader { log: self.log.clone(), view: view.clone() };
        let store = self.replica.store();
        let user = caller.user.clone().unwrap_or_default();
        let cached = self.undo_cache.get(Uid(user.uid));
        let cached = cached.filter(|cached| {
            let LoggedChange { index, ordinal, .. } = *cached.trace.change();
            (query.index, query.ordinal) == (Some(index), Some(ordinal))
                && cached.through <= view.position.index
        });
        let read = move || match cached {
            Some(TracedUndo { trace, through, steps }) => {
                Ok(TracedUndo { steps, ..reader.follow(trace, through + 1)? })
            }
            None => reader.trace(reader.find(&user, query)?, &*store),
        };
        slot.run_blocking::<P, _>(read).await?
    }

    async fn plan_steps(
        &self,
        caller: &Caller,
        traced: TracedUndo,
        view: ReplicaView,
        slot: &CallSlot,
    ) -> Result<(TracedUndo, Arc<UndoSteps>, UndoPlan), RequestError> {
        let user = caller.user.clone().unwrap_or_default();
        let trace = traced.trace.clone();
        let wanted = slot.run_blocking::<P, _>(move || trace.owners_wanted(&user)).await?;
        let owners = self.look_up_owners(wanted).await?;
        let caller = caller.clone();
        let trace = traced.trace.clone();
        let plan = move || UndoSteps::plan(&view.state, &caller, &trace, owners);
        let (steps, plan) = slot.run_blocking::<P, _>(plan).await??;
        let steps = Arc::new(steps);
        Ok((TracedUndo { steps: Some(steps.clone()), ..traced }, steps, plan))
    }
}

fn uid(caller: &Caller) -> Uid {
    Uid(caller.user.as_ref().map_or(0, |user| user.uid))
}

fn body_bytes(entry: &Committed) -> usize {
    entry.body.as_ref().map_or(0, |body| body.len())
}

fn refuse_as_too_old() -> Refusal {
    let detail = format!("an undo reaches back through {} MiB of the log", UNDO_LOG_BYTES >> 20);
    refuse_with(Code::CannotUndo, detail)
}

/// Reads the log up to the position of `view`. The methods block.
struct ChangeReader<R: Runtime> {
    log: Log<R>,
    view: ReplicaView,
}

impl<R: Runtime> ChangeReader<R> {
    fn find(&self, user: &User, query: UndoQuery) -> Result<LoggedChange, RequestError> {
        let last = self.view.position.index;
        if query.index > Some(last) {
            return Err(refuse_with(Code::NoSuchMoment, format!("it ends at #{last}")).into());
        }
        let mut failure = None;
        let earlier = self.backwards(query.index.unwrap_or(last))?;
        let earlier = earlier.map_while(|read| read.map_err(|cause| failure = Some(cause)).ok());
        let found = LoggedChange::find(&self.view.state, user, query, earlier);
        failure.map_or(found.map_err(Into::into), Err)
    }

    /// The batches that are not void, from the entry `from` backwards.
    fn backwards(
        &self,
        from: u64,
    ) -> io::Result<impl Iterator<Item = Result<(u64, Batch), RequestError>>> {
        let voids = self.view.history.voids(0)?;
        let chunks = (0..=from / ENTRIES_AT_ONCE).rev().flat_map(move |chunk| {
            let first = chunk * ENTRIES_AT_ONCE;
            let entries = self.log.entries(first..(first + ENTRIES_AT_ONCE).min(from + 1));
            Vec::from_iter(entries).into_iter().rev()
        });
        let mut bytes = 0;
        let mut read = move |entry: io::Result<Committed>| {
            read_pool::proceed()?;
            let entry = entry?;
            let index = entry.position.index;
            bytes += body_bytes(&entry);
            if bytes > UNDO_LOG_BYTES {
                return Err(refuse_as_too_old().into());
            }
            Ok(batch(&entry)?.filter(|_| !voids.contains(&index)).map(|batch| (index, batch)))
        };
        Ok(chunks.filter_map(move |entry| read(entry).transpose()))
    }

    /// Replays from the last landmark before the command.
    fn trace(
        &self,
        change: LoggedChange,
        store: &dyn HistoryStore,
    ) -> Result<TracedUndo, RequestError> {
        let before = Moment { index: Some(change.index.saturating_sub(1)), time_ms: None };
        let (_, snapshot) = ReplicaSnapshot::before(store, before)?;
        let first = snapshot.position().map_or(0, |reached| reached.index + 1);
        let trace = ChangeTrace::new(change, snapshot.state.facts().clone());
        drop(snapshot);
        self.follow(trace, first)
    }

    fn follow(&self, mut trace: ChangeTrace, first: u64) -> Result<TracedUndo, RequestError> {
        let through = self.view.position.index;
        let mut bytes = 0;
        for entry in self.log.entries(first..through + 1) {
            read_pool::proceed()?;
            let entry = entry?;
            let muster_raft::Position { index, term, .. } = entry.position;
            bytes += if index > trace.change().index { body_bytes(&entry) } else { 0 };
            if bytes > UNDO_LOG_BYTES {
                return Err(refuse_as_too_old().into());
            }
            if let Some(batch) = batch(&entry)? {
                trace.follow(index, term, &batch).map_err(|cause| unfit(&entry, cause))?;
            }
        }
        trace.adopt(&self.view.state);
        Ok(TracedUndo { trace, through, steps: None })
    }
}
