//! Checks whether policy lets a waiting job start, regardless of free resources.

use std::collections::BTreeSet;

use muster_proto::v1::JobSpec;
use muster_slurm::units::{Minutes, Uid};

use crate::facts::Job;
use crate::index::{JobDemand, LimitScope, NodePortion, Partition, TresInUse};
use crate::policy::billing::JobBill;
use crate::policy::entitlement::{PartitionDenial, bar};
use crate::policy::limits::{JobLimits, LimitExcess};
use crate::state::State;

#[derive(Clone, Copy)]
pub enum PolicyVeto<'a> {
    Bar(PartitionDenial),
    Limit(LimitExcess<'a>),
    /// The job's time limit in this partition would end after its deadline.
    Deadline,
}

impl PolicyVeto<'_> {
    /// The pending reason.
    pub fn reason(self) -> String {
        let reason = match self {
            Self::Limit(excess) => return excess.rule.reason(),
            Self::Bar(PartitionDenial::Account) => "AccountNotAllowed",
            Self::Bar(PartitionDenial::Qos) => "QOSNotAllowed",
            Self::Bar(PartitionDenial::MissingQos) => "InvalidQOS",
            Self::Bar(
                PartitionDenial::Unreserved | PartitionDenial::Root | PartitionDenial::SubmitHost,
            ) => "PartitionConfig",
            Self::Deadline => "DeadLine",
        };
        reason.to_owned()
    }
}

/// Proof that policy lets a job's request start in a partition. A placement must still pass
/// [`covers`](Self::covers).
pub struct StartPermit<'a> {
    state: &'a State,
    spec: &'a JobSpec,
    partition: &'a Partition,
    time_limit: Minutes,
    tres_in_use: Option<&'a TresInUse>,
    limits: JobLimits<'a>,
}

impl<'a> StartPermit<'a> {
    /// Checks the least that the job asks for, together with the jobs in `tres_in_use`.
    pub fn new(
        state: &'a State,
        job: &'a Job,
        demand: &JobDemand,
        partition: &'a Partition,
        tres_in_use: &'a TresInUse,
    ) -> Result<Self, PolicyVeto<'a>> {
        Self::beside(state, job.uid(), &job.spec, demand, partition, Some(tres_in_use))
    }

    /// As [`new`](Self::new), but as if no other job ran or ever had.
    pub(super) fn alone(
        state: &'a State,
        owner: Uid,
        spec: &'a JobSpec,
        demand: &JobDemand,
        partition: &'a Partition,
    ) -> Result<Self, PolicyVeto<'a>> {
        Self::beside(state, owner, spec, demand, partition, None)
    }

    fn beside(
        state: &'a State,
        owner: Uid,
        spec: &'a JobSpec,
        demand: &JobDemand,
        partition: &'a Partition,
        tres_in_use: Option<&'a TresInUse>,
    ) -> Result<Self, PolicyVeto<'a>> {
        bar(state, owner, spec, partition).map_or(Ok(()), |bar| Err(PolicyVeto::Bar(bar)))?;
        if demand.is_too_late(state.now()) {
            return Err(PolicyVeto::Deadline);
        }
        let limits = JobLimits::new(state, owner, spec, &partition.config);
        let time_limit = demand.time_limit_from(state.now());
        let permit = Self { state, spec, partition, time_limit, tres_in_use, limits };
        permit.check(|| JobBill::least(state, spec, demand, Some(partition)))?;
        Ok(permit)
    }

    pub fn has_limits(&self) -> bool {
        !self.limits.is_empty()
    }

    /// Checks the limits for a placement, which may exceed the request: whole cores, whole nodes,
    /// or the top of a range of nodes.
    pub fn covers(&self, portions: &[NodePortion]) -> Result<(), PolicyVeto<'a>> {
        self.check(|| JobBill::placed(self.state, self.spec, self.partition, portions))
    }

    /// As [`covers`](Self::covers), but together with other jobs than the permit was made for.
    pub(super) fn covers_beside(&self, portions: &[NodePortion], others: &TresInUse) -> bool {
        let bill = JobBill::placed(self.state, self.spec, self.partition, portions);
        self.limits.breach(&bill, self.time_limit, Some(others)).is_none()
    }

    pub(super) fn limited_scopes(&self) -> BTreeSet<LimitScope> {
        self.limits.scopes().collect()
    }

    /// Calls `place` and checks the result against the limits. Under a limit on a group's nodes,
    /// the job is tried again on the nodes that the group already uses.
    pub fn place<T: AsRef<[NodePortion]>>(
        &self,
        demand: &JobDemand,
        mut place: impl FnMut(&JobDemand) -> Option<T>,
    ) -> Result<Option<T>, PolicyVeto<'a>> {
        let Some(first) = place(demand) else { return Ok(None) };
        let Err(veto) = self.covers(first.as_ref()) else { return Ok(Some(first)) };
        let again = self.on_nodes_held(demand, veto, first.as_ref()).and_then(|demand| {
            let placed = place(&demand)?;
            self.trim(&demand, placed, &mut place).ok()?
        });
        if again.is_some() { Ok(again) } else { self.trim(demand, first, &mut place) }
    }

    /// Restricts the demand to the group's nodes, and to as many other nodes of `placed` as the
    /// limit allows.
    fn on_nodes_held(
        &self,
        demand: &JobDemand,
        veto: PolicyVeto,
        placed: &[NodePortion],
    ) -> Option<JobDemand> {
        let PolicyVeto::Limit(LimitExcess { rule, .. }) = veto else { return None };
        let held =
            self.limits.nodes_held(&rule, self.tres_in_use?).filter(|held| !held.is_empty())?;
        let left = rule.limit.value.saturating_sub(held.len() as u64) as usize;
        let new = placed.iter().map(|portion| portion.node).filter(|node| !held.contains(node));
        let new = BTreeSet::from_iter(new.take(left));
        let others =
            self.partition.nodes.iter().filter(|it| !held.contains(it) && !new.contains(it));
        let excluded = BTreeSet::from_iter(others.chain(&demand.excluded).copied());
        Some(JobDemand { excluded: excluded.into_iter().collect(), ..demand.clone() })
    }

    /// Shrinks the placement `widest` of a job with a range of nodes to the most nodes that the
    /// limits allow.
    fn trim<T: AsRef<[NodePortion]>>(
        &self,
        demand: &JobDemand,
        widest: T,
        place: &mut impl FnMut(&JobDemand) -> Option<T>,
    ) -> Result<Option<T>, PolicyVeto<'a>> {
        match self.covers(widest.as_ref()) {
            Ok(()) => return Ok(Some(widest)),
            Err(veto) if !demand.spreads => return Err(veto),
            Err(_) => {}
        }
        let Some(mut best) = place(&JobDemand { spreads: false, ..demand.clone() }) else {
            return Ok(None);
        };
        self.covers(best.as_ref())?;
        let mut enough = best.as_ref().len();
        let mut too_many = widest.as_ref().len();
        while enough + 1 < too_many {
            let nodes = enough.midpoint(too_many);
            match place(&JobDemand { max_nodes: nodes as u32, ..demand.clone() }) {
                Some(placed) if self.covers(placed.as_ref()).is_ok() => {
                    best = placed;
                    enough = nodes;
                }
                _ => too_many = nodes,
            }
        }
        Ok(Some(best))
    }

    fn check(&self, bill: impl FnOnce() -> JobBill) -> Result<(), PolicyVeto<'a>> {
        let breach = self
            .has_limits()
            .then(|| self.limits.breach(&bill(), self.time_limit, self.tres_in_use));
        breach.flatten().map_or(Ok(()), |excess| Err(PolicyVeto::Limit(excess)))
    }
}
