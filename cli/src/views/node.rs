//! The facts about a node that `sinfo` and `scontrol` show, and the names of its state.

use muster_core::syntax::gres;
use muster_proto::v1::{Answer, NodeConfig, NodeView, Outage};

use super::ranges;
use super::tres::Tres;
use crate::table::{NA, NULL, Value};

#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub config: &'a NodeConfig,
    pub view: &'a NodeView,
    cluster_has_gpus: bool,
}

/// In the order in which Slurm sorts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Unknown,
    Down,
    Idle,
    Allocated,
    Mixed,
}

/// A state as `sinfo` names it, in the order in which Slurm sorts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shown {
    Unknown,
    Down,
    Idle,
    Allocated,
    Mixed,
    Drained,
    Draining,
    Completing,
}

impl Shown {
    /// The compact name and the long one.
    pub fn names(self) -> [&'static str; 2] {
        match self {
            Self::Unknown => ["unk", "unknown"],
            Self::Down => ["down", "down"],
            Self::Idle => ["idle", "idle"],
            Self::Allocated => ["alloc", "allocated"],
            Self::Mixed => ["mix", "mixed"],
            Self::Drained => ["drain", "drained"],
            Self::Draining => ["drng", "draining"],
            Self::Completing => ["comp", "completing"],
        }
    }
}

impl From<Base> for Shown {
    fn from(base: Base) -> Self {
        match base {
            Base::Unknown => Self::Unknown,
            Base::Down => Self::Down,
            Base::Idle => Self::Idle,
            Base::Allocated => Self::Allocated,
            Base::Mixed => Self::Mixed,
        }
    }
}

impl<'a> Node<'a> {
    pub fn all(answer: &'a Answer) -> Vec<Self> {
        let configs = answer.config.as_ref().map_or(&[][..], |config| &config.nodes);
        let cluster_has_gpus = configs.iter().any(|node| !node.gpus.is_empty());
        let pairs = configs.iter().zip(&answer.nodes);
        pairs.map(|(config, view)| Self { config, view, cluster_has_gpus }).collect()
    }

    pub fn outage(&self) -> Option<&'a Outage> {
        self.view.outage.as_ref()
    }

    pub fn is_drained(&self) -> bool {
        self.outage().is_some_and(|outage| outage.drained)
    }

    pub fn is_silent(&self) -> bool {
        !(self.view.registered && self.view.responding)
    }

    pub fn is_busy(&self) -> bool {
        matches!(self.base(), Base::Allocated | Base::Mixed) || self.view.completing
    }

    /// Whether its free CPUs may be given to jobs.
    pub fn is_in_service(&self) -> bool {
        !self.is_drained() && !matches!(self.base(), Base::Down | Base::Unknown)
    }

    pub fn base(&self) -> Base {
        match self.view.allocated_cpus {
            _ if self.outage().is_some_and(|outage| outage.down) => Base::Down,
            _ if !self.view.registered => Base::Unknown,
            0 => Base::Idle,
            cpus if cpus < self.config.cpus => Base::Mixed,
            _ => Base::Allocated,
        }
    }

    pub fn shown(&self) -> Shown {
        match self.base() {
            _ if self.is_drained() && self.is_busy() => Shown::Draining,
            _ if self.is_drained() => Shown::Drained,
            base if base != Base::Down && self.view.completing => Shown::Completing,
            base => base.into(),
        }
    }

    /// The base state and every flag, as `mixed+drain`.
    pub fn complete_state(&self) -> String {
        let [_, base] = Shown::from(self.base()).names();
        let flags = [
            (self.view.completing, "+completing"),
            (self.is_drained(), "+drain"),
            (self.is_silent(), "+not_responding"),
        ];
        flags
            .iter()
            .filter(|(set, _)| *set)
            .fold(base.into(), |text: String, (_, flag)| text + flag)
    }

    /// Who took it out of service.
    pub fn outage_by(&self) -> Option<&'a str> {
        self.outage().map(|outage| if outage.by.is_empty() { "muster" } else { &outage.by })
    }

    pub fn features(&self) -> Value<'a> {
        Value::from(self.config.features.join(",")).or(NULL)
    }

    pub fn gres(&self) -> Value<'a> {
        Value::from(gres::format_node(&self.config.gpus)).or(NULL)
    }

    pub fn gres_used(&self) -> Value<'a> {
        let none = if self.cluster_has_gpus { "gpu:0".into() } else { NULL };
        let groups = self.gpu_groups(&self.view.allocated_gpus);
        let listed = groups.map(|(name, indexes)| indexed_gpus(&name, &indexes));
        Value::from(listed.collect::<Vec<_>>().join(",")).or(none)
    }

    /// For each model, its name as `gpu:2080ti`, and those of `indexes` that are of it.
    pub fn gpu_groups(&self, indexes: &'a [u32]) -> impl Iterator<Item = (String, Vec<u32>)> + 'a {
        self.config.gpus.iter().scan(0, move |first, group| {
            let range = *first..*first + group.count;
            *first = range.end;
            let colon = if group.model.is_empty() { "" } else { ":" };
            let own = indexes.iter().copied().filter(|index| range.contains(index));
            Some((format!("gpu{colon}{}", group.model), own.collect()))
        })
    }

    /// The version of Slurm that its agent answers as.
    pub fn version(&self) -> Value<'a> {
        let version = crate::options::VERSION.rsplit(' ').next();
        Value::from(version.filter(|_| self.view.registered)).or(NA)
    }

    /// The load average, times 100.
    pub fn load(&self) -> Option<u64> {
        self.view.vitals.map(|vitals| vitals.load.into())
    }

    pub fn free_memory_mib(&self) -> Option<u64> {
        self.view.vitals.map(|vitals| vitals.free_memory_mib)
    }

    pub fn configured(&self) -> Tres {
        let gpus = self.config.gpus.iter().map(|group| u64::from(group.count)).sum();
        let (cpus, memory_mib) = (self.config.cpus.into(), self.config.memory_mib);
        Tres { cpus, memory_mib, gpus, ..Tres::default() }.billed()
    }

    pub fn allocated(&self) -> Tres {
        let (cpus, memory_mib) = (self.view.allocated_cpus.into(), self.view.allocated_memory_mib);
        Tres { cpus, memory_mib, gpus: self.view.allocated_gpus.len() as u64, ..Tres::default() }
    }
}

/// `gpu:2080ti:2(IDX:0-1)`.
pub fn indexed_gpus(name: &str, indexes: &[u32]) -> String {
    let listed = if indexes.is_empty() { "N/A".into() } else { ranges(indexes) };
    format!("{name}:{}(IDX:{listed})", indexes.len())
}

pub fn hundredths(number: u64) -> String {
    format!("{}.{:02}", number / 100, number % 100)
}
