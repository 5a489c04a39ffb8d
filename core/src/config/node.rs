//! The keys of `NodeName` and `NodeSet` lines.

use muster_proto::v1::{GpuGroup, NodeConfig};

use super::key::{Fault, Table, key, put, unsupported};
use super::value::{is_any, list, mebibytes, positive, short_text, whole};
use crate::syntax::gres;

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
}

pub const TABLE: Table<Node> = Table {
    place: "a NodeName line",
    supported: &[
        key("Boards", |n, v| put(&mut n.boards, positive(v).map(Some))),
        key("CoresPerSocket", |n, v| put(&mut n.cores_per_socket, positive(v).map(Some))),
        key("CPUs", cpus),
        key("Feature", features),
        key("Features", features),
        key("Gres", resources),
        key("Procs", cpus),
        key("RealMemory", |n, v| put(&mut n.memory_mib, mebibytes(v).map(Some))),
        key("Sockets", |n, v| put(&mut n.sockets, positive(v).map(Some))),
        key("SocketsPerBoard", |n, v| put(&mut n.sockets_per_board, positive(v).map(Some))),
        key("State", |_, v| unsupported(Some(v).filter(|v| !is_any(v, &["UNKNOWN", "IDLE"])))),
        key("ThreadsPerCore", |n, v| put(&mut n.threads_per_core, positive(v).map(Some))),
        key("TmpDisk", |n, v| put(&mut n.tmp_disk_mib, mebibytes(v))),
        key("Weight", |n, v| put(&mut n.weight, whole(v).map(Some))),
    ],
    not_needed: "BcastAddr NodeAddr NodeHostname Port",
    unsupported: "CoreSpecCount=0 CpuBind=none CpuSpecList MemSpecLimit=0 Reason RestrictedCoresPerGPU=0 Topology",
};

fn cpus(node: &mut Node, text: &str) -> Result<(), Fault> {
    put(&mut node.cpus, positive(text).map(Some))
}

fn features(node: &mut Node, text: &str) -> Result<(), Fault> {
    put(&mut node.features, short_text(text).map(|text| list(&text).map(String::from).collect()))
}

fn resources(node: &mut Node, text: &str) -> Result<(), Fault> {
    let text = short_text(text)?;
    let (gpus, others): (Vec<_>, Vec<_>) =
        gres::parse(&text)?.into_iter().partition(|gres| gres.name == gres::GPU);
    let groups = gpus.iter().filter(|gpus| gpus.count > 0);
    node.gpus = groups
        .map(|gpus| GpuGroup {
            model: gpus.model.into(),
            count: gpus.count.try_into().unwrap_or(u32::MAX),
        })
        .collect();
    unsupported(others.iter().map(|gres| gres.name))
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
        NodeConfig {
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
        }
    }
}

/// The nodes of a host list, and those that have a feature.
#[derive(Default)]
pub struct NodeSet {
    pub nodes: String,
    pub feature: Option<String>,
}

pub const SET_TABLE: Table<NodeSet> = Table {
    place: "a NodeSet line",
    supported: &[
        key("Feature", |set, v| put(&mut set.feature, short_text(v).map(Some))),
        key("Nodes", |set, v| put(&mut set.nodes, Ok(v.into()))),
    ],
    not_needed: "",
    unsupported: "",
};
