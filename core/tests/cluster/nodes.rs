//! Nodes that are declared out of service, reboot, hold leases or go by another name.

use std::time::Duration;

use muster_core::decide;
use muster_core::facts::Payer;
use muster_core::sessions::{NodeSessions, TICK};
use muster_proto::v1::update_nodes::Change;

use crate::world::*;

fn node_state(world: &World, node: &str) -> String {
    let Some(outage) = world.state.outage(node) else { return "up".into() };
    let states = [(outage.future, "future"), (outage.down, "down"), (outage.failing, "fail")];
    let state = states.iter().find(|(holds, _)| *holds).map_or("drain", |(_, name)| name);
    format!("{state} {}", outage.reason).trim_end().into()
}

/// An agent starts and is found healthy.
fn start_agent(world: &mut World, host: &str, incarnation: &'static str) {
    let incarnation = incarnation.into();
    let address = format!("{host}:6830");
    let hello = Hello { incarnation, address, is_first: true, ..Hello::default() };
    world.happen(decide::register(&world.state, host, &hello));
    world.happen(decide::return_to_service(&world.state, world.state.node_of_host(host)));
}

fn grant(sessions: &mut NodeSessions, world: &World, node: &str) -> Option<LeaseGrant> {
    let vitals = Vitals { uptime_ms: 7, ..Vitals::default() };
    sessions.hear(&world.state, node, Some(vitals));
    match sessions.renew(&world.state, node, vitals)?.order {
        order::Kind::Lease(grant) => Some(grant),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_declared_state_keeps_jobs_out_at_each_reading_of_the_file() {
    let lines = "NodeName=a State=DOWN\nNodeName=b State=DRAIN Reason=disk\n\
                 NodeName=c State=FAIL\nNodeName=d State=FUTURE";
    let mut world = World::with(lines);
    let all = |world: &World| ["a", "b", "c", "d"].map(|node| node_state(world, node));
    assert_eq!(all(&world), ["down", "drain disk", "fail", "future"]);
    let jobs = ["w=a", "w=b", "w=c", "w=d"].map(|words| world.submit(&format!("{words} mem=1")));
    assert!(jobs.iter().all(|&job| world.view(job).state() == JobState::Pending));

    world.set_nodes("a,b,c,d", Change::Resume);
    assert_eq!(world.statuses(jobs), ["a", "b", "c", "d"]);
    world.ask(ROOT, Action::Configure(parse(lines))).unwrap();
    assert_eq!(all(&world), ["down", "drain disk", "fail", "future"]);
    world.ask(ROOT, Action::Configure(parse("NodeName=a,b,c,d"))).unwrap();
    assert_eq!(all(&world), ["down", "drain disk", "fail", "up"]);
}

#[test]
fn a_range_is_resumed_although_only_some_of_it_was_out() {
    let mut world = World::new();
    for change in [Change::Resume, Change::Undrain] {
        world.set_nodes("n2", Change::Fail);
        world.set_nodes("n[1-2]", change);
        assert_eq!(node_state(&world, "n2"), "up");
    }
}

#[test]
fn return_to_service_says_which_nodes_come_back() {
    const REBOOTED: &str = "down Node unexpectedly rebooted";
    for (line, expected) in [
        ("", ["up", "up", "up", "down test"]),
        ("ReturnToService=0", ["down Not responding", REBOOTED, REBOOTED, "down test"]),
        ("ReturnToService=1", ["up", REBOOTED, REBOOTED, "down test"]),
        ("ReturnToService=2", ["up", "up", "up", "up"]),
    ] {
        let mut world = World::with(line);
        let nodes = ["n1", "n2", "g1", "g2"];
        nodes.iter().for_each(|node| start_agent(&mut world, node, "boot1 spool1"));
        world.happen(decide::set_down_silent(&world.state, "n1"));
        world.happen(decide::set_down_silent(&world.state, "n2"));
        world.set_nodes("g2", Change::Down);
        let incarnations = ["boot1 spool2", "boot2 spool1", "boot2 spool1", "boot2 spool1"];
        nodes.iter().zip(incarnations).for_each(|(node, it)| start_agent(&mut world, node, it));
        assert_eq!(nodes.map(|node| node_state(&world, node)), expected, "{line}");
    }
}

#[test]
fn a_node_is_not_ready_before_its_first_health_check_has_ended() {
    for (line, is_ready) in [("HealthCheckProgram=/bin/true", false), ("", true)] {
        let world = World::with(line);
        let mut sessions = NodeSessions::default();
        sessions.open(&world.state, "n1", [].into_iter());
        let unchecked = Vitals { is_unchecked: true, ..Vitals::default() };
        sessions.hear(&world.state, "n1", Some(unchecked));
        assert_eq!(sessions.is_ready("n1"), is_ready);
        sessions.hear(&world.state, "n1", Some(Vitals::default()));
        assert!(sessions.is_ready("n1"));
    }
}

#[test]
fn a_host_is_the_node_that_names_it_and_is_reached_at_its_address() {
    let mut world = World::with(
        "NodeName=a NodeHostname=host1.example.org\nNodeName=b NodeAddr=2001:db8::2\n\
         NodeName=c NodeHostname=host3 NodeAddr=192.0.2.3",
    );
    ["host1", "b", "host3", "n1"].iter().for_each(|host| start_agent(&mut world, host, "boot"));
    assert_eq!(
        ["a", "b", "c", "n1"].map(|node| world.state.address_of(node).unwrap()),
        ["host1.example.org:6830", "[2001:db8::2]:6830", "192.0.2.3:6830", "n1:6830"]
    );
    assert_eq!(world.state.host_of_node("c"), "host3");
}

#[test]
fn no_lease_is_granted_while_a_superseded_attempt_lives() {
    let mut world = World::with("SlurmdTimeout=10");
    ["n1", "n2", "g1", "g2"].iter().for_each(|node| start_agent(&mut world, node, "boot"));
    let job = world.submit("w=n1");
    let old = world.unit(job, None);
    world.happen(decide::set_down_silent(&world.state, "n1"));
    let mut sessions = NodeSessions::default();
    sessions.open(&world.state, "n1", [old].into_iter());
    assert_eq!(grant(&mut sessions, &world, "n1"), None);
    sessions.forget("n1", old);
    let lease = grant(&mut sessions, &world, "n1").unwrap();
    assert_eq!((lease.uptime_ms, lease.timeout_s), (7, 10));
    assert_eq!((lease.witnesses.len(), lease.witnesses_needed), (3, 2));
}

#[test]
fn the_first_node_is_told_of_a_witness_as_soon_as_there_is_one() {
    let mut world = World::with("SlurmdTimeout=10");
    let mut sessions = NodeSessions::default();
    start_agent(&mut world, "n1", "boot");
    sessions.open(&world.state, "n1", [].into_iter());
    let first = grant(&mut sessions, &world, "n1").unwrap();
    assert_eq!((first.witnesses.len(), first.witnesses_needed), (0, 1));

    start_agent(&mut world, "n2", "boot");
    sessions.open(&world.state, "n2", [].into_iter());
    let [(node, again)] = &sessions.renew_unwitnessed(&world.state, "n2")[..] else { panic!() };
    let order::Kind::Lease(again) = &again.order else { panic!() };
    assert_eq!(
        (&**node, &*again.witnesses[0].host, again.uptime_ms),
        ("n1", "n2", first.uptime_ms)
    );
    assert!(sessions.renew_unwitnessed(&world.state, "n2").is_empty());
}

#[test]
fn a_node_that_can_be_no_witness_renews_no_lease() {
    let mut world = World::with("SlurmdTimeout=10");
    let mut sessions = NodeSessions::default();
    start_agent(&mut world, "n1", "boot");
    sessions.open(&world.state, "n1", [].into_iter());
    assert!(grant(&mut sessions, &world, "n1").unwrap().witnesses.is_empty());
    assert!(sessions.renew_unwitnessed(&world.state, "stranger").is_empty());
}

#[test]
fn no_lease_is_granted_before_the_upgrade() {
    let mut world = World::new();
    world.apply(vec![event::Kind::Founded(Founded { format_version: 1, ..Founded::default() })]);
    let mut sessions = NodeSessions::default();
    sessions.open(&world.state, "n1", [].into_iter());
    assert_eq!(grant(&mut sessions, &world, "n1"), None);
    world.apply(vec![event::Kind::FormatRaised(2)]);
    assert!(grant(&mut sessions, &world, "n1").is_some());
}

#[test]
fn a_node_is_not_given_up_before_a_longer_lease_has_run_out() {
    let world = World::with("SlurmdTimeout=2");
    let mut sessions = NodeSessions::default();
    sessions.expect(&world.state);
    sessions.hear(&world.state, "n1", Some(Vitals { lease_timeout_s: 10, ..<_>::default() }));
    for _ in 0..=10_000 / TICK.as_millis() {
        assert!(!sessions.tick(&world.state).contains(&"n1".into()));
    }
    assert!(sessions.tick(&world.state).contains(&"n1".into()));
}

#[test]
fn frozen_time_counts_towards_neither_the_limit_nor_the_bill() {
    let mut world = World::new();
    let job = world.submit("w=n[1-2] t=10");
    let attempt = Some(world.unit(job, None).attempt.into());
    let expiry = |world: &World| world.state.job(job).unwrap().expiry(world.state.now()).unwrap();
    let payer = Payer::Qos(world.state.job(job).unwrap().spec.qos.clone());
    let used = |world: &World| world.state.meters().used(&payer, world.state.now());
    world.wait(40);
    let first_expiry = expiry(&world);
    let used_in_40_s = used(&world);
    assert!(!used_in_40_s.is_nothing());
    world.wait(60);
    for (node, frozen_ms) in [("n1", 50_000), ("n2", 60_000), ("n1", 50_000), ("g1", 90_000)] {
        world.happen(decide::thawed(&world.state, node, Frozen { attempt, frozen_ms }));
    }
    assert_eq!(expiry(&world), first_expiry + Duration::from_secs(60));
    assert_eq!(used(&world), used_in_40_s);
    world.happen(decide::thawed(&world.state, "n1", Frozen { attempt, frozen_ms: u64::MAX }));
    assert_eq!(world.view(job).suspended_ms, 100_000);
}
