//! Reads logs that real clusters wrote, one for each format. Every release must be able to read all of
//! them.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use muster_core::facts::FORMAT_VERSION;
use muster_proto::json::field_names;
use muster_raft::LogReader;
use serde_json::{Value, json};

use crate::forgery::Forgery;
use crate::support::CommandOutput;
use crate::{offline, sample, source};

crate::tests! {
    Nothing: every_stored_log_verifies_and_gives_the_accounting_that_it_gave,
    Nothing: the_latest_sample_has_every_kind_of_event,
    Nothing: json_keeps_its_schema,
    That(has_blake3): a_verifier_written_from_the_manual_agrees,
}

fn every_stored_log_verifies_and_gives_the_accounting_that_it_gave() {
    for sample in (1..=FORMAT_VERSION).map(sample) {
        let folder = tempfile::tempdir().unwrap();
        let run = |line: String| offline(folder.path(), &line);
        let verified =
            run(format!("muster log verify --from {sample:?}/log --head {sample:?}/head.json"));
        assert_eq!((verified.code, &*verified.err), (0, ""));
        assert!(
            verified.out.contains("none were supplied") && verified.out.contains("1 held,"),
            "{verified:?}"
        );
        let fields = "jobid,user,account,partition,state,exitcode,start,end,nodelist,alloctres";
        let shown = run(format!(
            "muster at --from {sample:?}/log end sacct -aDP -S 2000-01-01 -o {fields}"
        ));
        assert_eq!(shown.out, fs::read_to_string(sample.join("sacct.txt")).unwrap().trim_end());
        let audit = muster_chaos::check::log::audit(LogReader::folder(sample.join("log")).unwrap());
        assert_eq!(audit.unwrap().jobs[&2].exit_code(), Some(3));
    }
}

fn events(format: u32, options: &str) -> Vec<Value> {
    let shown = offline(&sample(format), &format!("muster log show --from log --json {options}"));
    shown.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn the_latest_sample_has_every_kind_of_event() {
    let mut kinds = BTreeSet::new();
    for event in events(FORMAT_VERSION, "") {
        let kind = event["kind"].as_str().unwrap();
        assert!(event["event"].get(kind).is_some(), "{event}");
        kinds.insert(kind.to_owned());
    }
    assert_eq!(kinds, BTreeSet::from_iter(field_names("Event")));
}

fn json_keeps_its_schema() {
    let nobody =
        json!({"uid": 65534, "gid": 65534, "name": "nobody", "group": "nogroup", "groups": []});
    let submitted = &events(1, "--job 2 --kind job_submitted")[0];
    assert_eq!(submitted["caller"], json!({"user": nobody, "host": "login", "console": true}));
    assert_eq!(submitted["event"]["job_submitted"]["spec"]["partitions"], json!(["main"]));
    assert!(
        submitted["index"].is_u64() && submitted["time_ms"].is_u64() && submitted["ordinal"] == 1
    );
    let ended = &events(1, "--user nobody --kind job_ended")[0];
    assert_eq!(
        (&ended["reporter"], &ended["job"]),
        (&json!("n1"), &json!({"id": 2, "owner": nobody, "nodes": ["n1"]}))
    );
    let ended = &ended["event"]["job_ended"];
    assert_eq!(
        (&ended["state"], &ended["outcome"]["exit_code"]),
        (&json!("JOB_STATE_FAILED"), &json!(3))
    );
    assert_eq!(
        (&ended["attempt"], &ended["requeue"]),
        (&json!({"job": 2, "attempt": 0}), &json!(false))
    );
}

fn has_blake3() -> bool {
    Command::new("python3")
        .args(["-c", "import blake3"])
        .output()
        .is_ok_and(|ran| ran.status.success())
}

fn a_verifier_written_from_the_manual_agrees() {
    let verify = |forgery: &Forgery| {
        let folder = forgery.write();
        let mut python = Command::new("python3");
        CommandOutput::of(
            python
                .arg(source("examples/verify_log.py"))
                .arg(folder.path())
                .arg(sample(1).join("head.json")),
        )
    };
    let head = offline(&sample(1), "muster log verify --from log | grep ^head").out;
    let mut forgery = Forgery::of_sample();
    assert_eq!(verify(&forgery).out, head.trim_start_matches("head").trim());
    forgery.change(9, |batch| batch.transactions[0].events.clear());
    assert!(verify(&forgery).err.ends_with("the chain breaks at #9"));
    forgery.rechain();
    assert!(verify(&forgery).err.contains("does not hold the head"));
}
