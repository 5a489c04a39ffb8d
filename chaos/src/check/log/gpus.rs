//! Checks the events about GPU errors and idle GPUs.

use muster_proto::v1::stop::Cause;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{GpuError, Stopping};

use super::model::LogModel;
use crate::check::{RuleResult, require};

impl LogModel {
    /// An error is logged once, on its own node's word.
    pub(super) fn add_gpu_error(
        &mut self,
        error: &GpuError,
        origin: Option<&Origin>,
    ) -> RuleResult {
        let is_own = matches!(origin, Some(Origin::Node(node)) if *node == error.node);
        require!(Authority, is_own, "{origin:?} reports {error:?}");
        let is_new = self.gpu_errors.insert((error.node.clone(), error.time_ms, error.xid));
        require!(ExactlyOnce, is_new, "{error:?} is logged twice");
        Ok(())
    }

    /// A job is stopped for idle GPUs only if it has run for a while, is not suspended, and holds no GPU but a node's
    /// first, which alone is idle in the simulator.
    pub(super) fn check_idle_gpus(&self, stopping: &Stopping) -> RuleResult {
        let id = stopping.unit.unwrap_or_default().job;
        let stop = stopping.stop.as_ref().filter(|stop| stop.cause() == Cause::IdleGpus);
        let Some((stop, logged_job)) = stop.zip(self.jobs.get(&id)) else { return Ok(()) };
        let attempt = logged_job.last();
        let ran_ms = self.time_ms - attempt.started_ms;
        // The log's time stands still after a clock has leapt ahead, while the leader counts on.
        let has_stood_still = attempt.told_ms == Some(attempt.started_ms);
        require!(
            Order,
            attempt.shares().all(|share| share.gpus.iter().all(|gpu| *gpu == 0))
                && attempt.suspensions_ms.len().is_multiple_of(2)
                && (has_stood_still || ran_ms >= i64::from(stop.idle_s) * 1000 / 2),
            "job {id} is stopped for idle GPUs after {ran_ms} ms on {:?}",
            attempt.allocation
        );
        Ok(())
    }
}
