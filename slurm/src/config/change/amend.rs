//! Changes a running configuration with the keys of `slurm.conf`, as `scontrol update` does.

use std::collections::BTreeSet;

use muster_proto::v1::amend::Subject;
use muster_proto::v1::{Config, Refusal, Setting};

use crate::config::keys::partition::PartitionLine;
use crate::config::keys::{node, partition};
use crate::config::table::key::KeyTable;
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
        Subject::UpdateNodes(list) => {
            let names = nodes(&config, list)?;
            let mut settings = settings.to_vec();
            settings.sort_by_key(|setting| setting.key.eq_ignore_ascii_case(node::ACTIVE_FEATURES));
            for node in config.nodes.iter_mut().filter(|node| names.contains(&node.name)) {
                apply(&node::AMENDABLE, node, &settings)?;
            }
        }
    }
    Ok(config)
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
