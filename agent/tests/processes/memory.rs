//! Which memory limits a job gets, and what happens when it runs out.

use std::fs;

use muster_proto::v1::outcome::Kind::Ran;
use muster_proto::v1::{Enforcement, Launch};

use crate::rig::{Parts, Rig, status};

crate::tests! {
    Cgroups: only_the_limits_that_a_site_asks_for_are_set,
    Cgroups: a_script_outlives_a_child_that_runs_out_of_memory,
    Cgroups: a_step_that_runs_out_of_memory_leaves_its_job_alone,
    Cgroups: oom_kill_step_comes_from_the_step_the_job_or_the_site,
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
    let rig = Rig::new();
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
    let rig = Rig::new();
    let job = rig.job(1, &format!("{HOG}; sleep 0.1; echo cleaned up"));
    let outcome = rig.run(with_memory(30, Enforcement::default(), job));
    assert_eq!((status(&outcome), outcome.out_of_memory), ((Ran, 0, 0), true));
    assert!(rig.read("out").contains("cleaned up\nslurmstepd: error: Detected "));
}

fn a_step_that_runs_out_of_memory_leaves_its_job_alone() {
    let rig = Rig::new();
    rig.launch(rig.job(1, "until [[ -e go ]]; do sleep 0.01; done"));
    let step = rig.step(0, &[0], &format!("{HOG}; sleep 0.1; echo cleaned up"));
    let (srun, outcome) = rig.run_step(with_memory(30, Enforcement::default(), step));
    assert_eq!((status(&outcome), outcome.out_of_memory), ((Ran, 0, 0), true));
    assert!(srun.text().contains("cleaned up"));
    fs::write(rig.path("go"), "").unwrap();
    assert!(!rig.outcome().out_of_memory);
}

fn oom_kill_step_comes_from_the_step_the_job_or_the_site() {
    let rig = Rig::holding();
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
