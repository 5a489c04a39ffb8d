//! Runs a recorded workload through the scheduler again, under the same configuration or another.
//!
//! A [`Recorder`] or a [`Trace`] makes a [`Workload`]. [`rerun`] gives its [`Schedule`], whose [`Figures`]
//! can be set beside those of the one that happened.

mod figures;
mod record;
mod rerun;
mod trace;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

pub use figures::{Figures, Schedule, Waits};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Hold, JobSpec, JobState, User};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};
pub use record::Recorder;
pub use rerun::{Rerun, rerun};
pub use trace::Trace;

use crate::state::Job;

/// The submissions that one workload may have.
pub const MOST_JOBS: usize = 5_000_000;

/// A job by the id that it was submitted under, and its index if that was an array.
type Task = (JobId, u32);

/// What came from outside the scheduler, and what the scheduler made of it.
#[derive(Default)]
pub struct Workload {
    /// In order.
    inputs: Vec<(Time, Input)>,
    /// How each attempt went, except those that the scheduler itself sent back to the queue.
    stints: BTreeMap<Task, VecDeque<Stint>>,
    displacements: BTreeMap<Task, Vec<Displaced>>,
    /// When a plan started or displaced a job.
    plans: BTreeSet<Time>,
    /// The nodes that take no job until they have registered.
    nodes: BTreeSet<String>,
    pub submissions: usize,
    /// From the first submission to the end of the record.
    pub span: Option<(Time, Time)>,
    pub happened: Schedule,
}

enum Input {
    Submit(JobId, User, Box<JobSpec>),
    /// To some tasks of an array, or a whole job.
    Change(JobId, Option<TaskSet>, Change),
    /// What does not depend on any job.
    Fact(Box<Kind>),
}

enum Change {
    Split,
    Hold(Hold),
    Throttle(u32),
    /// With whether the dependency is new.
    Update(Box<JobSpec>, bool),
    Cancel,
    Revive,
}

#[derive(Clone)]
struct Stint {
    /// From when until when it kept its resources.
    span: Range<Time>,
    /// For how long before that end it was known to be stopping.
    notice: Option<Duration>,
    state: JobState,
    requeue: bool,
}

/// An attempt that had to make way.
#[derive(Clone, Copy)]
struct Displaced {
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
        self.inputs.push((time, Input::Submit(id, owner, Box::new(spec))));
        self.submissions += 1;
        let (first, last) = self.span.unwrap_or((time, time));
        self.span = Some((first.min(time), last.max(time)));
    }

    fn reach(&mut self, time: Time) {
        self.span.iter_mut().for_each(|(_, last)| *last = time.max(*last));
    }
}
