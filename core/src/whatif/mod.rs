//! Runs a recorded workload through the scheduler again, under the same configuration or another.
//!
//! A [`WorkloadRecorder`] or a [`SwfTrace`] makes a [`Workload`]. [`rerun`] gives its [`ClusterSchedule`], whose [`ScheduleMetrics`]
//! can be set beside those of the one that happened.

mod metrics;
mod record;
mod rerun;
mod restoration;
mod trace;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub use metrics::{ClusterSchedule, ScheduleMetrics, WaitTimes};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Hold, JobSpec, JobState, NodeLoss, User};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};
pub use record::WorkloadRecorder;
pub use rerun::{RerunResult, rerun};
pub use trace::SwfTrace;

use crate::facts::Job;

/// The most submissions that one workload may have.
pub const MOST_JOBS: usize = 5_000_000;

/// A job by the id that it was submitted under, and its index if that was an array.
type RecordedTaskId = (JobId, u32);

/// The inputs that came from outside the scheduler, and the schedule that really resulted.
#[derive(Default)]
pub struct Workload {
    /// Sorted by time.
    inputs: Vec<(Time, WorkloadInput)>,
    /// How each attempt went, except the attempts that were preempted and requeued.
    recorded_runs: BTreeMap<RecordedTaskId, VecDeque<RecordedRun>>,
    preemptions: BTreeMap<RecordedTaskId, Vec<RecordedPreemption>>,
    /// The times at which a plan started or preempted a job.
    plans: BTreeSet<Time>,
    /// The nodes that take no job until they have registered.
    nodes: BTreeSet<String>,
    pub submissions: usize,
    /// From the first submission to the end of the record.
    pub span: Option<(Time, Time)>,
    pub happened: ClusterSchedule,
}

enum WorkloadInput {
    Submit(JobId, User, Box<JobSpec>),
    /// A change to some tasks of an array, or to a whole job.
    Change(JobId, Option<TaskSet>, RecordedChange),
    /// An event that does not depend on any job.
    Fact(Box<Kind>),
}

enum RecordedChange {
    Split,
    Hold(Hold),
    Throttle(u32),
    /// The flag says whether the dependency is new.
    Update(Box<JobSpec>, bool),
    Cancel,
    Revive,
    /// The job's cancellation is undone.
    Restore,
}

#[derive(Clone)]
struct RecordedRun {
    /// The time for which the attempt held its resources.
    span: Range<Time>,
    /// How long before its end the attempt began to stop.
    notice: Option<Duration>,
    state: JobState,
    requeue: bool,
    /// The losses of nodes that the attempt outlived.
    losses: Vec<Arc<NodeLoss>>,
    /// Whether the next attempt was expedited.
    expedites: bool,
}

/// An attempt that was preempted.
#[derive(Clone, Copy)]
struct RecordedPreemption {
    started: Time,
    told_to_stop: Time,
    ended: Time,
}

/// Two moments that are no further apart count as the same.
const TOLERANCE: Duration = Duration::from_secs(1);

fn coincide(a: Time, b: Time) -> bool {
    a.since(b).max(b.since(a)) <= TOLERANCE
}

fn index(job: &Job) -> u32 {
    job.part.as_ref().and_then(|part| part.tasks.first()).unwrap_or(0)
}

impl Workload {
    fn submit(&mut self, time: Time, id: JobId, owner: User, spec: JobSpec) {
        self.inputs.push((time, WorkloadInput::Submit(id, owner, Box::new(spec))));
        self.submissions += 1;
        let (first, last) = self.span.unwrap_or((time, time));
        self.span = Some((first.min(time), last.max(time)));
    }

    fn reach(&mut self, time: Time) {
        self.span.iter_mut().for_each(|(_, last)| *last = time.max(*last));
    }
}
