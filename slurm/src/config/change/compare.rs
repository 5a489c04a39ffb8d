//! Lists the differences between two configurations, by the keys of `slurm.conf`.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::Config;

use crate::config::keys::{cgroup, describe, job_container, lua, node, partition, topology};
use crate::syntax::hostlist;

type Settings = Vec<(&'static str, String)>;

const UNSET: &str = "(null)";

/// Returns one line for each change. Nodes or partitions with the same change share a line.
pub fn differences(old: &Config, new: &Config) -> Vec<String> {
    let mut lines = changes(&describe(old), &describe(new));
    lines.extend(changes(&cgroup::describe(old), &cgroup::describe(new)));
    lines.extend(lua::differences(old, new));
    let nodes = |config: &Config| {
        config.nodes.iter().map(|node| (node.name.clone(), node::describe(node))).collect()
    };
    let partitions = |config: &Config| {
        config
            .partitions
            .iter()
            .map(|partition| (partition.name.clone(), partition::describe(partition)))
            .collect()
    };
    lines.extend(compare("NodeName", nodes(old), nodes(new)));
    lines.extend(compare("PartitionName", partitions(old), partitions(new)));
    let groups = |config| topology::describe(config).collect();
    lines.extend(compare("topology.conf Name", groups(old), groups(new)));
    let sizes = |config: &Config| {
        let sizes = config.topology.iter().flat_map(|topology| &topology.block_sizes);
        vec![("BlockSizes", Vec::from_iter(sizes.map(u32::to_string)).join(","))]
    };
    lines.extend(changes(&sizes(old), &sizes(new)));
    let numbered =
        |config| (1..).map(|at: u32| at.to_string()).zip(job_container::describe(config)).collect();
    lines.extend(compare("job_container.conf line", numbered(old), numbered(new)));
    if old
        .usage_reset
        .as_ref()
        .zip(new.usage_reset.as_ref())
        .is_some_and(|(old, new)| old.period == new.period && old.offsets != new.offsets)
    {
        lines.push("the time zone of PriorityUsageResetPeriod".into());
    }
    let source = new.source.clone();
    let ignored = new.ignored.clone();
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
        let found = settings.iter().find(|(name, value)| *name == key && !value.is_empty());
        found.map_or(UNSET.to_owned(), |(_, value)| value.clone())
    };
    let keys = BTreeSet::from_iter(old.iter().chain(new).map(|(key, _)| *key));
    let values = keys.into_iter().map(|key| (key, value(old, key), value(new, key)));
    values
        .filter(|(_, old, new)| old != new)
        .map(|(key, old, new)| format!("{key} {old} -> {new}"))
        .collect()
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
