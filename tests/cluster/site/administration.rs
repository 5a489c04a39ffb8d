//! What administrators ask every day: a node's history, who changed what, and whose process this is.

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: outages_and_changes_are_read_from_the_log,
    Nothing: processes_are_traced_to_their_jobs,
    Nothing: a_written_configuration_applies_unchanged,
}

fn outages_and_changes_are_read_from_the_log() {
    let cluster = Cluster::start();
    cluster.sh("set -e
        scontrol update NodeName=n1 State=DRAIN Reason=fan
        ! scontrol update NodeName=n[1-2] State=RESUME
        muster log verify
        scontrol update NodeName=n2 State=DOWN Reason=disk
        sacctmgr -i add cluster test
        sacctmgr -i add account empty,lab
        sacctmgr -i add user absent account=lab
        sacctmgr -i modify user absent set MaxJobs=3");
    let show = |words: &str| cluster.sh(&format!("sacctmgr -nP show {words}"));
    assert_eq!(show("event format=node,state,reason"), "n1|DRAIN|fan\nn2|DOWN|disk");
    assert_eq!(show("event condflags=open format=node,end"), "n2|Unknown");
    assert_eq!(show("event start=now+60 format=node"), "n2");
    assert_eq!(
        show("transactions action='Modify Associations' format=user,info"),
        "absent|max_jobs=3"
    );
    assert_eq!(
        show("problems format=account,user,problem"),
        "empty||Account has no users\n|absent|User does not have a uid"
    );
    assert!(show("config").contains("SLURM_VERSION          = 24.11.5"));
}

fn processes_are_traced_to_their_jobs() {
    let cluster = Cluster::start();
    let job = cluster.submit(
        "-w n1 -n2 -t5 --wrap \"srun sh -c 'echo \\$\\$ >pid-\\$SLURM_PROCID; exec sleep 300'\"",
    );
    wait_for(true, || !cluster.read("pid-0").is_empty() && !cluster.read("pid-1").is_empty());
    let tasks =
        [0, 1].map(|rank| format!("{} {job} 0 {rank} {rank}", cluster.read(format!("pid-{rank}"))));
    assert_eq!(
        cluster.sh(&format!("scontrol listpids {job}.0 n1 | tail -n +2 | xargs -n5")),
        tasks.join("\n")
    );
    let owner = cluster.sh("SLURMD_NODENAME=n1 scontrol pidinfo $(<pid-1)");
    assert!(owner.starts_with(&format!("Slurm JobId={job} ends at ")), "{owner}");
    assert_eq!(cluster.run("SLURMD_NODENAME=n1 scontrol pidinfo $$").code, 1);
}

fn a_written_configuration_applies_unchanged() {
    let cluster = Cluster::with_settings("Licenses=cad:3\nPriorityType=priority/multifactor");
    cluster.sh("scontrol update NodeName=n2 Weight=7 && scontrol write config ./saved");
    let shown = || {
        cluster.sh("scontrol show config | grep ' = ' | grep -v SLURM_CONF; scontrol show partition; sinfo -Nho '%N %c %m %w %G'")
    };
    let before = shown();
    cluster.sh("muster config apply saved.*");
    assert_eq!(shown(), before);
}
