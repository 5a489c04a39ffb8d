//! The facts about a node that `sinfo` and `scontrol` show, and the names of its state.

use std::collections::BTreeMap;

use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::node_power::{Phase, Wish};
use muster_proto::v1::reboot_terms::NextState;
use muster_proto::v1::{
    Answer, Counted, NodeConfig, NodePower, NodeView, Outage, PartitionConfig, RebootTerms, Share,
};
use muster_slurm::syntax::gres;
use muster_slurm::syntax::weights::BillingRule;

use super::ranges;
use super::tres::{DisplayedTres, GRES, LICENSE};
use crate::table::{CellValue, NA, NULL};

/// Each node's partitions.
pub type PartitionsByNode<'a> = BTreeMap<&'a str, Vec<&'a PartitionConfig>>;

pub(crate) fn memberships(answer: &Answer) -> PartitionsByNode<'_> {
    let mut all = PartitionsByNode::new();
    for partition in answer.config.iter().flat_map(|config| &config.partitions) {
        for node in &partition.nodes {
            all.entry(node).or_default().push(partition);
        }
    }
    all
}

/// One node of an answer, with the values that commands print for it. [`Self::all`] wraps each node
/// of an answer.
#[derive(Clone, Copy)]
pub struct DisplayedNode<'a> {
    pub config: &'a NodeConfig,
    pub view: &'a NodeView,
    /// Whether the declared hardware counts, regardless of what the machine reports.
    overrides: bool,
    pub billing_rule: BillingRule,
}

/// A node's state without its flags, in Slurm's sort order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeBaseState {
    Unknown,
    Down,
    Idle,
    Allocated,
    Mixed,
    Future,
}

/// A node's state as `sinfo` names it, in Slurm's sort order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeDisplayState {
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
    Planned,
    Rebooting,
}

impl NodeDisplayState {
    /// The compact name and the long name.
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
            Self::Planned => ["plnd", "planned"],
            Self::Rebooting => ["boot", "reboot"],
        }
    }
}

impl From<NodeBaseState> for NodeDisplayState {
    fn from(base: NodeBaseState) -> Self {
        match base {
            NodeBaseState::Unknown => Self::Unknown,
            NodeBaseState::Down => Self::Down,
            NodeBaseState::Idle => Self::Idle,
            NodeBaseState::Allocated => Self::Allocated,
            NodeBaseState::Mixed => Self::Mixed,
            NodeBaseState::Future => Self::Future,
        }
    }
}

impl<'a> DisplayedNode<'a> {
    pub fn all(answer: &'a Answer) -> Vec<Self> {
        let configs = answer.config.as_ref().map_or(&[][..], |config| &config.nodes);
        let overrides = answer.config.as_ref().is_some_and(|config| config.config_overrides);
        let billing_rule = answer.config.as_ref().map(BillingRule::of).unwrap_or_default();
        let pairs = configs.iter().zip(&answer.nodes);
        pairs.map(|(config, view)| Self { config, view, overrides, billing_rule }).collect()
    }

    pub fn outage(&self) -> Option<&'a Outage> {
        self.view.outage.as_ref()
    }

    /// The outage, unless it came from a line of `slurm.conf` that gave no reason.
    pub(crate) fn explained_outage(&self) -> Option<&'a Outage> {
        self.outage().filter(|outage| !outage.reason.is_empty())
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.outage().is_some_and(|outage| outage.drained && !outage.failing)
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.outage().is_some_and(|outage| outage.failing)
    }

    /// Whether the node is in the state FUTURE. Commands show such a node only on request.
    pub(crate) fn is_future(&self) -> bool {
        self.outage().is_some_and(|outage| outage.future)
    }

    pub fn is_not_responding(&self) -> bool {
        match self.phase() {
            Phase::On => !(self.is_future() || self.view.registered && self.view.responding),
            phase => phase == Phase::PoweringUp,
        }
    }

    pub fn phase(&self) -> Phase {
        self.view.power.as_ref().map_or(Phase::On, NodePower::phase)
    }

    pub(crate) fn is_asked_to(&self, wishes: &[Wish]) -> bool {
        self.view.power.as_ref().is_some_and(|power| wishes.contains(&power.wish()))
    }

    pub(crate) fn is_to_power_down(&self) -> bool {
        self.is_asked_to(&[Wish::PowerDown, Wish::PowerDownAsap])
    }

    pub(crate) fn is_to_reboot(&self) -> bool {
        self.is_asked_to(&[Wish::Reboot, Wish::RebootAsap])
    }

    pub(crate) fn is_in_the_cloud(&self) -> bool {
        self.config.state() == DeclaredState::Cloud
    }

    pub(crate) fn reboot(&self) -> Option<&'a RebootTerms> {
        self.view.power.as_ref()?.reboot.as_ref()
    }

    /// The state that the node is to have after its reboot, if one was named.
    pub(crate) fn next_state(&self) -> Option<&'static str> {
        Some(self.reboot()?.next_state())
            .filter(|it| *it != NextState::Keep)
            .map(|it| it.as_str_name())
    }

    /// What `sinfo` adds to the name of the state, for the node's power.
    pub fn power_mark(&self) -> Option<&'static str> {
        match self.phase() {
            _ if self.is_to_reboot() => Some("@"),
            Phase::Rebooting => Some("^"),
            Phase::PoweringUp => Some("#"),
            Phase::PoweringDown => Some("%"),
            Phase::PoweredDown => Some("~"),
            Phase::On => self.is_to_power_down().then_some("!"),
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        matches!(self.base(), NodeBaseState::Allocated | NodeBaseState::Mixed)
            || self.view.completing
    }

    /// Whether the node has room, which is being kept for a waiting job.
    pub(crate) fn is_planned(&self) -> bool {
        self.view.planned
            && self.outage().is_none()
            && matches!(self.base(), NodeBaseState::Idle | NodeBaseState::Mixed)
    }

    pub(crate) fn port(&self) -> u16 {
        self.view.address.rsplit(':').next().and_then(|port| port.parse().ok()).unwrap_or(0)
    }

    pub(crate) fn agent_start_ms(&self) -> Option<i64> {
        self.view.vitals.map(|vitals| vitals.agent_start_ms).filter(|time| *time > 0)
    }

    pub(crate) fn system_cores(&self) -> usize {
        self.config
            .system_cpus
            .len()
            .div_ceil(muster_slurm::config::threads(self.config).max(1) as usize)
    }

    /// The GPUs of a share of this node, such as `gpu:2080ti:1(IDX:0)`.
    pub(crate) fn gpus_of(&self, share: &'a Share) -> String {
        let groups = self.gpu_groups(&share.gpus).filter(|(_, own)| !own.is_empty());
        Vec::from_iter(groups.map(|(name, own)| indexed_gpus(&name, &own))).join(",")
    }

    /// The configured resources, with the most that any of `partitions` would bill for them.
    pub(crate) fn billed(&self, partitions: &[&PartitionConfig]) -> DisplayedTres {
        let whole = DisplayedTres { nodes: 1, ..self.configured() };
        let priced = partitions.iter().filter(|it| !it.billing_weights.is_empty());
        let billing =
            priced.map(|it| whole.cost(it, self.billing_rule)).max().unwrap_or(whole.cpus);
        DisplayedTres { nodes: 0, billing, ..whole }
    }

    /// Whether the node's free CPUs may be given to jobs.
    pub(crate) fn is_in_service(&self) -> bool {
        self.outage().is_none() && self.base() != NodeBaseState::Unknown
    }

    /// The CPUs that are not reserved for the system.
    pub(crate) fn usable_cpus(&self) -> u32 {
        self.config.cpus.saturating_sub(self.config.system_cpus.len() as u32)
    }

    /// Sockets, cores per socket and threads per core. A node line without them declares one socket
    /// per CPU. In that case the machine's own figures are shown, if the line declares all of its
    /// CPUs or all of its cores.
    pub(crate) fn geometry(&self) -> [u32; 3] {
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

    pub(crate) fn base(&self) -> NodeBaseState {
        match self.view.allocated_cpus {
            _ if self.is_future() => NodeBaseState::Future,
            _ if self.outage().is_some_and(|outage| outage.down) => NodeBaseState::Down,
            _ if !self.view.registered && self.phase() == Phase::On => NodeBaseState::Unknown,
            0 => NodeBaseState::Idle,
            cpus if cpus < self.usable_cpus() => NodeBaseState::Mixed,
            _ => NodeBaseState::Allocated,
        }
    }

    pub fn display_state(&self) -> NodeDisplayState {
        match self.base() {
            _ if self.phase() == Phase::Rebooting => NodeDisplayState::Rebooting,
            _ if self.is_drained() && self.is_busy() => NodeDisplayState::Draining,
            _ if self.is_drained() => NodeDisplayState::Drained,
            _ if self.is_failing() && self.is_busy() => NodeDisplayState::Failing,
            _ if self.is_failing() => NodeDisplayState::Failed,
            base if base != NodeBaseState::Down && self.view.completing => {
                NodeDisplayState::Completing
            }
            NodeBaseState::Idle | NodeBaseState::Unknown if self.view.in_maintenance => {
                NodeDisplayState::Maintenance
            }
            NodeBaseState::Idle if self.view.reserved && !self.is_not_responding() => {
                NodeDisplayState::Reserved
            }
            NodeBaseState::Idle if self.is_planned() => NodeDisplayState::Planned,
            base => base.into(),
        }
    }

    /// The base state and every flag, as `mixed+drain`.
    pub(crate) fn complete_state(&self) -> String {
        let [_, base] = NodeDisplayState::from(self.base()).names();
        let flags = [
            (self.is_in_the_cloud(), "+cloud"),
            (self.view.completing, "+completing"),
            (self.is_drained(), "+drain"),
            (self.config.is_dynamic, "+dynamic_norm"),
            (self.is_failing(), "+fail"),
            (self.view.in_maintenance, "+maintenance"),
            (self.is_to_power_down(), "+power_down"),
            (self.is_asked_to(&[Wish::PowerUp]), "+power_up"),
            (self.phase() == Phase::PoweredDown, "+powered_down"),
            (self.is_to_reboot(), "+reboot_requested"),
            (self.phase() == Phase::Rebooting, "+reboot_issued"),
            (self.view.reserved, "+reserved"),
            (self.is_not_responding(), "+not_responding"),
            (self.is_planned(), "+planned"),
            (self.phase() == Phase::PoweringUp, "+powering_up"),
            (self.phase() == Phase::PoweringDown, "+powering_down"),
        ];
        flags
            .iter()
            .filter(|(set, _)| *set)
            .fold(base.into(), |text: String, (_, flag)| text + flag)
    }

    /// The user who took the node out of service.
    pub(crate) fn outage_by(&self) -> Option<&'a str> {
        let by = &self.explained_outage()?.by;
        Some(if by.is_empty() { "muster" } else { by })
    }

    pub(crate) fn features(&self) -> CellValue<'a> {
        CellValue::from(muster_slurm::config::available_features(self.config).join(",")).or(NULL)
    }

    pub(crate) fn active_features(&self) -> CellValue<'a> {
        CellValue::from(self.config.features.join(",")).or(NULL)
    }

    pub fn gres(&self) -> CellValue<'a> {
        let gpus = Some(gres::format_node(&self.config.gpus)).filter(|list| !list.is_empty());
        let all = gpus.into_iter().chain(self.resources().map(gres::format_counted));
        CellValue::from(Vec::from_iter(all).join(",")).or(NULL)
    }

    fn resources(&self) -> impl Iterator<Item = &'a Counted> {
        self.config.resources.iter().flat_map(|resource| &resource.has)
    }

    pub(crate) fn gres_used(&self) -> CellValue<'a> {
        let groups = self.gpu_groups(&self.view.allocated_gpus);
        let gpus = groups.map(|(name, indexes)| indexed_gpus(&name, &indexes));
        let others = self.resources().map(|has| {
            let given = self.view.allocated_resources.iter();
            let alike =
                given.filter(|counted| counted.name == has.name && counted.model == has.model);
            gres::format_counted(&Counted { count: alike.map(|it| it.count).sum(), ..has.clone() })
        });
        CellValue::from(Vec::from_iter(gpus.chain(others)).join(",")).or(NULL)
    }

    /// For each GPU model, its name (such as `gpu:2080ti`) and those of `indexes` that belong to
    /// the model.
    pub(crate) fn gpu_groups(
        &self,
        indexes: &'a [u32],
    ) -> impl Iterator<Item = (String, Vec<u32>)> + 'a {
        self.config.gpus.iter().scan(0, move |first, group| {
            let range = *first..*first + group.count;
            *first = range.end;
            let colon = if group.model.is_empty() { "" } else { ":" };
            let own = indexes.iter().copied().filter(|index| range.contains(index));
            Some((format!("gpu{colon}{}", group.model), own.collect()))
        })
    }

    /// The version of Slurm that the node's agent reports.
    pub fn version(&self) -> CellValue<'a> {
        if self.view.registered { crate::options::RELEASE.into() } else { NA }
    }

    /// The load average, times 100.
    pub fn load(&self) -> Option<u64> {
        self.view.vitals.map(|vitals| vitals.load.into())
    }

    /// The free memory, not counting what is reserved for the system.
    pub(crate) fn free_memory_mib(&self) -> Option<u64> {
        let free = self.view.vitals?.free_memory_mib;
        Some(match self.config.system_memory_mib {
            0 => free,
            kept => free.min(self.config.memory_mib.saturating_sub(kept)),
        })
    }

    pub fn configured(&self) -> DisplayedTres {
        let gpus = self.config.gpus.iter().map(|group| u64::from(group.count)).sum();
        let cpus = self.usable_cpus().into();
        let memory_mib = self.config.memory_mib;
        DisplayedTres { cpus, memory_mib, billing: cpus, gpus, ..DisplayedTres::default() }.with(
            GRES,
            self.resources(),
            1,
        )
    }

    pub fn allocated(&self) -> DisplayedTres {
        let cpus = self.view.allocated_cpus.into();
        let memory_mib = self.view.allocated_memory_mib;
        DisplayedTres {
            cpus,
            memory_mib,
            gpus: self.view.allocated_gpus.len() as u64,
            ..DisplayedTres::default()
        }
        .with(GRES, &self.view.allocated_resources, 1)
    }
}

/// Writes GPUs with their indexes, such as `gpu:2080ti:2(IDX:0-1)`.
pub(crate) fn indexed_gpus(name: &str, indexes: &[u32]) -> String {
    let listed = if indexes.is_empty() { "N/A".into() } else { ranges(indexes) };
    format!("{name}:{}(IDX:{listed})", indexes.len())
}

pub(crate) fn hundredths(number: u64) -> String {
    format!("{}.{:02}", number / 100, number % 100)
}

/// The names of the generic resources and licences that the cluster has.
pub(crate) fn site_tres_names(answer: &Answer) -> Vec<String> {
    let nodes: DisplayedTres =
        DisplayedNode::all(answer).iter().map(DisplayedNode::configured).sum();
    let all = nodes.with(LICENSE, answer.config.iter().flat_map(|config| &config.licenses), 1);
    let gpus = (all.gpus > 0).then(|| "gres/gpu".into());
    gpus.into_iter().chain(all.others.into_keys()).collect()
}

/// Counts the nodes: allocated, idle, other and total.
pub(crate) fn node_counts(nodes: &[DisplayedNode]) -> [u64; 4] {
    let busy = nodes.iter().filter(|node| node.is_busy()).count();
    let idle = nodes.iter().filter(|node| !node.is_busy() && node.is_in_service()).count();
    [busy, idle, nodes.len() - busy - idle, nodes.len()].map(|count| count as u64)
}

/// Counts the CPUs: allocated, idle, other and total. CPUs that are reserved for the system count
/// as other.
pub(crate) fn cpu_counts(nodes: &[DisplayedNode]) -> [u64; 4] {
    nodes.iter().fold([0; 4], |[busy, idle, other, total], node| {
        let all = u64::from(node.config.cpus);
        let used = u64::from(node.view.allocated_cpus);
        let free = u64::from(node.usable_cpus()).saturating_sub(used);
        let free = if node.is_in_service() { free } else { 0 };
        [busy + used, idle + free, other + all.saturating_sub(used + free), total + all]
    })
}
