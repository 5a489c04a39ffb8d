//! A node's side of its session with the leader, with no I/O: inputs go in and effects come out.
//!
//! The session is level-triggered. Each one opens with all that the node knows, and any order may
//! come again.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use muster_core::units::{Attempt, Time};
use muster_proto::v1::{
    Ended, Hello, Launch, Order, Outcome, Report, SignalOrder, Stop, Vitals, order, outcome,
    report, stop,
};

/// How many forgotten attempts are still recognised, should an order for one come late.
const FORGOTTEN_KEPT: usize = 4096;

/// What a node finds in its spool when it starts.
#[derive(Clone, Debug, Default)]
pub struct Recovered {
    pub incarnation: Bytes,
    pub boot: Time,
    /// The last `Effect::KeepTerm`.
    pub term: u64,
    /// Each attempt, with its outcome if it has ended.
    pub attempts: BTreeMap<Attempt, Option<Outcome>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// A new session is open, in place of any other.
    Connected,
    Disconnected,
    Order(Box<Order>),
    /// The host's answer to `Effect::Start`, or the end of a recovered attempt.
    Ended(Attempt, Outcome),
    /// `Node::heartbeat_interval` has passed.
    Heartbeat(Vitals),
}

/// Effects are carried out in order.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Send(Report),
    /// The other end of the session has been deposed.
    HangUp,
    /// Write this to the spool, or a deposed leader could relaunch a forgotten attempt after a restart.
    KeepTerm(u64),
    /// Enter the attempt in the spool, then run it.
    Start(Attempt, Box<Launch>),
    Stop(Attempt, Stop),
    /// The serial goes with the signal, because only the supervisor remembers it across a restart.
    Signal(Attempt, SignalOrder),
    /// Take an attempt that has ended out of the spool, if it is there.
    Remove(Attempt),
}

#[derive(Clone, Debug)]
enum State {
    Running { last_signal: u32 },
    Ended(Outcome),
}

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
    term: u64,
    session: Session,
    attempts: BTreeMap<Attempt, State>,
    forgotten: Forgotten,
}

impl Node {
    pub fn new(recovered: Recovered) -> Self {
        let state =
            |ended: Option<_>| ended.map_or(State::Running { last_signal: 0 }, State::Ended);
        Self {
            incarnation: recovered.incarnation,
            boot: recovered.boot,
            term: recovered.term,
            session: Session::Closed,
            attempts: recovered.attempts.into_iter().map(|(id, end)| (id, state(end))).collect(),
            forgotten: Forgotten::default(),
        }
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
                self.send(report::Kind::Hello(self.hello()))
            }
            Input::Disconnected => {
                self.session = Session::Closed;
                None
            }
            Input::Order(order) => self.obey(now, *order),
            Input::Ended(attempt, outcome) => match self.attempts.get(&attempt) {
                Some(State::Running { .. }) => self.end(attempt, outcome),
                Some(State::Ended(_)) | None => None,
            },
            Input::Heartbeat(vitals) => {
                self.heartbeat_interval().and(self.send(report::Kind::Heartbeat(vitals)))
            }
        };
        effect.into_iter().collect()
    }

    fn hello(&self) -> Hello {
        let mut hello = Hello {
            incarnation: self.incarnation.clone(),
            boot_ms: self.boot.0,
            ..Hello::default()
        };
        for (&attempt, state) in &self.attempts {
            match state {
                State::Running { .. } => hello.running.push(attempt.into()),
                State::Ended(outcome) => hello.ended.push(ended(attempt, outcome.clone())),
            }
        }
        hello
    }

    fn send(&self, kind: report::Kind) -> Option<Effect> {
        (self.session != Session::Closed).then_some(Effect::Send(Report { kind: Some(kind) }))
    }

    fn obey(&mut self, now: Time, order: Order) -> Option<Effect> {
        match order.kind? {
            _ if self.session == Session::Closed => None,
            order::Kind::Welcome(welcome) => {
                self.welcome(order.term, welcome.heartbeat_interval_ms)
            }
            _ if self.session == Session::Greeted || order.term < self.term => None,
            order::Kind::Launch(launch) => self.launch(launch),
            order::Kind::Stop(it) => {
                self.stop(now, it.attempt?.into(), it.stop.unwrap_or_default())
            }
            order::Kind::Signal(signal) => self.signal(signal),
            order::Kind::Forget(attempt) => self.forget(attempt.into()),
        }
    }

    fn welcome(&mut self, term: u64, heartbeat_ms: u32) -> Option<Effect> {
        if term < self.term {
            return (self.session == Session::Greeted).then(|| {
                self.session = Session::Closed;
                Effect::HangUp
            });
        }
        let heartbeat = Duration::from_millis(heartbeat_ms.max(1).into());
        self.session = Session::Welcomed { heartbeat };
        (std::mem::replace(&mut self.term, term) < term).then_some(Effect::KeepTerm(term))
    }

    fn launch(&mut self, launch: Launch) -> Option<Effect> {
        let attempt = launch.attempt?.into();
        if self.attempts.contains_key(&attempt) || self.forgotten.contains(attempt) {
            return None;
        }
        self.attempts.insert(attempt, State::Running { last_signal: 0 });
        Some(Effect::Start(attempt, Box::new(launch)))
    }

    fn stop(&mut self, now: Time, attempt: Attempt, stop: Stop) -> Option<Effect> {
        match self.attempts.get(&attempt) {
            Some(State::Running { .. }) => Some(Effect::Stop(attempt, stop)),
            Some(State::Ended(outcome)) => self.end(attempt, outcome.clone()),
            None if self.forgotten.contains(attempt) => None,
            None => {
                let kind = outcome::Kind::NotStarted.into();
                self.end(attempt, Outcome { kind, end_ms: now.0, ..Outcome::default() })
            }
        }
    }

    fn signal(&mut self, signal: SignalOrder) -> Option<Effect> {
        let attempt = signal.attempt?.into();
        match self.attempts.get_mut(&attempt)? {
            State::Running { last_signal } if signal.serial > *last_signal => {
                *last_signal = signal.serial;
                Some(Effect::Signal(attempt, signal))
            }
            State::Running { .. } | State::Ended(_) => None,
        }
    }

    fn forget(&mut self, attempt: Attempt) -> Option<Effect> {
        if let Some(State::Running { .. }) = self.attempts.get(&attempt) {
            // Its processes must go first. It is reported, and forgotten again, when they have.
            let cause = stop::Cause::Superseded.into();
            return Some(Effect::Stop(attempt, Stop { cause, ..Stop::default() }));
        }
        self.forgotten.insert(attempt);
        self.attempts.remove(&attempt).map(|_| Effect::Remove(attempt))
    }

    fn end(&mut self, attempt: Attempt, outcome: Outcome) -> Option<Effect> {
        self.attempts.insert(attempt, State::Ended(outcome.clone()));
        self.send(report::Kind::Ended(ended(attempt, outcome)))
    }
}

fn ended(attempt: Attempt, outcome: Outcome) -> Ended {
    Ended { attempt: Some(attempt.into()), outcome: Some(outcome) }
}

#[derive(Clone, Debug, Default)]
struct Forgotten {
    set: BTreeSet<Attempt>,
    oldest_first: VecDeque<Attempt>,
}

impl Forgotten {
    fn contains(&self, attempt: Attempt) -> bool {
        self.set.contains(&attempt)
    }

    fn insert(&mut self, attempt: Attempt) {
        if self.set.insert(attempt) {
            self.oldest_first.push_back(attempt);
        }
        if self.set.len() > FORGOTTEN_KEPT
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.set.remove(&oldest);
        }
    }
}
