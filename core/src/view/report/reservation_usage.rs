//! The time that reservations kept nodes from other jobs, and to whom `sreport` charges it.

use std::collections::BTreeMap;

use muster_proto::v1::{JobSpec, JobView};
use muster_slurm::associations::Associations;
use muster_slurm::units::Time;
use muster_slurm::usage::{Amounts, Period, add};

use super::capacity::ClusterCapacity;
use super::{UsageOwner, UsageTotals, held, seconds, seconds_run};

/// What the jobs of each reservation held, by its name.
#[derive(Default)]
pub struct ReservationUsage(BTreeMap<String, Amounts>);

/// What reservations kept and their jobs did not use, in amounts times seconds.
#[derive(Default)]
pub struct UnusedReservations {
    /// The unused part of ordinary reservations.
    pub allocated: Amounts,
    /// The unused or down part of reservations for maintenance. `down` is the part of this that was
    /// down anyway.
    pub planned_down: Amounts,
    pub down: Amounts,
}

impl ReservationUsage {
    pub fn count(&mut self, job: &JobView, period: Period, now: Time) {
        if let (Some(spec), Some(allocation)) = (&job.spec, &job.allocation)
            && !spec.reservation.is_empty()
        {
            let used = self.0.entry(spec.reservation.clone()).or_default();
            add(used, &held(allocation), seconds_run(job, period, now));
        }
    }

    /// Sums the unused time. Also divides it evenly among each reservation's holders, and adds it
    /// to `totals`.
    pub fn unused(
        mut self,
        capacities: &[(Time, ClusterCapacity)],
        period: Period,
        directory: &Associations,
        totals: &mut UsageTotals,
    ) -> UnusedReservations {
        let mut unused = UnusedReservations::default();
        let ends = capacities.iter().skip(1).map(|(time, _)| *time).chain([period.until]);
        for ((from, capacity), to) in capacities.iter().zip(ends) {
            for (name, reserved) in &capacity.reserved {
                let since = period.since.max(*from).max(reserved.start);
                let lasted = seconds(since, period.until.min(to).min(reserved.end));
                if lasted == 0 {
                    continue;
                }
                let mut idle = Amounts::new();
                let mut down = Amounts::new();
                add(&mut idle, &reserved.all, lasted);
                add(&mut down, &reserved.down, lasted);
                take(&mut idle, &mut down.clone());
                take(&mut idle, self.0.entry(name.clone()).or_default());
                let kept = u64::from(!reserved.ignores_jobs);
                if reserved.is_maintenance {
                    add(&mut unused.planned_down, &idle, kept);
                    add(&mut unused.planned_down, &down, 1);
                    add(&mut unused.down, &down, 1);
                } else {
                    add(&mut unused.allocated, &idle, kept);
                }
                let count = reserved.holders.len().max(1) as u64;
                idle.values_mut().for_each(|amount| *amount /= count);
                for (association, account, user) in reserved.holders.iter().cloned() {
                    let spec = JobSpec { account, association, ..JobSpec::default() };
                    let above = directory.accounts_above(&spec, since);
                    let usage_owner =
                        UsageOwner { account: spec.account, user, above, ..UsageOwner::default() };
                    add(totals.entry(usage_owner).or_default(), &idle, 1);
                }
            }
        }
        unused
    }
}

/// Subtracts from both sides the amounts that they have in common.
pub fn take(one: &mut Amounts, other: &mut Amounts) {
    for (name, amount) in one {
        if let Some(against) = other.get_mut(name) {
            let common = u64::min(*amount, *against);
            *amount -= common;
            *against -= common;
        }
    }
}
