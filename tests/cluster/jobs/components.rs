//! Heterogeneous jobs, by the names that the commands give their components.

use std::fs;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: components_are_listed_and_cancelled_by_their_offsets,
    Nothing: a_steps_largest_task_is_on_a_node_of_its_own_component,
    Nothing: a_requeued_job_starts_whole_again_after_a_failover,
}

fn start(cluster: &Cluster) {
    let script = "#!/bin/sh\n#SBATCH -w n1\n#SBATCH hetjob\n#SBATCH -w n2\n\
                  srun --het-group=0,1 printenv SLURMD_NODENAME >>nodes; sleep 600\n";
    fs::write(cluster.path("job"), script).unwrap();
    assert_eq!(cluster.submit("job"), "1");
    wait_for("n1\nn2", || cluster.sh("touch nodes; sort nodes"));
}

fn components_are_listed_and_cancelled_by_their_offsets() {
    let cluster = Cluster::start();
    start(&cluster);
    assert_eq!(cluster.sh("squeue -h -j 1 -S i -o '%i %N'"), "1+0 n1\n1+1 n2");
    cluster.sh("scancel 1+1");
    wait_for("1+0 R", || cluster.sh("squeue -h -o '%i %t'"));
    cluster.sh("scancel 1");
    let states = || cluster.sh("sacct -XnP -j 1 -o JobID,JobIDRaw,State | cut -d' ' -f1");
    wait_for("1+0|1|CANCELLED\n1+1|2|CANCELLED", states);
}

fn a_steps_largest_task_is_on_a_node_of_its_own_component() {
    let cluster = Cluster::start();
    start(&cluster);
    let nodes = || cluster.sh("sacct -nP -j 1 -o JobID,MaxDiskReadNode | sed -n '/\\.0|/p'");
    wait_for("1+0.0|n1\n1+1.0|n2", nodes);
}

fn a_requeued_job_starts_whole_again_after_a_failover() {
    let cluster = Cluster::start();
    start(&cluster);
    cluster.sh("scontrol requeuehold 1");
    cluster.kill(&cluster.leader());
    wait_for("1+0 PD\n1+1 PD", || cluster.sh("squeue -h -S i -o '%i %t'"));
    cluster.sh("scontrol release 1");
    wait_for("n1\nn1\nn2\nn2", || cluster.sh("sort nodes"));
}
