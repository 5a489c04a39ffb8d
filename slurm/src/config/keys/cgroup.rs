//! The limits that nodes enforce on jobs, which `cgroup.conf` and three keys of `slurm.conf` decide
//! together.

use std::collections::BTreeSet;

use muster_proto::v1::{Config, Enforcement, NodeConfig};

use crate::config::table::key::{KeyTable, key, put, unsupported};
use crate::config::table::unbuilt::{met, not_needed, warns};
use crate::config::table::value::{ValueError, boolean, is_any, list, mebibytes};
use crate::syntax::{ExpectedSyntax, hostlist, without_prefix};

pub const FILE_NAME: &str = "cgroup.conf";
/// 100%, in millionths.
const WHOLE: u64 = 1_000_000;
const MOST_PERCENT: f64 = 1_000_000.0;
/// Slurm's default for `MinRAMSpace`, used if `cgroup.conf` lacks the key.
const MIN_RAM_MIB: u64 = 30;
/// The memory of a node without `RealMemory`. The agent of such a node does not limit memory.
const UNDECLARED_MIB: u64 = 1;

/// The values of `TaskPlugin`, `TaskPluginParam` and `JobAcctGatherParams`.
#[derive(Default)]
pub struct PluginSettings {
    /// `TaskPlugin` is given, and does not name `task/cgroup`.
    lacks_cgroup: bool,
    pub has_affinity: bool,
    oom_kills_step: bool,
    /// `JobAcctGatherParams=OverMemoryKill`.
    pub polls_memory: bool,
}

impl PluginSettings {
    pub fn task_plugin(&mut self, text: &str) -> Result<(), ValueError> {
        let plugins = || list(text).map(|word| without_prefix(word, "task/").unwrap_or(word));
        let names = |plugin| plugins().any(|word| is_any(word, &[plugin]));
        self.lacks_cgroup = plugins().next().is_some() && !names("cgroup");
        self.has_affinity = names("affinity");
        unsupported(plugins().filter(|word| !is_any(word, &["affinity", "cgroup", "none"])))
    }

    pub fn task_plugin_parameters(&mut self, words: Vec<&str>) -> Result<(), ValueError> {
        self.oom_kills_step = words.iter().any(|word| is_any(word, &["OOMKillStep"]));
        unsupported(words.into_iter().filter(|word| !is_any(word, &["OOMKillStep"])))
    }

    pub fn gather_parameters(&mut self, text: &str) -> Result<(), ValueError> {
        self.polls_memory = list(text).any(|word| is_any(word, &["OverMemoryKill"]));
        let met = ["OverMemoryKill", "NoOverMemoryKill", "DisableGPUAcct"];
        unsupported(list(text).filter(|word| !is_any(word, &met)))
    }
}

/// The values of `cgroup.conf`. A missing key has Slurm's default.
#[derive(Default)]
pub struct CgroupFile {
    is_disabled: bool,
    cores: bool,
    devices: bool,
    ram: bool,
    swap: bool,
    ram_millionths: Option<u64>,
    swap_millionths: u64,
    max_ram_millionths: Option<u64>,
    max_swap_millionths: Option<u64>,
    min_ram_mib: Option<u64>,
}

pub const TABLE: KeyTable<CgroupFile> = KeyTable {
    place: FILE_NAME,
    supported: &[&[
        key("AllowedRAMSpace", |c, v| put(&mut c.ram_millionths, part(v))),
        key("AllowedSwapSpace", |c, v| put(&mut c.swap_millionths, millionths(v))),
        key("CgroupPlugin", |c, v| put(&mut c.is_disabled, Ok(is_any(v, &["disabled"])))),
        key("ConstrainCores", |c, v| put(&mut c.cores, boolean(v))),
        key("ConstrainDevices", |c, v| put(&mut c.devices, boolean(v))),
        key("ConstrainRAMSpace", |c, v| put(&mut c.ram, boolean(v))),
        key("ConstrainSwapSpace", |c, v| put(&mut c.swap, boolean(v))),
        key("MaxRAMPercent", |c, v| put(&mut c.max_ram_millionths, part(v))),
        key("MaxSwapPercent", |c, v| put(&mut c.max_swap_millionths, part(v))),
        key("MinRAMSpace", |c, v| put(&mut c.min_ram_mib, mebibytes(v).map(Some))),
    ]],
    unbuilt: &[
        warns("MemorySwappiness", "jobs have the node's swappiness, as they do with cgroup v2"),
        warns("SignalChildrenProcesses", "signals reach the processes that they do without it"),
        not_needed(
            "AllowedDevicesFile AllowedKmemSpace CgroupAutomount CgroupJobIdPaths CgroupMountpoint
             CgroupReleaseAgentDir CgroupSlice ConstrainKmemSpace EnableControllers
             EnableExtraControllers IgnoreSystemd IgnoreSystemdOnFailure MaxKmemPercent
             MemoryLimitEnforcement MemoryLimitThreshold MinKmemSpace RootOwnedCgroups SystemdTimeout
             TaskAffinity",
        ),
        met("SignalChildrenProcesses=NO|FALSE|0"),
    ],
};

/// Parses a percentage such as `101.5` into millionths.
fn millionths(text: &str) -> Result<u64, ExpectedSyntax> {
    let percent = text.strip_suffix('%').unwrap_or(text).parse::<f64>().ok();
    let percent = percent.filter(|percent| (0.0..=MOST_PERCENT).contains(percent));
    let percent = percent.ok_or(ExpectedSyntax("a percentage from 0 to 1000000, such as 101.5"))?;
    Ok((percent * (WHOLE / 100) as f64).round() as u64)
}

/// Like [`millionths`], but returns `None` for 100%.
fn part(text: &str) -> Result<Option<u64>, ExpectedSyntax> {
    Ok(Some(millionths(text)?).filter(|&part| part != WHOLE))
}

/// Combines the settings. `None` stands for Muster's default, which limits jobs to their CPUs,
/// memory and GPUs, with no swap.
pub fn resolve(plugins: &PluginSettings, file: Option<&CgroupFile>) -> Option<Enforcement> {
    let nothing = Enforcement {
        ignores_cpus: true,
        ignores_devices: true,
        ignores_ram: true,
        ignores_swap: true,
        ..Enforcement::default()
    };
    let mut enforced = match file {
        _ if plugins.lacks_cgroup => nothing,
        None => Enforcement::default(),
        Some(file) if file.is_disabled => nothing,
        Some(file) if !file.ram && !file.swap => {
            Enforcement { ignores_cpus: !file.cores, ignores_devices: !file.devices, ..nothing }
        }
        Some(file) => Enforcement {
            ignores_cpus: !file.cores,
            ignores_devices: !file.devices,
            ignores_ram: !file.ram,
            ignores_swap: !file.swap,
            ram_millionths: file.ram_millionths.filter(|_| file.ram),
            swap_millionths: if file.swap { file.swap_millionths } else { 0 },
            max_ram_millionths: file.max_ram_millionths,
            max_swap_millionths: file.max_swap_millionths,
            min_ram_mib: file.min_ram_mib.unwrap_or(MIN_RAM_MIB),
            oom_kills_step: false,
        },
    };
    enforced.ignores_cpus &= !plugins.has_affinity;
    enforced.oom_kills_step = plugins.oom_kills_step;
    // With `OverMemoryKill`, Slurm polls and kills a whole step that exceeds its memory. Muster
    // uses a cgroup limit, which does the same sooner.
    if plugins.polls_memory {
        enforced.oom_kills_step = true;
        if enforced.ignores_ram && enforced.ignores_swap {
            enforced.ignores_ram = false;
            enforced.ignores_swap = false;
        }
    }
    Some(enforced).filter(|enforced| *enforced != Enforcement::default())
}

/// Names the settings that decided the result of [`resolve`].
pub fn decided_by(plugins: &PluginSettings, file: Option<&CgroupFile>) -> &'static str {
    match (plugins.lacks_cgroup, file.is_some(), plugins.polls_memory) {
        (true, _, false) => "TaskPlugin, which lacks task/cgroup",
        (true, _, true) => "TaskPlugin, which lacks task/cgroup, and OverMemoryKill",
        (false, true, false) => "cgroup.conf",
        (false, true, true) => "cgroup.conf and OverMemoryKill",
        (false, false, _) => "the defaults, since there is no cgroup.conf",
    }
}

/// Each limit on jobs, and whether nodes enforce it.
fn limits(config: &Config) -> [(&'static str, bool); 4] {
    let rules = config.enforcement.unwrap_or_default();
    let counts_memory = config.memory_is_allocated && config.nodes.iter().any(declares_memory);
    [
        ("CPUs", !rules.ignores_cpus),
        ("GPUs", !rules.ignores_devices),
        ("memory", counts_memory && !(rules.ignores_ram && rules.ignores_swap)),
        ("swap", counts_memory && !rules.ignores_swap),
    ]
}

fn declares_memory(node: &NodeConfig) -> bool {
    node.memory_mib != UNDECLARED_MIB
}

fn without_memory(config: &Config) -> impl Iterator<Item = &String> {
    config.nodes.iter().filter(|node| !declares_memory(node)).map(|node| &node.name)
}

/// Sentences that tell an administrator which limits are enforced and which are not.
pub fn enforced(config: &Config) -> Vec<String> {
    let named = |wanted| {
        let limits = limits(config).into_iter().filter(|&(_, holds)| holds == wanted);
        Some(Vec::from_iter(limits.map(|(name, _)| name)).join(", ")).filter(|it| !it.is_empty())
    };
    let mut lines = vec![format!("Enforced: {}.", named(true).unwrap_or("nothing".into()))];
    lines.extend(named(false).map(|names| format!("Not enforced: {names}.")));
    if !config.memory_is_allocated {
        lines.push("SelectType and SelectTypeParameters do not count memory.".into());
    }
    let bare = hostlist::fold(without_memory(config));
    if !bare.is_empty() {
        lines.push(format!("Memory is never limited on {bare}, for lack of RealMemory."));
    }
    if config.enforcement.is_some_and(|rules| rules.oom_kills_step) {
        lines.push("A step that runs out of memory is killed as a whole.".into());
    }
    lines
}

/// The limits that `old` enforces and `new` does not. Without `old`, `new` is compared with the
/// defaults.
pub fn turned_off(old: Option<&Config>, new: &Config) -> Vec<String> {
    let before = old.map_or([true; 4], |old| limits(old).map(|(_, holds)| holds));
    let lost = limits(new).into_iter().zip(before).filter(|&((_, holds), held)| held && !holds);
    let mut names = Vec::from_iter(lost.map(|((name, _), _)| name.to_owned()));
    let were_bare = BTreeSet::from_iter(old.into_iter().flat_map(without_memory));
    let bare = hostlist::fold(without_memory(new).filter(|name| !were_bare.contains(name)));
    if !bare.is_empty() && limits(new).contains(&("memory", true)) {
        names.push(format!("memory on {bare}"));
    }
    names
}

/// Lists the enforced limits as keys and values of `cgroup.conf`.
pub fn describe(config: &Config) -> Vec<(&'static str, String)> {
    let enforced = config.enforcement.unwrap_or_default();
    let percent = |millionths: u64| format!("{:?}%", millionths as f64 / (WHOLE / 100) as f64);
    let unless = |ignores: bool| if ignores { "no" } else { "yes" }.to_owned();
    vec![
        ("AllowedRAMSpace", percent(enforced.ram_millionths.unwrap_or(WHOLE))),
        ("AllowedSwapSpace", percent(enforced.swap_millionths)),
        ("ConstrainCores", unless(enforced.ignores_cpus)),
        ("ConstrainDevices", unless(enforced.ignores_devices)),
        ("ConstrainRAMSpace", unless(enforced.ignores_ram)),
        ("ConstrainSwapSpace", unless(enforced.ignores_swap)),
        ("MaxRAMPercent", percent(enforced.max_ram_millionths.unwrap_or(WHOLE))),
        ("MaxSwapPercent", percent(enforced.max_swap_millionths.unwrap_or(WHOLE))),
        ("MinRAMSpace", format!("{}MB", enforced.min_ram_mib)),
    ]
}
