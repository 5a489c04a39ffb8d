//! Heterogeneous jobs: their components start together, and end with the first.

use muster_slurm::units::JobId;

use crate::world::*;

fn submit_pair(world: &mut World, words: &str) -> [JobId; 2] {
    let first = world.submit(words);
    [first, JobId(first.0 + 1)]
}

#[test]
fn no_component_starts_before_all_can() {
    let mut world = World::new();
    let holder = world.submit("N=2 gpu=2 t=10");
    let jobs = submit_pair(&mut world, "c=4 : gpu=1");
    assert_eq!(jobs.map(|job| world.view(job).state()), [JobState::Pending; 2]);
    assert_eq!(jobs.map(|job| world.forecast(job).unwrap().0), [600; 2]);
    world.finish(holder, exited(0));
    assert_eq!(world.statuses(jobs), ["n1", "g1"]);
}

#[test]
fn a_component_leaves_another_the_only_nodes_that_suit_it() {
    let mut world = World::new();
    let jobs = submit_pair(&mut world, "N=2 c=4 : c=4 w=n1");
    assert_eq!(world.statuses(jobs), ["n2,g1", "n1"]);
}

#[test]
fn short_components_that_crowd_each_other_are_planned_past_a_long_job() {
    let mut world = World::with("PartitionName=long Nodes=n2");
    world.submit("p=long c=4 t=400000");
    let jobs = submit_pair(&mut world, "c=4 t=1 x=g[1-2] : c=4 t=1 x=g[1-2]");
    assert_eq!(jobs.map(|job| world.forecast(job).unwrap().0), [400_000 * 60; 2]);
}

#[test]
fn backfill_delays_no_component() {
    let mut world = World::new();
    world.submit("N=2 gpu=2 t=10");
    submit_pair(&mut world, "N=2 c=4 x=g[1-2] : gpu=1");
    let jobs = ["t=30 w=n1", "t=5 w=n1"].map(|words| world.submit(words));
    world.backfill();
    assert_eq!(world.statuses(jobs), ["Priority", "n1"]);
}

#[test]
fn a_job_whose_components_make_no_whole_is_refused() {
    for (words, code) in [
        ("N=3 c=4 : N=2 c=4", Code::NoSuchNodes),
        ("a=1-2 : n=1", Code::InvalidArray),
        ("n=1 : d=singleton", Code::InvalidDependency),
        (&["n=1"; 129].join(" : "), Code::TooLarge),
    ] {
        let mut world = World::new();
        assert_eq!(world.ask(OWNER, submit(words)).err(), Some(code), "{words}");
        assert_eq!(world.state.job_count(), 0);
    }
}

#[test]
fn the_others_end_with_the_first() {
    let mut world = World::new();
    let [first, second] = submit_pair(&mut world, "c=4 : c=4");
    world.finish(first, exited(0));
    world.finish(second, exited(0));
    assert_eq!(world.statuses([first, second]), ["Completed"; 2]);
}

#[test]
fn waiting_components_are_cancelled_only_with_the_first() {
    let mut world = World::new();
    let jobs = submit_pair(&mut world, "hold : hold");
    assert_eq!(world.cancel(OWNER, jobs[1]), Err(Code::Disabled));
    world.cancel(OWNER, jobs[0]).unwrap();
    assert_eq!(world.statuses(jobs), ["Cancelled"; 2]);
}
