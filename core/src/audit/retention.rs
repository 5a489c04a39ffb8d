//! Which attachments are erased unasked, and when.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::state::State;

/// Some of a payload's parts. The same bytes may have served as several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parts(u8);

impl Parts {
    pub const SCRIPT: Self = Self(1);
    pub const ENVIRONMENT: Self = Self(2);
    pub const INVOCATION: Self = Self(4);
    /// In the order of a payload's names.
    pub const EACH: [Self; 3] = [Self::SCRIPT, Self::ENVIRONMENT, Self::INVOCATION];

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// `ScriptRetention`, which takes every part of any job.
    Given(Duration),
    /// These parts last for `MinJobAge`. What was stored at format 1 was stored for good, and stays.
    MinJobAge(Duration, Parts),
}

impl Retention {
    /// `None` if all is kept. A configuration of format 1 cannot say that environments are.
    pub fn of(state: &State) -> Option<Self> {
        let config = state.config();
        if let Some(seconds) = config.script_retention_s {
            return Some(Self::Given(Duration::from_secs(seconds)));
        }
        let dropped = [
            (config.drops_scripts, Parts::SCRIPT),
            (!config.keeps_environments, Parts::ENVIRONMENT),
        ];
        let parts = dropped.into_iter().filter_map(|(is_dropped, part)| is_dropped.then_some(part));
        let parts =
            parts.reduce(Parts::with).filter(|_| state.is_configured() && state.format() > 1);
        Some(Self::MinJobAge(Duration::from_secs(config.min_job_age_s.into()), parts?))
    }

    /// How long an attachment lasts after the last job that had it.
    pub fn age(self) -> Duration {
        match self {
            Self::Given(age) | Self::MinJobAge(age, _) => age,
        }
    }

    /// Whether it takes an attachment that has served as `parts`.
    pub fn takes(self, parts: Parts, has_copy_of_format_1: bool) -> bool {
        match self {
            Self::Given(_) => true,
            Self::MinJobAge(_, dropped) => dropped.with(parts) == dropped && !has_copy_of_format_1,
        }
    }
}
