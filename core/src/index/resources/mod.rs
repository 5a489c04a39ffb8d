//! The facts, with an index of the nodes and of what running jobs hold of them.

pub(super) mod amounts;
pub(super) mod host_list;
pub(super) mod hostnames;
pub(super) mod invariants;
pub(super) mod layout;
pub(super) mod node_position;
pub(super) mod node_sharing;
pub(super) mod power;
pub(crate) mod shards;
pub(super) mod summary;
pub(super) mod usage;
mod weighted_tres;

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;

use amounts::ResourceAmounts;
use imbl::{OrdMap, OrdSet, Vector};
use layout::ClusterLayout;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Batch, BatchId, NodeConfig, Reservation, Share, Transaction};
use muster_slurm::cost::{Work, charge};
use muster_slurm::units::{JobId, Time};
use node_position::NodePosition;
use node_sharing::NodeSharing;
use power::PowerIndex;
use summary::{NodeSummaries, NodeSummary};
use usage::NodeUsage;

use crate::facts::{ApplyError, Facts, FactsChange, Job, need};

/// The [`Facts`], with the layout of the cluster and the resources in use. It dereferences to the facts.
///
/// This is all that a replay of the log needs. It applies events several times faster than a
/// [`State`](crate::state::State), which also keeps the queues and the sums for limits. To decide or show
/// anything after a replay, make a `State` from [`facts`](Self::facts).
#[derive(Clone, Default)]
pub struct IndexedFacts {
    facts: Facts,
    layout: Arc<ClusterLayout>,
    /// Indexed by node. Each has its own `Arc`, or a change to one node would copy its 63 neighbours.
    usage: Vector<Arc<NodeUsage>>,
    spare: NodeSummaries,
    licenses: ResourceAmounts,
    outages: OrdSet<NodePosition>,
    power: PowerIndex,
    /// The reservations that have each node whole, and those that have a part of it.
    reserved: OrdMap<NodePosition, Vec<Arc<Reservation>>>,
    partly_reserved: OrdMap<NodePosition, Vec<(Arc<Reservation>, ResourceAmounts)>>,
    /// Indexed by node: when a job last left it, or when this index first had the node.
    last_busy: Vector<Time>,
}

impl From<Facts> for IndexedFacts {
    fn from(facts: Facts) -> Self {
        let mut indexed = Self { facts, ..Self::default() };
        indexed.rebuild();
        indexed
    }
}

impl Deref for IndexedFacts {
    type Target = Facts;

    fn deref(&self) -> &Facts {
        &self.facts
    }
}

impl IndexedFacts {
    /// Applies the batch in a log entry of term `term`, unless the batch is void. Returns the attempts that
    /// ended.
    pub fn apply(&mut self, batch: &Batch, term: u64) -> Result<Vec<Job>, ApplyError> {
        self.apply_observed(batch, term, |_, _| {})
    }

    /// As [`apply`](Self::apply), and calls `on_change` once the batch has begun and after each event.
    pub(crate) fn apply_observed(
        &mut self,
        batch: &Batch,
        term: u64,
        mut on_change: impl FnMut(&Self, &FactsChange),
    ) -> Result<Vec<Job>, ApplyError> {
        let mut ended = Vec::new();
        if let Some(id) = self.accepts(batch, term) {
            self.advance(Time(batch.time_ms));
            on_change(self, &FactsChange::Clock);
            for transaction in &batch.transactions {
                ended.extend(self.transact_observed(transaction, &mut on_change)?);
            }
            self.seal(id);
        }
        Ok(ended)
    }

    /// Begins a batch.
    pub(crate) fn advance(&mut self, to: Time) {
        self.facts.advance(to);
    }

    /// Returns the attempts that ended.
    pub(crate) fn transact(&mut self, transaction: &Transaction) -> Result<Vec<Job>, ApplyError> {
        self.transact_observed(transaction, |_, _| {})
    }

    /// Applies a transaction, and calls `on_change` after each event. Returns the attempts that ended.
    pub(crate) fn transact_observed(
        &mut self,
        transaction: &Transaction,
        mut on_change: impl FnMut(&Self, &FactsChange),
    ) -> Result<Vec<Job>, ApplyError> {
        if let Some(Origin::Request(request)) = &transaction.origin {
            need(self.facts.remember(request), "request")?;
        }
        let mut ended = Vec::new();
        for event in &transaction.events {
            let (change, attempt) = self.apply_event(need(event.kind.as_ref(), "kind")?)?;
            on_change(self, &change);
            ended.extend(attempt);
        }
        Ok(ended)
    }

    /// Ends a batch.
    pub(crate) fn seal(&mut self, id: BatchId) {
        self.facts.seal(id);
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn layout(&self) -> &ClusterLayout {
        &self.layout
    }

    pub fn usage(&self, node: NodePosition) -> &NodeUsage {
        &self.usage[node.0]
    }

    /// The resources of a node that no job holds.
    pub fn free(&self, node: NodePosition) -> ResourceAmounts {
        self.layout().capacity(node).without(self.usage(node).load())
    }

    /// As [`free`](Self::free), but `None` if fewer than `cpus` CPUs are free.
    pub fn room_for(&self, cpus: u64, node: NodePosition) -> Option<ResourceAmounts> {
        let all = self.layout().capacity(node);
        let used = self.usage(node).load();
        (u64::from(all.cpus.saturating_sub(used.cpus)) >= cpus).then(|| all.without(used))
    }

    /// The summaries of what is free on the nodes.
    pub fn spare(&self) -> &NodeSummaries {
        &self.spare
    }

    /// Whether the node has an [`outage`](Facts::outage).
    pub fn has_outage(&self, node: NodePosition) -> bool {
        self.outages.contains(&node)
    }

    pub fn power(&self) -> &PowerIndex {
        &self.power
    }

    pub fn licenses_in_use(&self) -> &ResourceAmounts {
        &self.licenses
    }

    /// The reservations that have the whole node.
    pub fn reservations_on(&self, node: NodePosition) -> &[Arc<Reservation>] {
        self.reserved.get(&node).map_or(&[], Vec::as_slice)
    }

    /// The reservations that have a part of the node, each with that part.
    pub fn parts_of(&self, node: NodePosition) -> &[(Arc<Reservation>, ResourceAmounts)] {
        self.partly_reserved.get(&node).map_or(&[], Vec::as_slice)
    }

    /// The reservations that have the node, or a part of it.
    pub fn claims_on(&self, node: NodePosition) -> impl Iterator<Item = &Reservation> {
        let parts = self.parts_of(node).iter().map(|(reservation, _)| reservation);
        self.reservations_on(node).iter().chain(parts).map(|reservation| &**reservation)
    }

    pub fn last_busy(&self, node: NodePosition) -> Time {
        self.last_busy[node.0]
    }

    /// The jobs that hold a part of a node.
    pub fn jobs_on(&self, name: &str) -> impl Iterator<Item = &Arc<Job>> {
        let ids =
            self.layout().find_node(name).into_iter().flat_map(|node| self.usage(node).jobs());
        ids.filter_map(|id| self.job(id))
    }

    /// The jobs that hold a part of any node, by id.
    pub fn running(&self) -> impl Iterator<Item = &Job> {
        let ids = BTreeSet::from_iter(self.usage.iter().flat_map(|usage| usage.jobs()));
        ids.into_iter().filter_map(|id| self.job(id)).map(|job| &**job)
    }

    /// Whether both have the same resources in use.
    pub(crate) fn has_same_usage(&self, other: &Self) -> bool {
        self.usage == other.usage
            && self.spare == other.spare
            && self.outages == other.outages
            && self.power == other.power
            && self.licenses.covers(&other.licenses)
            && other.licenses.covers(&self.licenses)
    }

    fn apply_event(&mut self, event: &Kind) -> Result<(FactsChange, Option<Job>), ApplyError> {
        let (change, ended) = self.facts.apply(event)?;
        match &change {
            FactsChange::Rules => self.rebuild(),
            FactsChange::PartitionPolicy | FactsChange::PartitionLimits(_) => self.lay_out(),
            FactsChange::Outage(name) => match self.layout.find_node(name) {
                Some(node) if self.outage(name).is_some() => _ = self.outages.insert(node),
                node => node.iter().for_each(|node| _ = self.outages.remove(node)),
            },
            FactsChange::Power(names) => {
                let nodes = names.iter().filter_map(|name| self.layout.find_node(name));
                nodes.for_each(|node| self.power.follow(&self.facts, node));
            }
            FactsChange::Reservation(_) => self.index_reservations(),
            FactsChange::Revised { old, new } | FactsChange::Started { old, new } => {
                self.release(old);
                self.allocate(new);
            }
            FactsChange::Ended { old, .. } => {
                self.release(old);
                for name in old.running().iter().flat_map(|run| run.nodes()) {
                    let now = self.now();
                    self.layout.find_node(name).map(|node| self.last_busy.set(node.0, now));
                }
            }
            // A pending job holds no resources.
            FactsChange::Submitted(_) | FactsChange::Revived(_) | FactsChange::Split { .. } => {}
            FactsChange::Unindexed
            | FactsChange::Clock
            | FactsChange::Throttle { .. }
            | FactsChange::Milestone(_) => {}
        }
        Ok((change, ended))
    }

    fn lay_out(&mut self) {
        self.layout = Arc::new(ClusterLayout::new(self.facts.shared_config()));
    }

    fn rebuild(&mut self) {
        let facts = self.facts.clone();
        let before = self.layout.clone();
        self.lay_out();
        self.spare = self.layout.sizes().clone();
        self.usage = facts.config().nodes.iter().map(|_| Arc::default()).collect();
        let last_busy = |node: &NodeConfig| {
            before.find_node(&node.name).map_or(facts.now(), |known| self.last_busy[known.0])
        };
        self.last_busy = facts.config().nodes.iter().map(last_busy).collect();
        self.power = PowerIndex::new(&facts);
        self.licenses = ResourceAmounts::default();
        let out = self.layout.nodes().filter(|(_, node)| facts.outage(&node.name).is_some());
        self.outages = out.map(|(position, _)| position).collect();
        self.index_reservations();
        facts.jobs(..).for_each(|job| self.allocate(job));
    }

    fn index_reservations(&mut self) {
        self.reserved.clear();
        self.partly_reserved.clear();
        for reservation in self.facts.shared_reservations() {
            for (index, name) in reservation.nodes.iter().enumerate() {
                let Some(node) = self.layout.find_node(name) else { continue };
                match reservation.parts.get(index).map(ResourceAmounts::of_part) {
                    Some(part) => self
                        .partly_reserved
                        .entry(node)
                        .or_default()
                        .push((reservation.clone(), part)),
                    None => self.reserved.entry(node).or_default().push(reservation.clone()),
                }
            }
        }
    }

    fn allocate(&mut self, job: &Job) {
        self.change_usage(job, NodeUsage::take, ResourceAmounts::add);
    }

    fn release(&mut self, job: &Job) {
        self.change_usage(job, NodeUsage::release, ResourceAmounts::subtract);
    }

    fn change_usage(
        &mut self,
        job: &Job,
        on_node: fn(&mut NodeUsage, JobId, NodeSharing, &Share, &NodeConfig),
        on_licenses: fn(&mut ResourceAmounts, &ResourceAmounts),
    ) {
        let Some(run) = job.running() else { return };
        charge(Work::Entry, run.allocation.shares.len());
        let sharing = NodeSharing::new(job, self.layout.find_partition(&run.allocation.partition));
        for share in run.held() {
            if let Some(node) = self.layout.find_node(&share.node) {
                let config = self.layout.node(node);
                let usage = Arc::make_mut(&mut self.usage[node.0]);
                on_node(usage, job.id(), sharing, &share, config);
                let spare = NodeSummary::new(config, self.layout.capacity(node), usage.load());
                self.spare.set(node, spare);
            }
        }
        on_licenses(&mut self.licenses, &self.layout.licenses(&job.spec.licenses));
    }
}
