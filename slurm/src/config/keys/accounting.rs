//! The cluster-wide keys for accounting, preemption and privacy.

use muster_proto::v1::{Config, PreemptMode, PreemptType, Privacy};

use crate::config::table::key::{ConfigKey, key, put, unsupported};
use crate::config::table::value::{ValueError, is_any, joined, list};
use crate::syntax::{ExpectedSyntax, look_up};

const PREEMPT_TYPES: [(&str, PreemptType); 3] = [
    ("preempt/none", PreemptType::None),
    ("preempt/partition_prio", PreemptType::Partition),
    ("preempt/qos", PreemptType::Qos),
];
const PREEMPT_MODES: [(&str, PreemptMode); 3] =
    [("OFF", PreemptMode::Off), ("REQUEUE", PreemptMode::Requeue), ("CANCEL", PreemptMode::Cancel)];

pub const KEYS: &[ConfigKey<Config>] = &[
    key("AccountingStorageEnforce", enforce).shown(show_enforced),
    key("AccountingStorageTRES", |_, v| unsupported(list(v).filter(|tres| !is_tracked(tres)))),
    key("PreemptMode", |c: &mut Config, v| preempt_mode(&mut c.preempt_mode, v))
        .shown(show_preempt_mode),
    key("PreemptType", preempt_type).shown(|c| name(&PREEMPT_TYPES, c.preempt_type())),
    key("PrivateData", |c: &mut Config, v| privacy(c.privacy.get_or_insert_default(), v))
        .shown(show_privacy),
];

fn name<T: PartialEq>(table: &[(&str, T)], value: T) -> Option<String> {
    table.iter().find(|(_, listed)| *listed == value).map(|(name, _)| (*name).to_owned())
}

fn is_tracked(tres: &str) -> bool {
    is_any(
        tres.split('/').next().unwrap_or_default(),
        &["billing", "cpu", "gres", "license", "mem", "node"],
    )
}

fn enforce(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let asked = || list(text).filter(|word| !is_any(word, &["0", "none"]));
    let names = |words: &[&str]| asked().any(|word| is_any(word, words));
    let acting = ["1", "2", "all", "associations", "limits", "qos", "safe", "wckeys"];
    let idle = ["nojobs", "nosteps"];
    if !asked().all(|word| is_any(word, &acting) || is_any(word, &idle)) {
        return Err(ExpectedSyntax(
            "a list of associations, limits, nojobs, nosteps, qos, safe, wckeys or all",
        )
        .into());
    }
    config.enforce_associations = names(&acting);
    config.enforce_wckeys = names(&["all", "wckeys"]);
    config.enforce_limits = names(&["2", "all", "limits", "safe"]);
    config.judges_by_use = config.enforce_limits && !names(&["all", "safe"]);
    config.enforce_qos = names(&["all", "qos"]);
    unsupported(asked().filter(|word| is_any(word, &idle)))
}

fn enabled_words(words: &[(bool, &str)]) -> Option<String> {
    let named = words.iter().filter(|(is_on, _)| *is_on).map(|(_, word)| (*word).to_owned());
    joined(named).map(|text| text.replace("(null)", "none"))
}

fn show_enforced(c: &Config) -> Option<String> {
    enabled_words(&[
        (c.enforce_associations, "associations"),
        (c.enforce_limits, "limits"),
        (c.enforce_qos, "qos"),
        (c.enforce_limits && !c.judges_by_use, "safe"),
        (c.enforce_wckeys, "wckeys"),
    ])
}

fn preempt_type(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let found = look_up(&PREEMPT_TYPES, text).map(i32::from);
    put(
        &mut config.preempt_type,
        found.ok_or(ExpectedSyntax("preempt/none, preempt/partition_prio or preempt/qos")),
    )
}

/// If `SUSPEND` is ignored, the mode is `OFF`, because cancelling or requeueing a job would lose
/// its work.
pub fn preempt_mode(mode: &mut i32, text: &str) -> Result<(), ValueError> {
    // In a file, Slurm reads `CLUSTER` as `OFF`.
    let is_known =
        |word: &&str| look_up(&PREEMPT_MODES, word).is_some() || is_any(word, &["CLUSTER"]);
    if !list(text).all(|word| {
        is_known(&word) || is_any(word, &["SUSPEND", "ON", "GANG", "WITHIN", "PRIORITY"])
    }) {
        return Err(ExpectedSyntax("OFF, REQUEUE or CANCEL").into());
    }
    *mode = list(text)
        .find_map(|word| look_up(&PREEMPT_MODES, word))
        .unwrap_or(PreemptMode::Off)
        .into();
    unsupported(list(text).filter(|word| !is_known(word)))
}

fn show_preempt_mode(config: &Config) -> Option<String> {
    name(&PREEMPT_MODES, config.preempt_mode())
}

pub fn privacy(hidden: &mut Privacy, text: &str) -> Result<(), ValueError> {
    // Slurm also takes each word without its last `s`.
    let is = |word: &str, known: &str| is_any(word, &[known, known.trim_end_matches('s')]);
    let names = |known| list(text).any(|word| is(word, known) || is(word, "all"));
    *hidden = Privacy {
        jobs: names("jobs"),
        usage: names("usage"),
        directory: names("accounts") || names("users"),
        reservations: names("reservations"),
        events: names("events"),
    };
    let acting = ["accounts", "events", "jobs", "none", "reservations", "usage", "users"];
    unsupported(list(text).filter(|word| !acting.iter().any(|known| is(word, known))))
}

fn show_privacy(config: &Config) -> Option<String> {
    let Privacy { jobs, usage, directory, reservations, events } =
        config.privacy.unwrap_or_default();
    enabled_words(&[
        (directory, "accounts"),
        (events, "events"),
        (jobs, "jobs"),
        (reservations, "reservations"),
        (usage, "usage"),
        (directory, "users"),
    ])
}
