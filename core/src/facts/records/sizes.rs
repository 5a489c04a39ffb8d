//! The allocations that an attempt has had. It has several if it outlived nodes.

use std::borrow::Cow;
use std::time::Duration;

use muster_proto::v1::Allocation;
use muster_slurm::shrink;
use muster_slurm::units::Time;

use super::run::JobRun;

/// A time for which an attempt had one allocation.
pub struct RunSize<'a> {
    pub allocation: &'a Allocation,
    pub start: Time,
    pub end: Time,
    /// The part of that time for which the attempt was suspended or frozen.
    pub paused: Duration,
}

impl JobRun {
    /// Visits the sizes of a run that lasts until `end`, the latest first.
    pub fn each_size(&self, mut end: Time, mut visit: impl FnMut(RunSize)) {
        let mut allocation = Cow::Borrowed(&*self.allocation);
        let mut paused = self.suspension.total(end);
        for loss in self.losses.iter().rev() {
            let (start, paused_before) =
                (Time(loss.at_ms), Duration::from_millis(loss.suspended_ms));
            let paused_since = paused.saturating_sub(paused_before);
            visit(RunSize { allocation: &allocation, start, end, paused: paused_since });
            shrink::restore(allocation.to_mut(), loss);
            (end, paused) = (start, paused_before);
        }
        visit(RunSize { allocation: &allocation, start: self.started, end, paused });
    }
}
