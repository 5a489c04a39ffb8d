//! The most memory that a job used on one node, from the peaks of its steps.

use std::collections::BTreeMap;

use muster_slurm::syntax::hostlist;

use crate::views::job::DisplayedJob;
use crate::views::step::DisplayedStep;

/// Steps that overlapped on a node are assumed to have peaked together, up to the memory that the
/// job held there. The script is not added to the steps, since it mostly waits while they run.
pub fn peak_bytes(job: &DisplayedJob) -> u64 {
    highest(job, 0)
}

/// As [`peak_bytes`], if the script held its own peak all the while that its steps ran.
pub fn peak_bytes_with_script(job: &DisplayedJob) -> u64 {
    highest(job, DisplayedStep::all(*job).find(|step| step.view.is_none()).map_or(0, on_one_node))
}

/// `beside_steps` is added to the steps on the job's first node.
fn highest(job: &DisplayedJob, beside_steps: u64) -> u64 {
    let mut changes = BTreeMap::<String, Vec<(i64, i128)>>::new();
    for step in DisplayedStep::all(*job) {
        let Some(view) = step.view else { continue };
        let Some(end_ms) = view.end_ms else { continue };
        let bytes = i128::from(on_one_node(step));
        for node in hostlist::expand(&view.nodes).unwrap_or_default() {
            changes.entry(node).or_default().extend([(view.start_ms, bytes), (end_ms, -bytes)]);
        }
    }
    let together = job.shares().iter().enumerate().filter_map(|(place, share)| {
        let beside = if place == 0 { beside_steps } else { 0 };
        let sum = highest_sum(changes.remove(&share.node)?).saturating_add(beside);
        Some(match share.memory_mib {
            0 => sum,
            held => sum.min(held.saturating_mul(1 << 20)),
        })
    });
    together.chain(DisplayedStep::all(*job).map(on_one_node)).max().unwrap_or(0)
}

/// The highest running total. Each change is a time and an amount, and at equal times a decrease
/// comes first.
fn highest_sum(mut changes: Vec<(i64, i128)>) -> u64 {
    changes.sort_unstable();
    let mut sum = 0;
    let mut highest = 0;
    for (_, change) in changes {
        sum += change;
        highest = sum.max(highest);
    }
    highest.try_into().unwrap_or(u64::MAX)
}

/// A step's peak on one node. Slurm measures tasks and not nodes, so an imported step is assumed to
/// be spread evenly over its nodes.
fn on_one_node(step: DisplayedStep) -> u64 {
    let usage = step.usage().unwrap_or_default();
    let imported = usage.resident.filter(|_| step.job.view.imported);
    let mean = imported.and_then(|resident| resident.total_bytes.checked_div(step.tres().nodes));
    usage.peak_memory_bytes.max(mean.unwrap_or(0))
}
