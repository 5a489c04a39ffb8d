//! Tests GPUs from `gres.conf`. Harmless devices under other names stand in for the GPUs' files.

use std::fs;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Cgroups: a_job_is_denied_the_other_gpu_and_a_missing_one_drains_the_node,
}

const SITE: &str = "KillWait=1\nDefMemPerCPU=100\nSlurmdParameters=config_overrides\n\
    NodeName=n1 CPUs=1024 RealMemory=200000 Gres=gpu:2\nPartitionName=main Nodes=ALL Default=YES\n";
const LOOK: &str = "for n in 0 1; do (: <gpu$n) 2>/dev/null && printf $n; done
    echo /$CUDA_VISIBLE_DEVICES";

fn a_job_is_denied_the_other_gpu_and_a_missing_one_drains_the_node() {
    let cluster = Cluster::unstarted();
    fs::write(cluster.path("slurm.conf"), SITE).unwrap();
    fs::write(cluster.path("look"), LOOK).unwrap();
    cluster.sh(&format!(
        "ln -s /dev/full gpu0; ln -s /dev/random gpu1; echo \"Name=gpu File=$PWD/gpu[0-1]\" >gres.conf
         '{}' up --conf slurm.conf",
        env!("CARGO_BIN_EXE_muster")
    ));
    let first = cluster.started("--gres=gpu:1 -o first", "bash look");
    assert_eq!(cluster.sh("srun --gres=gpu:1 bash look"), "1/0");
    assert_eq!(cluster.sh("srun bash look"), "/");
    cluster.sh("touch go");
    cluster.wait_state(&first, "COMPLETED");
    assert_eq!(cluster.read("first"), "0/0");

    cluster.sh("rm gpu1");
    let reason = format!("drained GPU 1 ({}) has no device file", cluster.path("gpu1").display());
    wait_for(reason, || cluster.sh("sinfo -h -o '%T %E'"));
}
