//! Validates a configuration, whether it came from a file or over the wire.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::job_programs::Completion;
use muster_proto::v1::memory::Per;
use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::partition_config::State;
use muster_proto::v1::{Config, Memory, NodeConfig, PartitionConfig, PartitionLimits};

use super::node_values::available_features;
use crate::config::bounds::{
    CERTIFICATE_LIFETIMES_S, HOOK_LINES, MEMBERSHIPS, NODE_FEATURES, NODE_GPU_MODELS,
};
use crate::limits::{
    ARRAY_SIZE, COUNTED_KINDS, HOSTLIST_HOSTS, LIST_ENTRIES, NAME_BYTES, NODE_CPUS, NODE_GPUS,
    PARTITIONS,
};
use crate::network::Network;
use crate::syntax::hostlist::HOST_BYTES;
use crate::syntax::{ExpectedSyntax, hostlist, rlimit, size, weights};

macro_rules! ensure {
    ($condition:expr, $($cause:tt)+) => {
        if !$condition {
            return Err(format!($($cause)+));
        }
    };
}
pub(crate) use ensure;

/// Validates the name of a cluster, node, partition or GPU type. Names become file names and
/// entries of lists, and are printed unescaped.
pub fn name(text: &str) -> Result<&str, ExpectedSyntax> {
    let sane = text.len() <= HOST_BYTES
        && text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.+".contains(c));
    sane.then_some(text).ok_or(ExpectedSyntax(
        "a name of up to 255 letters, digits and _-.+ that begins with none of -.+",
    ))
}

fn named(kind: &str, text: &str) -> Result<(), String> {
    name(text).map(drop).map_err(|expected| format!("{kind} {text:?}: {expected}"))
}

/// Validates the cluster-wide settings.
pub fn cluster(config: &Config) -> Result<(), String> {
    named("cluster", &config.cluster_name)?;
    ensure!(
        (1..=u32::MAX.into()).contains(&config.first_job_id),
        "FirstJobId must be from 1 to {}",
        u32::MAX
    );
    ensure!(config.max_job_count > 0, "MaxJobCount must be at least 1");
    ensure!(
        PartitionLimits::try_from(config.partition_limits).is_ok(),
        "EnforcePartLimits has an unknown value"
    );
    ensure!(is_sane([config.default_memory, config.max_memory]), "a memory limit is out of range");
    ensure!(config.max_array_size <= ARRAY_SIZE, "MaxArraySize must be at most {ARRAY_SIZE}");
    ensure!(config.licenses.len() <= COUNTED_KINDS, "there are more than {COUNTED_KINDS} licences");
    ensure!(
        config.priorities.is_none_or(|it| it.period_minutes > 0),
        "PriorityCalcPeriod must be at least a minute"
    );
    ensure!(
        CERTIFICATE_LIFETIMES_S.contains(&config.certificate_lifetime_s),
        "CertificateLifetime is out of range"
    );
    ensure!(
        is_line(&config.tres_weights) && weights::of_priority(&config.tres_weights).is_ok(),
        "PriorityWeightTRES is not a list of weights"
    );
    ensure!(
        config.usage_reset.iter().all(|it| it.offsets.len() <= crate::usage_period::MOST_OFFSETS),
        "PriorityUsageResetPeriod has too many changes of its time zone"
    );
    ensure!(is_word(&config.slurm_user), "SlurmUser is not a user's name");
    ensure!(config.return_to_service_level <= Some(2), "ReturnToService must be 0, 1 or 2");
    ensure!(
        config.hooks.iter().all(|h| h.more_prologs.len().max(h.more_epilogs.len()) < HOOK_LINES),
        "there are more than {HOOK_LINES} Prolog or Epilog lines"
    );
    config.lua_filter.iter().try_for_each(super::keys::lua::check)?;
    if let Some(programs) = &config.job_programs {
        ensure!(
            programs.prologs.len().max(programs.epilogs.len()) <= HOOK_LINES,
            "there are more than {HOOK_LINES} PrologSlurmctld or EpilogSlurmctld lines"
        );
        let path = &programs.completion_path;
        ensure!(
            programs.completion() == Completion::None || path.starts_with('/') && is_line(path),
            "JobCompType needs an absolute path in JobCompLoc"
        );
    }
    let limits = &config.propagated_limits;
    let known = limits.len() <= rlimit::NAMES.len()
        && limits.iter().all(|name| rlimit::NAMES.contains(&name.as_str()));
    ensure!(known, "PropagateResourceLimits names an unknown limit");
    let ignored = config.ignored.as_ref().map_or(&[][..], |ignored| &ignored.settings[..]);
    ensure!(
        ignored.len() <= LIST_ENTRIES && ignored.iter().all(|setting| is_line(setting)),
        "MusterIgnore is too long, or holds a control character"
    );
    Ok(())
}

/// Validates the whole configuration, and returns the first fault.
pub fn check(config: &Config) -> Result<(), String> {
    cluster(config)?;
    ensure!(config.nodes.len() <= HOSTLIST_HOSTS, "there are more than {HOSTLIST_HOSTS} nodes");
    let mut indexes = BTreeMap::new();
    for (index, declared) in config.nodes.iter().enumerate() {
        node(declared)?;
        ensure!(
            indexes.insert(declared.name.as_str(), index).is_none(),
            "node {} is declared twice",
            declared.name
        );
    }
    Network::new(config).map_err(|cause| format!("topology.conf: {cause}"))?;
    let checked = config.job_container.iter().try_for_each(super::keys::job_container::check);
    checked.map_err(|cause| format!("job_container.conf: {cause}"))?;
    partitions(&config.partitions, &indexes)
}

/// Checks only the partitions of a configuration.
pub fn check_partitions(config: &Config) -> Result<(), String> {
    partitions(&config.partitions, &config.nodes.iter().map(|node| &*node.name).zip(0..).collect())
}

fn partitions(all: &[PartitionConfig], indexes: &BTreeMap<&str, usize>) -> Result<(), String> {
    ensure!(all.len() <= PARTITIONS, "there are more than {PARTITIONS} partitions");
    ensure!(
        all.iter().filter(|p| p.is_default).count() <= 1,
        "more than one partition is the default"
    );
    let memberships: usize = all.iter().map(|p| p.nodes.len()).sum();
    ensure!(memberships <= MEMBERSHIPS, "partitions list more than {MEMBERSHIPS} nodes in all");
    let mut names = BTreeSet::new();
    for declared @ PartitionConfig { name, nodes, .. } in all {
        partition(declared)?;
        ensure!(names.insert(name), "partition {name} is declared twice");
        let mut last = None;
        for node in nodes {
            let index = indexes.get(node.as_str());
            ensure!(index.is_some(), "partition {name} lists {node:?}, which is not a node");
            ensure!(index > last, "partition {name} lists {node} twice, or out of order");
            last = index;
        }
    }
    Ok(())
}

pub fn node(node: &NodeConfig) -> Result<(), String> {
    let NodeConfig { name, gpus, .. } = node;
    let features = available_features(node);
    named("node", name)?;
    let counts = [node.cpus, node.sockets, node.cores_per_socket, node.threads_per_core];
    let counts_fit = counts.iter().all(|count| (1..=NODE_CPUS).contains(count));
    ensure!(
        counts_fit,
        "node {name} must have from 1 to {NODE_CPUS} CPUs, sockets, cores and threads"
    );
    ensure!(
        (1..=size::MOST.0).contains(&node.memory_mib),
        "node {name} has no memory, or more than can be counted"
    );
    ensure!(features.len() <= NODE_FEATURES, "node {name} has more than {NODE_FEATURES} features");
    ensure!(
        node.features.len() <= NODE_FEATURES
            && node.features.iter().all(|feature| features.contains(feature)),
        "node {name} has an active feature that is not available"
    );
    if let Some(feature) = features.iter().find(|feature| feature.is_empty() || !is_word(feature)) {
        return Err(format!(
            "node {name} has the feature {feature:?}, which is not one short word"
        ));
    }
    ensure!(
        gpus.len() <= NODE_GPU_MODELS,
        "node {name} has more than {NODE_GPU_MODELS} kinds of GPU"
    );
    let gpu_count: u64 = gpus.iter().map(|group| u64::from(group.count)).sum();
    ensure!(gpu_count <= NODE_GPUS.into(), "node {name} has more than {NODE_GPUS} GPUs");
    ensure!(
        [0, gpu_count].contains(&(node.gpu_devices.len() as u64)),
        "node {name} has {gpu_count} GPUs, and gres.conf gives it {}",
        node.gpu_devices.len()
    );
    ensure!(
        [0, gpu_count].contains(&(node.shards.len() as u64)),
        "node {name} has shards for other GPUs than its own"
    );
    ensure!(
        node.resources.len() <= COUNTED_KINDS,
        "node {name} has more than {COUNTED_KINDS} kinds of resource"
    );
    ensure!(
        is_word(&node.address) && is_word(&node.hostname),
        "node {name} has a NodeAddr or a NodeHostname that is not one short word"
    );
    ensure!(DeclaredState::try_from(node.state).is_ok(), "node {name} has an unknown state");
    ensure!(is_line(&node.reason), "node {name} has a Reason that is not one short line");
    let system = &node.system_cpus;
    ensure!(
        system.is_sorted_by(|a, b| a < b)
            && system.last() < Some(&node.cpus)
            && system.len() < node.cpus as usize,
        "node {name} keeps all its CPUs for the system, or one that it does not have"
    );
    ensure!(
        node.system_memory_mib < node.memory_mib,
        "node {name} keeps all its memory for the system"
    );
    gpus.iter()
        .filter(|group| !group.model.is_empty())
        .try_for_each(|group| named("GPU type", &group.model))
}

pub fn partition(partition: &PartitionConfig) -> Result<(), String> {
    let name = &partition.name;
    named("partition", name)?;
    ensure!(State::try_from(partition.state).is_ok(), "partition {name} has an unknown state");
    let max_nodes = partition.max_nodes.unwrap_or(u32::MAX);
    ensure!(partition.min_nodes <= max_nodes, "partition {name} has a MinNodes above its MaxNodes");
    ensure!(
        !(1..=partition.idle_gpu_warn_s).contains(&partition.idle_gpu_cancel_s),
        "partition {name} has an IdleGpuWarnTime that is not below its IdleGpuCancelTime"
    );
    ensure!(
        is_sane([partition.default_memory, partition.max_memory]),
        "partition {name} has a memory limit out of range"
    );
    let PartitionConfig {
        allow_accounts, deny_accounts, allow_groups, allow_qos, deny_qos, ..
    } = partition;
    let lists = [allow_accounts, deny_accounts, allow_groups, allow_qos, deny_qos];
    let shown_texts_fit =
        [&partition.qos, &partition.billing_weights].iter().all(|text| is_line(text))
            && lists
                .iter()
                .all(|list| list.len() <= LIST_ENTRIES && list.iter().all(|name| is_line(name)));
    ensure!(
        hostlist::expand(&partition.submit_hosts).is_ok()
            && !partition.submit_hosts.contains(char::is_control),
        "partition {name} has an AllocNodes that is not a list of hosts"
    );
    weights::parse(&partition.billing_weights)
        .map_err(|expected| format!("partition {name}: {expected}"))?;
    ensure!(
        shown_texts_fit,
        "partition {name} has a value that is too long, or holds a control character"
    );
    Ok(())
}

fn is_sane(limits: [Option<Memory>; 2]) -> bool {
    limits
        .iter()
        .flatten()
        .all(|memory| memory.mib <= size::MOST.0 && Per::try_from(memory.per).is_ok())
}

fn is_line(text: &str) -> bool {
    text.len() <= NAME_BYTES && !text.contains(char::is_control)
}

fn is_word(text: &str) -> bool {
    is_line(text)
        && !text.contains(|c: char| {
            c.is_whitespace() || ",'\"\u{2018}\u{2019}\u{201c}\u{201d}".contains(c)
        })
}
