//! `topology.conf`, as `scontrol` and a job's tasks see it.

use std::fs;

use crate::support::{Cluster, MUSTER};

crate::tests! {
    Nothing: a_job_lies_under_one_switch_and_its_tasks_know_which,
}

const SITE: &str =
    "TopologyPlugin=topology/tree\nDefMemPerCPU=100\nSlurmdParameters=config_overrides
    NodeName=n[1-3] CPUs=1 RealMemory=1000\nPartitionName=main Nodes=ALL Default=YES\n";
const SWITCHES: &str =
    "SwitchName=a Nodes=n1\nSwitchName=b Nodes=n[2-3] LinkSpeed=100\nSwitchName=top Switches=a,b\n";

fn a_job_lies_under_one_switch_and_its_tasks_know_which() {
    let cluster = Cluster::unstarted();
    fs::write(cluster.path("slurm.conf"), SITE).unwrap();
    fs::write(cluster.path("topology.conf"), SWITCHES).unwrap();
    cluster.sh(&format!("'{MUSTER}' up --conf slurm.conf"));
    assert_eq!(
        cluster.sh("scontrol show topology"),
        "SwitchName=a Level=0 LinkSpeed=1 Nodes=n1\n\
         SwitchName=b Level=0 LinkSpeed=100 Nodes=n[2-3]\n\
         SwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-3] Switches=a,b"
    );
    assert_eq!(cluster.sh("srun -N2 printenv SLURM_TOPOLOGY_ADDR | sort"), "top.b.n2\ntop.b.n3");
}
