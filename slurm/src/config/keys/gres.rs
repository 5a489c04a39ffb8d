//! The keys of `gres.conf`, which gives the device file and the nearby CPUs of each GPU.
//!
//! A node's line in `slurm.conf` declares what the node has. `gres.conf` only adds details.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{Config, GpuDevice, GpuVariables, NodeConfig};

use crate::config::bounds::ERRORS;
use crate::config::error::{ConfigError, FileLine};
use crate::config::node_values::threads;
use crate::config::table::key::{KeyTable, key, put, unsupported};
use crate::config::table::unbuilt::{
    FinalSettings, UnbuiltRule, UnbuiltSetting, changes, restricts, warns,
};
use crate::config::table::value::{ValueError, is_any, list, numbers, short_text};
use crate::limits::{NODE_CPUS, NODE_GPUS, PATH_BYTES};
use crate::syntax::gres::{self, GPU, SHARD};
use crate::syntax::{ExpectedSyntax, hostlist, look_up};

pub const FILE_NAME: &str = "gres.conf";
/// Bounds the memory that the file expands to. It counts each line once for each of its nodes, and
/// each device's name and nearby CPUs.
const ENTRIES: usize = 1 << 25;

/// The values of one line of `gres.conf`.
#[derive(Default)]
pub struct GresLine {
    /// The host list of `NodeName`. Without that key, the line applies to every node.
    nodes: Option<String>,
    name: String,
    model: String,
    files: Vec<String>,
    /// `MultipleFiles` after the first, which is then all of `files`.
    more_files: Vec<String>,
    count: Option<u64>,
    cores: Vec<u32>,
    detects: Option<AutoDetect>,
    /// From `Flags`.
    variables: Option<GpuVariables>,
}

/// The values of `AutoDetect`.
#[derive(Clone, Copy, PartialEq)]
enum AutoDetect {
    Off,
    Nvidia,
    Amd,
    Intel,
    Other,
}

pub const TABLE: KeyTable<GresLine> = KeyTable {
    place: FILE_NAME,
    supported: &[&[
        key("AutoDetect", auto_detect),
        key("Cores", |l, v| put(&mut l.cores, numbers(v, NODE_CPUS))),
        key("Count", |l, v| put(&mut l.count, count(v).map(Some))),
        // `CPUs` is the old name of `Cores`.
        key("CPUs", |l, v| put(&mut l.cores, numbers(v, NODE_CPUS))),
        key("File", |l, v| put(&mut l.files, files(v))),
        key("Files", |l, v| put(&mut l.files, files(v))),
        key("Flags", flags),
        key("MultipleFiles", |l, v| {
            l.files = files(v)?;
            put(&mut l.more_files, Ok(l.files.split_off(1)))
        }),
        key("Name", |l, v| put(&mut l.name, short_text(v))),
        key("NodeName", |l, v| put(&mut l.nodes, Ok(Some(v.into())))),
        key("Type", |l, v| put(&mut l.model, short_text(v))),
    ]],
    unbuilt: &[
        restricts("AutoDetect=nrt|oneapi", "devices that no File names would be open to every job")
            .unless(|FinalSettings { config, .. }, _| {
                let is_listed =
                    |node: &NodeConfig| node.gpus.is_empty() || !node.gpu_devices.is_empty();
                leaves_devices_open(config) || config.nodes.iter().all(is_listed)
            }),
        changes("Flags=explicit", "a job that takes a whole node would get this resource unasked"),
        warns("Flags=all_sharing|one_sharing", "any number of GPUs can be in shards at once"),
        warns("Link Links", "GPUs are chosen without regard to their links"),
    ],
};

static UNCONSTRAINED_FILE: UnbuiltRule =
    restricts("", "only GPUs are fenced, so every job could open these devices")
        .unless(|FinalSettings { config, .. }, _| leaves_devices_open(config));
static CORES_ALONE: UnbuiltRule = warns("", "it acts only beside the File of a GPU");

fn leaves_devices_open(config: &Config) -> bool {
    config.enforcement.is_some_and(|enforced| enforced.ignores_devices)
}

fn auto_detect(line: &mut GresLine, text: &str) -> Result<(), ValueError> {
    let known = [
        ("off", AutoDetect::Off),
        ("nvidia", AutoDetect::Nvidia),
        ("nvml", AutoDetect::Nvidia),
        ("rsmi", AutoDetect::Amd),
        ("oneapi", AutoDetect::Intel),
    ];
    let detects = look_up(&known, text).unwrap_or(AutoDetect::Other);
    line.detects = Some(detects);
    unsupported([AutoDetect::Intel, AutoDetect::Other].contains(&detects).then_some(text))
}

fn flags(line: &mut GresLine, text: &str) -> Result<(), ValueError> {
    let names = |flag| list(text).any(|word| is_any(word, &[flag]));
    let variables = GpuVariables {
        nvidia: names("nvidia_gpu_env"),
        amd: names("amd_gpu_env"),
        intel: names("intel_gpu_env"),
        opencl: names("opencl_env"),
    };
    let names_some = variables != GpuVariables::default();
    if names_some && names("no_gpu_env") {
        return Err(ExpectedSyntax("no_gpu_env or the flags of vendors, and not both").into());
    }
    line.variables = (names_some || names("no_gpu_env")).then_some(variables);
    let met =
        ["CountOnly", "amd_gpu_env", "intel_gpu_env", "no_gpu_env", "nvidia_gpu_env", "opencl_env"];
    unsupported(list(text).filter(|flag| !is_any(flag, &met)))
}

fn count(text: &str) -> Result<u64, ExpectedSyntax> {
    match gres::parse_gpus(text).as_deref() {
        Ok([only]) if only.model.is_empty() => Ok(only.count),
        _ => Err(ExpectedSyntax("a count, such as 4 or 10G")),
    }
}

fn files(text: &str) -> Result<Vec<String>, ExpectedSyntax> {
    const FORMS: ExpectedSyntax =
        ExpectedSyntax("at most 256 absolute paths, such as /dev/nvidia[0-3]");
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

impl GresLine {
    /// Checks the line, and returns any setting of the line that has no effect.
    pub fn check(&self) -> Result<Option<UnbuiltSetting>, String> {
        let files = self.files.len();
        if self.name.is_empty() && (self.detects.is_none() || files > 0) {
            return Err("the line has no Name".into());
        }
        if self.is_gpu() && files > 0 && self.count.is_some_and(|count| count != files as u64) {
            return Err(format!("Count is not the number of files, which is {files}"));
        }
        let setting = |key, rule| Some(UnbuiltSetting { key, option: String::new(), rule });
        Ok(match (self.is_gpu(), files) {
            // The files of `mps` and `shard` are those of the GPUs that they divide.
            _ if is_any(&self.name, &["mps", "shard"]) => None,
            (false, 1..) => setting("File", &UNCONSTRAINED_FILE),
            (false, _) | (true, 0) if !self.cores.is_empty() => setting("Cores", &CORES_ALONE),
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

type LocatedLine = (FileLine, GresLine);

/// Adds the details in `lines` to `nodes`, and returns at most one error for each line. `indexes`
/// maps each node's name to its index. Unknown node names are skipped, because clusters may share
/// the file.
pub fn apply(
    lines: &[LocatedLine],
    nodes: &mut [NodeConfig],
    indexes: &BTreeMap<String, usize>,
) -> Vec<ConfigError> {
    let mut budget = ExpansionBudget(ENTRIES);
    let by_node = match lines_by_node(lines, indexes, &mut budget) {
        Ok(by_node) => by_node,
        Err(error) => return vec![error],
    };
    let mut errors = Vec::<ConfigError>::new();
    for (node, lines) in nodes.iter_mut().zip(by_node) {
        let error = add_gpu_details(node, &lines, &mut budget).err();
        errors.extend(
            error.filter(|error| errors.iter().all(|earlier| earlier.place != error.place)),
        );
        if errors.len() == ERRORS {
            break;
        }
    }
    errors
}

fn lines_by_node<'a>(
    lines: &'a [LocatedLine],
    indexes: &BTreeMap<String, usize>,
    budget: &mut ExpansionBudget,
) -> Result<Vec<Vec<&'a LocatedLine>>, ConfigError> {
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

fn add_gpu_details(
    node: &mut NodeConfig,
    lines: &[&LocatedLine],
    budget: &mut ExpansionBudget,
) -> Result<(), ConfigError> {
    check_counts(node, lines)?;
    if node.gpus.is_empty() {
        return Ok(());
    }
    let said = lines.iter().filter_map(|(_, line)| Some((line.nodes.is_some(), line.detects?)));
    let detects = said.max_by_key(|&(is_own, _)| is_own).map(|(_, detects)| detects);
    node.ignores_nvml = detects.is_some_and(|detects| detects != AutoDetect::Nvidia);
    node.finds_amd_gpus = detects == Some(AutoDetect::Amd);
    node.gpu_variables = variables(lines, detects);

    let mut models = Vec::new();
    for group in &node.gpus {
        models.extend((0..group.count).map(|_| group.model.as_str()));
    }
    let mut devices = vec![None; models.len()];
    let mut listed =
        Vec::from_iter(lines.iter().filter(|(_, line)| line.is_gpu() && !line.files.is_empty()));
    // Lines with a `Type` choose their GPUs first.
    listed.sort_by_key(|(_, line)| line.model.is_empty());
    let mut seen = BTreeSet::new();
    for (place, line) in &listed {
        let fail = |cause: String| place.error(format_args!("node {} {cause}", node.name));
        let near_cpus = cpus_of(node, &line.cores).map_err(fail)?;
        for file in &line.files {
            let more_files = line.more_files.clone();
            budget.spend(place, file.len() + more_files.concat().len() + near_cpus.len())?;
            if !seen.insert((file, &line.more_files)) {
                return Err(fail(format!("is given {file:?} twice")));
            }
            let free = |fits: &dyn Fn(&str) -> bool| {
                (0..models.len()).find(|&index| devices[index].is_none() && fits(models[index]))
            };
            let index = free(&|model| model.eq_ignore_ascii_case(&line.model))
                .or_else(|| free(&|model| model.is_empty() || line.model.is_empty()))
                .ok_or_else(|| fail(format!("has no GPU left in its Gres for {file:?}")))?;
            devices[index] =
                Some(GpuDevice { file: file.clone(), near_cpus: near_cpus.clone(), more_files });
        }
    }
    if let Some((place, _)) = listed.last() {
        let name = &node.name;
        let count = models.len();
        let files = seen.len();
        let short =
            || place.error(format_args!("node {name} has {count} GPUs, and files for {files}"));
        node.gpu_devices = devices.into_iter().collect::<Option<_>>().ok_or_else(short)?;
    }
    node.shards = shards(node, lines)?;
    Ok(())
}

/// The node's shards, divided as evenly as possible among its GPUs.
pub fn even_shards(node: &NodeConfig) -> Vec<u32> {
    let gpus = node.gpus.iter().fold(0, |sum: u32, group| sum.saturating_add(group.count));
    let all = declared_shards(node);
    let of_gpu = |gpu| all / gpus + u32::from(gpu < all % gpus);
    if all == 0 || gpus > NODE_GPUS { Vec::new() } else { (0..gpus).map(of_gpu).collect() }
}

fn declared_shards(node: &NodeConfig) -> u32 {
    let kinds = node.resources.iter().flat_map(|it| &it.has).filter(|has| has.name == SHARD);
    kinds.fold(0, |sum, has| sum.saturating_add(has.count.try_into().unwrap_or(u32::MAX)))
}

/// Each GPU's shards. A line with `File` divides its `Count` among those GPUs.
fn shards(node: &NodeConfig, lines: &[&LocatedLine]) -> Result<Vec<u32>, ConfigError> {
    let mut shards = even_shards(node);
    let is_listed = |(_, line): &&&LocatedLine| line.name == SHARD && !line.files.is_empty();
    let listed = Vec::from_iter(lines.iter().filter(is_listed));
    if shards.is_empty() || listed.is_empty() || node.gpu_devices.is_empty() {
        return Ok(shards);
    }
    shards.fill(0);
    for (place, line) in listed {
        for file in &line.files {
            let gpu = node.gpu_devices.iter().position(|device| device.file == *file);
            let gpu = gpu.ok_or_else(|| {
                place.error(format_args!("{file:?} is not the File of a GPU of node {}", node.name))
            })?;
            shards[gpu] = (line.count() / line.files.len() as u64).try_into().unwrap_or(u32::MAX);
        }
    }
    Ok(shards)
}

/// Decides which variables name the node's GPUs. `Flags` on the GPUs' lines wins over `AutoDetect`.
fn variables(lines: &[&LocatedLine], detects: Option<AutoDetect>) -> Option<GpuVariables> {
    let flagged = lines.iter().filter(|(_, line)| line.is_gpu());
    let flagged = flagged.filter_map(|(_, line)| line.variables).reduce(|a, b| GpuVariables {
        nvidia: a.nvidia || b.nvidia,
        amd: a.amd || b.amd,
        intel: a.intel || b.intel,
        opencl: a.opencl || b.opencl,
    });
    let none = GpuVariables::default();
    flagged.or(match detects {
        Some(AutoDetect::Nvidia) => Some(GpuVariables { nvidia: true, ..none }),
        Some(AutoDetect::Amd) => Some(GpuVariables { amd: true, ..none }),
        Some(AutoDetect::Intel) => Some(GpuVariables { intel: true, ..none }),
        Some(AutoDetect::Off | AutoDetect::Other) | None => None,
    })
}

/// A node may not declare more of a resource than the total of the lines for that resource.
fn check_counts(node: &NodeConfig, lines: &[&LocatedLine]) -> Result<(), ConfigError> {
    let gpus = node.gpus.iter().map(|group| (GPU, u64::from(group.count)));
    let others = node
        .resources
        .iter()
        .flat_map(|resource| &resource.has)
        .map(|resource| (&*resource.name, resource.count));
    let mut declared = BTreeMap::<_, u64>::new();
    for (name, count) in gpus.chain(others) {
        let sum = declared.entry(name).or_default();
        *sum = sum.saturating_add(count);
    }
    for (name, declared) in declared {
        let mut named = lines.iter().filter(|(_, line)| line.name.eq_ignore_ascii_case(name));
        let given = named.clone().fold(0, |sum: u64, (_, line)| sum.saturating_add(line.count()));
        // With `AutoDetect`, a line need only give a GPU's type.
        let is_counted =
            named.clone().all(|(_, line)| line.count.is_some() || !line.files.is_empty());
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
struct ExpansionBudget(usize);

impl ExpansionBudget {
    fn spend(&mut self, place: &FileLine, entries: usize) -> Result<(), ConfigError> {
        let left = self.0.checked_sub(entries);
        self.0 =
            left.ok_or_else(|| place.error("the lines so far say too much of too many nodes"))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use crate::config::{ConfigError, ParsedConfig, parse};

    const NODES: &str =
        "NodeName=a Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 Gres=gpu:old:1,gpu:new:2
        NodeName=b CPUs=4 Gres=gpu:2,fpga:2\nNodeName=c";

    fn read(gres: &str) -> Result<ParsedConfig, ConfigError> {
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
            let show = |device: &super::GpuDevice| format!("{}{:?}", device.file, device.near_cpus);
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
        let expected = ["Links", "Cores"];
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
