//! Each kind of override, with who gained and who waited.

use muster_core::fairness::AuditScope;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::limit::Kind::MaxJobs;
use muster_slurm::units::{JobId, Time};

use super::{ALICE, BOB, WHOLE, audit, reserve};
use crate::accounting::directory::*;
use crate::world::*;

/// Each override as `KIND +GAINED -WAITED >STARTED`.
fn listed_of(world: &World, scope: AuditScope) -> Vec<String> {
    let ids = |side: Option<Affected>| {
        Vec::from_iter(side.unwrap().jobs.into_iter().map(|job| job.id)).join(",")
    };
    let summary = |it: Override| {
        let next = Vec::from_iter(it.started_next.iter().map(|job| &*job.id)).join(",");
        format!("{:?} +{} -{} >{next}", it.kind(), ids(it.gained), ids(it.waited))
    };
    audit(world, scope).1.into_iter().map(summary).collect()
}

fn listed(world: &World) -> Vec<String> {
    listed_of(world, AuditScope::default())
}

/// Job 1 runs. Alice's jobs 2 and 3 wait for its node, and then Bob's job 4.
fn queue() -> World {
    let mut world =
        World::with("PartitionName=fast Nodes=n1 PriorityTier=5\nPriorityType=priority/basic");
    for owner in [ALICE, ALICE, ALICE, BOB] {
        world.submit_as(owner, WHOLE);
    }
    world
}

fn hold(world: &mut World, caller: u32, job: u64, hold: Hold) {
    let hold = SetHold { filter: only(JobId(job)), hold: hold.into(), after: 0 };
    world.ask(caller, Action::SetHold(hold)).unwrap();
}

fn update(world: &mut World, caller: u32, job: u64, field: Field) {
    world.update(caller, only(JobId(job)), field).unwrap();
}

#[test]
fn each_override_of_a_job_says_who_gained_and_who_waited() {
    type Act = fn(&mut World);
    let cases: [(Act, &str); 8] = [
        (|it| update(it, ROOT, 4, Field::Priority(u32::MAX - 1)), "Priority +4 -2,3 >4"),
        (|it| update(it, ROOT, 3, Field::Nice(-5)), "Nice +3 -2 >3"),
        (|it| update(it, ROOT, 2, Field::Nice(5)), "Nice +3,4 -2 >3"),
        (|it| _ = it.submit_as(ROOT, "w=n1 c=4 nice=-1"), "Nice +5 -2,3,4 >5"),
        (|it| _ = it.ask(ROOT, Action::Top(3)).unwrap(), "Top +3,4 -2 >3"),
        (|it| update(it, ROOT, 1, Field::AddMinutes(10)), "TimeLimit +1 -2,3,4 >2"),
        (|it| hold(it, ROOT, 2, Hold::Admin), "Hold +3,4 -2 >3"),
        (|it| reserve(it, "n1", BOB), "Reservation + -2,3,4 >"),
    ];
    for (act, expected) in cases {
        let mut world = queue();
        act(&mut world);
        world.finish(JobId(1), exited(0));
        assert_eq!(listed(&world), [expected]);
    }
}

#[test]
fn a_suspension_is_to_the_gain_of_what_starts_on_its_nodes() {
    let mut world = queue();
    world.ask(ROOT, Action::Suspend(Suspend { filter: only(JobId(1)), ..<_>::default() })).unwrap();
    assert_eq!(listed(&world), ["Suspend +2 -1 >2"]);
}

#[test]
fn what_owners_may_do_to_their_own_jobs_is_no_override() {
    let mut world = queue();
    hold(&mut world, ALICE, 2, Hold::User);
    update(&mut world, ALICE, 3, Field::Nice(5));
    update(&mut world, ALICE, 3, Field::Nice(2));
    update(&mut world, BOB, 4, Field::AddMinutes(10));
    assert_eq!(listed(&world), [""; 0]);
}

#[test]
fn a_raised_limit_and_a_reset_are_listed_and_a_lowered_limit_is_not() {
    let mut world = World::with(&format!("{ENFORCED}PriorityWeightFairshare=1000"));
    let most = |jobs| member(ALICE, "lab", 1, &[limit(MaxJobs, "", jobs)]);
    world
        .edit(ROOT, [account("lab", "root", 1, &[]), most(5), member(BOB, "lab", 1, &[])])
        .unwrap();
    world.edit(ROOT, [most(1)]).unwrap();
    world.submit(WHOLE);
    world.submit(WHOLE);
    world.submit_as(BOB, WHOLE);
    world.wait(60);
    world.edit(ROOT, [most(2)]).unwrap();
    let alice = world.association("lab", Some(ALICE)).id;
    world.edit(ROOT, [vec![Edit::ResetAssociation(alice)]]).unwrap();
    assert_eq!(listed(&world), ["Limit +2 - >", "Usage +2 -3 >"]);
}

#[test]
fn some_tasks_of_an_array_are_followed_by_their_names() {
    let mut world = queue();
    let array = world.submit_as(BOB, "w=n1 c=4 a=0-9");
    world.update(ROOT, some(array, "7"), Field::Priority(u32::MAX - 1)).unwrap();
    assert_eq!(listed(&world), ["Priority +5_7 -2,3,4,5_[0-6,8-9] >"]);
}

#[test]
fn overrides_are_selected_by_period_job_and_user_and_their_lists_are_bounded() {
    let mut world = queue();
    update(&mut world, ROOT, 3, Field::Nice(-5));
    world.wait(60);
    (0..30).for_each(|_| _ = world.submit_as(BOB, WHOLE));
    hold(&mut world, ROOT, 4, Hold::Admin);
    let kinds =
        |scope| Vec::from_iter(audit(&world, scope).1.iter().map(|it| format!("{:?}", it.kind())));
    let all = AuditScope::default;
    assert_eq!(kinds(AuditScope { period: Time(1000)..=Time::FOR_EVER, ..all() }), ["Hold"]);
    assert_eq!(kinds(AuditScope { jobs: vec![(JobId(2), None)], ..all() }), ["Nice"]);
    assert_eq!(kinds(AuditScope { jobs: vec![(JobId(34), None)], ..all() }), ["Hold"]);
    assert_eq!(kinds(AuditScope { users: vec!["u1001".into()], ..all() }), ["Hold"]);
    assert_eq!(kinds(AuditScope { users: vec!["0".into()], ..all() }), ["Nice", "Hold"]);
    let gained = audit(&world, all()).1.pop().unwrap().gained.unwrap();
    assert_eq!((gained.jobs.len(), gained.more_jobs, gained.users), (10, 20, vec!["u1001".into()]));
}
