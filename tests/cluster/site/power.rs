//! Power saving, reboots and dynamic nodes, with the commands and programs as a site has them.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Cluster, MUSTER, wait_for};

crate::tests! {
    Nothing: a_job_wakes_a_node_and_a_failover_loses_no_wish,
    Nothing: a_reboot_runs_the_program_on_the_node,
    Nothing: dynamic_nodes_come_and_go,
}

/// Starts a cluster whose programs only record their calls. `ResumeProgram` waits for the file `go`.
fn site() -> Cluster {
    let cluster = Cluster::unstarted();
    let folder = cluster.path("");
    let folder = folder.display();
    cluster.sh(&format!(
        r#"cat >resume <<'END'
#!/bin/sh
cd {folder}
if [ -n "$SLURM_RESUME_FILE" ]; then
    cat "$SLURM_RESUME_FILE" >resume.json
    until [ -e go ]; do sleep 0.05; done
    scontrol update NodeName="$1" InstanceId=i-1
fi
echo "${{0##*/}} $*" >>calls
END
        chmod +x resume; ln resume suspend; ln resume reboot"#
    ));
    let conf = format!(
        "ClusterName=test\nSlurmdParameters=config_overrides\nMaxNodeCount=3\nSuspendTimeout=1\nResumeTimeout=300
        ResumeProgram={folder}/resume\nSuspendProgram={folder}/suspend\nRebootProgram=\"{folder}/reboot now\"
        NodeName=n[1-2] CPUs=4 RealMemory=1000\nPartitionName=main Nodes=ALL Default=YES\n"
    );
    fs::write(cluster.path("slurm.conf"), conf).unwrap();
    cluster.sh(&format!("'{MUSTER}' up --power-programs --conf slurm.conf"));
    cluster
}

#[track_caller]
fn await_node(cluster: &Cluster, node: &str, states: &str) {
    let sinfo = format!("sinfo -hN -n {node} -O StateCompact:20,StateComplete:80 | xargs");
    wait_for(states, || cluster.sh(&sinfo));
}

fn a_job_wakes_a_node_and_a_failover_loses_no_wish() {
    let cluster = site();
    cluster.sh("scontrol power down n1");
    await_node(&cluster, "n1", "idle~ idle+powered_down");
    wait_for("suspend n1", || cluster.read("calls"));
    cluster.kill("n1");
    assert!(!cluster.run("muster doctor").out.contains("n1:"));

    let job = cluster.submit("-w n1 --mem=1 --wrap true");
    await_node(&cluster, "n1", "mix# mixed+not_responding+powering_up");
    assert_eq!(cluster.sh("squeue -ho '%t %T'"), "CF CONFIGURING");
    assert_eq!(cluster.account(&job, "State"), "RUNNING");
    let expected = json!({"all_nodes_resume": "n1", "jobs": [{
        "extra": null, "job_id": 1, "features": null, "nodes_alloc": "n1", "nodes_resume": "n1",
        "oversubscribe": "OK", "partition": "main", "reservation": null,
    }]});
    wait_for(Some(expected), || serde_json::from_str::<Value>(&cluster.read("resume.json")).ok());

    cluster.sh("rm resume.json");
    cluster.kill(&cluster.leader());
    wait_for(true, || cluster.path("resume.json").exists());
    cluster.sh("touch go");
    wait_for(true, || cluster.read("calls").contains("resume n1"));
    assert!(cluster.sh("scontrol show node n1").contains("InstanceId=i-1"));
    cluster.sh("muster up --power-programs");
    cluster.wait_state(&job, "COMPLETED");
    await_node(&cluster, "n1", "idle idle");
}

fn a_reboot_runs_the_program_on_the_node() {
    let cluster = site();
    cluster.started("-w n2 --mem=1", "true");
    cluster.sh("scontrol reboot ASAP reason=kernel n2");
    await_node(&cluster, "n2", "drng@ mixed+drain+reboot_requested");
    cluster.sh("touch go");
    await_node(&cluster, "n2", "boot^ down+drain+reboot_issued");
    assert_eq!(cluster.sh("sinfo -hn n2 -o %E"), "kernel : reboot issued");
    wait_for("reboot now", || cluster.read("calls"));
    cluster.kill("n2");
    cluster.sh(r#"rm -r "$MUSTER_DIR/spool/n2"; muster up --power-programs"#);
    await_node(&cluster, "n2", "idle idle");
}

fn dynamic_nodes_come_and_go() {
    let cluster = site();
    cluster.sh("scontrol create NodeName=c1 CPUs=4 State=CLOUD");
    cluster.sh("scontrol update NodeName=c1 NodeAddr=192.0.2.1; scontrol reconfigure");
    await_node(&cluster, "c1", "idle~ idle+cloud+dynamic_norm+powered_down");
    assert!(cluster.sh("scontrol show node c1").contains("NodeAddr=192.0.2.1 "));
    let full = cluster.run("scontrol create NodeName=c2 State=CLOUD").err;
    assert!(
        full.ends_with("Error creating node(s): Unable to add node, node table is full"),
        "{full}"
    );
    cluster.sh("scontrol delete NodeName=c1");
    assert_eq!(cluster.sh("sinfo -ho %N"), "n[1-2]");
}
