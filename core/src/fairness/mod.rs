//! Whether jobs were treated fairly, worked out from the log's events alone.
//!
//! A [`FairnessAudit`] replays the log. It judges each start against the policy that was then in
//! force, and lists what people did beside that policy.

mod exception;
mod overrides;
mod queue;
mod scope;
mod starts;

use std::time::Duration;

pub use exception::{Cause, Exception, Proof, Verdict};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{LoggedEvent, Override, Transaction};
use muster_slurm::units::{JobId, Time};
use overrides::OverrideFinder;
pub use overrides::PLACES_COMPARED;
pub use scope::{AuditScope, NamedJob};
use starts::StartJudge;

use crate::facts::ApplyError;
use crate::state::State;

/// For how long after an override the next starts are noted.
pub const AFTERMATH: Duration = Duration::from_mins(10);

pub enum Finding {
    Exception(Exception),
    Override(Box<Override>),
}

/// Call [`follow`](Self::follow) with every event of the log, then [`finish`](Self::finish).
pub struct FairnessAudit {
    state: State,
    scope: AuditScope,
    judge: StartJudge,
    overrides: OverrideFinder,
    /// The jobs of the scope that the log has not shown yet.
    unseen: Vec<JobId>,
}

impl FairnessAudit {
    pub fn new(scope: AuditScope) -> Self {
        Self {
            state: State::default(),
            unseen: scope.jobs.iter().map(|(id, _)| *id).collect(),
            scope,
            judge: StartJudge::default(),
            overrides: OverrideFinder::default(),
        }
    }

    /// Returns what has been found out by this event.
    pub fn follow(&mut self, logged: LoggedEvent) -> Result<Vec<Finding>, ApplyError> {
        let Self { state, scope, judge, overrides, unseen } = self;
        let Some(event) = logged.event.as_ref().and_then(|it| it.kind.as_ref()) else {
            return Ok(Vec::new());
        };
        // Slurm made a shadow's starts, by rules and for reasons that the log does not have.
        if state.is_shadow() {
            unseen.clear();
            return Ok(Vec::new());
        }
        let now = Time(logged.time_ms);
        overrides.end_request_before(&logged, state, scope);
        if scope.judges_starts {
            judge.remember(state, &logged, scope);
        }
        state.advance(now);
        let exceptions = match scope.judges_starts {
            true => judge.follow(state, &logged, event, scope, overrides.favours()),
            false => Vec::new(),
        };
        overrides.follow(state, &logged, event)?;
        let imported = if let Kind::JobImported(it) = event { it.attempt } else { None };
        state.transact(&Transaction { origin: None, events: Vec::from_iter(logged.event) })?;
        unseen.retain(|id| state.job(*id).is_none() && imported.is_none_or(|it| it.job != id.0));
        let overrides = overrides.take_complete(now, scope).map(Finding::Override);
        Ok(overrides.chain(exceptions.into_iter().map(Finding::Exception)).collect())
    }

    /// Returns the overrides whose aftermath the log does not have in full.
    pub fn finish(&mut self) -> Vec<Finding> {
        self.overrides.end_request(&self.state, &self.scope);
        self.overrides.take_complete(Time::FOR_EVER, &self.scope).map(Finding::Override).collect()
    }

    /// How many starts have been judged. If the scope names jobs, only theirs count.
    pub fn starts(&self) -> u64 {
        self.judge.starts
    }

    pub fn is_shadow(&self) -> bool {
        self.state.is_shadow()
    }

    /// A job of the scope that the log has not had so far.
    pub fn unknown_job(&self) -> Option<JobId> {
        self.unseen.first().copied()
    }
}
