//! Tests a site's programs on nodes: their environment, what waits for them, and what their failures
//! drain and requeue.

use std::fs;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: a_failed_prolog_drains_the_node_and_holds_the_job,
    Nothing: a_failed_epilog_drains_the_node_and_spares_the_job,
    Nothing: a_health_check_drains_its_own_node,
    Nothing: a_health_check_with_a_path_of_its_own_is_told_the_commands,
    Nothing: hooks_and_jobs_with_no_path_find_musters_commands_first,
    Nothing: a_jobs_processes_descend_from_a_slurmstepd,
    Nothing: alloc_holds_salloc_and_srun_for_every_prolog_but_no_script,
    Nothing: no_hold_lets_salloc_go_on_during_a_prolog,
    Nothing: defer_batch_holds_a_script_through_an_agents_restart,
    Nothing: nothing_that_waits_for_a_prolog_runs_when_it_fails,
}

/// One node, whose `key` names a program that runs `script` in the cluster's folder.
fn with_hook(key: &str, script: &str) -> Cluster {
    let cluster = Cluster::unstarted();
    let hook = cluster.path("hook");
    let text = format!("#!/bin/sh\ncd {:?}\n{script}\n", cluster.path(""));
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

fn a_health_check_with_a_path_of_its_own_is_told_the_commands() {
    let check = "PATH=/usr/bin:/bin; $SQUEUE_CMD -w n1 && $SLURM_SINFO -hn n1 &&
        $SLURM_SCONTROL update State=DRAIN NodeName=n1 Reason=checked";
    assert_eq!(await_drain(&with_hook("HealthCheckProgram", check)), "checked");
}

fn hooks_and_jobs_with_no_path_find_musters_commands_first() {
    let note = "scontrol show config >/dev/null && readlink -f ${PATH%%:*}/scontrol >>found";
    let muster = |cluster: &Cluster| cluster.sh("readlink -f $(command -v muster)");
    for key in ["Prolog", "Epilog", "TaskProlog", "TaskEpilog"] {
        let cluster = Cluster::with_program(key, note, "");
        cluster.submit("--wait --export=NIL --wrap true");
        wait_for(muster(&cluster), || cluster.read("found"));
    }
    let cluster = Cluster::start();
    cluster.submit(&format!("--wait --export=NONE --wrap '{note}'"));
    assert_eq!(cluster.read("found"), muster(&cluster));
    assert_eq!(cluster.sh("srun --export=NONE sinfo -h -o %R"), "main");
}

fn a_jobs_processes_descend_from_a_slurmstepd() {
    let cluster = Cluster::start();
    let orphan = "(sleep 600 & echo $! >pid); parent=$(cut -d' ' -f4 /proc/$(cat pid)/stat)";
    let check =
        "grep -qaw slurmstepd /proc/$PPID/cmdline && grep -qaw slurmstepd /proc/$parent/cmdline";
    fs::write(cluster.path("look"), format!("#!/bin/sh\n{orphan}\n{check}\n")).unwrap();
    cluster.sh("sbatch --wait look; srun sh look");
}

/// Two nodes. The Prolog of `n2` waits for the file `go`, and then fails if that is not empty.
fn with_slow_prolog(flags: &str) -> Cluster {
    let prolog = "[ $SLURMD_NODENAME = n1 ] && exec touch first
        touch second; until [ -e go ]; do sleep 0.05; done; [ ! -s go ] && touch prepared";
    Cluster::with_program("Prolog", prolog, &format!("PrologFlags={flags}"))
}

/// Shell code that waits until `n1` has run its Prolog and `n2` is in its own, and then runs a whole job
/// on `n1`. Anything that did not wait for `n2` has had time to start by then.
const MIDWAY: &str =
    "until [ -e first -a -e second ]; do sleep 0.05; done; sbatch -Q --wait -w n1 --wrap true";

fn alloc_holds_salloc_and_srun_for_every_prolog_but_no_script() {
    let cluster = with_slow_prolog("Alloc");
    for command in ["salloc", "srun"] {
        cluster.sh(&format!(
            "{command} -N2 test -e prepared 2>{command}.err & {MIDWAY}
            touch go; wait $!; rm first second go prepared"
        ));
    }
    let told =
        "salloc: Waiting for resource configuration\nsalloc: Nodes n[1-2] are ready for job\n";
    assert!(cluster.read("salloc.err").contains(told), "{}", cluster.read("salloc.err"));
    cluster.submit("-N2 -o out --wrap 'echo ran'");
    wait_for("ran", || cluster.read("out"));
}

fn no_hold_lets_salloc_go_on_during_a_prolog() {
    with_slow_prolog("Alloc,NoHold").sh("salloc -N2 test ! -e prepared");
}

fn defer_batch_holds_a_script_through_an_agents_restart() {
    let cluster = with_slow_prolog("DeferBatch");
    let job = cluster.submit("-N2 --wrap 'test -e prepared'");
    cluster.sh(MIDWAY);
    cluster.kill("n1");
    cluster.up();
    cluster.sh("touch go");
    cluster.wait_state(&job, "COMPLETED");
}

fn nothing_that_waits_for_a_prolog_runs_when_it_fails() {
    let cluster = with_slow_prolog("DeferBatch");
    cluster.sh("echo fail >go");
    assert_eq!(cluster.run("salloc -N2 touch ran").code, 1);
    cluster.sh("scontrol update NodeName=n2 State=RESUME");
    cluster.submit("-N2 --wrap 'touch ran'");
    wait_for("launch failed requeued held", || cluster.sh("squeue -h -t PD -o %r"));
    assert!(!cluster.path("ran").exists());
}
