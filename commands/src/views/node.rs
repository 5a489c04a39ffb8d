//! The facts about a node that `sinfo` and `scontrol` show, and the names of its state.

use std::collections::BTreeMap;

use muster_proto::v1::{Answer, Counted, NodeConfig, NodeView, Outage, PartitionConfig};
use muster_slurm::syntax::gres;

use super::ranges;
use super::tres::{GRES, Tres};
use crate::table::{NA, NULL, Value};

/// Each node's partitions.
pub type Memberships<'a> = BTreeMap<&'a str, Vec<&'a PartitionConfig>>;

pub fn memberships(answer: &Answer) -> Memberships<'_> {
    let mut all = Memberships::new();
    for partition in answer.config.iter().flat_map(|config| &config.partitions) {
        for node in &partition.nodes {
            all.entry(node).or_default().push(partition);
        }
    }
    all
}

#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub config: &'a NodeConfig,
    pub view: &'a NodeView,
    cluster_has_gpus: bool,
    /// Whether the node is taken to be as it is declared, whatever the machine has.
    overrides: bool,
    /// `PriorityFlags=MAX_TRES`.
    pub bills_the_most: bool,
}

/// In the order in which Slurm sorts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Unknown,
    Down,
    Idle,
    Allocated,
    Mixed,
    Future,
}

/// A state as `sinfo` names it, in the order in which Slurm sorts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shown {
    Unknown,
    Down,
    Idle,
    Allocated,
    Mixed,
    Future,
    Drained,
    Draining,
    Completing,
    Failed,
    Failing,
    Reserved,
    Maintenance,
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
            Self::Future => ["futr", "future"],
            Self::Failed => ["fail", "fail"],
            Self::Failing => ["failg", "failing"],
            Self::Drained => ["drain", "drained"],
            Self::Draining => ["drng", "draining"],
            Self::Completing => ["comp", "completing"],
            Self::Reserved => ["resv", "reserved"],
            Self::Maintenance => ["maint", "maint"],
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
            Base::Future => Self::Future,
        }
    }
}

impl<'a> Node<'a> {
    pub fn all(answer: &'a Answer) -> Vec<Self> {
        let configs = answer.config.as_ref().map_or(&[][..], |config| &config.nodes);
        let cluster_has_gpus = configs.iter().any(|node| !node.gpus.is_empty());
        let overrides = answer.config.as_ref().is_some_and(|config| config.config_overrides);
        let bills_the_most = answer.config.as_ref().is_some_and(|config| config.bills_the_most);
        let pairs = configs.iter().zip(&answer.nodes);
        pairs
            .map(|(config, view)| Self {
                config,
                view,
                cluster_has_gpus,
                overrides,
                bills_the_most,
            })
            .collect()
    }

    pub fn outage(&self) -> Option<&'a Outage> {
        self.view.outage.as_ref()
    }

    /// The outage, unless it came from a line of `slurm.conf` that gave no reason.
    pub fn explained_outage(&self) -> Option<&'a Outage> {
        self.outage().filter(|outage| !outage.reason.is_empty())
    }

    pub fn is_drained(&self) -> bool {
        self.outage().is_some_and(|outage| outage.drained && !outage.failing)
    }

    pub fn is_failing(&self) -> bool {
        self.outage().is_some_and(|outage| outage.failing)
    }

    /// Commands show such a node only when they are asked to.
    pub fn is_future(&self) -> bool {
        self.outage().is_some_and(|outage| outage.future)
    }

    pub fn is_silent(&self) -> bool {
        !(self.is_future() || self.view.registered && self.view.responding)
    }

    pub fn is_busy(&self) -> bool {
        matches!(self.base(), Base::Allocated | Base::Mixed) || self.view.completing
    }

    /// Whether its free CPUs may be given to jobs.
    pub fn is_in_service(&self) -> bool {
        self.outage().is_none() && self.base() != Base::Unknown
    }

    /// Those that are not kept for the system.
    pub fn usable_cpus(&self) -> u32 {
        self.config.cpus.saturating_sub(self.config.system_cpus.len() as u32)
    }

    /// Sockets, cores in each and threads in each. A line without them reads as a socket for each CPU,
    /// and then the machine's are shown, if the line has all its CPUs or all its cores.
    pub fn geometry(&self) -> [u32; 3] {
        let NodeConfig { cpus, sockets, cores_per_socket, threads_per_core, .. } = *self.config;
        let declared = [sockets, cores_per_socket, threads_per_core];
        let found = self.view.hardware.as_ref().and_then(|found| {
            let cores = found.cpus.checked_div(found.threads_per_core)?;
            let is_whole = cpus == found.cpus || cpus == cores;
            let per_socket = cores.checked_div(found.sockets).filter(|_| is_whole)?;
            Some([found.sockets, per_socket, found.threads_per_core])
        });
        found.filter(|_| declared == [cpus, 1, 1] && !self.overrides).unwrap_or(declared)
    }

    pub fn base(&self) -> Base {
        match self.view.allocated_cpus {
            _ if self.is_future() => Base::Future,
            _ if self.outage().is_some_and(|outage| outage.down) => Base::Down,
            _ if !self.view.registered => Base::Unknown,
            0 => Base::Idle,
            cpus if cpus < self.usable_cpus() => Base::Mixed,
            _ => Base::Allocated,
        }
    }

    pub fn shown(&self) -> Shown {
        match self.base() {
            _ if self.is_drained() && self.is_busy() => Shown::Draining,
            _ if self.is_drained() => Shown::Drained,
            _ if self.is_failing() && self.is_busy() => Shown::Failing,
            _ if self.is_failing() => Shown::Failed,
            base if base != Base::Down && self.view.completing => Shown::Completing,
            Base::Idle | Base::Unknown if self.view.in_maintenance => Shown::Maintenance,
            Base::Idle if self.view.reserved && !self.is_silent() => Shown::Reserved,
            base => base.into(),
        }
    }

    /// The base state and every flag, as `mixed+drain`.
    pub fn complete_state(&self) -> String {
        let [_, base] = Shown::from(self.base()).names();
        let flags = [
            (self.view.completing, "+completing"),
            (self.is_drained(), "+drain"),
            (self.is_failing(), "+fail"),
            (self.view.in_maintenance, "+maintenance"),
            (self.view.reserved, "+reserved"),
            (self.is_silent(), "+not_responding"),
        ];
        flags
            .iter()
            .filter(|(set, _)| *set)
            .fold(base.into(), |text: String, (_, flag)| text + flag)
    }

    /// Who took it out of service.
    pub fn outage_by(&self) -> Option<&'a str> {
        let by = &self.explained_outage()?.by;
        Some(if by.is_empty() { "muster" } else { by })
    }

    pub fn features(&self) -> Value<'a> {
        Value::from(muster_slurm::config::available_features(self.config).join(",")).or(NULL)
    }

    pub fn active_features(&self) -> Value<'a> {
        Value::from(self.config.features.join(",")).or(NULL)
    }

    pub fn gres(&self) -> Value<'a> {
        let gpus = Some(gres::format_node(&self.config.gpus)).filter(|list| !list.is_empty());
        let all = gpus.into_iter().chain(self.resources().map(gres::format_counted));
        Value::from(Vec::from_iter(all).join(",")).or(NULL)
    }

    fn resources(&self) -> impl Iterator<Item = &'a Counted> {
        self.config.resources.iter().flat_map(|resource| &resource.has)
    }

    pub fn gres_used(&self) -> Value<'a> {
        let groups = self.gpu_groups(&self.view.allocated_gpus);
        let gpus = groups.map(|(name, indexes)| indexed_gpus(&name, &indexes));
        let none = (self.cluster_has_gpus && self.config.gpus.is_empty()).then(|| "gpu:0".into());
        let others = self.resources().map(|has| {
            let given = self.view.allocated_resources.iter();
            let alike = given.filter(|it| it.name == has.name && it.model == has.model);
            gres::format_counted(&Counted { count: alike.map(|it| it.count).sum(), ..has.clone() })
        });
        Value::from(Vec::from_iter(gpus.chain(none).chain(others)).join(",")).or(NULL)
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

    /// Without what is kept for the system.
    pub fn free_memory_mib(&self) -> Option<u64> {
        let free = self.view.vitals?.free_memory_mib;
        Some(match self.config.system_memory_mib {
            0 => free,
            kept => free.min(self.config.memory_mib.saturating_sub(kept)),
        })
    }

    pub fn configured(&self) -> Tres {
        let gpus = self.config.gpus.iter().map(|group| u64::from(group.count)).sum();
        let (cpus, memory_mib) = (self.usable_cpus().into(), self.config.memory_mib);
        Tres { cpus, memory_mib, billing: cpus, gpus, ..Tres::default() }.with(
            GRES,
            self.resources(),
            1,
        )
    }

    pub fn allocated(&self) -> Tres {
        let (cpus, memory_mib) = (self.view.allocated_cpus.into(), self.view.allocated_memory_mib);
        Tres { cpus, memory_mib, gpus: self.view.allocated_gpus.len() as u64, ..Tres::default() }
            .with(GRES, &self.view.allocated_resources, 1)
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
