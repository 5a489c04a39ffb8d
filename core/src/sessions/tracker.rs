//! Tracks what one node has been sent in its session, and works out the orders that bring it in
//! line with the state.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::node_power::Phase;
use muster_proto::v1::order::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{RebootOrder, SignalOrder, Stop, StopOrder, Terms};
use muster_slurm::units::Unit;

use super::launch::{LaunchBuilder, payload};
use super::order::NodeOrder;
use crate::facts::LiveUnit;
use crate::state::State;

pub(super) struct NodeOrderTracker {
    /// Every unit that the node has, or has been sent, and has not reported ended.
    sent: BTreeMap<Unit, SentOrders>,
    /// The units in `sent` that the log has ended. They still hold resources that the log counts as
    /// free.
    superseded: BTreeSet<Unit>,
}

#[derive(Default)]
struct SentOrders {
    signals: usize,
    amendments: u32,
    to_stop: bool,
}

impl NodeOrderTracker {
    pub fn new(running: impl Iterator<Item = Unit>) -> Self {
        Self {
            sent: running.map(|unit| (unit, SentOrders::default())).collect(),
            superseded: BTreeSet::new(),
        }
    }

    pub fn has_superseded_units(&self) -> bool {
        !self.superseded.is_empty()
    }

    /// Reconciles every unit that either side believes to be on the node, each attempt before its
    /// steps.
    pub fn reconcile_all(
        &mut self,
        launcher: &mut LaunchBuilder,
        state: &State,
        node: &str,
    ) -> Vec<NodeOrder> {
        let logged =
            state.jobs_on(node).flat_map(|job| state.live_units(job.attempt)).map(|live| live.unit);
        let units: BTreeSet<_> = self.sent.keys().copied().chain(logged).collect();
        // Suspended units go first, since other jobs may have been given their CPUs.
        let mut units = Vec::from_iter(units);
        units.sort_by_key(|unit| !state.live(*unit).is_some_and(|live| live.run.suspension.is_on));
        let orders = units.into_iter().flat_map(|unit| self.reconcile(launcher, state, node, unit));
        orders.chain(reboot(state, node)).collect()
    }

    pub fn reconcile(
        &mut self,
        launcher: &mut LaunchBuilder,
        state: &State,
        node: &str,
        unit: Unit,
    ) -> Vec<NodeOrder> {
        let mut orders = Vec::new();
        let is_known = self.sent.contains_key(&unit);
        let stop = match state.live(unit).filter(|live| live.is_on(node)) {
            Some(live) if live.run.setup.is_some() && !is_known => None,
            Some(live) if live.stop().is_some() && !is_known => live.stop().cloned(),
            // A suspended unit is launched only when it is resumed.
            Some(live) if live.run.suspension.is_on && !is_known => None,
            Some(live) => {
                orders.extend((!is_known).then(|| launcher.launch(state, live, node)));
                let sent = self.sent.entry(unit).or_default();
                if std::mem::replace(&mut sent.amendments, live.run.amendments)
                    < live.run.amendments
                {
                    orders.push(Kind::Terms(terms(live)).into());
                }
                let signals =
                    if payload(live, node).is_some() { &live.progress().signals[..] } else { &[] };
                for (serial, signal) in (1..).zip(signals).skip(sent.signals) {
                    orders.push(
                        Kind::Signal(SignalOrder {
                            unit: Some(unit.into()),
                            serial,
                            signal: Some(*signal),
                            message: live
                                .progress()
                                .messages
                                .get(&serial)
                                .cloned()
                                .unwrap_or_default(),
                        })
                        .into(),
                    );
                }
                sent.signals = signals.len();
                live.stop().cloned()
            }
            None if is_known => {
                self.superseded.insert(unit);
                Some(Stop { cause: Cause::Superseded.into(), ..Stop::default() })
            }
            None => None,
        };
        if stop.is_some()
            && !std::mem::replace(&mut self.sent.entry(unit).or_default().to_stop, true)
        {
            orders.push(Kind::Stop(StopOrder { unit: Some(unit.into()), stop }).into());
        }
        orders
    }

    pub fn forget(&mut self, unit: Unit) -> NodeOrder {
        self.sent.remove(&unit);
        self.superseded.remove(&unit);
        Kind::Forget(unit.into()).into()
    }
}

fn reboot(state: &State, node: &str) -> Option<NodeOrder> {
    let power = state.config().power.as_ref().filter(|power| !power.reboots_from_controller)?;
    let rebooting = Some(&state.node(node)?.power).filter(|it| it.phase() == Phase::Rebooting)?;
    let program = power.reboot_program.clone();
    Some(Kind::Reboot(RebootOrder { program, since_ms: rebooting.since_ms }).into())
}

fn terms(live: LiveUnit) -> Terms {
    Terms {
        unit: Some(live.unit.into()),
        serial: live.run.amendments,
        time_limit_minutes: live.job.time_limit().0,
        suspended: live.run.suspension.is_on,
        frozen_ms: live.run.suspension.frozen.as_millis() as u64,
    }
}
