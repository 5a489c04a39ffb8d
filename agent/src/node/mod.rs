//! A node's side of its session with the leader, as a state machine without I/O.
//!
//! The session is level-triggered: it opens with a `Hello` that lists all of the node's units, and
//! any order may be repeated.

mod gpu_errors;
pub mod lease;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use muster_proto::v1::{
    Ended, Frozen, GpuError, Hardware, Hello, IdleGpus, Launch, LeaseGrant, Order, Outcome, Report,
    SignalOrder, Site, Stop, Terms, Vitals, Welcome, order, outcome, report, stop,
};
use muster_slurm::units::{Attempt, Time, Unit};

use self::gpu_errors::SeenGpuErrors;

/// How many forgotten units are still recognised, in case an order for one arrives late.
const FORGOTTEN_KEPT: usize = 4096;

/// What a node finds in its spool when it starts.
#[derive(Clone, Debug, Default)]
pub struct RecoveredSpool {
    pub incarnation: Bytes,
    pub boot: Time,
    /// The address at which other agents reach this one.
    pub address: String,
    /// The term of the last `NodeEffect::KeepTerm`.
    pub term: u64,
    /// Each unit, with its outcome if it has ended.
    pub units: BTreeMap<Unit, Option<Outcome>>,
}

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "inputs are handled one at a time")]
pub enum NodeInput {
    /// A new session is open, in place of any other.
    Connected,
    Disconnected,
    Order(Box<Order>),
    /// A unit has ended, whether `NodeEffect::Start` started it or it was recovered from the spool.
    Ended(Unit, Outcome),
    /// `NodeStateMachine::heartbeat_interval` has passed.
    Heartbeat(Vitals),
    /// Why the node should be drained.
    Trouble(String),
    /// The total time for which a job has been frozen, as of its last thaw.
    Thawed(Attempt, Duration),
    GpuError(GpuError),
    IdleGpus(IdleGpus),
}

/// What the caller of `NodeStateMachine::handle` must do, in the order returned.
#[derive(Clone, Debug, PartialEq)]
pub enum NodeEffect {
    Send(Box<Report>),
    /// Close the session, because its leader has been deposed.
    HangUp,
    /// Write the term to the spool. Otherwise a deposed leader could relaunch a forgotten unit
    /// after the agent restarts.
    KeepTerm(u64),
    /// Enter the unit in the spool, then run it.
    Start(Unit, Box<Launch>),
    Stop(Unit, Stop),
    /// Pass on the signal with its serial number, because only the supervisor remembers the last
    /// serial across a restart of the agent.
    Signal(Unit, SignalOrder),
    /// Pass on a new time limit or suspension state, also with its serial number.
    Terms(Unit, Terms),
    /// Replace the node's lease in the spool, where supervisors read it.
    Lease(LeaseGrant),
    /// Take a unit that has ended out of the spool, if it is there.
    Remove(Unit),
    /// Run this `RebootProgram`.
    Reboot(String),
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "every unit comes to be the large variant")]
enum UnitState {
    Running { last_signal: u32, last_terms: u32 },
    Ended(Outcome),
}

const STARTED: UnitState = UnitState::Running { last_signal: 0, last_terms: 0 };

#[derive(Clone, Copy, Debug, PartialEq)]
enum SessionState {
    Closed,
    HelloSent,
    Welcomed { heartbeat: Duration, takes_gpu_reports: bool },
}

/// Decides what a node does about each order and each ended unit.
///
/// Make it from the spool's contents, and pass every [`NodeInput`] to [`handle`](Self::handle),
/// which returns the [`NodeEffect`]s to carry out. A session is `Connected`, then any other inputs,
/// then `Disconnected`. Call `set_hardware` and `set_vitals` before `Connected`, which sends the
/// `Hello`.
#[derive(Clone, Debug)]
pub struct NodeStateMachine {
    incarnation: Bytes,
    boot: Time,
    address: String,
    hardware: Option<Hardware>,
    vitals: Option<Vitals>,
    was_welcomed: bool,
    site: Option<Site>,
    term: u64,
    session: SessionState,
    units: BTreeMap<Unit, UnitState>,
    /// The frozen times that have been reported in this session.
    reported_frozen: BTreeMap<Unit, Duration>,
    /// Has an entry for each unit in `units` and in `forgotten`.
    origins: BTreeMap<Unit, UnitOrigin>,
    /// The units that the leader has told the node to forget, oldest first.
    forgotten: VecDeque<Unit>,
    /// When the last reboot that this agent has begun was issued.
    last_reboot: Option<Time>,
    gpu_errors: SeenGpuErrors,
}

/// Distinguishes a unit from a later one with the same id. A log that has lost its last entries may
/// reuse an id.
#[derive(Clone, Copy, Debug)]
enum UnitOrigin {
    /// Holds the start time of the unit's attempt, as the log has it.
    Launched(Option<i64>),
    /// The unit was found in the spool, so no order for it can still be in flight.
    Recovered,
    /// The unit was stopped or forgotten before any launch order came.
    Unlaunched,
}

impl NodeStateMachine {
    pub fn new(recovered: RecoveredSpool) -> Self {
        let state = |ended: Option<_>| ended.map_or(STARTED, UnitState::Ended);
        Self {
            incarnation: recovered.incarnation,
            boot: recovered.boot,
            address: recovered.address,
            hardware: None,
            vitals: None,
            was_welcomed: false,
            site: None,
            term: recovered.term,
            session: SessionState::Closed,
            origins: recovered.units.keys().map(|unit| (*unit, UnitOrigin::Recovered)).collect(),
            units: recovered.units.into_iter().map(|(id, end)| (id, state(end))).collect(),
            reported_frozen: BTreeMap::new(),
            forgotten: VecDeque::new(),
            last_reboot: None,
            gpu_errors: SeenGpuErrors::default(),
        }
    }

    /// Sets the hardware that every later `Hello` reports.
    pub fn set_hardware(&mut self, hardware: Hardware) {
        self.hardware = Some(hardware);
    }

    /// Sets the vitals that the next `Hello` reports.
    pub fn set_vitals(&mut self, vitals: Vitals) {
        self.vitals = Some(vitals);
    }

    /// Returns the configuration from the last `Welcome`.
    pub fn site(&self) -> Option<&Site> {
        self.site.as_ref()
    }

    /// Returns `None` until a leader has welcomed the session.
    pub fn heartbeat_interval(&self) -> Option<Duration> {
        match self.session {
            SessionState::Welcomed { heartbeat, .. } => Some(heartbeat),
            SessionState::Closed | SessionState::HelloSent => None,
        }
    }

    pub fn handle(&mut self, now: Time, input: NodeInput) -> Vec<NodeEffect> {
        let effect = match input {
            NodeInput::Connected => {
                self.session = SessionState::HelloSent;
                self.reported_frozen.clear();
                self.gpu_errors.resend();
                self.send(report::Kind::Hello(self.hello()))
            }
            NodeInput::Disconnected => {
                self.session = SessionState::Closed;
                None
            }
            NodeInput::Order(order) => {
                let ends_lease =
                    matches!(&order.kind, Some(order::Kind::Welcome(it)) if !it.grants_leases);
                let effect = self.on_order(now, *order);
                let ends_lease = ends_lease && self.heartbeat_interval().is_some();
                let unlimited = ends_lease.then(|| NodeEffect::Lease(LeaseGrant::default()));
                return effect.into_iter().chain(unlimited).collect();
            }
            NodeInput::Ended(unit, outcome) => match self.units.get(&unit) {
                Some(UnitState::Running { .. }) => self.end(unit, outcome),
                Some(UnitState::Ended(_)) | None => None,
            },
            NodeInput::Heartbeat(vitals) => {
                self.heartbeat_interval().and(self.send(report::Kind::Heartbeat(vitals)))
            }
            NodeInput::Trouble(reason) => {
                self.heartbeat_interval().and(self.send(report::Kind::Trouble(reason)))
            }
            NodeInput::Thawed(attempt, frozen) => self.report_frozen(attempt, frozen),
            NodeInput::GpuError(error) => {
                self.gpu_errors.add(error);
                None
            }
            NodeInput::IdleGpus(idle) => {
                self.send(report::Kind::IdleGpus(idle)).filter(|_| self.may_report_gpus())
            }
        };
        self.report_gpu_errors(now).into_iter().chain(effect).collect()
    }

    fn may_report_gpus(&self) -> bool {
        matches!(self.session, SessionState::Welcomed { takes_gpu_reports: true, .. })
    }

    fn report_gpu_errors(&mut self, now: Time) -> Vec<NodeEffect> {
        let due = self.may_report_gpus().then(|| self.gpu_errors.take_due(now));
        let reports = due.into_iter().flatten().map(report::Kind::GpuError);
        reports.filter_map(|report| self.send(report)).collect()
    }

    fn report_frozen(&mut self, attempt: Attempt, frozen: Duration) -> Option<NodeEffect> {
        self.heartbeat_interval()?;
        let is_news = self.reported_frozen.insert(attempt.into(), frozen) != Some(frozen);
        let report = Frozen { attempt: Some(attempt.into()), frozen_ms: frozen.as_millis() as u64 };
        self.send(report::Kind::Frozen(report)).filter(|_| is_news)
    }

    fn hello(&self) -> Hello {
        let mut hello = Hello {
            incarnation: self.incarnation.clone(),
            boot_ms: self.boot.0,
            address: self.address.clone(),
            hardware: self.hardware.clone(),
            software: Some(muster_core::facts::software()),
            vitals: self.vitals,
            is_first: !self.was_welcomed,
            ..Hello::default()
        };
        for (&unit, state) in &self.units {
            match state {
                UnitState::Running { .. } => hello.running.push(unit.into()),
                UnitState::Ended(outcome) => hello.ended.push(ended(unit, outcome.clone())),
            }
        }
        hello
    }

    fn send(&self, kind: report::Kind) -> Option<NodeEffect> {
        (self.session != SessionState::Closed)
            .then_some(NodeEffect::Send(Box::new(Report { kind: Some(kind) })))
    }

    fn on_order(&mut self, now: Time, order: Order) -> Option<NodeEffect> {
        match order.kind? {
            _ if self.session == SessionState::Closed => None,
            order::Kind::Welcome(welcome) => self.welcome(order.term, welcome),
            _ if self.session == SessionState::HelloSent || order.term < self.term => None,
            order::Kind::Launch(launch) => self.launch(launch),
            order::Kind::Stop(it) => self.stop(now, it.unit?.into(), it.stop.unwrap_or_default()),
            order::Kind::Signal(signal) => self.signal(signal),
            order::Kind::Terms(terms) => self.terms(terms),
            order::Kind::Forget(unit) => self.forget(unit.into()),
            order::Kind::Lease(grant) => Some(NodeEffect::Lease(grant)),
            order::Kind::Reboot(order) => {
                let issued = Some(Time(order.since_ms));
                let is_new = std::mem::replace(&mut self.last_reboot, issued) != issued;
                is_new.then_some(NodeEffect::Reboot(order.program))
            }
        }
    }

    fn welcome(&mut self, term: u64, welcome: Welcome) -> Option<NodeEffect> {
        if term < self.term {
            return (self.session == SessionState::HelloSent).then(|| {
                self.session = SessionState::Closed;
                NodeEffect::HangUp
            });
        }
        self.site = welcome.site;
        self.was_welcomed = true;
        let heartbeat = Duration::from_millis(welcome.heartbeat_interval_ms.max(1).into());
        self.session =
            SessionState::Welcomed { heartbeat, takes_gpu_reports: welcome.takes_gpu_reports };
        (std::mem::replace(&mut self.term, term) < term).then_some(NodeEffect::KeepTerm(term))
    }

    fn launch(&mut self, launch: Box<Launch>) -> Option<NodeEffect> {
        let unit = launch.unit?.into();
        let is_new = match self.origins.get(&unit) {
            None => true,
            Some(UnitOrigin::Launched(start)) => {
                start.zip(launch.start_ms).is_some_and(|(old, new)| old != new)
            }
            Some(UnitOrigin::Recovered) => launch.start_ms.is_some(),
            Some(UnitOrigin::Unlaunched) => false,
        };
        if self.units.contains_key(&unit) || !is_new {
            return None;
        }
        self.origins.insert(unit, UnitOrigin::Launched(launch.start_ms));
        self.units.insert(unit, STARTED);
        Some(NodeEffect::Start(unit, launch))
    }

    fn stop(&mut self, now: Time, unit: Unit, stop: Stop) -> Option<NodeEffect> {
        match self.units.get(&unit) {
            Some(UnitState::Running { .. }) => Some(NodeEffect::Stop(unit, stop)),
            Some(UnitState::Ended(outcome)) => self.end(unit, outcome.clone()),
            None if self.origins.contains_key(&unit) => None,
            None => {
                self.origins.insert(unit, UnitOrigin::Unlaunched);
                let kind = outcome::Kind::NotStarted.into();
                self.end(unit, Outcome { kind, end_ms: now.0, ..Outcome::default() })
            }
        }
    }

    fn signal(&mut self, signal: SignalOrder) -> Option<NodeEffect> {
        let unit = signal.unit?.into();
        match self.units.get_mut(&unit)? {
            UnitState::Running { last_signal, .. } if signal.serial > *last_signal => {
                *last_signal = signal.serial;
                Some(NodeEffect::Signal(unit, signal))
            }
            UnitState::Running { .. } | UnitState::Ended(_) => None,
        }
    }

    fn terms(&mut self, terms: Terms) -> Option<NodeEffect> {
        let unit = terms.unit?.into();
        match self.units.get_mut(&unit)? {
            UnitState::Running { last_terms, .. } if terms.serial > *last_terms => {
                *last_terms = terms.serial;
                Some(NodeEffect::Terms(unit, terms))
            }
            UnitState::Running { .. } | UnitState::Ended(_) => None,
        }
    }

    fn forget(&mut self, unit: Unit) -> Option<NodeEffect> {
        if let Some(UnitState::Running { .. }) = self.units.get(&unit) {
            // The unit's processes must be killed first. Its end is then reported, and the leader
            // repeats the order to forget it.
            let cause = stop::Cause::Superseded.into();
            return Some(NodeEffect::Stop(unit, Stop { cause, ..Stop::default() }));
        }
        if self.units.contains_key(&unit) || !self.origins.contains_key(&unit) {
            self.origins.entry(unit).or_insert(UnitOrigin::Unlaunched);
            self.forgotten.push_back(unit);
        }
        if self.forgotten.len() > FORGOTTEN_KEPT
            && let Some(oldest) =
                self.forgotten.pop_front().filter(|it| !self.units.contains_key(it))
        {
            self.origins.remove(&oldest);
        }
        debug_assert!(self.forgotten.len() <= FORGOTTEN_KEPT);
        self.reported_frozen.remove(&unit);
        self.units.remove(&unit).map(|_| NodeEffect::Remove(unit))
    }

    fn end(&mut self, unit: Unit, outcome: Outcome) -> Option<NodeEffect> {
        debug_assert!(self.origins.contains_key(&unit));
        self.units.insert(unit, UnitState::Ended(outcome.clone()));
        self.send(report::Kind::Ended(ended(unit, outcome)))
    }
}

fn ended(unit: Unit, outcome: Outcome) -> Ended {
    Ended { unit: Some(unit.into()), outcome: Some(outcome) }
}
