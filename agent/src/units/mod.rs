//! Manages the node's units: starts their supervisors, adopts those of an earlier agent, and
//! collects their outcomes.

mod follow;
mod fork_server;
pub mod gpu_errors;
pub mod health;
mod launch;
mod owner_groups;
pub mod stages;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use muster_proto::v1::{Launch, Outcome, SignalOrder, Stop, Terms, outcome, stop};
use muster_slurm::units::Unit;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinHandle;
use tracing::{info, warn};

use self::follow::{OrderReceiver, follow_supervisor};
use self::fork_server::ForkServer;
use self::launch::launch_supervisor;
use self::stages::{UnitStage, UnitStages};
use crate::blocking::blocking;
use crate::cgroup::{CgroupRoots, CgroupTree};
use crate::gpu::GpuMonitor;
use crate::hardware::{NodeHardware, node_name};
use crate::machine;
use crate::machine::topology::{SYSFS, Topology};
use crate::node::RecoveredSpool;
use crate::spool::Spool;
use crate::supervisor::{SupervisorOrder, UnitAssignment, lost_to_shutdown};

const END_ALL_LIMIT: Duration = Duration::from_secs(120);
/// Limits concurrent removals, because freeing blocks is slow on some disks, and jobs are started
/// from the same pool of threads.
static REMOVALS: Semaphore = Semaphore::const_new(4);

/// Owns the spool and the node's supervisors.
///
/// `recover` adopts the units of an earlier agent. After that, `start` launches a unit, `stop`,
/// `signal` and `set_terms` send it orders, and `ended` yields its outcome. Call `remove` once the
/// leader has committed that outcome.
pub struct UnitManager {
    spool: Spool,
    roots: Arc<CgroupRoots>,
    forks: Arc<ForkServer>,
    pub stages: UnitStages,
    pub hardware: NodeHardware,
    /// The fields that all assignments share, which are all but the launch, the GPUs and the groups.
    template: UnitAssignment,
    running: BTreeMap<Unit, mpsc::UnboundedSender<SupervisorOrder>>,
    /// Folder removals in progress. A new unit with the same id waits for the removal.
    removals: BTreeMap<Unit, JoinHandle<()>>,
    end: mpsc::UnboundedSender<(Unit, Outcome)>,
    ends: mpsc::UnboundedReceiver<(Unit, Outcome)>,
}

impl UnitManager {
    /// Prepares cgroups for `node`, and takes over the units in its spool.
    pub fn recover(
        spool: Spool,
        node: &str,
        address: String,
        slurm_conf: Option<PathBuf>,
        cgroup: Option<&str>,
    ) -> anyhow::Result<(Self, RecoveredSpool)> {
        let mut cgroups =
            CgroupTree::create_below_own(&format!("muster-{node}-{}", spool.id()), cgroup);
        let topology = cgroups.survey(SYSFS.as_ref());
        let mut hardware =
            NodeHardware::new(topology, GpuMonitor::closed(), cgroups.can_deny_devices());
        hardware.unenforced = cgroups.unenforced().inspect(|gap| warn!("{gap}"));
        let list = spool.cgroup_list();
        let roots = CgroupRoots::extend(&list, &cgroups, spool.units()?.is_empty())
            .with_context(|| list.display().to_string())?;
        let template = UnitAssignment {
            launch: Launch::default(),
            node: node.into(),
            slurm_conf: slurm_conf.map(|path| path.into_os_string().into_vec()),
            cgroups,
            gpu_filter: None,
            gpus: Vec::new(),
            owner_groups: None,
        };
        let mut units = Self::new(spool, roots, hardware, template);
        let recovered = RecoveredSpool {
            incarnation: [machine::boot_id()?, units.spool.id().into()].join(&b' ').into(),
            boot: machine::boot_time(),
            address,
            term: units.spool.term().context("cannot read the spool's term")?,
            units: units.take_over().context("cannot read the spool")?,
        };
        Ok((units, recovered))
    }

    fn new(
        spool: Spool,
        roots: CgroupRoots,
        hardware: NodeHardware,
        template: UnitAssignment,
    ) -> Self {
        let (end, ends) = mpsc::unbounded_channel();
        let stages = UnitStages::new(spool.path());
        let roots = roots.into();
        let running = BTreeMap::new();
        let removals = BTreeMap::new();
        let forks = Arc::default();
        Self { spool, roots, forks, stages, hardware, template, running, removals, end, ends }
    }

    fn take_over(&mut self) -> io::Result<BTreeMap<Unit, Option<Outcome>>> {
        let mut units = BTreeMap::new();
        for unit in self.spool.units()? {
            let folder = self.spool.folder(unit);
            // The FIFO is checked first, because nothing else in the folder changes once the
            // supervisor is gone.
            let fifo = folder.connect()?;
            if let Some(outcome) = folder.outcome()?.filter(|_| fifo.is_none()) {
                units.insert(unit, Some(outcome));
                self.stages.set(unit, UnitStage::Ended);
            } else if fifo.is_some() || folder.has_begun()? {
                units.insert(unit, None);
                self.stages.set(unit, UnitStage::Started);
                let roots = self.roots.clone();
                let gpus = self.hardware.gpus.clone();
                self.track(unit, |orders| {
                    follow_supervisor(unit, folder, fifo, orders, roots, gpus)
                });
            } else {
                // The last agent died while it launched this unit. The unit is left out of `Hello`,
                // so the leader launches it again.
                folder.remove()?;
            }
        }
        Ok(units)
    }

    fn track<F>(&mut self, unit: Unit, run: impl FnOnce(OrderReceiver) -> F)
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let (sender, orders) = mpsc::unbounded_channel();
        self.running.insert(unit, sender);
        let run = run(orders);
        let end = self.end.clone();
        let stages = self.stages.clone();
        tokio::spawn(async move {
            let outcome = run.await;
            stages.set(unit, UnitStage::Ended);
            end.send((unit, outcome)).is_ok()
        });
    }

    pub fn start(&mut self, unit: Unit, launch: Launch) {
        let node = node_name(launch.site.as_ref(), &self.template.node).to_owned();
        let assignment = UnitAssignment { launch, node, ..self.template.clone() };
        let folder = self.spool.folder(unit);
        let roots = self.roots.clone();
        let forks = self.forks.clone();
        let stages = self.stages.clone();
        let gpus = self.hardware.gpus.clone();
        stages.set(unit, UnitStage::Starting);
        info!(
            job = unit.attempt.job.0,
            attempt = unit.attempt.number,
            step = step(unit),
            "starting"
        );
        let removal = self.removals.remove(&unit);
        self.track(unit, |orders| async move {
            if let Some(removal) = removal {
                let _ = removal.await;
            }
            if unit.step.is_some() {
                // A step's supervisor begins by calling the job's supervisor.
                stages.wait_while_starting(unit.attempt.into()).await;
            }
            match launch_supervisor(unit, folder.clone(), assignment, &gpus, forks).await {
                Ok(fifo) => {
                    stages.set(unit, UnitStage::Started);
                    follow_supervisor(unit, folder, Some(fifo), orders, roots, gpus).await
                }
                Err((kind, detail)) => Outcome {
                    kind: kind.into(),
                    detail,
                    end_ms: machine::now().0,
                    ..Outcome::default()
                },
            }
        });
    }

    pub fn stop(&self, unit: Unit, stop: Stop) {
        if stop.by_job != 0 {
            self.send_order(unit, SupervisorOrder::Displaced(stop.by_job));
        }
        if !stop.node.is_empty() {
            self.send_order(unit, SupervisorOrder::Lost(format!("{:.64}", stop.node)));
        }
        self.send_order(unit, SupervisorOrder::Stop(stop.cause));
    }

    pub fn signal(&self, unit: Unit, signal: SignalOrder) {
        self.send_order(unit, SupervisorOrder::Signal(signal));
    }

    pub fn set_terms(&self, unit: Unit, terms: Terms) {
        self.send_order(unit, SupervisorOrder::Terms(terms));
    }

    fn send_order(&self, unit: Unit, order: SupervisorOrder) {
        if let Some(supervisor) = self.running.get(&unit) {
            // If the unit has just ended, its outcome is already on the way.
            let _ = supervisor.send(order);
        }
    }

    pub fn remove(&mut self, unit: Unit) {
        if self.removals.len().is_power_of_two() {
            self.removals.retain(|_, removal| !removal.is_finished());
        }
        self.stages.forget(unit);
        let folder = self.spool.folder(unit);
        let removal = tokio::spawn(async move {
            let _turn = REMOVALS.acquire().await;
            let path = folder.0.clone();
            if let Err(error) = blocking(move || folder.remove()).await {
                warn!("cannot remove {}: {error}", path.display());
            }
        });
        self.removals.insert(unit, removal);
    }

    pub fn keep_term(&self, term: u64) {
        if let Err(error) = self.spool.keep_term(term) {
            warn!("cannot note the leader's term in the spool: {error}");
        }
    }

    /// Gives each job `KillWait` to save its work, and returns when all are recorded as lost.
    pub async fn stop_for_shutdown(mut self) {
        let since = machine::now();
        let mut cut_short = BTreeSet::new();
        // Each job ends its own steps.
        for &job in self.running.keys().filter(|unit| unit.step.is_none()) {
            // A job that has reached its Epilog accepts no calls.
            if matches!(self.spool.folder(job).call(), Ok(Some(_))) {
                cut_short.insert(job);
            }
            self.send_order(job, SupervisorOrder::Reboot(()));
            // A supervisor of release 0.1 knows only this order.
            self.send_order(job, SupervisorOrder::Stop(stop::Cause::NodeLost.into()));
        }
        while !self.running.is_empty() {
            let (unit, outcome) = self.ended().await;
            // A supervisor of release 0.1, recognised by its lack of task measurements, records the
            // script's exit status instead of the loss.
            let measures_tasks = outcome.usage.is_some_and(|usage| usage.resident.is_some());
            if cut_short.contains(&unit) && outcome.kind() == outcome::Kind::Ran && !measures_tasks
            {
                let Outcome { usage, timed_out, .. } = outcome;
                let lost = Outcome { usage, timed_out, ..lost_to_shutdown(since) };
                if let Err(error) = self.spool.folder(unit).record_outcome(&lost) {
                    warn!("cannot record that job {unit} was lost: {error}");
                }
            }
        }
    }

    /// Waits for the next unit to end.
    pub async fn ended(&mut self) -> (Unit, Outcome) {
        let (unit, outcome) = self.ends.recv().await.expect("the host holds a sender");
        self.running.remove(&unit);
        info!(
            job = unit.attempt.job.0,
            attempt = unit.attempt.number,
            step = step(unit),
            outcome = outcome.kind().as_str_name(),
            exit_code = outcome.exit_code,
            signal = outcome.signal,
            "ended"
        );
        (unit, outcome)
    }
}

fn step(unit: Unit) -> Option<u32> {
    unit.step.map(|step| step.0)
}

pub async fn end_all(spool: Spool) -> anyhow::Result<()> {
    let roots = CgroupRoots::read(&spool.cgroup_list())?;
    let hardware = NodeHardware::new(Topology::default(), GpuMonitor::none(), false);
    let mut units = UnitManager::new(spool, roots, hardware, UnitAssignment::default());
    units.take_over().context("cannot read the spool")?;
    for &unit in units.running.keys() {
        units.send_order(unit, SupervisorOrder::Shutdown(()));
    }
    let deadline = tokio::time::Instant::now() + END_ALL_LIMIT;
    while let Some(&unit) = units.running.keys().next() {
        let end = tokio::time::timeout_at(deadline, units.ended()).await;
        end.with_context(|| format!("the supervisor of job {} does not answer", unit.attempt.job))?;
    }
    units.roots.remove()
}
