//! Sums what live jobs have, for each association, QOS, user and account that a limit can apply to.

use std::collections::HashMap;
use std::sync::Arc;

use imbl::OrdMap;
use muster_proto::v1::JobSpec;
use muster_slurm::tres::Tres;
use muster_slurm::units::{Time, Uid};

use super::resources::IndexedFacts;
use super::resources::node_position::NodePosition;
use crate::facts::{Job, rate};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LimitScope {
    /// An association together with all associations below it.
    Association(u32),
    Qos(Arc<str>),
    QosUser(Arc<str>, Uid),
    QosAccount(Arc<str>, Arc<str>),
}

/// What the live jobs in one [`LimitScope`] add up to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScopeTres {
    /// Pending and running jobs, with each task of an array as one.
    pub submitted: u64,
    pub running: Tres,
    /// How many of the running jobs are on each node.
    pub nodes: OrdMap<NodePosition, u32>,
    /// The sum of the running jobs' charge rates. `expiries` is the sum of each job's rate times
    /// its time of expiry.
    rate: Tres,
    expiries: Tres,
}

impl ScopeTres {
    pub fn waiting(tasks: u32) -> Self {
        Self { submitted: tasks.into(), ..Self::default() }
    }

    pub fn running(
        tres: Tres,
        nodes: impl Iterator<Item = NodePosition>,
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
pub struct TresInUse(OrdMap<LimitScope, Arc<ScopeTres>>);

impl TresInUse {
    /// Sums all live jobs. Pending ones that share an owner and a specification are added together.
    pub(super) fn new(state: &IndexedFacts) -> Self {
        let mut sums = Self::default();
        let mut waiting = HashMap::new();
        for job in state.jobs(..).take_while(|_| state.config().enforce_limits) {
            if job.is_pending() {
                let (_, tasks) =
                    waiting.entry((job.uid(), Arc::as_ptr(&job.spec))).or_insert((job, 0));
                *tasks += u64::from(job.task_count());
            } else {
                sums.add_job(state, job);
            }
        }
        for (job, submitted) in waiting.into_values() {
            let scopes = state.scopes(job.uid(), &job.spec, job.partitions());
            sums.add(scopes, &ScopeTres { submitted, ..ScopeTres::default() });
        }
        sums
    }

    pub fn get(&self, scope: &LimitScope) -> Option<&ScopeTres> {
        self.0.get(scope).map(Arc::as_ref)
    }

    /// The scopes that have live jobs.
    pub fn scopes(&self) -> impl Iterator<Item = &LimitScope> {
        self.0.keys()
    }

    pub fn add(&mut self, scopes: Vec<LimitScope>, held: &ScopeTres) {
        for scope in scopes {
            let Some(sum) = self.0.get_mut(&scope).map(Arc::make_mut) else {
                self.0.insert(scope, Arc::new(held.clone()));
                continue;
            };
            sum.submitted += held.submitted;
            sum.running.add(&held.running);
            for node in held.nodes.keys() {
                match sum.nodes.get_mut(node) {
                    Some(jobs) => *jobs += 1,
                    None => _ = sum.nodes.insert(*node, 1),
                }
            }
            sum.rate.add(&held.rate);
            sum.expiries.add(&held.expiries);
        }
    }

    pub(super) fn add_job(&mut self, state: &IndexedFacts, job: &Job) {
        if let Some((scopes, held)) = counted_against_limits(state, job) {
            self.add(scopes, &held);
        }
    }

    pub(super) fn remove_job(&mut self, state: &IndexedFacts, job: &Job) {
        if let Some((scopes, held)) = counted_against_limits(state, job) {
            self.subtract(scopes, &held);
        }
    }

    fn subtract(&mut self, scopes: Vec<LimitScope>, held: &ScopeTres) {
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

impl IndexedFacts {
    /// The scopes that a job in these partitions counts in. There are none unless limits are
    /// enforced.
    pub fn scopes(&self, owner: Uid, spec: &JobSpec, partitions: &[String]) -> Vec<LimitScope> {
        if !self.config().enforce_limits {
            return Vec::new();
        }
        let directory = self.directory();
        let own = directory.association(spec.association).into_iter();
        let associations =
            own.flat_map(|own| directory.lineage(own)).map(|it| LimitScope::Association(it.id));
        let partitions = partitions.iter().filter_map(|name| self.layout().find_partition(name));
        let mut names = Vec::from_iter(
            partitions.map(|it| &*it.config.qos).filter(|qos| !qos.is_empty()).chain([&*spec.qos]),
        );
        names.sort_unstable();
        names.dedup();
        let of_qos = names.into_iter().map(Arc::<str>::from).flat_map(|qos| {
            [
                LimitScope::Qos(qos.clone()),
                LimitScope::QosUser(qos.clone(), owner),
                LimitScope::QosAccount(qos, spec.account.as_str().into()),
            ]
        });
        associations.chain(of_qos).collect()
    }
}

/// The scopes that a live job counts in, and what it adds to each. `None` if there are no scopes.
fn counted_against_limits(state: &IndexedFacts, job: &Job) -> Option<(Vec<LimitScope>, ScopeTres)> {
    let scopes = state.scopes(job.uid(), &job.spec, job.partitions());
    let held = match job.running() {
        _ if scopes.is_empty() => return None,
        None => ScopeTres::waiting(job.task_count()),
        Some(run) => {
            let expiry =
                job.expiry(run.suspension.changed.unwrap_or(run.started)).unwrap_or_default();
            let nodes = run.nodes().filter_map(|name| state.layout().find_node(name));
            ScopeTres::running(Tres::of_allocation(&run.allocation), nodes, rate(job), expiry)
        }
    };
    Some((scopes, held))
}
