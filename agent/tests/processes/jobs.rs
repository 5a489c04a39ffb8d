//! How a job starts and how it ends.

use std::fs;

use muster_proto::v1::outcome::Kind::{JobFault, NotStarted, Ran};
use muster_proto::v1::signal::Scope;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Invocation, ResourceLimit};
use nix::sys::stat::Mode;

use crate::rig::{AgentRig, LaunchParts, status, wait_until};

crate::tests! {
    Nothing: a_job_inherits_from_its_submitter,
    Nothing: a_job_inherits_nothing_from_the_agent,
    Nothing: a_login_environment_lies_under_the_jobs_own,
    Nothing: output_is_truncated_only_on_the_first_attempt,
    Nothing: a_missing_directory_falls_back_to_tmp,
    Nothing: a_job_that_cannot_start_says_why,
    Nothing: a_cancelled_job_gets_sigterm,
    Nothing: a_job_that_ignores_sigterm_is_killed,
    Nothing: a_superseded_job_is_killed_at_once,
    Nothing: a_job_ends_at_its_time_limit,
    Nothing: over_time_lets_a_job_run_past_its_limit,
    Nothing: a_job_stuck_on_a_fifo_can_be_stopped,
    Nothing: signals_reach_their_scope,
    Nothing: a_signal_spares_what_its_handler_starts,
}

fn a_job_inherits_from_its_submitter() {
    let rig = AgentRig::new();
    fs::write(rig.path("in"), "input\n").unwrap();
    let script = r#"umask; ulimit -n; greet "$1"; cat; echo $SLURM_CONF; echo oops >&2; exit 3"#;
    let mut job = rig.job(1, script);
    job.environment().umask = 0o027;
    job.environment().limits.push(ResourceLimit { name: "NOFILE".into(), soft: Some(99) });
    job.environment().variables.push("BASH_FUNC_greet%%=() { echo hello \"$1\"; }".into());
    job.spec().stdin = "in".into();
    job.spec().stderr = "err-%j".into();
    let invocation = Invocation { arguments: vec!["a  b".into()], ..Invocation::default() };
    job.payload.as_mut().unwrap().invocation = Some(invocation);
    assert_eq!(status(&rig.run(job)), (Ran, 3, 0));
    assert_eq!(rig.read("out"), "0027\n99\nhello a  b\ninput\n/etc/example.conf\n");
    assert_eq!(rig.read("err-1"), "oops\n");
}

fn a_job_inherits_nothing_from_the_agent() {
    let mut rig = AgentRig::idle();
    let mut careless = std::process::Command::new("bash");
    careless.args(["-c", r#"trap '' HUP USR1; exec 7</dev/null; LEAK=1 exec "$@""#, "-"]);
    careless.arg(std::env::current_exe().unwrap());
    rig.start_agent_by(careless);
    rig.run(
        rig.job(1, "echo $LEAK; ls /proc/self/fd; exec grep -E '^Sig(Blk|Ign)' /proc/self/status"),
    );
    // Descriptor 3 is the folder that `ls` reads.
    let expected = "\n0\n1\n2\n3\nSigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n";
    assert_eq!(rig.read("out"), expected);
}

fn a_login_environment_lies_under_the_jobs_own() {
    let rig = AgentRig::new();
    let mut job = rig.job(1, "echo $HOME $LOGNAME >variables");
    job.environment().login = true;
    job.environment().variables.push("LOGNAME=mine".into());
    assert_eq!(status(&rig.run(job)), (Ran, 0, 0));
    let account = nix::unistd::User::from_uid(rig.user.uid.into()).unwrap();
    let home = account.map_or("/".into(), |account| account.dir);
    assert_eq!(rig.read("variables"), format!("{} mine\n", home.display()));
}

fn output_is_truncated_only_on_the_first_attempt() {
    let rig = AgentRig::new();
    fs::write(rig.path("out"), "old\n").unwrap();
    for attempt in 0..2 {
        let mut job = rig.job(1, "echo run $SLURM_RESTART_COUNT");
        job.unit.as_mut().unwrap().attempt = attempt;
        rig.run(job);
    }
    assert_eq!(rig.read("out"), "run\nrun 1\n");
}

fn a_missing_directory_falls_back_to_tmp() {
    let rig = AgentRig::new();
    let mut job = rig.job(1, "pwd");
    job.spec().work_dir = "/no/such".into();
    job.spec().stdout = rig.path("out").display().to_string().into();
    assert_eq!(status(&rig.run(job)), (Ran, 0, 0));
    let line = "couldn't chdir to `/no/such': No such file or directory: going to /tmp instead";
    assert_eq!(rig.read("out"), format!("slurmstepd: error: {line}\n/tmp\n"));
}

fn a_job_that_cannot_start_says_why() {
    let rig = AgentRig::new();
    let mut job = rig.job(1, "true");
    job.spec().stdout = "/dev/null/out".into();
    let outcome = rig.run(job);
    assert_eq!(outcome.kind(), JobFault);
    assert_eq!(outcome.detail, "cannot open /dev/null/out for output: Not a directory");

    let mut job = rig.job(2, "");
    job.payload.as_mut().unwrap().script = "#! /no/such -x\n".into();
    let outcome = rig.run(job);
    assert_eq!(status(&outcome), (JobFault, 2, 0));
    assert_eq!(outcome.detail, "execve(): bad interpreter(/no/such): No such file or directory");
    assert_eq!(rig.read("out"), format!("slurmstepd: error: {}\n", outcome.detail));
}

/// The signal reaches even a job that has stopped itself.
fn a_cancelled_job_gets_sigterm() {
    let rig = AgentRig::new();
    rig.launch(rig.job(1, "echo $$ >pid; kill -STOP $$; exec sleep 600"));
    let stat = format!("/proc/{}/stat", rig.await_file("pid"));
    wait_until("the job to stop itself", || fs::read_to_string(&stat).unwrap().contains(") T "));
    rig.stop(1, Cause::Cancelled);
    assert_eq!(status(&rig.outcome()), (Ran, 0, 15));
    let output = rig.read("out");
    let time = output.strip_prefix("slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT ").unwrap();
    time.strip_suffix(" ***\n").unwrap().parse::<jiff::civil::DateTime>().unwrap();
}

const STUBBORN: &str = "trap 'echo >term' TERM; echo >ready; while :; do sleep 600 & wait; done";

fn a_job_that_ignores_sigterm_is_killed() {
    let rig = AgentRig::new();
    let mut job = rig.job(1, "trap '' TERM; echo >ready; sleep 600");
    job.kill_wait_s = 1;
    rig.launch(job);
    rig.await_file("ready");
    rig.stop(1, Cause::Cancelled);
    assert_eq!(status(&rig.outcome()), (Ran, 0, 9));
}

fn a_superseded_job_is_killed_at_once() {
    let rig = AgentRig::new();
    rig.launch(rig.job(1, STUBBORN));
    rig.await_file("ready");
    rig.stop(1, Cause::Cancelled);
    rig.await_file("term");
    rig.stop(1, Cause::Superseded);
    assert_eq!(status(&rig.outcome()), (Ran, 0, 9));
    assert_eq!(rig.read("out").matches("CANCELLED").count(), 1);
}

fn a_job_ends_at_its_time_limit() {
    let rig = AgentRig::new();
    let mut job = rig.job(1, "exec sleep 600");
    job.spec().time_limit_minutes = Some(0);
    let outcome = rig.run(job);
    assert_eq!((status(&outcome), outcome.timed_out), ((Ran, 0, 15), true));
    let told = " DUE TO TIME LIMIT ***\nslurmstepd: error: Job 1 reached its time limit of 00:00:00 after running for 00:0";
    assert!(rig.read("out").contains(told), "{}", rig.read("out"));
}

fn over_time_lets_a_job_run_past_its_limit() {
    let rig = AgentRig::new();
    let mut job = rig.job(1, "trap 'exit 7' USR1; echo >ready; sleep 600 & wait");
    job.spec().time_limit_minutes = Some(0);
    job.over_time_minutes = 1;
    let unit = job.unit.unwrap();
    rig.launch(job);
    rig.await_file("ready");
    rig.terms(unit, 1, 0, false);
    rig.signal(1, 1, libc::SIGUSR1, Scope::Script);
    let outcome = rig.outcome();
    assert_eq!((status(&outcome), outcome.timed_out), ((Ran, 7, 0), false));
}

fn a_job_stuck_on_a_fifo_can_be_stopped() {
    let rig = AgentRig::new();
    nix::unistd::mkfifo(&rig.path("out"), Mode::S_IRWXU).unwrap();
    rig.launch(rig.job(1, "true"));
    rig.stop(1, Cause::Cancelled);
    assert_eq!(rig.outcome().kind(), NotStarted);
}

fn signals_reach_their_scope() {
    let rig = AgentRig::new();
    let script = r#"
        listen() {
            for name in USR1 USR2; do trap "echo $name >>$1" $name; done
            echo >$1-ready
            while :; do sleep 600 & wait $!; done
        }
        listen child &
        listen script"#;
    rig.launch(rig.job(1, script));
    rig.await_file("child-ready");
    rig.await_file("script-ready");
    rig.signal(1, 1, libc::SIGKILL, Scope::Steps);
    rig.signal(1, 2, libc::SIGUSR1, Scope::Script);
    rig.await_file("script");
    rig.signal(1, 3, libc::SIGUSR2, Scope::Everything);
    wait_until("both signals", || rig.read("script") == "USR1\nUSR2\n");
    assert_eq!(rig.await_file("child"), "USR2");
}

fn a_signal_spares_what_its_handler_starts() {
    let rig = AgentRig::new();
    // Each bystander makes it take longer to list the job's processes.
    let script = r#"
        trap '' USR1
        for _ in {1..100}; do sleep 600 & done
        trap 'sleep 0.02; echo $? >>statuses' USR1
        echo >ready
        while :; do sleep 0.1 & wait $!; done"#;
    rig.launch(rig.job(1, script));
    rig.await_file("ready");
    for serial in 1..=20 {
        rig.signal(1, serial, libc::SIGUSR1, Scope::Everything);
        wait_until("the handler", || rig.read("statuses").lines().count() == serial as usize);
    }
    assert_eq!(rig.read("statuses"), "0\n".repeat(20));
}
