//! Nodes, partitions, reservations, licences and settings, as `sinfo` and `scontrol show` give
//! them.

use muster_proto::v1::{Answer, Counted, Memory, PartitionConfig, Reservation, memory};
use serde_json::Value as Json;

use super::{object, seconds, text};
use crate::table::{CellValue, MemoryUnits};
use crate::views::job::limit_s;
use crate::views::node::DisplayedNode;
use crate::views::partition::preempt_mode;

pub fn node(node: &DisplayedNode, partitions: &[&PartitionConfig]) -> Json {
    let DisplayedNode { config, view, .. } = *node;
    let [sockets, cores, threads] = node.geometry();
    let state = node.complete_state();
    let (base, flags) = state.split_once('+').unwrap_or((&state, ""));
    let flags = flags.split_terminator('+').map(str::to_ascii_uppercase);
    let listed =
        |value: CellValue| if value == crate::table::NULL { String::new() } else { text(value) };
    object!(
        "active_features" => config.features.join(","),
        "address" => view.address.rsplit_once(':').map_or(&*config.name, |(host, _)| host),
        "alloc_cpus" => view.allocated_cpus,
        "alloc_memory" => view.allocated_memory_mib,
        "boards" => 1,
        "boot_time" => seconds(view.boot_ms),
        "cores" => cores,
        "cpu_load" => node.load(),
        "cpus" => config.cpus,
        "features" => muster_slurm::config::available_features(config).join(","),
        "free_memory" => node.free_memory_mib(),
        "gres" => listed(node.gres()),
        "gres_used" => listed(node.gres_used()),
        "hostname" => muster_slurm::config::node_hostname(config),
        "idle_cpus" => node.usable_cpus().saturating_sub(view.allocated_cpus),
        "name" => &*config.name,
        "partitions" => Vec::from_iter(partitions.iter().map(|it| &*it.name)),
        "real_memory" => config.memory_mib,
        "reason" => node.outage().map_or("", |outage| &outage.reason),
        "reason_changed_at" => seconds(node.outage().map(|outage| outage.since_ms)),
        "reason_set_by_user" => node.outage_by(),
        "sockets" => sockets,
        "state" => base,
        "state_flags" => Vec::from_iter(flags),
        "temporary_disk" => config.tmp_disk_mib,
        "threads" => threads,
        "tres" => node.configured().list(MemoryUnits::Fitting),
        "tres_used" => Some(node.allocated().list(MemoryUnits::Fitting)).filter(|it| !it.is_empty()),
        "weight" => config.weight,
    )
}

pub fn partition(partition: &PartitionConfig) -> Json {
    let flags = [
        (partition.is_default, "default"),
        (partition.hidden, "hidden"),
        (partition.root_only, "root_only"),
        (partition.whole_nodes, "exclusive"),
    ];
    let minutes = |limit| limit_s(limit).map(|limit| limit / 60);
    let per = |limit: Option<Memory>, per| {
        limit.filter(|limit| limit.per() == per).map(|limit| limit.mib)
    };
    object!(
        "allowed_accounts" => partition.allow_accounts.join(","),
        "allowed_groups" => partition.allow_groups.join(","),
        "allowed_qos" => partition.allow_qos.join(","),
        "billing_weights" => &*partition.billing_weights,
        "default_memory_per_cpu" => per(partition.default_memory, memory::Per::Cpu),
        "default_memory_per_node" => per(partition.default_memory, memory::Per::Node),
        "default_time_limit" => partition.default_time_minutes.and_then(minutes),
        "denied_accounts" => partition.deny_accounts.join(","),
        "denied_qos" => partition.deny_qos.join(","),
        "flags" => Vec::from_iter(flags.into_iter().filter_map(|(is_set, name)| is_set.then_some(name))),
        "max_time_limit" => minutes(partition.max_time_minutes),
        "maximum_memory_per_cpu" => per(partition.max_memory, memory::Per::Cpu),
        "maximum_memory_per_node" => per(partition.max_memory, memory::Per::Node),
        "maximum_nodes_per_job" => partition.max_nodes,
        "min_nodes_per_job" => partition.min_nodes,
        "name" => &*partition.name,
        "nodes" => text(CellValue::hosts(&partition.nodes)),
        "preemption_grace_time" => partition.grace_s,
        "preemption_mode" => vec![preempt_mode(partition).to_ascii_lowercase()],
        "priority_job_factor" => partition.priority_factor,
        "priority_tier" => partition.priority_tier,
        "qos" => &*partition.qos,
        "state" => partition.state().as_str_name(),
        "total_nodes" => partition.nodes.len(),
    )
}

pub fn reservation(reservation: &Reservation) -> Json {
    let set = reservation.flags.unwrap_or_default();
    let flags =
        [(set.maintenance, "MAINT"), (set.overlap, "OVERLAP"), (set.ignore_jobs, "IGNORE_JOBS")];
    object!(
        "accounts" => reservation.accounts.join(","),
        "end_time" => seconds(reservation.end_ms),
        "flags" => Vec::from_iter(flags.into_iter().filter_map(|(is_set, name)| is_set.then_some(name))),
        "name" => &*reservation.name,
        "node_count" => reservation.nodes.len(),
        "node_list" => text(CellValue::hosts(&reservation.nodes)),
        "partition" => &*reservation.partition,
        "start_time" => seconds(reservation.start_ms),
        "users" => reservation.users.join(","),
    )
}

pub fn license(Counted { name, count, .. }: &Counted, answer: &Answer) -> Json {
    let used = answer.licenses_used.iter().find(|it| it.name == *name).map_or(0, |it| it.count);
    object!("LicenseName" => &**name, "Total" => *count, "Used" => used, "Free" => count.saturating_sub(used))
}

pub fn setting((name, value): (&str, String)) -> Json {
    object!("name" => name, "value" => value)
}
