//! Commands and jobs through the loss of controllers and agents.

use std::collections::BTreeSet;
use std::fs;

use muster::local::CONTROLLERS;
use nix::sys::signal::Signal;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: submissions_across_failovers_are_neither_lost_nor_doubled,
    Nothing: a_job_that_ends_while_everything_is_down_keeps_its_exit_code,
    Nothing: without_a_quorum_a_command_says_that_it_may_have_been_taken,
    Nothing: commands_wait_for_their_agent_to_come_back,
    Nothing: a_lost_node_requeues_or_fails_its_jobs_and_kills_them_on_its_return,
}

fn submissions_across_failovers_are_neither_lost_nor_doubled() {
    let cluster = Cluster::start();
    // Each job must be in sacct the moment that sbatch has named it.
    let submitter = |name| {
        format!(
            "set -e; n=0; until [ -e stop ]; do n=$((n + 1)); id=$(sbatch --parsable -H -J {name}$n --wrap true)
             [ \"$(sacct -nP -j $id -o JobName)\" = {name}$n ]; echo $id {name}$n >>told; done"
        )
    };
    let submitters = ["a", "b", "c"].map(|name| cluster.shell(&submitter(name)).spawn().unwrap());
    let more_are_taken = || {
        let before = cluster.read("told").lines().count();
        wait_for(true, || cluster.read("told").lines().count() > before + 10);
    };
    for signal in [Signal::SIGKILL, Signal::SIGSTOP, Signal::SIGTERM] {
        more_are_taken();
        let leader = cluster.leader();
        cluster.signal(&leader, signal);
        more_are_taken();
        if signal == Signal::SIGSTOP {
            cluster.signal(&leader, Signal::SIGCONT);
        }
        cluster.up();
    }
    while cluster.read("told").lines().count() < 1000 {
        more_are_taken();
    }
    fs::write(cluster.path("stop"), "").unwrap();
    for mut submitter in submitters {
        assert!(submitter.wait().unwrap().success());
    }
    let told = cluster.read("told");
    let queued = cluster.sh("squeue -h -o '%i %j'");
    assert_eq!(told.lines().collect::<BTreeSet<_>>(), queued.lines().collect());
}

fn a_job_that_ends_while_everything_is_down_keeps_its_exit_code() {
    let cluster = Cluster::start();
    let job = cluster.started("-w n1", "touch ended; exit 42");
    for daemon in CONTROLLERS.into_iter().chain(["n1"]) {
        cluster.kill(daemon);
    }
    fs::write(cluster.path("go"), "").unwrap();
    wait_for(true, || cluster.path("ended").exists());
    cluster.up();
    wait_for("FAILED|42:0", || cluster.account(&job, "State,ExitCode"));
    assert_eq!(cluster.sh(&format!("wc -l <started-{job}")), "1");
}

fn without_a_quorum_a_command_says_that_it_may_have_been_taken() {
    let cluster = Cluster::start();
    cluster.kill("ctl1");
    cluster.kill("ctl2");
    let ran = cluster.run("MUSTER_TIMEOUT=3 sbatch --wrap true");
    assert_eq!((ran.code, ran.err.lines().count()), (1, 1), "{ran:?}");
    assert!(ran.err.contains("no quorum") && ran.err.contains("may have been taken"), "{ran:?}");
    let status = cluster.run("muster status");
    assert_eq!((status.code, status.out.matches("unreachable").count()), (1, 2), "{status:?}");
}

fn commands_wait_for_their_agent_to_come_back() {
    let cluster = Cluster::start();
    cluster.kill("login");
    let mut waiting = cluster.shell("sbatch -Q --wait --wrap true").spawn().unwrap();
    cluster.up();
    assert!(waiting.wait().unwrap().success());
}

fn a_lost_node_requeues_or_fails_its_jobs_and_kills_them_on_its_return() {
    let cluster = Cluster::with_settings("SlurmdTimeout=3");
    let finish = "echo $SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0} >>finished";
    let again = cluster.started("-w n1", finish);
    let once = cluster.started("-w n1 --no-requeue", finish);
    cluster.kill("n1");
    cluster.wait_state(&once, "NODE_FAIL");
    assert_eq!(cluster.account(&again, "State -D"), "NODE_FAIL\nPENDING");
    assert_eq!(cluster.sh("sinfo -hR -o '%N %E'"), "n1 Not responding");

    cluster.up();
    wait_for("2", || cluster.sh(&format!("wc -l <started-{again}")));
    fs::write(cluster.path("go"), "").unwrap();
    cluster.wait_state(&again, "COMPLETED");
    assert_eq!(cluster.read("finished"), format!("{again}.1"));
    let last = cluster.sh(&format!("tail -n1 slurm-{once}.out"));
    assert!(
        last.contains(&format!(
            "Job {once} lost its node n1, which did not answer, after running for 00:0"
        )),
        "{last}"
    );
}
