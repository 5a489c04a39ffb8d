//! One node's session: what it has been told, and the orders that bring it level with the state.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::order::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{ArrayTask, Launch, SignalOrder, Site, Stop, StopOrder, Terms};

use crate::state::{Job, Live, PayloadNames, State};
use crate::units::Unit;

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
    pub fn reconcile_all(&mut self, state: &State, node: &str) -> Vec<Directive> {
        let logged =
            state.jobs_on(node).flat_map(|job| state.live_units(job.attempt)).map(|live| live.unit);
        let units: BTreeSet<_> = self.told.keys().copied().chain(logged).collect();
        // Those that are suspended go first, since others may have been given their CPUs.
        let mut units = Vec::from_iter(units);
        units.sort_by_key(|unit| !state.live(*unit).is_some_and(|live| live.run.suspension.is_on));
        units.into_iter().flat_map(|unit| self.reconcile(state, node, unit)).collect()
    }

    pub fn reconcile(&mut self, state: &State, node: &str, unit: Unit) -> Vec<Directive> {
        let (mut orders, is_known) = (Vec::new(), self.told.contains_key(&unit));
        let stop = match state.live(unit).filter(|live| live.is_on(node)) {
            Some(live) if live.stop().is_some() && !is_known => live.stop().cloned(),
            // It is launched when it is resumed.
            Some(live) if live.run.suspension.is_on && !is_known => None,
            Some(live) => {
                orders.extend((!is_known).then(|| launch(state, live, node)));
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

/// What the unit runs on this node, if it runs anything.
fn payload(live: Live, node: &str) -> Option<PayloadNames> {
    let runs_script = live.job.spec.kind() == JobKind::Batch && live.run.host() == node;
    live.step.map(|step| step.payload).or(runs_script.then_some(live.job.payload))
}

fn launch(state: &State, live: Live, node: &str) -> Directive {
    let config = state.config();
    let is_batch = live.job.spec.kind() == JobKind::Batch;
    let launch = Launch {
        unit: Some(live.unit.into()),
        owner: Some(live.job.owner.clone()),
        spec: Some((*live.job.spec).clone()),
        allocation: Some((*live.run.allocation).clone()),
        payload: None,
        cluster_name: config.cluster_name.clone(),
        kill_wait_s: config.kill_wait_s,
        unkillable_timeout_s: config.unkillable_timeout_s,
        site: Some(site(state, node)),
        step: live.step.zip(live.unit.step).map(|(step, id)| step.view(id)),
        inactive_limit_s: if is_batch { 0 } else { config.inactive_limit_s },
        task: task(state, live.job),
        start_ms: Some(live.run.started.0),
        end_ms: live
            .job
            .expiry(live.run.suspension.changed.unwrap_or(live.run.started))
            .map(|it| it.0),
    };
    Directive { order: Kind::Launch(launch), payload: payload(live, node) }
}

pub fn site(state: &State, node: &str) -> Site {
    let (config, layout) = (state.config(), state.layout());
    let node = layout.find_node(node).map(|node| layout.node(node).clone());
    Site {
        // A host that is no node runs none.
        hooks: config.hooks.clone().filter(|_| node.is_some()),
        node,
        config_overrides: config.config_overrides,
        enforcement: config.enforcement,
        sample_interval_s: config.sample_interval_s,
    }
}

fn task(state: &State, job: &Job) -> Option<ArrayTask> {
    let (part, array) = (job.part.as_ref()?, state.array(job.family())?);
    Some(ArrayTask {
        array: part.array.0,
        index: part.tasks.first()?,
        count: array.tasks.len(),
        min: array.tasks.first()?,
        max: array.tasks.last()?,
        step: array.step,
    })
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
