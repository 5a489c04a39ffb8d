//! A node's side of its session with the leader, with no I/O: inputs go in and effects come out.
//!
//! The session is level-triggered. Each one opens with all that the node knows, and any order may
//! come again.

pub mod lease;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use muster_proto::v1::{
    Ended, Frozen, Hardware, Hello, Launch, LeaseGrant, Order, Outcome, Report, SignalOrder, Site,
    Stop, Terms, Vitals, Welcome, order, outcome, report, stop,
};
use muster_slurm::units::{Attempt, Time, Unit};

/// How many forgotten units are still recognised, should an order for one come late.
const FORGOTTEN_KEPT: usize = 4096;

/// What a node finds in its spool when it starts.
#[derive(Clone, Debug, Default)]
pub struct Recovered {
    pub incarnation: Bytes,
    pub boot: Time,
    /// For `Hello.address`.
    pub address: String,
    /// The last `Effect::KeepTerm`.
    pub term: u64,
    /// Each unit, with its outcome if it has ended.
    pub units: BTreeMap<Unit, Option<Outcome>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// A new session is open, in place of any other.
    Connected,
    Disconnected,
    Order(Box<Order>),
    /// The host's answer to `Effect::Start`, or the end of a recovered unit.
    Ended(Unit, Outcome),
    /// `Node::heartbeat_interval` has passed.
    Heartbeat(Vitals),
    /// Why the node should be drained.
    Trouble(String),
    /// For how long a job has been frozen in all, as of its last thaw.
    Thawed(Attempt, Duration),
}

/// Effects are carried out in order.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Send(Box<Report>),
    /// The other end of the session has been deposed.
    HangUp,
    /// Write this to the spool, or a deposed leader could relaunch a forgotten unit after a restart.
    KeepTerm(u64),
    /// Enter the unit in the spool, then run it.
    Start(Unit, Box<Launch>),
    Stop(Unit, Stop),
    /// The serial goes with the signal, because only the supervisor remembers it across a restart.
    Signal(Unit, SignalOrder),
    /// These too are remembered by the supervisor.
    Terms(Unit, Terms),
    /// Put this in place of the node's lease, where its supervisors see it.
    Lease(LeaseGrant),
    /// Take a unit that has ended out of the spool, if it is there.
    Remove(Unit),
}

#[derive(Clone, Debug)]
enum State {
    Running { last_signal: u32, last_terms: u32 },
    Ended(Outcome),
}

const STARTED: State = State::Running { last_signal: 0, last_terms: 0 };

#[derive(Clone, Copy, Debug, PartialEq)]
enum Session {
    Closed,
    Greeted,
    Welcomed { heartbeat: Duration },
}

#[derive(Clone, Debug)]
pub struct Node {
    incarnation: Bytes,
    boot: Time,
    address: String,
    hardware: Option<Hardware>,
    vitals: Option<Vitals>,
    was_welcomed: bool,
    site: Option<Site>,
    term: u64,
    session: Session,
    units: BTreeMap<Unit, State>,
    /// What this session has been told of `Input::Thawed`.
    told_frozen: BTreeMap<Unit, Duration>,
    /// Of each unit that it has or has forgotten.
    origins: BTreeMap<Unit, Origin>,
    /// The oldest first.
    forgotten: VecDeque<Unit>,
}

/// Tells a unit from a later one with the same id, which a log that has lost its end may give out.
#[derive(Clone, Copy, Debug)]
enum Origin {
    /// With when the log says that its attempt started.
    Launched(Option<i64>),
    /// From the spool, so no order for it can still be on its way.
    Recovered,
    /// It was stopped or forgotten before any launch came.
    Unlaunched,
}

impl Node {
    pub fn new(recovered: Recovered) -> Self {
        let state = |ended: Option<_>| ended.map_or(STARTED, State::Ended);
        Self {
            incarnation: recovered.incarnation,
            boot: recovered.boot,
            address: recovered.address,
            hardware: None,
            vitals: None,
            was_welcomed: false,
            site: None,
            term: recovered.term,
            session: Session::Closed,
            origins: recovered.units.keys().map(|unit| (*unit, Origin::Recovered)).collect(),
            units: recovered.units.into_iter().map(|(id, end)| (id, state(end))).collect(),
            told_frozen: BTreeMap::new(),
            forgotten: VecDeque::new(),
        }
    }

    /// For every later `Hello`.
    pub fn set_hardware(&mut self, hardware: Hardware) {
        self.hardware = Some(hardware);
    }

    /// For the next `Hello`.
    pub fn set_vitals(&mut self, vitals: Vitals) {
        self.vitals = Some(vitals);
    }

    /// From the last `Welcome`.
    pub fn site(&self) -> Option<&Site> {
        self.site.as_ref()
    }

    /// `None` until a leader has welcomed the session.
    pub fn heartbeat_interval(&self) -> Option<Duration> {
        match self.session {
            Session::Welcomed { heartbeat } => Some(heartbeat),
            Session::Closed | Session::Greeted => None,
        }
    }

    pub fn handle(&mut self, now: Time, input: Input) -> Vec<Effect> {
        let effect = match input {
            Input::Connected => {
                self.session = Session::Greeted;
                self.told_frozen.clear();
                self.send(report::Kind::Hello(self.hello()))
            }
            Input::Disconnected => {
                self.session = Session::Closed;
                None
            }
            Input::Order(order) => {
                let ends_lease =
                    matches!(&order.kind, Some(order::Kind::Welcome(it)) if !it.grants_leases);
                let effect = self.obey(now, *order);
                let ends_lease = ends_lease && self.heartbeat_interval().is_some();
                let unlimited = ends_lease.then(|| Effect::Lease(LeaseGrant::default()));
                return effect.into_iter().chain(unlimited).collect();
            }
            Input::Ended(unit, outcome) => match self.units.get(&unit) {
                Some(State::Running { .. }) => self.end(unit, outcome),
                Some(State::Ended(_)) | None => None,
            },
            Input::Heartbeat(vitals) => {
                self.heartbeat_interval().and(self.send(report::Kind::Heartbeat(vitals)))
            }
            Input::Trouble(reason) => {
                self.heartbeat_interval().and(self.send(report::Kind::Trouble(reason)))
            }
            Input::Thawed(attempt, frozen) => self.tell_frozen(attempt, frozen),
        };
        effect.into_iter().collect()
    }

    fn tell_frozen(&mut self, attempt: Attempt, frozen: Duration) -> Option<Effect> {
        self.heartbeat_interval()?;
        let is_news = self.told_frozen.insert(attempt.into(), frozen) != Some(frozen);
        let report = Frozen { attempt: Some(attempt.into()), frozen_ms: frozen.as_millis() as u64 };
        self.send(report::Kind::Frozen(report)).filter(|_| is_news)
    }

    fn hello(&self) -> Hello {
        let mut hello = Hello {
            incarnation: self.incarnation.clone(),
            boot_ms: self.boot.0,
            address: self.address.clone(),
            hardware: self.hardware.clone(),
            software: Some(muster_core::state::software()),
            vitals: self.vitals,
            is_first: !self.was_welcomed,
            ..Hello::default()
        };
        for (&unit, state) in &self.units {
            match state {
                State::Running { .. } => hello.running.push(unit.into()),
                State::Ended(outcome) => hello.ended.push(ended(unit, outcome.clone())),
            }
        }
        hello
    }

    fn send(&self, kind: report::Kind) -> Option<Effect> {
        (self.session != Session::Closed)
            .then_some(Effect::Send(Box::new(Report { kind: Some(kind) })))
    }

    fn obey(&mut self, now: Time, order: Order) -> Option<Effect> {
        match order.kind? {
            _ if self.session == Session::Closed => None,
            order::Kind::Welcome(welcome) => self.welcome(order.term, welcome),
            _ if self.session == Session::Greeted || order.term < self.term => None,
            order::Kind::Launch(launch) => self.launch(launch),
            order::Kind::Stop(it) => self.stop(now, it.unit?.into(), it.stop.unwrap_or_default()),
            order::Kind::Signal(signal) => self.signal(signal),
            order::Kind::Terms(terms) => self.terms(terms),
            order::Kind::Forget(unit) => self.forget(unit.into()),
            order::Kind::Lease(grant) => Some(Effect::Lease(grant)),
        }
    }

    fn welcome(&mut self, term: u64, welcome: Welcome) -> Option<Effect> {
        if term < self.term {
            return (self.session == Session::Greeted).then(|| {
                self.session = Session::Closed;
                Effect::HangUp
            });
        }
        self.site = welcome.site;
        self.was_welcomed = true;
        let heartbeat = Duration::from_millis(welcome.heartbeat_interval_ms.max(1).into());
        self.session = Session::Welcomed { heartbeat };
        (std::mem::replace(&mut self.term, term) < term).then_some(Effect::KeepTerm(term))
    }

    fn launch(&mut self, launch: Launch) -> Option<Effect> {
        let unit = launch.unit?.into();
        let is_new = match self.origins.get(&unit) {
            None => true,
            Some(Origin::Launched(start)) => {
                start.zip(launch.start_ms).is_some_and(|(old, new)| old != new)
            }
            Some(Origin::Recovered) => launch.start_ms.is_some(),
            Some(Origin::Unlaunched) => false,
        };
        if self.units.contains_key(&unit) || !is_new {
            return None;
        }
        self.origins.insert(unit, Origin::Launched(launch.start_ms));
        self.units.insert(unit, STARTED);
        Some(Effect::Start(unit, Box::new(launch)))
    }

    fn stop(&mut self, now: Time, unit: Unit, stop: Stop) -> Option<Effect> {
        match self.units.get(&unit) {
            Some(State::Running { .. }) => Some(Effect::Stop(unit, stop)),
            Some(State::Ended(outcome)) => self.end(unit, outcome.clone()),
            None if self.origins.contains_key(&unit) => None,
            None => {
                self.origins.insert(unit, Origin::Unlaunched);
                let kind = outcome::Kind::NotStarted.into();
                self.end(unit, Outcome { kind, end_ms: now.0, ..Outcome::default() })
            }
        }
    }

    fn signal(&mut self, signal: SignalOrder) -> Option<Effect> {
        let unit = signal.unit?.into();
        match self.units.get_mut(&unit)? {
            State::Running { last_signal, .. } if signal.serial > *last_signal => {
                *last_signal = signal.serial;
                Some(Effect::Signal(unit, signal))
            }
            State::Running { .. } | State::Ended(_) => None,
        }
    }

    fn terms(&mut self, terms: Terms) -> Option<Effect> {
        let unit = terms.unit?.into();
        match self.units.get_mut(&unit)? {
            State::Running { last_terms, .. } if terms.serial > *last_terms => {
                *last_terms = terms.serial;
                Some(Effect::Terms(unit, terms))
            }
            State::Running { .. } | State::Ended(_) => None,
        }
    }

    fn forget(&mut self, unit: Unit) -> Option<Effect> {
        if let Some(State::Running { .. }) = self.units.get(&unit) {
            // Its processes must go first. It is reported, and forgotten again, when they have.
            let cause = stop::Cause::Superseded.into();
            return Some(Effect::Stop(unit, Stop { cause, ..Stop::default() }));
        }
        if self.units.contains_key(&unit) || !self.origins.contains_key(&unit) {
            self.origins.entry(unit).or_insert(Origin::Unlaunched);
            self.forgotten.push_back(unit);
        }
        if self.forgotten.len() > FORGOTTEN_KEPT
            && let Some(oldest) =
                self.forgotten.pop_front().filter(|it| !self.units.contains_key(it))
        {
            self.origins.remove(&oldest);
        }
        self.told_frozen.remove(&unit);
        self.units.remove(&unit).map(|_| Effect::Remove(unit))
    }

    fn end(&mut self, unit: Unit, outcome: Outcome) -> Option<Effect> {
        self.units.insert(unit, State::Ended(outcome.clone()));
        self.send(report::Kind::Ended(ended(unit, outcome)))
    }
}

fn ended(unit: Unit, outcome: Outcome) -> Ended {
    Ended { unit: Some(unit.into()), outcome: Some(outcome) }
}
