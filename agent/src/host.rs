//! The agent's hold on its supervisors: it starts them, finds them again, and learns how jobs ended.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use muster_proto::v1::{Launch, Outcome, SignalOrder, Stop, Terms, outcome, stop};
use muster_slurm::units::Unit;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};
use tokio::select;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::{info, warn};

use crate::cgroup::{Roots, Tree};
use crate::equipment::{Equipment, node_name};
use crate::gpu::{Gpus, Meter};
use crate::machine;
use crate::node::Recovered;
use crate::roster::{Roster, Stage};
use crate::spool::{Folder, Spool};
use crate::supervisor::{Assignment, Control, lost_to_shutdown};
use crate::topology::{SYSFS, Topology};

/// How long the processes of a job whose supervisor died may take to go.
const UNKILLABLE_AFTER: Duration = Duration::from_secs(60);
const END_ALL_LIMIT: Duration = Duration::from_secs(120);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Freeing blocks is slow on some disks, and jobs are started from the same pool of threads.
static REMOVALS: Semaphore = Semaphore::const_new(4);

type Controls = mpsc::UnboundedReceiver<Control>;

pub struct Host {
    spool: Spool,
    roots: Arc<Roots>,
    pub roster: Roster,
    pub equipment: Equipment,
    /// All of an assignment but its launch and its fence.
    template: Assignment,
    running: BTreeMap<Unit, mpsc::UnboundedSender<Control>>,
    /// A unit that takes the id of one of these waits for its folder to go.
    removals: BTreeMap<Unit, JoinHandle<()>>,
    end: mpsc::UnboundedSender<(Unit, Outcome)>,
    ends: mpsc::UnboundedReceiver<(Unit, Outcome)>,
}

impl Host {
    /// Prepares cgroups for `node`, and takes over the units in its spool.
    pub fn recover(
        spool: Spool,
        node: &str,
        address: String,
        slurm_conf: Option<PathBuf>,
        cgroup: Option<&str>,
    ) -> anyhow::Result<(Self, Recovered)> {
        let mut cgroups = Tree::plant(&format!("muster-{node}-{}", spool.id()), cgroup);
        let topology = cgroups.survey(SYSFS.as_ref());
        let mut equipment = Equipment::new(topology, Gpus::closed(), cgroups.can_fence());
        equipment.unenforced = cgroups.unenforced().inspect(|gap| warn!("{gap}"));
        let list = spool.cgroup_list();
        let roots = Roots::extend(&list, &cgroups, spool.units()?.is_empty())
            .with_context(|| list.display().to_string())?;
        let template = Assignment {
            launch: Launch::default(),
            node: node.into(),
            slurm_conf: slurm_conf.map(|path| path.into_os_string().into_vec()),
            cgroups,
            fence: None,
        };
        let mut host = Self::new(spool, roots, equipment, template);
        let recovered = Recovered {
            incarnation: [machine::boot_id()?, host.spool.id().into()].join(&b' ').into(),
            boot: machine::boot_time(),
            address,
            term: host.spool.term().context("cannot read the spool's term")?,
            units: host.take_over().context("cannot read the spool")?,
        };
        Ok((host, recovered))
    }

    fn new(spool: Spool, roots: Roots, equipment: Equipment, template: Assignment) -> Self {
        let (end, ends) = mpsc::unbounded_channel();
        let roster = Roster::new(spool.path());
        let (roots, running, removals) = (roots.into(), BTreeMap::new(), BTreeMap::new());
        Self { spool, roots, roster, equipment, template, running, removals, end, ends }
    }

    fn take_over(&mut self) -> io::Result<BTreeMap<Unit, Option<Outcome>>> {
        let mut units = BTreeMap::new();
        for unit in self.spool.units()? {
            let folder = self.spool.folder(unit);
            // Asked first: once there is no supervisor, nothing else in the folder changes.
            let fifo = folder.connect()?;
            if let Some(outcome) = folder.outcome()?.filter(|_| fifo.is_none()) {
                units.insert(unit, Some(outcome));
                self.roster.set(unit, Stage::Ended);
            } else if fifo.is_some() || folder.has_begun()? {
                units.insert(unit, None);
                self.roster.set(unit, Stage::Started);
                let (roots, gpus) = (self.roots.clone(), self.equipment.gpus.clone());
                self.track(unit, |controls| see_out(unit, folder, fifo, controls, roots, gpus));
            } else {
                // The last agent died as it launched this. Left unlisted, it is launched again.
                folder.remove()?;
            }
        }
        Ok(units)
    }

    fn track<F>(&mut self, unit: Unit, run: impl FnOnce(Controls) -> F)
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let (sender, controls) = mpsc::unbounded_channel();
        self.running.insert(unit, sender);
        let (run, end, roster) = (run(controls), self.end.clone(), self.roster.clone());
        tokio::spawn(async move {
            let outcome = run.await;
            roster.set(unit, Stage::Ended);
            end.send((unit, outcome)).is_ok()
        });
    }

    pub fn start(&mut self, unit: Unit, launch: Launch) {
        let node = node_name(launch.site.as_ref(), &self.template.node).to_owned();
        let assignment = Assignment { launch, node, ..self.template.clone() };
        let (folder, roots) = (self.spool.folder(unit), self.roots.clone());
        let (roster, gpus) = (self.roster.clone(), self.equipment.gpus.clone());
        roster.set(unit, Stage::Starting);
        info!(
            job = unit.attempt.job.0,
            attempt = unit.attempt.number,
            step = step(unit),
            "starting"
        );
        let removal = self.removals.remove(&unit);
        self.track(unit, |controls| async move {
            if let Some(removal) = removal {
                let _ = removal.await;
            }
            if unit.step.is_some() {
                // A step's supervisor begins by calling its job's.
                roster.outwait_start(unit.attempt.into()).await;
            }
            match launch_supervisor(unit, folder.clone(), assignment, &gpus).await {
                Ok((mut supervisor, fifo)) => {
                    roster.set(unit, Stage::Started);
                    tokio::spawn(async move { supervisor.wait().await });
                    see_out(unit, folder, Some(fifo), controls, roots, gpus).await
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
            self.tell(unit, Control::Displaced(stop.by_job));
        }
        if !stop.node.is_empty() {
            self.tell(unit, Control::Lost(format!("{:.64}", stop.node)));
        }
        self.tell(unit, Control::Stop(stop.cause));
    }

    pub fn signal(&self, unit: Unit, signal: SignalOrder) {
        self.tell(unit, Control::Signal(signal));
    }

    pub fn set_terms(&self, unit: Unit, terms: Terms) {
        self.tell(unit, Control::Terms(terms));
    }

    fn tell(&self, unit: Unit, control: Control) {
        if let Some(supervisor) = self.running.get(&unit) {
            // If it has ended meanwhile, its outcome is on the way.
            let _ = supervisor.send(control);
        }
    }

    pub fn remove(&mut self, unit: Unit) {
        if self.removals.len().is_power_of_two() {
            self.removals.retain(|_, removal| !removal.is_finished());
        }
        self.roster.forget(unit);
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
            // One that has got to its Epilog takes no calls.
            if matches!(self.spool.folder(job).call(), Ok(Some(_))) {
                cut_short.insert(job);
            }
            self.tell(job, Control::Reboot(()));
            // A supervisor of release 0.1 knows only this order.
            self.tell(job, Control::Stop(stop::Cause::NodeLost.into()));
        }
        while !self.running.is_empty() {
            let (unit, outcome) = self.ended().await;
            // Such a supervisor, which measures no task, records what the script exited with.
            let measures_tasks = outcome.usage.is_some_and(|usage| usage.resident.is_some());
            if cut_short.contains(&unit) && outcome.kind() == outcome::Kind::Ran && !measures_tasks
            {
                let Outcome { usage, timed_out, .. } = outcome;
                let lost = Outcome { usage, timed_out, ..lost_to_shutdown(since) };
                if let Err(error) = self.spool.folder(unit).record(&lost) {
                    warn!("cannot record that job {unit} was lost: {error}");
                }
            }
        }
    }

    /// The next unit to end.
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
    let roots = Roots::read(&spool.cgroup_list())?;
    let equipment = Equipment::new(Topology::default(), Gpus::none(), false);
    let mut host = Host::new(spool, roots, equipment, Assignment::default());
    host.take_over().context("cannot read the spool")?;
    for &unit in host.running.keys() {
        host.tell(unit, Control::Shutdown(()));
    }
    let deadline = tokio::time::Instant::now() + END_ALL_LIMIT;
    while let Some(&unit) = host.running.keys().next() {
        let end = tokio::time::timeout_at(deadline, host.ended()).await;
        end.with_context(|| format!("the supervisor of job {} does not answer", unit.attempt.job))?;
    }
    host.roots.remove()
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    spawn_blocking(work).await?
}

/// A step's cgroup is below its job's, so only one that has no GPU here needs a fence of its own.
async fn launch_supervisor(
    unit: Unit,
    folder: Folder,
    mut assignment: Assignment,
    gpus: &Gpus,
) -> Result<(Child, File), (outcome::Kind, String)> {
    let of_node = |detail| (outcome::Kind::NodeFault, detail);
    let mut uuids = Vec::new();
    if let Some(site) = assignment.launch.site.as_ref().filter(|_| unit.step.is_none()) {
        let inventory = gpus.inventory(site).await;
        let own = assignment.share().map_or(&[][..], |share| &share.gpus);
        uuids = inventory.uuids(own);
        assignment.fence = inventory.fence(own).map_err(of_node)?;
    } else if let Some(site) = &assignment.launch.site
        && withholds_gpus(&assignment)
    {
        assignment.fence = gpus.inventory(site).await.fence(&[]).map_err(of_node)?;
    }
    let doing = format!("cannot start a supervisor in {}", folder.0.display());
    let spawned = blocking(move || spawn_supervisor(&folder, &assignment, &uuids)).await;
    spawned.map_err(|error| {
        let kind = match (crate::supervisor::is_shortage(&error), unit.step) {
            (true, Some(_)) => outcome::Kind::JobFault,
            (true, None) => outcome::Kind::Lost,
            (false, _) => outcome::Kind::NodeFault,
        };
        (kind, format!("{doing}: {error}"))
    })
}

/// Whether a step has none of the GPUs that its job has on this node.
fn withholds_gpus(assignment: &Assignment) -> bool {
    let shares = assignment.launch.step.iter().flat_map(|step| &step.shares);
    let mut shares = shares.filter_map(|step_share| step_share.share.as_ref());
    assignment.share().is_some_and(|of_job| !of_job.gpus.is_empty())
        && shares.any(|share| share.node == assignment.node && share.gpus.is_empty())
}

fn spawn_supervisor(
    folder: &Folder,
    assignment: &Assignment,
    gpus: &[String],
) -> io::Result<(Child, File)> {
    let theirs = folder.create()?;
    folder.keep_gpus(gpus)?;
    folder.keep_awaited(&assignment.awaited_nodes())?;
    let ours = folder.connect()?.ok_or(io::ErrorKind::NotFound)?;
    let input = assignment.pack(&folder.listen()?)?;
    Ok((supervisor(folder).stdin(input).stdout(theirs).spawn()?, ours))
}

fn supervisor(folder: &Folder) -> Command {
    let mut command = Command::new("/proc/self/exe");
    // Health checks take a user's process for a stray unless an ancestor's command line has this word.
    command.arg0("muster slurmstepd").arg("supervise").arg(&folder.0);
    command
}

/// Passes orders to a supervisor for as long as it lives, then finds out what it left.
async fn see_out(
    unit: Unit,
    folder: Folder,
    fifo: Option<File>,
    mut controls: Controls,
    roots: Arc<Roots>,
    gpus: Gpus,
) -> Outcome {
    let mut meter = gpus.meter(folder.gpus());
    // A shortage of memory or descriptors here says nothing about the job, so it is waited out.
    let wait_out = async |error: io::Error| {
        warn!("cannot follow {}: {error}", folder.0.display());
        tokio::time::sleep(RETRY_PAUSE).await;
    };
    while let Some(fifo) = &fifo
        && let Err(error) = pass_on(fifo, &mut controls, &mut meter).await
    {
        wait_out(error).await;
    }
    loop {
        let (folder, roots) = (folder.clone(), roots.clone());
        match blocking(move || settle(unit, &folder, &roots)).await {
            Ok(outcome) => return outcome,
            Err(error) => wait_out(error).await,
        }
    }
}

/// Returns when the FIFO has lost its reader, which the kernel reports as an error on it.
async fn pass_on(fifo: &File, controls: &mut Controls, meter: &mut Meter) -> io::Result<()> {
    let interest = Interest::WRITABLE | Interest::ERROR;
    // SAFETY: a borrowed descriptor stays open, and the same, for as long as it is registered.
    let watched = unsafe { AsyncFd::register_with_interest(fifo.as_fd(), interest) }?;
    let forward = async {
        loop {
            let control = select! {
                Some(control) = controls.recv() => control,
                Some(usage) = meter.next() => Control::GpuUsage(usage),
                else => return std::future::pending().await,
            };
            let frame = control.to_frame();
            let _ = watched.async_io(Interest::WRITABLE, |_| (&*fifo).write(&frame)).await;
        }
    };
    select! {
        gone = watched.ready(Interest::ERROR) => gone.map(drop),
        never = forward => never,
    }
}

fn settle(unit: Unit, folder: &Folder, roots: &Roots) -> io::Result<Outcome> {
    if let Some(outcome) = folder.outcome()? {
        return Ok(outcome);
    }
    let is_gone = roots.of(unit).destroy(UNKILLABLE_AFTER);
    let mut outcome = Outcome {
        kind: outcome::Kind::Lost.into(),
        unkillable: !is_gone,
        detail: "the job's supervisor ended before the job did".into(),
        end_ms: machine::now().0,
        ..Outcome::default()
    };
    // This comes before the record, so that the next agent does it if this one dies.
    if folder.epitaph().exists() || folder.epilog().exists() {
        let status = supervisor(folder).into_std().status().inspect_err(|error| {
            warn!("cannot start a supervisor in {}: {error}", folder.0.display());
        });
        outcome.epilog_failed = !status.is_ok_and(|it| it.success()) && folder.epilog().exists();
    }
    // Unrecorded, it would only be found lost again.
    if let Err(error) = folder.record(&outcome) {
        warn!("cannot record an outcome in {}: {error}", folder.0.display());
    }
    Ok(outcome)
}
