//! Jobs that start out of turn, and those that must not.

use std::sync::Arc;

use muster_core::schedule::{KnownTurns, Pass, PassMemory, Plan, StandingPlan};
use muster_slurm::units::JobId;

use crate::accounting::directory::{self, ENFORCED, account, member};
use crate::world::*;

#[test]
fn a_short_job_fills_a_gap_and_a_long_one_waits() {
    let mut world = World::new();
    let jobs =
        ["c=2 t=10", "c=4 t=10", "t=20", "t=5"].map(|it| world.submit(&format!("w=n1 {it}")));
    world.backfill();
    assert_eq!(world.statuses(jobs), ["n1", "Resources", "Priority", "n1"]);
    assert_eq!(world.forecast(jobs[1]), Some((600, "n1".into())));
    assert!(world.view(jobs[3]).backfilled);
}

#[test]
fn a_stream_of_small_jobs_does_not_starve_a_big_one() {
    let mut world = World::new();
    world.submit("t=10");
    let big = world.submit("N=4 c=4");
    for _ in 0..10 {
        assert_eq!(world.status(big), "Resources");
        (0..8).for_each(|_| _ = world.submit("t=3"));
        world.backfill();
        world.wait(60);
        world.finish_expired();
    }
    assert_eq!(world.status(big), "n[1-2],g[1-2]");
}

#[test]
fn builtin_is_first_in_first_out() {
    let mut world = World::with("SchedulerType=sched/builtin");
    let jobs = ["N=2 gpu=2 t=10", "gpu=1 t=5", "t=1"].map(|words| world.submit(words));
    world.backfill();
    assert_eq!(world.statuses(jobs), ["g[1-2]", "Resources", "Priority"]);
    assert_eq!(world.forecast(jobs[2]), Some((600, "n1".into())));
}

#[test]
fn a_long_line_neither_hides_a_short_job_nor_is_delayed_by_one() {
    let mut world = World::new();
    world.submit("w=n1 c=3 t=10 a=0-999");
    let jobs = ["t=600", "t=5"].map(|words| world.submit(&format!("w=n1 {words}")));
    let late = world.submit("w=n1 c=4 t=1");
    world.backfill();
    // The array leaves one CPU for as far as it is planned, which is 200 tasks.
    assert_eq!(world.statuses(jobs), ["n1", "Priority"]);
    assert_eq!(
        (world.forecast(jobs[1]).map(|it| it.0), world.forecast(late)),
        (Some(36_000), None)
    );
}

#[test]
fn a_plan_that_runs_out_of_work_keeps_the_head_of_the_queue_and_the_job_that_is_asked_about() {
    let mut world = World::with(
        "NodeName=w[1-2000] CPUs=1 RealMemory=1000\nPartitionName=wide Nodes=w[1-2000]",
    );
    let jobs = Vec::from_iter(
        (1..=1000).map(|minutes| world.submit(&format!("p=wide N=1500 t={minutes}"))),
    );
    let waiting = &jobs[1..];
    let last = jobs[999];

    let booked = Plan::new(&world.state, |_| true, None).forecasts;
    assert!((10..waiting.len() - 1).contains(&booked.len()), "{} are booked", booked.len());
    assert!(booked.keys().eq(&waiting[..booked.len()]));

    let asked = Plan::new(&world.state, |_| true, Some(last)).forecasts;
    assert!(booked.values().all(|ahead| ahead.start_ms < asked[&last].start_ms));
}

#[test]
fn a_job_is_planned_in_whichever_of_its_partitions_is_sooner() {
    let mut world = World::with("PartitionName=one Nodes=n1\nPartitionName=two Nodes=n2");
    let jobs =
        ["p=one t=30", "p=two t=20", "p=one,two t=5"].map(|it| world.submit(&format!("c=4 {it}")));
    assert_eq!(world.forecast(jobs[2]), Some((1200, "n2".into())));
}

#[test]
fn a_plan_is_dropped_once_it_is_old_or_its_node_is_gone() {
    let spoilers: [fn(&mut World); 3] = [
        |world| world.wait(4),
        |world| world.set_nodes("n1", update_nodes::Change::Drain),
        |world| _ = world.ask(ROOT, Action::Configure(parse("KillWait=9"))),
    ];
    for spoil in spoilers {
        let mut world = World::new();
        _ = ["c=2 t=10", "c=4", "t=5"].map(|it| world.submit(&format!("w=n1 {it}")));
        let [mut fresh, mut stale] = [(); 2].map(|()| Plan::new(&world.state, |_| true, None));
        assert!(fresh.next(&world.state, |_| true).is_some());
        spoil(&mut world);
        assert_eq!(stale.next(&world.state, |_| true), None);
    }
}

#[test]
fn a_job_that_waits_for_a_licence_is_not_overtaken_for_it() {
    let mut world = World::with("Licenses=solver:2");
    let jobs = ["L=1 t=10", "L=2 t=10", "L=1 t=20", "L=1 t=5"].map(|words| world.submit(words));
    world.backfill();
    assert_eq!(world.statuses(jobs), ["n1", "Licenses", "Licenses", "n1"]);
    assert_eq!(world.ask(OWNER, submit("L=3")), Err(Code::InvalidLicense));
}

#[test]
fn with_one_reservation_only_the_first_waiting_job_is_protected() {
    let jobs = ["c=2 t=10", "c=3 t=10", "c=4 t=10", "t=60"];
    for (setting, last) in [(0, "Priority"), (1, "n1")] {
        let mut world =
            World::with(&format!("SchedulerParameters=bf_job_part_count_reserve={setting}"));
        let jobs = jobs.map(|it| world.submit(&format!("w=n1 {it}")));
        let delays_the_first = world.submit("w=n1 c=2 t=60");
        world.backfill();
        assert_eq!(world.status(jobs[3]), last);
        assert_eq!(world.forecast(jobs[1]), Some((600, "n1".into())));
        assert!(world.state.job(delays_the_first).unwrap().is_pending());
    }
}

/// So many nodes that a plan stands.
const LARGE: &str = "NodeName=w[1-6000] CPUs=2 RealMemory=1000\nPartitionName=wide Nodes=w[1-2]";

/// A running job leaves one of `w1`'s CPUs free for ten minutes.
fn under_a_standing_plan(waiting: &str) -> (World, Arc<StandingPlan>) {
    let mut world = World::with(LARGE);
    _ = ["w=w1 t=10", "w=w2 c=2 t=30", waiting].map(|it| world.submit(&format!("p=wide {it}")));
    let standing = Plan::new(&world.state, |_| true, None).standing.unwrap();
    (world, standing)
}

fn starts_in_a_pass(world: &mut World, standing: &Arc<StandingPlan>, words: &str) -> bool {
    let job = world.submit(&format!("p=wide {words}"));
    assert!(world.state.job(job).unwrap().is_pending());
    let memory = PassMemory { standing: Some(standing.clone()), ..PassMemory::default() };
    let started = Pass::with_memory(&world.state, memory).next(&world.state, |_| true);
    started.into_iter().for_each(|events| world.happen(events));
    let was_backfilled = world.view(job).backfilled;
    world.cancel(OWNER, job).unwrap();
    was_backfilled
}

#[test]
fn a_pass_backfills_only_what_ends_before_a_standing_plans_booking() {
    let (mut world, standing) = under_a_standing_plan("c=2 t=5");
    assert!(!starts_in_a_pass(&mut world, &standing, "t=11"));
    assert!(starts_in_a_pass(&mut world, &standing, "t=9"));
}

#[test]
fn a_job_that_joins_a_group_after_the_plan_keeps_all_its_nodes_from_the_last_booking_on() {
    // `w1` stays busy for longer than `w2`, so the plan books `w2` and nothing on `w1`.
    for (has_joined, starts) in [(false, true), (true, false)] {
        let (mut world, _) = under_a_standing_plan("c=2 t=5");
        world.update(ROOT, only(JobId(1)), job_change::Field::AddMinutes(50)).unwrap();
        let standing = Plan::new(&world.state, |_| true, None).standing.unwrap();
        if has_joined {
            world.submit("p=wide c=2 t=5");
        }
        assert_eq!(starts_in_a_pass(&mut world, &standing, "t=100"), starts);
    }
}

#[test]
fn a_released_job_that_is_older_than_a_groups_bookings_keeps_its_nodes_too() {
    for (is_released, starts) in [(false, true), (true, false)] {
        let (mut world, _) = under_a_standing_plan("c=2 t=5 begin=60");
        world.submit("p=wide c=2 t=5");
        world.update(ROOT, only(JobId(1)), job_change::Field::AddMinutes(50)).unwrap();
        let standing = Plan::new(&world.state, |_| true, None).standing.unwrap();
        if is_released {
            world.wait(61);
        }
        assert_eq!(starts_in_a_pass(&mut world, &standing, "t=100"), starts);
    }
}

#[test]
fn a_pass_leaves_a_booked_job_its_room_under_a_shared_limit() {
    for (cpus, starts) in [(6, true), (5, false)] {
        let mut world = World::with(&format!("{ENFORCED}{LARGE}"));
        let lab = account("lab", "root", 1, &[directory::limit(limit::Kind::GrpTres, "cpu", cpus)]);
        world.edit(ROOT, [lab, member(OWNER, "lab", 1, &[])]).unwrap();
        _ = ["w=w1 t=60", "w=w2 c=2 t=30", "c=2 t=5"]
            .map(|it| world.submit(&format!("p=wide {it}")));
        let standing = Plan::new(&world.state, |_| true, None).standing.unwrap();
        assert_eq!(starts_in_a_pass(&mut world, &standing, "t=100"), starts);
    }
}

#[test]
fn a_standing_plan_does_not_serve_a_job_that_it_has_not_booked_or_another_configuration() {
    let (mut world, standing) = under_a_standing_plan("c=2 t=5");
    world.submit("p=wide N=2 c=2 t=5");
    assert!(!starts_in_a_pass(&mut world, &standing, "t=1"));

    let (mut world, standing) = under_a_standing_plan("c=2 t=5");
    let config = Config { kill_wait_s: 9, ..world.state.config().clone() };
    world.ask(ROOT, Action::Configure(config)).unwrap();
    assert!(!starts_in_a_pass(&mut world, &standing, "t=1"));
}

#[test]
fn passes_that_keep_their_order_start_what_fresh_ones_do() {
    let mut world = World::new();
    world.starts_jobs = false;
    let mut turns = KnownTurns::default();
    (1..=400).for_each(|job| _ = world.submit(&format!("t={job} nice={}", 1 + job * 7 % 31)));
    for round in 0..16 {
        let newest = world.submit(&format!("t=500 nice={}", round % 3));
        world
            .update(OWNER, only(JobId(newest.0 - 200)), job_change::Field::Nice(round % 2))
            .unwrap();
        let mut pass = Pass::with_memory(&world.state, PassMemory { turns, ..<_>::default() });
        let started = pass.next(&world.state, |_| true);
        assert_eq!(started, Pass::new(&world.state).next(&world.state, |_| true));
        world.apply(started.unwrap());
        turns = pass.into_turns();
    }
}
