//! Curves of use over time, whose size is bounded: when a curve is full, its period doubles.
//!
//! A point is an amount, such as CPU time, and not a rate. So the curves of nodes and steps are
//! merged by addition, and no total changes. All arithmetic is in integers.

use std::ops::Range;

use muster_proto::v1::{Outcome, StepView, UseCurves};

use crate::units::Time;

pub const MOST_POINTS: u64 = 48;
/// With this period a curve spans 25 years.
const LONGEST_PERIOD_S: u32 = 1 << 24;
const LONGEST_SPAN_MS: u64 = MOST_POINTS * LONGEST_PERIOD_S as u64 * 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Curve {
    Cpu,
    Memory,
    Gpu,
    GpuMemory,
}

impl Curve {
    pub const ALL: [Self; 4] = [Self::Cpu, Self::Memory, Self::Gpu, Self::GpuMemory];
    /// What a step adds to its job. The job measures its GPUs by itself.
    const OF_PROCESSES: [Self; 2] = [Self::Cpu, Self::Memory];

    pub fn points(self, curves: &UseCurves) -> &[u64] {
        match self {
            Self::Cpu => &curves.cpu_ms,
            Self::Memory => &curves.memory_mib_s,
            Self::Gpu => &curves.gpu_ms,
            Self::GpuMemory => &curves.gpu_memory_mib_s,
        }
    }

    fn points_mut(self, curves: &mut UseCurves) -> &mut Vec<u64> {
        match self {
            Self::Cpu => &mut curves.cpu_ms,
            Self::Memory => &mut curves.memory_mib_s,
            Self::Gpu => &mut curves.gpu_ms,
            Self::GpuMemory => &mut curves.gpu_memory_mib_s,
        }
    }

    /// Each period in milliseconds from the start, with its mean use: thousandths of a CPU or a GPU,
    /// or mebibytes. A last period of under half the length joins the one before, since rounding would
    /// dominate its mean.
    pub fn means(self, curves: &UseCurves) -> impl Iterator<Item = (Range<u64>, u64)> {
        let length = period_ms(curves);
        let count = (curves.span_ms.saturating_add(length / 2) / length).max(1);
        (0..count.min(point_count(curves))).map(move |index| {
            let is_last = index + 1 == count;
            let period =
                index * length..if is_last { curves.span_ms } else { (index + 1) * length };
            let rest = self.points(curves).get(index as usize..).unwrap_or_default();
            let amount = if is_last { sum(rest) } else { rest.first().copied().unwrap_or(0) };
            let mean = amount.saturating_mul(1000) / (period.end - period.start);
            (period, mean)
        })
    }
}

/// Whether curves that came from a node are within their bounds. The other functions assume so.
pub fn is_sound(curves: &UseCurves) -> bool {
    curves.period_s.is_power_of_two()
        && curves.period_s <= LONGEST_PERIOD_S
        && point_count(curves) <= MOST_POINTS
        && Curve::ALL.iter().all(|curve| curve.points(curves).len() as u64 <= point_count(curves))
}

pub fn point_count(curves: &UseCurves) -> u64 {
    curves.span_ms.div_ceil(period_ms(curves))
}

fn period_ms(curves: &UseCurves) -> u64 {
    u64::from(curves.period_s.max(1)) * 1000
}

/// The amount of a memory curve for holding `bytes` throughout `span_ms`.
pub fn mib_seconds(bytes: u64, span_ms: &Range<u64>) -> u64 {
    const UNIT: u128 = 1000 << 20;
    let byte_ms = u128::from(bytes) * u128::from(span_ms.end.saturating_sub(span_ms.start));
    ((byte_ms + UNIT / 2) / UNIT).try_into().unwrap_or(u64::MAX)
}

/// Makes the curves reach `end_ms`, with longer periods if need be.
pub fn extend(curves: &mut UseCurves, end_ms: u64) {
    curves.span_ms = curves.span_ms.max(end_ms.min(LONGEST_SPAN_MS));
    while point_count(curves) > MOST_POINTS {
        curves.period_s = curves.period_s.max(1) * 2;
        for curve in Curve::ALL {
            let points = curve.points_mut(curves);
            *points = points.chunks(2).map(sum).collect();
        }
    }
}

fn sum(points: &[u64]) -> u64 {
    points.iter().fold(0, |sum, point| sum.saturating_add(*point))
}

/// Adds an amount that was used evenly throughout `span_ms`.
pub fn spread(curves: &mut UseCurves, curve: Curve, span_ms: Range<u64>, amount: u64) {
    let end = span_ms.end.clamp(1, LONGEST_SPAN_MS);
    let start = span_ms.start.min(end - 1);
    extend(curves, end);
    if amount == 0 {
        return;
    }
    let period = period_ms(curves);
    let points = curve.points_mut(curves);
    let indexes = start / period..end.div_ceil(period);
    points.resize(points.len().max(indexes.end as usize), 0);
    let used_by = |time: u64| match time.clamp(start, end) - start {
        0 => 0,
        whole if whole == end - start => amount,
        part => (u128::from(amount) * u128::from(part) / u128::from(end - start)) as u64,
    };
    for index in indexes {
        let point = &mut points[index as usize];
        *point = point.saturating_add(used_by((index + 1) * period) - used_by(index * period));
    }
}

/// Adds some of the curves of `more`, which began `offset_ms` later.
fn add(curves: &mut UseCurves, more: &UseCurves, which: &[Curve], offset_ms: u64) {
    extend(curves, offset_ms.saturating_add(more.span_ms));
    // Points that are finer than the result are summed first, which is much cheaper than spreading.
    let group = (period_ms(curves) / period_ms(more)).max(1);
    let length = period_ms(more) * group;
    let at = |index: u64| offset_ms.saturating_add((index * length).min(more.span_ms));
    for &curve in which {
        for (index, points) in (0..).zip(curve.points(more).chunks(group as usize)) {
            spread(curves, curve, at(index)..at(index + 1), sum(points));
        }
    }
}

/// Adds up the curves of one unit's nodes.
pub fn of_nodes<'a>(nodes: impl IntoIterator<Item = &'a UseCurves>) -> Option<UseCurves> {
    let mut nodes = nodes.into_iter();
    let mut all = nodes.next()?.clone();
    nodes.for_each(|more| add(&mut all, more, &Curve::ALL, 0));
    Some(all)
}

/// Adds the ended steps to the curves in the outcome of their job, which began at `started`.
pub fn add_steps(job: &mut Outcome, started: Time, steps: &[&StepView]) {
    // A job that lost its only node has no curves of its own.
    if job.curves.is_none() && steps.iter().flat_map(|it| &it.outcome).any(|it| it.curves.is_some())
    {
        job.curves = Some(Box::new(UseCurves { period_s: 1, ..UseCurves::default() }));
    }
    if let Some(curves) = &mut job.curves {
        steps.iter().for_each(|step| add_step(curves, started, step));
    }
}

/// A step that was too short for curves of its own is taken to have used its CPU time evenly, at its
/// peak of memory on each node.
fn add_step(job: &mut UseCurves, started: Time, step: &StepView) {
    let since_start = |time_ms: i64| Time(time_ms).since(started).as_millis() as u64;
    let Some((outcome, end_ms)) = step.outcome.as_ref().zip(step.end_ms) else { return };
    if let Some(curves) = &outcome.curves {
        add(job, curves, &Curve::OF_PROCESSES, since_start(step.start_ms));
    } else if let Some(usage) = outcome.usage {
        let span = since_start(step.start_ms)..since_start(end_ms);
        let nodes = step.allocated.map_or(1, |allocated| allocated.nodes);
        let memory = mib_seconds(usage.peak_memory_bytes.saturating_mul(nodes.into()), &span);
        spread(job, Curve::Cpu, span.clone(), usage.user_us.saturating_add(usage.system_us) / 1000);
        spread(job, Curve::Memory, span, memory);
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    fn empty(period_s: u32) -> UseCurves {
        UseCurves { period_s, ..UseCurves::default() }
    }

    #[test]
    fn a_long_run_keeps_its_shape_and_its_total_in_a_few_points() {
        let mut curves = empty(4);
        const DAY_MS: u64 = 86_400_000;
        for start in (0..30 * DAY_MS).step_by(30_000) {
            let cpus = if start < 15 * DAY_MS { 64 } else { 1 };
            spread(&mut curves, Curve::Cpu, start..start + 30_000, cpus * 30_000);
        }
        assert!(is_sound(&curves) && curves.encoded_len() < 256, "{curves:?}");
        assert_eq!(sum(&curves.cpu_ms), 65 * 15 * DAY_MS);
        let means = Vec::from_iter(Curve::Cpu.means(&curves).map(|(_, mean)| mean));
        assert_eq!((means[0], means[means.len() - 1]), (64_000, 1000));
    }

    #[test]
    fn a_sliver_at_the_end_makes_no_peak() {
        let mut curves = empty(4);
        spread(&mut curves, Curve::Memory, 0..8005, 16);
        assert_eq!(Vec::from_iter(Curve::Memory.means(&curves)), [(0..4000, 1), (4000..8005, 2)]);
    }

    #[test]
    fn nodes_add_up_whatever_their_periods() {
        let [mut fine, mut coarse] = [empty(1), empty(4)];
        spread(&mut fine, Curve::Gpu, 0..6000, 6000);
        spread(&mut coarse, Curve::Gpu, 0..10_000, 5000);
        assert_eq!(of_nodes([&coarse, &fine]).unwrap().gpu_ms, [6000, 4000, 1000]);
        let gpu_ms = of_nodes([&fine, &coarse]).unwrap().gpu_ms;
        assert_eq!(gpu_ms, [&[1500; 6][..], &[500; 4]].concat());
    }

    #[test]
    fn no_time_or_amount_takes_curves_out_of_their_bounds() {
        let mut curves = empty(1);
        for span in [0..0, 7..7, 0..u64::MAX, u64::MAX..u64::MAX] {
            spread(&mut curves, Curve::Memory, span, u64::MAX);
            let copy = curves.clone();
            add(&mut curves, &copy, &Curve::ALL, u64::MAX);
            assert!(is_sound(&curves), "{curves:?}");
        }
        assert!(!is_sound(&empty(0)) && !is_sound(&UseCurves { cpu_ms: vec![1], ..empty(1) }));
    }
}
