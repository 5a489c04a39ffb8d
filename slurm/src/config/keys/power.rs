//! The keys of power saving, reboots and dynamic nodes, for the cluster and for a partition.

use muster_proto::v1::{Config, KeptNodes, PowerSaving, PowerTimes};

use super::partition::PartitionLine;
use crate::config::table::key::{ConfigKey, KeyTable, put, shown_key, unsupported};
use crate::config::table::value::{
    ValueError, boolean, is_any, is_unlimited, joined, list, program, whole,
};
use crate::limits::{HOSTLIST_HOSTS, LIST_ENTRIES};
use crate::power::{
    KEPT_STATES, NEVER, RESUME_RATE, RESUME_TIMEOUT_S, SUSPEND_RATE, SUSPEND_TIMEOUT_S,
};
use crate::syntax::{ExpectedSyntax, hostlist};

const IDLES_ON_SUSPEND: &str = "idle_on_node_suspend";
const FROM_CONTROLLER: &str = "reboot_from_controller";
const MEMORY_PERCENT: &str = "node_reg_mem_percent";

/// The row of a key that names a program.
macro_rules! program_key {
    ($name:literal, $field:ident) => {
        shown_key(
            $name,
            |c: &mut Config, v| put(&mut power(c).$field, program(v)),
            |c| joined(c.power.iter().map(|it| it.$field.clone())),
        )
    };
}

pub const KEYS: &[ConfigKey<Config>] = &[
    shown_key("MaxNodeCount", max_node_count, |c| {
        Some(c.max_node_count).filter(|count| *count > 0).map(|count| count.to_string())
    }),
    program_key!("RebootProgram", reboot_program),
    program_key!("ResumeFailProgram", resume_fail_program),
    program_key!("ResumeProgram", resume_program),
    program_key!("SuspendProgram", suspend_program),
    shown_key(
        "ResumeRate",
        |c, v| put(&mut power(c).resume_rate, unless(RESUME_RATE, v)),
        |c| show_rate(c.power.as_ref().and_then(|it| it.resume_rate).unwrap_or(RESUME_RATE)),
    ),
    shown_key(
        "SuspendRate",
        |c, v| put(&mut power(c).suspend_rate, unless(SUSPEND_RATE, v)),
        |c| show_rate(c.power.as_ref().and_then(|it| it.suspend_rate).unwrap_or(SUSPEND_RATE)),
    ),
    shown_key(
        "ResumeTimeout",
        |c, v| put(&mut times(c).resume_timeout_s, unless(RESUME_TIMEOUT_S, v)),
        |c| Some(format!("{} sec", times_of(c).resume_timeout_s.unwrap_or(RESUME_TIMEOUT_S))),
    ),
    shown_key(
        "SuspendTimeout",
        |c, v| put(&mut times(c).suspend_timeout_s, unless(SUSPEND_TIMEOUT_S, v)),
        |c| Some(format!("{} sec", times_of(c).suspend_timeout_s.unwrap_or(SUSPEND_TIMEOUT_S))),
    ),
    shown_key(
        "SuspendTime",
        |c, v| put(&mut times(c).idle_s, idle_time(v).map(|it| Some(it).filter(|it| *it != NEVER))),
        |c| Some(times_of(c).idle_s.map_or("INFINITE".into(), |seconds| format!("{seconds} sec"))),
    ),
    shown_key("SlurmctldParameters", controller_parameters, show_controller_parameters),
];

/// The keys that say which nodes stay up. `scontrol update` may change them too.
pub const EXCLUSIONS: &[ConfigKey<Config>] = &[
    shown_key("SuspendExcNodes", kept_nodes, |c| {
        let counted = |kept: &KeptNodes| match kept.count {
            Some(count) => format!("{}:{count}", kept.nodes),
            None => kept.nodes.clone(),
        };
        joined(c.power.iter().flat_map(|it| &it.kept_nodes).map(counted))
    }),
    shown_key(
        "SuspendExcParts",
        |c, v| put(&mut power(c).kept_partitions, Ok(list(v).map(String::from).collect())),
        |c| joined(c.power.iter().flat_map(|it| it.kept_partitions.clone())),
    ),
    shown_key("SuspendExcStates", kept_states, |c| {
        joined(c.power.iter().flat_map(|it| it.kept_states.clone()))
    }),
];

pub const AMENDABLE: KeyTable<Config> =
    KeyTable { place: "power saving that can be updated", supported: &[EXCLUSIONS], unbuilt: &[] };

pub const PARTITION_KEYS: &[ConfigKey<PartitionLine>] = &[
    shown_key(
        "PowerDownOnIdle",
        |p, v| of_partition(p, |times| put(&mut times.powers_down_on_idle, boolean(v))),
        |p| p.config.power?.powers_down_on_idle.then(|| "YES".into()),
    ),
    shown_key(
        "ResumeTimeout",
        |p, v| of_partition(p, |times| put(&mut times.resume_timeout_s, whole(v).map(Some))),
        |p| Some(p.config.power?.resume_timeout_s?.to_string()),
    ),
    shown_key(
        "SuspendTime",
        |p, v| of_partition(p, |times| put(&mut times.idle_s, idle_time(v).map(Some))),
        |p| match p.config.power?.idle_s? {
            NEVER => Some("INFINITE".into()),
            seconds => Some(seconds.to_string()),
        },
    ),
    shown_key(
        "SuspendTimeout",
        |p, v| of_partition(p, |times| put(&mut times.suspend_timeout_s, whole(v).map(Some))),
        |p| Some(p.config.power?.suspend_timeout_s?.to_string()),
    ),
];

/// Leaves no trace of keys that only repeat their defaults, so that such a file needs no later format.
pub fn drop_defaults(config: &mut Config) {
    config.power.iter_mut().for_each(|it| _ = it.times.take_if(|it| *it == PowerTimes::default()));
    config.power.take_if(|power| *power == PowerSaving::default());
}

/// Whether any node is to be powered down when it is idle.
pub fn is_asked_for(config: &Config) -> bool {
    let times = config.partitions.iter().filter_map(|it| it.power).chain([times_of(config)]);
    times.into_iter().any(|it| it.idle_s.is_some_and(|it| it != NEVER) || it.powers_down_on_idle)
}

fn power(config: &mut Config) -> &mut PowerSaving {
    config.power.get_or_insert_default()
}

fn times(config: &mut Config) -> &mut PowerTimes {
    power(config).times.get_or_insert_default()
}

fn times_of(config: &Config) -> PowerTimes {
    config.power.as_ref().and_then(|power| power.times).unwrap_or_default()
}

fn of_partition(
    partition: &mut PartitionLine,
    set: impl FnOnce(&mut PowerTimes) -> Result<(), ValueError>,
) -> Result<(), ValueError> {
    let result = set(partition.config.power.get_or_insert_default());
    partition.config.power.take_if(|times| *times == PowerTimes::default());
    result
}

/// A number, or `None` if it is the default.
fn unless(default: u32, text: &str) -> Result<Option<u32>, ExpectedSyntax> {
    whole(text).map(|value| (value != default).then_some(value))
}

fn show_rate(rate: u32) -> Option<String> {
    Some(format!("{rate} nodes/min"))
}

fn idle_time(text: &str) -> Result<u32, ExpectedSyntax> {
    if is_unlimited(text) || is_any(text, &["NONE"]) { Ok(NEVER) } else { whole(text) }
}

fn max_node_count(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let count = whole(text).ok().filter(|count| *count as usize <= HOSTLIST_HOSTS);
    put(&mut config.max_node_count, count.ok_or(ExpectedSyntax("a whole number up to 65536")))
}

/// Parses a list such as `login,gpu[1-8,12]:2`. The reader replaces the names of node sets later.
fn kept_nodes(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let mut is_in_brackets = false;
    let entries = text.split(|c| {
        is_in_brackets = c == '[' || is_in_brackets && c != ']';
        c == ',' && !is_in_brackets
    });
    let mut all = Vec::new();
    for entry in entries.map(str::trim).filter(|entry| !entry.is_empty()) {
        let (nodes, count) = entry.split_once(':').map_or((entry, None), |(n, c)| (n, Some(c)));
        if all.len() == LIST_ENTRIES || hostlist::expand(nodes).is_err() {
            return Err(ExpectedSyntax("a short list of HOSTS or HOSTS:COUNT").into());
        }
        all.push(KeptNodes { nodes: nodes.into(), count: count.map(whole).transpose()? });
    }
    put(&mut power(config).kept_nodes, Ok(all))
}

fn kept_states(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let known = |word| is_any(word, &KEPT_STATES).then(|| word.to_ascii_uppercase());
    let expected = ExpectedSyntax("a list of states such as DOWN, DRAIN, MAINTENANCE or RESERVED");
    put(
        &mut power(config).kept_states,
        list(text).map(known).collect::<Option<_>>().ok_or(expected),
    )
}

fn controller_parameters(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let power = power(config);
    (power.idles_on_suspend, power.reboots_from_controller) = (false, false);
    power.memory_percent = None;
    let mut others = Vec::new();
    for word in list(text) {
        match word.split_once('=') {
            Some((name, percent)) if is_any(name, &[MEMORY_PERCENT]) => {
                let percent = whole(percent).ok().filter(|percent| (1..=100).contains(percent));
                let expected = ExpectedSyntax("node_reg_mem_percent from 1 to 100");
                power.memory_percent = Some(percent.ok_or(expected)?);
            }
            _ if is_any(word, &[IDLES_ON_SUSPEND]) => power.idles_on_suspend = true,
            _ if is_any(word, &[FROM_CONTROLLER]) => power.reboots_from_controller = true,
            _ => others.push(word),
        }
    }
    unsupported(others)
}

fn show_controller_parameters(config: &Config) -> Option<String> {
    let words = |power: &PowerSaving| {
        [
            power.idles_on_suspend.then(|| IDLES_ON_SUSPEND.into()),
            power.memory_percent.map(|percent| format!("{MEMORY_PERCENT}={percent}")),
            power.reboots_from_controller.then(|| FROM_CONTROLLER.into()),
        ]
    };
    joined(config.power.iter().flat_map(words).flatten())
}
