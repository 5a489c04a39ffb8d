//! Jobs that freeze when the node's lease runs out, with cgroups and without.

use std::fs::{self, File};

use muster_proto::v1::outcome::Kind::Ran;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Launch, LeaseGrant, Route, order, route};
use nix::sys::signal::Signal;

use crate::recovery::signal;
use crate::rig::{AgentRig, LaunchParts, id, status, step_id, wait_until};

crate::tests! {
    Nothing: a_job_and_its_step_freeze_and_thaw_unless_it_may_not_be_requeued,
    Nothing: a_frozen_job_is_killed_with_no_further_write,
    Cgroups: a_frozen_job_whose_supervisor_is_killed_goes_too,
    Nothing: a_script_does_not_start_without_a_lease,
    Nothing: a_job_thaws_under_an_agent_that_knows_no_leases,
}

/// Returns a script that writes `late` if it gets a signal, or if it runs at all once `go` exists.
fn writer(pid_file: &str) -> String {
    format!(
        "trap 'echo >late' TERM HUP; echo $$ >{pid_file}; mkfifo {pid_file}.in; exec 3<>{pid_file}.in
         until [[ -e go ]]; do read -t 0.01 -u 3; done; echo >late"
    )
}

fn requeueable(mut launch: Launch) -> Launch {
    launch.spec().requeue = Some(true);
    launch
}

fn let_lease_run_out(rig: &AgentRig) {
    rig.order(order::Kind::Lease(LeaseGrant { uptime_ms: 1, timeout_s: 1, ..<_>::default() }));
}

fn renew_lease(rig: &AgentRig) {
    let grant = LeaseGrant { uptime_ms: 2, timeout_s: u32::MAX, ..<_>::default() };
    rig.order(order::Kind::Lease(grant));
}

/// Whether the process is stopped by SIGSTOP, or frozen by either version of cgroups.
fn is_frozen(rig: &AgentRig, pid_file: &str) -> bool {
    let read = |path: String| fs::read_to_string(path).unwrap_or_default();
    let process = format!("/proc/{}", rig.await_file(pid_file));
    let by_cgroup = |line: &str| match line.split_once(':').unwrap().1.split_once(':').unwrap() {
        ("freezer", path) => {
            read(format!("/sys/fs/cgroup/freezer{path}/freezer.state")) == "FROZEN\n"
        }
        ("", path) => read(format!("/sys/fs/cgroup{path}/cgroup.events")).contains("frozen 1"),
        _ => false,
    };
    read(format!("{process}/stat")).contains(") T ")
        || read(format!("{process}/cgroup")).lines().any(by_cgroup)
}

/// Starts job 1 with a script and a step, and waits until both are frozen.
fn freeze_a_job(rig: &AgentRig) {
    rig.launch(requeueable(rig.job(1, &writer("script"))));
    rig.await_file("script");
    let mut step = rig.step(0, &[0], &writer("task"));
    step.tasks().stderr = Some(Route { kind: Some(route::Kind::File("out".into())) });
    rig.launch(requeueable(step));
    assert!(!is_frozen(rig, "script") && !is_frozen(rig, "task"));
    let_lease_run_out(rig);
    wait_until("both to freeze", || is_frozen(rig, "script") && is_frozen(rig, "task"));
    File::create(rig.path("go")).unwrap();
}

fn a_job_and_its_step_freeze_and_thaw_unless_it_may_not_be_requeued() {
    for rig in [AgentRig::new(), AgentRig::unprivileged()] {
        freeze_a_job(&rig);
        assert_eq!(status(&rig.run(rig.job(2, "exit 3"))), (Ran, 3, 0));
        assert_eq!(rig.read("late"), "");

        renew_lease(&rig);
        rig.await_file("late");
        assert!(rig.read("spool/1.0/frozen").parse::<u64>().is_ok_and(|frozen_ms| frozen_ms > 0));
    }
}

fn a_frozen_job_is_killed_with_no_further_write() {
    for cause in [Cause::Superseded, Cause::Cancelled] {
        for rig in [AgentRig::new(), AgentRig::unprivileged()] {
            freeze_a_job(&rig);
            [id(1), step_id(0)].into_iter().for_each(|unit| rig.stop_unit(unit, cause));
            for outcome in [rig.outcome(), rig.outcome()] {
                assert_eq!((status(&outcome), outcome.unkillable), ((Ran, 0, 9), false));
            }
            assert_eq!(rig.read("late") + &rig.read("out"), "");
        }
    }
}

fn a_frozen_job_whose_supervisor_is_killed_goes_too() {
    let rig = AgentRig::new();
    freeze_a_job(&rig);
    let script = fs::read_to_string(format!("/proc/{}/status", rig.await_file("script"))).unwrap();
    let parent = script.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap();
    signal(parent.trim().parse().unwrap(), Signal::SIGKILL);
    assert!(!rig.outcome().unkillable && !rig.outcome().unkillable);
    assert!(!rig.is_alive("script") && !rig.is_alive("task"));
    assert_eq!(rig.read("late"), "");
}

fn a_script_does_not_start_without_a_lease() {
    let rig = AgentRig::new();
    let_lease_run_out(&rig);
    fs::write(rig.path("out"), "the successor's").unwrap();
    rig.launch(requeueable(rig.job(1, "true")));
    let mut later = rig.job(2, "true");
    later.spec().stdout = "/dev/null".into();
    assert_eq!(status(&rig.run(later)), (Ran, 0, 0));
    rig.stop(1, Cause::Superseded);
    assert_eq!(rig.outcome().kind(), muster_proto::v1::outcome::Kind::NotStarted);
    assert_eq!(rig.read("out"), "the successor's");
}

fn a_job_thaws_under_an_agent_that_knows_no_leases() {
    let mut rig = AgentRig::new();
    freeze_a_job(&rig);
    rig.kill_agent();
    // An agent without leases does nothing to the spool but hold this lock.
    let lock = File::open(rig.path("spool/lock")).unwrap();
    lock.lock().unwrap();
    rig.await_file("late");
}
