//! One node's session: what it has been told, and the orders that bring it level with the state.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::order::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Launch, SignalOrder, Stop, StopOrder};

use crate::state::{Job, PayloadNames, Run, State};
use crate::units::Attempt;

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
    /// Every attempt that the node has, or has been sent, and has not reported ended.
    told: BTreeMap<Attempt, Told>,
    /// Those of them that the log has ended. They still hold resources that the log counts as free.
    strays: BTreeSet<Attempt>,
}

#[derive(Default)]
struct Told {
    signals: usize,
    to_stop: bool,
}

impl Session {
    pub fn new(running: impl Iterator<Item = Attempt>) -> Self {
        Self {
            told: running.map(|attempt| (attempt, Told::default())).collect(),
            strays: BTreeSet::new(),
        }
    }

    pub fn has_strays(&self) -> bool {
        !self.strays.is_empty()
    }

    /// The attempts that either side believes to be on the node.
    pub fn attempts(&self, state: &State, node: &str) -> BTreeSet<Attempt> {
        self.told.keys().copied().chain(state.jobs_on(node).map(|job| job.attempt)).collect()
    }

    pub fn reconcile(&mut self, state: &State, node: &str, attempt: Attempt) -> Vec<Directive> {
        let mut orders = Vec::new();
        let stop = match state.running(attempt).filter(|(_, run)| run.host() == node) {
            Some((_, Run { stop: Some(stop), .. })) if !self.told.contains_key(&attempt) => {
                Some(stop.clone())
            }
            Some((job, run)) => {
                let told = self.told.entry(attempt).or_insert_with(|| {
                    orders.push(launch(state, job, run));
                    Told::default()
                });
                for (serial, signal) in (1..).zip(&run.signals).skip(told.signals) {
                    orders.push(
                        Kind::Signal(SignalOrder {
                            attempt: Some(attempt.into()),
                            serial,
                            signal: Some(*signal),
                        })
                        .into(),
                    );
                }
                told.signals = run.signals.len();
                run.stop.clone()
            }
            None if self.told.contains_key(&attempt) => {
                self.strays.insert(attempt);
                Some(Stop { cause: Cause::Superseded.into(), ..Stop::default() })
            }
            None => None,
        };
        if stop.is_some()
            && !std::mem::replace(&mut self.told.entry(attempt).or_default().to_stop, true)
        {
            orders.push(Kind::Stop(StopOrder { attempt: Some(attempt.into()), stop }).into());
        }
        orders
    }

    pub fn forget(&mut self, attempt: Attempt) -> Directive {
        self.told.remove(&attempt);
        self.strays.remove(&attempt);
        Kind::Forget(attempt.into()).into()
    }
}

fn launch(state: &State, job: &Job, run: &Run) -> Directive {
    let (config, layout) = (state.config(), state.layout());
    let launch = Launch {
        attempt: Some(job.attempt.into()),
        owner: Some(job.owner.clone()),
        spec: Some((*job.spec).clone()),
        allocation: Some(run.allocation.clone()),
        payload: None,
        cluster_name: config.cluster_name.clone(),
        kill_wait_s: config.kill_wait_s,
        unkillable_timeout_s: config.unkillable_timeout_s,
        node_cpus: layout.find_node(run.host()).map_or(0, |node| layout.node(node).cpus),
    };
    Directive { order: Kind::Launch(launch), payload: Some(job.payload) }
}
