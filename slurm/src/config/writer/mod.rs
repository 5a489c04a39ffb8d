//! Writes a configuration as the files that give it, for `muster config export` and `scontrol write
//! config`.
//!
//! The keys and their values come from the tables in `keys`, so a new row with `show` is written with no
//! change here.

use std::collections::BTreeMap;

use muster_proto::v1::topology::Kind as TopologyKind;
use muster_proto::v1::{Config, NodeConfig};

use super::change::dynamic::split_dynamic;
use super::keys::{self, cgroup, gres, job_container, lua, node, partition, topology};
use super::node_values::threads;
use crate::syntax::gres::{GPU, SHARD, format_counted, format_node};
use crate::syntax::{array, hostlist};

const MAIN_FILE: &str = "slurm.conf";

/// Gives a file's contents, or `None` if the configuration needs no such file.
type FileWriter = fn(&Config) -> Option<Vec<u8>>;

/// Every file of a configuration, by its name beside `slurm.conf`.
const FILES: &[(&str, FileWriter)] = &[
    (MAIN_FILE, |config| Some(slurm_conf(config).into())),
    (cgroup::FILE_NAME, |config| Some(one_to_a_line(cgroup::describe(config)).into())),
    (gres::FILE_NAME, |config| Some(gres_conf(config).into_bytes()).filter(|it| !it.is_empty())),
    (topology::FILE_NAME, |config| topology_conf(config).map(String::into_bytes)),
    (job_container::FILE_NAME, |config| {
        let lines = job_container::describe(config).map(line);
        config.job_container.is_some().then(|| String::from_iter(lines).into_bytes())
    }),
    (lua::FILE_NAME, |config| Some(config.lua_filter.as_ref()?.script.to_vec())),
];

const HEADER: &str = "\
# The cluster's running configuration, with what `scontrol update` has changed.
# gres.conf, cgroup.conf, topology.conf and job_container.conf are not part of it.
";

type Settings = Vec<(&'static str, String)>;

/// The names and contents of the files that give this configuration.
pub fn export(config: &Config) -> Vec<(String, Vec<u8>)> {
    let fixed = FILES.iter().filter_map(|(name, write)| Some(((*name).into(), write(config)?)));
    let modules = config.lua_filter.iter().flat_map(|filter| &filter.modules);
    let modules = modules.map(|(name, text)| (name.replace('.', "/") + ".lua", text.to_vec()));
    // `require` takes both `a.b` and `a/b` for one file.
    fixed.chain(BTreeMap::from_iter(modules)).collect()
}

/// `slurm.conf` alone.
pub fn write(config: &Config) -> String {
    HEADER.to_owned() + &slurm_conf(config)
}

fn slurm_conf(config: &Config) -> String {
    let (config, dynamic) = &split_dynamic(config);
    let shown = keys::describe(config).into_iter();
    let lines = shown.flat_map(|(key, value)| {
        cluster_values(config, key, value).into_iter().map(move |value| (key, value))
    });
    let mut text = one_to_a_line(lines.collect());
    text += &node_lines(&config.nodes, |it| vec![node_settings(it)]);
    for it in &config.partitions {
        let mut settings = partition::describe(it);
        // A partition without a `PreemptMode` shows `CLUSTER`.
        settings.retain(|(key, value)| (*key, &**value) != ("PreemptMode", "CLUSTER"));
        text += &line([vec![("PartitionName", it.name.clone())], settings].concat());
    }
    // A line would make such a node static.
    let created = node_lines(dynamic, |it| vec![node_settings(it)]);
    text.extend(created.lines().map(|line| format!("# scontrol create {line}\n")));
    text
}

/// The value of each of a key's lines. That is the value as shown, unless the display leaves something out
/// or adds to it.
fn cluster_values(config: &Config, key: &str, shown: String) -> Vec<String> {
    let steps = config.step_defaults.clone().unwrap_or_default();
    match key {
        "InteractiveStepOptions" => vec![steps.interactive_options],
        // The other flags would imply `Alloc`.
        "PrologFlags" if !steps.waits_for_prologs && !["(null)", "Serial"].contains(&&*shown) => {
            vec![shown + ",NoHold"]
        }
        // Each of several programs has a line of its own.
        _ if key.starts_with("Prolog") || key.starts_with("Epilog") => {
            shown.replace(",/", "\n/").lines().map(String::from).collect()
        }
        _ => vec![shown],
    }
}

/// Writes each node's lines. Neighbours whose lines are alike share them.
fn node_lines(nodes: &[NodeConfig], lines_of: impl Fn(&NodeConfig) -> Vec<Settings>) -> String {
    let nodes = Vec::from_iter(nodes.iter().map(|it| (&it.name, lines_of(it))));
    let mut text = String::new();
    for alike in nodes.chunk_by(|a, b| a.1 == b.1) {
        let names = [("NodeName", hostlist::fold(alike.iter().map(|it| it.0)))];
        text.extend(alike[0].1.iter().map(|rest| line([&names[..], rest].concat())));
    }
    text
}

fn node_settings(declared: &NodeConfig) -> Settings {
    let mut settings = node::describe(declared);
    settings.retain(|(key, _)| node::TABLE.supports(key) && *key != "Gres");
    let others = declared.resources.iter().filter_map(|resource| {
        let counted = format_counted(resource.has.as_ref()?);
        let (kind, count) = counted.rsplit_once(':')?;
        Some(if resource.is_shared { format!("{kind}:no_consume:{count}") } else { counted })
    });
    let gpus = Some(format_node(&declared.gpus)).filter(|gpus| !gpus.is_empty());
    settings.push(("Gres", Vec::from_iter(gpus.into_iter().chain(others)).join(",")));
    settings
}

fn gres_conf(config: &Config) -> String {
    node_lines(&split_dynamic(config).0.nodes, |declared| {
        let mut common = node::describe(declared);
        // Without `AutoDetect` a node looks for NVML, and with `nvml` it would set other variables.
        common.retain(|(key, value)| {
            ["AutoDetect", "Flags"].contains(key) && !["", "nvml"].contains(&&**value)
        });
        let gpu =
            |details: Settings| [vec![("Name", GPU.into())], details, common.clone()].concat();
        let models = declared.gpus.iter().flat_map(|it| (0..it.count).map(|_| it.model.clone()));
        let mut lines =
            Vec::from_iter(declared.gpu_devices.iter().zip(models).map(|(it, model)| {
                let key = if it.more_files.is_empty() { "File" } else { "MultipleFiles" };
                let files = [std::slice::from_ref(&it.file), &it.more_files].concat().join(",");
                let cores = it.near_cpus.iter().map(|cpu| cpu / threads(declared)).collect();
                gpu(vec![("Type", model), (key, files), ("Cores", array::format(&cores))])
            }));
        if lines.is_empty() && !common.is_empty() {
            lines.push(gpu(Vec::new()));
        }
        if declared.shards != gres::even_shards(declared) {
            lines.extend(declared.gpu_devices.iter().zip(&declared.shards).map(|(it, count)| {
                vec![
                    ("Name", SHARD.into()),
                    ("File", it.file.clone()),
                    ("Count", count.to_string()),
                ]
            }));
        }
        lines
    })
}

fn topology_conf(config: &Config) -> Option<String> {
    let network = config.topology.as_ref()?;
    let key = match network.kind() {
        TopologyKind::Flat => return None,
        TopologyKind::Tree => "SwitchName",
        TopologyKind::Block => "BlockName",
    };
    let groups = topology::describe(config).map(|(name, mut rest)| {
        rest.retain(|(key, value)| (*key, &**value) != ("LinkSpeed", "0"));
        line([vec![(key, name)], rest].concat())
    });
    let sizes = Vec::from_iter(network.block_sizes.iter().map(u32::to_string)).join(",");
    Some(String::from_iter(groups) + &one_to_a_line(vec![("BlockSizes", sizes)]))
}

fn line(settings: Settings) -> String {
    Vec::from_iter(pairs(settings)).join(" ") + "\n"
}

fn one_to_a_line(settings: Settings) -> String {
    pairs(settings).map(|pair| pair + "\n").collect()
}

/// `KEY=VALUE` for each key that has a value.
fn pairs(settings: Settings) -> impl Iterator<Item = String> {
    let set = settings.into_iter().filter(|(_, value)| !["", "(null)"].contains(&&**value));
    set.map(|(key, value)| {
        let value = without_unit(&value).replace('\\', "\\\\").replace('#', "\\#");
        match value.contains(char::is_whitespace) {
            true => format!("{key}=\"{value}\""),
            false => format!("{key}={value}"),
        }
    })
}

/// `scontrol show config` puts a unit after some numbers, and a file has none.
pub(super) fn without_unit(value: &str) -> &str {
    match value.split_once(' ') {
        Some((count, "sec" | "min" | "nodes/min" | "percent")) if count.parse::<u64>().is_ok() => {
            count
        }
        _ => value,
    }
}

#[cfg(test)]
mod tests;
