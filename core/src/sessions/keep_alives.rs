//! Tracks how long each attended job has gone unwatched by the `srun` or `salloc` that keeps it
//! alive.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_slurm::units::JobId;

use super::TICK;
use crate::state::State;

/// A new leader starts with none, and so gives every job its full `InactiveLimit`.
#[derive(Default)]
pub struct ClientKeepAlives {
    silence: BTreeMap<JobId, Duration>,
}

impl ClientKeepAlives {
    /// Lets one [`TICK`] pass, during which these jobs were `watched`. Returns those that are abandoned.
    pub fn tick(&mut self, state: &State, watched: &BTreeSet<JobId>) -> Vec<JobId> {
        let silence = |job| {
            self.silence
                .get(&job)
                .filter(|_| !watched.contains(&job))
                .map_or(Duration::ZERO, |silence| *silence + TICK)
        };
        self.silence = state.attended().map(|job| (job, silence(job))).collect();
        let limit = Duration::from_secs(state.config().inactive_limit_s.into());
        self.silence
            .iter()
            .filter(|(_, silence)| !limit.is_zero() && **silence > limit)
            .map(|(job, _)| *job)
            .collect()
    }
}
