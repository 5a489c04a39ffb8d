//! The keys of `NodeName` and `NodeSet` lines.

use muster_proto::v1::{GpuGroup, NodeConfig, NodeResource};

use super::key::{Fault, Table, key, put, unsupported};
use super::value::{is_any, list, mebibytes, numbers, positive, short_text, whole};
use crate::limits::NODE_CPUS;
use crate::syntax::{Expected, gres};

/// What a line and the defaults before it have said.
#[derive(Clone, Default)]
pub struct Node {
    cpus: Option<u32>,
    boards: Option<u32>,
    sockets: Option<u32>,
    sockets_per_board: Option<u32>,
    cores_per_socket: Option<u32>,
    threads_per_core: Option<u32>,
    memory_mib: Option<u64>,
    tmp_disk_mib: u64,
    weight: Option<u32>,
    features: Vec<String>,
    gpus: Vec<GpuGroup>,
    resources: Vec<NodeResource>,
    system_cores: u32,
    system_cpus: Vec<u32>,
    system_memory_mib: u64,
}

pub const TABLE: Table<Node> = Table {
    place: "a NodeName line",
    supported: &[&[
        key("Boards", |n, v| put(&mut n.boards, positive(v).map(Some))),
        key("CoresPerSocket", |n, v| put(&mut n.cores_per_socket, positive(v).map(Some))),
        key("CoreSpecCount", |n, v| put(&mut n.system_cores, whole(v))),
        key("CPUs", cpus),
        key("CpuSpecList", |n, v| put(&mut n.system_cpus, numbers(v, NODE_CPUS))),
        key("Feature", |n, v| put(&mut n.features, features(v))),
        key("Features", |n, v| put(&mut n.features, features(v))),
        key("Gres", |n, v| resources(&mut n.gpus, &mut n.resources, v)),
        key("MemSpecLimit", |n, v| put(&mut n.system_memory_mib, mebibytes(v))),
        key("Procs", cpus),
        key("RealMemory", |n, v| put(&mut n.memory_mib, mebibytes(v).map(Some))),
        key("Sockets", |n, v| put(&mut n.sockets, positive(v).map(Some))),
        key("SocketsPerBoard", |n, v| put(&mut n.sockets_per_board, positive(v).map(Some))),
        key("State", |_, v| unsupported(Some(v).filter(|v| !is_any(v, &["UNKNOWN", "IDLE"])))),
        key("ThreadsPerCore", |n, v| put(&mut n.threads_per_core, positive(v).map(Some))),
        key("TmpDisk", |n, v| put(&mut n.tmp_disk_mib, mebibytes(v))),
        key("Weight", |n, v| put(&mut n.weight, whole(v).map(Some))),
    ]],
    not_needed: "BcastAddr NodeAddr NodeHostname Port",
    unsupported: "CpuBind=none Reason RestrictedCoresPerGPU=0 Topology",
};

fn cpus(node: &mut Node, text: &str) -> Result<(), Fault> {
    put(&mut node.cpus, positive(text).map(Some))
}

fn features(text: &str) -> Result<Vec<String>, Expected> {
    Ok(list(&short_text(text)?).map(String::from).collect())
}

fn resources(
    gpus: &mut Vec<GpuGroup>,
    others: &mut Vec<NodeResource>,
    text: &str,
) -> Result<(), Fault> {
    (*gpus, *others) = Default::default();
    for gres in gres::parse(&short_text(text)?)?.into_iter().filter(|gres| gres.count > 0) {
        if gres.name == gres::GPU {
            let count = gres.count.try_into().unwrap_or(u32::MAX);
            gpus.push(GpuGroup { model: gres.model.into(), count });
        } else {
            others.push(NodeResource { is_shared: gres.is_shared, has: Some(gres.into()) });
        }
    }
    // In Slurm these two divide GPUs. Here they are only counted.
    let names = others.iter().flat_map(|other| &other.has).map(|has| &*has.name);
    unsupported(names.filter(|name| is_any(name, &["mps", "shard"])))
}

impl Node {
    /// Of the CPUs and the sockets, one that was left out follows from the other.
    pub fn finish(self, name: String) -> NodeConfig {
        let boards = self.boards.unwrap_or(1);
        let cores_per_socket = self.cores_per_socket.unwrap_or(1);
        let threads_per_core = self.threads_per_core.unwrap_or(1);
        let per_socket = cores_per_socket.saturating_mul(threads_per_core);
        let sockets =
            self.sockets_per_board.map(|count| count.saturating_mul(boards)).or(self.sockets);
        let sockets =
            sockets.unwrap_or(self.cpus.map_or(boards, |cpus| (cpus / per_socket).max(1)));
        let mut node = NodeConfig {
            name,
            cpus: self.cpus.unwrap_or(sockets.saturating_mul(per_socket)),
            sockets,
            cores_per_socket,
            threads_per_core,
            memory_mib: self.memory_mib.unwrap_or(1),
            tmp_disk_mib: self.tmp_disk_mib,
            weight: self.weight.unwrap_or(1),
            features: self.features,
            gpus: self.gpus,
            gpu_devices: Vec::new(),
            ignores_nvml: false,
            resources: self.resources,
            system_cpus: self.system_cpus,
            system_memory_mib: self.system_memory_mib,
            ..NodeConfig::default()
        };
        if node.system_cpus.is_empty() {
            node.system_cpus = last_cores(&node, self.system_cores);
        }
        node
    }
}

/// The CPUs of the last core of each socket, from the last socket down, then of the cores before those.
fn last_cores(node: &NodeConfig, count: u32) -> Vec<u32> {
    let per_core = threads(node);
    let cores = node.cpus.min(NODE_CPUS) / per_core;
    let per_socket = (cores / node.sockets).max(1);
    let mut order = Vec::from_iter((0..cores).rev());
    order.sort_by_key(|core| std::cmp::Reverse(core % per_socket));
    order.truncate(count as usize);
    order.sort();
    order.into_iter().flat_map(|core| core * per_core..(core + 1) * per_core).collect()
}

/// How many of the node's CPUs share a core, by its line. A node may declare a CPU for each core.
pub fn threads(node: &NodeConfig) -> u32 {
    let cores = node.sockets.saturating_mul(node.cores_per_socket);
    if cores.checked_mul(node.threads_per_core) == Some(node.cpus) {
        node.threads_per_core
    } else {
        1
    }
}

/// The keys that `scontrol update` may change.
pub const AMENDABLE: Table<NodeConfig> = Table {
    place: "a node that can be updated",
    supported: &[&[
        key("ActiveFeatures", |n, v| put(&mut n.features, features(v))),
        key("AvailableFeatures", |n, v| put(&mut n.features, features(v))),
        key("Feature", |n, v| put(&mut n.features, features(v))),
        key("Features", |n, v| put(&mut n.features, features(v))),
        key("Gres", |n, v| resources(&mut n.gpus, &mut n.resources, v)),
        key("Weight", |n, v| put(&mut n.weight, whole(v))),
    ]],
    not_needed: "",
    unsupported: "",
};

/// The nodes of a host list, and those that have a feature.
#[derive(Default)]
pub struct NodeSet {
    pub nodes: String,
    pub feature: Option<String>,
}

pub const SET_TABLE: Table<NodeSet> = Table {
    place: "a NodeSet line",
    supported: &[&[
        key("Feature", |set, v| put(&mut set.feature, short_text(v).map(Some))),
        key("Nodes", |set, v| put(&mut set.nodes, Ok(v.into()))),
    ]],
    not_needed: "",
    unsupported: "",
};
