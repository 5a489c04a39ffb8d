//! What a new configuration changed, record by record, as the log's readers are shown it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use muster_proto::v1::change::Entity;
use muster_proto::v1::{Change, Config, FieldChange, NodeConfig, PartitionConfig};

use crate::changes::{RecordFields, compare, field};
use crate::config::keys::{self, cgroup, lua, node, partition, topology};
use crate::config::parse_alone;
use crate::config::writer::without_unit;
use crate::syntax::hostlist;

/// A configuration whose settings, one node and one partition have every default.
static USUAL: LazyLock<Config> = LazyLock::new(|| {
    let parsed = parse_alone("slurm.conf", "NodeName=node\nPartitionName=partition");
    parsed.expect("these two lines are valid").config
});

/// Lists the settings, then the partitions, the nodes and the topology. The first configuration has
/// no `old`, and lists only its settings and partitions.
pub fn changes(old: Option<&Config>, new: &Config) -> Vec<Change> {
    let name = &new.cluster_name;
    let mut cluster = compare(Entity::Cluster, name, [old, Some(new)], &USUAL, settings);
    cluster.fields.extend(filter_files(old.unwrap_or(&USUAL), new));
    let mut all = Vec::from_iter(Some(cluster).filter(|it| old.is_none() || !it.fields.is_empty()));

    let partitions = old.map_or(&[][..], |old| &old.partitions);
    let changed = differing([partitions, &new.partitions], |it| &it.name);
    all.extend(changed.map(|(name, versions)| partition_change(name, versions)));
    let Some(old) = old else { return all };

    all.extend(node_changes([&old.nodes, &new.nodes]));
    let [old, new] = [old, new].map(|config| Vec::from_iter(topology::describe(config)));
    all.extend(differing([&old, &new], |(name, _)| name).map(|(name, versions)| {
        compare(Entity::Topology, name, versions, &<_>::default(), |(_, keys)| keys.clone())
    }));
    all
}

pub fn partition_change(name: &str, versions: [Option<&PartitionConfig>; 2]) -> Change {
    let fields = |it: &PartitionConfig| as_typed(partition::describe(it));
    compare(Entity::Partition, name, versions, &USUAL.partitions[0], fields)
}

/// Nodes that changed alike share one change.
fn node_changes(versions: [&[NodeConfig]; 2]) -> Vec<Change> {
    let fields = |it: &NodeConfig| as_typed(node::describe(it));
    let mut alike = BTreeMap::<_, (Change, Vec<String>)>::new();
    for (name, versions) in differing(versions, |it| &it.name) {
        let change = compare(Entity::Node, "", versions, &USUAL.nodes[0], fields);
        let key = prost::Message::encode_to_vec(&change);
        alike.entry(key).or_insert((change, Vec::new())).1.push(name.into());
    }
    let mut groups = Vec::from_iter(alike.into_values());
    groups.iter_mut().for_each(|(_, names)| hostlist::sort(names));
    groups.sort_by(|(_, a), (_, b)| hostlist::natural_key(&a[0]).cmp(hostlist::natural_key(&b[0])));
    let named = |(change, names)| Change { name: hostlist::fold(names), ..change };
    groups.into_iter().map(named).collect()
}

/// The old and the new version of each record that differs, by name.
fn differing<'a, T: PartialEq>(
    versions: [&'a [T]; 2],
    name: impl Fn(&'a T) -> &'a String,
) -> impl Iterator<Item = (&'a str, [Option<&'a T>; 2])> {
    let mut by_name = BTreeMap::<&str, [Option<&T>; 2]>::new();
    for (side, records) in versions.into_iter().enumerate() {
        records.iter().for_each(|it| by_name.entry(name(it)).or_default()[side] = Some(it));
    }
    by_name.into_iter().filter(|(_, [old, new])| old != new)
}

fn settings(config: &Config) -> RecordFields {
    let sizes = config.topology.iter().flat_map(|topology| &topology.block_sizes);
    let others = vec![
        ("BlockSizes", Vec::from_iter(sizes.map(u32::to_string)).join(",")),
        ("SLURM_CONF", String::from_utf8_lossy(&config.source).into()),
    ];
    as_typed([keys::describe(config), cgroup::describe(config), others].concat())
}

/// Each file of `job_submit.lua` that differs, with its sizes. The text is never quoted.
fn filter_files(old: &Config, new: &Config) -> Vec<FieldChange> {
    let [old, new] = [old, new].map(|config| {
        let filter = config.lua_filter.clone().unwrap_or_default();
        let modules = filter.modules.into_iter().map(|(name, text)| (name + ".lua", text));
        let script = (!filter.script.is_empty()).then(|| (lua::FILE_NAME.into(), filter.script));
        BTreeMap::from_iter(modules.chain(script))
    });
    let names = BTreeSet::from_iter(old.keys().chain(new.keys()));
    let changed = names.into_iter().filter(|name| old.get(*name) != new.get(*name));
    let sizes = |name: &String| {
        let [before, after] = [&old, &new].map(|files| {
            files.get(name).map(|text| format!("{} bytes", text.len())).unwrap_or_default()
        });
        field(name, before, after)
    };
    changed.map(sizes).collect()
}

/// Turns values as `scontrol show` prints them into values as a file has them.
fn as_typed(shown: RecordFields) -> RecordFields {
    let typed = |value: &str| if value == "(null)" { "" } else { without_unit(value) }.to_owned();
    shown.into_iter().map(|(key, value)| (key, typed(&value))).collect()
}
