//! Tests of the requests that the keys of `update` and `create` produce.

use muster_proto::v1::amend::Subject;
use muster_proto::v1::job_change::{Field, NodeRange};
use muster_proto::v1::name_change::How;
use muster_proto::v1::reserve::{End, Where};
use proptest::prelude::*;

use super::words::split;
use super::{update, update_job, update_reservation};
use crate::table::MemoryUnits;
use crate::views::builders::{ANY_VALUE, NOW, answer, complaint, job, seeded};
use crate::views::job::DisplayedJob;

#[test]
fn each_key_of_a_job_is_one_change() {
    for (word, field) in [
        ("timelimit=1:00:00", Field::TimeLimitMinutes(60)),
        ("TimeLimit=infinite", Field::TimeLimitMinutes(u32::MAX)),
        ("TimeLimit=+15", Field::AddMinutes(15)),
        ("TimeLimit+=1-0", Field::AddMinutes(1440)),
        ("TimeLimit=-5", Field::AddMinutes(-5)),
        ("TimeLimit-=5", Field::AddMinutes(-5)),
        ("name=new", Field::Name("new".into())),
        ("dep=", Field::Dependency(String::new())),
        ("Deadline=", Field::DeadlineMs(0)),
        ("Nice", Field::Nice(100)),
        ("part=a,b", Field::Partitions("a,b".into())),
        ("NumNodes=2-3", Field::Nodes(NodeRange { min: 2, max: Some(3) })),
        ("OverSubscribe=no", Field::Exclusive(true)),
        ("Comment=a=b", Field::Comment("a=b".into())),
    ] {
        let update = update_job::parse(&split(&format!("{word} job=7"))).unwrap();
        assert_eq!((update.filter.ids, update.changes), (vec![7], vec![field]), "{word}");
    }
}

#[test]
fn a_name_without_an_id_selects() {
    let update = update_job::parse(&split("JobName=x UserID=0 Priority=0")).unwrap();
    assert_eq!((update.filter.names, update.filter.uids), (vec!["x".into()], vec![0]));
    assert!(update.hold && update.changes.is_empty());
}

#[test]
fn a_bad_key_stops_the_whole_update() {
    for (line, start) in [
        ("job=7", "No changes specified"),
        ("job= nice=1", "Invalid job id specified for job "),
        ("job=7 nice=1 Reboot=1", "Update of this parameter is not supported: Reboot=1"),
        ("job=7 Nice+=1", "Update of this parameter is not supported: Nice+=1"),
        ("job=7 Comment", "Invalid input: Comment"),
        ("job=7 TimeLimit=+infinite", "name: error: Invalid TimeLimit value"),
        ("job=7 numt=x", "name: error: Invalid NumTasks value: x"),
    ] {
        assert!(complaint(update_job::parse(&split(line))).starts_with(start), "{line}");
    }
}

#[test]
fn an_end_is_rounded_up_to_a_limit() {
    let jobs = answer([job(7, "x").on(&["n1"]), job(8, "y")]);
    let [running, pending] = Vec::from_iter(DisplayedJob::all(&jobs, MemoryUnits::Fitting))[..]
    else {
        panic!()
    };
    assert_eq!(update_job::minutes_until(&running, NOW + 60_000), Ok(3));
    assert!(complaint(update_job::minutes_until(&running, NOW - 1)).starts_with("Invalid time"));
    assert_eq!(
        complaint(update_job::minutes_until(&pending, NOW)),
        "Job is not running for job 8\n"
    );
}

#[test]
fn a_partition_takes_the_keys_of_the_file() {
    let amend = update::amendment(
        &split("Nodes=n1 part=new"),
        update::ScontrolEntity::Partition,
        Subject::CreatePartition,
    )
    .unwrap();
    assert_eq!(amend.subject, Some(Subject::CreatePartition("new".into())));
    assert_eq!((&*amend.settings[0].key, &*amend.settings[0].value), ("Nodes", "n1"));
}

#[test]
fn a_reservation_is_checked_before_it_is_sent() {
    let create =
        |line| update_reservation::parse(&split(line)).and_then(update_reservation::complete);
    let made = create("res start=now duration=1:00:00 user=0 partition=gpu flags=maint").unwrap();
    assert_eq!((made.end, made.maintenance), (Some(End::DurationMinutes(60)), Some(true)));
    assert_eq!(made.r#where, Some(Where::Nodes("ALL".into())));
    assert_eq!(made.users.unwrap().names, ["root"]);
    let changed = update_reservation::parse(&split("res=a accounts+=x,y flags-=overlap")).unwrap();
    assert_eq!((changed.accounts.unwrap().how(), changed.overlap), (How::Add, Some(false)));
    for (line, start) in [
        ("res users=root", "A start time"),
        ("res start=now duration=5 nodes=n1", "Either Users"),
        ("res start=x", "Invalid start time start=x"),
        ("res flags=maint,often", "The flag often is not supported"),
        ("res Groups=staff", "Groups is not supported yet"),
        ("res users=-root", "A sign before a name"),
        ("res nodes+=n1", "nodes+= is not supported"),
    ] {
        assert!(create(line).unwrap_err().starts_with(start), "{line}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_update_falls_on_every_job(
        pairs in prop::collection::vec(("(job|name|timel|end|nice|numn|gres|lic|é)[+-]?=", ANY_VALUE), 0..4),
    ) {
        let words = Vec::from_iter(pairs.into_iter().map(|(key, value)| key + &value));
        if let Ok(update) = update_job::parse(&words) {
            let filter = update.filter;
            prop_assert!(filter.ids.len() + filter.tasks.len() + filter.names.len() > 0);
        }
    }
}
