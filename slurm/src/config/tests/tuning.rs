//! Tests of the keys that tune the scheduler and priorities.

use jiff::tz::TimeZone;

use super::{SITE, parse_text, site_with};
use crate::config::{describe, differences, parse_alone, write};
use crate::usage_period::set_time_zone;

/// Each key, a value as a file has it, and that value as it is shown.
const SETTINGS: [(&str, &str, &str); 8] = [
    ("CompleteWait", "7", "7 sec"),
    ("FairShareDampeningFactor", "5", "5"),
    ("OverTimeLimit", "10", "10 min"),
    ("ResvOverRun", "unlimited", "UNLIMITED"),
    (
        "PriorityFlags",
        "no_normal_all,MAX_TRES,DEPTH_OBLIVIOUS,INCR_ONLY,CALCULATE_RUNNING,SMALL_RELATIVE_TO_TIME,ACCRUE_ALWAYS",
        "ACCRUE_ALWAYS,SMALL_RELATIVE_TO_TIME,CALCULATE_RUNNING,DEPTH_OBLIVIOUS,NO_FAIR_TREE,INCR_ONLY,MAX_TRES,NO_NORMAL_ALL",
    ),
    ("PriorityUsageResetPeriod", "quarterly", "QUARTERLY"),
    ("PriorityWeightTRES", "GRES/gpu=3000,Node=-100,energy=1", "GRES/gpu=3000,Node=-100,energy=1"),
    (
        "SchedulerParameters",
        "max_array_tasks=3,BF_WINDOW=2880,defer,assoc_limit_stop,bf_max_job_user_part=2,bf_max_job_user=4",
        "assoc_limit_stop,bf_max_job_user=4,bf_max_job_user_part=2,bf_window=2880,max_array_tasks=3",
    ),
];

#[test]
fn they_are_shown_as_slurm_shows_them_and_read_back() {
    let lines = String::from_iter(SETTINGS.map(|(key, value, _)| format!("{key}={value}\n")));
    let config = site_with(
        &(lines + "PartitionName=p OverTimeLimit=UNLIMITED\nPartitionName=q OverTimeLimit=0"),
    );
    for (key, _, shown) in SETTINGS {
        assert_eq!(describe(&config).into_iter().find(|(name, _)| *name == key).unwrap().1, shown);
    }
    let of_partitions = config.partitions.iter().map(|it| it.over_time_minutes);
    assert_eq!(Vec::from_iter(of_partitions), [None, Some(u32::MAX), Some(0)]);
    let again = parse_alone("slurm.conf", &write(&config)).unwrap().config;
    assert_eq!((describe(&again), again.partitions), (describe(&config), config.partitions));
}

#[test]
fn their_defaults_leave_the_configuration_as_it_was() {
    let lines = "CompleteWait=0 FairShareDampeningFactor=1 OverTimeLimit=0 ResvOverRun=0 PriorityFlags=FAIR_TREE
        PriorityUsageResetPeriod=NONE PriorityWeightTRES=(null) SchedulerParameters=bf_max_job_user=0,bf_licenses";
    assert_eq!(site_with(lines), site_with(""));
}

#[test]
fn a_bad_value_is_an_error_that_names_it() {
    let cases = [
        ("SchedulerParameters=bf_window=2-0", "bf_window takes a whole number"),
        ("SchedulerParameters=max_array_tasks=0", "max_array_tasks takes a whole number from 1"),
        ("OverTimeLimit=65534", "up to 65533"),
        ("PriorityWeightTRES=CPUs=1", "expected weights"),
        ("PriorityUsageResetPeriod=14-0", "DAILY"),
        ("FairShareDampeningFactor=0", "from 1"),
    ];
    for (line, cause) in cases {
        let error = parse_text(format!("{SITE}{line}")).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn another_time_zone_is_a_change() {
    let [utc, tokyo] = ["UTC0", "JST-9"].map(|zone| {
        let mut config = site_with("PriorityUsageResetPeriod=DAILY");
        set_time_zone(&mut config, &TimeZone::posix(zone).unwrap());
        config
    });
    assert_eq!(differences(&utc, &tokyo), ["the time zone of PriorityUsageResetPeriod"]);
}
