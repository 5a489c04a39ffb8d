//! The last GPU errors of a node, by which a repeated report is recognised and a flood is limited.

use std::collections::VecDeque;

use muster_proto::v1::GpuError;
use muster_slurm::units::Time;
use serde::{Deserialize, Serialize};

/// Each error with the time at which it was logged, oldest first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecentGpuErrors(VecDeque<(Time, GpuError)>);

impl RecentGpuErrors {
    pub const KEPT: usize = 32;

    pub(super) fn add(&mut self, now: Time, error: &GpuError) {
        if self.0.len() == Self::KEPT {
            self.0.pop_front();
        }
        self.0.push_back((now, error.clone()));
    }

    pub fn has(&self, error: &GpuError) -> bool {
        self.0.iter().any(|(_, known)| {
            (known.time_ms, known.xid, &known.uuid) == (error.time_ms, error.xid, &error.uuid)
        })
    }

    pub fn logged_after(&self, time: Time) -> usize {
        self.0.iter().filter(|(logged, _)| *logged > time).count()
    }
}
