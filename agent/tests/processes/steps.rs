//! How a step's tasks start and end, and how they are held in their job.

use std::fs;
use std::os::unix::fs::MetadataExt;

use muster_proto::v1::outcome::Kind::{JobFault, NotStarted, Ran};
use muster_proto::v1::signal::Scope;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{CpuBind, CpuList, Route, cpu_bind, route};

use crate::client::{StepViewer, target};
use crate::rig::{AgentRig, LaunchParts, id, nobody, status, step_id, wait_until};

crate::tests! {
    Nothing: tasks_know_their_place_and_the_highest_code_counts,
    Nothing: a_missing_command_exits_with_2,
    Nothing: each_rank_runs_its_own_program,
    Nothing: files_are_shared_and_labelled,
    Nothing: a_file_that_cannot_be_opened_fails_the_launch,
    Nothing: an_undone_launch_leaves_nothing,
    Nothing: a_step_needs_its_job,
    Nothing: a_step_ends_at_its_own_time_limit,
    Nothing: a_job_ends_its_steps_and_waits_for_them,
    Nothing: the_scripts_signals_spare_its_steps,
    Nothing: live_usage_is_measured,
    Root: tasks_run_as_the_owner_and_own_their_pipes,
    Cgroups: a_step_over_its_memory_spares_its_job,
    Cgroups: tasks_are_bound_or_told_why_not,
}

fn file(pattern: &'static str) -> Option<Route> {
    Some(Route { kind: Some(route::Kind::File(pattern.into())) })
}

fn sorted(text: &str) -> String {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort();
    lines.join("|")
}

fn tasks_know_their_place_and_the_highest_code_counts() {
    for rig in [AgentRig::new(), AgentRig::unprivileged()] {
        let script = "echo $SLURM_PROCID $SLURM_LOCALID $SLURM_GTIDS $SLURM_STEP_ID ${PMI_FD-none}
            exit $SLURM_PROCID";
        let mut step = rig.step(4, &[2, 0], script);
        step.environment().variables.push("PMI_FD=9".into());
        rig.launch(rig.allocation());
        let (srun, outcome) = rig.run_step(step);
        assert_eq!(sorted(&srun.text()), "0 1 2,0 4 none|2 0 2,0 4 none");
        assert_eq!(status(&outcome), (Ran, 2, 0));
        assert_eq!(srun.finished.unwrap().tasks.len(), 2);
        rig.stop(1, Cause::Finished);
        assert_eq!(status(&rig.outcome()), (Ran, 0, 0));
    }
}

fn a_missing_command_exits_with_2() {
    let rig = AgentRig::holding();
    let mut step = rig.step(0, &[0], "");
    *step.arguments() = vec!["no-such".into()];
    let (srun, outcome) = rig.run_step(step);
    assert_eq!(srun.stderr, b"slurmstepd: error: execve(): no-such: No such file or directory\n");
    assert_eq!((status(&outcome), srun.ends[0].0.exit_code), ((Ran, 2, 0), 2));
}

fn each_rank_runs_its_own_program() {
    let rig = AgentRig::holding();
    let mut step = rig.step(0, &[0, 1], "");
    step.tasks().multi_prog = true;
    *step.arguments() = vec!["file".into(), "more".into()];
    step.payload.as_mut().unwrap().script = "0 echo first\n* echo rank %t".into();
    assert_eq!(sorted(&rig.run_step(step).0.text()), "first more|rank 1 more");
}

fn files_are_shared_and_labelled() {
    let rig = AgentRig::holding();
    fs::write(rig.path("node0"), "old\n").unwrap();
    (0..3)
        .for_each(|rank| fs::write(rig.path(&format!("in{rank}")), format!("to {rank}")).unwrap());
    let mut step = rig.step(0, &[0, 1, 2], "cat; echo $SLURM_PROCID >&2; sleep 600 &");
    let tasks = step.tasks();
    tasks.stdin = file("in%t");
    tasks.stdout = file("node%n");
    tasks.stderr = file("%J-%2t");
    tasks.label = true;
    assert_eq!(rig.run_step(step).0.text(), "");
    assert_eq!(sorted(&rig.read("node0")), "0: to 0|1: to 1|2: to 2");
    assert_eq!(rig.read("1.0-02"), "2: 2\n");
}

fn a_file_that_cannot_be_opened_fails_the_launch() {
    let rig = AgentRig::holding();
    fs::write(rig.path("1"), "not a folder").unwrap();
    let mut step = rig.step(0, &[0, 1], "sleep 600");
    step.tasks().stdout = file("%t/out");
    rig.launch(step);
    let outcome = rig.outcome();
    assert_eq!(outcome.kind(), JobFault);
    assert!(outcome.detail.ends_with("/1/out for output: Not a directory"), "{outcome:?}");
}

fn an_undone_launch_leaves_nothing() {
    let rig = AgentRig::holding();
    rig.launch(rig.step(0, &[0], "setsid sleep 600 & echo $! >daemon; wait"));
    rig.await_file("daemon");
    rig.stop_unit(step_id(0), Cause::NodeLost);
    assert_eq!(status(&rig.outcome()), (Ran, 0, 15));
    assert!(!rig.is_alive("daemon"));
    let is_left = |root: &str| fs::exists(format!("{root}/job-1.0/step-0")).unwrap();
    assert!(!rig.read("spool/cgroups").lines().any(is_left));
    assert!(StepViewer::new(&rig, "n1", 0, true).finish().finished.is_none());
}

fn a_step_needs_its_job() {
    let rig = AgentRig::new();
    assert_eq!(rig.run(rig.step(0, &[0], "echo >ran")).kind(), NotStarted);
    rig.run(rig.job(1, "true"));
    assert_eq!(rig.run(rig.step(1, &[0], "echo >ran")).kind(), NotStarted);
    assert!(!rig.path("ran").exists());
}

fn a_step_ends_at_its_own_time_limit() {
    let rig = AgentRig::holding();
    let mut step = rig.step(0, &[0], "exec sleep 600");
    step.step_spec().time_limit_minutes = Some(0);
    step.tasks().stderr = file("err");
    let outcome = rig.run(step);
    assert_eq!((status(&outcome), outcome.timed_out), ((Ran, 0, 15), true));
    assert_eq!(status(&rig.run_step(rig.step(1, &[0], "true")).1), (Ran, 0, 0));
}

fn a_job_ends_its_steps_and_waits_for_them() {
    let task = "trap 'echo saved; exit 3' TERM; echo ready; sleep 600 & wait";
    for (rig, cause) in
        [(AgentRig::new(), Cause::Cancelled), (AgentRig::unprivileged(), Cause::Finished)]
    {
        rig.launch(rig.job(1, "echo >ready; exec sleep 600"));
        rig.await_file("ready");
        rig.launch(rig.step(0, &[0], task));
        let mut srun = StepViewer::new(&rig, "n1", 0, true);
        srun.until_output("ready");
        rig.stop(1, cause);
        let srun = srun.finish();
        assert_eq!(srun.text(), "ready\nsaved\n");
        let is_announced = cause == Cause::Cancelled;
        let line = b"slurmstepd: error: *** STEP 1.0 ON n1 CANCELLED AT ";
        assert_eq!(srun.stderr.starts_with(line), is_announced);
        let mut statuses = [rig.outcome(), rig.outcome()].map(|it| status(&it));
        statuses.sort();
        assert_eq!(statuses, [(Ran, 0, 15), (Ran, 3, 0)]);
        assert_eq!(rig.read("out").contains("CANCELLED"), is_announced);
    }
}

fn the_scripts_signals_spare_its_steps() {
    let listen = |name| {
        format!(
            "for it in USR1 USR2; do trap \"echo $it >>{name}\" $it; done
            echo >{name}-ready; while :; do sleep 600 & wait $!; done"
        )
    };
    let rig = AgentRig::new();
    rig.launch(rig.job(1, &listen("script")));
    rig.launch(rig.step(0, &[0], &listen("task")));
    rig.await_file("script-ready");
    rig.await_file("task-ready");
    rig.signal(1, 1, libc::SIGUSR1, Scope::Everything);
    assert_eq!(rig.await_file("script"), "USR1");
    rig.signal_unit(step_id(0), 1, libc::SIGUSR2, Scope::Steps);
    assert_eq!((rig.await_file("task"), rig.await_file("script")), ("USR2".into(), "USR1".into()));
}

fn live_usage_is_measured() {
    for rig in [AgentRig::new(), AgentRig::unprivileged()] {
        rig.launch(rig.job(1, "echo >ready; exec sleep 600"));
        rig.launch(rig.step(0, &[0, 1], "(head -c 20M /dev/zero; sleep 600) | tail"));
        rig.await_file("ready");
        let measure = |unit| rig.runtime.block_on(rig.client("n1").measure(target(unit)));
        wait_until("the tasks' memory", || {
            measure(step_id(0)).is_ok_and(|it| it.get_ref().memory_bytes >= 40 << 20)
        });
        let [step, script] = [step_id(0), id(1)].map(|unit| measure(unit).unwrap().into_inner());
        assert_eq!((step.tasks, script.tasks), (2, 1));
        assert!(step.usage.unwrap().peak_memory_bytes >= step.memory_bytes);
        assert!(script.memory_bytes < 20 << 20, "{script:?}");
    }
}

fn tasks_run_as_the_owner_and_own_their_pipes() {
    let rig = AgentRig::holding();
    let mut step = rig.step(0, &[0], "id -u >/dev/stdout; ls /proc/self/fd");
    step.owner = Some(nobody());
    step.tasks().stderr = file("err");
    assert_eq!(rig.run_step(step).0.text(), "65534\n0\n1\n2\n3\n");
    assert_eq!(fs::metadata(rig.path("err")).unwrap().uid(), nobody().uid);
}

/// The first step exceeds its own limit, and the second exceeds the job's.
fn a_step_over_its_memory_spares_its_job() {
    let rig = AgentRig::new();
    let mut job = rig.job(1, "until [[ -e go ]]; do read -t 0.01 <> <(:); done; exit 7");
    job.share().memory_mib = 80;
    rig.launch(job);
    for (number, mib) in [(0, 30), (1, 0)] {
        let mut step = rig.step(number, &[0], "head -c 200M /dev/zero | tail; sleep 600");
        step.step_share().memory_mib = mib;
        step.tasks().oom_kills_step = Some(true);
        let (srun, outcome) = rig.run_step(step);
        assert!(outcome.out_of_memory && srun.ends[0].0.out_of_memory);
        assert!(String::from_utf8_lossy(&srun.stderr).contains(&format!("in StepId=1.{number}.")));
    }
    fs::write(rig.path("go"), "").unwrap();
    let outcome = rig.outcome();
    assert_eq!((status(&outcome), outcome.out_of_memory), ((Ran, 7, 0), false));
}

fn tasks_are_bound_or_told_why_not() {
    let bound = |rig: &AgentRig, number, kind: cpu_bind::Kind| {
        let mut step = rig.step(number, &[0], "true");
        let lists = vec![CpuList { cpus: vec![9999] }];
        step.tasks().cpu_bind =
            Some(CpuBind { kind: kind.into(), lists, verbose: true, is_default: false });
        step
    };
    let said = |rig: &AgentRig, step| String::from_utf8(rig.run_step(step).0.stderr).unwrap();
    let rig = AgentRig::holding();
    assert!(
        said(&rig, bound(&rig, 0, cpu_bind::Kind::Rank)).starts_with("cpu-bind=RANK - n1, task  0")
    );
    assert!(rig.run(bound(&rig, 1, cpu_bind::Kind::Map)).detail.starts_with("CPU binding outside"));

    let rig = AgentRig::unprivileged();
    rig.launch(rig.allocation());
    assert!(said(&rig, bound(&rig, 0, cpu_bind::Kind::Rank)).contains("has no effect on n1"));
}
