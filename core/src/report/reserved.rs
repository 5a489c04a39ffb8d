//! The time that reservations kept nodes from other jobs, and whose use `sreport` takes it for.

use std::collections::BTreeMap;

use muster_proto::v1::{JobSpec, JobView, Reservation};
use muster_slurm::directory::Directory;
use muster_slurm::units::Time;
use serde::{Deserialize, Serialize};

use super::{Amounts, Period, Spender, Supply, Totals, add, held, seconds, seconds_run};
use crate::schedule::reserved::is_maintenance;

/// A reservation as it stood at one change of the supply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reserved {
    start: Time,
    end: Time,
    is_maintenance: bool,
    /// Other jobs may then run on its nodes, so the cluster's figures do not count them as kept.
    ignores_jobs: bool,
    /// Of its nodes.
    all: Amounts,
    down: Amounts,
    /// The id, the account and the user of each association that it is for.
    holders: Vec<(u32, String, String)>,
}

impl Reserved {
    /// As in Slurm, it is for the accounts that it names, or else for the users in each of theirs.
    pub(super) fn new(reservation: &Reservation, nodes: Supply, directory: &Directory) -> Self {
        let Reservation { users, accounts, .. } = reservation;
        let holders = directory.associations().filter(|association| {
            let is_its_user = match users.is_empty() {
                true => association.user.is_empty(),
                false => users.contains(&association.user),
            };
            is_its_user && (accounts.is_empty() || accounts.contains(&association.account))
        });
        Self {
            start: Time(reservation.start_ms),
            end: Time(reservation.end_ms),
            is_maintenance: is_maintenance(reservation),
            ignores_jobs: reservation.flags.is_some_and(|flags| flags.ignore_jobs),
            all: nodes.all,
            down: nodes.down,
            holders: holders.map(|it| (it.id, it.account.clone(), it.user.clone())).collect(),
        }
    }
}

/// What the jobs of each reservation held, by its name.
#[derive(Default)]
pub struct ReservedUse(BTreeMap<String, Amounts>);

/// What reservations kept and their jobs did not use, in amounts times seconds.
#[derive(Default)]
pub struct Unused {
    /// Of ordinary reservations.
    pub allocated: Amounts,
    /// Of those for maintenance, and the part of that which was down anyway.
    pub planned_down: Amounts,
    pub down: Amounts,
}

impl ReservedUse {
    pub fn count(&mut self, job: &JobView, period: Period, now: Time) {
        if let (Some(spec), Some(allocation)) = (&job.spec, &job.allocation)
            && !spec.reservation.is_empty()
        {
            let used = self.0.entry(spec.reservation.clone()).or_default();
            add(used, &held(allocation), seconds_run(job, period, now));
        }
    }

    /// Also divides what was unused evenly among each reservation's holders, and adds it to `totals`.
    pub fn unused(
        mut self,
        supplies: &[(Time, Supply)],
        period: Period,
        directory: &Directory,
        totals: &mut Totals,
    ) -> Unused {
        let mut unused = Unused::default();
        let ends = supplies.iter().skip(1).map(|(time, _)| *time).chain([period.until]);
        for ((from, supply), to) in supplies.iter().zip(ends) {
            for (name, reserved) in &supply.reserved {
                let since = period.since.max(*from).max(reserved.start);
                let lasted = seconds(since, period.until.min(to).min(reserved.end));
                if lasted == 0 {
                    continue;
                }
                let (mut idle, mut down) = (Amounts::new(), Amounts::new());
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
                    let spender = Spender { account: spec.account, user, above };
                    add(totals.entry(spender).or_default(), &idle, 1);
                }
            }
        }
        unused
    }
}

/// Takes from both as much as both have.
pub fn take(one: &mut Amounts, other: &mut Amounts) {
    for (name, amount) in one {
        if let Some(against) = other.get_mut(name) {
            let common = u64::min(*amount, *against);
            *amount -= common;
            *against -= common;
        }
    }
}
