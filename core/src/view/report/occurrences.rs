//! What each occurrence of a reservation held, and how much of that its jobs used.

use std::collections::BTreeMap;

use muster_proto::v1::{JobView, ReservationUse};
use muster_slurm::units::Time;
use muster_slurm::usage::{Period, add};

use super::capacity::ClusterCapacity;
use super::{held, seconds, seconds_run};

/// By name, and then by start.
pub struct ReservationOccurrences(BTreeMap<String, BTreeMap<Time, ReservationUse>>);

impl ReservationOccurrences {
    pub fn new(capacities: &[(Time, ClusterCapacity)], period: Period) -> Self {
        let mut all = BTreeMap::<_, BTreeMap<_, ReservationUse>>::new();
        let ends = capacities.iter().skip(1).map(|(time, _)| Some(*time)).chain([None]);
        for ((from, capacity), to) in capacities.iter().zip(ends) {
            for (name, reserved) in &capacity.reserved {
                let end = to.map_or(reserved.end, |to| to.min(reserved.end));
                let lasted =
                    seconds(period.since.max(*from).max(reserved.start), period.until.min(end));
                if lasted > 0 {
                    let it =
                        all.entry(name.clone()).or_default().entry(reserved.start).or_default();
                    (it.name, it.start_ms, it.end_ms) = (name.clone(), reserved.start.0, end.0);
                    it.size.clone_from(&reserved.all);
                    add(&mut it.reserved, &reserved.all, lasted);
                }
            }
        }
        Self(all)
    }

    pub fn count(&mut self, job: &JobView, period: Period, now: Time) {
        let (Some(spec), Some(allocation)) = (&job.spec, &job.allocation) else { return };
        let (start, end) = (Time(job.start_ms()), job.end_ms.map_or(now, Time));
        let begun =
            self.0.get_mut(&spec.reservation).into_iter().flat_map(|all| all.range_mut(..=end));
        for (_, it) in begun.rev().take_while(|(_, it)| Time(it.end_ms) > start) {
            let within = Period {
                since: period.since.max(Time(it.start_ms)),
                until: period.until.min(Time(it.end_ms)),
            };
            add(&mut it.allocated, &held(allocation), seconds_run(job, within, now));
        }
    }

    pub fn into_uses(self) -> Vec<ReservationUse> {
        let mut all = Vec::from_iter(self.0.into_values().flat_map(BTreeMap::into_values));
        all.sort_by_key(|it| it.start_ms);
        all
    }
}
