//! What `muster why` says of each way in which a job can wait.

use muster_proto::v1::limit::Kind::*;

use crate::accounting::directory::*;
use crate::world::*;

#[test]
fn a_job_that_is_out_of_line_is_told_what_it_waits_for() {
    let mut world = World::new();
    let running = world.submit("");
    let failed = world.submit("");
    world.finish(failed, exited(1));
    let answers = [
        ("begin=90".to_owned(), "It was told to begin 1:30 from now."),
        (format!("d=afterok:{running}"), "It waits for job 1 to succeed. [way 1]"),
        (format!("d=afterok:{failed}"), "job 2 to succeed, and that can no longer happen."),
        ("d=singleton".to_owned(), "earlier jobs of the same name to end. [way 1]"),
        ("a=1-3%1".to_owned(), "Its array has 1 task running, and may have 1 at once. [way 7_1]"),
        (
            "t=601".to_owned(),
            "for 10:01:00, and the partition all allows 10:00:00. --time=10:00:00",
        ),
    ];
    for (words, ending) in answers {
        let job = world.submit(&words);
        assert!(world.why(job).ends_with(ending), "{}", world.why(job));
    }
}

#[test]
fn a_shortage_has_its_numbers_and_each_smaller_request_that_would_do() {
    let mut world = World::new();
    world.submit("w=g1 gpu=1 mem=700 t=30");
    let short = world.submit("w=g1 gpu=1 mem=500");
    assert_eq!(
        world.why(short),
        "It needs 1 CPU, 1 GPU and 500M of memory on 1 node. Free in the partition all are 3 CPUs, \
         1 GPU and 300M of memory on 1 node. [way 1] --mem=300M"
    );
    world.cancel(OWNER, short).unwrap();
    let twice = world.submit("w=g1 gpu=2 c=4 mem=100");
    assert!(world.why(twice).ends_with("[way 1] --cpus-per-task=3 --gpus-per-node=1"));
    let behind = world.submit("w=g1 mem=100 t=60");
    let said = world.why(behind);
    assert!(said.starts_with("The partition all has room for it, but keeps that"), "{said}");
    assert!(said.ends_with("[ahead 3] --time=00:29:00"), "{said}");
    // A booking is a little longer than its job, so the whole gap is too much.
    for (minutes, starts) in [(30, false), (29, true)] {
        world.update(OWNER, only(behind), job_change::Field::TimeLimitMinutes(minutes)).unwrap();
        world.backfill();
        assert_eq!(world.status(behind) == "g1", starts);
    }
}

#[test]
fn a_limit_is_named_with_what_counts_against_it() {
    let mut world = World::with(&format!("{ENFORCED}Licenses=solver:3"));
    let lab = account("lab", "root", 1, &[limit(GrpTres, "cpu", 4)]);
    world.edit(ROOT, [lab, member(OWNER, "lab", 1, &[])]).unwrap();
    world.submit("c=3 L=2");
    let over = world.submit("c=2");
    assert_eq!(
        world.why(over),
        "The limit GrpTRES=cpu=4 of the account lab holds it: other jobs count for 3, and it would \
         add 2. [way 1] --cpus-per-task=1"
    );
    let unlicensed = world.submit("L=2");
    assert_eq!(world.why(unlicensed), "It needs licences: 2 of solver, with 1 of 3 free. [way 1]");
    world.set_nodes("g[1-2]", update_nodes::Change::Drain);
    let stranded = world.submit("gpu=1");
    assert!(world.why(stranded).ends_with("out of service or not responding: g[1-2]."));
}

#[test]
fn a_job_that_can_never_start_is_told_so_from_its_submission() {
    let mut world = World::with(&format!("{ENFORCED}PartitionName=long Nodes=n2"));
    let lab = account("lab", "root", 1, &[limit(GrpTres, "cpu", 3)]);
    world.edit(ROOT, [lab, member(OWNER, "lab", 1, &[])]).unwrap();
    let failed = world.submit("");
    world.finish(failed, exited(1));
    world.submit("c=3");
    for (words, reason) in [
        ("t=601", "PartitionTimeLimit"),
        ("t=601 begin=60", "PartitionTimeLimit"),
        ("n=17 hold", "PartitionConfig"),
        ("c=4", "AssocGrpCpuLimit"),
        ("p=long exclusive", "AssocGrpCpuLimit"),
        (&format!("d=afterok:{failed}"), "DependencyNeverSatisfied"),
        (&format!("d=afterany:{failed}"), ""),
        ("p=all,long t=601", ""),
        ("c=3", ""),
    ] {
        let Ok(reply::Result::Submitted(submitted)) = world.ask(OWNER, submit(words)) else {
            panic!("{words}");
        };
        assert_eq!(submitted.blocked_by, reason, "{words}");
        let said = world.why(muster_slurm::units::JobId(submitted.job));
        assert_eq!(said.contains("can never"), !reason.is_empty(), "{words}: {said}");
    }
}
