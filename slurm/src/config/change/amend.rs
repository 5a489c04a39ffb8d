//! Changes a running configuration with the keys of `slurm.conf`, as `scontrol update` does.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::amend::Subject;
use muster_proto::v1::{Config, Refusal, Setting};

use super::dynamic;
use crate::config::keys::node::NodeLine;
use crate::config::keys::partition::PartitionLine;
use crate::config::keys::{node, partition, power};
use crate::config::table::key::KeyTable;
use crate::config::table::value::is_any;
use crate::refusal::{Code, refuse, refuse_with};
use crate::syntax::hostlist;

/// Returns a copy of `config` with the settings applied. The caller must still check the result.
pub fn amend(config: &Config, subject: &Subject, settings: &[Setting]) -> Result<Config, Refusal> {
    let mut config = config.clone();
    let find = |name: &str| {
        let found = config.partitions.iter().position(|partition| partition.name == name);
        found.ok_or_else(|| refuse(Code::InvalidPartition))
    };
    match subject {
        Subject::CreatePartition(name) => {
            let mut created = PartitionLine::default().config;
            created.name.clone_from(name);
            config.partitions.push(created);
            let index = config.partitions.len() - 1;
            amend_partition(&mut config, index, settings)?;
        }
        Subject::UpdatePartition(name) => {
            let index = find(name)?;
            amend_partition(&mut config, index, settings)?;
        }
        Subject::DeletePartition(name) => {
            let index = find(name)?;
            config.partitions.remove(index);
        }
        Subject::UpdateNodes(list) => amend_nodes(&mut config, list, settings)?,
        Subject::CreateNodes(list) => {
            let names = hostlist::expand(list).ok().filter(|names| !names.is_empty());
            let mut line = NodeLine::default();
            apply(&node::TABLE, &mut line, settings)?;
            dynamic::create(
                &mut config,
                names.ok_or_else(|| refuse(Code::InvalidNodeName))?,
                line,
            )?;
        }
        Subject::DeleteNodes(list) => {
            let names = nodes(&config, list)?;
            dynamic::delete(&mut config, &names)?;
        }
        Subject::UpdatePowerSaving(_) => {
            apply(&power::AMENDABLE, &mut config, settings)?;
            power::drop_defaults(&mut config);
        }
    }
    Ok(config)
}

/// `NodeAddr` and `NodeHostname` are lists, which give the nodes their values in the order of `list`.
fn amend_nodes(config: &mut Config, list: &str, settings: &[Setting]) -> Result<(), Refusal> {
    let known = nodes(config, list)?;
    let names =
        hostlist::expand(list).ok().filter(|names| names.iter().all(|it| known.contains(it)));
    let names = names.unwrap_or_else(|| config.nodes.iter().map(|it| it.name.clone()).collect());
    let is_listed = |it: &Setting| is_any(&it.key, &["NodeAddr", "NodeHostname"]);
    let (lists, mut common): (Vec<_>, Vec<_>) = settings.iter().cloned().partition(is_listed);
    common.sort_by_key(|setting| setting.key.eq_ignore_ascii_case(node::ACTIVE_FEATURES));
    let expanded = |Setting { key, value }| {
        let values = node::one_each(&key, &value, names.len());
        Ok((key, values.map_err(|cause| refuse_with(Code::InvalidConfig, cause))?))
    };
    let lists = lists.into_iter().map(expanded).collect::<Result<Vec<_>, Refusal>>()?;
    let places = BTreeMap::from_iter(names.iter().zip(0..));
    for node in &mut config.nodes {
        let Some(&place) = places.get(&node.name) else { continue };
        let own = |(key, values): &(String, Vec<String>)| Setting {
            key: key.clone(),
            value: String::clone(&values[place]),
        };
        apply(&node::AMENDABLE, node, &common)?;
        apply(&node::AMENDABLE, node, &Vec::from_iter(lists.iter().map(own)))?;
    }
    Ok(())
}

fn amend_partition(config: &mut Config, index: usize, settings: &[Setting]) -> Result<(), Refusal> {
    let before = config.partitions[index].clone();
    let listed = hostlist::fold(&before.nodes);
    let mut partition = PartitionLine { nodes: listed.clone().into(), config: before };
    apply(&partition::TABLE, &mut partition, settings)?;
    if *partition.nodes != *listed {
        let members = nodes(config, &partition.nodes)?;
        let names = config.nodes.iter().map(|node| &node.name);
        partition.config.nodes = names.filter(|name| members.contains(*name)).cloned().collect();
        let takes_all = config.max_node_count > 0 && partition.nodes.eq_ignore_ascii_case("ALL");
        partition.config.open_to = Vec::from_iter(takes_all.then(|| "ALL".into()));
    }
    if partition.config.is_default {
        config.partitions.iter_mut().for_each(|other| other.is_default = false);
    }
    config.partitions[index] = partition.config;
    Ok(())
}

fn nodes(config: &Config, list: &str) -> Result<BTreeSet<String>, Refusal> {
    let all: BTreeSet<_> = config.nodes.iter().map(|node| node.name.clone()).collect();
    if list.eq_ignore_ascii_case("ALL") {
        return Ok(all);
    }
    let listed = hostlist::expand(list).ok().map(BTreeSet::from_iter);
    listed.filter(|listed| listed.is_subset(&all)).ok_or_else(|| refuse(Code::InvalidNodeName))
}

/// A setting that has no effect is refused here, although a file may contain it, because the
/// command asked for nothing else.
fn apply<T>(table: &KeyTable<T>, target: &mut T, settings: &[Setting]) -> Result<(), Refusal> {
    settings.iter().try_for_each(|Setting { key, value }| {
        let cause = match table.apply(target, table.spelled_out(key), value.as_bytes()) {
            Ok(unbuilt_settings) => match unbuilt_settings.first() {
                Some(setting) => format!("{} is not supported", setting.subject()),
                None => return Ok(()),
            },
            Err(cause) => cause,
        };
        Err(refuse_with(Code::InvalidConfig, cause))
    })
}
