//! Steps within an allocation, and the end of an allocation.

use std::collections::BTreeSet;

use muster_core::decide;
use muster_core::sessions::{ClientKeepAlives, TICK};
use muster_slurm::units::JobId;

use crate::world::*;

/// Starts a step from the words of a job, and `exact`, `overlap`, `cyclic` or `no-kill`.
pub fn start(world: &mut World, job: JobId, words: &str) -> Result<StepView, Code> {
    let (own, shared): (Vec<_>, Vec<_>) = words
        .split_whitespace()
        .partition(|word| ["exact", "overlap", "cyclic", "no-kill"].contains(word));
    let asked = spec(&shared.join(" ")).resources.unwrap();
    let resources = StepResources {
        min_nodes: asked.min_nodes,
        max_nodes: asked.max_nodes,
        tasks: asked.tasks,
        tasks_per_node: asked.tasks_per_node,
        cpus_per_task: asked.cpus_per_task,
        memory: asked.memory,
        gpus: asked.gpus,
        required_nodes: asked.required_nodes,
        exact: own.contains(&"exact"),
        overlap: own.contains(&"overlap"),
        plane: own.contains(&"cyclic").into(),
        ..StepResources::default()
    };
    let no_kill = own.contains(&"no-kill");
    let spec = Some(StepSpec { resources: Some(resources), no_kill, ..StepSpec::default() });
    world.ask(
        OWNER,
        Action::StartStep(StartStep {
            job: job.0,
            spec,
            payload: Some(Payload::default()),
            ..StartStep::default()
        }),
    )?;
    Ok(world.view(job).steps.pop().unwrap())
}

fn shape_of(step: Result<StepView, Code>) -> Result<String, Code> {
    step.map(|step| shape(step.shares.iter().filter_map(|part| part.share.as_ref())))
}

#[test]
fn a_step_takes_the_shape_of_its_job_or_a_part_of_it() {
    let shapes = [
        ("", Ok("g1:2,4,0,2 g2:2,4,0,2")),
        ("n=1", Ok("g1:1,2,0,2")),
        ("n=2 exact", Ok("g1:1,2,0,2 g2:1,2,0,2")),
        ("n=7", Ok("g1:4,4,0,2 g2:3,4,0,2")),
        ("n=1 w=g2 c=1 mem=5 gpu=1", Ok("g2:1,1,5,1")),
        ("gpu=0", Ok("g1:2,4,0,0 g2:2,4,0,0")),
        ("N=1", Ok("g1:2,4,0,2")),
        ("n=9", Err(Code::TooManyCpus)),
        ("n=4294967295", Err(Code::TooManyCpus)),
        ("N=3", Err(Code::InvalidNodeCount)),
        ("w=n1", Err(Code::NoSuchNodes)),
        ("mem=41", Err(Code::InvalidMemory)),
        ("gpu=3", Err(Code::InvalidGres)),
    ];
    for (words, expected) in shapes {
        let mut world = World::new();
        let job = world.submit("N=2 each=2 c=2 gpu=2");
        assert_eq!(shape_of(start(&mut world, job, words)), expected.map(String::from), "{words}");
    }
}

#[test]
fn a_step_with_cpus_for_each_task_and_no_count_has_as_many_tasks_as_fit() {
    let shapes = [
        ("N=2 c=4", "c=2", Ok("n1:2,4,0,0 n2:2,4,0,0")),
        ("N=2 c=4", "N=1 c=1", Ok("n1:4,4,0,0")),
        ("N=2 c=4", "c=3", Ok("n1:1,3,0,0 n2:1,3,0,0")),
        ("c=2", "c=3", Err(Code::TooManyCpus)),
        ("exclusive c=2", "", Ok("n1:2,4,0,0")),
        ("exclusive", "", Ok("n1:1,4,0,0")),
    ];
    for (job, step, expected) in shapes {
        let mut world = World::new();
        let id = world.submit(job);
        assert_eq!(
            shape_of(start(&mut world, id, step)),
            expected.map(String::from),
            "{job}: {step}"
        );
    }
}

#[test]
fn ranks_go_by_block_or_in_turn() {
    let mut world = World::new();
    let job = world.submit("N=2 n=5");
    for (words, ranks) in
        [("overlap", [&[0, 1, 2, 3][..], &[4]]), ("overlap cyclic", [&[0, 2, 3, 4], &[1]])]
    {
        let step = start(&mut world, job, words).unwrap();
        assert_eq!(Vec::from_iter(step.shares.iter().map(|share| &share.ranks[..])), ranks);
    }
}

#[test]
fn a_step_waits_for_what_another_holds() {
    let mut world = World::new();
    let job = world.submit("n=2");
    let cpus =
        |step: Result<StepView, Code>| step.map(|step| step.shares[0].share.clone().unwrap().cpus);
    assert_eq!(cpus(start(&mut world, job, "n=1 exact")), Ok(vec![0]));
    assert_eq!(cpus(start(&mut world, job, "n=1")), Err(Code::NodesBusy));
    assert_eq!(cpus(start(&mut world, job, "n=1 exact")), Ok(vec![1]));
    assert_eq!(cpus(start(&mut world, job, "n=1 exact")), Err(Code::NodesBusy));
    assert_eq!(cpus(start(&mut world, job, "overlap")), Ok(vec![0, 1]));
    world.report("n1", world.unit(job, Some(0)), exited(0));
    assert_eq!(cpus(start(&mut world, job, "n=1 exact")), Ok(vec![0]));
}

#[test]
fn a_job_outlasts_its_steps_and_a_failed_step_does_not_fail_it() {
    let mut world = World::new();
    let job = world.submit("N=2");
    start(&mut world, job, "").unwrap();
    let step = world.unit(job, Some(0));
    world.report("n1", step, exited(5));
    world.finish(job, exited(0));
    assert_eq!(
        (world.status(job), start(&mut world, job, "")),
        ("Completing".into(), Err(Code::AlreadyEnded))
    );
    world.report("n2", step, exited(2));
    let view = world.view(job);
    assert_eq!(
        (view.state(), view.steps[0].state(), view.derived_exit_code),
        (JobState::Completed, JobState::Failed, 5)
    );
}

#[test]
fn the_derived_exit_code_is_one_steps_and_a_code_outranks_a_signal() {
    let mut world = World::new();
    let job = world.submit("");
    let endings = [
        (Outcome { signal: 9, ..exited(0) }, (0, 9)),
        (Outcome { out_of_memory: true, ..exited(0) }, (0, 125)),
        (exited(3), (3, 0)),
        (Outcome { signal: 11, ..exited(0) }, (3, 0)),
    ];
    for (outcome, derived) in endings {
        let step = start(&mut world, job, "").unwrap().id;
        world.report("n1", world.unit(job, Some(step)), outcome);
        let view = world.view(job);
        assert_eq!((view.derived_exit_code, view.derived_signal), derived);
    }
}

#[test]
fn a_step_that_asks_for_no_memory_is_shown_with_its_part_of_the_jobs() {
    for (of_job, of_step, mib) in [
        ("N=2 mem=300", "", 600),
        ("N=2 mem=300", "N=1 n=1", 300),
        ("N=2 mem=300", "mem=50", 100),
        ("n=2 mem-per-cpu=40", "n=1 exact", 40),
    ] {
        let mut world = World::new();
        let job = world.submit(of_job);
        let step = start(&mut world, job, of_step).unwrap();
        assert_eq!(step.allocated.unwrap().memory_mib, mib, "{of_job}: {of_step}");
    }
}

#[test]
fn a_step_is_suspended_only_for_what_its_job_was_since_it_started() {
    let mut world = World::new();
    let job = world.submit("");
    for seconds in [5, 7] {
        start(&mut world, job, "overlap").unwrap();
        for resume in [false, true] {
            let suspend = Suspend { filter: only(job), resume, after: 0 };
            world.ask(ROOT, Action::Suspend(suspend)).unwrap();
            world.wait(seconds);
        }
    }
    world.report("n1", world.unit(job, Some(0)), exited(0));
    let steps = world.view(job).steps;
    assert_eq!([steps[0].suspended_ms, steps[1].suspended_ms], [12_000, 7000]);
}

#[test]
fn a_step_that_cannot_start_on_one_node_is_stopped_on_all() {
    let mut world = World::new();
    let job = world.submit("N=2");
    start(&mut world, job, "").unwrap();
    world.report("n2", world.unit(job, Some(0)), ended_as(outcome::Kind::JobFault));
    assert!(world.view(job).steps[0].stop.is_some());
    assert_eq!(world.status(job), "n[1-2]");
}

#[test]
fn an_allocation_ends_with_the_result_that_it_is_released_with() {
    let mut world = World::new();
    let job = world.submit("attended");
    let release = Action::Release(Release { job: job.0, exit_code: 3, signal: 0 });
    assert_eq!(world.ask(OWNER + 1, release.clone()), Err(Code::AccessDenied));
    world.ask(OWNER, release).unwrap();
    world.finish(job, ended_as(outcome::Kind::NotStarted));
    assert_eq!((&*world.status(job), world.view(job).outcome.unwrap().exit_code), ("Failed", 3));
}

#[test]
fn an_allocation_that_nobody_attends_ends_unless_a_step_runs() {
    let mut world = World::with("InactiveLimit=2");
    let jobs =
        ["attended", "attended", "attended", "attended hold", ""].map(|words| world.submit(words));
    start(&mut world, jobs[1], "").unwrap();
    let mut keep_alives = ClientKeepAlives::default();
    for _ in 0..3000 / TICK.as_millis() {
        for job in keep_alives.tick(&world.state, &BTreeSet::from([jobs[0]])) {
            world.happen(decide::abandon(&world.state, job));
        }
    }
    assert_eq!(world.statuses(jobs), ["n1", "n1", "Completing", "Cancelled", "n1"]);
}

#[test]
fn max_tasks_per_node_limits_the_mean_over_a_steps_nodes() {
    let mut world = World::with("MaxTasksPerNode=2");
    let job = world.submit("w=n[1-2] exclusive attended");
    for (words, is_taken) in [("n=4", true), ("n=5", false), ("N=1 n=3", false), ("each=3", false)]
    {
        let refusal = start(&mut world, job, &format!("overlap {words}")).err();
        assert_eq!(refusal, (!is_taken).then_some(Code::InvalidTaskCount), "{words}");
    }
}

#[test]
fn a_step_past_those_that_a_node_runs_at_once_waits() {
    let mut world = World::new();
    let job = world.submit("w=n[1-2] attended");
    for _ in 0..=muster_slurm::limits::STEPS_AT_ONCE {
        world.ask(OWNER, overlapping_step(job, "n1")).unwrap();
    }
    assert_eq!(world.ask(OWNER, overlapping_step(job, "n1")), Err(Code::NodesBusy));
    world.ask(OWNER, overlapping_step(job, "n2")).unwrap();
    world.report("n1", world.unit(job, Some(0)), exited(0));
    world.ask(OWNER, overlapping_step(job, "n1")).unwrap();
}

fn overlapping_step(job: JobId, node: &str) -> Action {
    let resources = StepResources { required_nodes: node.into(), overlap: true, ..<_>::default() };
    let spec = Some(StepSpec { resources: Some(resources), ..StepSpec::default() });
    Action::StartStep(StartStep {
        job: job.0,
        spec,
        payload: Some(<_>::default()),
        ..<_>::default()
    })
}
