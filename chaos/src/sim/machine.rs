//! A node's host: its spool, and supervisors that outlive its agent but not a reboot.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use muster_agent::node::RecoveredSpool;
use muster_agent::node::lease::Lease;
use muster_proto::v1::outcome::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{ContainerImage, JobSpec, Launch, Outcome, Signal, Terms, job_spec};
use muster_raft::SimulatedProcess;
use muster_slurm::shape::may_move;
use muster_slurm::units::{Time, Unit};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use super::link::Link;
use super::site::NODE_MEMORY_MIB;
use super::{NODES, Sim, lock, millis};

const SIGKILL: u32 = 9;
const SIGTERM: u32 = 15;

/// What a simulated job does. Its node learns this only from the script text in the launch order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Script {
    pub runs_ms: u64,
    pub exit_code: u32,
    pub ignores_sigterm: bool,
    pub runs_out_of_memory: bool,
}

impl Script {
    pub(super) fn text(self) -> Bytes {
        let Self { runs_ms, exit_code, ignores_sigterm, runs_out_of_memory } = self;
        format!("{runs_ms} {exit_code} {ignores_sigterm} {runs_out_of_memory}\n").into()
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(text).ok()?.split_whitespace();
        Some(Self {
            runs_ms: words.next()?.parse().ok()?,
            exit_code: words.next()?.parse().ok()?,
            ignores_sigterm: words.next()?.parse().ok()?,
            runs_out_of_memory: words.next()?.parse().ok()?,
        })
    }
}

pub enum MachineCommand {
    Stop(Cause),
    Signal(Signal),
    Terms(Terms),
    /// Stands in for a real supervisor's periodic read of the lease file.
    LeaseChanged,
}

pub struct Agent {
    pub host: SimulatedProcess,
    pub link: Arc<Link>,
    pub end: mpsc::UnboundedSender<(Unit, Outcome)>,
}

#[derive(Default)]
pub struct SimulatedMachine {
    pub agent: Option<Agent>,
    /// Each unit from its launch until it is forgotten, with its outcome once it has one.
    pub spool: BTreeMap<Unit, Option<Outcome>>,
    pub term: u64,
    pub lease: Lease,
    /// For how long each running job has been frozen.
    pub frozen: BTreeMap<Unit, Duration>,
    pub skew_ms: i64,
    /// How many faults now keep the agent from starting.
    pub holds: u32,
    /// Whether a power program has switched the machine off.
    pub is_off: bool,
    /// The total time for which faults have kept this node from the leader.
    pub absence: Duration,
    pub fails_launches: bool,
    pub cannot_kill: bool,
    boots: u32,
    supervisors: BTreeMap<Unit, (AbortHandle, mpsc::UnboundedSender<MachineCommand>)>,
}

impl SimulatedMachine {
    pub fn kill_agent(&mut self) {
        self.agent.take().inspect(|agent| agent.host.crash());
    }

    pub fn running(&self) -> Vec<Unit> {
        self.supervisors.keys().copied().collect()
    }

    pub fn tell(&self, unit: Unit, control: MachineCommand) {
        if let Some((_, controls)) = self.supervisors.get(&unit) {
            let _ = controls.send(control);
        }
    }

    pub fn change_lease(&mut self, change: impl FnOnce(&mut Lease)) {
        change(&mut self.lease);
        self.running().into_iter().for_each(|unit| self.tell(unit, MachineCommand::LeaseChanged));
    }

    /// A unit with neither a supervisor nor an outcome is listed as running, and then found lost.
    pub fn recover(&mut self) -> RecoveredSpool {
        let units = self.spool.clone();
        for (&unit, outcome) in &units {
            if outcome.is_none() && !self.supervisors.contains_key(&unit) {
                self.record(unit, Outcome { kind: Kind::Lost.into(), ..Outcome::default() });
            }
        }
        let incarnation = self.boots.to_string().into();
        RecoveredSpool {
            incarnation,
            address: "node:1".into(),
            term: self.term,
            units,
            ..RecoveredSpool::default()
        }
    }

    fn record(&mut self, unit: Unit, outcome: Outcome) {
        self.frozen.remove(&unit);
        self.supervisors.remove(&unit);
        if unit.step.is_none() {
            // The steps' cgroups are below the job's, so the steps end with the job.
            let steps = self.running().into_iter().filter(|step| step.attempt == unit.attempt);
            steps.for_each(|step| self.tell(step, MachineCommand::Stop(Cause::Superseded)));
        }
        self.spool.insert(unit, Some(outcome.clone()));
        if let Some(agent) = &self.agent {
            let _ = agent.end.send((unit, outcome));
        }
    }
}

impl Sim {
    pub(super) fn node_clock(&self, node: usize) -> Time {
        Time(self.now().0 + lock(&self.machines[node]).skew_ms)
    }

    pub(super) fn supervise(self: &Arc<Self>, node: usize, unit: Unit, launch: Launch) {
        self.note(NODES[node], format!("{unit} starts"));
        self.judge(self.checker().started(NODES[node], NODE_MEMORY_MIB, &launch));
        let sim = self.clone();
        let (control, controls) = mpsc::unbounded_channel();
        let supervisor = tokio::spawn(async move {
            let outcome = sim.run_script(node, &launch, controls).await;
            sim.record(node, unit, outcome);
        });
        let mut machine = lock(&self.machines[node]);
        machine.spool.insert(unit, None);
        machine.supervisors.insert(unit, (supervisor.abort_handle(), control));
    }

    pub(super) fn amend(&self, node: usize, unit: Unit, terms: Terms) {
        self.judge(self.checker().suspended(NODES[node], unit.into(), terms.suspended));
        lock(&self.machines[node]).tell(unit, MachineCommand::Terms(terms));
    }

    fn record(&self, node: usize, unit: Unit, outcome: Outcome) {
        let outcome = Outcome { end_ms: self.node_clock(node).0, ..outcome };
        let kind = outcome.kind();
        let code = outcome.exit_code;
        let signal = outcome.signal;
        self.note(NODES[node], format!("{unit} is over: {kind:?} {code}:{signal}"));
        self.checker().ended(NODES[node], unit.into(), Some(outcome.clone()));
        lock(&self.machines[node]).record(unit, outcome);
    }

    async fn run_script(
        &self,
        node: usize,
        launch: &Launch,
        mut controls: mpsc::UnboundedReceiver<MachineCommand>,
    ) -> Outcome {
        let machine = || lock(&self.machines[node]);
        if machine().fails_launches {
            self.count("seen: failed launches", 1);
            let detail = "no room in the spool".to_owned();
            return Outcome { kind: Kind::NodeFault.into(), detail, ..Outcome::default() };
        }
        let script = launch.payload.as_ref().and_then(|payload| Script::parse(&payload.script));
        // A unit with no script only holds its share.
        let script = script.unwrap_or(Script { runs_ms: u64::MAX, ..Script::default() });
        let minutes = launch.spec.as_ref().map_or(0, |spec| spec.time_limit_minutes());
        let runs = millis(script.runs_ms);
        let over_time = Duration::from_mins(launch.over_time_minutes.into());
        let mut limit = Duration::from_mins(minutes.into()) + over_time;
        let mut ran = Duration::ZERO;
        let mut is_suspended = false;
        let unit = Unit::from(launch.unit.unwrap_or_default());

        let container = pulled_image(node, launch);
        let mut outcome = Outcome { kind: Kind::Ran.into(), container, ..Outcome::default() };
        outcome.signal = loop {
            let began = Instant::now();
            let left = runs.min(limit).saturating_sub(ran);
            let leased = self.lease_left(node, launch);
            let is_stopped = is_suspended || leased.is_zero();
            let left = if is_suspended { Duration::MAX } else { left };
            let wait = if leased.is_zero() { Duration::MAX } else { left.min(leased) };
            let control = timeout(wait, controls.recv()).await;
            ran += if is_stopped { Duration::ZERO } else { began.elapsed() };
            if leased.is_zero() && !is_suspended && unit.step.is_none() {
                *machine().frozen.entry(unit).or_default() += began.elapsed();
            }
            match control {
                Err(_) if leased < left => {}
                Ok(Some(MachineCommand::LeaseChanged)) => {}
                Ok(Some(MachineCommand::Terms(terms))) => {
                    limit = Duration::from_mins(terms.time_limit_minutes.into()) + over_time;
                    is_suspended = terms.suspended;
                }
                Ok(Some(MachineCommand::Signal(signal))) if signal.number == SIGKILL => {
                    break SIGKILL;
                }
                Ok(Some(MachineCommand::Signal(_))) => {}
                Ok(Some(MachineCommand::Stop(Cause::Superseded)) | None) => break SIGKILL,
                Err(_) if runs <= limit => {
                    // A script whose exit code asks for a requeue does so only in its first
                    // attempt.
                    let has_asked =
                        script.exit_code >= 98 && launch.unit.is_some_and(|it| it.attempt > 0);
                    outcome.exit_code = if has_asked { 0 } else { script.exit_code };
                    outcome.out_of_memory = script.runs_out_of_memory;
                    break 0;
                }
                stopped => {
                    outcome.timed_out = stopped.is_err();
                    if self.lease_left(node, launch).is_zero() {
                        break SIGKILL;
                    }
                    if !script.ignores_sigterm {
                        break SIGTERM;
                    }
                    self.checker().killed(NODES[node], launch.unit.unwrap_or_default());
                    sleep(Duration::from_secs(launch.kill_wait_s.into())).await;
                    break SIGKILL;
                }
            }
        };
        self.checker().killed(NODES[node], launch.unit.unwrap_or_default());
        // Killed processes take a moment to exit.
        sleep(millis(self.rng().u64(..30))).await;
        outcome.unkillable = machine().cannot_kill;
        if outcome.unkillable {
            self.count("seen: unkillable jobs", 1);
            sleep(Duration::from_secs(launch.unkillable_timeout_s.into())).await;
        }
        outcome
    }

    /// Returns how long the lease still lets a unit run. With no time left the unit is frozen, and
    /// the checker is told.
    fn lease_left(&self, node: usize, launch: &Launch) -> Duration {
        let id = launch.unit.unwrap_or_default();
        let is_leased = |spec: &&JobSpec| spec.kind() == job_spec::Kind::Batch || spec.no_kill;
        let end = launch.spec.as_ref().filter(is_leased).and_then(|spec| {
            lock(&self.machines[node]).lease.freezes_at(Unit::from(id).attempt.job, may_move(spec))
        });
        let left = end.map_or(Duration::MAX, |end| end.saturating_sub(self.uptime()));
        let has_changed = self.checker().frozen(NODES[node], id, left.is_zero());
        match has_changed {
            Ok(true) => {
                let what = if left.is_zero() { "is frozen" } else { "thaws" };
                self.count(if left.is_zero() { "seen: freezes" } else { "seen: thaws" }, 1);
                self.note(NODES[node], format!("{} {what}", Unit::from(id)));
            }
            verdict => self.judge(verdict.map(drop)),
        }
        left
    }

    pub(super) fn kill_supervisor(&self, node: usize, unit: Unit) {
        lock(&self.machines[node]).supervisors[&unit].0.abort();
        self.record(node, unit, Outcome { kind: Kind::Lost.into(), ..Outcome::default() });
    }

    /// Ends every process. The term was never synced to disk, so it is lost too.
    pub(super) fn power_off(&self, node: usize, loses_spool: bool) {
        let mut machine = lock(&self.machines[node]);
        machine.kill_agent();
        for (unit, (supervisor, _)) in std::mem::take(&mut machine.supervisors) {
            supervisor.abort();
            self.checker().ended(NODES[node], unit.into(), None);
        }
        if loses_spool {
            let units = std::mem::take(&mut machine.spool).into_keys();
            units.for_each(|unit| self.checker().erased(NODES[node], unit.into()));
        }
        machine.lease = Lease::default();
        machine.frozen.clear();
        machine.boots += 1;
        machine.term = 0;
    }
}

/// Each node gets another image under the same tag.
fn pulled_image(node: usize, launch: &Launch) -> Option<Box<ContainerImage>> {
    let asked = match &launch.step {
        Some(step) => &step.spec.as_ref()?.tasks.as_ref()?.container,
        None => &launch.payload.as_ref().and(launch.spec.as_ref())?.container,
    };
    let (name, digests) = (asked.as_ref()?.image.clone(), vec![format!("sha256:{node:064x}")]);
    Some(Box::new(ContainerImage { name, digests }))
}
