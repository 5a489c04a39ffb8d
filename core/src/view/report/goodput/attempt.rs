//! What became of one attempt's time: whether it was lost, and how much of it was used.

use muster_proto::v1::stop::Cause;
use muster_proto::v1::{GoodputClasses, JobState, UseCurves};
use muster_slurm::curves::Curve;

use super::second;
use super::timeline::{Span, length};
use crate::facts::Job;

/// Whether an attempt's work was thrown away, and why.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Loss {
    None,
    Preemption,
    Fault,
}

/// What an attempt held of one resource in the period, in amounts times seconds.
#[derive(Default)]
pub(super) struct HeldTime {
    pub all: u64,
    /// The part in which the attempt ran, and the part in which its nodes had it frozen.
    pub running: u64,
    pub frozen: u64,
}

impl Loss {
    pub fn of(job: &Job) -> Self {
        match job.state() {
            JobState::NodeFail => Self::Fault,
            JobState::Preempted => Self::Preemption,
            _ => Self::None,
        }
    }

    /// `measured` is how much of the time was used, if that is known.
    pub fn classify(self, time: &HeldTime, measured: Option<u64>, classes: &mut GoodputClasses) {
        match self {
            Self::Fault => classes.fault += time.all,
            Self::Preemption => classes.preempted += time.all,
            Self::None => {
                let used = measured.map_or(time.running, |used| used.min(time.running));
                classes.used += used;
                classes.unmeasured += if measured.is_none() { used } else { 0 };
                classes.fault += time.frozen;
                classes.idle += time.all - time.frozen - used;
            }
        }
    }
}

/// Whether a component of a heterogeneous job was cancelled or requeued, and not by a user.
pub(super) fn stopped_with_another(job: &Job) -> bool {
    let stop = job.end().and_then(|end| end.stop.as_ref()).filter(|stop| stop.by_uid.is_none());
    stop.is_some_and(|stop| matches!(stop.cause(), Cause::Cancelled | Cause::Requeued))
}

/// The seconds of CPU or GPU time that an attempt used in a span of its run, if that was measured. The
/// total is spread as its curve is, or else evenly, so adjacent spans add up.
pub(super) fn used_within(job: &Job, curve: Curve, span: &Span) -> Option<u64> {
    let total = match curve {
        // Another scheduler's record has 0 where it measured nothing.
        Curve::Cpu => job.used_cpu_time().filter(|time| !(job.is_imported() && time.is_zero())),
        _ => job.busy_gpu_time(),
    };
    let total = (total?.as_millis() + 500) / 1000;
    let end = job.end()?;
    let whole = second(job.run()?.started)..second(end.at);
    let curves = end.outcome.as_ref().and_then(|outcome| outcome.curves.as_deref());
    let curves = curves.filter(|curves| amount_by(curves, curve, u64::MAX) > 0);
    let used_by = |second: i64| {
        let elapsed = length(&(whole.start..second));
        let (part, all) = match curves {
            _ if second >= whole.end => (1, 1),
            Some(it) => (amount_by(it, curve, elapsed * 1000), amount_by(it, curve, u64::MAX)),
            None => (elapsed, length(&whole)),
        };
        (total * u128::from(part) / u128::from(all.max(1))) as u64
    };
    Some(used_by(span.end) - used_by(span.start))
}

/// How much of a curve lies before `elapsed_ms`. Use is taken to be even within a point.
fn amount_by(curves: &UseCurves, curve: Curve, elapsed_ms: u64) -> u64 {
    let period_ms = u64::from(curves.period_s.max(1)) * 1000;
    let parts = (0..).zip(curve.points(curves)).map(|(index, &point): (u64, _)| {
        let start_ms = index * period_ms;
        let length_ms = curves.span_ms.saturating_sub(start_ms).clamp(1, period_ms);
        let passed_ms = elapsed_ms.saturating_sub(start_ms).min(length_ms);
        (u128::from(point) * u128::from(passed_ms) / u128::from(length_ms)) as u64
    });
    parts.fold(0, u64::saturating_add)
}
