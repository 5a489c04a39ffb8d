//! One node's session: what it has been told, and the orders that bring it level with the state.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::order::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{SignalOrder, Stop, StopOrder, Terms};
use muster_slurm::units::Unit;

use super::launch::{Launcher, payload};
use crate::state::{Live, PayloadNames, State};

/// An order, but for the payload of a launch, which has to be fetched.
#[derive(Debug)]
pub struct Directive {
    pub order: Kind,
    pub payload: Option<PayloadNames>,
}

impl From<Kind> for Directive {
    fn from(order: Kind) -> Self {
        Self { order, payload: None }
    }
}

pub(super) struct Session {
    /// Every unit that the node has, or has been sent, and has not reported ended.
    told: BTreeMap<Unit, Told>,
    /// Those of them that the log has ended. They still hold resources that the log counts as free.
    strays: BTreeSet<Unit>,
}

#[derive(Default)]
struct Told {
    signals: usize,
    amendments: u32,
    to_stop: bool,
}

impl Session {
    pub fn new(running: impl Iterator<Item = Unit>) -> Self {
        Self {
            told: running.map(|unit| (unit, Told::default())).collect(),
            strays: BTreeSet::new(),
        }
    }

    pub fn has_strays(&self) -> bool {
        !self.strays.is_empty()
    }

    /// Reconciles all that either side believes to be on the node, each attempt before its steps.
    pub fn reconcile_all(
        &mut self,
        launcher: &mut Launcher,
        state: &State,
        node: &str,
    ) -> Vec<Directive> {
        let logged =
            state.jobs_on(node).flat_map(|job| state.live_units(job.attempt)).map(|live| live.unit);
        let units: BTreeSet<_> = self.told.keys().copied().chain(logged).collect();
        // Those that are suspended go first, since others may have been given their CPUs.
        let mut units = Vec::from_iter(units);
        units.sort_by_key(|unit| !state.live(*unit).is_some_and(|live| live.run.suspension.is_on));
        units.into_iter().flat_map(|unit| self.reconcile(launcher, state, node, unit)).collect()
    }

    pub fn reconcile(
        &mut self,
        launcher: &mut Launcher,
        state: &State,
        node: &str,
        unit: Unit,
    ) -> Vec<Directive> {
        let (mut orders, is_known) = (Vec::new(), self.told.contains_key(&unit));
        let stop = match state.live(unit).filter(|live| live.is_on(node)) {
            Some(live) if live.stop().is_some() && !is_known => live.stop().cloned(),
            // It is launched when it is resumed.
            Some(live) if live.run.suspension.is_on && !is_known => None,
            Some(live) => {
                orders.extend((!is_known).then(|| launcher.launch(state, live, node)));
                let told = self.told.entry(unit).or_default();
                if std::mem::replace(&mut told.amendments, live.run.amendments)
                    < live.run.amendments
                {
                    orders.push(Kind::Terms(terms(live)).into());
                }
                let signals =
                    if payload(live, node).is_some() { &live.progress().signals[..] } else { &[] };
                for (serial, signal) in (1..).zip(signals).skip(told.signals) {
                    orders.push(
                        Kind::Signal(SignalOrder {
                            unit: Some(unit.into()),
                            serial,
                            signal: Some(*signal),
                        })
                        .into(),
                    );
                }
                told.signals = signals.len();
                live.stop().cloned()
            }
            None if is_known => {
                self.strays.insert(unit);
                Some(Stop { cause: Cause::Superseded.into(), ..Stop::default() })
            }
            None => None,
        };
        if stop.is_some()
            && !std::mem::replace(&mut self.told.entry(unit).or_default().to_stop, true)
        {
            orders.push(Kind::Stop(StopOrder { unit: Some(unit.into()), stop }).into());
        }
        orders
    }

    pub fn forget(&mut self, unit: Unit) -> Directive {
        self.told.remove(&unit);
        self.strays.remove(&unit);
        Kind::Forget(unit.into()).into()
    }
}

fn terms(live: Live) -> Terms {
    Terms {
        unit: Some(live.unit.into()),
        serial: live.run.amendments,
        time_limit_minutes: live.job.time_limit().0,
        suspended: live.run.suspension.is_on,
        frozen_ms: live.run.suspension.frozen.as_millis() as u64,
    }
}
