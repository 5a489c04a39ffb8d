//! What a site's programs drain and requeue.

use std::fs;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: a_failed_prolog_drains_the_node_and_holds_the_job,
    Nothing: a_failed_epilog_drains_the_node_and_spares_the_job,
    Nothing: a_health_check_drains_its_own_node,
}

/// One node, whose `key` names a program that runs `script` in the cluster's folder.
fn with_hook(key: &str, script: &str) -> Cluster {
    let cluster = Cluster::unstarted();
    let (hook, bin) = (cluster.path("hook"), cluster.site.bin());
    let text = format!("#!/bin/sh\ncd {:?}; PATH={bin:?}:$PATH\n{script}\n", cluster.path(""));
    fs::write(&hook, text).unwrap();
    let conf = format!(
        "{key}={hook:?}\nHealthCheckInterval=1\nNodeName=n1 RealMemory=100\n\
         PartitionName=main Nodes=ALL Default=YES\n"
    );
    fs::write(cluster.path("slurm.conf"), conf).unwrap();
    cluster.sh(&format!("chmod +x hook; '{}' up --conf slurm.conf", env!("CARGO_BIN_EXE_muster")));
    cluster
}

fn await_drain(cluster: &Cluster) -> String {
    wait_for("drained", || cluster.sh("sinfo -h -o %T"));
    cluster.sh("sinfo -h -o %E")
}

fn a_failed_prolog_drains_the_node_and_holds_the_job() {
    let cluster = with_hook("Prolog", "test -e mended");
    let job = cluster.submit("-o out --wrap 'echo $SLURM_RESTART_COUNT'");
    assert!(await_drain(&cluster).contains("Prolog"));
    wait_for("PENDING 0", || cluster.sh("squeue -h -o '%T %Q'"));
    cluster.sh(&format!(
        "touch mended; scontrol update NodeName=n1 State=RESUME; scontrol release {job}"
    ));
    wait_for("1", || cluster.read("out"));
}

fn a_failed_epilog_drains_the_node_and_spares_the_job() {
    let cluster = with_hook("Epilog", "exit 1");
    let job = cluster.submit("--wrap true");
    cluster.wait_state(&job, "COMPLETED");
    assert!(await_drain(&cluster).contains("Epilog"));
}

fn a_health_check_drains_its_own_node() {
    let check = "test -e sick && scontrol update NodeName=$SLURMD_NODENAME State=DRAIN Reason=sick";
    let cluster = with_hook("HealthCheckProgram", check);
    assert_eq!(cluster.sh("srun echo well && touch sick"), "well");
    assert_eq!(await_drain(&cluster), "sick");
}
