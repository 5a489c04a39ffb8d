//! A step's resident memory, as `MaxRSS`, `AveRSS` and the fields beside them show it.

use muster_proto::v1::Usage;

use crate::views::step::DisplayedStep;

#[derive(Clone, Copy)]
pub struct ResidentMemory {
    /// The peak of the largest task.
    pub max_bytes: u64,
    pub max_rank: Option<u32>,
    /// An index among the step's nodes.
    pub max_node: Option<u32>,
    /// The sum over all of the `tasks`.
    pub total_bytes: Option<u64>,
    pub tasks: u32,
}

impl ResidentMemory {
    /// Gives `None` until the step has ended.
    pub fn of_step(step: DisplayedStep) -> Option<Self> {
        let rss = Self::of(step.usage()?, step.tasks(), step.sole_node().is_some());
        if !step.job.view.imported {
            return Some(rss);
        }
        // Slurm records no memory for a step that ended before its first sample. An imported figure
        // is that of one task.
        let is_sampled = step.usage()?.resident.is_some();
        let is_whole = step.tasks() == 1 || is_sampled;
        let total_bytes = rss.total_bytes.filter(|_| is_whole);
        (rss.max_bytes > 0 || is_sampled).then_some(Self { total_bytes, ..rss })
    }

    /// If tasks were not measured separately, the joint peak of a node's tasks stands for the
    /// largest task's.
    pub fn of(usage: Usage, tasks: u32, is_one_node: bool) -> Self {
        match usage.resident {
            Some(resident) => Self {
                max_bytes: resident.max_bytes,
                max_rank: Some(resident.max_rank),
                max_node: Some(resident.max_node),
                total_bytes: Some(resident.total_bytes),
                tasks: resident.tasks,
            },
            None => Self {
                max_bytes: usage.peak_memory_bytes,
                max_rank: (tasks == 1).then_some(0),
                max_node: is_one_node.then_some(0),
                total_bytes: is_one_node.then_some(usage.peak_memory_bytes),
                tasks,
            },
        }
    }

    /// Combines the figures of two nodes. Both must have the whole step's number of tasks.
    pub(crate) fn and(self, other: Self) -> Self {
        let largest = if other.max_bytes > self.max_bytes { other } else { self };
        let totals = self.total_bytes.zip(other.total_bytes);
        Self { total_bytes: totals.map(|(a, b)| a.saturating_add(b)), ..largest }
    }

    pub fn mean_bytes(self) -> Option<u64> {
        self.total_bytes?.checked_div(self.tasks.into())
    }
}
