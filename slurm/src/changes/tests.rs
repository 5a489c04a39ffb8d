//! Ties the names of fields to the keys that users type, and checks what a comparison lists.

use muster_proto::v1::{Config, JobSpec};

use super::*;
use crate::config::{changes, parse_alone};
use crate::job_options::{self, CommandEnvironment, OptionInput};

/// Keys of `scontrol update` whose change shows under another key.
const ALIASES: [(&str, &str); 6] = [
    ("EligibleTime", "StartTime"),
    ("ReqNodes", "NumNodes"),
    ("ReqProcs", "NumTasks"),
    ("TresPerNode", "Gres"),
    ("Shared", "OverSubscribe"),
    ("NumCPUs", "NumTasks"),
];

#[test]
fn an_update_shows_under_the_key_that_was_typed() {
    let environment = &CommandEnvironment {
        now: jiff::ZonedDateTime::now,
        absolute: |path| Ok(path.into()),
        variable: |_| String::new(),
    };
    let mut shown = 0;
    for key in job_options::update_keys() {
        let samples = ["gpu:2", "END", "NO", "2", "now+1hour"];
        let parse = |text: &str| {
            (key.parse)(OptionInput { option: key.name, given: Some(text.as_ref()), environment })
        };
        let mut spec = JobSpec::default();
        let change = samples.into_iter().find_map(parse).expect(key.name);
        job_options::change_rule(&change).apply(&mut spec, change);
        let fields = differing(&job::of_job(&JobSpec::default()), &job::of_job(&spec));
        let alias = ALIASES.iter().find(|(typed, _)| *typed == key.name);
        let expected = alias.map_or(key.name, |(_, shown)| shown);
        // The leader applies a few changes itself, such as a throttle.
        if spec != (JobSpec { resources: Some(<_>::default()), ..JobSpec::default() }) {
            assert!(fields.iter().any(|it| it.name == expected), "{}: {fields:?}", key.name);
            shown += 1;
        }
    }
    assert!(shown > 35, "{shown}");
}

fn config(text: &str) -> Config {
    parse_alone("slurm.conf", text).unwrap().config
}

fn summary(change: &Change) -> String {
    let fields =
        change.fields.iter().map(|it| format!(" {}:{}>{}", it.name, it.before(), it.after));
    format!("{} {}{}", change.action().as_str_name(), change.name, String::from_iter(fields))
}

#[test]
fn nodes_that_change_alike_share_a_change() {
    let old = config("NodeName=n[1-10000] RealMemory=100\nPartitionName=a\nPartitionName=b");
    let new = config(
        "KillWait=60\nNodeName=n[2-10001] RealMemory=200
        PartitionName=a MaxTime=60\nPartitionName=c PriorityTier=3",
    );
    let expected = [
        "SET cluster KillWait:30>60",
        "SET a MaxTime:UNLIMITED>01:00:00",
        "REMOVE b",
        "ADD c PriorityTier:>3",
        "REMOVE n1 RealMemory:100>",
        "SET n[2-10000] RealMemory:100>200",
        "ADD n10001 RealMemory:>200",
    ];
    let found = Vec::from_iter(changes(Some(&old), &new).iter().map(summary));
    let expected = expected.map(|line| line.replace("cluster", &new.cluster_name));
    assert_eq!(found, expected);
    assert_eq!(changes(Some(&old), &old), []);
}

#[test]
fn a_time_is_shown_in_the_readers_zone() {
    let zone = TimeZone::fixed(jiff::tz::offset(2));
    let noon = time(Some(43_200_000));
    assert_eq!(localized("Deadline", &noon, &zone), "1970-01-01T14:00:00");
    assert_eq!(localized("Comment", &noon, &zone), "1970-01-01T12:00:00Z");
}
