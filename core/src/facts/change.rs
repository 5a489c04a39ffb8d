//! What the fold reports after each event, so that the indexes can follow the facts.

use std::sync::Arc;

use muster_slurm::units::JobId;

use super::records::job::Job;

/// What one event or a batch's time changed, as far as any index depends on it. The facts already
/// include the change.
pub enum FactsChange {
    /// The event changed nothing that is indexed.
    Unindexed,
    /// A batch began, so time may have passed.
    Clock,
    /// The configuration, the tree of accounts or the flags of a QOS changed, which may bear on every job.
    Rules,
    /// A partition's state, priority or rules of access changed. Every job stays in its queue.
    PartitionPolicy,
    /// The same, and the `MinNodes`, `MaxNodes` or `MaxTime` of the partition with this index changed.
    PartitionLimits(usize),
    /// The node with this name left service or returned to it, or its reason changed.
    Outage(String),
    /// The power state of the nodes with these names changed.
    Power(Vec<String>),
    /// The reservation with this name was made, changed or deleted.
    Reservation(String),
    Submitted(Arc<Job>),
    /// A job that had ended is pending again.
    Revived(Arc<Job>),
    /// A live job changed, and neither started nor ended.
    Revised {
        old: Arc<Job>,
        new: Arc<Job>,
    },
    Started {
        old: Arc<Job>,
        new: Arc<Job>,
    },
    /// An attempt ended. `next` is the job's next attempt, if the job was requeued.
    Ended {
        old: Arc<Job>,
        next: Option<Arc<Job>>,
    },
    /// Some tasks of the pending job `old` became the job `split_off`, and `rest` keeps the others.
    Split {
        old: Arc<Job>,
        rest: Arc<Job>,
        split_off: Arc<Job>,
    },
    /// An array's throttle was set. `is_switched` is true if it was turned on or off.
    Throttle {
        array: JobId,
        is_switched: bool,
    },
    /// A job passed a moment that it wanted mail about.
    Milestone(JobId),
}
