//! Nodes, partitions, reservations, licences and controllers, as `sinfo` and `scontrol` give them.

use muster_proto::v1::controller_status::Role;
use muster_proto::v1::{Answer, ControllerStatus, Counted, Memory, PartitionConfig, memory};
use muster_slurm::config::{available_features, node_addr, node_hostname};
use serde_json::Value as Json;

use super::values::{NO_LIST, infinite, limit, record, seconds, unset};
use super::{flags, number, text, time};
use crate::table::{CellValue, MemoryUnits, NA, NULL};
use crate::views::controllers::ranked;
use crate::views::job::limit_s;
use crate::views::license::DisplayedLicense;
use crate::views::node::{DisplayedNode, cpu_counts, memberships, node_counts};
use crate::views::partition::PartitionSizes;
use crate::views::reservation::DisplayedReservation;

/// The bit by which Slurm marks an amount of memory as per CPU.
const PER_CPU: u64 = 1 << 63;

/// The text of a value, or nothing where Slurm's text says that there is none.
fn listed(value: CellValue) -> String {
    if value == NULL || value == NA { String::new() } else { text(value) }
}

fn states(node: &DisplayedNode) -> Vec<String> {
    node.complete_state().split('+').map(str::to_ascii_uppercase).collect()
}

/// The records of some of an answer's nodes.
pub fn nodes<'a>(
    answer: &'a Answer,
    shown: impl IntoIterator<Item = DisplayedNode<'a>>,
) -> impl Iterator<Item = Json> {
    let memberships = memberships(answer);
    shown
        .into_iter()
        .map(move |it| node(&it, memberships.get(&*it.config.name).map_or(&[], Vec::as_slice)))
}

fn node(node: &DisplayedNode, partitions: &[&PartitionConfig]) -> Json {
    let DisplayedNode { config, view, .. } = *node;
    let [sockets, cores, threads] = node.geometry();
    let hardware = view.hardware.clone().unwrap_or_default();
    record!(
        "active_features" => config.features.clone(),
        "address" => node_addr(config),
        "alloc_cpus" => view.allocated_cpus,
        "alloc_idle_cpus" => node.usable_cpus().saturating_sub(view.allocated_cpus),
        "alloc_memory" => view.allocated_memory_mib,
        "architecture" => hardware.architecture,
        "boards" => 1,
        "boot_time" => time(view.boot_ms),
        "burstbuffer_network_address" => "",
        "cluster_name" => "",
        "comment" => &*view.comment,
        "cores" => cores,
        "cpu_binding" => 0,
        "cpu_load" => node.load().unwrap_or(0),
        "cpus" => config.cpus,
        "effective_cpus" => node.usable_cpus(),
        "energy.average_watts" => 0,
        "energy.base_consumed_energy" => 0,
        "energy.consumed_energy" => 0,
        "energy.current_watts" => number(0),
        "energy.last_collected" => 0,
        "energy.previous_consumed_energy" => 0,
        "external_sensors" => serde_json::Map::new(),
        "extra" => &*view.extra,
        "features" => available_features(config).to_vec(),
        "free_mem" => number(node.free_memory_mib()),
        "gpu_spec" => "",
        "gres" => listed(node.gres()),
        "gres_drained" => "N/A",
        "gres_used" => listed(node.gres_used()),
        "hostname" => node_hostname(config),
        "instance_id" => &*view.instance_id,
        "instance_type" => &*view.instance_type,
        "last_busy" => time(view.last_busy_ms),
        "mcs_label" => "",
        "name" => &*config.name,
        "next_state_after_reboot" => vec![node.next_state().unwrap_or("INVALID")],
        "operating_system" => hardware.operating_system,
        "owner" => "",
        "partitions" => Vec::from_iter(partitions.iter().map(|it| &*it.name)),
        "port" => node.port(),
        "power" => serde_json::Map::new(),
        "real_memory" => config.memory_mib,
        "reason" => node.outage().map_or("", |outage| &outage.reason),
        "reason_changed_at" => time(node.explained_outage().map(|outage| outage.since_ms)),
        "reason_set_by_user" => node.outage_by().unwrap_or_default(),
        "res_cores_per_gpu" => 0,
        "reservation" => &*view.reservation,
        "resume_after" => time(node.outage().and_then(|outage| outage.resume_ms)),
        "slurmd_start_time" => time(node.agent_start_ms()),
        "sockets" => sockets,
        "specialized_cores" => node.system_cores(),
        "specialized_cpus" => crate::views::ranges(&config.system_cpus),
        "specialized_memory" => config.system_memory_mib,
        "state" => states(node),
        "temporary_disk" => config.tmp_disk_mib,
        "threads" => threads,
        "tres" => node.billed(partitions).list(MemoryUnits::Fitting),
        "tres_used" => node.allocated().list(MemoryUnits::Fitting),
        "tres_weighted" => f64::from(view.allocated_cpus),
        "version" => listed(node.version()),
        "weight" => config.weight,
    )
}

/// One row of `sinfo`. Its nodes agree in all that is not given as a range or a count.
pub fn node_group(partition_record: Json, nodes: &[DisplayedNode]) -> Option<Json> {
    let first = nodes.first()?;
    let range = |figure: fn(&DisplayedNode) -> u64| {
        let all = || nodes.iter().map(figure);
        record!("minimum" => all().min(), "maximum" => all().max())
    };
    let names = |name: fn(&muster_proto::v1::NodeConfig) -> &str| {
        Vec::from_iter(nodes.iter().map(|node| name(node.config)))
    };
    let free = || nodes.iter().filter_map(DisplayedNode::free_memory_mib);
    let [busy_nodes, idle_nodes, other_nodes, all_nodes] = node_counts(nodes);
    let [busy_cpus, idle_cpus, other_cpus, all_cpus] = cpu_counts(nodes);
    Some(record!(
        "cluster" => "",
        "comment" => &*first.view.comment,
        "cores" => range(|node| node.geometry()[1].into()),
        "cpus" => range(|node| node.config.cpus.into()),
        "cpus.allocated" => busy_cpus,
        "cpus.idle" => idle_cpus,
        "cpus.load" => range(|node| node.load().unwrap_or(0)),
        "cpus.other" => other_cpus,
        "cpus.per_node.max" => partition_record["maximums"]["cpus_per_node"].clone(),
        "cpus.total" => all_cpus,
        "disk" => range(|node| node.config.tmp_disk_mib),
        "extra" => &*first.view.extra,
        "features.active" => listed(first.active_features()),
        "features.total" => listed(first.features()),
        "gres.total" => listed(first.gres()),
        "gres.used" => listed(first.gres_used()),
        "memory" => range(|node| node.config.memory_mib),
        "memory.allocated" => first.view.allocated_memory_mib,
        "memory.free.maximum" => number(free().max()),
        "memory.free.minimum" => number(free().min()),
        "node.state" => states(first),
        "nodes.addresses" => names(node_addr),
        "nodes.allocated" => busy_nodes,
        "nodes.hostnames" => names(node_hostname),
        "nodes.idle" => idle_nodes,
        "nodes.nodes" => names(|node| &node.name),
        "nodes.other" => other_nodes,
        "nodes.total" => all_nodes,
        "partition" => partition_record,
        "port" => first.port(),
        "reason.description" => first.outage().map_or("", |outage| &outage.reason),
        "reason.time" => seconds(first.explained_outage().map(|outage| outage.since_ms)),
        "reason.user" => first.outage_by().unwrap_or_default(),
        "reservation" => &*first.view.reservation,
        "resource_spec.cpus" => crate::views::ranges(&first.config.system_cpus),
        "resource_spec.memory" => first.config.system_memory_mib,
        "sockets" => range(|node| node.geometry()[0].into()),
        "threads" => range(|node| node.geometry()[2].into()),
        "weight" => range(|node| node.config.weight.into()),
    ))
}

pub fn partition(partition: &PartitionConfig, sizes: &PartitionSizes) -> Json {
    let minutes = |minutes| limit(limit_s(minutes).map(|limit| limit / 60));
    let per = |limit: Option<Memory>, per| {
        let limit = limit.unwrap_or_default();
        number((limit.per() == per).then_some(limit.mib))
    };
    let marked = |limit: Option<Memory>| {
        limit.map_or(0, |it| it.mib | if it.per() == memory::Per::Cpu { PER_CPU } else { 0 })
    };
    let tres = sizes.of(partition);
    let shares = u32::from(!partition.whole_nodes);
    record!(
        "accounts.allowed" => partition.allow_accounts.join(","),
        "accounts.deny" => partition.deny_accounts.join(","),
        "alternate" => "",
        "cluster" => "",
        "cpus.task_binding" => 0,
        "cpus.total" => tres.cpus,
        "defaults.job" => crate::views::partition::job_defaults(partition),
        "defaults.memory_per_cpu" => marked(partition.default_memory).cast_signed(),
        "defaults.partition_memory_per_cpu" => per(partition.default_memory, memory::Per::Cpu),
        "defaults.partition_memory_per_node" => per(partition.default_memory, memory::Per::Node),
        "defaults.time" => partition.default_time_minutes.map_or_else(unset, minutes),
        "grace_time" => partition.grace_s,
        "groups.allowed" => partition.allow_groups.join(","),
        "maximums.cpus_per_node" => limit(partition.max_cpus_per_node),
        "maximums.cpus_per_socket" => infinite(),
        "maximums.memory_per_cpu" => marked(partition.max_memory).cast_signed(),
        "maximums.nodes" => limit(partition.max_nodes),
        "maximums.over_time_limit" => partition.over_time_minutes.map_or_else(unset, minutes),
        "maximums.oversubscribe.flags" => NO_LIST,
        "maximums.oversubscribe.jobs" => shares,
        "maximums.partition_memory_per_cpu" => per(partition.max_memory, memory::Per::Cpu),
        "maximums.partition_memory_per_node" => per(partition.max_memory, memory::Per::Node),
        "maximums.shares" => shares,
        "maximums.time" => minutes(partition.max_time_minutes),
        "minimums.nodes" => partition.min_nodes,
        "name" => &*partition.name,
        "node_sets" => "",
        "nodes.allowed_allocation" => &*partition.submit_hosts,
        "nodes.configured" => text(CellValue::hosts(&partition.nodes)),
        "nodes.total" => partition.nodes.len(),
        "partition.state" => vec![partition.state().as_str_name()],
        "priority.job_factor" => partition.priority_factor,
        "priority.tier" => partition.priority_tier,
        "qos.allowed" => partition.allow_qos.join(","),
        "qos.assigned" => &*partition.qos,
        "qos.deny" => partition.deny_qos.join(","),
        "select_type" => NO_LIST,
        "suspend_time" => unset(),
        "timeouts.resume" => unset(),
        "timeouts.suspend" => unset(),
        "tres.billing_weights" => &*partition.billing_weights,
        "tres.configured" => tres.list(MemoryUnits::Fitting),
    )
}

pub fn reservation(shown: &DisplayedReservation) -> Json {
    let reservation = shown.reservation;
    let cores = shown.core_ids().map(|(node, ids)| record!("node" => node, "core" => ids));
    record!(
        "accounts" => reservation.accounts.join(","),
        "burst_buffer" => "",
        "core_count" => shown.cores(),
        "core_specializations" => Vec::from_iter(cores),
        "end_time" => time(shown.span.end.0),
        "features" => &*reservation.features,
        "flags" => flags(shown.flags().into_iter().map(|name| (true, name))),
        "groups" => "",
        "licenses" => text(shown.licenses()),
        "max_start_delay" => 0,
        "name" => &*reservation.name,
        "node_count" => reservation.nodes.len(),
        "node_list" => text(CellValue::hosts(&reservation.nodes)),
        "partition" => &*reservation.partition,
        "purge_completed.time" => number(reservation.purge_after_s()),
        "start_time" => time(shown.span.start.0),
        "tres" => shown.tres().list(MemoryUnits::Fitting),
        "users" => reservation.users.join(","),
        "watts" => serde_json::Map::new(),
    )
}

pub fn license(license: DisplayedLicense) -> Json {
    let DisplayedLicense { all: Counted { name, count, .. }, used, reserved } = license;
    record!(
        "LicenseName" => &**name,
        "Total" => *count,
        "Used" => used,
        "Free" => count.saturating_sub(used),
        "Remote" => false,
        "Reserved" => reserved,
        "LastConsumed" => 0,
        "LastDeficit" => 0,
        "LastUpdate" => 0,
    )
}

/// `latency_us` is how long it took to ask all the controllers.
pub fn pings(controllers: &[ControllerStatus], latency_us: u64) -> Vec<Json> {
    let ping = |(mode, controller): (String, &ControllerStatus)| {
        let is_up = controller.role() != Role::Unreachable;
        record!(
            "hostname" => &*controller.name,
            "pinged" => if is_up { "UP" } else { "DOWN" },
            "responding" => is_up,
            "latency" => latency_us,
            "primary" => mode == "primary",
            "mode" => mode,
        )
    };
    ranked(controllers).into_iter().map(ping).collect()
}

pub fn setting((name, value): (String, String)) -> Json {
    record!("name" => name, "value" => value)
}
