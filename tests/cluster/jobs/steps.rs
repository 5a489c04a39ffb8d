//! `srun` and `salloc` with their streams, signals and faults.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use muster::local::CONTROLLERS;
use muster_os::Pidfd;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: a_stream_arrives_unchanged_through_restarts_of_both_agents,
    Nothing: a_stalled_reader_stalls_only_its_task,
    Nothing: a_step_outlives_every_controller,
    Nothing: srun_ends_when_a_node_is_lost,
    Nothing: one_interrupt_reports_and_two_end_the_step,
    Nothing: the_allocation_of_a_vanished_command_is_freed,
    Nothing: inherited_counts_never_fail_a_step,
    Nothing: spare_cpus_add_no_tasks_to_those_that_were_asked_for,
    Nothing: srun_sizes_its_own_job_on_threads_as_slurm_does,
    Nothing: salloc_tells_of_a_revoked_allocation,
    Nothing: a_file_that_cannot_be_opened_is_named,
    Root: a_step_is_closed_to_other_users,
}

const AWAIT_GO: &str = "echo ready; until [ -e go ]; do sleep 0.05; done";

pub fn signal(child: &Child, signal: Signal) {
    let process = Pidfd::open(Pid::from_raw(child.id().cast_signed())).unwrap();
    process.signal(signal).unwrap();
}

pub fn exit_code(child: &mut Child) -> i32 {
    wait_for(true, || child.try_wait().unwrap().is_some());
    child.wait().unwrap().code().unwrap()
}

pub fn await_ready(cluster: &Cluster, tasks: u64) {
    wait_for(tasks, || fs::metadata(cluster.path("ready")).map_or(0, |file| file.len()));
}

/// Starts `command` with its output in `out` and `err`, and waits until `tasks` tasks have printed.
fn start(cluster: &Cluster, command: &str, tasks: usize) -> Child {
    let child = cluster.shell(&format!("exec {command} >out 2>err")).spawn().unwrap();
    wait_for(tasks, || cluster.read("out").matches("ready").count());
    child
}

fn go(cluster: &Cluster) {
    File::create(cluster.path("go")).unwrap();
}

fn a_stream_arrives_unchanged_through_restarts_of_both_agents() {
    let cluster = Cluster::start();
    let mut srun =
        cluster.shell("seq 3000000 | srun -w n1 cat").stdout(Stdio::piped()).spawn().unwrap();
    let mut count = 0;
    for line in BufReader::new(srun.stdout.take().unwrap()).lines() {
        count += 1;
        assert_eq!(line.unwrap().parse(), Ok(count));
        if count % 1_000_000 == 500_000 {
            cluster.kill(if count == 1_500_000 { "login" } else { "n1" });
            cluster.up();
        }
    }
    assert_eq!((count, exit_code(&mut srun)), (3_000_000, 0));
}

fn a_stalled_reader_stalls_only_its_task() {
    let cluster = Cluster::start();
    let task = "echo >>ready; head -c 100M /dev/zero; touch all-written";
    let mut srun = cluster.shell(&format!("exec srun -w n1 sh -c '{task}' 2>err"));
    let mut srun = srun.stdout(Stdio::piped()).spawn().unwrap();
    await_ready(&cluster, 1);
    // Another step moves more through the same agents meanwhile.
    assert_eq!(cluster.sh("srun -w n1 head -c 101M /dev/zero | wc -c"), (101 << 20).to_string());
    assert!(!cluster.path("all-written").exists());
    signal(&srun, Signal::SIGTERM);
    assert_eq!(exit_code(&mut srun), 137);
    wait_for("", || cluster.sh("squeue -h"));
}

fn a_step_outlives_every_controller() {
    let cluster = Cluster::start();
    let command = format!("srun -N2 sh -c '{AWAIT_GO}; echo $SLURM_PROCID; exit 3'");
    let mut srun = start(&cluster, &format!("env MUSTER_TIMEOUT=60 {command}"), 2);
    CONTROLLERS.into_iter().for_each(|name| cluster.kill(name));
    go(&cluster);
    wait_for("0\n1\nready\nready", || cluster.sh("sort out"));
    cluster.up();
    assert_eq!(exit_code(&mut srun), 3);
    wait_for("FAILED|3:0", || cluster.sh("sacct -nP -o State,ExitCode | tail -n1"));
}

fn srun_ends_when_a_node_is_lost() {
    let cluster = Cluster::with_settings("SlurmdTimeout=3");
    let mut srun = start(&cluster, &format!("srun -N2 sh -c '{AWAIT_GO}'"), 2);
    // The agent is stopped and not killed, so that the call to it stays open.
    cluster.signal("n2", Signal::SIGSTOP);
    assert_ne!(exit_code(&mut srun), 0);
    cluster.signal("n2", Signal::SIGCONT);
    assert!(
        cluster.read("err").contains("srun: error: Node failure on n2"),
        "{}",
        cluster.read("err")
    );
}

fn one_interrupt_reports_and_two_end_the_step() {
    let cluster = Cluster::start();
    let mut srun =
        start(&cluster, &format!("srun -n2 sh -c 'trap \"echo got\" USR1; {AWAIT_GO}'"), 2);
    signal(&srun, Signal::SIGINT);
    wait_for(true, || cluster.read("err").ends_with(".0 tasks 0-1: running"));
    signal(&srun, Signal::SIGUSR1);
    wait_for("ready\nready\ngot\ngot", || cluster.read("out"));
    wait_for(true, || {
        let is_ending = cluster.read("err").contains("sending Ctrl-C");
        if !is_ending {
            signal(&srun, Signal::SIGINT);
        }
        is_ending
    });
    assert_eq!(exit_code(&mut srun), 130);
    wait_for("", || cluster.sh("squeue -hs"));
}

fn the_allocation_of_a_vanished_command_is_freed() {
    let cluster = Cluster::with_settings("InactiveLimit=3");
    for name in ["srun", "salloc"] {
        let mut command = start(&cluster, &format!("{name} sh -c '{AWAIT_GO}'"), 1);
        command.kill().unwrap();
        command.wait().unwrap();
        fs::remove_file(cluster.path("out")).unwrap();
    }
    wait_for("TIMEOUT\nTIMEOUT", || cluster.sh("sacct -XnP -o State"));
    go(&cluster);
}

fn inherited_counts_never_fail_a_step() {
    let cluster = Cluster::start();
    let script = "for options in '' -N1 -n1 '-w n2' '-x n2' -r1 --ntasks-per-node=1 '-O -n6'; do
                      srun $options printenv SLURMD_NODENAME | sort | paste -sd ''
                  done
                  env -i SLURM_JOB_ID=$SLURM_JOB_ID $(command -v srun) -n1 /bin/echo bare";
    fs::write(cluster.path("script"), script).unwrap();
    assert_eq!(
        cluster.sh("salloc -Q -N2 --ntasks-per-node=2 bash -e script 2>&1"),
        "n1n1n2n2\nn1n1\nn1\nn2n2\nn1n1\nn2n2\nn1n2\nn1n1n1n2n2n2\nbare"
    );
}

fn spare_cpus_add_no_tasks_to_those_that_were_asked_for() {
    let cluster = Cluster::start();
    for count in ["-n1", "--ntasks-per-node=1"] {
        assert_eq!(cluster.sh(&format!("srun --exclusive {count} -c1 printenv SLURM_NTASKS")), "1");
    }
}

fn srun_sizes_its_own_job_on_threads_as_slurm_does() {
    let cluster = Cluster::with_conf(
        "DefMemPerCPU=10\nSlurmdParameters=config_overrides\nPartitionName=main Nodes=ALL Default=YES
         NodeName=n[1-2] Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 RealMemory=1000\n",
    );
    for (options, tasks_and_cpus) in [
        ("-n1 -c1", "1 2"),
        ("-N1 -c4 --threads-per-core=2", "1 4"),
        ("-c2 -B2:2:1", "4 16"),
        ("-n2 --hint=nomultithread", "2 4"),
        ("-N2 -n1 -mplane=2", "1 2"),
    ] {
        let script =
            format!("srun {options} sh -c 'echo $SLURM_NTASKS $SLURM_CPUS_ON_NODE' | uniq");
        assert_eq!(cluster.sh(&script), tasks_and_cpus, "{options}");
    }
}

fn salloc_tells_of_a_revoked_allocation() {
    let cluster = Cluster::start();
    let mut salloc =
        start(&cluster, &format!("salloc -K sh -c 'trap \"exit 5\" TERM; {AWAIT_GO}'"), 1);
    assert_eq!(cluster.run("scancel $(squeue -h -o %i).batch").code, 225);
    cluster.sh("scancel -n interactive");
    assert_eq!(exit_code(&mut salloc), 5);
    assert!(cluster.read("err").ends_with("has been revoked."), "{}", cluster.read("err"));
}

fn a_file_that_cannot_be_opened_is_named() {
    let cluster = Cluster::start();
    cluster.sh("touch file");
    for (option, name) in [("-o file/all", "file/all"), ("-o file/%t", "file/0")] {
        let ran = cluster.run(&format!("srun {option} touch ran"));
        assert!(ran.code == 1 && ran.err.contains(name), "{ran:?}");
    }
    assert!(!cluster.path("ran").exists());
}

fn a_step_is_closed_to_other_users() {
    let cluster = Cluster::start();
    let mut srun = start(&cluster, &format!("srun sh -c 'echo hush; {AWAIT_GO}'"), 1);
    let job = cluster.sh("squeue -h -o %i");
    for command in [
        format!("sattach {job}.0"),
        format!("srun --overlap --jobid={job} true"),
        format!("scancel {job}.0"),
    ] {
        let ran = cluster.run_as(61002, &command);
        assert!(ran.code != 0 && ran.out.is_empty(), "{command}: {ran:?}");
    }
    go(&cluster);
    assert_eq!(exit_code(&mut srun), 0);
}
