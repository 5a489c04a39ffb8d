//! Takes the time for which a job was frozen off its running time and its bill.

use std::sync::Arc;
use std::time::Duration;

use muster_proto::v1::JobThawed;
use muster_slurm::units::Time;

use super::State;
use super::apply::{ApplyError, Result, attempt};

impl State {
    pub(super) fn thaw(&mut self, thawed: &JobThawed) -> Result<()> {
        let (attempt, now) = (attempt(thawed.attempt)?, self.now());
        let live = self.live(attempt.into()).ok_or(ApplyError::Illegal(attempt.job))?;
        let (job, suspension) = (self.facts.jobs[&attempt.job].clone(), live.run.suspension);
        let more = Duration::from_millis(thawed.frozen_ms).saturating_sub(suspension.frozen);
        // A start and a halt that is reported late leave the rate as it was, and refund the delay.
        self.facts.meters.run(&job, now);
        self.facts.meters.halt(&job, Time(now.0 - more.as_millis() as i64), now);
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
