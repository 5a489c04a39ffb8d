//! Too many requests, and very large ones.

use std::fs;
use std::os::unix::process::CommandExt;

use muster::local::CONTROLLERS;
use muster_proto::v1::client_client::ClientClient;
use muster_proto::v1::command::Action;
use muster_proto::v1::refusal::Code;
use muster_proto::v1::{Command, Import, ImportedJob, reply};
use tokio::task::JoinSet;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Root: a_flood_causes_no_election_and_starves_no_other_user,
    Nothing: calls_past_the_limit_are_refused_without_waiting_for_a_leader,
    Nothing: jobs_past_a_limit_are_refused,
    Nothing: a_message_that_would_swell_is_refused_before_it_is_decoded,
    Root: a_user_past_their_quota_is_refused_until_an_erasure_frees_the_space,
    Nothing: whatif_does_not_walk_through_idle_years,
    Nothing: a_job_of_more_than_4_mib_runs_and_is_replicated,
}

fn a_flood_causes_no_election_and_starves_no_other_user() {
    let cluster = Cluster::start();
    let terms = || cluster.sh("muster status | awk '{ print $3 }'");
    let before = terms();
    let flood = "for n in $(seq 16); do
                     until [ -e stop ]; do sbatch -Q -H --wrap true || touch failed; done &
                     until [ -e stop ]; do squeue >/dev/null || touch failed; done &
                 done; wait";
    let mut flood = cluster.shell(flood).uid(60_001).gid(60_001).spawn().unwrap();
    wait_for(true, || cluster.sh("squeue -h").lines().count() > 100);

    let work = "set -e; for n in 1 2 3; do sbatch -QW --wrap true; squeue --me -h; done
                sacct -XnP -o State";
    let ran = cluster.run_as(60_002, work);
    fs::write(cluster.path("stop"), "").unwrap();
    assert!(flood.wait().unwrap().success());
    assert_eq!((ran.code, &*ran.out), (0, "COMPLETED\nCOMPLETED\nCOMPLETED"), "{ran:?}");
    assert!(!cluster.path("failed").exists(), "the flood is only to be slowed");
    assert_eq!(terms(), before);
}

fn calls_past_the_limit_are_refused_without_waiting_for_a_leader() {
    let cluster = Cluster::start();
    CONTROLLERS.iter().for_each(|name| cluster.kill(name));
    let socket = format!("unix://{}/run/login.sock", cluster.local.root().display());
    let refusal = tokio::runtime::Runtime::new().unwrap().block_on(async {
        // One user may have 1,088 calls, and one connection 256.
        let mut calls = JoinSet::new();
        for _ in 0..8 {
            let client = ClientClient::connect(socket.clone()).await.unwrap();
            for mut client in vec![client; 200] {
                calls.spawn(async move { client.execute(Command::default()).await });
            }
        }
        while let Some(answer) = calls.join_next().await {
            if let Ok(reply) = answer.unwrap() {
                return reply.into_inner().result;
            }
        }
        None
    });
    let is_busy = matches!(&refusal, Some(reply::Result::Refused(it)) if it.code() == Code::Busy);
    assert!(is_busy, "{refusal:?}");
    // Abandoned calls must not count against the user's limit.
    cluster.up();
    cluster.sh("sbatch -W --wrap true");
}

fn jobs_past_a_limit_are_refused() {
    let cluster = Cluster::with_settings("MaxJobCount=2");
    fs::write(cluster.path("huge"), format!("#!/bin/sh\n#{}\n", "x".repeat(4 << 20))).unwrap();
    let huge = cluster.run("sbatch huge");
    assert!(huge.code == 1 && huge.err.contains("larger than 4 MiB"), "{huge:?}");

    let third = cluster.run("for n in 1 2 3; do sbatch --parsable -H --wrap true; done");
    assert!(third.out == "1\n2" && third.err.contains("MaxJobCount"), "{third:?}");
}

fn a_job_of_more_than_4_mib_runs_and_is_replicated() {
    let cluster = Cluster::start();
    let body = "env | grep -c '^BIG[0-9]*=x*$'; cmp \"$0\" big; exit";
    let script = format!("#!/bin/sh\n{body}\n#{}\n", "x".repeat(4_000_000));
    fs::write(cluster.path("big"), script).unwrap();
    let mut submit = cluster.shell("sbatch -H -o out big");
    submit.envs((0..12).map(|n| (format!("BIG{n}"), "x".repeat(100_000))));
    assert!(submit.output().unwrap().status.success());

    cluster.kill(&cluster.leader());
    cluster.sh("scontrol release 1");
    cluster.wait_state("1", "COMPLETED");
    assert_eq!(cluster.read("out"), "12");
    cluster.sh("scontrol write batch_script 1 - | cmp - big");
}

fn a_message_that_would_swell_is_refused_before_it_is_decoded() {
    let cluster = Cluster::start();
    let socket = format!("unix://{}/run/login.sock", cluster.local.root().display());
    let import = Import { jobs: vec![ImportedJob::default(); 250_000], ..Import::default() };
    let command = Command { request_id: vec![1; 16].into(), action: Some(Action::Import(import)) };
    let refusal = tokio::runtime::Runtime::new().unwrap().block_on(async {
        ClientClient::connect(socket).await.unwrap().execute(command).await.unwrap_err()
    });
    assert!(refusal.message().ends_with("MiB once it is decoded"), "{refusal}");
}

fn a_user_past_their_quota_is_refused_until_an_erasure_frees_the_space() {
    let cluster = Cluster::with_settings("MusterUserStorage=5");
    let submit = |uid| {
        cluster.run_as(
            uid,
            "{ echo '#!/bin/sh'; head -c 1500000 /dev/urandom | base64; } | sbatch -QH",
        )
    };
    assert_eq!([60_001, 60_001].map(|uid| submit(uid).code), [0, 0]);
    let refused = submit(60_001);
    assert!(refused.code == 1 && refused.err.contains("MusterUserStorage"), "{refused:?}");
    assert_eq!(cluster.run_as(60_001, "scancel --me").code, 0);

    let mib = || cluster.sh("du -sm $MUSTER_DIR/ctl?/attachments | cut -f1 | xargs");
    wait_for("4 4 4", mib);
    cluster.sh("muster log erase --user 60001");
    wait_for("1 1 1", mib);
    assert_eq!([60_001, 60_002].map(|uid| submit(uid).code), [0, 0]);
}

/// If `whatif` stepped through these years ten seconds at a time, it would take days.
fn whatif_does_not_walk_through_idle_years() {
    let cluster =
        Cluster::with_settings("PriorityWeightAge=1\nPartitionName=shut Nodes=ALL State=DOWN");
    cluster.submit("-W --wrap true");
    cluster.submit("-p shut --wrap true");
    cluster.submit("--begin 9000-01-01 --wrap true");
    cluster.sh("muster whatif");
}
