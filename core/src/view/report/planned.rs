//! Works out how much of the idle CPU time jobs were waiting for, which `sreport` calls `Planned`.
//!
//! As in Slurm, each hour stands alone: a long queue on one day does not claim the idle CPUs of
//! another.

use std::collections::BTreeMap;

use muster_proto::v1::PartitionConfig;
use muster_slurm::shrink::{lost_shares, totals};
use muster_slurm::units::{Attempt, Time};
use muster_slurm::usage::{Amounts, CPU, Period};

use super::capacity::ClusterCapacity;
use crate::facts::Job;
use crate::index::JobDemand;
use crate::state::State;

const HOUR_S: i64 = 3600;

pub struct PlannedTime {
    period: Period,
    /// The hours in which anything changes, keyed by the hour since 1970.
    hours: BTreeMap<i64, HourDeltas>,
    /// A job whose cancellation was undone gets its age back, so two of its attempts cover the same
    /// time. Both maps are by the later attempt, and hold whichever of the two was counted first.
    cancelled: BTreeMap<Attempt, CpuWait>,
    restored: BTreeMap<Attempt, Time>,
}

#[derive(Clone, Copy)]
struct CpuWait {
    since: Time,
    until: Time,
    cpus: i128,
}

#[derive(Default)]
struct HourDeltas {
    free: CpuDelta,
    wanted: CpuDelta,
}

/// The change of a count of CPUs over an hour, and the CPU seconds that the change added within
/// that hour.
#[derive(Default)]
struct CpuDelta {
    cpus: i128,
    cpu_seconds: i128,
}

impl PlannedTime {
    /// Each of `capacities`, which are in order, lasts until the next.
    pub fn new(period: Period, capacities: &[(Time, ClusterCapacity)]) -> Self {
        let mut planned_time = Self {
            period,
            hours: BTreeMap::new(),
            cancelled: BTreeMap::new(),
            restored: BTreeMap::new(),
        };
        let cpus = |amounts: &Amounts| i128::from(amounts.get(CPU).copied().unwrap_or(0));
        let ends = capacities.iter().skip(1).map(|(time, _)| *time).chain([period.until]);
        for ((from, capacity), to) in capacities.iter().zip(ends) {
            planned_time.add(
                |hour| &mut hour.free,
                *from,
                to,
                cpus(&capacity.all) - cpus(&capacity.down) - cpus(&capacity.powered_down),
            );
        }
        planned_time
    }

    /// Adds one attempt's run, and its wait since it became eligible. The wait of a job in a
    /// reservation does not count.
    pub fn count(&mut self, state: &State, job: &Job) {
        let end = job.end().map_or(self.period.until, |end| end.at);
        let eligible = match job.is_pending() {
            _ if !job.spec.reservation.is_empty() => None,
            true => state.eligibility(job).ok().map(|ready| ready.since),
            false => job.past_eligibility(),
        };
        let start = job.run().map_or(end, |run| run.started);
        if let Some(eligible) = eligible.filter(|eligible| *eligible < start) {
            let cpus =
                JobDemand::anywhere(&job.spec, &PartitionConfig::default(), state).totals().cpus;
            let of_all_tasks = i128::from(cpus) * i128::from(job.task_count());
            self.add(|hour| &mut hour.wanted, eligible, start, of_all_tasks);
            self.count_once(job, CpuWait { since: eligible, until: start, cpus: of_all_tasks });
        }
        let shares = job.run().into_iter().flat_map(|run| &run.allocation.shares);
        let held: i128 = shares.map(|share| share.cpus.len() as i128).sum();
        self.add(|hour| &mut hour.free, start, end, -held);
        for loss in job.run().into_iter().flat_map(|run| &run.losses) {
            let lost = totals(lost_shares(loss)).cpus;
            self.add(|hour| &mut hour.free, start, Time(loss.at_ms), -i128::from(lost));
        }
    }

    /// Takes back the part of a cancelled attempt's wait that the restored attempt has too.
    fn count_once(&mut self, job: &Job, wait: CpuWait) {
        let next = Attempt { number: job.attempt.number + 1, ..job.attempt };
        if job.spec.undone_attempts > 0 {
            self.restored.insert(job.attempt, wait.since);
        }
        if job.end().is_some() && job.run().is_none() {
            self.cancelled.insert(next, wait);
        }
        for later in [job.attempt, next] {
            if let Some(&since) = self.restored.get(&later)
                && let Some(twice) = self.cancelled.remove(&later)
            {
                self.add(|hour| &mut hour.wanted, since.max(twice.since), twice.until, -twice.cpus);
            }
        }
    }

    fn add(
        &mut self,
        count: fn(&mut HourDeltas) -> &mut CpuDelta,
        from: Time,
        to: Time,
        cpus: i128,
    ) {
        let from = from.max(self.period.since);
        let to = to.min(self.period.until);
        if from >= to {
            return;
        }
        for (time, cpus) in [(from, cpus), (to, -cpus)] {
            let second = time.0.div_euclid(1000);
            let change = count(self.hours.entry(second.div_euclid(HOUR_S)).or_default());
            change.cpus += cpus;
            change.cpu_seconds += cpus * i128::from(HOUR_S - second.rem_euclid(HOUR_S));
        }
    }

    /// The CPU seconds that jobs waited for: as many as were free in the same hour, and the rest.
    pub fn planned_and_excess(&self) -> (u64, u64) {
        let mut planned = 0;
        let mut waited = 0;
        let mut free = 0_i128;
        let mut wanted = 0_i128;
        let mut last = None;
        let hour_s = i128::from(HOUR_S);
        for (&number, hour) in &self.hours {
            let steady_s =
                i128::from(last.replace(number).map_or(0, |last| number - last - 1)) * hour_s;
            let free_s = free * hour_s + hour.free.cpu_seconds;
            let wanted_s = wanted * hour_s + hour.wanted.cpu_seconds;
            planned += wanted.min(free.max(0)) * steady_s + wanted_s.min(free_s.max(0));
            waited += wanted * steady_s + wanted_s;
            free += hour.free.cpus;
            wanted += hour.wanted.cpus;
        }
        let narrow = |seconds: i128| seconds.try_into().unwrap_or(u64::MAX);
        (narrow(planned), narrow(waited - planned))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_claims_only_the_cpus_that_were_free_in_its_own_hours() {
        let hour = |count: i64| Time(count * HOUR_S * 1000);
        let capacity = ClusterCapacity {
            all: [(CPU.into(), 10)].into(),
            down: [(CPU.into(), 2)].into(),
            ..ClusterCapacity::default()
        };
        let period = Period { since: hour(1), until: hour(100) };
        let mut planned_time = PlannedTime::new(period, &[(hour(0), capacity)]);
        planned_time.add(|hour| &mut hour.free, hour(0), hour(6), -7);
        planned_time.add(|hour| &mut hour.wanted, hour(0), hour(6), 4);
        assert_eq!(planned_time.planned_and_excess(), (5 * 3600, 15 * 3600));
        planned_time.add(
            |hour| &mut hour.wanted,
            Time(hour(50).0 - 5000),
            Time(hour(50).0 + 1000),
            16,
        );
        assert_eq!(planned_time.planned_and_excess(), (5 * 3600 + 96, 15 * 3600));
    }
}
