//! Whether policy lets a waiting job start, whatever room there is.

use std::collections::BTreeSet;

use muster_proto::v1::JobSpec;
use muster_slurm::units::{Minutes, Uid};

use super::{Demand, Portion};
use crate::policy::billing::Bill;
use crate::policy::entitlement::{Bar, bar};
use crate::policy::limits::{Excess, Limits};
use crate::state::{Holdings, Job, Partition, State};

#[derive(Clone, Copy)]
pub enum Veto<'a> {
    Bar(Bar),
    Limit(Excess<'a>),
    /// The time limit that it has in this partition would end after its deadline.
    Deadline,
}

impl Veto<'_> {
    /// The pending reason.
    pub fn reason(self) -> String {
        let reason = match self {
            Self::Limit(excess) => return excess.rule.reason(),
            Self::Bar(Bar::Account) => "AccountNotAllowed",
            Self::Bar(Bar::Qos) => "QOSNotAllowed",
            Self::Bar(Bar::MissingQos) => "InvalidQOS",
            Self::Bar(Bar::Unreserved | Bar::Root | Bar::SubmitHost) => "PartitionConfig",
            Self::Deadline => "DeadLine",
        };
        reason.to_owned()
    }
}

pub struct Permit<'a> {
    state: &'a State,
    spec: &'a JobSpec,
    partition: &'a Partition,
    time_limit: Minutes,
    holdings: Option<&'a Holdings>,
    limits: Limits<'a>,
}

impl<'a> Permit<'a> {
    /// For the least that the job asks for, beside the jobs in `holdings`.
    pub fn new(
        state: &'a State,
        job: &'a Job,
        demand: &Demand,
        partition: &'a Partition,
        holdings: &'a Holdings,
    ) -> Result<Self, Veto<'a>> {
        Self::beside(state, job.uid(), &job.spec, demand, partition, Some(holdings))
    }

    /// The same, as if no other job ran or ever had.
    pub(super) fn alone(
        state: &'a State,
        owner: Uid,
        spec: &'a JobSpec,
        demand: &Demand,
        partition: &'a Partition,
    ) -> Result<Self, Veto<'a>> {
        Self::beside(state, owner, spec, demand, partition, None)
    }

    fn beside(
        state: &'a State,
        owner: Uid,
        spec: &'a JobSpec,
        demand: &Demand,
        partition: &'a Partition,
        holdings: Option<&'a Holdings>,
    ) -> Result<Self, Veto<'a>> {
        bar(state, owner, spec, partition).map_or(Ok(()), |bar| Err(Veto::Bar(bar)))?;
        if demand.is_too_late(state.now()) {
            return Err(Veto::Deadline);
        }
        let limits = Limits::new(state, owner, spec, &partition.config);
        let time_limit = demand.time_limit_from(state.now());
        let permit = Self { state, spec, partition, time_limit, holdings, limits };
        permit.check(|| Bill::least(state, spec, demand, Some(partition)))?;
        Ok(permit)
    }

    pub fn has_limits(&self) -> bool {
        !self.limits.is_empty()
    }

    /// A placement may be more than was asked for: whole cores, whole nodes, or the top of a range.
    pub fn covers(&self, portions: &[Portion]) -> Result<(), Veto<'a>> {
        self.check(|| Bill::placed(self.state, self.spec, self.partition, portions))
    }

    /// What `place` gives, if that is covered. Under a limit on a group's nodes, the job tries again on
    /// those that the group has already.
    pub fn place<T: AsRef<[Portion]>>(
        &self,
        demand: &Demand,
        mut place: impl FnMut(&Demand) -> Option<T>,
    ) -> Result<Option<T>, Veto<'a>> {
        let Some(first) = place(demand) else { return Ok(None) };
        let Err(veto) = self.covers(first.as_ref()) else { return Ok(Some(first)) };
        let again = self.on_nodes_held(demand, veto, first.as_ref()).and_then(|demand| {
            let placed = place(&demand)?;
            self.trim(&demand, placed, &mut place).ok()?
        });
        if again.is_some() { Ok(again) } else { self.trim(demand, first, &mut place) }
    }

    /// The demand, kept to the group's nodes and as many others of `placed` as the limit leaves.
    fn on_nodes_held(&self, demand: &Demand, veto: Veto, placed: &[Portion]) -> Option<Demand> {
        let Veto::Limit(Excess { rule, .. }) = veto else { return None };
        let held = self.limits.nodes_held(&rule, self.holdings?).filter(|held| !held.is_empty())?;
        let left = rule.limit.value.saturating_sub(held.len() as u64) as usize;
        let new = placed.iter().map(|portion| portion.node).filter(|node| !held.contains(node));
        let new = BTreeSet::from_iter(new.take(left));
        let others =
            self.partition.nodes.iter().filter(|it| !held.contains(it) && !new.contains(it));
        let excluded = BTreeSet::from_iter(others.chain(&demand.excluded).copied());
        Some(Demand { excluded: excluded.into_iter().collect(), ..demand.clone() })
    }

    /// Cuts a range of nodes from `widest` to the most that is covered.
    fn trim<T: AsRef<[Portion]>>(
        &self,
        demand: &Demand,
        widest: T,
        place: &mut impl FnMut(&Demand) -> Option<T>,
    ) -> Result<Option<T>, Veto<'a>> {
        match self.covers(widest.as_ref()) {
            Ok(()) => return Ok(Some(widest)),
            Err(veto) if !demand.spreads => return Err(veto),
            Err(_) => {}
        }
        let Some(mut best) = place(&Demand { spreads: false, ..demand.clone() }) else {
            return Ok(None);
        };
        self.covers(best.as_ref())?;
        let (mut enough, mut too_many) = (best.as_ref().len(), widest.as_ref().len());
        while enough + 1 < too_many {
            let nodes = enough.midpoint(too_many);
            match place(&Demand { max_nodes: nodes as u32, ..demand.clone() }) {
                Some(placed) if self.covers(placed.as_ref()).is_ok() => {
                    (best, enough) = (placed, nodes);
                }
                _ => too_many = nodes,
            }
        }
        Ok(Some(best))
    }

    fn check(&self, bill: impl FnOnce() -> Bill) -> Result<(), Veto<'a>> {
        let breach =
            self.has_limits().then(|| self.limits.breach(&bill(), self.time_limit, self.holdings));
        breach.flatten().map_or(Ok(()), |excess| Err(Veto::Limit(excess)))
    }
}
