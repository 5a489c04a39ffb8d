//! Nodes, partitions, reservations, licences and settings, as `sinfo` and `scontrol show` give them.

use muster_proto::v1::{Answer, Counted, Memory, PartitionConfig, Reservation, memory};
use serde_json::Value as Json;

use super::{object, seconds, text};
use crate::table::{Units, Value};
use crate::views::job::limit_s;
use crate::views::node::Node;
use crate::views::preempt_mode;

pub fn node(node: &Node, partitions: &[&PartitionConfig]) -> Json {
    let (Node { config, view, .. }, [sockets, cores, threads]) = (*node, node.geometry());
    let state = node.complete_state();
    let (base, flags) = state.split_once('+').unwrap_or((&state, ""));
    let flags = flags.split_terminator('+').map(str::to_ascii_uppercase);
    let listed =
        |value: Value| if value == crate::table::NULL { String::new() } else { text(value) };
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
        "tres" => node.configured().list(Units::Fitting),
        "tres_used" => Some(node.allocated().list(Units::Fitting)).filter(|it| !it.is_empty()),
        "weight" => config.weight,
    )
}

pub fn partition(it: &PartitionConfig) -> Json {
    let flags = [
        (it.is_default, "default"),
        (it.hidden, "hidden"),
        (it.root_only, "root_only"),
        (it.whole_nodes, "exclusive"),
    ];
    let minutes = |limit| limit_s(limit).map(|limit| limit / 60);
    let per = |limit: Option<Memory>, per| limit.filter(|it| it.per() == per).map(|it| it.mib);
    object!(
        "allowed_accounts" => it.allow_accounts.join(","),
        "allowed_groups" => it.allow_groups.join(","),
        "allowed_qos" => it.allow_qos.join(","),
        "billing_weights" => &*it.billing_weights,
        "default_memory_per_cpu" => per(it.default_memory, memory::Per::Cpu),
        "default_memory_per_node" => per(it.default_memory, memory::Per::Node),
        "default_time_limit" => it.default_time_minutes.and_then(minutes),
        "denied_accounts" => it.deny_accounts.join(","),
        "denied_qos" => it.deny_qos.join(","),
        "flags" => Vec::from_iter(flags.into_iter().filter_map(|(is_set, name)| is_set.then_some(name))),
        "max_time_limit" => minutes(it.max_time_minutes),
        "maximum_memory_per_cpu" => per(it.max_memory, memory::Per::Cpu),
        "maximum_memory_per_node" => per(it.max_memory, memory::Per::Node),
        "maximum_nodes_per_job" => it.max_nodes,
        "min_nodes_per_job" => it.min_nodes,
        "name" => &*it.name,
        "nodes" => text(Value::hosts(&it.nodes)),
        "preemption_grace_time" => it.grace_s,
        "preemption_mode" => vec![preempt_mode(it).to_ascii_lowercase()],
        "priority_job_factor" => it.priority_factor,
        "priority_tier" => it.priority_tier,
        "qos" => &*it.qos,
        "state" => it.state().as_str_name(),
        "total_nodes" => it.nodes.len(),
    )
}

pub fn reservation(it: &Reservation) -> Json {
    let set = it.flags.unwrap_or_default();
    let flags =
        [(set.maintenance, "MAINT"), (set.overlap, "OVERLAP"), (set.ignore_jobs, "IGNORE_JOBS")];
    object!(
        "accounts" => it.accounts.join(","),
        "end_time" => seconds(it.end_ms),
        "flags" => Vec::from_iter(flags.into_iter().filter_map(|(is_set, name)| is_set.then_some(name))),
        "name" => &*it.name,
        "node_count" => it.nodes.len(),
        "node_list" => text(Value::hosts(&it.nodes)),
        "partition" => &*it.partition,
        "start_time" => seconds(it.start_ms),
        "users" => it.users.join(","),
    )
}

pub fn license(Counted { name, count, .. }: &Counted, answer: &Answer) -> Json {
    let used = answer.licenses_used.iter().find(|it| it.name == *name).map_or(0, |it| it.count);
    object!("LicenseName" => &**name, "Total" => *count, "Used" => used, "Free" => count.saturating_sub(used))
}

pub fn setting((name, value): (&str, String)) -> Json {
    object!("name" => name, "value" => value)
}
