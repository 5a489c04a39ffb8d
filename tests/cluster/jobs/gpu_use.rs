//! What a job's GPUs do, as its owner learns it. A stub stands in for NVML, and plain files for the GPUs.

use std::fs;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Programs(&["cc", "curl"]): a_job_is_measured_as_it_runs_and_cancelled_once_its_gpu_is_idle,
    Nothing: srun_prints_the_messages_of_its_own_job,
    Nothing: a_prolog_leaves_a_job_its_sampling_interval,
}

const SITE: &str = "KillWait=1\nDefMemPerCPU=100\nSlurmdParameters=config_overrides\nSlurmdTimeout=10\n\
    NodeName=n1 CPUs=1024 RealMemory=200000 Gres=gpu:2\n\
    PartitionName=main Nodes=ALL Default=YES IdleGpuWarnTime=0:01 IdleGpuCancelTime=0:02\n";

fn a_job_is_measured_as_it_runs_and_cancelled_once_its_gpu_is_idle() {
    let cluster = Cluster::unstarted();
    fs::write(cluster.path("slurm.conf"), SITE).unwrap();
    fs::write(cluster.path("nvml.c"), include_str!("../../../agent/tests/processes/nvml.c"))
        .unwrap();
    let set_load = |percent: u32| {
        cluster.sh(&format!("echo 0 {percent} 1073741824 0 0 1 0 0 0 0 >draft; mv draft gpus"))
    };
    let stub = "MUSTER_NVML_LIBRARY=$PWD/nvml.so STUB_GPUS=$PWD/gpus";
    set_load(50);
    cluster.sh(&format!(
        "cc -shared -fPIC -o nvml.so nvml.c; touch nvidia0 nvidia1
         echo \"Name=gpu File=$PWD/nvidia[0-1]\" >gres.conf
         {stub} '{}' up --conf slurm.conf",
        env!("CARGO_BIN_EXE_muster")
    ));
    let job = cluster.submit("--gres=gpu:1 --acctg-freq=1 -o out --wrap 'srun sleep 600'");
    let seff = || cluster.sh(&format!("seff {job}"));
    wait_for(true, || seff().contains("GPU Memory Utilized: 1.00 GB"));
    assert!(seff().contains("State: RUNNING\n"));

    cluster.kill("n1");
    cluster.sh(&format!("{stub} muster up; echo 79 >draft; mv draft xid0"));
    let errors = || cluster.sh("muster log show --kind gpu_error | grep -o 'GPU 0.*' || true");
    let error = "Xid 79, a GPU that has fallen off the bus, which points at the hardware";
    wait_for(format!("GPU 0 of n1 (GPU-0), held by job {job}, has {error}"), errors);

    let _web = cluster.daemon("muster web >address");
    wait_for(true, || cluster.read("address").ends_with('/'));
    let page = || cluster.sh(&format!("curl -sg --noproxy '*' \"$(cat address)job?job={job}\""));
    wait_for(2, || page().matches("aria-label=\"GPU memory: up to 1.").count());

    let long = "é".repeat(500);
    cluster.sh(&format!("scontrol notify {job} {long}"));
    set_load(0);
    let fate = || cluster.account(&job, "State,SystemComment");
    wait_for("CANCELLED|its GPUs were idle for 00:00:02", fate);
    let out = cluster.read("out");
    for part in
        [&long, "It will be cancelled unless it uses one within 00:00:01", "DUE TO IDLE GPUS"]
    {
        assert!(out.contains(part), "{out}");
    }
    let why = cluster.sh(&format!("muster why {job}"));
    assert!(why.contains("since its GPUs were idle for 00:00:02") && why.contains(error), "{why}");
    assert!(why.contains("While it ran, GPU ") && why.contains("--exclude="), "{why}");
    for kind in ["step_ended", "job_ended"] {
        let event = cluster.sh(&format!("muster log show --json --kind {kind}"));
        assert!(event.contains(r#""gpu_ms":["#) && !event.contains(r#""gpu_ms":[]"#), "{event}");
    }
}

/// The warning of idle GPUs is such a message.
fn srun_prints_the_messages_of_its_own_job() {
    let cluster = Cluster::start();
    let task = "scontrol notify $SLURM_JOB_ID hello; until [ -s err ]; do sleep 0.1; done";
    cluster.sh(&format!("srun --time=1 sh -c '{task}' 2>err"));
    assert_eq!(cluster.read("err"), "srun: hello");
}

/// At the default interval, a job as short as this has no curves.
fn a_prolog_leaves_a_job_its_sampling_interval() {
    let cluster = Cluster::with_settings("Prolog=/bin/true\n");
    cluster.sh("sbatch -W --acctg-freq=1 --wrap 'sleep 4'");
    let ended = cluster.sh("muster log show --json --kind job_ended");
    assert!(ended.contains(r#""period_s":"#), "{ended}");
}
