//! What the leader's loop is doing, where other threads can see it if the loop is stuck.

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use muster_core::focus::Focus;
use muster_proto::v1::Stall;
use muster_slurm::cost::{Cost, Gauge};
use muster_slurm::units::{JobId, RequestId, Uid};
use tokio::time::Instant;

use crate::guard::contain;
use crate::replica::lock;

/// No task within the limits takes a fifth of this.
const STUCK: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub enum Task {
    Request {
        call: &'static str,
        user: Uid,
        id: Bytes,
    },
    Node(String),
    Errand,
    /// With the timers.
    Scheduler,
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Request { call, user, id } => {
                let id = hex::encode(&id[..id.len().min(size_of::<RequestId>())]);
                write!(f, "{call} request {id} of uid {}", user.0)
            }
            Self::Node(node) => write!(f, "a report of {node}"),
            Self::Errand => f.write_str("the leader's own upkeep"),
            Self::Scheduler => f.write_str("the scheduler"),
        }
    }
}

#[derive(Default)]
pub struct Activity {
    current: Mutex<Option<(Instant, Task)>>,
    focus: Focus,
}

impl Activity {
    /// Gives what the work cost or, if it panicked, the job that it was on.
    pub fn run<T>(
        &self,
        task: &Task,
        work: impl FnOnce() -> T,
    ) -> Result<(T, Cost), Option<JobId>> {
        self.focus.begin();
        *lock(&self.current) = Some((Instant::now(), task.clone()));
        let gauge = Gauge::start();
        let result = contain(work);
        *lock(&self.current) = None;
        Focus::end();
        result.map(|result| (result, gauge.read())).map_err(|_| self.focus.job())
    }

    pub fn stall(&self) -> Option<Stall> {
        let (since, task) = lock(&self.current).clone().filter(|it| it.0.elapsed() >= STUCK)?;
        let (lasted_ms, job) = (since.elapsed().as_millis() as u64, self.focus.job());
        Some(Stall { lasted_ms, activity: task.to_string(), job: job.unwrap_or_default().0 })
    }
}
