//! The cluster-wide keys for priorities, fair share and the decay of usage.

use muster_proto::v1::usage_reset::Period;
use muster_proto::v1::{Config, PriorityFlags, UsageReset};

use crate::config::table::key::{ConfigKey, key, put, unsupported};
use crate::config::table::value::{
    ValueError, boolean, is_any, joined, list, positive, short_text, whole,
};
use crate::syntax::{ExpectedSyntax, duration, look_up, weights};

const MULTIFACTOR: &str = "priority/multifactor";
const BASIC: &str = "priority/basic";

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
    key("CreditNodeFailures", |c: &mut Config, v| put(&mut c.credits_node_failures, boolean(v)))
        .shown(|c| c.credits_node_failures.then(|| "Yes".into())),
    priority!("FairShareDampeningFactor", dampening, dampening, |it: Option<u32>| it
        .unwrap_or(1)
        .to_string()),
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
    key("PriorityFlags", flags).shown(show_flags),
    priority!("PriorityMaxAge", max_age_minutes, minutes, show_minutes).defaults_to("7-0"),
    priority!("PriorityType", multifactor, priority_type, |yes| if yes {
        MULTIFACTOR
    } else {
        BASIC
    }
    .to_owned())
    .defaults_to("priority/multifactor"),
    key("PriorityUsageResetPeriod", usage_reset).shown(show_usage_reset),
    priority!("PriorityWeightAge", age),
    priority!("PriorityWeightAssoc", association),
    priority!("PriorityWeightFairShare", fair_share),
    priority!("PriorityWeightJobSize", size),
    priority!("PriorityWeightPartition", partition),
    priority!("PriorityWeightQOS", qos),
    key("PriorityWeightTRES", |c: &mut Config, v| {
        put(
            &mut c.tres_weights,
            short_text(v).and_then(|text| weights::of_priority(v).and(Ok(text))),
        )
    })
    .shown(|c| joined([c.tres_weights.clone()])),
];

fn minutes(text: &str) -> Result<u32, ExpectedSyntax> {
    if text == "0" { Ok(0) } else { Ok(duration::parse_limit(text)?.0) }
}

fn show_minutes(minutes: u32) -> String {
    duration::padded(u64::from(minutes) * 60)
}

fn priority_type(text: &str) -> Result<bool, ExpectedSyntax> {
    look_up(&[(MULTIFACTOR, true), (BASIC, false)], text)
        .ok_or(ExpectedSyntax("priority/multifactor or priority/basic"))
}

fn dampening(text: &str) -> Result<Option<u32>, ExpectedSyntax> {
    Ok(Some(positive(text)?).filter(|factor| *factor != 1))
}

const NO_NORMAL: &str = "NO_NORMAL_";
const NO_NORMAL_ALL: &str = "NO_NORMAL_ALL";

/// Each flag with its field, in the order in which Slurm shows them.
fn flag_fields<'a>(
    flags: &'a mut PriorityFlags,
    max_tres: &'a mut bool,
) -> [(&'static str, &'a mut bool); 12] {
    [
        ("ACCRUE_ALWAYS", &mut flags.accrue_always),
        ("SMALL_RELATIVE_TO_TIME", &mut flags.small_relative_to_time),
        ("CALCULATE_RUNNING", &mut flags.calculate_running),
        ("DEPTH_OBLIVIOUS", &mut flags.depth_oblivious),
        ("NO_FAIR_TREE", &mut flags.no_fair_tree),
        ("INCR_ONLY", &mut flags.incr_only),
        ("MAX_TRES", max_tres),
        ("MAX_TRES_GRES", &mut flags.max_tres_gres),
        ("NO_NORMAL_ASSOC", &mut flags.no_normal_assoc),
        ("NO_NORMAL_PART", &mut flags.no_normal_part),
        ("NO_NORMAL_QOS", &mut flags.no_normal_qos),
        ("NO_NORMAL_TRES", &mut flags.no_normal_tres),
    ]
}

fn flags(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let names = |flag: &str| list(text).any(|word| is_any(word, &[flag]));
    let mut flags = PriorityFlags::default();
    let mut known = vec![NO_NORMAL_ALL, "FAIR_TREE"];
    for (name, is_set) in flag_fields(&mut flags, &mut config.bills_the_most) {
        *is_set = names(name) || name.starts_with(NO_NORMAL) && names(NO_NORMAL_ALL);
        known.push(name);
    }
    flags.no_fair_tree |= flags.depth_oblivious;
    config.priorities.get_or_insert_default().flags =
        Some(flags).filter(|flags| *flags != PriorityFlags::default());
    unsupported(list(text).filter(|word| !is_any(word, &known)))
}

fn show_flags(config: &Config) -> Option<String> {
    let mut flags = config.priorities.and_then(|it| it.flags).unwrap_or_default();
    let mut max_tres = config.bills_the_most;
    let fields = flag_fields(&mut flags, &mut max_tres);
    let is_all = fields.iter().all(|(name, is_set)| **is_set || !name.starts_with(NO_NORMAL));
    let set = fields.iter().filter(|(_, is_set)| **is_set).map(|(name, _)| *name);
    let alone = set.filter(|name| !(is_all && name.starts_with(NO_NORMAL)));
    Some(Vec::from_iter(alone.chain(is_all.then_some(NO_NORMAL_ALL))).join(","))
}

fn usage_reset(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let period = Period::from_str_name(&text.to_ascii_uppercase())
        .ok_or(ExpectedSyntax("NONE, NOW, DAILY, WEEKLY, MONTHLY, QUARTERLY or YEARLY"))?;
    config.usage_reset =
        (period != Period::None).then(|| UsageReset { period: period.into(), offsets: Vec::new() });
    Ok(())
}

fn show_usage_reset(config: &Config) -> Option<String> {
    Some(config.usage_reset.as_ref().map_or(Period::None, UsageReset::period).as_str_name().into())
}
