//! The keys of `NodeName`, `DownNodes` and `NodeSet` lines.

use std::rc::Rc;

use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::{GpuGroup, GpuVariables, NodeConfig, NodeResource};

use super::{layout, losses};
use crate::config::node_values::{available_features, threads};
use crate::config::table::key::{KeyTable, key, put, unsupported};
use crate::config::table::unbuilt::{changes, met, not_needed, restricts, warns};
use crate::config::table::value::{
    ValueError, is_any, list, mebibytes, numbers, positive, short_text, whole,
};
use crate::limits::NODE_CPUS;
use crate::syntax::{ExpectedSyntax, array, gres, hostlist, look_up};

/// The values of a `NodeName` line, on top of the `NodeName=DEFAULT` lines before it.
#[derive(Clone, Default)]
pub struct NodeLine {
    cpus: Option<u32>,
    /// `Procs` is the old name of `CPUs`, and counts only if `CPUs` is not given.
    procs: Option<u32>,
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
    state: DeclaredState,
    reason: String,
    cpu_bind: Option<i32>,
    /// The unexpanded host lists of `NodeAddr` and `NodeHostname`.
    addresses: Rc<str>,
    hostnames: Rc<str>,
}

pub const TABLE: KeyTable<NodeLine> = KeyTable {
    place: "a NodeName line",
    supported: &[&[
        key("Boards", |n, v| put(&mut n.boards, positive(v).map(Some))),
        key("CoresPerSocket", |n, v| put(&mut n.cores_per_socket, positive(v).map(Some))),
        key("CoreSpecCount", |n, v| put(&mut n.system_cores, whole(v))),
        key("CpuBind", |n, v| put(&mut n.cpu_bind, layout::cpu_bind(v))),
        key("CPUs", |n, v| put(&mut n.cpus, positive(v).map(Some))),
        key("CpuSpecList", |n, v| put(&mut n.system_cpus, numbers(v, NODE_CPUS))),
        key("Feature", |n, v| put(&mut n.features, features(v))),
        key("Features", |n, v| put(&mut n.features, features(v))),
        key("Gres", |n, v| resources(&mut n.gpus, &mut n.resources, v)),
        key("MemSpecLimit", |n, v| put(&mut n.system_memory_mib, mebibytes(v))),
        key("NodeAddr", |n, v| put(&mut n.addresses, Ok(v.into()))),
        key("NodeHostname", |n, v| put(&mut n.hostnames, Ok(v.into()))),
        key("Procs", |n, v| put(&mut n.procs, positive(v).map(Some))),
        key("RealMemory", |n, v| put(&mut n.memory_mib, mebibytes(v).map(Some))),
        key("Reason", |n, v| put(&mut n.reason, short_text(v))),
        key("Sockets", |n, v| put(&mut n.sockets, positive(v).map(Some))),
        key("SocketsPerBoard", |n, v| put(&mut n.sockets_per_board, positive(v).map(Some))),
        key("State", |n, v| state(&mut n.state, v)),
        key("ThreadsPerCore", |n, v| put(&mut n.threads_per_core, positive(v).map(Some))),
        key("TmpDisk", |n, v| put(&mut n.tmp_disk_mib, mebibytes(v))),
        key("Weight", |n, v| put(&mut n.weight, whole(v).map(Some))),
    ]],
    unbuilt: &[
        restricts("RestrictedCoresPerGPU", "jobs without a GPU could take every core"),
        changes("Gres=mps", "a job that asks for it would get no part of a GPU"),
        changes("GresConf", "the node's devices would be those in gres.conf"),
        warns("Parameters", "the node has only the cluster's SlurmdParameters"),
        warns("Topology", losses::TOPOLOGY),
        not_needed("BcastAddr Port TRESWeights"),
        met("RestrictedCoresPerGPU=0"),
    ],
};

fn state(state: &mut DeclaredState, text: &str) -> Result<(), ValueError> {
    let states = [
        ("CLOUD", DeclaredState::Cloud),
        ("DOWN", DeclaredState::Down),
        ("DRAIN", DeclaredState::Drain),
        ("DRAINED", DeclaredState::Drain),
        ("DRAINING", DeclaredState::Drain),
        ("FAIL", DeclaredState::Fail),
        ("FAILING", DeclaredState::Fail),
        ("FUTURE", DeclaredState::Future),
        ("IDLE", DeclaredState::InService),
        ("UNKNOWN", DeclaredState::InService),
    ];
    let expected = ExpectedSyntax("UNKNOWN, DOWN, DRAIN, FAIL, FAILING, FUTURE or CLOUD");
    put(state, look_up(&states, text).ok_or(expected))
}

fn features(text: &str) -> Result<Vec<String>, ExpectedSyntax> {
    Ok(list(&short_text(text)?).map(String::from).collect())
}

fn resources(
    gpus: &mut Vec<GpuGroup>,
    others: &mut Vec<NodeResource>,
    text: &str,
) -> Result<(), ValueError> {
    gpus.clear();
    others.clear();
    for gres in gres::parse(&short_text(text)?)?.into_iter().filter(|gres| gres.count > 0) {
        if gres.name == gres::GPU {
            let count = gres.count.try_into().unwrap_or(u32::MAX);
            gpus.push(GpuGroup { model: gres.model.into(), count });
        } else {
            others.push(NodeResource { is_shared: gres.is_shared, has: Some(gres.into()) });
        }
    }
    // In Slurm, `mps` divides GPUs. Muster only counts it.
    let names = others.iter().flat_map(|other| &other.has).map(|has| &*has.name);
    unsupported(names.filter(|name| is_any(name, &["mps"])))
}

impl NodeLine {
    pub fn declared_cpus(&self) -> Option<u32> {
        self.cpus.or(self.procs)
    }

    /// Builds the configuration of each node that the line names.
    pub fn finish(self, names: Vec<String>) -> Result<Vec<NodeConfig>, String> {
        let addresses = one_each("NodeAddr", &self.addresses, names.len())?;
        let hostnames = one_each("NodeHostname", &self.hostnames, names.len())?;
        let common = self.into_config();
        let nodes = names.into_iter().zip(addresses).zip(hostnames);
        let named =
            |((name, address), hostname)| NodeConfig { name, address, hostname, ..common.clone() };
        Ok(nodes.map(named).collect())
    }

    /// Builds what the line's nodes have in common. If `CPUs` or `Sockets` is missing, it is
    /// derived from the other. As in Slurm, a `CPUs` that is not the number of sockets, cores or
    /// threads is replaced by the number of threads.
    fn into_config(self) -> NodeConfig {
        let cpus = self.declared_cpus();
        let boards = self.boards.unwrap_or(1);
        let cores_per_socket = self.cores_per_socket.unwrap_or(1);
        let threads_per_core = self.threads_per_core.unwrap_or(1);
        let per_socket = cores_per_socket.saturating_mul(threads_per_core);
        let sockets =
            self.sockets_per_board.map(|count| count.saturating_mul(boards)).or(self.sockets);
        let implied = cpus.filter(|cpus| cpus % per_socket == 0).map(|cpus| cpus / per_socket);
        let sockets = sockets.or(implied).unwrap_or(boards);
        let all_threads = sockets.saturating_mul(per_socket);
        let counts = [sockets, sockets.saturating_mul(cores_per_socket)];
        let mut node = NodeConfig {
            cpus: cpus.filter(|cpus| counts.contains(cpus)).unwrap_or(all_threads),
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
            state: self.state.into(),
            cpu_bind: self.cpu_bind,
            reason: if matches!(self.state, DeclaredState::InService | DeclaredState::Cloud) {
                String::new()
            } else {
                self.reason
            },
            ..NodeConfig::default()
        };
        node.system_cpus = match node.system_cpus.is_empty() {
            true => last_cores(&node, self.system_cores),
            false => whole_cores(&node),
        };
        node
    }
}

/// Expands `list` to a host for each of `count` nodes. A single host applies to all nodes, and an
/// empty list gives empty names.
pub fn one_each(key: &str, list: &str, count: usize) -> Result<Vec<String>, String> {
    let hosts = hostlist::expand(list).map_err(|error| format!("{key}: {error}"))?;
    match hosts.len() {
        0 | 1 => Ok(vec![hosts.concat(); count]),
        listed if listed >= count => Ok(hosts),
        listed => Err(format!("{key} lists {listed} hosts for {count} nodes")),
    }
}

/// Widens `CpuSpecList` to whole cores.
fn whole_cores(node: &NodeConfig) -> Vec<u32> {
    let per_core = threads(node).min(NODE_CPUS);
    let mut cores = Vec::from_iter(node.system_cpus.iter().map(|cpu| cpu / per_core));
    cores.dedup();
    cores.into_iter().flat_map(|core| core * per_core..(core + 1) * per_core).collect()
}

/// Chooses the CPUs for `CoreSpecCount`: the last core of each socket, starting from the last
/// socket, then the cores before those.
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

/// Lists a node's keys and values. The pattern names every field, so a new field cannot be left
/// out.
pub fn describe(node: &NodeConfig) -> Vec<(&'static str, String)> {
    let NodeConfig {
        name: _,
        cpus,
        sockets,
        cores_per_socket,
        threads_per_core,
        memory_mib,
        tmp_disk_mib,
        weight,
        features,
        gpus,
        gpu_devices,
        resources,
        system_cpus,
        system_memory_mib,
        ignores_nvml,
        address,
        hostname,
        state: _,
        reason,
        gpu_variables,
        available_features: listed_features,
        cpu_bind,
        shards,
        finds_amd_gpus,
        is_dynamic: _,
    } = node;
    let numbers = |numbers: &[u32]| array::format(&numbers.iter().copied().collect());
    let others = resources.iter().filter_map(|resource| {
        let mark = if resource.is_shared { "(no_consume)" } else { "" };
        Some(gres::format_counted(resource.has.as_ref()?) + mark)
    });
    let gres = (!gpus.is_empty()).then(|| gres::format_node(gpus)).into_iter().chain(others);
    let devices = gpu_devices.iter();
    let files = devices.clone().flat_map(|it| [&it.file].into_iter().chain(&it.more_files));
    let detects = match (finds_amd_gpus, ignores_nvml) {
        (true, _) => "rsmi",
        (_, true) => "off",
        _ => "nvml",
    };
    vec![
        ("CPUs", cpus.to_string()),
        ("Sockets", sockets.to_string()),
        ("CoresPerSocket", cores_per_socket.to_string()),
        ("ThreadsPerCore", threads_per_core.to_string()),
        ("RealMemory", memory_mib.to_string()),
        ("TmpDisk", tmp_disk_mib.to_string()),
        ("Weight", weight.to_string()),
        ("Features", available_features(node).join(",")),
        ("Gres", Vec::from_iter(gres).join(",")),
        ("File", Vec::from_iter(files.map(String::as_str)).join(",")),
        ("Cores", Vec::from_iter(devices.map(|device| numbers(&device.near_cpus))).join(";")),
        ("CpuSpecList", numbers(system_cpus)),
        ("MemSpecLimit", system_memory_mib.to_string()),
        ("AutoDetect", detects.into()),
        ("CpuBind", layout::show_cpu_bind(*cpu_bind).unwrap_or_default()),
        ("Shards", Vec::from_iter(shards.iter().map(u32::to_string)).join(",")),
        ("NodeAddr", address.clone()),
        ("NodeHostname", hostname.clone()),
        ("State", node.state().as_str_name().replace("IN_SERVICE", "UNKNOWN")),
        ("Reason", reason.clone()),
        ("Flags", gpu_variables.map(gpu_flags).unwrap_or_default()),
        (
            "ActiveFeatures",
            if listed_features.is_empty() { "ALL".into() } else { features.join(",") },
        ),
    ]
}

fn gpu_flags(GpuVariables { nvidia, amd, intel, opencl }: GpuVariables) -> String {
    let flags = [
        (nvidia, "nvidia_gpu_env"),
        (amd, "amd_gpu_env"),
        (intel, "intel_gpu_env"),
        (opencl, "opencl_env"),
        (!(nvidia || amd || intel || opencl), "no_gpu_env"),
    ];
    Vec::from_iter(flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag))).join(",")
}

/// The keys that `scontrol update` may change.
pub const AMENDABLE: KeyTable<NodeConfig> = KeyTable {
    place: "a node that can be updated",
    supported: &[&[
        key(ACTIVE_FEATURES, set_active_features),
        key("AvailableFeatures", set_available_features),
        key("Feature", set_available_features),
        key("Features", set_available_features),
        key("Gres", |n, v| {
            resources(&mut n.gpus, &mut n.resources, v)?;
            n.shards = super::gres::even_shards(n);
            Ok(())
        }),
        key("NodeAddr", |n, v| put(&mut n.address, Ok(unless_own(&n.name, v)))),
        key("NodeHostname", |n, v| put(&mut n.hostname, Ok(unless_own(&n.name, v)))),
        key("Weight", |n, v| put(&mut n.weight, whole(v))),
    ]],
    unbuilt: &[],
};

/// A node's own name stands for no `NodeAddr` or `NodeHostname`.
fn unless_own(name: &str, text: &str) -> String {
    if text == name { String::new() } else { text.into() }
}

/// This key is applied last, because it chooses among the features that the other keys set.
pub const ACTIVE_FEATURES: &str = "ActiveFeatures";

fn set_available_features(node: &mut NodeConfig, text: &str) -> Result<(), ValueError> {
    node.available_features.clear();
    put(&mut node.features, features(text))
}

fn set_active_features(node: &mut NodeConfig, text: &str) -> Result<(), ValueError> {
    let active = features(text)?;
    let available = available_features(node).to_vec();
    if !active.iter().all(|feature| available.contains(feature)) {
        return Err(ValueError::Invalid("Active features not subset of available features".into()));
    }
    let are_all_active = available.iter().all(|feature| active.contains(feature));
    (node.features, node.available_features) =
        if are_all_active { (available, Vec::new()) } else { (active, available) };
    Ok(())
}

/// The values of a `DownNodes` line.
pub struct DownNodes {
    pub state: DeclaredState,
    pub reason: String,
}

pub const DOWN_TABLE: KeyTable<DownNodes> = KeyTable {
    place: "a DownNodes line",
    supported: &[&[
        key("Reason", |down, v| put(&mut down.reason, short_text(v))),
        key("State", |down, v| state(&mut down.state, v)),
    ]],
    unbuilt: &[],
};

/// The values of a `NodeSet` line. The set has the listed nodes and the nodes with the feature.
#[derive(Default)]
pub struct NodeSet {
    pub nodes: String,
    pub feature: Option<String>,
}

pub const SET_TABLE: KeyTable<NodeSet> = KeyTable {
    place: "a NodeSet line",
    supported: &[&[
        key("Feature", |set, v| put(&mut set.feature, short_text(v).map(Some))),
        key("Nodes", |set, v| put(&mut set.nodes, Ok(v.into()))),
    ]],
    unbuilt: &[],
};
