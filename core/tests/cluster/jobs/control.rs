//! Requeueing, suspending and updating jobs, and their deadlines.

use muster_proto::v1::job_change::Field;
use muster_slurm::units::JobId;

use crate::world::*;

fn requeue(filter: Option<JobFilter>, hold: Hold) -> Action {
    Action::Requeue(Requeue { filter, hold: hold.into(), ..Requeue::default() })
}

fn suspend(job: JobId, resume: bool) -> Action {
    Action::Suspend(Suspend { filter: only(job), resume, after: 0 })
}

#[test]
fn requeues_that_were_asked_for_use_up_no_limit() {
    let mut world = World::with("MaxBatchRequeue=1");
    let job = world.submit("");
    for _ in 0..3 {
        world.ask(OWNER, requeue(only(job), Hold::None)).unwrap();
        world.finish(job, exited(0));
    }
    world.finish(job, ended_as(outcome::Kind::Lost));
    assert_eq!((world.view(job).attempt, &*world.status(job)), (4, "n1"));
    world.ask(OWNER, requeue(only(job), Hold::RequeuedSpecial)).unwrap();
    world.finish(job, exited(0));
    assert_eq!(world.status(job), "SpecialExit");
}

#[test]
fn a_task_of_an_array_that_is_over_runs_again_and_satisfies_those_that_wait() {
    let mut world = World::new();
    let array = world.submit("a=1-2");
    let failed = world.task(array, 1);
    world.finish(failed, exited(1));
    world.finish(array, exited(0));
    world.ask(OWNER, requeue(some(array, "1"), Hold::None)).unwrap();
    let after = world.submit(&format!("d=afterok:{array}"));
    assert_eq!((world.view(failed).attempt, &*world.status(after)), (1, "Dependency"));
    world.finish(failed, exited(0));
    assert_eq!(world.status(after), "n1");
}

#[test]
fn what_cannot_be_requeued_says_why() {
    let mut world = World::new();
    for (words, code) in
        [("no-requeue", Code::Disabled), ("attended", Code::OnlyBatch), ("hold", Code::NotRunning)]
    {
        let job = world.submit(words);
        assert_eq!(world.ask(OWNER, requeue(only(job), Hold::None)), Err(code));
    }
    let waiting = world.submit("d=afterok:1");
    world.cancel(OWNER, waiting).unwrap();
    assert_eq!(world.ask(OWNER, requeue(only(waiting), Hold::None)), Err(Code::Disabled));
}

#[test]
fn exit_codes_requeue_as_configured() {
    let mut world = World::with("RequeueExit=5-6\nRequeueExitHold=99\nMaxBatchRequeue=1");
    let jobs = ["", "", ""].map(|words| world.submit(words));
    for (job, code) in [(0, 5), (1, 99), (2, 6), (2, 6)] {
        world.finish(jobs[job], exited(code));
    }
    assert_eq!(world.statuses(jobs), ["n1", "SpecialExit", "JobHoldMaxRequeue"]);
}

#[test]
fn force_requeue_on_fail_overrides_no_requeue_only_for_a_prolog() {
    let statuses = |flags: &str| {
        let mut world = World::with(&format!("JobRequeue=0\nPrologFlags={flags}"));
        let jobs = ["w=n1", "w=n2"].map(|words| world.submit(words));
        world.finish(jobs[0], ended_as(outcome::Kind::PrologFailed));
        world.finish(jobs[1], ended_as(outcome::Kind::Lost));
        world.statuses(jobs)
    };
    assert_eq!(statuses("ForceRequeueOnFail"), ["launch failed requeued held", "NodeFail"]);
    assert_eq!(statuses("Alloc"), ["NodeFail", "NodeFail"]);
}

#[test]
fn a_failed_prolog_drains_and_holds_and_a_failed_epilog_only_drains() {
    let mut world = World::new();
    let jobs = ["w=n1", "w=n2"].map(|words| world.submit(words));
    world.finish(jobs[0], ended_as(outcome::Kind::PrologFailed));
    world.finish(jobs[1], Outcome { epilog_failed: true, ..exited(0) });
    assert_eq!(world.statuses(jobs), ["launch failed requeued held", "Completed"]);
    let reasons = ["n1", "n2"].map(|node| &*world.state.outage(node).unwrap().reason);
    assert_eq!(reasons, ["Prolog error", "Epilog error"]);
}

#[test]
fn a_suspended_job_lends_its_cpus_and_keeps_its_memory_and_its_time() {
    let mut world = World::new();
    let jobs = ["c=4 mem=600 t=10", "c=4 mem=400", "mem=401"]
        .map(|it| world.submit(&format!("w=n1 {it}")));
    assert_eq!(world.ask(OWNER, suspend(jobs[0], false)), Err(Code::AccessDenied));
    world.ask(ROOT, suspend(jobs[0], false)).unwrap();
    assert_eq!(world.ask(ROOT, suspend(jobs[0], true)), Err(Code::NodesBusy));
    world.wait(100);
    world.finish(jobs[1], exited(0));
    assert_eq!(world.statuses(jobs), ["Suspended", "Completed", "Resources"]);
    world.ask(ROOT, suspend(jobs[0], true)).unwrap();
    assert_eq!(world.forecast(jobs[2]), Some((700, "n1".into())));
}

#[test]
fn updates_are_checked_as_submissions_are() {
    let mut world = World::new();
    let [running, held] = ["t=10", "hold"].map(|words| world.submit(words));
    let refusals = [
        (running, Field::TimeLimitMinutes(11), Code::AccessDenied),
        (running, Field::AddMinutes(-10), Code::InvalidTimeLimit),
        (running, Field::Tasks(2), Code::NotPending),
        (running, Field::ArrayThrottle(2), Code::InvalidArray),
        (held, Field::Nice(-1), Code::AccessDenied),
        (held, Field::Priority(7), Code::AccessDenied),
        (held, Field::CpusPerTask(5), Code::NoSuchNodes),
        (held, Field::Partitions("absent".into()), Code::InvalidPartition),
        (held, Field::Name("x".repeat(2000)), Code::TooLarge),
    ];
    for (job, field, code) in refusals {
        assert_eq!(world.update(OWNER, only(job), field.clone()), Err(code), "{field:?}");
    }
    world.update(OWNER, only(running), Field::AddMinutes(-4)).unwrap();
    world.update(ROOT, only(running), Field::AddMinutes(30)).unwrap();
    assert_eq!(world.view(running).spec.unwrap().time_limit_minutes, Some(36));
}

#[test]
fn a_job_that_can_no_longer_meet_its_deadline_ends() {
    let mut world = World::new();
    assert_eq!(world.ask(OWNER, submit("t=2 deadline=100")), Err(Code::InvalidTimeLimit));
    let job = world.submit("t=1 deadline=100 hold");
    world.wait(40);
    assert_eq!(world.status(job), "JobHeldUser");
    world.wait(1);
    assert_eq!(world.status(job), "Deadline");
    assert_eq!(world.ask(OWNER, submit("deadline=40")), Err(Code::InvalidTimeLimit));
}

#[test]
fn a_warning_comes_once_for_each_limit_and_never_at_the_start() {
    let mut world = World::new();
    let jobs = ["t=10 signal=B:USR1@60", "t=1 signal=B:USR1@90"].map(|words| world.submit(words));
    let mut signals_after = |seconds, more| {
        world.update(ROOT, only(jobs[0]), Field::AddMinutes(more)).unwrap();
        world.wait(seconds);
        jobs.map(|job| world.state.job(job).unwrap().running().unwrap().progress.signals.len())
    };
    let seen = [(29, 0), (1, 0), (509, 0), (1, 0), (59, 1), (1, 0)]
        .map(|(wait, more)| signals_after(wait, more));
    assert_eq!(seen, [[0, 0], [0, 1], [0, 1], [1, 1], [1, 1], [2, 1]]);
}
