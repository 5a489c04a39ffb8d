//! Turns a unit's samples into its curves of use over time. They are kept by the supervisor, so they
//! outlive the agent.

use std::time::Instant;

use muster_proto::v1::{GpuUsage, UseCurves};
use muster_slurm::curves::{self, Curve};

use crate::gpu::GpuSample;

/// The period that curves begin with, unless samples were asked for more often.
const FIRST_PERIOD_S: u32 = 4;
/// A run with fewer points has no curves, and so costs the log nothing.
const FEWEST_POINTS: u64 = 4;
/// The first samples come closer together than this. They are skipped, so a start pays for none.
const SHORTEST_SPAN_MS: u64 = 500;

pub struct CurveRecorder {
    started: Instant,
    curves: UseCurves,
    /// At the last sample of the processes: its time since `started`, and its figures.
    sampled_ms: u64,
    cpu_ms: u64,
    memory_bytes: Option<u64>,
    /// The totals of all samples of the GPUs.
    pub gpus: Option<GpuUsage>,
}

impl CurveRecorder {
    /// An interval of 0 selects the default.
    pub fn new(started: Instant, interval_s: u32) -> Self {
        let period_s = interval_s.checked_ilog2().map_or(u32::MAX, |power| 1 << power);
        let curves = UseCurves { period_s: period_s.min(FIRST_PERIOD_S), ..UseCurves::default() };
        Self { started, curves, sampled_ms: 0, cpu_ms: 0, memory_bytes: None, gpus: None }
    }

    fn since_start(&self, now: Instant) -> u64 {
        (now - self.started).as_millis() as u64
    }

    /// Call this when the processes start, which a Prolog may have delayed.
    pub fn begin(&mut self, now: Instant) {
        self.sampled_ms = self.since_start(now);
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.since_start(now) >= self.sampled_ms + SHORTEST_SPAN_MS
    }

    /// `cpu_us` is the total so far. Without `memory_bytes`, the last sample's still holds.
    pub fn note(&mut self, now: Instant, cpu_us: u64, memory_bytes: Option<u64>) {
        let span = self.sampled_ms..self.since_start(now);
        let cpu_ms = self.cpu_ms.max(cpu_us / 1000);
        let before = self.memory_bytes.or(memory_bytes).unwrap_or(0);
        let memory = curves::mib_seconds(before.midpoint(memory_bytes.unwrap_or(before)), &span);
        curves::spread(&mut self.curves, Curve::Cpu, span.clone(), cpu_ms - self.cpu_ms);
        curves::spread(&mut self.curves, Curve::Memory, span.clone(), memory);
        self.sampled_ms = span.end;
        self.cpu_ms = cpu_ms;
        self.memory_bytes = memory_bytes.or(self.memory_bytes);
    }

    pub fn note_gpus(&mut self, now: Instant, sample: GpuSample) {
        let end = self.since_start(now);
        let span = end.saturating_sub(sample.span_ms)..end;
        let memory = curves::mib_seconds(sample.memory_bytes, &span);
        curves::spread(&mut self.curves, Curve::Gpu, span.clone(), sample.busy_ms);
        curves::spread(&mut self.curves, Curve::GpuMemory, span, memory);
        let total = self.gpus.get_or_insert_default();
        total.busy_ms += sample.busy_ms;
        total.peak_memory_bytes = total.peak_memory_bytes.max(sample.peak_memory_bytes);
    }

    pub fn curves(&mut self, now: Instant) -> Option<UseCurves> {
        let end = self.since_start(now);
        curves::extend(&mut self.curves, end);
        (curves::point_count(&self.curves) >= FEWEST_POINTS).then(|| self.curves.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_short_run_has_no_curves_and_the_last_memory_lasts_to_the_end() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut recorder = CurveRecorder::new(start, 0);
        recorder.begin(at(4));
        recorder.note(at(8), 8_000_000, Some(100 << 20));
        recorder.note(at(12), 9_000_000, Some(300 << 20));
        assert_eq!(recorder.curves(at(12)), None);
        recorder.note(at(14), 9_000_000, None);
        let curves = recorder.curves(at(14)).unwrap();
        let means = |curve: Curve| Vec::from_iter(curve.means(&curves).map(|(_, mean)| mean));
        assert_eq!(means(Curve::Cpu), [0, 2000, 250, 0]);
        assert_eq!(means(Curve::Memory), [0, 100, 200, 300]);
    }
}
