//! What changes under a running job: its time limit, and whether it is suspended.

use std::fs;

use muster_proto::v1::outcome::Kind::Ran;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{ArrayTask, Counted, Launch};
use nix::sys::signal::Signal;

use crate::client::StepViewer;
use crate::rig::{AgentRig, LaunchParts, UNLIMITED, id, status, step_id, wait_until};

crate::tests! {
    Nothing: a_task_of_an_array_knows_which_it_is,
    Nothing: a_requeue_and_the_end_of_a_reservation_are_announced,
    Nothing: a_preempted_job_is_told_which_job_displaced_it,
    Nothing: the_latest_time_limit_stands_across_a_restart,
    Nothing: suspension_stops_processes_that_fork_meanwhile,
    Nothing: a_suspended_job_is_let_run_to_end,
    Nothing: a_step_is_suspended_and_keeps_its_own_limit,
    Nothing: a_suspended_step_is_not_taken_for_abandoned,
}

/// The states of the live processes in the session of the one whose pid is in `file`.
fn states(rig: &AgentRig, file: &str) -> String {
    let session = rig.await_file(file);
    let stats = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path().join("stat"));
    let state = |stat: String| {
        let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split(' '));
        (fields[3] == session && fields[0] != "Z").then(|| fields[0].to_owned())
    };
    stats.filter_map(|path| state(fs::read_to_string(path).ok()?)).collect()
}

fn await_suspension(rig: &AgentRig, file: &str) {
    wait_until("all to stop", || {
        let states = states(rig, file);
        !states.is_empty() && states.chars().all(|state| state == 'T')
    });
}

fn a_task_of_an_array_knows_which_it_is() {
    let rig = AgentRig::new();
    let show = "printenv SLURM_ARRAY_{JOB_ID,TASK_{ID,COUNT,MIN,MAX,STEP}} \
        SLURM_JOB_{RESERVATION,DEPENDENCY,LICENSES} | xargs";
    let mut launches = [rig.job(1, &format!("{show}; exec sleep 600")), rig.step(0, &[0], show)];
    for launch in &mut launches {
        launch.task = Some(ArrayTask { array: 9, index: 4, count: 3, min: 2, max: 6, step: 2 });
        let spec = launch.spec();
        spec.stdout = "".into();
        spec.reservation = "r".into();
        spec.dependency = "after:8".into();
        spec.licenses = vec![Counted { name: "cad".into(), count: 2, ..Counted::default() }];
    }
    let [job, step] = launches;
    rig.launch(job);
    assert_eq!(rig.await_file("slurm-9_4.out"), "9 4 3 2 6 2 r after:8 cad:2");
    assert_eq!(rig.run_step(step).0.text(), rig.read("slurm-9_4.out"));
}

fn a_requeue_and_the_end_of_a_reservation_are_announced() {
    let rig = AgentRig::new();
    let over = "TIME LIMIT ***\nslurmstepd: error: Job 2 reached the end of its reservation after";
    for (job, cause, why) in
        [(1, Cause::Requeued, "JOB REQUEUE ***\n"), (2, Cause::ReservationEnded, over)]
    {
        rig.launch(rig.job(job, &format!("echo >ready{job}; exec sleep 600")));
        rig.await_file(&format!("ready{job}"));
        rig.stop(job, cause);
        assert_eq!(rig.outcome().timed_out, cause == Cause::ReservationEnded);
        assert!(rig.read("out").contains(&format!(" DUE TO {why}")), "{}", rig.read("out"));
    }
}

fn a_preempted_job_is_told_which_job_displaced_it() {
    let rig = AgentRig::new();
    rig.launch(rig.job(1, "trap 'echo saved; exit' TERM; echo >ready; sleep 600 & wait"));
    rig.await_file("ready");
    rig.preempt(1, 7);
    rig.outcome();
    let told = " DUE TO PREEMPTION ***\nsaved\nslurmstepd: error: Job 1 was preempted by job 7 after running for 00:0";
    assert!(rig.read("out").contains(told), "{}", rig.read("out"));
}

fn the_latest_time_limit_stands_across_a_restart() {
    let mut rig = AgentRig::new();
    let script = "trap 'echo >heard' USR1; echo $$ >pid; while :; do sleep 600 & wait; done";
    rig.launch(rig.job(1, script));
    rig.await_file("pid");
    rig.terms(id(1), 2, UNLIMITED, true);
    await_suspension(&rig, "pid");
    rig.kill_agent();
    rig.start_agent();
    rig.terms(id(1), 1, 0, false);
    rig.terms(id(1), 3, 600, false);
    rig.signal(1, 1, Signal::SIGUSR1 as i32, muster_proto::v1::signal::Scope::Script);
    rig.await_file("heard");
    assert_eq!(rig.read("out"), "");

    rig.terms(id(1), 4, 0, false);
    assert!(rig.outcome().timed_out);
}

fn suspension_stops_processes_that_fork_meanwhile() {
    let script =
        "echo $$ >pid; for i in 1 2 3; do until [[ -e go ]]; do (/bin/true; :); done & done; wait";
    for rig in [AgentRig::new(), AgentRig::unprivileged()] {
        rig.launch(rig.job(1, script));
        rig.await_file("pid");
        for serial in [1, 3, 5] {
            rig.terms(id(1), serial, UNLIMITED, true);
            await_suspension(&rig, "pid");
            rig.terms(id(1), serial + 1, UNLIMITED, false);
            wait_until("all to go on", || !states(&rig, "pid").contains('T'));
        }
        fs::write(rig.path("go"), "").unwrap();
        assert_eq!(status(&rig.outcome()), (Ran, 0, 0));
    }
}

fn a_suspended_job_is_let_run_to_end() {
    let rig = AgentRig::new();
    rig.launch(rig.job(1, "trap 'sleep 0.1; exit 3' TERM; echo $$ >pid; sleep 600 & wait"));
    rig.await_file("pid");
    rig.terms(id(1), 1, UNLIMITED, true);
    await_suspension(&rig, "pid");
    rig.stop(1, Cause::Cancelled);
    rig.terms(id(1), 2, UNLIMITED, true);
    assert_eq!(status(&rig.outcome()), (Ran, 3, 0));

    // These terms arrive right after the launch.
    rig.launch(rig.job(2, "exec sleep 600"));
    rig.terms(id(2), 1, 0, true);
    assert!(rig.outcome().timed_out);
}

fn a_step_is_suspended_and_keeps_its_own_limit() {
    let rig = AgentRig::holding();
    rig.launch(rig.step(0, &[0], "echo $$ >pid; echo ready; read line; echo $line"));
    let mut srun = StepViewer::new(&rig, "n1", 0, true);
    srun.until_output("ready");
    rig.terms(step_id(0), 1, 0, true);
    await_suspension(&rig, "pid");
    rig.terms(step_id(0), 2, 0, false);
    srun.input(b"on\n");
    assert_eq!(srun.finish().text(), "ready\non\n");
    assert_eq!(status(&rig.outcome()), (Ran, 0, 0));
}

fn a_suspended_step_is_not_taken_for_abandoned() {
    let rig = AgentRig::holding();
    let unattended = |id| Launch { inactive_limit_s: 1, ..rig.step(id, &[0], "exec sleep 600") };
    rig.launch(unattended(0));
    rig.terms(step_id(0), 1, UNLIMITED, true);
    for later in [1, 2] {
        rig.run(unattended(later));
    }
    rig.terms(step_id(0), 2, UNLIMITED, false);
    assert_eq!(rig.ended().unit, Some(step_id(0)));
}
