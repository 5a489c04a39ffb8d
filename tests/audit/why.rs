//! Tests `muster why` from end to end. The core's tests cover each pending reason.

use crate::support::Cluster;
use crate::{offline, sample};

crate::tests! {
    Nothing: the_smaller_request_that_it_names_does_start,
    Nothing: an_end_or_an_outage_is_traced_to_its_cause,
}

fn the_smaller_request_that_it_names_does_start() {
    let cluster = Cluster::start();
    cluster.started("-w n1 -c 1000 -t 60", "true");
    let job = cluster.submit("-w n1 -c 100 -t 10 --wrap true");
    let said = cluster.sh(&format!("muster why {job}"));
    for words in [
        "It needs 100 CPUs and",
        "are 24 CPUs and",
        "In its way: job 1.",
        "on n1.",
        "start now with --cpus-per-task=24.",
    ] {
        assert!(said.contains(words), "{said}");
    }
    cluster.sh(&format!("scontrol update JobId={job} CPUsPerTask=24; muster wait {job}"));
}

fn an_end_or_an_outage_is_traced_to_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let why = |what: &str| {
        let ran = offline(
            folder.path(),
            &format!("muster why --from {:?} {what}", sample(1).join("log")),
        );
        ran.out + &ran.err
    };
    let answers = [
        ("2", "It exited by itself after 0:00, with code 3."),
        ("7", "root@login cancelled it after 0:00."),
        ("7", "job 7 is to make way for job 8"),
        ("4", "Array 4 has 3 COMPLETED."),
        ("4_1", "Job 4_1 (\"wrap\", of root) is COMPLETED."),
        ("101", "It is held. `scontrol release 101` lets it go."),
        ("n2", "Node n2 is drained: new disk.\nroot@login took it out of service at 20"),
        ("n1", "Node n1 is in service."),
        ("99", "Invalid job id"),
        ("n3", "neither a job's id nor a node's name"),
    ];
    for (what, words) in answers {
        assert!(why(what).contains(words), "{}", why(what));
    }
}
