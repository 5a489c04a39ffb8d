//! For how long each GPU has been idle. A GPU that was not measured is not idle.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Gpu, LONGEST_GAP};

#[derive(Default)]
pub struct IdleTimes {
    by_uuid: BTreeMap<String, IdleGpu>,
    last_survey: Option<Instant>,
}

#[derive(Clone, Copy)]
struct IdleGpu {
    /// The first survey since which every one has found the GPU idle.
    since: Instant,
    /// The memory in use. A change is work, since a survey can miss a short kernel or a copy.
    memory_bytes: u64,
}

impl IdleTimes {
    pub fn note(&mut self, now: Instant, gpus: &[Gpu]) {
        let idle = |gpu: &Gpu| {
            let (_, memory_bytes) = gpu.load.filter(|(percent, _)| {
                *percent == 0 && !gpu.has_other_work && gpu.fault.is_none()
            })?;
            let before = self.by_uuid.get(&gpu.uuid).copied();
            let before = before.filter(|it| it.memory_bytes == memory_bytes && self.is_fresh(now));
            Some((gpu.uuid.clone(), before.unwrap_or(IdleGpu { since: now, memory_bytes })))
        };
        self.by_uuid = gpus.iter().filter_map(idle).collect();
        self.last_survey = Some(now);
    }

    /// The time up to the last survey, or `None` if the GPU was not idle or that survey is old.
    pub fn of(&self, now: Instant, uuid: &str) -> Option<Duration> {
        Some(self.last_survey.filter(|_| self.is_fresh(now))? - self.by_uuid.get(uuid)?.since)
    }

    fn is_fresh(&self, now: Instant) -> bool {
        self.last_survey.is_some_and(|last| now - last <= LONGEST_GAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_a_fault_a_failed_reading_and_a_hung_library_each_end_the_idle_time() {
        let idle = Gpu { uuid: "a".into(), load: Some((0, 1 << 30)), ..Gpu::default() };
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        // The idle time after surveys at 0 s, 5 s and `last_s`.
        let idle_s = |middle: &Gpu, last_s| {
            let mut times = IdleTimes::default();
            for (seconds, gpu) in [(0, &idle), (5, middle), (last_s, &idle)] {
                times.note(at(seconds), std::slice::from_ref(gpu));
            }
            assert_eq!(times.of(at(last_s + 11), "a"), None);
            times.of(at(last_s + 3), "a").unwrap().as_secs()
        };
        assert_eq!([idle_s(&idle, 9), idle_s(&idle, 500)], [9, 0]);
        for middle in [
            Gpu { load: Some((1, 1 << 30)), ..idle.clone() },
            Gpu { load: Some((0, 2 << 30)), ..idle.clone() },
            Gpu { load: None, ..idle.clone() },
            Gpu { has_other_work: true, ..idle.clone() },
            Gpu { fault: Some("is lost".into()), ..idle.clone() },
        ] {
            assert_eq!(idle_s(&middle, 9), 0, "{middle:?}");
        }
    }
}
