//! Amounts of resources, without particular CPUs or GPUs. The scheduler adds and compares these.

use muster_proto::v1::{Counted, NodeConfig, ReservedPart, Share};
use muster_slurm::shape::held_cpus;
use muster_slurm::units::Mib;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceAmounts {
    pub cpus: u32,
    pub memory: Mib,
    /// For a node, each group of GPUs and then each other generic resource. For the cluster, each
    /// licence. Counts that are missing at the end are 0.
    pub counts: Vec<u64>,
}

impl ResourceAmounts {
    /// All that jobs may have of a node.
    pub fn capacity(node: &NodeConfig) -> Self {
        let gpus = node.gpus.iter().map(|group| group.count.into());
        let others =
            node.resources.iter().map(|resource| resource.has.as_ref().map_or(0, |has| has.count));
        Self {
            cpus: node.cpus.saturating_sub(node.system_cpus.len() as u32),
            memory: Mib(node.memory_mib.saturating_sub(node.system_memory_mib)),
            counts: gpus.chain(others).collect(),
        }
    }

    pub fn of_share(share: &Share, node: &NodeConfig) -> Self {
        let held = |group: std::ops::Range<u32>| {
            share.gpus.iter().filter(|gpu| group.contains(gpu)).count() as u64
        };
        let others = node
            .resources
            .iter()
            .map(|resource| resource.has.as_ref().map_or(0, |has| sum(&share.counted, has)));
        let mut counts = Vec::from_iter(gpu_groups(node).map(held).chain(others));
        super::shards::charge_gpus(node, &mut counts);
        Self { cpus: held_cpus(share).count() as u32, memory: Mib(share.memory_mib), counts }
    }

    pub fn of_part(part: &ReservedPart) -> Self {
        let counts = part.gpus.iter().map(|count| u64::from(*count)).collect();
        Self { cpus: part.cpus, memory: Mib(0), counts }
    }

    pub fn of_licenses(wanted: &[Counted], all: &[Counted]) -> Self {
        let kinds = if wanted.is_empty() { &[] } else { all };
        Self { counts: kinds.iter().map(|kind| sum(wanted, kind)).collect(), ..Self::default() }
    }

    pub fn count(&self, index: usize) -> u64 {
        self.counts.get(index).copied().unwrap_or(0)
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.cpus >= other.cpus
            && self.memory >= other.memory
            && other.counts.iter().enumerate().all(|(index, count)| self.count(index) >= *count)
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, u64::saturating_sub);
    }

    /// Takes the greater of each amount.
    pub fn raise(&mut self, other: &Self) {
        self.combine(other, u64::max);
    }

    /// Takes the lesser of each amount.
    pub fn lower(&mut self, other: &Self) {
        self.combine(other, u64::min);
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        rest.subtract(other);
        rest
    }

    fn combine(&mut self, other: &Self, with: impl Fn(u64, u64) -> u64) {
        self.cpus = with(self.cpus.into(), other.cpus.into()) as u32;
        self.memory = Mib(with(self.memory.0, other.memory.0));
        self.counts.resize(self.counts.len().max(other.counts.len()), 0);
        self.counts
            .iter_mut()
            .zip(&other.counts)
            .for_each(|(own, other)| *own = with(*own, *other));
    }
}

/// The indexes of the GPUs in each of the node's groups.
pub fn gpu_groups(node: &NodeConfig) -> impl Iterator<Item = std::ops::Range<u32>> {
    node.gpus
        .iter()
        .scan(0, |next, group| Some(std::mem::replace(next, *next + group.count)..*next))
}

fn sum(counted: &[Counted], kind: &Counted) -> u64 {
    let same =
        counted.iter().filter(|entry| (&entry.name, &entry.model) == (&kind.name, &kind.model));
    same.fold(0, |sum, it| sum.saturating_add(it.count))
}
