//! A site's submit filter.

use std::fs;

use muster::local::LOGIN;
use muster_client::{ClusterConnection, block_on};
use muster_proto::v1::command::Action;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Batch, Command, JobSpec, Payload, Submit, reply};
use muster_raft::LogReader;
use prost::Message;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Programs(&["jq"]): the_example_makes_a_time_limit_mandatory,
    Programs(&["jq"]): amendments_act_and_are_logged,
    Programs(&["jq"]): a_filter_is_told_the_defaults_and_admits_with_a_message,
    Nothing: a_request_that_was_accepted_is_not_filtered_again,
    Nothing: a_filter_that_fails_refuses_and_says_how,
}

fn the_example_makes_a_time_limit_mandatory() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/submit-filter/require-time");
    let cluster = Cluster::with_settings(&format!("SubmitFilter={example:?}"));
    assert_eq!(
        cluster.run("sbatch --wrap true").err,
        "sbatch: error: This cluster needs a time limit: add --time, as in --time=2:00:00.\n\
         sbatch: error: Batch job submission failed: Refused by the site's submit filter"
    );
    let job = cluster.submit("-H -t 5 --wrap true");
    let lift = format!("scontrol update JobId={job} TimeLimit=UNLIMITED");
    for refused in ["sbatch --test-only --wrap true", "srun true", "sbatch -t 0 --wrap true", &lift]
    {
        let ran = cluster.run(refused);
        assert!(ran.code == 1 && ran.err.contains("time limit"), "{refused}: {ran:?}");
    }
    cluster.sh(&format!("scontrol update JobId={job} Comment=x; srun -t 1 true"));
    assert_eq!(cluster.account(&job, "Timelimit,Comment"), "00:05:00|x");
}

fn amendments_act_and_are_logged() {
    let amend = r#"tee seen | jq '{set: (.job + {comment: (.action + " by " + .user.name)})}'"#;
    let cluster = Cluster::with_program("SubmitFilter", amend, "");
    let job = cluster.sh("SECRET=hush sbatch --parsable -H -c2 --comment=mine --wrap 'echo hi'");
    assert_eq!(cluster.account(&job, "Comment"), "submit by root");
    assert_eq!(
        cluster
            .sh("jq -c '[.version, .user.uid, .job.cpus_per_task, .job.time_limit_minutes]' seen"),
        "[1,0,2,null]"
    );
    assert!(cluster.read("seen").contains("echo hi") && !cluster.read("seen").contains("hush"));
    cluster.sh(&format!("scontrol update JobId={job} Name=new"));
    assert_eq!(cluster.account(&job, "JobName,Comment"), "new|update by root");
    assert_eq!(cluster.sh("jq -c '[.job, .job_ids]' seen"), r#"[{"name":"new"},["1"]]"#);

    // A reader knows that an entry is committed only from a later one.
    cluster.sh(&format!("scancel {job}"));
    let entries = LogReader::folder(cluster.local.data(&cluster.leader()).join("log")).unwrap();
    let batches = entries.filter_map(|entry| Batch::decode(entry.unwrap().body?).ok());
    let logged = batches.flat_map(|batch| batch.transactions).flat_map(|transaction| {
        match transaction.origin {
            Some(Origin::Request(request)) => request.amendments,
            _ => Vec::new(),
        }
    });
    assert_eq!(
        Vec::from_iter(logged.map(|it| format!("{}: {} to {}", it.field, it.from, it.to))),
        [r#"comment: "mine" to "submit by root""#, r#"comment: null to "update by root""#]
    );
}

fn a_filter_is_told_the_defaults_and_admits_with_a_message() {
    let tell =
        r#"jq '{message: "\(.user.default_account) \(.partitions[] | select(.default).name)"}'"#;
    let cluster = Cluster::with_program("SubmitFilter", tell, "");
    for (command, said) in [
        ("sbatch -H --wrap true", "sbatch: root main"),
        ("sbatch -Q -H --wrap true", ""),
        ("scontrol update JobId=1 Comment=x", "scontrol: error: root main"),
    ] {
        let ran = cluster.run(command);
        assert_eq!((ran.code, &*ran.err), (0, said), "{command}");
    }
    assert!(
        cluster.run("sbatch -p none --wrap true").err.starts_with("sbatch: error: root main\n")
    );
}

fn a_request_that_was_accepted_is_not_filtered_again() {
    let filter = r#"echo run >>runs; echo '{"message": "said again"}'"#;
    let cluster = Cluster::with_program("SubmitFilter", filter, "");
    let spec = JobSpec { hold: true, ..JobSpec::default() };
    let payload = Payload::default();
    let submit = Submit { spec: Some(spec), payload: Some(payload), ..Submit::default() };
    let command = Command { request_id: vec![7; 16].into(), action: Some(Action::Submit(submit)) };
    let send = async || {
        let mut connection = ClusterConnection::at(cluster.local.socket(LOGIN))?;
        connection.controllers().await?;
        Ok(connection
            .reconnecting_stub()
            .execute(command.clone())
            .await
            .unwrap()
            .into_inner()
            .result)
    };
    let first = block_on(send()).unwrap();
    assert!(format!("{first:?}").contains("said again"), "{first:?}");
    assert!(matches!(first, Some(reply::Result::Submitted(_))), "{first:?}");
    assert_eq!(block_on(send()).unwrap(), first);
    assert_eq!(cluster.read("runs"), "run");
}

fn a_filter_that_fails_refuses_and_says_how() {
    let cluster = Cluster::with_program("SubmitFilter", ". ./does", "SubmitFilterTimeout=2");
    for (does, said) in [
        ("exit 3", "exit status: 3"),
        ("echo fine", "its answer cannot be read"),
        (r#"echo '{"deny": "no"}'"#, "unknown field `deny`"),
        (r#"echo '{"set": {"colour": 1}}'"#, "is no field that it can set"),
        (r#"echo '{"set": {"tasks": "two"}}'"#, "has the wrong form"),
        ("exec yes", "it printed more than 65536 bytes"),
        ("echo $$ >pid; sleep 600 & echo $! >child; wait", "it gave no answer within 2 s"),
    ] {
        fs::write(cluster.path("does"), does).unwrap();
        let ran = cluster.run("sbatch --wrap true");
        assert!(ran.code == 1 && ran.err.contains(said), "{does}: {ran:?}");
    }
    for file in ["pid", "child"] {
        wait_for(false, || fs::exists(format!("/proc/{}/cwd", cluster.read(file))).unwrap());
    }
    assert_eq!(cluster.sh("sacct -n"), "");
}
