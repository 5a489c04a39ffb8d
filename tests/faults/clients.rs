//! `InactiveLimit` ends nothing whose `srun` or `salloc` is only stopped, or out of reach.

use std::fs;
use std::process::Child;

use muster::local::LOGIN;
use muster_os::Pidfd;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: steps_outlast_the_absence_of_any_agent,
    Nothing: a_stopped_command_keeps_its_allocation_and_a_dead_one_does_not,
}

/// A script that records that it has started, and then that twice the limit has passed since `away` was
/// made.
const TASK: &str = "touch ready-$1
until [ -e away ]; do sleep 0.05; done
sleep 5
touch overdue-$1
until [ -e go ]; do sleep 0.05; done
";

fn cluster() -> Cluster {
    let cluster = Cluster::with_settings("InactiveLimit=2");
    fs::write(cluster.path("task"), TASK).unwrap();
    cluster
}

fn start(cluster: &Cluster, command: &str, name: &str) -> Child {
    let child = cluster.shell(&format!("exec {command} 2>{name}.err")).spawn().unwrap();
    wait_for(true, || cluster.path(format!("ready-{name}")).exists());
    child
}

fn signal(child: &Child, signal: Signal) {
    let process = Pidfd::open(Pid::from_raw(child.id().cast_signed())).unwrap();
    process.signal(signal).unwrap();
}

fn steps_outlast_the_absence_of_any_agent() {
    for agent in ["n1", LOGIN] {
        let cluster = cluster();
        let commands = [
            ("sbatch -WQ -w n1 --wrap 'srun sh task batch'", "batch"),
            ("srun -w n1 sh task step", "step"),
            ("salloc -w n1 sh task shell", "shell"),
        ];
        let children = commands.map(|(command, name)| start(&cluster, command, name));
        cluster.kill(agent);
        cluster.sh("touch away");
        for (_, name) in commands {
            wait_for(true, || cluster.path(format!("overdue-{name}")).exists());
        }
        cluster.up();
        cluster.sh("touch go");
        children.into_iter().for_each(|mut child| assert!(child.wait().unwrap().success()));
        wait_for("COMPLETED", || cluster.sh("sacct -nP -o State | sort -u"));
    }
}

fn a_stopped_command_keeps_its_allocation_and_a_dead_one_does_not() {
    let cluster = cluster();
    let [mut stopped, mut dead] =
        ["stopped", "dead"].map(|name| start(&cluster, &format!("salloc sh task {name}"), name));
    [&stopped, &dead].into_iter().for_each(|child| signal(child, Signal::SIGSTOP));
    cluster.sh("touch away");
    wait_for(true, || cluster.path("overdue-stopped").exists());
    assert_eq!(cluster.sh("sacct -XnP -o State"), "RUNNING\nRUNNING");

    dead.kill().unwrap();
    dead.wait().unwrap();
    wait_for("RUNNING\nTIMEOUT", || cluster.sh("sacct -XnP -o State"));
    signal(&stopped, Signal::SIGCONT);
    cluster.sh("touch go");
    assert!(stopped.wait().unwrap().success());
}
