//! Nodes that are set aside, and the jobs that are planned around them.

use muster_proto::v1::reserve::{End, Licenses, Wanted, Where};

use crate::world::*;

pub fn reservation(name: &str, nodes: &str, from_s: i64, minutes: u32) -> Reserve {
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

pub fn make(world: &mut World, reservation: Reserve) -> Result<(), Code> {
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

fn states<const N: usize>(world: &World, jobs: [muster_slurm::units::JobId; N]) -> [bool; N] {
    jobs.map(|job| world.view(job).state() == JobState::Running)
}

fn wanted(count: u32) -> Option<Wanted> {
    Some(Wanted { count, is_per_node: true, model: String::new() })
}

#[test]
fn reserved_cores_and_gpus_leave_the_rest_of_their_node_in_use() {
    let mut world = World::new();
    make(
        &mut world,
        Reserve { cores: wanted(1), gpus: wanted(1), ..reservation("few", "g1", 0, 600) },
    )
    .unwrap();
    let jobs =
        ["w=g1 gpu=1", "w=g1 c=2", "R=few gpu=1", "R=few", "w=g1"].map(|words| world.submit(words));
    world.backfill();
    assert_eq!(states(&world, jobs), [true, true, true, false, false]);
    // What the reservation's job gives back stays the reservation's.
    world.cancel(OWNER, jobs[3]).unwrap();
    world.finish(jobs[2], exited(0));
    world.finish(jobs[1], exited(0));
    let others = [world.submit("w=g1 gpu=1"), jobs[4]];
    world.backfill();
    assert_eq!(states(&world, others), [false, true]);
}

#[test]
fn reserved_licences_are_kept_from_other_jobs() {
    let mut world = World::with("Licenses=solver:3");
    let licenses = Some(Licenses { counted: spec("L=2").licenses });
    make(
        &mut world,
        Reserve {
            licenses,
            any_nodes: Some(true),
            r#where: None,
            ..reservation("paid", "", 0, 600)
        },
    )
    .unwrap();
    let jobs = ["L=1", "L=1", "R=paid L=2", "R=paid L=1"].map(|words| world.submit(words));
    world.backfill();
    assert_eq!(states(&world, jobs), [true, false, true, false]);
}

#[test]
fn a_magnetic_reservation_draws_in_only_those_it_admits() {
    let mut world = World::new();
    make(&mut world, Reserve { magnetic: Some(true), ..reservation("pull", "n2", 0, 600) })
        .unwrap();
    let jobs = [world.submit("c=4"), world.submit("c=4"), world.submit_as(OWNER + 1, "")];
    assert_eq!(world.statuses(jobs), ["n2", "n1", "g1"]);
    assert_eq!(jobs.map(|job| world.view(job).spec.unwrap().reservation), ["pull", "", ""]);
}

#[test]
fn a_flexible_reservations_jobs_may_go_beyond_it() {
    let mut world = World::new();
    make(&mut world, Reserve { flex: Some(true), ..reservation("base", "n2", 0, 10) }).unwrap();
    let jobs = ["R=base c=4", "R=base c=4"].map(|words| world.submit(words));
    world.wait(700);
    assert_eq!(world.statuses(jobs), ["n2", "n1"]);
}

#[test]
fn a_daily_reservation_moves_on_and_keeps_long_jobs_off() {
    let mut world = World::with("PartitionName=long Nodes=n1");
    let recurrence =
        Some(Recurrence { period: recurrence::Period::Daily.into(), offsets: Vec::new() });
    make(&mut world, Reserve { recurrence, ..reservation("class", "n1", 0, 60) }).unwrap();
    world.wait(3600);
    assert_eq!(world.state.reservation("class").unwrap().start_ms, 86_400_000);
    let jobs = ["p=long t=1400", "p=long t=1300"].map(|words| world.submit(words));
    world.backfill();
    assert_eq!(states(&world, jobs), [false, true]);
}

#[test]
fn a_floating_reservation_admits_only_short_jobs() {
    let mut world = World::new();
    make(&mut world, Reserve { floats: true, ..reservation("soon", "n1", 1800, 60) }).unwrap();
    world.wait(7200);
    let jobs = ["w=n1 t=31", "w=n1 t=29"].map(|words| world.submit(words));
    world.backfill();
    assert_eq!(states(&world, jobs), [false, true]);
}

#[test]
fn a_chosen_node_that_fails_is_replaced_unless_the_reservation_is_static() {
    for (is_static, node) in [(false, "n2"), (true, "n1")] {
        let mut world = World::new();
        make(&mut world, Reserve { is_static: Some(is_static), ..reservation("one", "1", 0, 60) })
            .unwrap();
        world.set_nodes("n1", update_nodes::Change::Down);
        world.review();
        assert_eq!(world.state.reservation("one").unwrap().nodes, [node]);
    }
}

#[test]
fn an_idle_reservation_is_purged() {
    let mut world = World::new();
    make(&mut world, Reserve { purge_after_s: Some(300), ..reservation("once", "n1", 0, 600) })
        .unwrap();
    let job = world.submit("R=once");
    world.wait(1000);
    world.finish(job, exited(0));
    for (seconds, is_left) in [(299, true), (1, false)] {
        world.wait(seconds);
        world.review();
        assert_eq!(world.state.reservation("once").is_some(), is_left);
    }
}
