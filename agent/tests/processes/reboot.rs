//! Jobs on a machine that is shut down in order.

use std::process::Command;

use muster_proto::v1::outcome::Kind::{Lost, Ran};
use muster_proto::v1::stop::Cause;
use nix::sys::signal::Signal;

use crate::hooks::{around, with};
use crate::recovery::signal;
use crate::rig::{AgentRig, status, wait_until};

crate::tests! {
    Nothing: stopping_for_a_shutdown_loses_what_runs_and_keeps_what_has_ended,
    Nothing: sigterm_to_a_supervisor_lets_its_job_save_and_loses_it,
    Nothing: a_job_that_gets_sigterm_before_its_supervisor_is_lost,
    Nothing: a_job_that_terminates_itself_keeps_its_result,
    Nothing: a_shutdown_during_a_prolog_or_epilog_is_no_fault_of_the_node,
    Nothing: a_shutdown_changes_nothing_for_a_job_that_is_ending,
}

const WAITER: &str = "echo $PPID >supervisor; echo $$ >script; while :; do sleep 0.01; done";

fn terminate(rig: &AgentRig, file: &str) {
    signal(rig.await_file(file).parse().unwrap(), Signal::SIGTERM);
}

fn stopping_for_a_shutdown_loses_what_runs_and_keeps_what_has_ended() {
    let mut rig = AgentRig::new();
    rig.launch(rig.job(1, &format!("trap 'echo >saved; exit 0' TERM; {WAITER}")));
    rig.launch(rig.step(0, &[0], "echo >task; exec sleep 600"));
    rig.launch(with(&around(&rig, "", "echo >epilog-ran"), rig.job(2, "echo >second; sleep 600")));
    rig.run(rig.job(3, "exit 3"));
    for file in ["script", "task", "second"] {
        rig.await_file(file);
    }
    rig.kill_agent();
    let mut stopper = rig.agent_command(Command::new("/proc/self/exe"));
    assert!(stopper.env("STOPS_JOBS", "1").status().unwrap().success());
    assert!(rig.path("saved").exists() && rig.path("epilog-ran").exists());
    let ends = rig.start_agent().ended.into_iter().map(|it| status(&it.outcome.unwrap()));
    assert_eq!(Vec::from_iter(ends), [(Lost, 0, 15), (Lost, 0, 15), (Lost, 0, 15), (Ran, 3, 0)]);
}

fn sigterm_to_a_supervisor_lets_its_job_save_and_loses_it() {
    let rig = AgentRig::new();
    rig.launch(rig.job(1, &format!("trap 'echo >saved; exit 0' TERM; {WAITER}")));
    rig.launch(rig.step(0, &[0], "echo >task; exec sleep 600"));
    rig.await_file("task");
    rig.await_file("script");
    terminate(&rig, "supervisor");
    assert_eq!([rig.outcome().kind(), rig.outcome().kind()], [Lost, Lost]);
    assert!(rig.path("saved").exists() && rig.read("out").contains("DUE TO NODE SHUTDOWN"));
}

fn a_job_that_gets_sigterm_before_its_supervisor_is_lost() {
    for trap in ["", "trap 'exit 0' TERM;"] {
        let mut rig = AgentRig::new();
        rig.launch(rig.job(1, &format!("{trap} {WAITER}")));
        rig.await_file("script");
        rig.kill_agent();
        terminate(&rig, "script");
        wait_until("the script's end", || !rig.is_alive("script"));
        terminate(&rig, "supervisor");
        let hello = rig.start_agent();
        assert_eq!(rig.outcome_after(hello).kind(), Lost, "{trap}");
    }
}

fn a_job_that_terminates_itself_keeps_its_result() {
    let rig = AgentRig::new();
    assert_eq!(status(&rig.run(rig.job(1, "kill $$"))), (Ran, 0, 15));
    assert_eq!(status(&rig.run(rig.job(2, "trap 'exit 0' TERM; kill $$; exit 1"))), (Ran, 0, 0));
}

fn a_shutdown_during_a_prolog_or_epilog_is_no_fault_of_the_node() {
    let hang = "cut -d' ' -f4 /proc/$PPID/stat >supervisor; echo $$ >hook; exec sleep 600";
    for (prolog, epilog, kind) in [(hang, "", Lost), ("", hang, Ran)] {
        let mut rig = AgentRig::new();
        rig.launch(with(&around(&rig, prolog, epilog), rig.job(1, "true")));
        rig.await_file("hook");
        rig.kill_agent();
        terminate(&rig, "hook");
        terminate(&rig, "supervisor");
        let hello = rig.start_agent();
        let outcome = rig.outcome_after(hello);
        assert_eq!((outcome.kind(), outcome.epilog_failed), (kind, false));
    }
}

fn a_shutdown_changes_nothing_for_a_job_that_is_ending() {
    let rig = AgentRig::new();
    let trap = "trap 'echo >told; until [[ -e go ]]; do sleep 0.01; done; exit 3' TERM";
    rig.launch(rig.job(1, &format!("{trap}; {WAITER}")));
    rig.await_file("script");
    rig.stop(1, Cause::Cancelled);
    rig.await_file("told");
    terminate(&rig, "supervisor");
    std::fs::write(rig.path("go"), "").unwrap();
    assert_eq!(status(&rig.outcome()), (Ran, 3, 0));
}
