//! A simulated process: tasks that share one seed, and that pause and die together.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::task::{AbortHandle, JoinHandle};
use tokio::time::{Instant, sleep};

use crate::{Runtime, lock};

tokio::task_local! {
    static CURRENT: SimulatedProcess;
    /// The time that the blocking work now running has spent on slow disks.
    static SPENT: Cell<Duration>;
}

/// One run of a simulated process. After a crash, make a new value.
#[derive(Clone)]
pub struct SimulatedProcess(Arc<Mutex<ProcessState>>);

struct ProcessState {
    rng: SmallRng,
    tasks: Vec<AbortHandle>,
    crashed: bool,
    /// When the slowest disk work that the process has begun ends.
    busy_until: Option<Instant>,
    /// While paused, the tasks that would have run.
    held: Option<Vec<Waker>>,
}

impl SimulatedProcess {
    pub fn new(seed: u64) -> Self {
        let life = ProcessState {
            rng: SmallRng::seed_from_u64(seed),
            tasks: Vec::new(),
            crashed: false,
            busy_until: None,
            held: None,
        };
        Self(Arc::new(Mutex::new(life)))
    }

    /// Runs a task in this process. Tasks that it spawns through [`SimulatedRuntime`] run in this process
    /// too.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let host = self.clone();
        let mut task = Box::pin(CURRENT.scope(self.clone(), task));
        let handle = tokio::spawn(poll_fn(move |context| {
            if let Some(held) = &mut lock(&host.0).held {
                held.push(context.waker().clone());
                return Poll::Pending;
            }
            task.as_mut().poll(context)
        }));
        let mut life = lock(&self.0);
        if life.crashed {
            handle.abort();
        }
        life.tasks.retain(|task| !task.is_finished());
        life.tasks.push(handle.abort_handle());
        handle
    }

    /// Whether the process is still waiting for work on a slow disk.
    pub fn awaits_disk(&self) -> bool {
        lock(&self.0).busy_until >= Some(Instant::now())
    }

    /// Acts like `kill -9`: no task of this process runs again. For a power cut, also
    /// [crash](crate::MemoryDisk::crash) its disk.
    pub fn crash(&self) {
        let mut life = lock(&self.0);
        life.crashed = true;
        life.tasks.drain(..).for_each(|task| task.abort());
    }

    /// Acts like SIGSTOP: no task runs, while time goes on.
    pub fn pause(&self) {
        lock(&self.0).held.get_or_insert_default();
    }

    pub fn resume(&self) {
        let held = lock(&self.0).held.take();
        held.into_iter().flatten().for_each(Waker::wake);
    }
}

/// Adds simulated time to the blocking work that is running. Outside such work the call does
/// nothing.
pub fn spend(time: Duration) {
    SPENT.try_with(|spent| spent.set(spent.get() + time)).ok();
}

/// The runtime of whichever [`SimulatedProcess`] the calling task is on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SimulatedRuntime;

impl Runtime for SimulatedRuntime {
    fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        CURRENT.get().spawn(task)
    }

    /// Waits for up to two ticks of tokio's timer, runs the work in place, and then sleeps for the
    /// time that the work passed to [`spend`].
    fn blocking<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> BoxFuture<'static, io::Result<T>> {
        Box::pin(async {
            let ticks = CURRENT.try_with(|host| lock(&host.0).rng.random_range(0..=2)).unwrap_or(0);
            sleep(Duration::from_millis(ticks)).await;
            let (result, spent) =
                SPENT.sync_scope(Cell::default(), || (work(), SPENT.with(Cell::get)));
            if !spent.is_zero() {
                let _ = CURRENT.try_with(|host| {
                    let mut life = lock(&host.0);
                    life.busy_until = life.busy_until.max(Some(Instant::now() + spent));
                });
                sleep(spent).await;
            }
            Ok(result)
        })
    }

    fn random() -> u64 {
        CURRENT.with(|host| lock(&host.0).rng.random())
    }
}
