//! Tests users from a failing directory service. That is `nss.c`, which only the cluster's own mount
//! namespace lists.

use std::fs;
use std::os::unix::process::CommandExt;

use crate::support::{Cluster, CommandOutput, MUSTER, wait_for};

const TOOLS: &[&str] = &["cc", "unshare"];

crate::tests! {
    Programs(TOOLS): a_group_of_any_size_admits_its_members,
    Programs(TOOLS): a_command_whose_caller_cannot_be_looked_up_waits_or_fails,
    Programs(TOOLS): a_node_that_cannot_look_an_owner_up_takes_the_blame,
    Programs(TOOLS): a_removed_user_drains_no_node,
    Programs(TOOLS): a_source_that_was_never_set_up_keeps_no_local_user_out,
    Programs(TOOLS): running_steps_outlast_the_directory,
    Programs(TOOLS): a_requeue_gives_back_no_group_that_the_owner_has_left,
    Programs(TOOLS): a_job_gets_the_groups_that_its_prolog_has_left_the_owner,
}

const SITE: &str =
    "KillWait=1\nDefMemPerCPU=100\nSlurmdParameters=config_overrides\nMaxBatchRequeue=99
    NodeName=n1 CPUs=1024 RealMemory=200000\nPartitionName=main Nodes=ALL Default=YES
    PartitionName=closed Nodes=ALL AllowGroups=project\n";
const MEMBER: u32 = 62000;
const NOBODY: u32 = 65534;
const HEALTHY: &str = "1 1 1";
const SHOW: &str = "-o out --wrap 'echo $SLURM_JOB_USER $(grep ^Groups: /proc/self/status)'";

fn start() -> Cluster {
    start_with(Cluster::unstarted(), SITE)
}

/// With `files` last, glibc reports every failure of the directory as "not found".
fn start_with(cluster: Cluster, site: &str) -> Cluster {
    let switch = "passwd: files directory files\ngroup: files directory files\nhosts: files\n";
    for (name, text) in
        [("slurm.conf", site), ("nss.c", include_str!("../nss.c")), ("switch", switch)]
    {
        fs::write(cluster.path(name), text).unwrap();
    }
    cluster.sh(&format!(
        "cc -shared -fPIC -o libnss_directory.so.2 nss.c
         LD_LIBRARY_PATH=$PWD DIRECTORY_STATE=$PWD/state unshare --mount sh -c \\
             'mount --bind switch /etc/nsswitch.conf && \"$0\" up --conf slurm.conf' '{MUSTER}'"
    ));
    cluster
}

fn set(cluster: &Cluster, state: &str) {
    fs::write(cluster.path("draft"), state).unwrap();
    fs::rename(cluster.path("draft"), cluster.path("state")).unwrap();
}

fn as_member(cluster: &Cluster, uid: u32, script: &str) -> CommandOutput {
    CommandOutput::of(cluster.shell(script).uid(uid).gid(MEMBER))
}

#[track_caller]
fn submit(cluster: &Cluster, uid: u32, arguments: &str) -> String {
    let ran = as_member(cluster, uid, &format!("sbatch --parsable {arguments}"));
    assert_eq!(ran.code, 0, "{ran:?}");
    ran.out
}

fn a_group_of_any_size_admits_its_members() {
    let cluster = start();
    let job = submit(&cluster, MEMBER, &format!("-W -p closed {SHOW}"));
    assert_eq!(cluster.read("out"), "member62000 Groups: 62000 62500");
    assert_eq!(cluster.account(&job, "User,Group"), "member62000|members");
}

fn a_command_whose_caller_cannot_be_looked_up_waits_or_fails() {
    let cluster = start();
    let submit_now = "MUSTER_TIMEOUT=0 sbatch -H --wrap true";
    let refused = |uid, state: &str| {
        set(&cluster, state);
        let ran = as_member(&cluster, uid, submit_now);
        let cause = format!("cannot look up uid {uid}: the source directory");
        assert!(ran.code == 1 && ran.err.contains(&cause), "{state}: {ran:?}");
    };
    refused(MEMBER + 50, "-1 -1 -1");
    set(&cluster, HEALTHY);
    submit(&cluster, MEMBER, "-H --wrap true");
    let states = ["-1 1 1", "-2 1 1", "1 -1 1", "1 -2 1", "1 1 -1", "1 1 -2", "0 0 0"];
    (MEMBER + 1..).zip(states).for_each(|(uid, state)| refused(uid, state));
    refused(NOBODY, "-1 -1 -1");
    assert_eq!(cluster.sh("squeue -h -o %u"), "member62000");

    let waiting = cluster.shell("sbatch -Q -H --wrap true").uid(MEMBER + 50).gid(MEMBER).spawn();
    set(&cluster, HEALTHY);
    assert!(waiting.unwrap().wait().unwrap().success());
    assert_eq!(cluster.sh("squeue -h -S i -o %u"), "member62000\nmember62050");
}

fn a_node_that_cannot_look_an_owner_up_takes_the_blame() {
    let cluster = start();
    let faults = [
        ("0 0 0", "user member62000 (uid 62000) is not known on this node"),
        (
            "-1 1 1",
            "cannot look up uid 62000: the source directory in nsswitch.conf is unavailable",
        ),
        ("1 1 -1", "cannot look up the groups of uid 62000: the source directory"),
        ("1 1 -2", "cannot look up the groups of uid 62000: the source directory"),
        ("0 0 0", "the source directory in nsswitch.conf has none of the users that it had"),
    ];
    for (state, cause) in faults {
        cluster.sh("rm -f out");
        let job = submit(&cluster, MEMBER, &format!("-H {SHOW}"));
        set(&cluster, state);
        cluster.sh(&format!("scontrol release {job}"));
        wait_for("drained", || cluster.sh("sinfo -h -p main -o %T"));
        let reason = cluster.sh("sinfo -h -p main -o %E");
        assert!(reason.contains(cause), "{state}: {reason}");
        assert!(!cluster.path("out").exists());

        set(&cluster, HEALTHY);
        cluster.sh(&format!(
            "scontrol update JobId={job} StartTime=now; scontrol update NodeName=n1 State=RESUME"
        ));
        cluster.wait_state(&job, "COMPLETED");
        assert_eq!(cluster.read("out"), "member62000 Groups: 62000 62500");
    }
}

fn a_removed_user_drains_no_node() {
    let cluster = start();
    submit(&cluster, MEMBER, "-W --wrap true");
    let job = submit(&cluster, MEMBER + 1, &format!("-H {SHOW}"));
    set(&cluster, &format!("{HEALTHY} {}", MEMBER + 1));
    cluster.sh(&format!("scontrol release {job}"));
    cluster.wait_state(&job, "FAILED");
    assert!(!cluster.path("out").exists());
    assert_eq!(cluster.sh("sinfo -h -p main -o %T"), "idle");
}

fn a_source_that_was_never_set_up_keeps_no_local_user_out() {
    let cluster = start();
    set(&cluster, "-1 -1 -1");
    let ran = cluster.run_as(NOBODY, &format!("sbatch -W {SHOW}"));
    assert_eq!((ran.code, cluster.read("out").as_str()), (0, "nobody Groups: 65534"), "{ran:?}");
}

fn running_steps_outlast_the_directory() {
    let cluster = start();
    let tasks = "srun sh -c 'echo >ready; until [ -e go ]; do sleep 0.05; done; echo done' >out";
    let srun = cluster.shell(tasks).uid(MEMBER).gid(MEMBER).spawn();
    wait_for(true, || cluster.path("ready").exists());
    // A new agent has looked nobody up.
    set(&cluster, "-2 -2 -2");
    cluster.kill("login");
    cluster.sh("LD_LIBRARY_PATH=$PWD DIRECTORY_STATE=$PWD/state unshare --mount sh -c \
         'mount --bind switch /etc/nsswitch.conf && muster up'; touch go");
    assert!(srun.unwrap().wait().unwrap().success());
    assert_eq!(cluster.read("out"), "done");
    cluster.wait_state("1", "COMPLETED");
}

fn a_requeue_gives_back_no_group_that_the_owner_has_left() {
    let cluster = start();
    let script = "sbatch --parsable -o out --wrap 'id -g; exec sleep 600'";
    let job = CommandOutput::of(cluster.shell(script).uid(MEMBER).gid(62500)).out;
    wait_for("62500", || cluster.read("out"));
    set(&cluster, "1 1 0");
    cluster.sh(&format!("scontrol requeue {job}"));
    wait_for("62000", || cluster.sh("tail -n1 out"));
}

fn a_job_gets_the_groups_that_its_prolog_has_left_the_owner() {
    let cluster = Cluster::unstarted();
    cluster.sh(r#"printf '#!/bin/sh\necho 1 1 0 >%s/state\n' "$PWD" >prolog; chmod 755 prolog"#);
    let site = format!("{SITE}Prolog={}\n", cluster.path("prolog").display());
    let cluster = start_with(cluster, &site);
    submit(&cluster, MEMBER, &format!("-W {SHOW}"));
    assert_eq!(cluster.read("out"), "member62000 Groups: 62000");
}
