//! Jobs that outlive a node, with `--no-kill` and with `--requeue=expedite`.

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: steps_and_accounting_follow_a_job_that_loses_a_node,
    Nothing: sstat_measures_a_step_on_the_nodes_that_it_has_left,
    Nothing: an_expedited_job_shows_the_node_that_it_keeps,
}

fn steps_and_accounting_follow_a_job_that_loses_a_node() {
    let cluster = Cluster::start();
    let script = r#"#!/bin/bash
        task='touch $SLURM_STEP_ID-$SLURMD_NODENAME; until [ -e go ]; do sleep .05; done; echo $SLURMD_NODENAME'
        { srun --overlap -Q --no-kill sh -c "$task"; echo "status $?"; } >outlives 2>errors &
        { srun --overlap -Q sh -c "$task"; echo "status $?"; } >stops 2>/dev/null &
        wait
        srun printenv SLURMD_NODENAME >later"#;
    std::fs::write(cluster.path("job.sh"), script).unwrap();
    let job = cluster.submit("-N2 --no-kill job.sh");
    wait_for("4", || cluster.sh("ls | grep -c '^[01]-n[12]$' || true"));
    cluster.sh("scontrol update NodeName=n2 State=DOWN Reason=test");
    assert_eq!(cluster.sh(&format!("squeue -hj {job} -o '%T %N %D'")), "RUNNING n1 1");
    wait_for("status 1", || cluster.sh("cat stops"));
    wait_for(true, || cluster.read("errors").contains("srun: error: Node failure on n2"));
    wait_for(true, || cluster.read("errors").contains("n2: task 1"));
    cluster.sh("touch go");
    let records = || cluster.sh(&format!("sacct -XnPj {job} -o State,NodeList,ReqNodes"));
    wait_for("RESIZING|n[1-2]|2\nCOMPLETED|n1|1", records);
    assert_eq!(cluster.sh("cat outlives later"), "n1\nstatus 1\nn1");
    assert_eq!(cluster.sh("sacct -XnP -N n2 -o State"), "RESIZING");

    let rows = cluster.sh("sacct -XnP -o CPUTimeRAW");
    let cpu_s: u64 = rows.lines().map(|row| row.parse::<u64>().unwrap()).sum();
    let used = cluster.sh("sreport user top -nP -t seconds start=now-1hour end=now+1 format=used");
    assert_eq!(used.parse().unwrap_or(0), cpu_s);
    cluster.sh("muster log verify --policy");
}

fn sstat_measures_a_step_on_the_nodes_that_it_has_left() {
    let cluster = Cluster::start();
    let script = "#!/bin/sh
        srun --no-kill sh -c 'touch on-$SLURMD_NODENAME; until [ -e go ]; do sleep .05; done'";
    std::fs::write(cluster.path("job.sh"), script).unwrap();
    let job = cluster.submit("-N2 --no-kill job.sh");
    wait_for("2", || cluster.sh("ls | grep -c '^on-n[12]$' || true"));
    cluster.kill("n2");
    cluster.sh("scontrol update NodeName=n2 State=DOWN Reason=test");
    assert_eq!(cluster.sh(&format!("sstat -nP -o JobID -j {job}.0")), format!("{job}.0"));
    cluster.sh("touch go");
}

fn an_expedited_job_shows_the_node_that_it_keeps() {
    let cluster = Cluster::start();
    let job = cluster.started("-N2 --requeue=expedite", "true");
    cluster.sh("scontrol update NodeName=n2 State=DOWN Reason=test");
    wait_for("PENDING ExpeditedRequeue", || cluster.sh(&format!("squeue -hj {job} -o '%T %r'")));
    let other = cluster.submit("--wrap true");
    let reason = cluster.sh(&format!("squeue -hj {other} -o %r"));
    assert_eq!(reason, "ReqNodeNotAvail, Kept for an expedited job");
    assert_eq!(cluster.sh("sinfo -hn n1 -o %T"), "planned");
    assert!(cluster.sh("scontrol show node n1").contains("KeptFor=ExpeditedRequeue KeptUntil=2"));
    assert!(
        cluster.sh(&format!("scontrol show job {job}")).contains("KeptNodeList=n1 KeptUntil=2")
    );
    assert!(cluster.sh(&format!("muster why {job}")).contains("It keeps n1 from other jobs"));

    cluster.sh("touch go; scontrol update NodeName=n2 State=RESUME");
    cluster.wait_state(&job, "COMPLETED");
    cluster.wait_state(&other, "COMPLETED");
    cluster.sh("muster log verify --policy");
}
