//! The CPU and GPU time that an ended attempt used. Its row in the history has all that this reads.

use std::time::Duration;

use muster_slurm::shape::has_script;

use super::job::Job;

impl Job {
    /// The CPU time of the script and all steps, which is `sacct`'s `TotalCPU`. `None` unless the
    /// attempt has run and ended. What ran on a lost node is missing.
    pub fn used_cpu_time(&self) -> Option<Duration> {
        let end = self.end()?;
        let script = end.outcome.as_ref().filter(|_| has_script(&self.spec));
        let steps = end.run.as_ref()?.past_steps.values().filter_map(|step| step.outcome.as_ref());
        let usages = script.into_iter().chain(steps).filter_map(|outcome| outcome.usage);
        let times = usages.flat_map(|usage| [usage.user_us, usage.system_us]);
        Some(Duration::from_micros(times.fold(0, u64::saturating_add)))
    }

    /// The time for which each GPU was busy, added up. `None` unless the attempt has ended and some
    /// of its GPUs were measured.
    pub fn busy_gpu_time(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.end()?.outcome.as_ref()?.usage?.gpus?.busy_ms))
    }
}
