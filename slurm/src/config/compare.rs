//! What one configuration changes of another, in the keys of `slurm.conf`.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::memory::Per;
use muster_proto::v1::{Config, GpuVariables, NodeConfig, PartitionConfig};

use super::value::show_memory;
use super::{describe, describe_cgroups};
use crate::syntax::{array, duration, gres, hostlist};
use crate::units::Minutes;

type Settings = Vec<(&'static str, String)>;

const UNSET: &str = "(null)";

/// One line for each change. Nodes that change alike share a line.
pub fn differences(old: &Config, new: &Config) -> Vec<String> {
    let mut lines = changes(&describe(old), &describe(new));
    lines.extend(changes(&describe_cgroups(old), &describe_cgroups(new)));
    let nodes =
        |config: &Config| config.nodes.iter().map(|it| (it.name.clone(), node(it))).collect();
    let partitions = |config: &Config| {
        config.partitions.iter().map(|it| (it.name.clone(), partition(it))).collect()
    };
    lines.extend(compare("NodeName", nodes(old), nodes(new)));
    lines.extend(compare("PartitionName", partitions(old), partitions(new)));
    let (source, ignored) = (new.source.clone(), new.ignored.clone());
    if lines.is_empty() && (Config { source, ignored, ..old.clone() }) != *new {
        lines.push("the order of nodes or partitions".into());
    }
    lines
}

fn compare(
    kind: &str,
    old: BTreeMap<String, Settings>,
    new: BTreeMap<String, Settings>,
) -> Vec<String> {
    let mut alike = BTreeMap::<String, Vec<String>>::new();
    for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
        let what = match (old.get(name), new.get(name)) {
            (Some(old), Some(new)) => changes(old, new),
            (None, _) => vec!["added".into()],
            (_, None) => vec!["removed".into()],
        };
        what.into_iter().for_each(|what| alike.entry(what).or_default().push(name.clone()));
    }
    let line = |(what, mut names): (String, Vec<String>)| {
        hostlist::sort(&mut names);
        format!("{kind}={}: {what}", hostlist::fold(names))
    };
    let mut lines = Vec::from_iter(alike.into_iter().map(line));
    lines.sort();
    lines
}

fn changes(old: &Settings, new: &Settings) -> Vec<String> {
    let value = |settings: &Settings, key| {
        let found = settings.iter().find(|it| it.0 == key && !it.1.is_empty());
        found.map_or(UNSET.to_owned(), |it| it.1.clone())
    };
    let keys = BTreeSet::from_iter(old.iter().chain(new).map(|it| it.0));
    let values = keys.into_iter().map(|key| (key, value(old, key), value(new, key)));
    values
        .filter(|it| it.1 != it.2)
        .map(|(key, old, new)| format!("{key} {old} -> {new}"))
        .collect()
}

/// Every field is named here, so that a new one cannot be left out.
fn node(node: &NodeConfig) -> Settings {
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
        available_features,
    } = node;
    let numbers = |numbers: &[u32]| array::format(&numbers.iter().copied().collect());
    let others = resources.iter().filter_map(|it| {
        let mark = if it.is_shared { "(no_consume)" } else { "" };
        Some(gres::format_counted(it.has.as_ref()?) + mark)
    });
    let gres = (!gpus.is_empty()).then(|| gres::format_node(gpus)).into_iter().chain(others);
    let devices = gpu_devices.iter();
    vec![
        ("CPUs", cpus.to_string()),
        ("Sockets", sockets.to_string()),
        ("CoresPerSocket", cores_per_socket.to_string()),
        ("ThreadsPerCore", threads_per_core.to_string()),
        ("RealMemory", memory_mib.to_string()),
        ("TmpDisk", tmp_disk_mib.to_string()),
        ("Weight", weight.to_string()),
        ("Features", super::available_features(node).join(",")),
        ("Gres", Vec::from_iter(gres).join(",")),
        ("File", Vec::from_iter(devices.clone().map(|it| &*it.file)).join(",")),
        ("Cores", Vec::from_iter(devices.map(|it| numbers(&it.near_cpus))).join(";")),
        ("CpuSpecList", numbers(system_cpus)),
        ("MemSpecLimit", system_memory_mib.to_string()),
        ("AutoDetect", if *ignores_nvml { "off" } else { "nvml" }.into()),
        ("NodeAddr", address.clone()),
        ("NodeHostname", hostname.clone()),
        ("State", node.state().as_str_name().replace("IN_SERVICE", "UNKNOWN")),
        ("Reason", reason.clone()),
        ("Flags", gpu_variables.map(gpu_flags).unwrap_or_default()),
        (
            "ActiveFeatures",
            if available_features.is_empty() { "ALL".into() } else { features.join(",") },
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

/// As is every field here.
fn partition(partition: &PartitionConfig) -> Settings {
    let PartitionConfig {
        name: _,
        nodes,
        is_default,
        state: _,
        max_time_minutes,
        default_time_minutes,
        min_nodes,
        max_nodes,
        default_memory,
        max_memory,
        priority_tier,
        hidden,
        root_only,
        whole_nodes,
        billing_weights,
        preempt_mode: _,
        grace_s,
        priority_factor,
        qos,
        allow_accounts,
        deny_accounts,
        allow_groups,
        allow_qos,
        deny_qos,
        exclusive_user,
        requires_reservation,
        submit_hosts,
        disables_root_jobs,
        max_cpus_per_node,
    } = partition;
    let yes = |set: &bool| if *set { "YES" } else { "NO" }.to_owned();
    let time = |minutes| {
        Minutes(minutes).duration().map_or("UNLIMITED".into(), |it| duration::padded(it.as_secs()))
    };
    let memory = |limit: &Option<_>, per| show_memory(*limit, per).unwrap_or_default();
    let preempt_mode = partition.preempt_mode().as_str_name().trim_start_matches("PREEMPT_MODE_");
    vec![
        ("Nodes", hostlist::fold(nodes)),
        ("Default", yes(is_default)),
        ("State", partition.state().as_str_name().into()),
        ("MaxTime", time(*max_time_minutes)),
        ("DefaultTime", default_time_minutes.map(time).unwrap_or_default()),
        ("MinNodes", min_nodes.to_string()),
        ("MaxNodes", max_nodes.map_or("UNLIMITED".into(), |most| most.to_string())),
        ("DefMemPerCPU", memory(default_memory, Per::Cpu)),
        ("DefMemPerNode", memory(default_memory, Per::Node)),
        ("MaxMemPerCPU", memory(max_memory, Per::Cpu)),
        ("MaxMemPerNode", memory(max_memory, Per::Node)),
        ("PriorityTier", priority_tier.to_string()),
        ("PriorityJobFactor", priority_factor.to_string()),
        ("Hidden", yes(hidden)),
        ("RootOnly", yes(root_only)),
        ("OverSubscribe", if *whole_nodes { "EXCLUSIVE" } else { "NO" }.into()),
        ("TRESBillingWeights", billing_weights.clone()),
        ("PreemptMode", preempt_mode.into()),
        ("GraceTime", grace_s.to_string()),
        ("QOS", qos.clone()),
        ("AllowAccounts", allow_accounts.join(",")),
        ("DenyAccounts", deny_accounts.join(",")),
        ("AllowGroups", allow_groups.join(",")),
        ("AllowQos", allow_qos.join(",")),
        ("DenyQos", deny_qos.join(",")),
        ("ExclusiveUser", yes(exclusive_user)),
        ("ReqResv", yes(requires_reservation)),
        ("AllocNodes", if submit_hosts.is_empty() { "ALL".into() } else { submit_hosts.clone() }),
        ("DisableRootJobs", disables_root_jobs.as_ref().map(yes).unwrap_or_default()),
        ("MaxCPUsPerNode", max_cpus_per_node.map_or("UNLIMITED".into(), |most| most.to_string())),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse_alone;

    const OLD: &str = "NodeName=n[1-4] RealMemory=100\nPartitionName=a Nodes=ALL\nPartitionName=b";

    fn changed_by(text: &str) -> Vec<String> {
        let config = |text| parse_alone("slurm.conf", text).unwrap().config;
        differences(&config(OLD), &config(text))
    }

    #[test]
    fn changes_are_given_in_the_files_keys() {
        let new = "KillWait=60\nNodeName=n[2-3] RealMemory=200\nNodeName=n[4-10] RealMemory=100
            PartitionName=a Nodes=ALL MaxTime=60\nPartitionName=c";
        let expected = [
            "KillWait 30 sec -> 60 sec",
            "NodeName=n1: removed",
            "NodeName=n[2-3]: RealMemory 100 -> 200",
            "NodeName=n[5-10]: added",
            "PartitionName=a: MaxTime UNLIMITED -> 01:00:00",
            "PartitionName=a: Nodes n[1-4] -> n[2-10]",
            "PartitionName=b: removed",
            "PartitionName=c: added",
        ];
        assert_eq!(changed_by(new), expected);
        assert!(changed_by(OLD).is_empty());
    }

    #[test]
    fn no_change_goes_unmentioned() {
        for line in ["HealthCheckNodeState=IDLE", "SchedulerParameters=nohold_on_prolog_fail"] {
            let key = line.split('=').next().unwrap();
            assert!(changed_by(&format!("{OLD}\n{line}"))[0].starts_with(key), "{line}");
        }
        let swapped = "NodeName=n[1-4] RealMemory=100\nPartitionName=b\nPartitionName=a Nodes=ALL";
        assert_eq!(changed_by(swapped), ["the order of nodes or partitions"]);
    }
}
