//! What the live jobs of each group that a limit can be put on have, added up.

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::OrdMap;
use muster_proto::v1::JobSpec;
use muster_slurm::tres::Tres;
use muster_slurm::units::{Time, Uid};

use super::{NodeIndex, State};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// With all below it.
    Association(u32),
    Qos(String),
    QosUser(String, Uid),
    QosAccount(String, String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Held {
    /// Pending and running jobs, with each task of an array as one.
    pub submitted: u64,
    pub running: Tres,
    /// How many of the running jobs are on each node.
    pub nodes: OrdMap<NodeIndex, u32>,
    /// What the running jobs are charged at, and each one's rate times the moment that its time is up.
    rate: Tres,
    expiries: Tres,
}

impl Held {
    pub fn waiting(tasks: u32) -> Self {
        Self { submitted: tasks.into(), ..Self::default() }
    }

    pub fn running(
        tres: Tres,
        nodes: impl Iterator<Item = NodeIndex>,
        rate: Tres,
        expiry: Time,
    ) -> Self {
        let expiries = rate.scaled(expiry.since(Time(0)).as_millis(), 1);
        let nodes = nodes.map(|node| (node, 1_u32)).collect();
        Self { submitted: 1, running: tres, nodes, rate, expiries }
    }

    /// What the running jobs may yet be charged, in millionths times milliseconds.
    pub fn committed(&self, now: Time) -> Tres {
        let mut left = self.expiries.clone();
        left.subtract(&self.rate.scaled(now.since(Time(0)).as_millis(), 1));
        left
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holdings(OrdMap<Scope, Arc<Held>>);

impl Holdings {
    pub fn get(&self, scope: &Scope) -> Option<&Held> {
        self.0.get(scope).map(Arc::as_ref)
    }

    pub fn add(&mut self, scopes: Vec<Scope>, held: &Held) {
        for scope in scopes {
            let sum = Arc::make_mut(self.0.entry(scope).or_default());
            sum.submitted += held.submitted;
            sum.running.add(&held.running);
            held.nodes.keys().for_each(|node| *sum.nodes.entry(*node).or_default() += 1);
            sum.rate.add(&held.rate);
            sum.expiries.add(&held.expiries);
        }
    }

    pub(super) fn subtract(&mut self, scopes: Vec<Scope>, held: &Held) {
        for scope in scopes {
            let Some(sum) = self.0.get_mut(&scope).filter(|sum| sum.submitted > held.submitted)
            else {
                self.0.remove(&scope);
                continue;
            };
            let sum = Arc::make_mut(sum);
            sum.submitted -= held.submitted;
            sum.running.subtract(&held.running);
            for node in held.nodes.keys() {
                match sum.nodes.get_mut(node) {
                    Some(jobs @ 2..) => *jobs -= 1,
                    _ => _ = sum.nodes.remove(node),
                }
            }
            sum.rate.subtract(&held.rate);
            sum.expiries.subtract(&held.expiries);
        }
    }
}

impl State {
    /// The groups that a job in these partitions counts in. There are none unless limits are enforced.
    pub fn scopes(&self, owner: Uid, spec: &JobSpec, partitions: &[String]) -> Vec<Scope> {
        if !self.config().enforce_limits {
            return Vec::new();
        }
        let directory = self.directory();
        let own = directory.association(spec.association).into_iter();
        let associations =
            own.flat_map(|own| directory.lineage(own)).map(|it| Scope::Association(it.id));
        let partitions = partitions.iter().filter_map(|name| self.layout().find_partition(name));
        let names =
            partitions.map(|it| &it.config.qos).filter(|qos| !qos.is_empty()).chain([&spec.qos]);
        let of_qos = BTreeSet::from_iter(names).into_iter().flat_map(|qos| {
            [
                Scope::Qos(qos.clone()),
                Scope::QosUser(qos.clone(), owner),
                Scope::QosAccount(qos.clone(), spec.account.clone()),
            ]
        });
        associations.chain(of_qos).collect()
    }
}
