//! What a partition gives its jobs by default, and whom it keeps out.

use job_change::Field;
use muster_core::decide;
use muster_core::schedule::Plan;
use muster_slurm::cost::{CostGauge, Work};
use muster_slurm::units::JobId;

use crate::world::*;

const OTHER: u32 = OWNER + 1;
const TWO: &str = "PartitionName=short Nodes=n1 MaxTime=10 DefMemPerCPU=100
    PartitionName=long Nodes=n2 MaxTime=100 DefaultTime=50 DefMemPerCPU=300 MaxMemPerCPU=150
    PartitionName=endless Nodes=g1";

impl World {
    fn submit_spec(&mut self, uid: u32, spec: JobSpec) -> Result<JobId, Code> {
        let submit =
            Submit { spec: Some(spec), payload: Some(Payload::default()), ..<_>::default() };
        match self.ask(uid, Action::Submit(submit))? {
            reply::Result::Submitted(submitted) => Ok(JobId(submitted.job)),
            other => panic!("{other:?}"),
        }
    }

    fn submit_alone(&mut self, uid: u32, words: &str) -> JobId {
        let mut spec = spec(words);
        spec.resources.get_or_insert_default().exclusive_user = true;
        self.submit_spec(uid, spec).unwrap()
    }

    /// A running job's minutes and shares.
    fn given(&self, job: JobId) -> (u32, String) {
        let view = self.view(job);
        (view.spec.unwrap().time_limit_minutes(), shape(&view.allocation.unwrap().shares))
    }
}

#[test]
fn a_job_gets_the_defaults_of_the_partition_that_it_starts_in() {
    let in_short = (10, "n1:1,1,100,0".into());
    let in_long = (50, "n2:1,2,300,0".into());
    for partitions in ["p=short,long", "p=long,short"] {
        for (busy, expected) in [("p=long c=4 mem=1", &in_short), ("p=short c=4", &in_long)] {
            let mut world = World::with(TWO);
            world.submit(busy);
            let job = world.submit(partitions);
            assert_eq!(world.given(job), *expected, "{partitions}");
        }
    }
    let mut world = World::with(TWO);
    world.submit("p=short c=4");
    let given = world.submit("p=short,long t=5 mem=7");
    let array = world.submit("p=short,long a=1-2");
    assert_eq!(world.given(given), (5, "n2:1,1,7,0".into()));
    assert_eq!(world.given(world.task(array, 1)), in_long);
    assert_eq!(world.view(world.task(array, 2)).spec.unwrap().time_limit_minutes(), 10);
}

#[test]
fn defaults_follow_a_requeue_and_an_update_and_what_was_set_stays() {
    let mut world = World::with(TWO);
    let busy = world.submit("p=short c=4");
    let job = world.submit("p=short,long");
    world.finish(busy, exited(0));
    let requeue = Requeue { filter: only(job), ..Requeue::default() };
    world.ask(OWNER, Action::Requeue(requeue)).unwrap();
    world.finish(job, exited(0));
    assert_eq!(world.given(job), (10, "n1:1,1,100,0".into()));

    let held = world.submit("p=short hold");
    let minutes = |world: &World| world.view(held).spec.unwrap().time_limit_minutes();
    world.update(OWNER, only(held), Field::Partitions("long".into())).unwrap();
    assert_eq!(minutes(&world), 50);
    world.update(OWNER, only(held), Field::TimeLimitMinutes(51)).unwrap();
    assert_eq!(minutes(&world), 51);
    world.update(OWNER, only(held), Field::TimeLimitMinutes(5)).unwrap();
    world.update(OWNER, only(held), Field::Partitions("short".into())).unwrap();
    assert_eq!(minutes(&world), 5);
}

#[test]
fn backfill_books_each_partition_with_its_own_default_time() {
    let lines =
        "PartitionName=long Nodes=n1 DefaultTime=50\nPartitionName=short Nodes=n1 MaxTime=10";
    let mut world = World::with(lines);
    let jobs = ["w=n1 c=3 t=20", "w=n1 c=4", "p=long,short"].map(|words| world.submit(words));
    world.backfill();
    assert_eq!(world.given(jobs[2]).0, 10);
    assert_eq!(world.forecast(jobs[1]), Some((1200, "n1".into())));
}

#[test]
fn a_deadline_cuts_a_time_limit_that_nobody_set() {
    for (words, minutes) in [
        ("p=endless deadline=7200", 120),
        ("p=short deadline=330", 5),
        ("p=short deadline=7200", 10),
        ("p=long deadline=7200", 50),
        ("p=long,short deadline=330", 5),
    ] {
        let mut world = World::with(TWO);
        let job = world.submit(words);
        assert_eq!(world.given(job).0, minutes, "{words}");
    }
    let mut world = World::with(TWO);
    let busy = world.submit("p=endless c=4");
    let jobs = ["p=endless deadline=7200", "p=endless deadline=659"].map(|it| world.submit(it));
    world.wait(600);
    world.finish(busy, exited(0));
    assert_eq!((world.given(jobs[0]).0, &*world.status(jobs[1])), (110, "Deadline"));
}

#[test]
fn a_deadline_that_cannot_be_met_is_refused() {
    let mut world = World::with(TWO);
    for words in [
        "t=2 deadline=100",
        "t=4294967295 p=endless deadline=7200",
        "p=long deadline=1200",
        "t=90 begin=3600 deadline=7200",
        "p=endless begin=7200 deadline=3600",
    ] {
        assert_eq!(world.ask(OWNER, submit(words)), Err(Code::InvalidTimeLimit), "{words}");
    }
}

#[test]
fn an_exclusive_user_shares_a_node_with_nobody_else() {
    let mut world = World::with("PartitionName=own Nodes=n1 ExclusiveUser=YES");
    let jobs = [(OWNER, "p=own t=10"), (OWNER, "w=n1 t=20"), (OTHER, "w=n1"), (OTHER, "")];
    let jobs = jobs.map(|(uid, words)| world.submit_as(uid, words));
    world.backfill();
    assert_eq!(world.statuses(jobs), ["n1", "n1", "Resources", "n2"]);
    assert_eq!(world.forecast(jobs[2]), Some((600, "n1".into())));
    assert!(world.why(jobs[2]).contains("Other users have n1 to themselves."));
    world.finish(jobs[0], exited(0));
    assert_eq!(world.status(jobs[2]), "n1");

    let alone = world.submit_alone(OWNER, "w=n2");
    world.backfill();
    assert!(world.why(alone).contains("others have jobs on n2."), "{}", world.why(alone));
    world.finish(jobs[3], exited(0));
    assert_eq!(world.status(alone), "n2");
}

#[test]
fn a_plan_that_has_gone_stale_lets_no_other_user_in() {
    let mut world = World::new();
    world.starts_jobs = false;
    let late = world.submit_as(OTHER, "w=n1 nice=1");
    let mut plan = Plan::new(&world.state, |_| true, None);
    assert!(plan.forecasts.contains_key(&late));
    world.starts_jobs = true;
    let alone = world.submit_alone(OWNER, "w=n1");
    assert_eq!(world.status(alone), "n1");
    assert_eq!(plan.next(&world.state, |_| true), None);
}

#[test]
fn a_job_displaces_every_other_user_to_have_a_node_alone() {
    let lines = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL
        PartitionName=own Nodes=n1 ExclusiveUser=YES PriorityTier=2";
    let mut world = World::with(lines);
    let jobs = [(OTHER, "w=n1"), (OWNER, "w=n1"), (OWNER, "p=own")];
    let jobs = jobs.map(|(uid, words)| world.submit_as(uid, words));
    world.backfill();
    assert_eq!(world.statuses(jobs), ["Completing", "n1", "Resources"]);
    world.finish(jobs[0], exited(0));
    assert_eq!(world.statuses(jobs), ["Preempted", "n1", "n1"]);
}

#[test]
fn a_partition_has_only_so_many_cpus_of_a_node() {
    let mut world = World::with("PartitionName=few Nodes=n[1-2] MaxCPUsPerNode=3");
    for words in ["p=few c=4", "p=few n=7", "p=few exclusive"] {
        assert_eq!(world.ask(OWNER, submit(words)), Err(Code::NoSuchNodes), "{words}");
    }
    let jobs = ["p=few c=2 t=10", "p=few c=2 t=20", "p=few c=2", "w=n1 c=2"];
    let jobs = jobs.map(|words| world.submit(words));
    world.backfill();
    assert_eq!(world.statuses(jobs), ["n1", "n2", "Resources", "n1"]);
    assert_eq!(world.forecast(jobs[2]), Some((600, "n1".into())));
    assert!(world.why(jobs[2]).contains("may have 3 CPUs of a node together"));
}

#[test]
fn a_guard_holds_at_submission_in_a_list_in_an_update_and_in_the_queue() {
    let line = |guard| format!("PartitionName=guarded Nodes=g2 {guard}");
    for (guard, code) in [
        ("DisableRootJobs=YES", Code::InvalidUser),
        ("ReqResv=YES", Code::AccessDenied),
        ("AllocNodes=login[1-2]", Code::AccessDenied),
    ] {
        let mut world = World::with(&line(guard));
        assert_eq!(world.ask(ROOT, submit("p=guarded")), Err(code));
        let jobs = ["p=guarded,all", "hold"].map(|words| world.submit_as(ROOT, words));
        assert_eq!(world.status(jobs[0]), "n1");
        let moved = world.update(ROOT, only(jobs[1]), Field::Partitions("guarded".into()));
        assert_eq!(moved, Err(code));

        let mut world = World::with(&line(""));
        let early = world.submit_as(ROOT, "p=guarded begin=10");
        world.ask(ROOT, Action::Configure(parse(&line(guard)))).unwrap();
        world.wait(10);
        world.backfill();
        assert_eq!(world.status(early), "PartitionConfig");
        assert!(world.why(early).contains(guard.split('=').next().unwrap()));
    }
}

#[test]
fn a_guard_lets_in_those_that_it_is_not_against() {
    let lines = "DisableRootJobs=YES\nPartitionName=open Nodes=n2 DisableRootJobs=NO
        PartitionName=near Nodes=g1 AllocNodes=login[1-2]";
    let mut world = World::with(lines);
    assert_eq!(world.ask(ROOT, submit("")), Err(Code::InvalidUser));
    let from = |host: &str| JobSpec { submit_host: host.into(), ..spec("p=near") };
    assert_eq!(world.submit_spec(OWNER, from("login3")), Err(Code::AccessDenied));
    let near = world.submit_spec(OWNER, from("login2.example.org")).unwrap();
    let jobs = [world.submit(""), world.submit_as(ROOT, "p=open"), near];
    assert_eq!(world.statuses(jobs), ["n1", "n2", "g1"]);
}

#[test]
fn a_partitions_update_is_one_event_and_only_a_change_of_resources_files_the_jobs_again() {
    let mut world = World::with("PartitionName=other Nodes=n1");
    let jobs = [(); 40].map(|()| world.submit("w=n1 c=4 t=100"));
    let mut update = |name: &str, key: &str, value: &str| {
        let subject = Some(amend::Subject::UpdatePartition(name.into()));
        let settings = vec![Setting { key: key.into(), value: value.into() }];
        let action = Action::Amend(Amend { subject, settings });
        let decided =
            decide::command(&world.state, &<_>::default(), &user(ROOT), action, |_| unreachable!());
        let events = decided.unwrap().events;
        assert!(matches!(events[..], [event::Kind::PartitionUpdated(_)]), "{events:?}");
        let gauge = CostGauge::start();
        world.apply(events);
        let files_again = gauge.read().0 > jobs.len() as u64 * Work::Job as u64;
        assert!(world.state.has_true_indexes());
        files_again
    };
    let policies =
        [("State", "DOWN"), ("PriorityTier", "3"), ("AllowGroups", "g1000"), ("State", "UP")];
    assert!(!policies.into_iter().any(|(key, value)| update("all", key, value)));
    assert!(!update("other", "Default", "YES"));
    assert!(update("all", "MaxCPUsPerNode", "4"));
    let limits = [("MinNodes", "2"), ("MinNodes", "0"), ("MaxNodes", "1"), ("MaxTime", "99")];
    assert!(!limits.into_iter().any(|(key, value)| update("all", key, value)));
    assert_eq!(world.status(jobs[1]), "PartitionTimeLimit");
    let defaults = world.state.config().partitions.iter().map(|it| it.is_default);
    assert_eq!(Vec::from_iter(defaults), [false, true]);
}

#[test]
fn jobs_that_were_queued_under_other_limits_start_and_leave_under_the_present_ones() {
    let mut world = World::with("");
    let busy = world.submit("w=n1 c=4 t=10");
    let [long, cancelled, short] =
        ["t=100", "t=100", "t=50"].map(|it| world.submit(&format!("w=n1 c=4 {it}")));
    let set_max_time = |world: &mut World, minutes: &str| {
        let subject = Some(amend::Subject::UpdatePartition("all".into()));
        let settings = vec![Setting { key: "MaxTime".into(), value: minutes.into() }];
        world.ask(ROOT, Action::Amend(Amend { subject, settings })).unwrap();
    };
    set_max_time(&mut world, "60");
    let cancel = Cancel { filter: only(cancelled), ..Cancel::default() };
    world.ask(OWNER, Action::Cancel(cancel)).unwrap();
    world.finish(busy, exited(0));
    assert_eq!(world.statuses([long, short]), ["PartitionTimeLimit", "n1"]);
    world.finish(short, exited(0));
    set_max_time(&mut world, "100");
    assert_eq!(world.status(long), "n1");
    assert!(!world.state.has_queue());
}
