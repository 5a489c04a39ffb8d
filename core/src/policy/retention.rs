//! Which attachments are erased automatically, and when.

use std::time::Duration;

use muster_proto::v1::JobState;
use muster_proto::v1::job_spec::Kind;
use serde::{Deserialize, Serialize};

use crate::facts::Job;
use crate::state::State;

/// How long after a job's end its payload still counts as in use. A batch job that was cancelled
/// while it waited keeps it for an hour, so that the cancellation can be undone.
pub fn kept_after_end(job: &Job) -> Duration {
    let never_ran = job.end().is_some_and(|end| end.run.is_none() && end.stop.is_some());
    match never_ran && job.state() == JobState::Cancelled && job.spec.kind() == Kind::Batch {
        true => Duration::from_hours(1),
        false => Duration::ZERO,
    }
}

/// A set of a payload's parts. The same attachment may have served as several parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PayloadParts(u8);

impl PayloadParts {
    pub const SCRIPT: Self = Self(1);
    pub const ENVIRONMENT: Self = Self(2);
    pub const INVOCATION: Self = Self(4);
    /// No part of a payload: a mail address, or the text of a refusal.
    pub const TEXTS: Self = Self(8);
    /// Each part, in the order of the fields of `PayloadNames`.
    pub const EACH: [Self; 3] = [Self::SCRIPT, Self::ENVIRONMENT, Self::INVOCATION];

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachmentRetention {
    /// `ScriptRetention` is set, and applies to every part of every job.
    Given(Duration),
    /// These parts last for `MinJobAge`. An attachment that was stored at format 1 was promised to
    /// stay, and is kept.
    MinJobAge(Duration, PayloadParts),
}

impl AttachmentRetention {
    /// `None` if everything is kept. A log of format 1 has no setting to keep environments, so it
    /// erases only by `ScriptRetention`.
    pub fn of(state: &State) -> Option<Self> {
        let config = state.config();
        if let Some(seconds) = config.script_retention_s {
            return Some(Self::Given(Duration::from_secs(seconds)));
        }
        let dropped = [
            (config.drops_scripts, PayloadParts::SCRIPT),
            (!config.keeps_environments, PayloadParts::ENVIRONMENT),
        ];
        let parts = dropped.into_iter().filter_map(|(is_dropped, part)| is_dropped.then_some(part));
        let parts = parts
            .reduce(PayloadParts::with)
            .filter(|_| state.is_configured() && state.format() > 1);
        Some(Self::MinJobAge(Duration::from_secs(config.min_job_age_s.into()), parts?))
    }

    /// How long an attachment lasts after the last job that had it.
    pub fn age(self) -> Duration {
        match self {
            Self::Given(age) | Self::MinJobAge(age, _) => age,
        }
    }

    /// Whether this rule erases an attachment that has served as `parts`.
    pub fn takes(self, parts: PayloadParts, has_copy_of_format_1: bool) -> bool {
        match self {
            Self::Given(_) => true,
            Self::MinJobAge(_, dropped) => dropped.with(parts) == dropped && !has_copy_of_format_1,
        }
    }
}
