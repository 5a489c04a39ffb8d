//! Which memory limits a job gets, what happens when it runs out, and how its use is measured.

use std::fs;

use muster_proto::v1::outcome::Kind::Ran;
use muster_proto::v1::{Enforcement, Launch};

use crate::client::target;
use crate::rig::{AgentRig, LaunchParts, status, step_id, wait_until};

crate::tests! {
    Cgroups: only_the_limits_that_a_site_asks_for_are_set,
    Cgroups: a_script_outlives_a_child_that_runs_out_of_memory,
    Cgroups: a_step_that_runs_out_of_memory_leaves_its_job_alone,
    Cgroups: oom_kill_step_comes_from_the_step_the_job_or_the_site,
    Nothing: each_task_has_a_peak_summed_over_its_processes,
    Nothing: a_short_task_has_a_peak,
    Nothing: a_scratch_file_is_in_no_peak,
}

const HOG: &str = "head -c 100M /dev/zero | tail >/dev/null";

fn with_memory(mib: u64, rules: Enforcement, mut launch: Launch) -> Launch {
    launch.site().node.as_mut().unwrap().memory_mib = 1000;
    launch.site().enforcement = Some(rules);
    launch.share().memory_mib = mib;
    if launch.step.is_some() {
        launch.step_share().memory_mib = mib;
    }
    launch
}

fn only_the_limits_that_a_site_asks_for_are_set() {
    let rig = AgentRig::new();
    let strict = Enforcement::default();
    let mut undeclared = with_memory(1, strict, rig.job(1, HOG));
    undeclared.site().node.as_mut().unwrap().memory_mib = 1;
    assert!(!rig.run(undeclared).out_of_memory);

    let cases = [
        (Enforcement { ignores_ram: true, ignores_swap: true, ..strict }, false),
        (Enforcement { ram_millionths: Some(5_000_000), ..strict }, false),
        (Enforcement { min_ram_mib: 200, ..strict }, false),
        (Enforcement { ignores_ram: true, swap_millionths: 4_000_000, ..strict }, false),
        (Enforcement { ignores_ram: true, ..strict }, true),
    ];
    for ((rules, runs_out), id) in cases.into_iter().zip(2..) {
        let outcome = rig.run(with_memory(40, rules, rig.job(id, HOG)));
        assert_eq!((outcome.kind(), outcome.out_of_memory), (Ran, runs_out), "{rules:?}");
    }

    let unpinned = Enforcement { ignores_cpus: true, ..strict };
    rig.run(with_memory(40, unpinned, rig.job(9, "grep Cpus_allowed_list /proc/self/status")));
    assert!(rig.read("out").starts_with("Cpus_allowed_list"));
    assert!(fs::read_to_string("/proc/self/status").unwrap().contains(&rig.read("out")));
}

fn a_script_outlives_a_child_that_runs_out_of_memory() {
    let rig = AgentRig::new();
    let job = rig.job(1, &format!("{HOG}; sleep 0.1; echo cleaned up"));
    let outcome = rig.run(with_memory(30, Enforcement::default(), job));
    assert_eq!((status(&outcome), outcome.out_of_memory), ((Ran, 0, 0), true));
    assert!(rig.read("out").contains("cleaned up\nslurmstepd: error: Detected "));
}

fn a_step_that_runs_out_of_memory_leaves_its_job_alone() {
    let rig = AgentRig::new();
    rig.launch(rig.job(1, "until [[ -e go ]]; do sleep 0.01; done"));
    let step = rig.step(0, &[0], &format!("{HOG}; sleep 0.1; echo cleaned up"));
    let (srun, outcome) = rig.run_step(with_memory(30, Enforcement::default(), step));
    assert_eq!((status(&outcome), outcome.out_of_memory), ((Ran, 0, 0), true));
    assert!(srun.text().contains("cleaned up"));
    fs::write(rig.path("go"), "").unwrap();
    assert!(!rig.outcome().out_of_memory);
}

fn oom_kill_step_comes_from_the_step_the_job_or_the_site() {
    let rig = AgentRig::holding();
    let cases = [
        (true, None, None, true),
        (true, Some(false), None, false),
        (false, Some(true), None, true),
        (true, Some(true), Some(false), false),
    ];
    for ((oom_kills_step, of_job, of_step, is_killed), id) in cases.into_iter().zip(0..) {
        let script = format!("{HOG}; sleep {}", if is_killed { 600.0 } else { 0.1 });
        let rules = Enforcement { oom_kills_step, ..Enforcement::default() };
        let mut step = with_memory(30, rules, rig.step(id, &[0], &script));
        step.spec().oom_kills_step = of_job;
        step.tasks().oom_kills_step = of_step;
        let (_, outcome) = rig.run_step(step);
        assert_eq!((outcome.out_of_memory, outcome.signal == 9), (true, is_killed), "case {id}");
    }
}

fn each_task_has_a_peak_summed_over_its_processes() {
    // Rank 4 has one process of 20 MiB and rank 5 has three, of which one has lost its parent.
    let script = "hold() { (head -c 20M /dev/zero; sleep 600) | tail; }
        hold & ((SLURM_PROCID == 5)) && { hold & (hold &); }
        until [[ -e go ]]; do sleep 0.05; done";
    for rig in [AgentRig::new(), AgentRig::unprivileged()] {
        rig.launch(rig.allocation());
        let step = rig.step(0, &[4, 5], script);
        let srun = crate::client::StepViewer::new(&rig, "n1", 0, true);
        rig.launch(step);
        wait_until("the tasks' memory", || {
            let live = rig.runtime.block_on(rig.client("n1").measure(target(step_id(0))));
            let resident = live.ok().and_then(|live| live.into_inner().usage?.resident);
            resident
                .is_some_and(|resident| resident.max_rank == 5 && resident.total_bytes >= 80 << 20)
        });
        fs::write(rig.path("go"), "").unwrap();
        srun.finish();
        let usage = rig.outcome().usage.unwrap();
        let resident = usage.resident.unwrap();
        assert_eq!((resident.max_rank, resident.tasks), (5, 2));
        assert!((55 << 20..78 << 20).contains(&resident.max_bytes), "{usage:?}");
        assert!((75 << 20..120 << 20).contains(&usage.peak_memory_bytes), "{usage:?}");
    }
}

fn a_short_task_has_a_peak() {
    for rig in [AgentRig::new(), AgentRig::unprivileged()] {
        let job = rig.job(1, "exec dd if=/dev/zero of=/dev/null bs=50M count=1");
        let resident = rig.run(job).usage.unwrap().resident.unwrap();
        assert!((48 << 20..70 << 20).contains(&resident.max_bytes), "{resident:?}");
    }
}

fn a_scratch_file_is_in_no_peak() {
    // The temporary folder may be a tmpfs, whose files are memory.
    let disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let rig = AgentRig::new();
    let script = format!("cd {:?}; head -c 100M /dev/zero >file && rm file", disk.path());
    let outcome = rig.run(rig.job(1, &script));
    assert_eq!(status(&outcome), (Ran, 0, 0));
    let usage = outcome.usage.unwrap();
    assert!(usage.resident.unwrap().max_bytes.max(usage.peak_memory_bytes) < 30 << 20, "{usage:?}");
}
