//! The keys of `PartitionName` lines: first those that Muster supports, then those that it does
//! not.

use std::rc::Rc;

use muster_proto::v1::PartitionConfig;
use muster_proto::v1::memory::Per;
use muster_proto::v1::partition_config::State;

use super::{accounting, layout, losses, scheduler};
use crate::config::table::key::{ConfigKey, KeyTable, key, put, shown_key, unsupported};
use crate::config::table::unbuilt::{FinalSettings, UnbuiltRule, changes, met, restricts, warns};
use crate::config::table::value::{
    ValueError, boolean, either, is_any, limit, list, memory, short_text, show_memory, whole,
};
use crate::syntax::{ExpectedSyntax, duration, hostlist, look_up, weights};
use crate::units::Minutes;

/// The values of a `PartitionName` line, on top of the `PartitionName=DEFAULT` lines before it.
#[derive(Clone)]
pub struct PartitionLine {
    pub config: PartitionConfig,
    /// The unresolved value of `Nodes`, because the nodes may be declared later in the file.
    pub nodes: Rc<str>,
}

impl Default for PartitionLine {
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

pub const TABLE: KeyTable<PartitionLine> = KeyTable {
    place: "a PartitionName line",
    supported: &[SUPPORTED, super::power::PARTITION_KEYS, super::idle_gpus::PARTITION_KEYS],
    unbuilt: UNBUILT,
};

/// `Priority` and `Shared` only set the fields of other keys, so they are not displayed.
const SUPPORTED: &[ConfigKey<PartitionLine>] = &[
    shown_key(
        "AllocNodes",
        |p, v| put(&mut p.config.submit_hosts, submit_hosts(v)),
        |p| {
            Some(if p.config.submit_hosts.is_empty() {
                "ALL".into()
            } else {
                p.config.submit_hosts.clone()
            })
        },
    ),
    shown_key(
        "AllowAccounts",
        |p, v| put(&mut p.config.allow_accounts, lower_names(v)),
        |p| Some(p.config.allow_accounts.join(",")),
    ),
    shown_key(
        "AllowGroups",
        |p, v| put(&mut p.config.allow_groups, names(v)),
        |p| Some(p.config.allow_groups.join(",")),
    ),
    shown_key(
        "AllowQos",
        |p, v| put(&mut p.config.allow_qos, lower_names(v)),
        |p| Some(p.config.allow_qos.join(",")),
    ),
    shown_key(
        "CpuBind",
        |p, v| put(&mut p.config.cpu_bind, layout::cpu_bind(v)),
        |p| layout::show_cpu_bind(p.config.cpu_bind),
    ),
    shown_key(
        "DefCpuPerGPU",
        |p, v| layout::default_cpus(&mut p.config.gpu_defaults, v),
        |p| layout::show_default_cpus(p.config.gpu_defaults),
    ),
    shown_key(
        "DefMemPerGPU",
        |p, v| layout::default_memory(&mut p.config.gpu_defaults, v),
        |p| layout::show_default_memory(p.config.gpu_defaults),
    ),
    shown_key(
        "Default",
        |p, v| put(&mut p.config.is_default, boolean(v)),
        |p| show_flag(p.config.is_default),
    ),
    shown_key("DefaultTime", default_time, |p| p.config.default_time_minutes.map(show_minutes)),
    shown_key(
        "DefMemPerCPU",
        |p, v| memory(&mut p.config.default_memory, Per::Cpu, v),
        |p| show_memory(p.config.default_memory, Per::Cpu),
    ),
    shown_key(
        "DefMemPerNode",
        |p, v| memory(&mut p.config.default_memory, Per::Node, v),
        |p| show_memory(p.config.default_memory, Per::Node),
    ),
    shown_key(
        "DenyAccounts",
        |p, v| put(&mut p.config.deny_accounts, lower_names(v)),
        |p| Some(p.config.deny_accounts.join(",")),
    ),
    shown_key(
        "DenyQos",
        |p, v| put(&mut p.config.deny_qos, lower_names(v)),
        |p| Some(p.config.deny_qos.join(",")),
    ),
    shown_key(
        "DisableRootJobs",
        |p, v| put(&mut p.config.disables_root_jobs, boolean(v).map(Some)),
        |p| p.config.disables_root_jobs.and_then(show_flag),
    ),
    shown_key(
        "ExclusiveUser",
        |p, v| put(&mut p.config.exclusive_user, boolean(v)),
        |p| show_flag(p.config.exclusive_user),
    ),
    shown_key(
        "GraceTime",
        |p, v| put(&mut p.config.grace_s, whole(v)),
        |p| Some(p.config.grace_s.to_string()),
    ),
    shown_key(
        "Hidden",
        |p, v| put(&mut p.config.hidden, boolean(v)),
        |p| show_flag(p.config.hidden),
    ),
    shown_key(
        "MaxCPUsPerNode",
        |p, v| put(&mut p.config.max_cpus_per_node, limit(v)),
        |p| show_limit(p.config.max_cpus_per_node),
    ),
    shown_key(
        "MaxMemPerCPU",
        |p, v| memory(&mut p.config.max_memory, Per::Cpu, v),
        |p| show_memory(p.config.max_memory, Per::Cpu),
    ),
    shown_key(
        "MaxMemPerNode",
        |p, v| memory(&mut p.config.max_memory, Per::Node, v),
        |p| show_memory(p.config.max_memory, Per::Node),
    ),
    shown_key(
        "MaxNodes",
        |p, v| put(&mut p.config.max_nodes, limit(v)),
        |p| show_limit(p.config.max_nodes),
    ),
    shown_key(
        "MaxTime",
        |p, v| put(&mut p.config.max_time_minutes, minutes(v)),
        |p| Some(show_minutes(p.config.max_time_minutes)),
    ),
    shown_key(
        "MinNodes",
        |p, v| put(&mut p.config.min_nodes, whole(v)),
        |p| Some(p.config.min_nodes.to_string()),
    ),
    shown_key("Nodes", |p, v| put(&mut p.nodes, Ok(v.into())), |p| Some(listed_nodes(&p.config))),
    shown_key("OverSubscribe", oversubscribe, |p| either(p.config.whole_nodes, "EXCLUSIVE", "NO")),
    shown_key(
        "OverTimeLimit",
        |p, v| put(&mut p.config.over_time_minutes, scheduler::partition_over_time(v)),
        |p| {
            p.config
                .over_time_minutes
                .and_then(|minutes| show_limit(Minutes(minutes).duration().map(|_| minutes)))
        },
    ),
    shown_key(
        "PreemptMode",
        |p, v| accounting::preempt_mode(&mut p.config.preempt_mode, v),
        |p| Some(p.config.preempt_mode().as_str_name().trim_start_matches("PREEMPT_MODE_").into()),
    ),
    key("Priority", |p, v| {
        put(&mut p.config.priority_factor, whole(v))?;
        put(&mut p.config.priority_tier, whole(v))
    }),
    shown_key(
        "PriorityJobFactor",
        |p, v| put(&mut p.config.priority_factor, whole(v)),
        |p| Some(p.config.priority_factor.to_string()),
    ),
    shown_key(
        "PriorityTier",
        |p, v| put(&mut p.config.priority_tier, whole(v)),
        |p| Some(p.config.priority_tier.to_string()),
    ),
    shown_key(
        "QOS",
        |p, v| put(&mut p.config.qos, short_text(&v.to_ascii_lowercase())),
        |p| Some(p.config.qos.clone()),
    ),
    shown_key(
        "ReqResv",
        |p, v| put(&mut p.config.requires_reservation, boolean(v)),
        |p| show_flag(p.config.requires_reservation),
    ),
    shown_key(
        "RootOnly",
        |p, v| put(&mut p.config.root_only, boolean(v)),
        |p| show_flag(p.config.root_only),
    ),
    key("Shared", oversubscribe),
    shown_key("State", state, |p| Some(p.config.state().as_str_name().into())),
    shown_key("TRESBillingWeights", billing_weights, |p| Some(p.config.billing_weights.clone())),
];

const UNBUILT: &[UnbuiltRule] = &[
    restricts("ExclusiveTopo", "its jobs would share a block of nodes with others"),
    restricts("MaxCPUsPerSocket", "its jobs could take every CPU of a socket"),
    changes("Alternate", "while it is closed, its jobs would be refused and not sent elsewhere"),
    changes("LLN", losses::LEAST_LOADED),
    changes("OverSubscribe Shared", "a CPU would run one job at a time"),
    changes("PreemptMode", losses::SUSPENSION).unless(losses::never_preempts),
    changes("SelectTypeParameters=CR_Core|CR_CPU", "its jobs' memory would be counted")
        .unless(|FinalSettings { config, .. }, _| !config.memory_is_allocated),
    changes(
        "SelectTypeParameters=CR_Core_Memory|CR_CPU_Memory",
        "its jobs' memory would not be counted",
    )
    .unless(|FinalSettings { config, .. }, _| config.memory_is_allocated),
    warns(
        "OverSubscribe=FORCE:1|YES:1 Shared=FORCE:1|YES:1",
        "a CPU runs one job at a time, whatever their partitions",
    ),
    warns(
        "SelectTypeParameters=CR_Socket|CR_Socket_Memory",
        "its jobs get what the cluster's setting gives",
    ),
    warns("Topology", losses::TOPOLOGY),
    met("ExclusiveTopo=NO|FALSE|0 LLN=NO|FALSE|0 MaxCPUsPerSocket=UNLIMITED|INFINITE|-1
         SelectTypeParameters=NONE"),
];

/// Lists a partition's keys and values.
pub fn describe(config: &PartitionConfig) -> Vec<(&'static str, String)> {
    TABLE.describe(&PartitionLine { config: config.clone(), ..PartitionLine::default() })
}

/// The value of `Nodes` that gives the partition its nodes, and the dynamic nodes to come.
pub fn listed_nodes(partition: &PartitionConfig) -> String {
    let named = Some(hostlist::fold(&partition.nodes)).filter(|list| !list.is_empty());
    Vec::from_iter(named.into_iter().chain(partition.open_to.clone())).join(",")
}

fn show_flag(is_set: bool) -> Option<String> {
    either(is_set, "YES", "NO")
}

fn show_limit(limit: Option<u32>) -> Option<String> {
    Some(limit.map_or("UNLIMITED".into(), |most| most.to_string()))
}

fn show_minutes(minutes: u32) -> String {
    Minutes(minutes).duration().map_or("UNLIMITED".into(), |time| duration::padded(time.as_secs()))
}

fn submit_hosts(text: &str) -> Result<String, ExpectedSyntax> {
    if is_any(text, &["ALL"]) {
        return Ok(String::new());
    }
    hostlist::expand(text)
        .map(hostlist::fold)
        .map_err(|_| ExpectedSyntax("a list of hosts, or ALL"))
}

fn minutes(text: &str) -> Result<u32, ExpectedSyntax> {
    Ok(duration::parse_limit(text)?.0)
}

fn default_time(partition: &mut PartitionLine, text: &str) -> Result<(), ValueError> {
    let limit = if is_any(text, &["NONE"]) { Ok(None) } else { minutes(text).map(Some) };
    put(&mut partition.config.default_time_minutes, limit)
}

fn oversubscribe(partition: &mut PartitionLine, text: &str) -> Result<(), ValueError> {
    let mode = text.split_once(':').map_or(text, |(mode, _)| mode);
    if !is_any(mode, &["NO", "EXCLUSIVE", "YES", "FORCE"]) {
        return Err(ExpectedSyntax("NO, EXCLUSIVE, YES[:COUNT] or FORCE[:COUNT]").into());
    }
    partition.config.whole_nodes = is_any(mode, &["EXCLUSIVE"]);
    unsupported(is_any(mode, &["YES", "FORCE"]).then_some(text))
}

fn state(partition: &mut PartitionLine, text: &str) -> Result<(), ValueError> {
    let states = [
        ("UP", State::Up),
        ("DOWN", State::Down),
        ("DRAIN", State::Drain),
        ("INACTIVE", State::Inactive),
    ];
    partition
        .config
        .set_state(look_up(&states, text).ok_or(ExpectedSyntax("UP, DOWN, DRAIN or INACTIVE"))?);
    Ok(())
}

fn billing_weights(partition: &mut PartitionLine, text: &str) -> Result<(), ValueError> {
    put(&mut partition.config.billing_weights, weights::parse(text).and_then(|_| short_text(text)))
}

/// Parses a list of names. `ALL` gives an empty list.
fn names(text: &str) -> Result<Vec<String>, ExpectedSyntax> {
    Ok(list(text).filter(|_| !is_any(text, &["ALL"])).map(String::from).collect())
}

fn lower_names(text: &str) -> Result<Vec<String>, ExpectedSyntax> {
    names(&text.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    /// A change to a key that is not displayed would be missing from `config::differences`.
    #[test]
    fn every_key_but_the_aliases_is_displayed() {
        let hidden = super::TABLE.keys().filter(|key| key.show.is_none()).map(|key| key.name);
        assert_eq!(Vec::from_iter(hidden), ["Priority", "Shared"], "use shown_key");
    }
}
