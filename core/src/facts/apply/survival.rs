//! Folds the events by which a job outlives a node: it shrinks, or its next attempt is expedited.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_proto::v1::expedite_lapsed::Cause;
use muster_proto::v1::{Allocation, ExpediteLapsed, JobExpedited, JobShrunk, LostShare, NodeLoss};
use muster_slurm::units::Time;

use super::fields::{ApplyError, Result, attempt};
use crate::facts::change::FactsChange;
use crate::facts::{ExpeditedJob, Facts};

impl Facts {
    pub(super) fn shrink(&mut self, shrunk: &JobShrunk) -> Result<FactsChange> {
        let attempt = attempt(shrunk.attempt)?;
        let now = self.now();
        let illegal = || ApplyError::Illegal(attempt.job);
        let run = self.live(attempt.into()).ok_or_else(illegal)?.run;
        let names = BTreeSet::from_iter(&shrunk.nodes);
        let (mut lost, mut left) = (Vec::new(), Vec::new());
        for (place, share) in (0..).zip(&run.allocation.shares) {
            match names.contains(&share.node) {
                true => lost.push(LostShare { place, share: Some(share.clone()) }),
                false => left.push(share.clone()),
            }
        }
        if lost.is_empty() || left.is_empty() || lost.len() != shrunk.nodes.len() {
            return Err(illegal());
        }
        let loss = NodeLoss {
            at_ms: now.0,
            shares: lost,
            charge: run.allocation.charge.clone(),
            suspended_ms: run.suspension.total(now).as_millis() as u64,
            detail: shrunk.detail.clone(),
        };
        let partition = run.allocation.partition.clone();
        let allocation = Allocation { partition, shares: left, charge: shrunk.charge.clone() };
        let is_charged = !run.suspension.is_on;
        let change = self.revise_run(attempt, |run| {
            run.reallocate(allocation);
            run.losses.push_back(Arc::new(loss));
        })?;
        if is_charged && let FactsChange::Revised { old, new } = &change {
            self.meters.halt(old, now, now);
            self.meters.run(new, now);
        }
        Ok(change)
    }

    pub(super) fn expedite(&mut self, event: &JobExpedited) -> Result<FactsChange> {
        let attempt = attempt(event.attempt)?;
        let old = self.find(attempt.job, |job| job.attempt == attempt && job.is_pending())?;
        let expedited = ExpeditedJob {
            spec: old.spec.clone(),
            kept_nodes: event.kept_nodes.as_slice().into(),
            kept_until: Time(event.kept_until_ms),
        };
        self.expedited.insert(attempt.job, expedited);
        let new = self.revise(&old, |_| {});
        Ok(FactsChange::Revised { old, new })
    }

    pub(super) fn lapse(&mut self, lapsed: &ExpediteLapsed) -> Result<FactsChange> {
        let attempt = attempt(lapsed.attempt)?;
        let is_expedited = self.expedited.get(attempt.job).is_some();
        let old = self.find(attempt.job, |job| job.attempt == attempt && is_expedited)?;
        match lapsed.cause() {
            Cause::KeepTime | Cause::Barred => self.expedited.release_nodes(attempt.job),
            Cause::Held | Cause::Changed | Cause::Outranked => self.expedited.remove(attempt.job),
        }
        let new = self.revise(&old, |_| {});
        Ok(FactsChange::Revised { old, new })
    }
}
