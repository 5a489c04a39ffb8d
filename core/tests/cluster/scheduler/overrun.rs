//! Jobs that run past their time limit or their reservation.

use muster_core::sessions::NodeSessions;
use muster_proto::v1::order::Kind;

use super::reservations::{make, reservation};
use crate::world::*;

#[test]
fn a_node_is_told_the_over_time_of_the_jobs_partition() {
    let mut world = World::with(
        "OverTimeLimit=5\nPartitionName=strict Nodes=n1 OverTimeLimit=0
        PartitionName=lax Nodes=n1 OverTimeLimit=UNLIMITED",
    );
    ["p=all", "p=strict", "p=lax"]
        .into_iter()
        .for_each(|it| _ = world.submit(&format!("w=n1 {it}")));
    let orders = NodeSessions::default().open(&world.state, "n1", [].into_iter());
    let told = orders.into_iter().map(|it| match it.order {
        Kind::Launch(launch) => launch.over_time_minutes,
        other => panic!("{other:?}"),
    });
    assert_eq!(Vec::from_iter(told), [5, 0, u32::MAX]);
}

#[test]
fn a_plan_counts_on_the_time_limit_until_a_job_has_passed_it() {
    for (minutes, start) in [("0", 604), ("5", 900), ("UNLIMITED", 901)] {
        let mut world = World::with(&format!("OverTimeLimit={minutes}"));
        let [_, next] = [(); 2].map(|()| world.submit("w=n1 c=4 t=10"));
        assert_eq!(world.forecast(next).unwrap().0, 600);
        world.wait(601);
        assert_eq!(world.forecast(next).unwrap().0, start);
    }
}

#[test]
fn only_running_jobs_outlast_a_reservation() {
    let mut world = World::with("ResvOverRun=5");
    make(&mut world, Reserve { magnetic: Some(true), ..reservation("course", "n2", 0, 10) })
        .unwrap();
    let jobs = ["R=course", "R=course c=4"].map(|words| world.submit(words));
    let other = world.submit_as(1, "w=n2");
    world.wait(600);
    assert_eq!(world.statuses([jobs[0], jobs[1], other]), ["n2", "Reservation", "n2"]);
    assert_eq!(world.ask(OWNER, submit("R=course")), Err(Code::ReservationDenied));
    assert_eq!(make(&mut world, reservation("next", "n2", 700, 10)), Err(Code::NodesBusy));
    world.wait(299);
    world.review();
    assert_eq!(world.status(jobs[0]), "n2");
    world.wait(1);
    world.finish(jobs[0], exited(0));
    assert_eq!(world.statuses(jobs), ["Timeout", "ReservationDeleted"]);
}

#[test]
fn an_overrun_ends_with_its_last_job_or_with_an_extension() {
    for is_extended in [false, true] {
        let mut world = World::with("ResvOverRun=UNLIMITED");
        make(&mut world, reservation("course", "n2", 0, 10)).unwrap();
        let jobs = ["R=course c=4", "R=course"].map(|words| world.submit(words));
        world.wait(1000);
        if is_extended {
            let end = Some(reserve::End::DurationMinutes(60));
            make(&mut world, Reserve { name: "course".into(), end, ..Reserve::default() }).unwrap();
        }
        world.finish(jobs[0], exited(0));
        world.review();
        assert_eq!(world.status(jobs[1]), if is_extended { "n2" } else { "ReservationDeleted" });
    }
}

#[test]
fn a_reservation_that_repeats_moves_on_while_its_jobs_overrun() {
    for (minutes, status) in [(5, "Completing"), (50, "n2")] {
        let mut world = World::with(&format!("ResvOverRun={minutes}"));
        let recurrence =
            Some(Recurrence { period: recurrence::Period::Hourly.into(), offsets: Vec::new() });
        make(&mut world, Reserve { recurrence, ..reservation("class", "n2", 0, 10) }).unwrap();
        let job = world.submit("R=class t=600");
        world.wait(600);
        assert_eq!(world.state.reservation("class").unwrap().start_ms, 3_600_000);
        world.wait(minutes * 60 - 1);
        assert_eq!(world.status(job), "n2");
        world.wait(1);
        assert_eq!(world.status(job), status);
        assert_eq!(world.state.reservation("class").unwrap().overrun_end_ms, None);
    }
}
