//! `SchedulerParameters`, and the keys that let jobs run over their time or make others wait for them.

use muster_proto::v1::{Config, SchedulerParameters};

use crate::config::table::key::{ConfigKey, put, shown_key, unsupported};
use crate::config::table::value::{ValueError, is_any, is_unlimited, joined, list, whole};
use crate::limits::SCRIPT_BYTES;
use crate::syntax::{ExpectedSyntax, number};
use crate::units::Minutes;

pub const KEYS: &[ConfigKey<Config>] = &[
    shown_key(
        "CompleteWait",
        |c, v| put(&mut c.complete_wait_s, short(v).ok_or(ExpectedSyntax("seconds, up to 65533"))),
        |c| Some(format!("{} sec", c.complete_wait_s)),
    ),
    shown_key(
        "OverTimeLimit",
        |c, v| put(&mut c.over_time_minutes, overrun(v)),
        |c| show_overrun(c.over_time_minutes),
    ),
    shown_key(
        "ResvOverRun",
        |c, v| put(&mut c.reservation_overrun_minutes, overrun(v)),
        |c| show_overrun(c.reservation_overrun_minutes),
    ),
    shown_key("SchedulerParameters", parameters, show_parameters),
];

/// Parses a number that Slurm keeps in 16 bits.
fn short(text: &str) -> Option<u32> {
    whole(text).ok().filter(|count| *count <= 65_533)
}

/// Takes the unit with which `scontrol show config` writes the value, too.
fn overrun(text: &str) -> Result<u32, ExpectedSyntax> {
    let unlimited = is_unlimited(text).then_some(Minutes::UNLIMITED.0);
    let minutes = unlimited.or_else(|| short(text.trim_end_matches(" min")));
    minutes.ok_or(ExpectedSyntax("minutes, up to 65533, or UNLIMITED"))
}

fn show_overrun(minutes: u32) -> Option<String> {
    Some(Minutes(minutes).duration().map_or("UNLIMITED".into(), |_| format!("{minutes} min")))
}

pub(super) fn partition_over_time(text: &str) -> Result<Option<u32>, ExpectedSyntax> {
    if is_any(text, &["NONE"]) { Ok(None) } else { overrun(text).map(Some) }
}

/// Both `SchedulerParameters` and `DependencyParameters` take this option.
pub(super) const KILL_INVALID: &str = "kill_invalid_depend";
const ARRAY_BOOKINGS: &str = "bf_max_job_array_resv";
const ARRAY_TASKS: &str = "max_array_tasks";
const KEEP_TIME: &str = "expedite_keep_time";
const SCRIPT_SIZE: &str = "max_script_size";
const SWITCH_WAIT: &str = "max_switch_wait";

/// The values of one `SchedulerParameters` line.
#[derive(Default)]
struct Options {
    scheduler: SchedulerParameters,
    backfill_reservations: u32,
    allows_user_top: bool,
    no_hold_on_prolog_failure: bool,
}

impl Options {
    /// The options that take a number, each with its field. 0 is not given.
    fn numbers(&mut self) -> [(&'static str, &mut u32); 14] {
        let own = &mut self.scheduler;
        [
            ("bf_job_part_count_reserve", &mut self.backfill_reservations),
            (ARRAY_BOOKINGS, &mut own.bookings_per_array),
            ("bf_max_job_assoc", &mut own.tries_per_association),
            ("bf_max_job_part", &mut own.tries_per_partition),
            ("bf_max_job_start", &mut own.starts_per_plan),
            ("bf_max_job_test", &mut own.tries),
            ("bf_max_job_user", &mut own.tries_per_user),
            ("bf_max_job_user_part", &mut own.tries_per_user_and_partition),
            ("bf_min_age_reserve", &mut own.min_age_s),
            ("bf_min_prio_reserve", &mut own.min_priority),
            ("bf_window", &mut own.window_minutes),
            (KEEP_TIME, &mut own.expedite_keep_s),
            (ARRAY_TASKS, &mut own.max_array_tasks),
            (SCRIPT_SIZE, &mut own.max_script_bytes),
        ]
    }

    fn switches(&mut self) -> [(&'static str, &mut bool); 5] {
        [
            ("assoc_limit_stop", &mut self.scheduler.stops_at_limits),
            ("enable_user_top", &mut self.allows_user_top),
            ("no_expedite", &mut self.scheduler.no_expedite),
            ("nohold_on_prolog_fail", &mut self.no_hold_on_prolog_failure),
            ("reduce_completing_frag", &mut self.scheduler.waits_by_partition),
        ]
    }
}

fn find<T>(
    fields: impl IntoIterator<Item = (&'static str, T)>,
    word: &str,
) -> Option<(&'static str, T)> {
    fields.into_iter().find(|(name, _)| is_any(word, &[name]))
}

/// The value of the option `name`. `None` if it is more than Muster can do.
fn amount(name: &str, text: &str) -> Result<Option<u32>, ValueError> {
    // For these, 0 would let no array or no script in, or would stand for the default.
    let least = u64::from([ARRAY_TASKS, SCRIPT_SIZE, KEEP_TIME].contains(&name));
    let amount = number::<u64>(text).filter(|amount| *amount >= least);
    let invalid = || ValueError::Invalid(format!("{name} takes a whole number from {least}"));
    Ok(match amount.ok_or_else(invalid)? {
        // As in Slurm, an array's first task always books.
        0 if name == ARRAY_BOOKINGS => Some(1),
        bytes if name == SCRIPT_SIZE && bytes > SCRIPT_BYTES as u64 => None,
        amount => Some(amount.try_into().unwrap_or(u32::MAX)),
    })
}

fn parameters(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let mut options = Options::default();
    let mut others = Vec::new();
    for word in list(text) {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        if let Some((name, field)) = find(options.numbers(), name) {
            match amount(name, value)? {
                Some(amount) => *field = amount,
                None => others.push(word),
            }
        } else if let Some((_, is_set)) = find(options.switches(), name) {
            *is_set = true;
        } else if is_any(name, &[SWITCH_WAIT]) {
            config.topology.get_or_insert_default().max_switch_wait_s = Some(whole(value)?);
        } else if is_any(name, &[KILL_INVALID]) {
            config.kill_on_invalid_dependency = true;
        } else {
            others.push(word);
        }
    }
    config.scheduler = Some(options.scheduler).filter(|it| *it != SchedulerParameters::default());
    config.backfill_reservations = options.backfill_reservations;
    config.allows_user_top = options.allows_user_top;
    config.no_hold_on_prolog_failure = options.no_hold_on_prolog_failure;
    unsupported(others)
}

fn show_parameters(config: &Config) -> Option<String> {
    let mut options = Options {
        scheduler: config.scheduler.unwrap_or_default(),
        backfill_reservations: config.backfill_reservations,
        allows_user_top: config.allows_user_top,
        no_hold_on_prolog_failure: config.no_hold_on_prolog_failure,
    };
    let numbers = options.numbers().into_iter().filter(|(_, amount)| **amount > 0);
    let mut words = Vec::from_iter(numbers.map(|(name, amount)| format!("{name}={amount}")));
    let switches = options.switches().into_iter().filter(|(_, is_set)| **is_set);
    words.extend(switches.map(|(name, _)| name.to_owned()));
    let wait = config.topology.as_ref().and_then(|topology| topology.max_switch_wait_s);
    words.extend(wait.map(|seconds| format!("{SWITCH_WAIT}={seconds}")));
    words.sort();
    joined(words)
}
