//! Subtracts the time for which a job was frozen from its running time and its bill.

use std::sync::Arc;
use std::time::Duration;

use muster_proto::v1::JobThawed;
use muster_slurm::units::Time;

use super::fields::{ApplyError, Result, attempt};
use crate::facts::Facts;
use crate::facts::change::FactsChange;

impl Facts {
    pub(super) fn thaw(&mut self, thawed: &JobThawed) -> Result<FactsChange> {
        let attempt = attempt(thawed.attempt)?;
        let now = self.now();
        let live = self.live(attempt.into()).ok_or(ApplyError::Illegal(attempt.job))?;
        let suspension = live.run.suspension;
        let job = self.find(attempt.job, |_| true)?;
        let more = Duration::from_millis(thawed.frozen_ms).saturating_sub(suspension.frozen);
        // A start followed by a backdated halt leaves the meters' rate unchanged and refunds the
        // frozen time.
        self.meters.run(&job, now);
        self.meters.halt(&job, Time(now.0 - more.as_millis() as i64), now);
        self.revise_run(attempt, |run| {
            run.suspension.add_frozen(more);
            run.amendments += 1;
            for id in run.steps.clone().keys() {
                let step = Arc::make_mut(&mut run.steps[id]);
                let ran = now.since(step.started).saturating_sub(step.suspension.total(now));
                step.suspension.add_frozen(more.min(ran));
            }
        })
    }
}
