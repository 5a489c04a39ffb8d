//! Writes a configuration as a `slurm.conf`, for `scontrol write config`.

use muster_proto::v1::Config;

use super::keys::{self, node, partition};
use crate::syntax::hostlist;

const HEADER: &str = "\
# The cluster's running configuration, with what `scontrol update` has changed.
# gres.conf, cgroup.conf and topology.conf are not part of it.
";

/// What a node's description has from other files, or from its agent.
const NOT_OF_NODE_LINES: [&str; 6] =
    ["File", "Cores", "AutoDetect", "Shards", "Flags", "ActiveFeatures"];

pub fn write(config: &Config) -> String {
    let mut text = String::from(HEADER);
    text.extend(pairs(keys::describe(config)).map(|pair| pair + "\n"));
    let nodes = Vec::from_iter(config.nodes.iter().map(|it| {
        let mut described = node::describe(it);
        described.retain(|(key, _)| !NOT_OF_NODE_LINES.contains(key));
        (&it.name, rest_of_line(described))
    }));
    for alike in nodes.chunk_by(|a, b| a.1 == b.1) {
        text +=
            &format!("NodeName={} {}\n", hostlist::fold(alike.iter().map(|it| it.0)), alike[0].1);
    }
    for it in &config.partitions {
        text += &format!("PartitionName={} {}\n", it.name, rest_of_line(partition::describe(it)));
    }
    text
}

fn rest_of_line(described: Vec<(&str, String)>) -> String {
    Vec::from_iter(pairs(described)).join(" ")
}

/// `KEY=VALUE` for each key that has a value.
fn pairs(described: Vec<(&str, String)>) -> impl Iterator<Item = String> {
    // A partition's `PreemptMode` is `CLUSTER` if it has none.
    let set =
        described.into_iter().filter(|(_, value)| !["", "(null)", "CLUSTER"].contains(&&**value));
    set.map(|(key, value)| match value.trim_end_matches(" sec").replace('#', "\\#") {
        value if value.contains(char::is_whitespace) => format!("{key}=\"{value}\""),
        value => format!("{key}={value}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse_alone;

    #[test]
    fn what_is_written_reads_back_the_same() {
        let text = "ClusterName=lab\nKillWait=7\nPriorityType=priority/multifactor\nPriorityWeightAge=9\n\
            NodeName=n[1-3] CPUs=4 RealMemory=900 Features=a,b\n\
            NodeName=g1 Sockets=2 CoresPerSocket=2 Gres=gpu:a100:2 State=DRAIN Reason=\"bad fan\"\n\
            PartitionName=all Nodes=n[1-3],g1 Default=YES MaxTime=90 DefMemPerCPU=100\n";
        let config = parse_alone("slurm.conf", text).unwrap().config;
        let written = write(&config);
        assert!(written.contains("NodeName=n[1-3] CPUs=4 "), "{written}");
        let again = parse_alone("slurm.conf", &written).unwrap().config;
        assert_eq!(write(&again), written);
        assert_eq!((again.nodes, again.partitions), (config.nodes, config.partitions));
    }
}
