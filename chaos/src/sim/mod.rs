//! A whole cluster on one thread, with a clock, a network and disks that run on a seed.
//!
//! The log, the controllers, the core and the agents' decisions are the real ones. `link`, `agent`,
//! `machine` and `client` stand in for the code around them that does I/O.

mod agent;
mod campaign;
mod client;
mod ending;
mod faults;
mod lease;
mod link;
mod machine;
mod network;
mod server;
mod shelf;
mod site;
mod timeline;
mod workload;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

pub use campaign::{Campaign, campaign};
use fastrand::Rng;
pub use faults::{FAULTS, Fault};
use futures_util::FutureExt;
use machine::Machine;
pub use machine::Script;
use muster_core::state::FORMAT_VERSION;
use muster_proto::v1::Answer;
use muster_proto::v1::query::Subject;
use muster_slurm::units::Time;
pub use network::Place;
use network::Weather;
use server::Server;
pub use site::{CONTROLLERS, NODE_TIMEOUT, NODES, ROOT, config};
pub use timeline::Timeline;
use tokio::select;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};
pub use workload::{ACCOUNTS, job, named};

use crate::check::witness::Witness;
use crate::check::{Rule, Verdict, Violation};

/// The true time at which every run begins.
const EPOCH: Time = Time(1_800_000_000_000);
/// How long anything that is due may take.
const LONGEST_WAIT: Duration = Duration::from_mins(5);

/// How often each thing happened, by its name.
pub type Counts = BTreeMap<&'static str, u64>;

pub struct Sim {
    began: Instant,
    /// The format that the log is founded with.
    first_format: u32,
    rng: Mutex<Rng>,
    weather: Mutex<Weather>,
    servers: Vec<Mutex<Server>>,
    machines: Vec<Mutex<Machine>>,
    /// In log entries.
    checkpoint_interval: u64,
    witness: Mutex<Witness>,
    /// Who asked what, and the answer.
    memories: Mutex<Vec<(u32, Subject, Answer)>>,
    timeline: Mutex<Timeline>,
    counts: Mutex<Counts>,
    violation: SetOnce<Violation>,
}

/// How a run went.
#[derive(Debug, PartialEq)]
pub struct Report {
    pub seed: u64,
    pub violation: Option<Violation>,
    pub timeline: Timeline,
    pub counts: Counts,
    /// A hash of every byte on the controllers' disks.
    pub disks: blake3::Hash,
}

/// Runs a random workload under random faults. One seed in four begins in the last format, as a cluster
/// that is being upgraded does.
pub fn run(seed: u64) -> Report {
    direct_from(FORMAT_VERSION - u32::from(seed % 4 == 3), seed, async |sim| {
        tokio::join!(biased; sim.work(), sim.wreak_havoc());
        sim.top_up().await;
    })
}

/// Starts a cluster, plays a scenario on it, lets its work finish, and checks it throughout.
pub fn direct(seed: u64, scenario: impl AsyncFnOnce(&Arc<Sim>)) -> Report {
    direct_from(FORMAT_VERSION, seed, scenario)
}

fn direct_from(format: u32, seed: u64, scenario: impl AsyncFnOnce(&Arc<Sim>)) -> Report {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let runtime = runtime.expect("a runtime without I/O asks nothing of the system");
    let sim = runtime.block_on(async { Arc::new(Sim::new(seed, format)) });
    let story = async {
        sim.open().await;
        scenario(&sim).await;
        sim.finish().await;
    };
    blame_panics_on(Some(sim.clone()));
    runtime.block_on(async {
        select! {
            biased;
            _ = sim.violation.wait() => {}
            _ = AssertUnwindSafe(story).catch_unwind() => {}
        }
    });
    blame_panics_on(None);
    let report = sim.report(seed);
    drop(runtime);
    report
}

/// tokio swallows a task's panic, so a hook turns each into a violation of the run on its thread.
fn blame_panics_on(sim: Option<Arc<Sim>>) {
    thread_local!(static RUNNING: RefCell<Option<Arc<Sim>>> = const { RefCell::new(None) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| match RUNNING.with_borrow(Clone::clone) {
            Some(sim) => sim.judge(Err(Rule::KeepsRunning.broken(panic))),
            None => usual(panic),
        }));
    });
    RUNNING.set(sim);
}

impl Sim {
    fn new(seed: u64, first_format: u32) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            began: Instant::now(),
            first_format,
            weather: Mutex::default(),
            servers: (0..CONTROLLERS.len()).map(|it| Server::new(it, &mut rng).into()).collect(),
            machines: NODES.iter().map(|_| Mutex::default()).collect(),
            checkpoint_interval: 16 << rng.u32(0..4),
            witness: Mutex::default(),
            memories: Mutex::default(),
            timeline: Mutex::default(),
            counts: Mutex::default(),
            violation: SetOnce::new(),
            rng: rng.into(),
        }
    }

    async fn open(self: &Arc<Self>) {
        (0..CONTROLLERS.len()).for_each(|index| self.serve(index));
        (0..NODES.len()).for_each(|node| self.start_agent(node));
        self.configure().await;
        self.enrol().await;
    }

    /// Also lets go of the processes, each of which holds the simulation.
    fn report(&self, seed: u64) -> Report {
        let mut disks = blake3::Hasher::new();
        for server in &self.servers {
            let mut server = lock(server);
            server.kill();
            server.hash_disk(&mut disks);
        }
        self.machines.iter().for_each(|machine| lock(machine).kill_agent());
        Report {
            seed,
            violation: self.violation.get().cloned(),
            timeline: std::mem::take(&mut lock(&self.timeline)),
            counts: lock(&self.counts).clone(),
            disks: disks.finalize(),
        }
    }

    /// The true time, which hosts' clocks may be off from.
    pub fn now(&self) -> Time {
        EPOCH + self.began.elapsed()
    }

    pub fn witness(&self) -> MutexGuard<'_, Witness> {
        lock(&self.witness)
    }

    /// Whether the timeline has these words.
    pub fn has_said(&self, words: &str) -> bool {
        lock(&self.timeline).lines().iter().any(|line| line.contains(words))
    }

    pub fn counted(&self, what: &str) -> u64 {
        lock(&self.counts).get(what).copied().unwrap_or(0)
    }

    /// Waits for something that is due. If it never comes, the run ends.
    pub async fn until(&self, what: &str, holds: impl Fn() -> bool) {
        let began = Instant::now();
        while !holds() {
            if began.elapsed() > LONGEST_WAIT {
                self.judge(Err(Rule::Progress.broken(format!("it never happens that {what}"))));
            }
            sleep(Duration::from_millis(20).max(began.elapsed() / 16)).await;
        }
    }

    /// The first violation ends the run.
    fn judge(&self, verdict: Verdict) {
        if let Err(violation) = verdict {
            let _ = self.violation.set(violation);
        }
    }

    fn note(&self, who: &str, what: impl Into<String>) {
        lock(&self.timeline).add(self.began.elapsed(), who, what.into());
    }

    fn count(&self, what: &'static str, times: u64) {
        *lock(&self.counts).entry(what).or_default() += times;
    }

    /// A generator of its own, so that no lock is held while it is used.
    fn rng(&self) -> Rng {
        lock(&self.rng).fork()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn pick<T: Clone>(rng: &mut Rng, among: &[T]) -> T {
    among[rng.usize(..among.len())].clone()
}

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}
