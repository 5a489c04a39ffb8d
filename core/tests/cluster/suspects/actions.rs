//! Avoiding and draining suspects, and the clean record after a repair.

use muster_core::decide;
use muster_core::decide::suspects::act_on;
use muster_proto::v1::update_nodes::Change;

use super::{NODES, USERS, report_for, suspects, try_nodes};
use crate::world::*;

fn look(world: &mut World) {
    world.happen(act_on(&world.state, &report_for(world, ROOT).suspects, world.state.now()));
}

/// A cluster in which the leader has found that n1 is bad.
fn with_bad_node(settings: &str) -> World {
    let mut world = World::with(settings);
    try_nodes(&mut world, &USERS, &["n1"]);
    look(&mut world);
    world
}

fn drained(world: &World) -> Vec<&'static str> {
    NODES.into_iter().filter(|node| world.state.outage(node).is_some()).collect()
}

#[test]
fn nothing_is_done_unless_the_site_asks() {
    let mut world = with_bad_node("");
    let wide = world.submit("N=2");
    assert_eq!(world.status(wide), "n[1-2]");
    assert!(world.state.suspects().is_empty() && drained(&world).is_empty());
}

#[test]
fn a_wide_job_waits_for_sound_nodes_and_a_narrow_one_does_not() {
    let mut world = with_bad_node("SuspectAvoidWidth=2");
    let [first, narrow, second] = ["N=2 c=4", "c=1", "N=2 c=2"].map(|words| world.submit(words));
    assert_eq!(world.statuses([first, narrow, second]), ["n2,g1", "n1", "Resources"]);
    assert!(world.why(second).contains("As a wide job it keeps off n1,"), "{}", world.why(second));
    assert_eq!(world.forecast(second).unwrap().1, "n2,g1");
    world.finish(first, exited(0));
    assert_eq!(world.status(second), "n2,g1");
}

#[test]
fn a_job_that_cannot_run_without_a_suspect_gets_it() {
    let mut world = with_bad_node("SuspectAvoidWidth=2\nPartitionName=two Nodes=n[1-2]");
    for words in ["N=4", "N=2 w=n1", "N=2 p=two", "N=3 x=g2", "N=2 c=4 : N=2 c=4"] {
        world.submit(words);
        assert!(world.state.jobs_on("n1").next().is_some(), "{words}");
        for job in Vec::from_iter(world.state.running().map(|job| job.id())) {
            if world.state.job(job).is_some() {
                world.finish(job, exited(0));
            }
        }
    }

    let [_, waiting] = ["w=g2 c=4", "N=3"].map(|words| world.submit(words));
    assert_eq!(world.status(waiting), "Resources");
    world.set_nodes("g2", Change::Drain);
    assert_eq!(world.status(waiting), "n[1-2],g1");
}

#[test]
fn a_reservation_that_has_a_suspect_still_runs_its_wide_jobs() {
    let mut world = with_bad_node("SuspectAvoidWidth=2");
    let reserve = Reserve {
        name: "kept".into(),
        create: true,
        end: Some(reserve::End::DurationMinutes(600)),
        r#where: Some(reserve::Where::Nodes("n[1-2]".into())),
        users: Some(NameChange { names: vec![format!("u{OWNER}")], ..NameChange::default() }),
        ..Reserve::default()
    };
    world.ask(ROOT, Action::Reserve(reserve)).unwrap();
    let job = world.submit("N=2 R=kept");
    assert_eq!(world.status(job), "n[1-2]");
}

#[test]
fn suspects_are_drained_up_to_the_limit_and_not_again_after_a_repair() {
    for limit in ["1", "49%"] {
        let mut world = World::with(&format!("SuspectDrainLimit={limit}"));
        try_nodes(&mut world, &USERS.repeat(2), &["n1", "g1"]);
        let (before, as_of) = (report_for(&world, ROOT).suspects, world.state.now());
        look(&mut world);
        look(&mut world);
        let [first, second] = [0, 1].map(|place| &*before[place].node);
        assert_eq!(drained(&world), [first]);
        let reason = &world.state.outage(first).unwrap().reason;
        assert_eq!(reason, "Suspect: 36 of 36 jobs failed, 0.0 expected");

        world.set_nodes(first, Change::Resume);
        assert_eq!(suspects(&world), second);
        // This look began before the repair.
        world.happen(act_on(&world.state, &before, as_of));
        look(&mut world);
        assert_eq!(drained(&world), [second]);
    }
}

#[test]
fn a_drained_suspect_counts_towards_the_limit_after_its_evidence_has_aged() {
    let mut world = with_bad_node("SuspectDrainLimit=1");
    let other = [Suspect { node: "n2".into(), ..Suspect::default() }];
    world.happen(act_on(&world.state, &other, world.state.now()));
    assert_eq!(drained(&world), ["n1"]);
}

#[test]
fn a_repaired_node_is_no_longer_avoided_until_it_fails_again() {
    let mut world = with_bad_node("SuspectAvoidWidth=2");
    world.set_nodes("n1", Change::Drain);
    world.set_nodes("n1", Change::Resume);
    let wide = world.submit("N=2");
    assert_eq!((&*world.status(wide), &*suspects(&world)), ("n[1-2]", ""));
    try_nodes(&mut world, &USERS, &["n1"]);
    look(&mut world);
    assert!(world.state.suspects().contains("n1"));
}

#[test]
fn a_suspect_that_is_down_is_cleared_by_a_person_and_not_by_its_return() {
    for (settings, is_drained) in [("SuspectDrainLimit=1", true), ("SuspectAvoidWidth=2", false)] {
        let mut world = World::with(settings);
        try_nodes(&mut world, &USERS, &["n1"]);
        world.happen(decide::set_down_silent(&world.state, "n1"));
        look(&mut world);
        world.happen(decide::return_to_service(&world.state, "n1"));
        assert_eq!((&*suspects(&world), drained(&world) == ["n1"]), ("n1", is_drained));
    }
    let mut world = with_bad_node("SuspectAvoidWidth=2 ReturnToService=0");
    world.happen(decide::set_down_silent(&world.state, "n1"));
    world.set_nodes("n1", Change::Resume);
    assert_eq!(suspects(&world), "");
}
