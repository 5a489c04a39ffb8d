//! The records of nodes and partitions, and the state of the controllers.

use std::io;

use muster_proto::v1::controller_status::Role;
use muster_proto::v1::{ControllerStatus, Memory, PartitionConfig, memory};
use muster_slurm::config::{node_addr, node_hostname};
use muster_slurm::units::Minutes;

use super::record::{ScontrolRecord, pairs};
use crate::table::{CellValue, MemoryUnits, NA, NULL, TableWriter};
use crate::views::controllers::ranked;
use crate::views::node::{DisplayedNode, PartitionsByNode, hundredths};
use crate::views::partition::{PartitionSizes, job_defaults, preempt_mode};
use crate::views::ranges;

pub fn node<'a>(
    node: &DisplayedNode<'a>,
    memberships: &PartitionsByNode,
    details: bool,
    page: &TableWriter,
) -> ScontrolRecord<'a> {
    let DisplayedNode { config, view, .. } = *node;
    let [sockets, cores, threads] = node.geometry();
    let mut record = ScontrolRecord::default();
    let hardware = view.hardware.as_ref().filter(|found| !found.architecture.is_empty());
    match hardware {
        Some(found) => {
            pairs!(record, "NodeName" => &config.name, "Arch" => &found.architecture, "CoresPerSocket" => cores)
        }
        None => pairs!(record, "NodeName" => &config.name, "CoresPerSocket" => cores),
    }
    pairs!(record,
        "CPUAlloc" => view.allocated_cpus, "CPUEfctv" => node.usable_cpus(), "CPUTot" => config.cpus,
        "CPULoad" => CellValue::from(node.load().map(hundredths)).or(NA));
    pairs!(record, "AvailableFeatures" => node.features());
    pairs!(record, "ActiveFeatures" => node.active_features());
    pairs!(record, "Gres" => node.gres());
    if details {
        pairs!(record, "GresDrain" => NA);
        if node.gres() != NULL {
            pairs!(record, "GresUsed" => node.gres_used());
        }
    }
    pairs!(record,
        "NodeAddr" => node_addr(config), "NodeHostName" => node_hostname(config),
        "Version" => node.version());
    record.optional("OS", hardware.map(|found| &found.operating_system));
    pairs!(record,
        "RealMemory" => config.memory_mib, "AllocMem" => view.allocated_memory_mib,
        "FreeMem" => CellValue::from(node.free_memory_mib()).or(NA),
        "Sockets" => sockets, "Boards" => 1);
    kept_for_the_system(&mut record, node);
    pairs!(record,
        "State" => node.complete_state().to_uppercase(), "ThreadsPerCore" => threads,
        "TmpDisk" => config.tmp_disk_mib, "Weight" => config.weight, "Owner" => NA,
        "MCS_label" => NA);
    record.optional("NextState", node.next_state());
    let partitions = memberships.get(config.name.as_str());
    let names = partitions.map(|all| Vec::from_iter(all.iter().map(|it| &*it.name)).join(","));
    record.optional("Partitions", names);
    pairs!(record,
        "BootTime" => CellValue::time_or(view.boot_ms, "None"),
        "SlurmdStartTime" => CellValue::time_or(node.agent_start_ms(), "None"));
    pairs!(record,
        "LastBusyTime" => CellValue::time(view.last_busy_ms),
        "ResumeAfterTime" => CellValue::time_or(node.outage().and_then(|it| it.resume_ms), "None"));
    let billed = node.billed(partitions.map_or(&[], Vec::as_slice));
    pairs!(record, "CfgTRES" => billed.list(MemoryUnits::Fitting));
    pairs!(record, "AllocTRES" => node.allocated().list(MemoryUnits::Fitting));
    pairs!(record, "CurrentWatts" => 0, "AveWatts" => 0);
    record.line(Vec::new());
    if let (Some(outage), Some(by)) = (node.outage(), node.outage_by()) {
        let since = CellValue::time(outage.since_ms);
        pairs!(record, "Reason" => format!("{} [{by}@{}]", outage.reason, page.text(&since)));
    } else {
        record.optional("Reason", node.reboot().map(|terms| &terms.reason));
    }
    record.optional("Comment", &view.comment);
    record.optional("Extra", &view.extra);
    let instance = [("InstanceId", &view.instance_id), ("InstanceType", &view.instance_type)];
    let instance = instance.into_iter().filter(|(_, value)| !value.is_empty());
    let instance = Vec::from_iter(instance.map(|(key, value)| (key, CellValue::from(value))));
    if !instance.is_empty() {
        record.line(instance);
    }
    record.optional("ReservationName", &view.reservation);
    if let Some(until_ms) = view.kept_until_ms {
        pairs!(record, "KeptFor" => "ExpeditedRequeue", "KeptUntil" => CellValue::time(until_ms));
    }
    record
}

fn kept_for_the_system(record: &mut ScontrolRecord, shown: &DisplayedNode) {
    let node = shown.config;
    let mut line = Vec::new();
    if !node.system_cpus.is_empty() {
        let cores = shown.system_cores();
        line.push(("CoreSpecCount", cores.into()));
        line.push(("CPUSpecList", ranges(&node.system_cpus).into()));
    }
    if node.system_memory_mib > 0 {
        line.push(("MemSpecLimit", node.system_memory_mib.into()));
    }
    if !line.is_empty() {
        record.line(line);
    }
}

pub fn partition<'a>(partition: &'a PartitionConfig, sizes: &PartitionSizes) -> ScontrolRecord<'a> {
    let tres = sizes.of(partition);
    let yes = |set: bool| if set { "YES" } else { "NO" };
    let mut record = ScontrolRecord::default();
    pairs!(record, "PartitionName" => &partition.name);
    record.line(vec![
        ("AllowGroups", CellValue::from(partition.allow_groups.join(",")).or(ALL)),
        access(
            "AllowAccounts",
            &partition.allow_accounts,
            "DenyAccounts",
            &partition.deny_accounts,
        ),
        access("AllowQos", &partition.allow_qos, "DenyQos", &partition.deny_qos),
    ]);
    pairs!(record, "AllocNodes" => CellValue::from(&partition.submit_hosts).or(ALL), "Default" => yes(partition.is_default), "QoS" => CellValue::from(&partition.qos).or(NA));
    pairs!(record,
        "DefaultTime" => partition.default_time_minutes.map_or("NONE".into(), limit),
        "DisableRootJobs" => yes(partition.disables_root_jobs()),
        "ExclusiveUser" => yes(partition.exclusive_user), "ExclusiveTopo" => "NO",
        "GraceTime" => partition.grace_s,
        "Hidden" => yes(partition.hidden));
    pairs!(record,
        "MaxNodes" => CellValue::from(partition.max_nodes).or(UNLIMITED),
        "MaxTime" => limit(partition.max_time_minutes), "MinNodes" => partition.min_nodes,
        "LLN" => "NO", "MaxCPUsPerNode" => CellValue::from(partition.max_cpus_per_node).or(UNLIMITED),
        "MaxCPUsPerSocket" => UNLIMITED);
    pairs!(record, "Nodes" => CellValue::hosts(&partition.nodes).or("(null)".into()));
    pairs!(record,
        "PriorityJobFactor" => partition.priority_factor, "PriorityTier" => partition.priority_tier,
        "RootOnly" => yes(partition.root_only), "ReqResv" => yes(partition.requires_reservation),
        "OverSubscribe" => if partition.whole_nodes { "EXCLUSIVE" } else { "NO" });
    pairs!(record,
        "OverTimeLimit" => match partition.over_time_minutes {
            Some(u32::MAX) => UNLIMITED,
            minutes => CellValue::from(minutes).or("NONE".into()),
        },
        "PreemptMode" => preempt_mode(partition));
    pairs!(record,
        "State" => partition.state().as_str_name(), "TotalCPUs" => tres.cpus,
        "TotalNodes" => tres.nodes, "SelectTypeParameters" => "NONE");
    pairs!(record, "JobDefaults" => CellValue::from(job_defaults(partition)).or("(null)".into()));
    record.line(vec![
        memory_pair(partition.default_memory, "DefMemPerCPU", "DefMemPerNode"),
        memory_pair(partition.max_memory, "MaxMemPerCPU", "MaxMemPerNode"),
    ]);
    pairs!(record, "TRES" => CellValue::from(tres.list(MemoryUnits::Fitting)).or("(null)".into()));
    record.optional("TRESBillingWeights", &partition.billing_weights);
    let idle = |seconds: u32| (seconds > 0).then(|| CellValue::Padded(seconds.into()));
    record.optional("IdleGpuWarnTime", idle(partition.idle_gpu_warn_s));
    record.optional("IdleGpuCancelTime", idle(partition.idle_gpu_cancel_s));
    let power = partition.power.unwrap_or_default();
    let seconds = |given: Option<u32>| match given {
        Some(muster_slurm::power::NEVER) => "INFINITE".into(),
        given => CellValue::from(given).or("GLOBAL".into()),
    };
    if partition.power.is_some() {
        pairs!(record,
            "ResumeTimeout" => seconds(power.resume_timeout_s),
            "SuspendTimeout" => seconds(power.suspend_timeout_s), "SuspendTime" => seconds(power.idle_s),
            "PowerDownOnIdle" => yes(power.powers_down_on_idle));
    }
    record
}

/// As in Slurm, the deny list is shown only if the allow list is empty.
fn access(
    allow: &'static str,
    allowed: &[String],
    deny: &'static str,
    denied: &[String],
) -> (&'static str, CellValue<'static>) {
    match (allowed, denied) {
        ([], []) => (allow, ALL),
        ([], _) => (deny, denied.join(",").into()),
        _ => (allow, allowed.join(",").into()),
    }
}

const ALL: CellValue = CellValue::word("ALL");
const UNLIMITED: CellValue = CellValue::word("UNLIMITED");

fn limit(minutes: u32) -> CellValue<'static> {
    Minutes(minutes).duration().map_or(UNLIMITED, |limit| CellValue::Padded(limit.as_secs()))
}

fn memory_pair(
    memory: Option<Memory>,
    per_cpu: &'static str,
    per_node: &'static str,
) -> (&'static str, CellValue<'static>) {
    match memory.filter(|memory| memory.mib > 0) {
        Some(memory) if memory.per() == memory::Per::Cpu => (per_cpu, memory.mib.into()),
        Some(memory) => (per_node, memory.mib.into()),
        None => (per_node, UNLIMITED),
    }
}

/// Lists the controllers, with the leader as the primary.
pub fn ping(controllers: &[ControllerStatus], page: &mut TableWriter) -> io::Result<()> {
    for (rank, controller) in ranked(controllers) {
        let state = if controller.role() == Role::Unreachable { "DOWN" } else { "UP" };
        page.line(format!("Slurmctld({rank}) at {} is {state}", controller.name))?;
    }
    Ok(())
}

pub fn has_quorum(controllers: &[ControllerStatus]) -> bool {
    let voters = || controllers.iter().filter(|controller| controller.role() != Role::Learner);
    voters().filter(|voter| voter.role() != Role::Unreachable).count() > voters().count() / 2
}
