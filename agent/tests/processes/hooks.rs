//! A site's programs: before and after jobs and tasks, and the health check.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use muster_proto::v1::outcome::Kind::{Lost, NotStarted, PrologFailed, Ran};
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Hooks, Launch};
use nix::sys::signal::Signal;

use crate::client::StepViewer;
use crate::recovery::signal;
use crate::rig::{AgentRig, LaunchParts, nobody, status, step_id, wait_until};

crate::tests! {
    Nothing: hooks_surround_a_job_and_get_none_of_its_environment,
    Nothing: a_prolog_that_fails_or_hangs_keeps_the_job_from_starting,
    Nothing: a_job_can_be_cancelled_in_its_prolog,
    Nothing: several_lines_run_in_order_if_each_has_a_match,
    Nothing: steps_wait_for_the_prolog,
    Nothing: hooks_outlive_their_agent,
    Nothing: the_epilog_follows_a_supervisor_that_was_killed,
    Nothing: serial_hooks_take_turns,
    Cgroups: run_in_job_puts_hooks_in_the_jobs_cgroup,
    Nothing: a_prologs_daemon_is_not_the_jobs,
    Nothing: a_task_prolog_exports_unsets_prints_and_fails,
    Root: task_hooks_run_as_the_owner_around_each_task,
    Nothing: the_health_check_is_repeated,
}

/// Writes a program that runs in the rig's folder, and returns its path.
fn program(rig: &AgentRig, name: &str, script: &str) -> String {
    let text = format!("#!/bin/bash\ncd '{}'\n{script}\n", rig.path("").display());
    fs::write(rig.path(name), text).unwrap();
    fs::set_permissions(rig.path(name), Permissions::from_mode(0o755)).unwrap();
    rig.path(name).display().to_string()
}

pub fn with(hooks: &Hooks, mut launch: Launch) -> Launch {
    launch.site().hooks = Some(hooks.clone());
    launch
}

pub fn around(rig: &AgentRig, prolog: &str, epilog: &str) -> Hooks {
    let prolog = program(rig, "prolog", prolog);
    let epilog = program(rig, "epilog", epilog);
    Hooks { prolog, epilog, ..Hooks::default() }
}

fn wait_at(gate: &str) -> String {
    format!("echo $$ >at-{gate}; until [[ -e {gate} ]]; do sleep 0.01; done")
}

fn hooks_surround_a_job_and_get_none_of_its_environment() {
    let rig = AgentRig::new();
    let note = "echo ${0##*/} $SLURM_SCRIPT_CONTEXT $SLURM_JOB_ID $SLURMD_NODENAME $SLURM_CONF \
        $SLURM_JOB_EXIT_CODE $SLURM_JOB_EXIT_CODE2 $SECRET $SLURM_JOB_COMMENT >>log";
    let epilog = format!("{note}; [[ -e /proc/$(<left) ]] && echo alive >>log; exit 1");
    let mut hooks = around(&rig, note, &epilog);
    program(&rig, "prolog2", note);
    hooks.prolog.push('*');
    let mut job = with(&hooks, rig.job(1, "sleep 600 & echo $! >left; echo job >>log; exit 3"));
    job.environment().variables.extend(["SECRET=x".into(), "SLURM_JOB_COMMENT=y".into()]);
    job.spec().comment = "a\0b".into();
    let outcome = rig.run(job);
    assert_eq!((status(&outcome), outcome.epilog_failed), ((Ran, 3, 0), true));
    let expected = "prolog2 prolog_slurmd 1 n1 /etc/example.conf\n\
        prolog prolog_slurmd 1 n1 /etc/example.conf\njob\n\
        epilog epilog_slurmd 1 n1 /etc/example.conf 768 3:0\n";
    assert_eq!(rig.read("log"), expected);
}

fn a_prolog_that_fails_or_hangs_keeps_the_job_from_starting() {
    let rig = AgentRig::new();
    let mut hooks = around(&rig, "exit 4", "echo $SLURM_JOB_ID >>log");
    let failure = |hooks: &Hooks, job| {
        let outcome = rig.run(with(hooks, rig.job(job, "true")));
        assert_eq!((outcome.kind(), rig.path("out").exists()), (PrologFailed, false));
        outcome.detail
    };
    assert_eq!(failure(&hooks, 1), format!("Prolog {} failed with exit status: 4", hooks.prolog));
    hooks.prolog.push_str("-missing");
    assert!(failure(&hooks, 2).ends_with("cannot be run: No such file or directory"));
    assert_eq!(rig.read("log"), "1\n2\n");
    let hang = "exec sleep 600";
    assert_eq!(failure(&Hooks { timeout_s: 1, ..around(&rig, hang, hang) }, 3), "Prolog timed out");

    let hooks = Hooks { timeout_s: 1, prolog: String::new(), ..hooks };
    let outcome = rig.run(with(&hooks, rig.job(4, "true")));
    assert_eq!((status(&outcome), outcome.epilog_failed), ((Ran, 0, 0), true));
}

fn a_job_can_be_cancelled_in_its_prolog() {
    let rig = AgentRig::new();
    let prolog = format!("trap '' TERM; {}", wait_at("never"));
    rig.launch(with(&around(&rig, &prolog, "echo >after"), rig.job(1, "true")));
    rig.await_file("at-never");
    rig.stop(1, Cause::Cancelled);
    let outcome = rig.outcome();
    assert_eq!((outcome.kind(), outcome.epilog_failed), (NotStarted, false));
    assert!(!rig.is_alive("at-never") && rig.path("after").exists() && !rig.path("out").exists());
}

fn several_lines_run_in_order_if_each_has_a_match() {
    let rig = AgentRig::new();
    let [a, _, _, z] =
        ["a", "b1", "b2", "z"].map(|name| program(&rig, name, "echo ${0##*/} >>log"));
    let mut hooks = Hooks {
        prolog: a.clone(),
        more_prologs: vec![rig.path("b*").display().to_string(), z.clone()],
        epilog: z,
        more_epilogs: vec![a],
        ..Hooks::default()
    };
    rig.run(with(&hooks, rig.job(1, "echo job >>log")));
    assert_eq!(rig.read("log"), "a\nb2\nb1\nz\njob\nz\na\n");

    fs::remove_file(rig.path("log")).unwrap();
    hooks.more_prologs.push(rig.path("none*").display().to_string());
    assert_eq!(rig.run(with(&hooks, rig.job(2, "true"))).kind(), PrologFailed);
    assert_eq!(rig.read("log"), "z\na\n");
}

fn steps_wait_for_the_prolog() {
    let rig = AgentRig::new();
    let hooks = around(&rig, &format!("{}; echo prepared >file", wait_at("go")), "");
    rig.launch(with(&hooks, rig.allocation()));
    rig.launch(with(&hooks, rig.step(0, &[0], "cat file")));
    rig.launch(with(&hooks, rig.step(1, &[0], "echo >ran")));
    wait_until("the steps", || {
        [0, 1].iter().all(|step| rig.path(&format!("spool/1.0.{step}/slurm_script")).exists())
    });
    rig.stop_unit(step_id(1), Cause::Cancelled);
    assert_eq!(rig.outcome().kind(), NotStarted);
    fs::write(rig.path("go"), "").unwrap();
    assert_eq!(StepViewer::new(&rig, "n1", 0, true).finish().text(), "prepared\n");
    assert!(!rig.path("ran").exists());
}

fn hooks_outlive_their_agent() {
    let mut rig = AgentRig::new();
    rig.launch(with(&around(&rig, &wait_at("first"), &wait_at("last")), rig.job(1, "exit 7")));
    for gate in ["first", "last"] {
        rig.await_file(&format!("at-{gate}"));
        rig.kill_agent();
        assert_eq!(rig.start_agent().running.len(), 1);
        fs::write(rig.path(gate), "").unwrap();
    }
    let outcome = rig.outcome();
    assert_eq!((status(&outcome), outcome.epilog_failed), ((Ran, 7, 0), false));
}

fn the_epilog_follows_a_supervisor_that_was_killed() {
    for (has_agent, has_script, status) in [(true, true, 0), (false, true, 1), (true, false, 1)] {
        let mut rig = AgentRig::new();
        let prolog = "cut -d' ' -f4 /proc/$PPID/stat >supervisor";
        let hooks = around(&rig, prolog, &format!("echo $SLURM_JOB_ID >>log; exit {status}"));
        let job = if has_script { rig.job(1, "exec sleep 600") } else { rig.allocation() };
        rig.launch(with(&hooks, job));
        let supervisor = rig.await_file("supervisor").parse().unwrap();
        if !has_agent {
            rig.kill_agent();
        }
        signal(supervisor, Signal::SIGKILL);
        let hello = if has_agent { Default::default() } else { rig.start_agent() };
        let outcome = rig.outcome_after(hello);
        assert_eq!((outcome.kind(), outcome.epilog_failed), (Lost, status != 0));
        assert_eq!(rig.read("log"), "1\n");
    }
}

fn serial_hooks_take_turns() {
    let rig = AgentRig::new();
    let hook = "mkdir turn && sleep 0.05 && rmdir turn";
    let hooks = Hooks { is_serial: true, timeout_s: 60, ..around(&rig, hook, hook) };
    (1..=6).for_each(|job| rig.launch(with(&hooks, rig.job(job, "true"))));
    for outcome in (1..=6).map(|_| rig.outcome()) {
        assert_eq!((status(&outcome), outcome.epilog_failed), ((Ran, 0, 0), false));
    }

    // A hook that hangs times out. A hook that waited as long for its turn does not.
    let prolog = "((SLURM_JOB_ID > 7)) || { echo >hangs; exec sleep 600; }";
    let hooks = Hooks { is_serial: true, timeout_s: 3, ..around(&rig, prolog, "") };
    rig.launch(with(&hooks, rig.job(7, "true")));
    rig.await_file("hangs");
    rig.launch(with(&hooks, rig.job(8, "true")));
    let mut kinds = [rig.outcome().kind(), rig.outcome().kind()];
    kinds.sort();
    assert_eq!(kinds, [Ran, PrologFailed]);
}

fn run_in_job_puts_hooks_in_the_jobs_cgroup() {
    let rig = AgentRig::new();
    let note = "grep -q /job-$SLURM_JOB_ID.0/ /proc/self/cgroup; echo $? >>log";
    let hooks = around(&rig, note, note);
    rig.run(with(&hooks, rig.job(1, "true")));
    assert_eq!(rig.read("log"), "1\n1\n");

    let prolog = format!("{note}; sleep 600 & echo $! >daemon");
    let hooks = Hooks { runs_in_job: true, ..around(&rig, &prolog, note) };
    let outcome = rig.run(with(&hooks, rig.job(2, "kill -0 $(<daemon)")));
    assert_eq!((status(&outcome), outcome.unkillable), ((Ran, 0, 0), false));
    assert_eq!((rig.read("log"), rig.is_alive("daemon")), ("1\n1\n0\n0\n".into(), false));
}

fn a_prologs_daemon_is_not_the_jobs() {
    for rig in [AgentRig::new(), AgentRig::unprivileged()] {
        let daemon = "for ((i = 0; i < 600; i++)); do [[ -e prolog ]] || exit; sleep 0.1; done";
        let hooks = around(&rig, &format!("({daemon}) & echo $! >daemon"), "");
        assert_eq!(status(&rig.run(with(&hooks, rig.job(1, "sleep 600 &")))), (Ran, 0, 0));
        assert!(rig.is_alive("daemon"));
    }
}

fn a_task_prolog_exports_unsets_prints_and_fails() {
    let rig = AgentRig::new();
    let script = "echo export NEW=$OLD $SLURM_JOB_ID; echo unset OLD; echo print hello; echo noise
        ((SLURM_JOB_ID == 1))";
    let hooks = Hooks { task_prolog: program(&rig, "before", script), ..Hooks::default() };
    let run = |job| {
        let mut job = with(&hooks, rig.job(job, "echo $NEW ${OLD-gone}"));
        job.environment().variables.push("OLD=a".into());
        (status(&rig.run(job)), rig.read("out"))
    };
    assert_eq!(run(1), ((Ran, 0, 0), "hello\na 1 gone\n".into()));
    let line =
        format!("slurmstepd: error: TaskProlog {} failed with exit status: 1\n", hooks.task_prolog);
    assert_eq!(run(2), ((Ran, 1, 0), line));
}

fn task_hooks_run_as_the_owner_around_each_task() {
    let rig = AgentRig::new();
    let note =
        "echo $SLURM_SCRIPT_CONTEXT $UID $SLURM_TASK_PID >>log${SLURM_STEP_ID+.$SLURM_PROCID}";
    let hook = program(&rig, "hook", note);
    let hooks = Hooks { task_prolog: hook.clone(), task_epilog: hook, ..Hooks::default() };
    let owned = |launch| Launch { owner: Some(nobody()), ..with(&hooks, launch) };
    rig.launch(owned(rig.job(1, &format!("{note}; echo >ready; exec sleep 600"))));
    rig.await_file("ready");
    rig.run_step(owned(rig.step(0, &[0, 1], note)));
    rig.signal(1, 1, 9, muster_proto::v1::signal::Scope::Everything);
    assert_eq!(status(&rig.outcome()), (Ran, 0, 9));
    for log in ["log", "log.0", "log.1"].map(|name| rig.read(name)) {
        let task = log.lines().nth(1).unwrap();
        assert!(task.starts_with("65534 "), "{log}");
        assert_eq!(log, format!("prolog_task {task}\n{task}\nepilog_task {task}\n"));
    }
}

fn the_health_check_is_repeated() {
    let mut rig = AgentRig::idle();
    let health_check = program(&rig, "check", "echo $SLURMD_NODENAME $SLURM_CONF >>log; exit 1");
    let hooks = Hooks { health_check, health_check_interval_s: 1, ..Hooks::default() };
    *rig.controllers[0].site.lock().unwrap() = with(&hooks, rig.allocation()).site;
    rig.start_agent();
    wait_until("two checks", || rig.read("log").starts_with(&"n1 /etc/example.conf\n".repeat(2)));
    assert_eq!(rig.troubles().try_recv().ok(), None);
}
