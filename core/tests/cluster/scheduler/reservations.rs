//! Nodes that are set aside, and the jobs that are planned around them.

use muster_proto::v1::reserve::{End, Where};

use crate::world::*;

fn reservation(name: &str, nodes: &str, from_s: i64, minutes: u32) -> Reserve {
    Reserve {
        name: name.into(),
        create: true,
        start_ms: Some(from_s * 1000),
        end: Some(End::DurationMinutes(minutes)),
        r#where: Some(nodes.parse().map_or(Where::Nodes(nodes.into()), Where::NodeCount)),
        users: Some(NameChange { names: vec![user(OWNER).name], ..NameChange::default() }),
        ..Reserve::default()
    }
}

fn make(world: &mut World, reservation: Reserve) -> Result<(), Code> {
    world.ask(ROOT, Action::Reserve(reservation)).map(drop)
}

#[test]
fn a_reservation_serves_its_own_from_its_start_to_its_end() {
    let mut world = World::new();
    make(&mut world, reservation("course", "n2", 60, 10)).unwrap();
    assert_eq!(world.ask(OWNER + 1, submit("R=course")), Err(Code::ReservationDenied));
    assert_eq!(world.ask(OWNER, submit("R=course N=2")), Err(Code::NoSuchNodes));
    let jobs = ["w=n2", "R=course c=4", "R=course"].map(|words| world.submit(words));
    let barred = "ReqNodeNotAvail, May be reserved for other job";
    assert_eq!(world.statuses(jobs), [barred, "Reservation", "Reservation"]);
    world.wait(60);
    assert_eq!(world.statuses(jobs), [barred, "n2", "Resources"]);
    assert_eq!(world.ask(ROOT, Action::Unreserve("course".into())), Err(Code::ReservationInUse));
    world.wait(600);
    world.finish(jobs[1], exited(0));
    assert_eq!(world.statuses(jobs), ["n2", "Timeout", "ReservationDeleted"]);
}

#[test]
fn jobs_are_planned_around_maintenance() {
    for lines in ["", "SchedulerType=sched/builtin"] {
        let mut world = World::with(lines);
        make(
            &mut world,
            Reserve { maintenance: Some(true), ..reservation("work", "ALL", 1800, 60) },
        )
        .unwrap();
        let jobs = ["t=31", "t=29"].map(|words| world.submit(words));
        world.backfill();
        assert_eq!(world.statuses(jobs), ["ReqNodeNotAvail, Reserved for maintenance", "n1"]);
        assert_eq!(world.forecast(jobs[0]), Some((5400, "n1".into())));
    }
}

#[test]
fn a_reservation_is_not_made_over_jobs_or_another() {
    let mut world = World::new();
    world.submit("w=n1 t=10");
    assert_eq!(make(&mut world, reservation("a", "n1", 599, 5)), Err(Code::NodesBusy));
    make(&mut world, reservation("a", "n1", 600, 5)).unwrap();
    assert_eq!(make(&mut world, reservation("a", "n2", 0, 5)), Err(Code::ReservationNameTaken));
    assert_eq!(make(&mut world, reservation("b", "n1", 899, 5)), Err(Code::ReservationOverlap));
    assert_eq!(make(&mut world, reservation("b", "4", 0, 5)), Err(Code::NodesBusy));
    make(&mut world, reservation("", "2", 0, 5)).unwrap();
    assert_eq!(world.state.reservation("u1000_1").unwrap().nodes, ["n2", "g1"]);
    make(&mut world, Reserve { ignore_jobs: Some(true), ..reservation("c", "n1", 0, 5) }).unwrap();
    assert_eq!(world.ask(OWNER, Action::Unreserve("c".into())), Err(Code::AccessDenied));
}

#[test]
fn an_account_has_to_exist_where_associations_are_enforced() {
    let mut world = World::with("AccountingStorageEnforce=associations");
    for (account, expected) in [("misspelt", Err(Code::InvalidAccount)), ("Root", Ok(()))] {
        let request = Reserve {
            create: true,
            accounts: Some(NameChange { names: vec![account.into()], ..<_>::default() }),
            end: Some(reserve::End::DurationMinutes(10)),
            r#where: Some(reserve::Where::Nodes("n1".into())),
            ..Reserve::default()
        };
        assert_eq!(world.ask(ROOT, Action::Reserve(request)).map(drop), expected);
    }
}
