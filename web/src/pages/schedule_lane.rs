//! Finds room in a node's lane of the schedule. A plan and a reservation have a number of CPUs but not
//! their ids, so each is drawn on CPUs that nothing else has at that time.

use std::cmp::Reverse;
use std::ops::Range;

use muster_proto::v1::NodeConfig;

/// One node's CPUs. First [`hold`](Self::hold) those of the running jobs. Then [`book`](Self::book) and
/// [`reserve`](Self::reserve) in the order of their starts, and whatever fits the node overlaps nothing.
pub struct NodeLane<'a> {
    cpus: Vec<LaneCpu<'a>>,
}

#[derive(Clone, Copy, Default)]
struct LaneCpu<'a> {
    job: CpuClaim<'a>,
    reservation: CpuClaim<'a>,
}

/// The last job or reservation that has a CPU.
#[derive(Clone, Copy, Default)]
struct CpuClaim<'a> {
    until_ms: i64,
    /// Empty for a job outside any reservation.
    reservation: &'a str,
}

impl<'a> CpuClaim<'a> {
    fn reservation_at(self, time_ms: i64) -> &'a str {
        if time_ms < self.until_ms { self.reservation } else { "" }
    }
}

impl<'a> NodeLane<'a> {
    pub fn new(node: &NodeConfig) -> Self {
        let mut lane = Self { cpus: vec![LaneCpu::default(); node.cpus as usize] };
        lane.hold(&node.system_cpus, i64::MAX, "");
        lane
    }

    pub fn hold(&mut self, ids: &[u32], until_ms: i64, reservation: &'a str) {
        for id in ids {
            // The node may have been given fewer CPUs since the job started.
            if let Some(cpu) = self.cpus.get_mut(*id as usize) {
                cpu.job = CpuClaim { until_ms: until_ms.max(cpu.job.until_ms), reservation };
            }
        }
    }

    /// Chooses the CPUs of a planned job.
    pub fn book(&mut self, count: u32, span: &Range<i64>, reservation: &'a str) -> Vec<u32> {
        let ids = self.best(count, |id, cpu| {
            let is_elsewhere = cpu.reservation.reservation_at(span.start) != reservation;
            (cpu.job.until_ms.max(span.start), is_elsewhere, id)
        });
        self.hold(&ids, span.end, reservation);
        ids
    }

    /// Chooses the CPUs of a reservation: those of its own jobs, and then free ones from the far end.
    pub fn reserve(&mut self, count: u32, span: &Range<i64>, name: &'a str) -> Vec<u32> {
        let ids = self.best(count, |id, cpu| {
            let is_reserved = cpu.reservation.until_ms > span.start;
            let has_its_job = cpu.job.reservation_at(span.start) == name;
            (is_reserved, !has_its_job, cpu.job.until_ms.max(span.start), Reverse(id))
        });
        for id in &ids {
            self.cpus[*id as usize].reservation =
                CpuClaim { until_ms: span.end, reservation: name };
        }
        ids
    }

    /// The CPUs on which a reservation that is over is drawn.
    pub fn last(&self, count: u32) -> Vec<u32> {
        self.best(count, |id, _| Reverse(id))
    }

    /// Returns the `count` CPUs with the lowest keys, by id.
    fn best<K: Ord>(&self, count: u32, key: impl Fn(u32, &LaneCpu) -> K) -> Vec<u32> {
        let mut ids = Vec::from_iter(0..self.cpus.len() as u32);
        ids.sort_by_key(|id| key(*id, &self.cpus[*id as usize]));
        ids.truncate(count as usize);
        ids.sort();
        ids
    }

    /// Returns the parts of the lane's height that these CPUs cover. The ids must be ascending.
    pub fn bands(&self, ids: &[u32]) -> Vec<Range<f64>> {
        let place = |id: u32| (f64::from(id) / self.cpus.len() as f64).min(1.0);
        let runs = ids.chunk_by(|low, high| low + 1 == *high);
        runs.map(|run| place(run[0])..place(run[0] + run.len() as u32)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lane(cpus: u32) -> NodeLane<'static> {
        NodeLane::new(&NodeConfig { cpus, ..NodeConfig::default() })
    }

    #[test]
    fn a_planned_job_takes_the_gaps_between_running_jobs() {
        let mut lane = lane(8);
        lane.hold(&[2, 3], 100, "");
        lane.hold(&[6], 10, "");
        let ids = lane.book(6, &(10..50), "");
        assert_eq!(ids, [0, 1, 4, 5, 6, 7]);
        assert_eq!(lane.bands(&ids), [0.0..0.25, 0.5..1.0]);
        assert_eq!(lane.book(3, &(50..60), ""), [0, 1, 4]);
    }

    #[test]
    fn a_reservation_of_some_cpus_has_its_own_jobs_and_no_others() {
        let mut lane = lane(8);
        lane.hold(&[0], 100, "course");
        lane.hold(&[7], 100, "");
        assert_eq!(lane.reserve(3, &(10..90), "course"), [0, 5, 6]);
        assert_eq!(lane.book(2, &(20..30), "course"), [5, 6]);
        assert_eq!(lane.book(4, &(40..50), ""), [1, 2, 3, 4]);
    }
}
