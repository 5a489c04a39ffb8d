//! The cluster-wide keys for accounting, priority, preemption and privacy.

use muster_proto::v1::{Config, PreemptMode, PreemptType, Privacy};

use crate::config::table::key::{ConfigKey, key, put, unsupported};
use crate::config::table::value::{ValueError, boolean, either, is_any, joined, list, whole};
use crate::syntax::{ExpectedSyntax, duration, look_up};

const MULTIFACTOR: &str = "priority/multifactor";
const BASIC: &str = "priority/basic";
const PREEMPT_TYPES: [(&str, PreemptType); 3] = [
    ("preempt/none", PreemptType::None),
    ("preempt/partition_prio", PreemptType::Partition),
    ("preempt/qos", PreemptType::Qos),
];
const PREEMPT_MODES: [(&str, PreemptMode); 3] =
    [("OFF", PreemptMode::Off), ("REQUEUE", PreemptMode::Requeue), ("CANCEL", PreemptMode::Cancel)];

/// The row of a key that sets one field of `Config.priorities`.
macro_rules! priority {
    ($name:literal, $field:ident, $read:expr, $show:expr) => {
        key($name, |c: &mut Config, v| {
            put(&mut c.priorities.get_or_insert_default().$field, $read(v))
        })
        .shown(|c| Some($show(c.priorities?.$field)))
    };
    ($name:literal, $field:ident) => {
        priority!($name, $field, whole, |weight: u32| weight.to_string())
    };
}

pub const KEYS: &[ConfigKey<Config>] = &[
    key("AccountingStorageEnforce", enforce).shown(show_enforced),
    key("AccountingStorageTRES", |_, v| unsupported(list(v).filter(|tres| !is_tracked(tres)))),
    key("PreemptMode", |c: &mut Config, v| preempt_mode(&mut c.preempt_mode, v))
        .shown(show_preempt_mode),
    key("PreemptType", preempt_type).shown(|c| name(&PREEMPT_TYPES, c.preempt_type())),
    priority!(
        "PriorityCalcPeriod",
        period_minutes,
        |v| minutes(v).map(|it| it.max(1)),
        show_minutes
    )
    .defaults_to("5"),
    priority!("PriorityDecayHalfLife", half_life_minutes, minutes, show_minutes).defaults_to("7-0"),
    priority!("PriorityFavorSmall", favor_small, boolean, |yes| if yes { "Yes" } else { "No" }
        .to_owned()),
    key("PriorityFlags", flags).shown(|c| either(c.bills_the_most, "MAX_TRES", "")),
    priority!("PriorityMaxAge", max_age_minutes, minutes, show_minutes).defaults_to("7-0"),
    priority!("PriorityType", multifactor, priority_type, |yes| if yes {
        MULTIFACTOR
    } else {
        BASIC
    }
    .to_owned())
    .defaults_to("priority/multifactor"),
    priority!("PriorityWeightAge", age),
    priority!("PriorityWeightAssoc", association),
    priority!("PriorityWeightFairShare", fair_share),
    priority!("PriorityWeightJobSize", size),
    priority!("PriorityWeightPartition", partition),
    priority!("PriorityWeightQOS", qos),
    key("PrivateData", |c: &mut Config, v| privacy(c.privacy.get_or_insert_default(), v))
        .shown(show_privacy),
];

fn name<T: PartialEq>(table: &[(&str, T)], value: T) -> Option<String> {
    table.iter().find(|(_, listed)| *listed == value).map(|(name, _)| (*name).to_owned())
}

fn minutes(text: &str) -> Result<u32, ExpectedSyntax> {
    if text == "0" { Ok(0) } else { Ok(duration::parse_limit(text)?.0) }
}

fn show_minutes(minutes: u32) -> String {
    duration::padded(u64::from(minutes) * 60)
}

fn is_tracked(tres: &str) -> bool {
    is_any(
        tres.split('/').next().unwrap_or_default(),
        &["billing", "cpu", "gres", "license", "mem", "node"],
    )
}

fn priority_type(text: &str) -> Result<bool, ExpectedSyntax> {
    look_up(&[(MULTIFACTOR, true), (BASIC, false)], text)
        .ok_or(ExpectedSyntax("priority/multifactor or priority/basic"))
}

fn flags(config: &mut Config, text: &str) -> Result<(), ValueError> {
    config.bills_the_most = list(text).any(|flag| is_any(flag, &["MAX_TRES"]));
    unsupported(list(text).filter(|flag| !is_any(flag, &["MAX_TRES", "FAIR_TREE"])))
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
    let is_known = |word: &&str| look_up(&PREEMPT_MODES, word).is_some();
    if !list(text).all(|word| is_known(&word) || is_any(word, &["SUSPEND", "GANG", "WITHIN"])) {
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
