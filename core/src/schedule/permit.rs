//! Whether policy lets a waiting job start, whatever room there is.

use super::{Demand, Portion};
use crate::policy::billing::Bill;
use crate::policy::entitlement::{Bar, bar};
use crate::policy::limits::{Excess, Limits};
use crate::state::{Holdings, Job, Partition, State};

#[derive(Clone, Copy)]
pub enum Veto<'a> {
    Bar(Bar),
    Limit(Excess<'a>),
}

pub struct Permit<'a> {
    state: &'a State,
    job: &'a Job,
    partition: &'a Partition,
    holdings: &'a Holdings,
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
        bar(state, &job.spec, &partition.config).map_or(Ok(()), |bar| Err(Veto::Bar(bar)))?;
        let limits = Limits::new(state, job.uid(), &job.spec, &partition.config);
        let permit = Self { state, job, partition, holdings, limits };
        permit.check(|| Bill::least(state, &job.spec, demand, Some(partition)))?;
        Ok(permit)
    }

    pub fn has_limits(&self) -> bool {
        !self.limits.is_empty()
    }

    /// A placement may be more than was asked for: whole cores, whole nodes, or the top of a range.
    pub fn covers(&self, portions: &[Portion]) -> Result<(), Veto<'a>> {
        self.check(|| Bill::placed(self.state, &self.job.spec, self.partition, portions))
    }

    /// What `place` gives, if that is covered. A job that asked for a range of nodes makes do with the fewest.
    pub fn place<T: AsRef<[Portion]>>(
        &self,
        demand: &Demand,
        mut place: impl FnMut(&Demand) -> Option<T>,
    ) -> Result<Option<T>, Veto<'a>> {
        let mut covered = |demand: &Demand| {
            let placed = place(demand).map(|placed| self.covers(placed.as_ref()).map(|()| placed));
            placed.transpose()
        };
        match covered(demand) {
            Err(_) if demand.spreads => covered(&Demand { spreads: false, ..demand.clone() }),
            placed => placed,
        }
    }

    fn check(&self, bill: impl FnOnce() -> Bill) -> Result<(), Veto<'a>> {
        let breach = self.has_limits().then(|| self.limits.breach(&bill(), self.holdings));
        breach.flatten().map_or(Ok(()), |excess| Err(Veto::Limit(excess)))
    }
}
