//! The first failed task of a step, and the jobs that can never start.

use muster_core::view::HopelessJobs;
use muster_slurm::units::JobId;

use super::steps::start;
use crate::world::*;

#[test]
fn the_first_failure_is_the_earliest_and_not_the_first_reported() {
    let failed = |rank, time_ms, signal| {
        let task = FailedTask { rank, time_ms, signal, node: "forged".into(), ..<_>::default() };
        Outcome { first_failure: Some(Box::new(task)), ..exited(1) }
    };
    // In the second case a crash and an exit share a millisecond.
    for (on_first, on_second) in
        [(failed(0, 9, 11), failed(3, 8, 0)), (failed(0, 8, 0), failed(3, 8, 11))]
    {
        let mut world = World::new();
        let job = world.submit("N=2 each=2 gpu=1");
        let step = start(&mut world, job, "").unwrap().id;
        let unit = world.unit(job, Some(step));
        world.report("g1", unit, on_first);
        world.report("g2", unit, on_second);
        let first = world.view(job).steps.remove(0).outcome.unwrap().first_failure.unwrap();
        assert_eq!((first.rank, &*first.node), (3, "g2"));
    }
}

fn never_starts(world: &World, job: JobId) -> String {
    let job = world.state.job(job).unwrap();
    HopelessJobs::default().reason(&world.state, job).unwrap_or_default()
}

#[test]
fn a_job_that_waits_for_a_hopeless_job_is_hopeless_too() {
    let mut world = World::new();
    let [parent, held] = ["", "hold"].map(|words| world.submit(words));
    let child = world.submit(&format!("d=afterok:{parent} a=1-3"));
    let late = world.submit(&format!("d=afterok:{parent} deadline=2000000000 t=1"));
    let cases = [
        (format!("afterany:{child}"), "Dependency"),
        (format!("afterany:{child}_2"), "Dependency"),
        (format!("afterany:{child},afterany:{held}"), "Dependency"),
        (format!("afterany:{child}?afterok:{parent}"), "Dependency"),
        (format!("afterany:{child}?afterany:{held}"), ""),
        (format!("afterany:{late}"), ""),
    ];
    let cases = cases.map(|(text, reason)| (world.submit(&format!("d={text}")), text, reason));
    assert_eq!(never_starts(&world, cases[0].0), "");

    world.finish(parent, exited(1));
    assert_eq!(never_starts(&world, child), "DependencyNeverSatisfied");
    assert_eq!(never_starts(&world, held), "");
    for (job, text, reason) in cases {
        assert_eq!(never_starts(&world, job), reason, "{text}");
    }
}
