//! Jobs through the death of their agent or supervisor, and through a full disk.

use std::fs;
use std::path::Path;
use std::process::Command;

use muster_os::Pidfd;
use muster_proto::v1::order;
use muster_proto::v1::outcome::Kind::{Lost, NodeFault, Ran};
use muster_proto::v1::signal::Scope;
use muster_proto::v1::stop::Cause;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::controller::MockRole;
use crate::rig::{AgentRig, id, status, wait_until};

crate::tests! {
    Nothing: a_job_that_ends_without_an_agent_keeps_its_status,
    Nothing: a_new_agent_takes_over_a_running_job,
    Nothing: an_agent_stops_on_sigterm_and_leaves_its_jobs,
    Nothing: a_launch_that_was_cut_short_is_not_listed,
    Nothing: no_attempt_starts_twice_however_the_agent_is_killed,
    Nothing: jobs_outlive_the_fork_server_and_the_next_launch_starts_another,
    Nothing: a_new_spool_is_a_new_incarnation,
    Nothing: a_second_agent_is_refused,
    Nothing: a_restarted_agent_shuns_a_deposed_leader,
    Nothing: end_all_kills_jobs_and_keeps_their_outcomes,
    Cgroups: a_job_whose_supervisor_dies_is_killed_and_lost,
    Mounts: a_full_spool_keeps_the_exit_status,
    Mounts: an_agent_starts_with_no_room_for_its_lease,
}

const WAITER: &str = "echo $$ >>pid; until [[ -e go ]]; do sleep 0.01; done; exit 7";

/// The test must keep the process `pid` from ending or being reaped.
pub fn signal(pid: i32, signal: Signal) {
    Pidfd::open(Pid::from_raw(pid)).unwrap().signal(signal).unwrap();
}

fn a_job_that_ends_without_an_agent_keeps_its_status() {
    let mut rig = AgentRig::new();
    rig.launch(rig.job(1, &format!("echo $PPID >supervisor; {WAITER}")));
    rig.await_file("pid");
    rig.kill_agent();
    fs::write(rig.path("go"), "").unwrap();
    wait_until("the supervisor's end", || !rig.is_alive("supervisor"));
    for _ in 0..2 {
        rig.kill_agent();
        assert_eq!(status(rig.start_agent().ended[0].outcome.as_ref().unwrap()), (Ran, 7, 0));
    }
    rig.order(order::Kind::Forget(id(1)));
    wait_until("the folder's removal", || !rig.path("spool/1.0").exists());
}

fn a_new_agent_takes_over_a_running_job() {
    let mut rig = AgentRig::new();
    let script = format!("trap 'echo 1 >>got' USR1; trap 'echo 2 >>got' USR2; {WAITER}");
    rig.launch(rig.job(1, &script));
    rig.await_file("pid");
    rig.signal(1, 1, libc::SIGUSR1, Scope::Script);
    rig.await_file("got");
    rig.kill_agent();
    assert_eq!(rig.start_agent().running, [id(1)]);

    rig.launch(rig.job(1, &script));
    rig.signal(1, 1, libc::SIGUSR1, Scope::Script);
    rig.signal(1, 2, libc::SIGUSR2, Scope::Script);
    wait_until("the second signal", || rig.read("got").contains('2'));
    rig.stop(1, Cause::Cancelled);
    assert_eq!(status(&rig.outcome()), (Ran, 0, 15));
    assert_eq!((rig.read("got").as_str(), rig.read("pid").lines().count()), ("1\n2\n", 1));
}

fn an_agent_stops_on_sigterm_and_leaves_its_jobs() {
    let mut rig = AgentRig::new();
    rig.launch(rig.job(1, WAITER));
    rig.await_file("pid");
    let mut agent = rig.agent.take().unwrap();
    signal(agent.id() as i32, Signal::SIGTERM);
    assert!(agent.wait().unwrap().success());
    assert!(rig.is_alive("pid"));
}

fn a_launch_that_was_cut_short_is_not_listed() {
    let mut rig = AgentRig::idle();
    fs::create_dir_all(rig.path("spool/1.0")).unwrap();
    let hello = rig.start_agent();
    assert_eq!((hello.running.len(), hello.ended.len()), (0, 0));
    assert_eq!(status(&rig.run(rig.job(1, "exit 7"))), (Ran, 7, 0));
}

fn no_attempt_starts_twice_however_the_agent_is_killed() {
    const JOBS: u64 = 40;
    let mut rig = AgentRig::new();
    let launch_all = |rig: &AgentRig| {
        (1..=JOBS).for_each(|job| rig.launch(rig.job(job, "echo $SLURM_JOB_ID >>started")));
    };
    // Each agent is killed in the middle of its launches, further on than the one before.
    for job in (1..=JOBS).step_by(8) {
        launch_all(&rig);
        wait_until("a launch", || rig.path(&format!("spool/{job}.0")).exists());
        rig.kill_agent();
        let hello = rig.start_agent();
        if job + 8 > JOBS {
            launch_all(&rig);
            let ended = hello.ended.into_iter().filter_map(|ended| ended.outcome);
            let outcomes = ended.chain(std::iter::repeat_with(|| rig.outcome()));
            outcomes.take(JOBS as usize).for_each(|it| assert_eq!(status(&it), (Ran, 0, 0)));
        }
    }
    let mut started: Vec<u64> = rig.read("started").lines().map(|it| it.parse().unwrap()).collect();
    started.sort();
    assert_eq!(started, Vec::from_iter(1..=JOBS));
}

fn a_new_spool_is_a_new_incarnation() {
    let mut rig = AgentRig::idle();
    let first = rig.start_agent().incarnation;
    rig.kill_agent();
    assert_eq!(rig.start_agent().incarnation, first);
    rig.kill_agent();
    muster_agent::end_all(&rig.path("spool")).unwrap();
    fs::remove_dir_all(rig.path("spool")).unwrap();
    assert_ne!(rig.start_agent().incarnation, first);
}

fn jobs_outlive_the_fork_server_and_the_next_launch_starts_another() {
    let rig = AgentRig::new();
    let note_server = "awk '/^PPid/ { print $2 }' /proc/$PPID/status >server";
    rig.launch(rig.job(1, &format!("{note_server}; {WAITER}")));
    rig.await_file("pid");
    signal(rig.read("server").trim().parse().unwrap(), Signal::SIGKILL);
    wait_until("the fork server's end", || !rig.is_alive("server"));
    assert_eq!(status(&rig.run(rig.job(2, "exit 3"))), (Ran, 3, 0));
    fs::write(rig.path("go"), "").unwrap();
    assert_eq!(status(&rig.outcome()), (Ran, 7, 0));
}

fn a_second_agent_is_refused() {
    let rig = AgentRig::new();
    let second = rig.agent_command(Command::new("/proc/self/exe")).output().unwrap();
    assert!(String::from_utf8_lossy(&second.stderr).contains("another agent is using it"));
    assert!(!second.status.success());
    assert!(muster_agent::end_all(&rig.path("spool")).is_err());
}

fn a_restarted_agent_shuns_a_deposed_leader() {
    let mut rig = AgentRig::idle();
    rig.controllers[0].set(MockRole::Leading { term: 5 });
    rig.start_agent();
    rig.run(rig.job(1, "true"));
    rig.kill_agent();
    rig.controllers[0].set(MockRole::Leading { term: 4 });
    rig.start_agent();
    // The agent hangs up after each welcome, and tries again.
    assert_eq!(rig.next_session().ended.len(), 1);
}

fn end_all_kills_jobs_and_keeps_their_outcomes() {
    let mut rig = AgentRig::new();
    rig.launch(rig.job(1, &format!("trap '' TERM; {WAITER}")));
    rig.await_file("pid");
    rig.kill_agent();
    muster_agent::end_all(&rig.path("spool")).unwrap();
    assert!(!rig.is_alive("pid"));
    assert!(rig.read("spool/cgroups").lines().all(|cgroup| !Path::new(cgroup).exists()));
    assert_eq!(status(rig.start_agent().ended[0].outcome.as_ref().unwrap()), (Ran, 0, 9));
}

fn a_job_whose_supervisor_dies_is_killed_and_lost() {
    for has_agent in [true, false] {
        let mut rig = AgentRig::new();
        rig.launch(rig.job(1, "setsid sleep 600 & echo $! >daemon; echo $PPID >supervisor; wait"));
        let supervisor = rig.await_file("supervisor").parse().unwrap();
        if !has_agent {
            rig.kill_agent();
        }
        signal(supervisor, Signal::SIGKILL);
        let hello = if has_agent { Default::default() } else { rig.start_agent() };
        assert_eq!(rig.outcome_after(hello).kind(), Lost);
        wait_until("the daemon's end", || !rig.is_alive("daemon"));
        let told = "Job 1 lost its node n1, which crashed or killed its supervisor\n";
        assert_eq!(rig.read("out"), format!("slurmstepd: error: {told}"));
    }
}

fn with_small_spool(size: &str) -> AgentRig {
    let mut rig = AgentRig::idle();
    fs::create_dir(rig.path("spool")).unwrap();
    let mut cramped = Command::new("unshare");
    let script = format!(r#"mount -t tmpfs -o size={size} none "$0" && exec "$@""#);
    cramped.args(["--mount", "sh", "-c", &script]);
    cramped.arg(rig.path("spool")).arg(std::env::current_exe().unwrap());
    rig.start_agent_by(cramped);
    rig
}

fn an_agent_starts_with_no_room_for_its_lease() {
    let rig = with_small_spool("64k");
    assert_eq!(status(&rig.run(rig.job(1, "cat spool/cgroups >list; exit 7"))), (Ran, 7, 0));
    fs::copy(rig.path("list"), rig.path("spool/cgroups")).unwrap();
}

fn a_full_spool_keeps_the_exit_status() {
    let rig = with_small_spool("128k");
    // The tmpfs goes with the agent, so the list of cgroups to remove is copied out.
    let filler = "cat spool/cgroups >list; head -c 1M /dev/zero >spool/filler; exit 7";
    assert_eq!(status(&rig.run(rig.job(1, filler))), (Ran, 7, 0));
    fs::copy(rig.path("list"), rig.path("spool/cgroups")).unwrap();

    let outcome = rig.run(rig.job(2, "true"));
    assert_eq!(outcome.kind(), NodeFault);
    assert!(outcome.detail.contains("No space left on device"), "{}", outcome.detail);
}
