//! `muster undo`, as users and administrators type it.

use crate::support::Cluster;

crate::tests! {
    Nothing: a_cancelled_job_comes_back_and_runs_as_if_for_the_first_time,
    Nothing: an_administrators_mistakes_are_undone,
}

fn a_cancelled_job_comes_back_and_runs_as_if_for_the_first_time() {
    let cluster = Cluster::with_settings("MinJobAge=1");
    let queue = "squeue -ho '%i %V %r %E'";
    cluster.sh("TOKEN=kept sbatch -H -o out --wrap 'echo $TOKEN ${SLURM_RESTART_COUNT-none}'
        sbatch -d afterok:1 --kill-on-invalid-dep=yes --wrap true");
    let before = cluster.sh(queue);
    // Job 3 ends after the cancellation, so its environment expires later than job 1's would have.
    cluster.sh("scancel 1; TOKEN=gone sbatch -W --wrap true
        until muster log show -k erased | grep .; do sleep 0.1; done");

    let unasked = cluster.run("muster undo --last </dev/null");
    assert!(unasked.code == 1 && unasked.err.contains("add --yes"), "{unasked:?}");
    assert!(unasked.out.contains("put job 2 (\"wrap\", of "), "{unasked:?}");
    assert_eq!(cluster.sh(queue), "");

    let index = unasked.out.split(' ').next().unwrap();
    cluster.sh(&format!("muster undo '{index}' --yes"));
    assert_eq!(cluster.sh(queue), before);
    assert!(cluster.sh("muster log show -k undone").ends_with(&format!("undo {index}")));
    assert!(cluster.run(&format!("muster undo '{index}' -y")).err.contains("is already undone"));

    cluster.sh("scontrol release 1; muster wait 1 2; muster log verify");
    assert_eq!(cluster.read("out"), "kept none");
    assert_eq!(cluster.account("1", "State,Restarts"), "COMPLETED|0");
    assert!(cluster.sh("sacct -DXnPj 1 -o State").starts_with("CANCELLED by"));
    assert!(cluster.sh("muster whatif").contains("3 of 3 jobs would have started"));
}

fn an_administrators_mistakes_are_undone() {
    let cluster = Cluster::start();
    cluster.sh("sacctmgr -i add account lab set GrpJobs=3
        sacctmgr -i add user absent account=lab
        sacctmgr -i add coordinator account=lab names=absent
        for _ in 1 2; do sbatch --begin=now+1hour --wrap true; done");
    let all = "sacctmgr -nP show assoc format=id,account,user,grpjobs
        sacctmgr -nP show user withcoord; sinfo -Nho '%N %t %E %l'; squeue -ho '%i %r'";
    let before = cluster.sh(all);
    for mistake in [
        "sacctmgr -i delete account lab",
        "sacctmgr -i delete user absent",
        "scontrol update NodeName=n[1-2] State=DRAIN Reason=typo",
        "scontrol update PartitionName=main MaxTime=1",
        "scontrol hold 1 2",
    ] {
        cluster.sh(mistake);
        assert_ne!(cluster.sh(all), before, "{mistake}");
        cluster.sh("muster undo --last --yes");
        assert_eq!(cluster.sh(all), before, "{mistake}");
    }
}
