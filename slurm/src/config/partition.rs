//! The keys of `PartitionName` lines.

use std::rc::Rc;

use muster_proto::v1::PartitionConfig;
use muster_proto::v1::memory::Per;
use muster_proto::v1::partition_config::State;

use super::key::{Fault, Table, key, put, unsupported};
use super::unbuilt::{changes, met, not_needed, restricts, warns};
use super::value::{boolean, is_any, limit, list, memory, short_text, whole};
use super::{losses, sharing};
use crate::syntax::{Expected, duration, hostlist, look_up, weights};
use crate::units::Minutes;

/// What a line and the defaults before it have said.
#[derive(Clone)]
pub struct Partition {
    pub config: PartitionConfig,
    /// As written, since the nodes may be declared further on.
    pub nodes: Rc<str>,
}

impl Default for Partition {
    fn default() -> Self {
        let config = PartitionConfig {
            max_time_minutes: Minutes::UNLIMITED.0,
            priority_tier: 1,
            priority_factor: 1,
            ..Default::default()
        };
        Self { config, nodes: "".into() }
    }
}

pub const TABLE: Table<Partition> = Table {
    place: "a PartitionName line",
    supported: &[&[
        key("AllocNodes", |p, v| put(&mut p.config.submit_hosts, submit_hosts(v))),
        key("AllowAccounts", |p, v| put(&mut p.config.allow_accounts, lower_names(v))),
        key("AllowGroups", |p, v| put(&mut p.config.allow_groups, names(v))),
        key("AllowQos", |p, v| put(&mut p.config.allow_qos, lower_names(v))),
        key("Default", |p, v| put(&mut p.config.is_default, boolean(v))),
        key("DefaultTime", default_time),
        key("DefMemPerCPU", |p, v| memory(&mut p.config.default_memory, Per::Cpu, v)),
        key("DefMemPerNode", |p, v| memory(&mut p.config.default_memory, Per::Node, v)),
        key("DenyAccounts", |p, v| put(&mut p.config.deny_accounts, lower_names(v))),
        key("DenyQos", |p, v| put(&mut p.config.deny_qos, lower_names(v))),
        key("DisableRootJobs", |p, v| put(&mut p.config.disables_root_jobs, boolean(v).map(Some))),
        key("ExclusiveUser", |p, v| put(&mut p.config.exclusive_user, boolean(v))),
        key("GraceTime", |p, v| put(&mut p.config.grace_s, whole(v))),
        key("Hidden", |p, v| put(&mut p.config.hidden, boolean(v))),
        key("MaxCPUsPerNode", |p, v| put(&mut p.config.max_cpus_per_node, limit(v))),
        key("MaxMemPerCPU", |p, v| memory(&mut p.config.max_memory, Per::Cpu, v)),
        key("MaxMemPerNode", |p, v| memory(&mut p.config.max_memory, Per::Node, v)),
        key("MaxNodes", |p, v| put(&mut p.config.max_nodes, limit(v))),
        key("MaxTime", |p, v| put(&mut p.config.max_time_minutes, minutes(v))),
        key("MinNodes", |p, v| put(&mut p.config.min_nodes, whole(v))),
        key("Nodes", |p, v| put(&mut p.nodes, Ok(v.into()))),
        key("OverSubscribe", oversubscribe),
        key("PreemptMode", |p, v| sharing::preempt_mode(&mut p.config.preempt_mode, v)),
        key("Priority", |p, v| {
            put(&mut p.config.priority_factor, whole(v))?;
            put(&mut p.config.priority_tier, whole(v))
        }),
        key("PriorityJobFactor", |p, v| put(&mut p.config.priority_factor, whole(v))),
        key("PriorityTier", |p, v| put(&mut p.config.priority_tier, whole(v))),
        key("QOS", |p, v| put(&mut p.config.qos, short_text(&v.to_ascii_lowercase()))),
        key("ReqResv", |p, v| put(&mut p.config.requires_reservation, boolean(v))),
        key("RootOnly", |p, v| put(&mut p.config.root_only, boolean(v))),
        key("Shared", oversubscribe),
        key("State", state),
        key("TRESBillingWeights", billing_weights),
    ]],
    unbuilt: &[
        restricts("ExclusiveTopo", "its jobs would share a block of nodes with others"),
        restricts("MaxCPUsPerSocket", "its jobs could take every CPU of a socket"),
        changes(
            "Alternate",
            "while it is closed, its jobs would be refused and not sent elsewhere",
        ),
        changes("LLN", losses::LEAST_LOADED),
        changes("OverSubscribe Shared", "a CPU would run one job at a time"),
        changes("PreemptMode", losses::SUSPENSION).unless(losses::never_preempts),
        changes("SelectTypeParameters=CR_Core|CR_CPU", "its jobs' memory would be counted")
            .unless(|config, _, _| !config.memory_is_allocated),
        changes(
            "SelectTypeParameters=CR_Core_Memory|CR_CPU_Memory",
            "its jobs' memory would not be counted",
        )
        .unless(|config, _, _| config.memory_is_allocated),
        warns("CpuBind", losses::BINDING),
        warns("DefCpuPerGPU DefMemPerGPU", losses::GPU_DEFAULTS),
        warns(
            "OverSubscribe=FORCE:1|YES:1 Shared=FORCE:1|YES:1",
            "a CPU runs one job at a time, whatever their partitions",
        ),
        warns("OverTimeLimit", losses::OVER_TIME),
        warns("PowerDownOnIdle SuspendTime", losses::POWER),
        warns("SelectTypeParameters=CR_Socket|CR_Socket_Memory", losses::WHOLE_SOCKETS),
        warns("Topology", losses::TOPOLOGY),
        not_needed("ResumeTimeout SuspendTimeout"),
        met("CpuBind=none DefCpuPerGPU=0 DefMemPerGPU=0 ExclusiveTopo=NO|FALSE|0 LLN=NO|FALSE|0
             MaxCPUsPerSocket=UNLIMITED|INFINITE|-1 OverTimeLimit=0|NONE PowerDownOnIdle=NO|FALSE|0
             SelectTypeParameters=NONE SuspendTime=-1|INFINITE"),
    ],
};

fn submit_hosts(text: &str) -> Result<String, Expected> {
    if is_any(text, &["ALL"]) {
        return Ok(String::new());
    }
    hostlist::expand(text).map(hostlist::fold).map_err(|_| Expected("a list of hosts, or ALL"))
}

fn minutes(text: &str) -> Result<u32, Expected> {
    Ok(duration::parse_limit(text)?.0)
}

fn default_time(partition: &mut Partition, text: &str) -> Result<(), Fault> {
    let limit = if is_any(text, &["NONE"]) { Ok(None) } else { minutes(text).map(Some) };
    put(&mut partition.config.default_time_minutes, limit)
}

fn oversubscribe(partition: &mut Partition, text: &str) -> Result<(), Fault> {
    let mode = text.split_once(':').map_or(text, |(mode, _)| mode);
    if !is_any(mode, &["NO", "EXCLUSIVE", "YES", "FORCE"]) {
        return Err(Expected("NO, EXCLUSIVE, YES[:COUNT] or FORCE[:COUNT]").into());
    }
    partition.config.whole_nodes = is_any(mode, &["EXCLUSIVE"]);
    unsupported(is_any(mode, &["YES", "FORCE"]).then_some(text))
}

fn state(partition: &mut Partition, text: &str) -> Result<(), Fault> {
    let states = [
        ("UP", State::Up),
        ("DOWN", State::Down),
        ("DRAIN", State::Drain),
        ("INACTIVE", State::Inactive),
    ];
    partition
        .config
        .set_state(look_up(&states, text).ok_or(Expected("UP, DOWN, DRAIN or INACTIVE"))?);
    Ok(())
}

fn billing_weights(partition: &mut Partition, text: &str) -> Result<(), Fault> {
    put(&mut partition.config.billing_weights, weights::parse(text).and_then(|_| short_text(text)))
}

/// `ALL` is as an empty list.
fn names(text: &str) -> Result<Vec<String>, Expected> {
    Ok(list(text).filter(|_| !is_any(text, &["ALL"])).map(String::from).collect())
}

fn lower_names(text: &str) -> Result<Vec<String>, Expected> {
    names(&text.to_ascii_lowercase())
}
