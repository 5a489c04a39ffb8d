//! `gres.conf`: which device each of a node's GPUs is, and which CPUs are near it.
//!
//! What a node has is said by its line in `slurm.conf`. This file only adds to that.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{Config, GpuDevice, GpuVariables, NodeConfig};

use super::key::{Fault, Table, key, put, unsupported};
use super::node::threads;
use super::unbuilt::{Finding, Unbuilt, changes, restricts, warns};
use super::value::{is_any, list, numbers, short_text};
use super::{ConfigError, ERRORS, Place};
use crate::limits::{NODE_CPUS, NODE_GPUS, PATH_BYTES};
use crate::syntax::gres::{self, GPU};
use crate::syntax::{Expected, hostlist, look_up};

pub const FILE_NAME: &str = "gres.conf";
/// Each line for each of its nodes, and each device's name and near CPUs, added up.
const ENTRIES: usize = 1 << 25;

#[derive(Default)]
pub struct Line {
    /// `None` is every node.
    nodes: Option<String>,
    name: String,
    model: String,
    files: Vec<String>,
    count: Option<u64>,
    cores: Vec<u32>,
    detects: Option<Detection>,
    /// From `Flags`.
    variables: Option<GpuVariables>,
}

/// The values of `AutoDetect`.
#[derive(Clone, Copy, PartialEq)]
enum Detection {
    Off,
    Nvidia,
    Amd,
    Intel,
    Other,
}

pub const TABLE: Table<Line> = Table {
    place: FILE_NAME,
    supported: &[&[
        key("AutoDetect", auto_detect),
        key("Cores", |l, v| put(&mut l.cores, numbers(v, NODE_CPUS))),
        key("Count", |l, v| put(&mut l.count, count(v).map(Some))),
        // The old name of `Cores`.
        key("CPUs", |l, v| put(&mut l.cores, numbers(v, NODE_CPUS))),
        key("File", |l, v| put(&mut l.files, files(v))),
        key("Flags", flags),
        key("Name", |l, v| put(&mut l.name, short_text(v))),
        key("NodeName", |l, v| put(&mut l.nodes, Ok(Some(v.into())))),
        key("Type", |l, v| put(&mut l.model, short_text(v))),
    ]],
    unbuilt: &[
        restricts("AutoDetect=nrt|oneapi", "devices that no File names would be open to every job")
            .unless(|config, _, _| {
                let is_listed =
                    |node: &NodeConfig| node.gpus.is_empty() || !node.gpu_devices.is_empty();
                has_no_fence(config) || config.nodes.iter().all(is_listed)
            }),
        changes("Flags=explicit", "a job that takes a whole node would get this resource unasked"),
        warns("AutoDetect=rsmi", "AMD GPUs are fenced only where File names them"),
        warns("Flags=all_sharing|one_sharing", "a GPU is not divided"),
        warns("Link Links", "GPUs are chosen without regard to their links"),
        warns("MultipleFiles", "MIG instances are neither found nor fenced"),
    ],
};

static UNFENCED: Unbuilt =
    restricts("", "only GPUs are fenced, so every job could open these devices")
        .unless(|config, _, _| has_no_fence(config));
static CORES_ALONE: Unbuilt = warns("", "it acts only beside the File of a GPU");

fn has_no_fence(config: &Config) -> bool {
    config.enforcement.is_some_and(|enforced| enforced.ignores_devices)
}

fn auto_detect(line: &mut Line, text: &str) -> Result<(), Fault> {
    let known = [
        ("off", Detection::Off),
        ("nvidia", Detection::Nvidia),
        ("nvml", Detection::Nvidia),
        ("rsmi", Detection::Amd),
        ("oneapi", Detection::Intel),
    ];
    let detects = look_up(&known, text).unwrap_or(Detection::Other);
    line.detects = Some(detects);
    unsupported((![Detection::Off, Detection::Nvidia].contains(&detects)).then_some(text))
}

fn flags(line: &mut Line, text: &str) -> Result<(), Fault> {
    let names = |flag| list(text).any(|word| is_any(word, &[flag]));
    let variables = GpuVariables {
        nvidia: names("nvidia_gpu_env"),
        amd: names("amd_gpu_env"),
        intel: names("intel_gpu_env"),
        opencl: names("opencl_env"),
    };
    let names_some = variables != GpuVariables::default();
    if names_some && names("no_gpu_env") {
        return Err(Expected("no_gpu_env or the flags of vendors, and not both").into());
    }
    line.variables = (names_some || names("no_gpu_env")).then_some(variables);
    let met =
        ["CountOnly", "amd_gpu_env", "intel_gpu_env", "no_gpu_env", "nvidia_gpu_env", "opencl_env"];
    unsupported(list(text).filter(|flag| !is_any(flag, &met)))
}

fn count(text: &str) -> Result<u64, Expected> {
    match gres::parse_gpus(text).as_deref() {
        Ok([only]) if only.model.is_empty() => Ok(only.count),
        _ => Err(Expected("a count, such as 4 or 10G")),
    }
}

fn files(text: &str) -> Result<Vec<String>, Expected> {
    const FORMS: Expected = Expected("at most 256 absolute paths, such as /dev/nvidia[0-3]");
    let mut files = Vec::new();
    for path in text.strip_prefix('/').ok_or(FORMS)?.split(",/") {
        let (folder, names) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        let names = hostlist::expand(names).map_err(|_| FORMS)?;
        if names.is_empty()
            || files.len() + names.len() > NODE_GPUS as usize
            || path.len() > PATH_BYTES
        {
            return Err(FORMS);
        }
        files.extend(names.iter().map(|name| format!("/{folder}{name}")));
    }
    Ok(files)
}

impl Line {
    /// Returns what it says that has no effect.
    pub fn check(&self) -> Result<Option<Finding>, String> {
        let files = self.files.len();
        if self.name.is_empty() && (self.detects.is_none() || files > 0) {
            return Err("the line has no Name".into());
        }
        if self.is_gpu() && files > 0 && self.count.is_some_and(|count| count != files as u64) {
            return Err(format!("Count is not the number of files, which is {files}"));
        }
        let finding = |key, row| Some(Finding { key, option: String::new(), row });
        Ok(match (self.is_gpu(), files) {
            // Their files are those of the GPUs that they divide.
            _ if is_any(&self.name, &["mps", "shard"]) => None,
            (false, 1..) => finding("File", &UNFENCED),
            (false, _) | (true, 0) if !self.cores.is_empty() => finding("Cores", &CORES_ALONE),
            _ => None,
        })
    }

    fn is_gpu(&self) -> bool {
        self.name.eq_ignore_ascii_case(GPU)
    }

    fn count(&self) -> u64 {
        self.count.unwrap_or(self.files.len().max(1) as u64)
    }
}

type Placed = (Place, Line);

/// `indexes` finds `nodes` by name. Lines may name other nodes too, since files are shared by clusters.
/// Returns at most one error for each line.
pub fn apply(
    lines: &[Placed],
    nodes: &mut [NodeConfig],
    indexes: &BTreeMap<String, usize>,
) -> Vec<ConfigError> {
    let mut budget = Budget(ENTRIES);
    let by_node = match lines_by_node(lines, indexes, &mut budget) {
        Ok(by_node) => by_node,
        Err(error) => return vec![error],
    };
    let mut errors = Vec::<ConfigError>::new();
    for (node, lines) in nodes.iter_mut().zip(by_node) {
        let error = equip(node, &lines, &mut budget).err();
        errors.extend(error.filter(|error| errors.iter().all(|it| it.place != error.place)));
        if errors.len() == ERRORS {
            break;
        }
    }
    errors
}

fn lines_by_node<'a>(
    lines: &'a [Placed],
    indexes: &BTreeMap<String, usize>,
    budget: &mut Budget,
) -> Result<Vec<Vec<&'a Placed>>, ConfigError> {
    let mut by_node = vec![Vec::new(); indexes.len()];
    for placed @ (place, line) in lines {
        let names = line.nodes.as_deref().map(hostlist::expand).transpose();
        let names = names.map_err(|error| place.error(format_args!("NodeName: {error}")))?;
        budget.spend(place, names.as_ref().map_or(indexes.len(), Vec::len) * size_of::<usize>())?;
        match names {
            None => by_node.iter_mut().for_each(|lines| lines.push(placed)),
            Some(names) => {
                let named = names.iter().filter_map(|name| indexes.get(name));
                named.for_each(|&index| by_node[index].push(placed));
            }
        }
    }
    Ok(by_node)
}

fn equip(node: &mut NodeConfig, lines: &[&Placed], budget: &mut Budget) -> Result<(), ConfigError> {
    check_counts(node, lines)?;
    if node.gpus.is_empty() {
        return Ok(());
    }
    let said = lines.iter().filter_map(|(_, line)| Some((line.nodes.is_some(), line.detects?)));
    let detects = said.max_by_key(|&(is_own, _)| is_own).map(|(_, detects)| detects);
    node.ignores_nvml = detects.is_some_and(|detects| detects != Detection::Nvidia);
    node.gpu_variables = variables(lines, detects);

    let mut models = Vec::new();
    for group in &node.gpus {
        models.extend((0..group.count).map(|_| group.model.as_str()));
    }
    let mut devices = vec![None; models.len()];
    let mut listed =
        Vec::from_iter(lines.iter().filter(|(_, it)| it.is_gpu() && !it.files.is_empty()));
    // Those with a type choose first.
    listed.sort_by_key(|(_, line)| line.model.is_empty());
    let mut seen = BTreeSet::new();
    for (place, line) in &listed {
        let fail = |cause: String| place.error(format_args!("node {} {cause}", node.name));
        let near_cpus = cpus_of(node, &line.cores).map_err(fail)?;
        for file in &line.files {
            budget.spend(place, file.len() + near_cpus.len())?;
            if !seen.insert(file) {
                return Err(fail(format!("is given {file:?} twice")));
            }
            let free = |fits: &dyn Fn(&str) -> bool| {
                (0..models.len()).find(|&index| devices[index].is_none() && fits(models[index]))
            };
            let index = free(&|model| model.eq_ignore_ascii_case(&line.model))
                .or_else(|| free(&|model| model.is_empty() || line.model.is_empty()))
                .ok_or_else(|| fail(format!("has no GPU left in its Gres for {file:?}")))?;
            devices[index] = Some(GpuDevice { file: file.clone(), near_cpus: near_cpus.clone() });
        }
    }
    if let Some((place, _)) = listed.last() {
        let (name, count, files) = (&node.name, models.len(), seen.len());
        let short =
            || place.error(format_args!("node {name} has {count} GPUs, and files for {files}"));
        node.gpu_devices = devices.into_iter().collect::<Option<_>>().ok_or_else(short)?;
    }
    Ok(())
}

/// `Flags` on the lines of its GPUs count before `AutoDetect`.
fn variables(lines: &[&Placed], detects: Option<Detection>) -> Option<GpuVariables> {
    let flagged = lines.iter().filter(|(_, line)| line.is_gpu());
    let flagged = flagged.filter_map(|(_, line)| line.variables).reduce(|a, b| GpuVariables {
        nvidia: a.nvidia || b.nvidia,
        amd: a.amd || b.amd,
        intel: a.intel || b.intel,
        opencl: a.opencl || b.opencl,
    });
    let none = GpuVariables::default();
    flagged.or(match detects {
        Some(Detection::Nvidia) => Some(GpuVariables { nvidia: true, ..none }),
        Some(Detection::Amd) => Some(GpuVariables { amd: true, ..none }),
        Some(Detection::Intel) => Some(GpuVariables { intel: true, ..none }),
        Some(Detection::Off | Detection::Other) | None => None,
    })
}

/// A node may not declare more of a resource than the lines that name it add up to.
fn check_counts(node: &NodeConfig, lines: &[&Placed]) -> Result<(), ConfigError> {
    let gpus = node.gpus.iter().map(|group| (GPU, u64::from(group.count)));
    let others = node.resources.iter().flat_map(|it| &it.has).map(|it| (&*it.name, it.count));
    let mut declared = BTreeMap::<_, u64>::new();
    for (name, count) in gpus.chain(others) {
        let sum = declared.entry(name).or_default();
        *sum = sum.saturating_add(count);
    }
    for (name, declared) in declared {
        let mut named = lines.iter().filter(|(_, line)| line.name.eq_ignore_ascii_case(name));
        let given = named.clone().fold(0, |sum: u64, (_, line)| sum.saturating_add(line.count()));
        // With `AutoDetect`, a line need only give a GPU's type.
        let is_counted = named.clone().all(|(_, it)| it.count.is_some() || !it.files.is_empty());
        if let Some((place, _)) = named.next_back().filter(|_| is_counted && given < declared) {
            let node = &node.name;
            return Err(place.error(format_args!(
                "node {node} declares {declared} of {name}, and this file gives it {given}"
            )));
        }
    }
    Ok(())
}

fn cpus_of(node: &NodeConfig, cores: &[u32]) -> Result<Vec<u32>, String> {
    let threads = threads(node);
    match cores.last().filter(|&&core| core >= node.cpus / threads) {
        Some(core) => Err(format!("has no core {core}")),
        None => Ok(cores.iter().flat_map(|core| core * threads..(core + 1) * threads).collect()),
    }
}

/// What is left of [`ENTRIES`].
struct Budget(usize);

impl Budget {
    fn spend(&mut self, place: &Place, entries: usize) -> Result<(), ConfigError> {
        let left = self.0.checked_sub(entries);
        self.0 =
            left.ok_or_else(|| place.error("the lines so far say too much of too many nodes"))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use crate::config::{ConfigError, Parsed, parse};

    const NODES: &str =
        "NodeName=a Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 Gres=gpu:old:1,gpu:new:2
        NodeName=b CPUs=4 Gres=gpu:2,fpga:2\nNodeName=c";

    fn read(gres: &str) -> Result<Parsed, ConfigError> {
        parse("/etc/slurm.conf".as_ref(), &mut |path| match path.to_str() {
            Some("/etc/slurm.conf") => Ok(NODES.into()),
            Some("/etc/gres.conf") => Ok(gres.into()),
            Some("/etc/more") => Ok("NodeName=b Name=gpu File=/dev/x,/dev/y/z".into()),
            _ => Err(io::ErrorKind::NotFound.into()),
        })
    }

    #[test]
    fn files_are_dealt_to_gpus_by_type() {
        let parsed = read(
            "\u{feff}AutoDetect=off\r\nNodeName=a,elsewhere Name=gpu Type=new File=/dev/nvidia[0-1] Cores=2-3
             nodename=a name=GPU type=old file=/dev/nvidia7 count=1 AutoDetect=nvml # last\nInclude more",
        );
        let nodes = parsed.unwrap().config.nodes;
        let devices = |node: usize| {
            let show = |it: &super::GpuDevice| format!("{}{:?}", it.file, it.near_cpus);
            Vec::from_iter(nodes[node].gpu_devices.iter().map(show)).join(" ")
        };
        assert_eq!(devices(0), "/dev/nvidia7[] /dev/nvidia0[4, 5, 6, 7] /dev/nvidia1[4, 5, 6, 7]");
        assert_eq!(devices(1), "/dev/x[] /dev/y/z[]");
        assert_eq!([0, 1, 2].map(|node| nodes[node].ignores_nvml), [false, true, false]);
    }

    #[test]
    fn what_has_no_effect_is_noted() {
        let lines =
            "AutoDetect=rsmi\nName=fpga Count=2 Flags=CountOnly\nName=gpu Count=3 Links=1 Cores=0";
        let subjects = Vec::from_iter(read(lines).unwrap().notes.into_iter().map(|it| it.subject));
        let expected = ["AutoDetect=rsmi", "Links", "Cores"];
        assert_eq!(subjects, expected);
    }

    #[test]
    fn errors_name_the_line_and_the_cause() {
        let cases = [
            ("Nmae=gpu", "Nmae is not a key of gres.conf"),
            ("File=/dev/a", "no Name"),
            ("NodeName=b Name=fpga File=/dev/f[0-1]", "every job could open these devices"),
            ("NodeName=b Name=fpga Count=2 Flags=explicit", "MusterIgnore=Flags"),
            ("Name=gpu File=nvidia0", "absolute paths"),
            ("Name=gpu File=/dev/n[0-999]", "at most 256"),
            ("Name=gpu File=/dev/n[0-1] Count=3", "not the number of files"),
            ("NodeName=b Name=gpu File=/dev/n0", "declares 2 of gpu, and this file gives it 1"),
            ("NodeName=b Name=fpga Count=1", "declares 2 of fpga"),
            ("NodeName=b Name=gpu File=/dev/n[0-2]", "no GPU left in its Gres for \"/dev/n2\""),
            ("NodeName=a Name=gpu Type=other File=/dev/n[0-2]", "no GPU left"),
            ("NodeName=b Name=gpu File=/dev/n,/dev/n", "twice"),
            ("NodeName=a Name=gpu File=/dev/n[0-2] Cores=4", "node a has no core 4"),
        ];
        for (line, cause) in cases {
            let error = read(&format!("\n{line}")).unwrap_err().to_string();
            assert!(error.starts_with("/etc/gres.conf:2: ") && error.contains(cause), "{error}");
        }
    }
}
