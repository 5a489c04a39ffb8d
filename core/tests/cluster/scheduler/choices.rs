//! Jobs that leave the scheduler a choice: of time, features, QOS, nodes or order.

use muster_proto::v1::limit::Kind;
use muster_proto::v1::qos::Flag;
use muster_slurm::units::JobId;

use super::reservations::{make, reservation};
use crate::accounting::directory::{ENFORCED, account, limit, member};
use crate::world::*;

fn spec_of(world: &World, job: JobId) -> JobSpec {
    world.view(job).spec.unwrap()
}

fn with_qos(lines: &str, all: impl IntoIterator<Item = Qos>) -> World {
    let mut world = World::with(&format!("{ENFORCED}{lines}"));
    world.edit(ROOT, [account("lab", "root", 1, &[]), member(OWNER, "lab", 1, &[])]).unwrap();
    all.into_iter().for_each(|qos| world.add_qos(qos));
    world
}

fn qos(name: &str, limits: &[Limit]) -> Qos {
    Qos { name: name.into(), limits: limits.into(), ..Qos::default() }
}

#[test]
fn a_job_with_a_least_time_gets_what_fits() {
    let mut world = World::new();
    make(&mut world, Reserve { maintenance: Some(true), ..reservation("work", "n1", 1800, 60) })
        .unwrap();
    let jobs = [
        "w=n1 t=90 time-min=10",
        "w=n1 t=90 time-min=40",
        "w=n2 t=90 time-min=10",
        "w=n2 t=90 time-min=10 deadline=1200",
    ];
    let jobs = jobs.map(|words| world.submit(words));
    world.backfill();
    assert_eq!(
        world.statuses(jobs),
        ["n1", "ReqNodeNotAvail, Reserved for maintenance", "n2", "n2"]
    );
    assert_eq!(jobs.map(|job| spec_of(&world, job).time_limit_minutes()), [30, 90, 90, 20]);
    assert_eq!(world.ask(OWNER, submit("t=5 time-min=6")), Err(Code::InvalidTimeMin));
}

#[test]
fn a_preference_is_met_if_it_can_be_at_once() {
    let mut world = World::with("NodeName=f1 CPUs=4 RealMemory=1000 Features=fast Weight=9");
    let jobs = ["prefer=fast c=4", "prefer=fast c=4"].map(|words| world.submit(words));
    assert_eq!(world.statuses(jobs), ["f1", "n1"]);
    assert_eq!(world.ask(OWNER, submit("prefer=absent")), Err(Code::InvalidPreference));
}

#[test]
fn a_job_starts_under_the_first_qos_with_room() {
    let high = Qos { priority: 9, ..qos("high", &[limit(Kind::MaxJobs, "", 1)]) };
    let mut world = with_qos("", [high, qos("low", &[limit(Kind::MaxJobs, "", 1)])]);
    let jobs = ["q=low,high"; 3].map(|words| world.submit(words));
    assert_eq!(jobs.map(|job| spec_of(&world, job).qos), ["high", "low", "high"]);
    assert_eq!(world.statuses(jobs), ["n1", "n1", "QOSMaxJobsPerUserLimit"]);
    world.finish(jobs[1], exited(0));
    assert_eq!((world.status(jobs[2]), spec_of(&world, jobs[2]).qos), ("n1".into(), "low".into()));
}

#[test]
fn more_nodes_may_be_named_than_are_needed() {
    let mut world = World::new();
    let jobs = ["w=n2 c=4", "N=1 w=n2,g2 c=4", "N=1 w=n2,g2"].map(|words| world.submit(words));
    assert_eq!(world.statuses(jobs), ["n2", "g2", "Resources"]);
}

#[test]
fn only_so_many_jobs_accrue_and_the_next_takes_a_free_place() {
    let mut world = with_qos("", [qos("few", &[limit(Kind::MaxJobsAccrue, "", 2)])]);
    world.submit("w=n1 c=4");
    let jobs = ["q=few w=n1"; 3].map(|words| world.submit(words));
    let accrues = |world: &World| jobs.map(|job| world.view(job).accrue_ms);
    world.review();
    assert_eq!(accrues(&world), [Some(0), Some(0), None]);
    world.wait(10);
    world.cancel(OWNER, jobs[0]).unwrap();
    world.review();
    assert_eq!(accrues(&world)[1..], [Some(0), Some(10_000)]);
}

#[test]
fn a_job_of_a_qos_that_reserves_nothing_is_overtaken() {
    for (flags, status) in [(vec![], "Priority"), (vec![Flag::NoReserve.into()], "n1")] {
        let mut world = with_qos("", [Qos { flags, ..qos("filler", &[]) }]);
        let jobs = ["w=n1 c=2 t=10", "q=filler w=n1 c=4", "w=n1 c=2 t=60"]
            .map(|words| world.submit(words));
        world.backfill();
        assert_eq!(world.status(jobs[2]), status);
    }
}

#[test]
fn a_job_is_not_preempted_while_it_is_exempt() {
    let high = Qos { priority: 9, preempt: vec!["low".into()], ..qos("high", &[]) };
    let low = Qos { preempt_exempt_s: Some(300), ..qos("low", &[]) };
    let mut world = with_qos("PreemptType=preempt/qos\nPreemptMode=CANCEL", [low, high]);
    let [low, _] = ["q=low w=n1 c=4", "q=high w=n1"].map(|words| world.submit(words));
    for (seconds, is_leaving) in [(299, false), (1, true)] {
        world.wait(seconds);
        world.backfill();
        assert_eq!(world.state.job(low).unwrap().running().unwrap().is_leaving(), is_leaving);
    }
}

#[test]
fn a_qos_limits_the_minutes_that_one_user_has_running() {
    let mut world = with_qos("", [qos("short", &[limit(Kind::MaxTresRunMinsPerUser, "cpu", 100)])]);
    let jobs = ["q=short c=2 t=30", "q=short c=2 t=30"].map(|words| world.submit(words));
    assert_eq!(world.statuses(jobs), ["n1", "MaxCpuRunMinsPerUser"]);
}

#[test]
fn a_limit_factor_scales_the_limits_of_associations() {
    let mut world =
        with_qos("", [Qos { limit_factor_millionths: Some(2_000_000), ..qos("double", &[]) }]);
    world.edit(ROOT, [account("lab", "root", 1, &[limit(Kind::GrpTres, "cpu", 2)])]).unwrap();
    let jobs = ["q=double c=4", "q=double"].map(|words| world.submit(words));
    assert_eq!(world.statuses(jobs), ["n1", "AssocGrpCpuLimit"]);
}

#[test]
fn top_reorders_only_the_owners_jobs() {
    let mut world = World::new();
    let jobs = ["w=n1 c=4"; 4].map(|words| world.submit(words));
    assert_eq!(world.ask(OWNER, Action::Top(jobs[3].0)), Err(Code::AccessDenied));
    world.ask(ROOT, Action::Configure(parse("SchedulerParameters=enable_user_top"))).unwrap();
    assert_eq!(world.ask(OWNER + 1, Action::Top(jobs[3].0)), Err(Code::AccessDenied));
    world.ask(OWNER, Action::Top(jobs[3].0)).unwrap();
    world.finish(jobs[0], exited(0));
    assert_eq!(world.status(jobs[3]), "n1");
}

#[test]
fn a_node_resumes_by_itself_when_it_was_told_to() {
    let mut world = World::new();
    let change = update_nodes::Change::Drain.into();
    let drain = UpdateNodes {
        nodes: "ALL".into(),
        change,
        reason: "test".into(),
        resume_after_s: Some(60),
        ..<_>::default()
    };
    world.ask(ROOT, Action::UpdateNodes(drain)).unwrap();
    let job = world.submit("");
    world.wait(59);
    assert_eq!(world.view(job).state(), JobState::Pending);
    world.wait(1);
    assert_eq!(world.status(job), "n1");
}
