//! Tests of the reports on made-up jobs.

use muster_proto::v1::JobState::{Cancelled, Completed, Failed, NodeFail, OutOfMemory, Timeout};
use muster_proto::v1::{
    Answer, GpuUsage, JobSpec, JobState, JobView, LostShare, NodeLoss, Outcome, Usage, UseCurves,
    outcome,
};

use super::*;
use crate::views::builders::{JobBuilder, job};

/// A job that ran for an hour on two CPUs, a gibibyte and a GPU, at a billing rate of 2.78.
fn ran(id: u64, state: JobState, cpu_s: u64) -> JobBuilder {
    let usage = Usage {
        user_us: cpu_s * 1_000_000,
        system_us: 0,
        peak_memory_bytes: 256 << 20,
        gpus: Some(GpuUsage { busy_ms: 900_000, peak_memory_bytes: 3 << 30 }),
        ..Default::default()
    };
    job(id, "x").on(&["n1"]).with(|job| {
        let given = job.allocation.as_mut().unwrap();
        given.shares[0].gpus = vec![0];
        given.charge.as_mut().unwrap().billing_millionths = 2_780_000;
        job.end_ms = job.start_ms.map(|start| start + 3_600_000);
        let kind = outcome::Kind::Ran.into();
        job.outcome = Some(Outcome { kind, usage: Some(usage), ..Outcome::default() });
        job.set_state(state);
    })
}

fn shown(jobs: Vec<JobView>) -> String {
    let answer = Answer { jobs, cluster_name: "test".into(), ..Answer::default() };
    let attempts = Vec::from_iter(
        DisplayedJob::all(&answer, MemoryUnits::default()).map(DisplayedJob::with_task_listed),
    );
    EfficiencyReport::new(&attempts).unwrap().lines().join("\n")
}

#[test]
fn the_last_attempt_is_rated_and_every_attempt_is_paid_for() {
    let first = ran(1, JobState::Preempted, 0).with(|job| job.requeued = true);
    let second = ran(1, JobState::Completed, 5400).with(|job| job.attempt = 1);
    assert_eq!(
        shown(vec![first.0, second.0]),
        "Job ID: 1\nCluster: test\nUser/Group: user/users\nState: COMPLETED (exit code 0)\nCores: 2\n\
         CPU Utilized: 01:30:00\nCPU Efficiency: 75.00% of 02:00:00 core-walltime\n\
         Job Wall-clock time: 01:00:00\nMemory Utilized: 256.00 MB\n\
         Memory Efficiency: 25.00% of 1.00 GB\nGPUs: 1\nGPU Utilized: 00:15:00\n\
         GPU Efficiency: 25.00% of 01:00:00 GPU-walltime\nGPU Memory Utilized: 3.00 GB\n\
         Billing: 2.78\nCost: 5.56 billing-hours, over 2 attempts"
    );
}

#[test]
fn a_lost_node_counts_until_its_loss() {
    let job = ran(1, Completed, 5400).with(|job| {
        let given = job.allocation.as_ref().unwrap();
        let shares = vec![LostShare { place: 1, share: Some(given.shares[0].clone()) }];
        let mut charge = given.charge.clone();
        charge.as_mut().unwrap().billing_millionths *= 2;
        let at_ms = job.start_ms.unwrap() + 1_800_000;
        job.losses = vec![NodeLoss { at_ms, shares, charge, ..NodeLoss::default() }];
    });
    let text = shown(vec![job.0]);
    assert!(text.contains("CPU Efficiency: 50.00% of 03:00:00 core-walltime"), "{text}");
    assert!(text.ends_with("3.00 GB\nCost: 4.17 billing-hours"), "{text}");
}

#[test]
fn an_array_is_summed_over_the_tasks_that_have_ended() {
    let text = shown(vec![
        job(1, "x").tasks(1, "3-9").0,
        ran(2, JobState::Completed, 7200).tasks(1, "1").0,
        ran(3, JobState::Failed, 1800).tasks(1, "2").0,
    ]);
    for line in [
        "Tasks: 9 (1 COMPLETED, 1 FAILED, 7 PENDING)",
        "CPU Efficiency: 62.50% of 04:00:00 core-walltime",
        "CPU Efficiency per task: min 25.00%, mean 62.50%, max 100.00%",
        "Cost: 5.56 billing-hours so far",
    ] {
        assert!(text.lines().any(|shown| shown == line), "{line}\n{text}");
    }
}

#[test]
fn memory_is_the_peak_of_all_tasks_and_of_steps_that_ran_side_by_side() {
    // Each step has four tasks of equal size. A tuple gives its nodes, its start and end in
    // seconds, and its MiB.
    let utilized = |steps: &[(&str, i64, i64, u64)]| {
        let mut job = job(1, "x").on(&["n1", "n2"]).ended(JobState::Completed, 0, 0);
        for &(node, start, end, mib) in steps {
            job = job.step(JobState::Completed, 0);
            let step = job.0.steps.last_mut().unwrap();
            step.nodes = node.into();
            step.start_ms = start * 1000;
            step.end_ms = Some(end * 1000);
            let usage = step.outcome.as_mut().unwrap().usage.as_mut().unwrap();
            usage.peak_memory_bytes = mib << 20;
            usage.resident.get_or_insert_default().max_bytes = mib << 18;
        }
        let text = shown(vec![job.0]);
        text.lines().find_map(|line| line.strip_prefix("Memory Utilized: ")).unwrap().to_owned()
    };
    assert_eq!(utilized(&[("n1", 0, 5, 800)]), "800.00 MB");
    assert_eq!(utilized(&[("n1", 0, 5, 200), ("n1", 5, 9, 300), ("n2", 0, 9, 250)]), "300.00 MB");
    assert_eq!(utilized(&[("n1", 0, 6, 200), ("n[1-2]", 5, 9, 300)]), "500.00 MB");
    assert_eq!(utilized(&[("n1", 0, 9, 900), ("n1", 0, 9, 900)]), "1.00 GB");
}

/// The suggestion after runs with these states and CPU seconds, for a job with two CPUs a task. Each
/// run reached its limit of an hour. `change` is made to the first.
fn suggested(runs: &[(JobState, u64)], change: fn(&mut JobView)) -> String {
    let jobs = (1..).zip(runs).map(|(id, &(state, cpu_s))| {
        let two_cpus =
            |spec: &mut JobSpec| spec.resources.as_mut().unwrap().cpus_per_task = Some(2);
        ran(id, state, cpu_s).asking(two_cpus).0
    });
    let mut answer = Answer { jobs: jobs.collect(), ..Answer::default() };
    change(&mut answer.jobs[0]);
    let found = Vec::from_iter(DisplayedJob::all(&answer, MemoryUnits::default()));
    let line = suggest::line(found.last().unwrap(), &found).unwrap_or_default();
    line.trim_start_matches("Suggested: ").split(" (").next().unwrap().into()
}

/// Adds a step of ten seconds that peaked at 512 MiB.
fn add_step(job: &mut JobView, state: JobState) {
    *job = JobBuilder(job.clone()).step(state, 0).0;
    let usage = job.steps[0].outcome.as_mut().unwrap().usage.as_mut().unwrap();
    usage.peak_memory_bytes = 512 << 20;
}

#[test]
fn fewer_cpus_are_suggested_only_with_the_time_that_they_may_cost() {
    let light = [(Completed, 3600), (Completed, 100)];
    assert_eq!(suggested(&light, |_| ()), "--cpus-per-task=1 --mem=400M --time=01:55:00");
    let has_burst = |job: &mut JobView| {
        let curves = UseCurves { period_s: 4, span_ms: 8000, cpu_ms: vec![8000], ..<_>::default() };
        job.outcome.as_mut().unwrap().curves = Some(curves.into());
    };
    assert_eq!(suggested(&light, has_burst), "--mem=400M --time=01:15:00");
    assert_eq!(suggested(&light, |job| job.spec.as_mut().unwrap().command = "/other".into()), "");
}

#[test]
fn no_suggestion_is_below_what_a_run_used_however_it_ended() {
    let was_larger = |job: &mut JobView| {
        add_step(job, Completed);
        job.end_ms = job.end_ms.map(|end| end + 3_600_000);
    };
    for state in [Completed, Failed, Cancelled, NodeFail] {
        let runs = [(state, 14_400), (Completed, 100)];
        assert_eq!(suggested(&runs, was_larger), "--mem=1000M --time=02:30:00", "{state:?}");
    }
    assert_eq!(suggested(&[(Failed, 100), (Cancelled, 100)], |_| ()), "");
}

#[test]
fn a_limit_that_a_run_reached_is_not_taken_as_enough() {
    let too_small = [(OutOfMemory, 0), (Timeout, 0), (Completed, 7200)];
    assert_eq!(suggested(&too_small, |_| ()), "--mem=2100M --time=02:00:00");
    assert_eq!(suggested(&[(Timeout, 100); 2], |_| ()), "--time=02:00:00");
    assert_eq!(suggested(&[(OutOfMemory, 100); 2], |_| ()), "--mem=2100M");
    let lost_a_step = |job: &mut JobView| add_step(job, OutOfMemory);
    assert_eq!(suggested(&[(Completed, 7200); 2], lost_a_step), "--mem=2100M --time=01:15:00");
    let had_more = |job: &mut JobView| job.allocation.as_mut().unwrap().shares[0].memory_mib = 9000;
    let then_enough = [(Completed, 7200), (OutOfMemory, 0)];
    assert_eq!(suggested(&then_enough, had_more), "--mem=1300M --time=01:15:00");
}
