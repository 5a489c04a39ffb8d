//! A whole cluster on one thread, with a clock, a network and disks that run on a seed.
//!
//! The log, the controllers, the core, the agents' decisions and their search for the leader are the real
//! ones. `link` is the transport under that search. `agent`, `machine` and `client` stand in for the code
//! that does I/O.

mod agent;
mod campaign;
mod client;
mod ending;
mod faults;
mod gpus;
mod history_store;
mod lease;
mod link;
mod machine;
mod network;
mod programs;
mod server;
mod site;
mod timeline;
mod workload;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

pub use campaign::{SeedCampaign, campaign};
use fastrand::Rng;
pub use faults::{FAULTS, Fault};
use futures_util::FutureExt;
pub use machine::Script;
use machine::SimulatedMachine;
use muster_core::facts::FORMAT_VERSION;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Config};
use muster_slurm::units::Time;
use network::NetworkFaults;
use server::ControllerHost;
pub use site::{CONTROLLERS, NODE_TIMEOUT, NODES, ROOT, SimHost, config};
pub use timeline::Timeline;
use tokio::select;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};
pub use workload::{ACCOUNTS, import, job, named};

use crate::check::checker::ClusterChecker;
use crate::check::{Rule, RuleResult, Violation};

/// The true time at which every run begins.
const EPOCH: Time = Time(1_800_000_000_000);
/// How long anything that is due may take.
const LONGEST_WAIT: Duration = Duration::from_mins(5);

/// How often each thing happened, by its name.
pub type SimCounts = BTreeMap<&'static str, u64>;

/// One simulated cluster, with its checker.
///
/// [`run`] plays a random workload on it, and [`run_scenario`] plays a given one. Both start the
/// cluster, let its jobs finish afterwards, and return a [`SimReport`]. The same seed always gives the
/// same run.
pub struct Sim {
    began: Instant,
    /// The format that the log is founded with.
    first_format: u32,
    /// The configuration that the run begins and ends with.
    config: Arc<Config>,
    rng: Mutex<Rng>,
    network_faults: Mutex<NetworkFaults>,
    servers: Vec<Mutex<ControllerHost>>,
    machines: Vec<Mutex<SimulatedMachine>>,
    /// The number of log entries between checkpoints.
    checkpoint_interval: u64,
    checker: Mutex<ClusterChecker>,
    /// Earlier queries, each with its uid and its answer, to be repeated as of their moments.
    memories: Mutex<Vec<(u32, Subject, Answer)>>,
    timeline: Mutex<Timeline>,
    counts: Mutex<SimCounts>,
    violation: SetOnce<Violation>,
}

/// How a run went.
#[derive(Debug, PartialEq)]
pub struct SimReport {
    pub seed: u64,
    pub violation: Option<Violation>,
    pub timeline: Timeline,
    pub counts: SimCounts,
    /// A hash of every byte on the controllers' disks.
    pub disks: blake3::Hash,
}

/// Runs a random workload under random faults. One seed in four begins in the previous log format, as a
/// cluster that is being upgraded does. Another one in four saves power.
pub fn run(seed: u64) -> SimReport {
    let is_upgraded = seed % 4 == 3;
    let config = site::varied_config(&mut Rng::with_seed(!seed), is_upgraded, seed % 4 == 1);
    run_on_site(FORMAT_VERSION - u32::from(is_upgraded), config, seed, async |sim| {
        sim.import_first_job().await;
        tokio::join!(biased; sim.work(), sim.inject_random_faults(), sim.rewrite_the_past());
        sim.top_up().await;
    })
}

/// Starts a cluster, plays a scenario on it, lets its work finish, and checks it throughout.
pub fn run_scenario(seed: u64, scenario: impl AsyncFnOnce(&Arc<Sim>)) -> SimReport {
    run_on_site(FORMAT_VERSION, config(), seed, scenario)
}

fn run_on_site(
    format: u32,
    config: Config,
    seed: u64,
    scenario: impl AsyncFnOnce(&Arc<Sim>),
) -> SimReport {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let runtime = runtime.expect("a runtime without I/O asks nothing of the system");
    let sim = runtime.block_on(async { Arc::new(Sim::new(seed, format, config)) });
    let whole_run = async {
        sim.open().await;
        scenario(&sim).await;
        sim.finish().await;
    };
    blame_panics_on(Some(sim.clone()));
    runtime.block_on(async {
        select! {
            biased;
            _ = sim.violation.wait() => {}
            _ = AssertUnwindSafe(whole_run).catch_unwind() => {}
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
    fn new(seed: u64, first_format: u32, config: Config) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            began: Instant::now(),
            first_format,
            config: config.into(),
            network_faults: Mutex::default(),
            servers: (0..CONTROLLERS.len())
                .map(|it| ControllerHost::new(it, &mut rng).into())
                .collect(),
            machines: NODES.iter().map(|_| Mutex::default()).collect(),
            checkpoint_interval: 16 << rng.u32(0..4),
            checker: Mutex::default(),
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
        self.load_accounts().await;
    }

    /// Makes the report. It also kills the processes, since each holds a reference to the simulation.
    fn report(&self, seed: u64) -> SimReport {
        let mut disks = blake3::Hasher::new();
        for server in &self.servers {
            let mut server = lock(server);
            server.kill();
            server.hash_disk(&mut disks);
        }
        self.machines.iter().for_each(|machine| lock(machine).kill_agent());
        SimReport {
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

    pub fn checker(&self) -> MutexGuard<'_, ClusterChecker> {
        lock(&self.checker)
    }

    /// Whether the timeline has these words.
    pub fn has_said(&self, words: &str) -> bool {
        lock(&self.timeline).lines().iter().any(|line| line.contains(words))
    }

    pub fn counted(&self, what: &str) -> u64 {
        lock(&self.counts).get(what).copied().unwrap_or(0)
    }

    /// Waits until `holds` is true. If that takes too long, the run ends with a violation.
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
    fn judge(&self, result: RuleResult) {
        if let Err(violation) = result {
            let _ = self.violation.set(violation);
        }
    }

    fn note(&self, who: &str, what: impl Into<String>) {
        lock(&self.timeline).add(self.began.elapsed(), who, what.into());
    }

    fn count(&self, what: &'static str, times: u64) {
        *lock(&self.counts).entry(what).or_default() += times;
    }

    /// Forks the random generator, so that the caller holds no lock while using it.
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
