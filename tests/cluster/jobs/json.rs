//! What programs use: `--json`, under Slurm's keys, and the gRPC API.

use serde_json::{Value, json};

use crate::support::{Cluster, source};

crate::tests! {
    Nothing: every_listing_is_json_and_keeps_its_filters,
    That(has_grpc): the_example_client_submits_and_follows_a_job,
}

fn has_grpc() -> bool {
    Cluster::unstarted().run("python3 -c 'import grpc_tools'").code == 0
}

fn the_example_client_submits_and_follows_a_job() {
    let cluster = Cluster::start();
    let proto = source("proto");
    let client = source("examples/api_client.py");
    let events = cluster.sh(&format!(
        "python3 -m grpc_tools.protoc -I {proto:?} --python_out=. --grpc_python_out=. {proto:?}/muster/*.proto
         PYTHONPATH=. python3 {client:?} $MUSTER_DIR/run/login.sock 'echo $SLURM_JOB_NAME'"
    ));
    assert_eq!(events, "1 job_submitted\n1 job_started\n1 job_ended");
    assert_eq!(cluster.read("slurm-1.out"), "from-api");
}

fn every_listing_is_json_and_keeps_its_filters() {
    let cluster = Cluster::with_settings("Licenses=cad:3");
    let records = |command: &str, key: &str| {
        let text = cluster.sh(&format!("{command} --json"));
        assert!(!text.contains(['\u{1b}', '\u{9b}']), "{text}");
        serde_json::from_str::<Value>(&text).unwrap()[key].take()
    };
    assert_eq!(records("squeue", "jobs"), json!([]));
    cluster.run("sbatch -W --wrap 'srun true; exit 3'");
    cluster.submit("-H -J $'a\"\\e\\xc2\\x9b' -t 5 --wrap true");
    cluster.started("-c2 -w n2 -L cad", "true");
    cluster.sh("scontrol create reservation ReservationName=r StartTime=now+1day Duration=9 Nodes=n1 Users=root");
    let cases = [
        ("squeue -t PD", "jobs", "/0/name", json!("a\"\u{1b}\u{9b}")),
        ("squeue -t PD", "jobs", "/0/time_limit/number", json!(5)),
        ("squeue -t R", "jobs", "/0/job_resources/nodes/allocation/0/name", json!("n2")),
        ("squeue -s", "steps", "/0/id", json!("3.batch")),
        ("sinfo -n n2", "sinfo", "/0/node/state", json!(["MIXED"])),
        ("sinfo -T", "reservations", "/0/node_list", json!("n1")),
        ("sacct -j 1", "jobs", "/0/exit_code/return_code/number", json!(3)),
        ("sacct -j 1", "jobs", "/0/steps/1/step/id", json!("1.0")),
        ("sacct -Xj 1", "jobs", "/0/steps", json!([])),
        ("scontrol show job 2", "jobs", "/0/state_reason", json!("JobHeldUser")),
        ("scontrol show step", "steps", "/0/id", json!("3.batch")),
        ("scontrol show node n2", "nodes", "/0/alloc_cpus", json!(2)),
        ("scontrol show partition", "partitions", "/0/nodes/total", json!(2)),
        ("scontrol show reservation", "reservations", "/0/users", json!("root")),
        ("scontrol show licenses", "licenses", "/0/Free", json!(2)),
        ("scontrol show hostnames 'a[1-2]'", "hosts", "", json!(["a1", "a2"])),
    ];
    for (command, key, pointer, expected) in cases {
        assert_eq!(records(command, key).pointer(pointer), Some(&expected), "{command}");
    }
    let settings = records("scontrol show config", "settings");
    assert!(
        settings.as_array().unwrap().contains(&json!({"name": "ClusterName", "value": "test"}))
    );
}
