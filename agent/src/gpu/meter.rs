//! Measures the GPUs of one job or step, from the surveys of the node's GPUs.

use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::{Gpu, LONGEST_GAP, NvmlSurvey};

/// What a unit's GPUs did since the last sample. The first two tags are those of `GpuUsage`, which a
/// supervisor of release 0.1 expects.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct GpuSample {
    /// The time for which each GPU was busy, added up.
    #[prost(uint64, tag = "1")]
    pub busy_ms: u64,
    /// The memory in use on the fullest GPU, and on all together.
    #[prost(uint64, tag = "2")]
    pub peak_memory_bytes: u64,
    #[prost(uint64, tag = "3")]
    pub memory_bytes: u64,
    #[prost(uint64, tag = "4")]
    pub span_ms: u64,
}

pub struct GpuUsageMeter {
    pub(super) surveys: watch::Receiver<NvmlSurvey>,
    pub(super) uuids: Vec<String>,
    pub(super) since: Instant,
}

impl GpuUsageMeter {
    /// Waits for a survey, and returns the GPUs' usage since the previous one. Returns `None` if no
    /// survey will come.
    pub async fn next(&mut self) -> Option<GpuSample> {
        while !self.uuids.is_empty() && self.surveys.changed().await.is_ok() {
            let span = std::mem::replace(&mut self.since, Instant::now()).elapsed();
            if let Some(sample) = measure(self.surveys.borrow().result.gpus(), &self.uuids, span) {
                return Some(sample);
            }
        }
        None
    }
}

fn measure(gpus: &[Gpu], uuids: &[String], span: Duration) -> Option<GpuSample> {
    let span_ms = span.min(LONGEST_GAP).as_millis() as u64;
    let loads = gpus.iter().filter(|gpu| uuids.contains(&gpu.uuid)).filter_map(|gpu| gpu.load);
    loads.fold(None, |sum: Option<GpuSample>, (percent, bytes)| {
        let sum = sum.unwrap_or_default();
        Some(GpuSample {
            busy_ms: sum.busy_ms + span_ms * u64::from(percent.min(100)) / 100,
            peak_memory_bytes: sum.peak_memory_bytes.max(bytes),
            memory_bytes: sum.memory_bytes.saturating_add(bytes),
            span_ms,
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_units_own_gpus_that_were_measured_count() {
        let gpu = |uuid: &str, load| Gpu { uuid: uuid.into(), load, ..Gpu::default() };
        let gpus = [
            gpu("a", Some((50, 7))),
            gpu("b", Some((100, 99))),
            gpu("c", Some((25, 9))),
            gpu("d", None),
        ];
        let of =
            |uuids: [&str; 2]| measure(&gpus, &uuids.map(String::from), Duration::from_secs(2));
        let both =
            GpuSample { busy_ms: 1500, peak_memory_bytes: 9, memory_bytes: 16, span_ms: 2000 };
        assert_eq!([of(["a", "c"]), of(["d", "e"])], [Some(both), None]);
    }
}
