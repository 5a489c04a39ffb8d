//! Each cause of an exception, with schedulers that cheat.

use muster_core::fairness::AuditScope;
use muster_core::schedule::{Pass, Plan};
use muster_core::state::State;
use muster_proto::v1::event::Kind;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::limit::Kind::{MaxJobs, MaxTres};
use muster_slurm::cost::CostGauge;
use muster_slurm::units::JobId;

use super::{ALICE, BOB, WHOLE, audit, reserve};
use crate::accounting::directory::*;
use crate::world::*;

fn said_of(world: &World, scope: AuditScope) -> Vec<String> {
    audit(world, scope).0.iter().map(|it| format!("{}: {it}", it.cause.name())).collect()
}

fn said(world: &World) -> Vec<String> {
    said_of(world, AuditScope::default())
}

/// Starts a job as if it waited alone in `seen`, and then alters the event.
fn cheat(world: &mut World, mut seen: State, job: JobId, alter: impl Fn(&mut JobStarted)) {
    let others = seen.jobs(..).filter(|it| it.is_pending() && it.id() != job).map(|it| it.id());
    seen = State::setting_aside(seen.facts().clone(), Vec::from_iter(others));
    let mut events = Pass::new(&seen).next(&seen, |_| true).unwrap();
    let Some(Kind::JobStarted(started)) = events.last_mut() else { panic!("{events:?}") };
    alter(started);
    world.apply(events);
}

fn favour(world: &mut World, job: JobId, backfilled: bool) {
    cheat(world, world.state.clone(), job, |started| started.backfilled = backfilled);
}

/// Job 1 runs, and then Alice's job and Bob's wait for half a minute.
fn contest(lines: &str, [running, alices, bobs]: [&str; 3]) -> (World, [JobId; 3]) {
    let mut world = World::with(lines);
    let first = world.submit(running);
    world.starts_jobs = false;
    let jobs = [first, world.submit_as(ALICE, alices), world.submit_as(BOB, bobs)];
    world.wait(30);
    (world, jobs)
}

#[test]
fn a_favoured_start_is_caught_whatever_it_is_marked_as() {
    let passed = "UNEXPLAINED: job 3 of u1001 starts before job 2 of u1000,";
    for (lines, backfilled, words) in [
        ("", false, "on nodes that were kept for that job"),
        ("", true, "which could have run in its place"),
        ("SchedulerType=sched/builtin", true, "on nodes that were kept for that job"),
    ] {
        let (mut world, [first, _, bobs]) = contest(lines, [WHOLE; 3]);
        world.finish(first, exited(0));
        favour(&mut world, bobs, backfilled);
        assert_eq!(said(&world), [format!("{passed} {words}")]);
    }
}

#[test]
fn a_backfill_must_not_delay_the_first_job() {
    let passed = "job 3 of u1001 starts before job 2 of u1000,";
    for (alices, bobs, cause, words) in [
        (WHOLE, "w=n1 t=5", "backfill", "which has to wait anyway"),
        (WHOLE, "w=n1 t=50", "UNEXPLAINED", "and delays it"),
        ("N=4 c=4", "w=n1 t=5", "backfill", "which has to wait anyway"),
        ("N=4 c=4", "w=n1 t=50", "undecided", "and may delay it, but a node may have been silent"),
    ] {
        let (mut world, [.., job]) = contest("", ["w=n1 c=2 t=10", alices, bobs]);
        favour(&mut world, job, true);
        assert_eq!(said(&world), [format!("{cause}: {passed} {words}")]);
    }
}

#[test]
fn a_favour_among_backfills_is_caught() {
    let (mut world, [first, ..]) = contest("", ["w=n1 c=2 t=10", "N=4 c=4", "N=4 c=4"]);
    world.submit_as(ALICE, "w=n1 c=2 t=5");
    let bobs = world.submit_as(BOB, "w=n1 c=2 t=5");
    world.wait(5);
    favour(&mut world, bobs, true);
    assert_eq!(world.status(first), "n1");
    let words = "job 5 of u1001 starts before job 4 of u1000, which could have run in its place";
    assert_eq!(said(&world), [format!("UNEXPLAINED: {words}")]);
}

#[test]
fn a_plan_that_is_older_than_a_job_did_not_wrong_it() {
    let mut world = World::new();
    world.submit("w=n1 c=2 t=10");
    world.submit(WHOLE);
    world.submit_as(BOB, "w=n1 c=2 t=5 nice=5");
    let mut plan = Plan::new(&world.state, |_| true, None);
    world.submit("w=n1 c=2 t=5");
    world.wait(1);
    world.apply(plan.next(&world.state, |_| true).unwrap());
    let words = "before job 4 of u1000, but the scheduler may have seen an earlier queue";
    assert_eq!(said(&world), [format!("undecided: job 3 of u1001 starts {words}")]);
}

#[test]
fn a_false_priority_and_a_change_that_nobody_asked_for_are_caught() {
    let (mut world, [first, alices, bobs]) = contest("PriorityType=priority/basic", [WHOLE; 3]);
    world.finish(first, exited(0));
    let seen = world.state.clone();
    cheat(&mut world, seen, alices, |started| started.priority = Some(7));
    let spec = Some(JobSpec { nice: -9, ..world.state.job(bobs).unwrap().whole_spec() });
    world.apply(vec![Kind::JobUpdated(JobUpdated { job: bobs.0, spec, ..<_>::default() }.into())]);
    assert_eq!(
        said(&world),
        [
            "UNEXPLAINED: job 2 of u1000 starts with the priority 7 in the log, where the policy gives 2147483648",
            "UNEXPLAINED: job 3 of u1001 has its nice value changed, and nobody asked for that",
        ]
    );
}

fn one_job_each() -> World {
    let mut world = World::with(ENFORCED);
    let one = [limit(MaxJobs, "", 1)];
    let members = [ALICE, BOB].map(|uid| member(uid, "lab", 1, &one)).concat();
    world.edit(ROOT, [account("lab", "root", 1, &[]), members]).unwrap();
    world
}

#[test]
fn a_job_at_a_limit_or_without_its_nodes_may_be_passed() {
    let mut world = one_job_each();
    world.submit("");
    world.submit("");
    world.submit_as(BOB, "nice=100000");
    let passed = "job 3 of u1001 starts before job 2 of u1000, which";
    assert_eq!(said(&world), [format!("limit: {passed} waits for AssocMaxJobsLimit")]);

    let mut world = World::new();
    world.submit("");
    world.set_nodes("g2", update_nodes::Change::Drain);
    world.submit("N=4");
    world.submit_as(BOB, "");
    assert_eq!(said(&world), [format!("outage: {passed} needs nodes that are out of service")]);
}

#[test]
fn a_job_that_breaks_a_limit_only_as_it_is_placed_keeps_nothing_for_the_whole_pass() {
    let mut world = World::with(ENFORCED);
    let alice = member(ALICE, "lab", 1, &[limit(MaxTres, "cpu", 2)]);
    world.edit(ROOT, [account("lab", "root", 1, &[]), alice, member(BOB, "lab", 1, &[])]).unwrap();
    world.starts_jobs = false;
    world.submit("w=n1 exclusive");
    let bobs = [(); 2].map(|()| world.submit_as(BOB, "w=n1 nice=100000"));
    world.starts_jobs = true;
    world.wait(30);
    assert_eq!(world.statuses(bobs), ["n1", "n1"]);
    let said = said(&world);
    assert!(said.len() == 2 && !said.concat().contains("UNEXPLAINED"), "{said:?}");
}

#[test]
fn a_start_that_breaks_a_limit_or_a_rule_of_access_is_caught() {
    type Restriction = fn(&mut World);
    fn configure(world: &mut World, settings: &str) {
        let lines = format!("{ENFORCED}PartitionName=some {settings}");
        world.ask(ROOT, Action::Configure(parse(&lines))).unwrap();
    }
    let cases: [(Restriction, &str); 6] = [
        (
            |world| world.edit(ROOT, [member(BOB, "lab", 1, &[limit(MaxJobs, "", 0)])]).unwrap(),
            "in spite of MaxJobs=0 of u1001 in lab",
        ),
        (
            |world| configure(world, "Nodes=ALL DenyAccounts=lab"),
            "in the partition some, which does not admit the account lab",
        ),
        (
            |world| configure(world, "Nodes=ALL DenyQos=normal"),
            "in the partition some, which does not admit the QOS normal",
        ),
        (
            |world| configure(world, "Nodes=ALL MaxTime=5"),
            "in the partition some, beyond its MaxTime",
        ),
        (
            |world| configure(world, "Nodes=ALL State=DOWN"),
            "in the partition some, which is not up",
        ),
        (|world| reserve(world, "n1", ALICE), "on n1, and would run into the reservation kept"),
    ];
    for (restrict, words) in cases {
        let mut world = one_job_each();
        world.starts_jobs = false;
        configure(&mut world, "Nodes=ALL");
        let job = world.submit_as(BOB, "p=some w=n1 t=10");
        let unrestricted = world.state.clone();
        restrict(&mut world);
        cheat(&mut world, unrestricted, job, |_| {});
        assert_eq!(said(&world), [format!("UNEXPLAINED: job 1 of u1001 starts {words}")]);
    }
}

#[test]
fn a_start_by_an_override_names_it_to_each_job_that_it_passed() {
    let (mut world, [first, _, bobs]) = contest("", [WHOLE; 3]);
    let later = world.submit(WHOLE);
    let last = world.submit_as(BOB, WHOLE);
    world.update(ROOT, only(last), Field::Priority(4_000_000_000)).unwrap();
    let cause = format!("because of #{} by u0@login", world.log.last().unwrap().index);
    world.starts_jobs = true;
    world.finish(first, exited(0));
    let passing =
        |job: &str| [format!("override: job 5 of u1001 starts before job {job}, {cause}")];
    assert_eq!(said(&world), passing("2 of u1000"));
    let about = |job| said_of(&world, AuditScope { jobs: vec![(job, None)], ..<_>::default() });
    assert_eq!(about(later), passing("4 of u1000"));
    assert_eq!(about(bobs), passing("3 of u1001"));
    assert!(about(first).is_empty());
}

/// A queue with this many kinds of job for one node. Job 1 runs, and then `ends` jobs end in turn.
fn long_queue(kinds: u32, ends: u64) -> World {
    let mut world = World::new();
    world.submit(WHOLE);
    let first = world.state.job(JobId(1)).unwrap().whole_spec();
    let submitted = world.log.iter().find_map(|it| match it.event.clone()?.kind? {
        Kind::JobSubmitted(submitted) => Some(*submitted),
        _ => None,
    });
    let submitted = submitted.unwrap();
    let others = (1..kinds).map(|nice| {
        let spec = Some(JobSpec { nice: nice as i32, ..first.clone() });
        Kind::JobSubmitted(
            JobSubmitted { job: u64::from(nice) + 1, spec, ..submitted.clone() }.into(),
        )
    });
    world.apply(others.collect());
    (1..=ends).for_each(|job| world.finish(JobId(job), exited(0)));
    world
}

#[test]
fn a_start_costs_the_same_in_a_longer_queue() {
    let cost_of_starts = |kinds| {
        let world = long_queue(kinds, 60);
        let cost = |judges_starts| {
            let gauge = CostGauge::start();
            assert!(said_of(&world, AuditScope { judges_starts, ..<_>::default() }).is_empty());
            gauge.read().0
        };
        cost(true) - cost(false)
    };
    assert!(cost_of_starts(1280) < cost_of_starts(320) * 3 / 2);
}

#[test]
fn in_a_long_queue_a_job_must_be_passed_twice() {
    let mut world = long_queue(200, 0);
    world.starts_jobs = false;
    let mut running = JobId(1);
    for job in [JobId(100), JobId(101)] {
        world.wait(30);
        world.finish(running, exited(0));
        favour(&mut world, job, false);
        running = job;
    }
    let causes = audit(&world, AuditScope::default()).0.into_iter().map(|it| it.cause.name());
    assert_eq!(Vec::from_iter(causes), ["undecided", "UNEXPLAINED"]);
}
