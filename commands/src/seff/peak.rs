//! The most memory that a job used on one node, from the peaks of its steps.

use std::collections::BTreeMap;

use muster_slurm::syntax::hostlist;

use crate::views::job::Job;
use crate::views::step::Step;

/// Steps that ran side by side on a node are taken to have peaked at once, within what the job held there.
/// The script is not added to them, since it mostly waits while they run.
pub fn peak_bytes(job: &Job) -> u64 {
    let mut changes = BTreeMap::<String, Vec<(i64, i128)>>::new();
    for step in Step::all(*job) {
        let Some(view) = step.view else { continue };
        let Some(end_ms) = view.end_ms else { continue };
        let bytes = i128::from(on_one_node(step));
        for node in hostlist::expand(&view.nodes).unwrap_or_default() {
            changes.entry(node).or_default().extend([(view.start_ms, bytes), (end_ms, -bytes)]);
        }
    }
    let together = job.shares().iter().filter_map(|share| {
        let sum = highest_sum(changes.remove(&share.node)?);
        Some(match share.memory_mib {
            0 => sum,
            held => sum.min(held.saturating_mul(1 << 20)),
        })
    });
    together.chain(Step::all(*job).map(on_one_node)).max().unwrap_or(0)
}

/// Each change is a time and an amount. At one time, what ends comes before what starts.
fn highest_sum(mut changes: Vec<(i64, i128)>) -> u64 {
    changes.sort_unstable();
    let (mut sum, mut highest) = (0, 0);
    for (_, change) in changes {
        sum += change;
        highest = sum.max(highest);
    }
    highest.try_into().unwrap_or(u64::MAX)
}

/// Slurm measures tasks and not nodes, so an imported step's are taken to have been even over its nodes.
fn on_one_node(step: Step) -> u64 {
    let usage = step.usage().unwrap_or_default();
    let imported = usage.resident.filter(|_| step.job.view.imported);
    let mean = imported.and_then(|resident| resident.total_bytes.checked_div(step.tres().nodes));
    usage.peak_memory_bytes.max(mean.unwrap_or(0))
}
