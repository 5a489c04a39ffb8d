//! For how long each GPU has been idle. A GPU that was not measured is not idle.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Gpu, LONGEST_GAP};

#[derive(Default)]
pub struct IdleTimes {
    /// By UUID, the first survey since which every one has found the GPU idle.
    since: BTreeMap<String, Instant>,
    last_survey: Option<Instant>,
}

impl IdleTimes {
    pub fn note(&mut self, now: Instant, gpus: &[Gpu]) {
        let idle = gpus.iter().filter(|gpu| matches!(gpu.load, Some((0, _))));
        let since = |gpu: &Gpu| self.since.get(&gpu.uuid).filter(|_| self.is_fresh(now)).copied();
        self.since = idle.map(|gpu| (gpu.uuid.clone(), since(gpu).unwrap_or(now))).collect();
        self.last_survey = Some(now);
    }

    /// The time up to the last survey, or `None` if the GPU was not idle or that survey is old.
    pub fn of(&self, now: Instant, uuid: &str) -> Option<Duration> {
        Some(self.last_survey.filter(|_| self.is_fresh(now))? - *self.since.get(uuid)?)
    }

    fn is_fresh(&self, now: Instant) -> bool {
        self.last_survey.is_some_and(|last| now - last <= LONGEST_GAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_a_failed_reading_and_a_hung_library_each_end_the_idle_time() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut times = IdleTimes::default();
        let mut survey = |seconds, percent: Option<u32>| {
            let load = percent.map(|percent| (percent, 1 << 30));
            times.note(at(seconds), &[Gpu { uuid: "a".into(), load, ..Gpu::default() }]);
            assert_eq!(times.of(at(seconds + 11), "a"), None);
            times.of(at(seconds + 3), "a").map(|idle| idle.as_secs())
        };
        assert_eq!([survey(0, Some(0)), survey(5, Some(0))], [Some(0), Some(5)]);
        assert_eq!([survey(6, Some(1)), survey(7, Some(0))], [None, Some(0)]);
        assert_eq!([survey(8, None), survey(9, Some(0))], [None, Some(0)]);
        assert_eq!([survey(10, Some(0)), survey(500, Some(0))], [Some(1), Some(0)]);
    }
}
