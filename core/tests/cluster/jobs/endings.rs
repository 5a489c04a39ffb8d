//! How jobs end, and what the loss or fault of a node does to them.

use muster_core::decide;
use muster_proto::v1::outcome::Kind;
use muster_proto::v1::update_nodes::Change;

use crate::world::*;

#[test]
fn the_state_follows_from_the_outcome() {
    let endings = [
        (exited(0), "Completed"),
        (exited(3), "Failed"),
        (Outcome { signal: 9, ..exited(0) }, "Failed"),
        (Outcome { timed_out: true, ..exited(0) }, "Timeout"),
        (Outcome { out_of_memory: true, ..exited(0) }, "OutOfMemory"),
        (ended_as(Kind::JobFault), "Failed"),
        (ended_as(Kind::Lost), "NodeFail"),
    ];
    for (outcome, state) in endings {
        let mut world = World::new();
        let job = world.submit("no-requeue");
        world.finish(job, outcome);
        assert_eq!(world.status(job), state);
    }
}

#[test]
fn resources_are_held_until_every_node_has_let_go() {
    let mut world = World::new();
    let jobs = ["w=g[1-2] gpu=2", "w=g1 gpu=1"].map(|words| world.submit(words));
    let unit = world.unit(jobs[0], None);
    world.cancel(OWNER, jobs[0]).unwrap();
    world.report("g1", unit, ended_as(Kind::NotStarted));
    assert_eq!(world.statuses(jobs), ["Completing", "Resources"]);
    world.report("g2", unit, exited(0));
    assert_eq!(world.statuses(jobs), ["Cancelled", "g1"]);
}

#[test]
fn a_job_that_has_finished_keeps_its_result_if_a_node_is_then_lost() {
    let mut world = World::new();
    let job = world.submit("N=2");
    world.report("n1", world.unit(job, None), exited(0));
    assert_eq!(world.cancel(OWNER, job), Err(Code::AlreadyEnded));
    world.happen(decide::set_down_silent(&world.state, "n2"));
    assert_eq!(world.status(job), "Completed");
}

#[test]
fn an_old_attempt_does_not_end_its_successor() {
    let mut world = World::new();
    let job = world.submit("w=n1");
    let first = world.unit(job, None);
    world.set_nodes("n1", Change::Down);
    world.set_nodes("n1", Change::Resume);
    world.report("n1", first, exited(0));
    world.report("n2", world.unit(job, None), exited(0));
    assert_eq!((world.status(job), world.view(job).attempt), ("n1".into(), 1));
}

#[test]
fn a_launch_that_half_fails_is_undone_and_avoids_the_broken_node() {
    let mut world = World::new();
    let job = world.submit("N=2");
    let unit = world.unit(job, None);
    world.report("n2", unit, Outcome { detail: "no cgroup".into(), ..ended_as(Kind::NodeFault) });
    assert_eq!(world.status(job), "Completing");
    world.report("n1", unit, Outcome { signal: 15, ..exited(0) });
    assert_eq!(world.status(job), "n1,g1");
    assert_eq!(world.state.outage("n2").unwrap().reason, "Job launch failed: no cgroup");
}

#[test]
fn a_job_that_is_being_requeued_can_be_cancelled() {
    let mut world = World::new();
    let job = world.submit("N=2");
    world.set_nodes("n2", Change::Down);
    world.cancel(OWNER, job).unwrap();
    world.finish(job, exited(0));
    assert_eq!(world.status(job), "Cancelled");
}

#[test]
fn a_job_out_of_requeues_is_held() {
    let mut world = World::with("MaxBatchRequeue=1");
    let job = world.submit("");
    world.finish(job, ended_as(Kind::Lost));
    world.finish(job, ended_as(Kind::Lost));
    assert_eq!(world.status(job), "JobHoldMaxRequeue");
}

#[test]
fn an_unkillable_job_ends_and_drains_its_node() {
    let mut world = World::new();
    let job = world.submit("");
    world.cancel(OWNER, job).unwrap();
    world.finish(job, Outcome { unkillable: true, ..exited(0) });
    assert_eq!(
        (&*world.status(job), &*world.state.outage("n1").unwrap().reason),
        ("Cancelled", "Kill task failed")
    );
}

#[test]
fn only_a_new_incarnation_loses_jobs() {
    let mut world = World::new();
    let greet = |world: &mut World, incarnation: &'static str| {
        world.happen(decide::register(
            &world.state,
            "n1",
            &Hello { incarnation: incarnation.into(), ..Hello::default() },
        ));
    };
    greet(&mut world, "first");
    let job = world.submit("no-requeue");
    greet(&mut world, "first");
    assert_eq!(world.status(job), "n1");
    greet(&mut world, "second");
    assert_eq!(world.status(job), "NodeFail");
}

#[test]
fn a_silent_node_returns_by_itself_but_stays_drained() {
    let mut world = World::new();
    world.set_nodes("n2", Change::Drain);
    world.set_nodes("g1", Change::Down);
    let outages = ["n1", "n2", "g1"].map(|node| {
        world.happen(decide::set_down_silent(&world.state, node));
        world.happen(decide::return_to_service(&world.state, node));
        world.state.outage(node).map(|outage| (outage.down, outage.drained))
    });
    assert_eq!(outages, [None, Some((false, true)), Some((true, false))]);
}

#[test]
fn a_wrong_clock_on_a_node_cannot_move_an_end_out_of_the_run() {
    for (claimed, recorded) in [(-5, 10_000), (15_000, 15_000), (i64::MAX, 20_000)] {
        let mut world = World::new();
        world.wait(10);
        let job = world.submit("");
        world.wait(10);
        world.finish(job, Outcome { end_ms: claimed, ..exited(0) });
        assert_eq!(world.view(job).end_ms, Some(recorded));
    }
}
