//! `SchedulerParameters` and `CompleteWait`.

use muster_core::schedule::Plan;
use muster_proto::v1::limit::Kind;
use muster_slurm::units::JobId;

use crate::accounting::directory::{ENFORCED, account, limit, member};
use crate::world::*;

fn tuned(parameters: &str) -> World {
    World::with(&format!("SchedulerParameters={parameters}"))
}

/// A job runs on half of `n1` for ten minutes, and the next waits for all of it. Returns that one.
fn block(world: &mut World) -> JobId {
    world.submit("w=n1 c=2 t=10");
    world.submit("w=n1 c=4 t=10")
}

#[test]
fn a_job_beyond_the_window_has_a_forecast_and_keeps_nothing() {
    for (parameters, long, start) in
        [("bf_window=5", "n1", 1200), ("bf_window=15", "Priority", 600)]
    {
        let mut world = tuned(parameters);
        let wide = block(&mut world);
        let jobs = [wide, world.submit("w=n1 t=20")];
        world.backfill();
        assert_eq!(world.statuses(jobs), ["Resources", long]);
        assert_eq!(world.forecast(wide), Some((start, "n1".into())));
    }
}

#[test]
fn backfill_tries_only_so_many_jobs() {
    // Whether these start: the owner's job, one in another partition, one under another account, and
    // another user's.
    let cases = [
        ("bf_continue", [true, true, true, true]),
        ("bf_max_job_test=1", [false, false, false, false]),
        ("bf_max_job_user=1", [false, false, false, true]),
        ("bf_max_job_assoc=1", [false, false, true, true]),
        ("bf_max_job_part=1", [false, true, false, false]),
        ("bf_max_job_user_part=1", [false, true, false, true]),
    ];
    for (parameters, starts) in cases {
        for (nth, words) in ["", "p=other", "A=lab", ""].into_iter().enumerate() {
            let mut world = tuned(&format!("{parameters}\nPartitionName=other Nodes=n1"));
            let lab = [account("lab", "root", 1, &[]), member(OWNER, "lab", 1, &[])].concat();
            world.edit(ROOT, [lab]).unwrap();
            world.edit(ROOT, [member(OWNER, "root", 1, &[])]).unwrap();
            block(&mut world);
            let job = world.submit_as(OWNER + u32::from(nth == 3), &format!("w=n1 t=2 {words}"));
            world.backfill();
            assert_eq!(world.status(job) == "n1", starts[nth], "{parameters} {nth}");
            assert!(world.forecast(job).is_none());
        }
    }
}

#[test]
fn a_job_that_is_too_deep_for_backfill_still_preempts() {
    let mut world = tuned(
        "bf_max_job_user=1 PreemptType=preempt/partition_prio PreemptMode=CANCEL
        PartitionName=top Nodes=n1 PriorityTier=3\nPartitionName=high Nodes=n2 PriorityTier=2",
    );
    let victim = world.submit("w=n2 c=4");
    ["p=top c=4", "p=top c=4", "p=high c=4"].into_iter().for_each(|words| _ = world.submit(words));
    world.backfill();
    assert_eq!(world.status(victim), "Completing");
}

#[test]
fn one_plan_starts_only_so_many_jobs() {
    for (parameters, count) in [("bf_continue", 2), ("bf_max_job_start=1", 1)] {
        let mut world = tuned(parameters);
        block(&mut world);
        world.submit("w=n1 t=2 a=0-1");
        let mut plan = Plan::new(&world.state, |_| true, None);
        let mut started = 0;
        while let Some(events) = plan.next(&world.state, |_| true) {
            world.apply(events);
            started += 1;
        }
        assert_eq!(started, count);
    }
}

#[test]
fn an_array_books_only_so_many_tasks_ahead() {
    for (parameters, start) in [("bf_continue", 2409), ("bf_max_job_array_resv=1", 1203)] {
        let mut world = tuned(parameters);
        world.submit("w=n1 c=2 t=10");
        world.submit("w=n1 c=4 t=10 a=1-3");
        let next = world.submit("w=n1 c=3");
        assert_eq!(world.forecast(next).unwrap().0, start);
    }
}

#[test]
fn an_array_that_is_booked_in_one_partition_is_backfilled_in_another() {
    let mut world =
        tuned("bf_max_job_array_resv=1\nPartitionName=full Nodes=n2\nPartitionName=gap Nodes=n1");
    world.submit("w=n2 c=4");
    block(&mut world);
    let array = world.submit("p=full,gap t=2 a=1-5");
    world.backfill();
    assert_eq!(world.tasks(array, JobState::Running), "1-2");
}

#[test]
fn a_job_keeps_nodes_only_once_it_is_old_or_important_enough() {
    let by_age = "PriorityWeightAge=600 PriorityMaxAge=10";
    for parameters in ["bf_min_age_reserve=100", &format!("bf_min_prio_reserve=100 {by_age}")] {
        for scheduler in ["backfill", "builtin"] {
            let mut world = tuned(&format!("{parameters} SchedulerType=sched/{scheduler}"));
            let wide = block(&mut world);
            world.wait(99);
            let early = world.submit("w=n1 t=20");
            assert_eq!(world.statuses([wide, early]), ["Resources", "n1"]);
            assert_eq!(world.forecast(wide), None);
            world.wait(1);
            let late = world.submit("w=n1 t=30");
            world.backfill();
            assert_eq!(world.status(late), "Priority");
            assert_eq!(world.forecast(wide).unwrap().0, 1299);
        }
    }
}

#[test]
fn assoc_limit_stop_keeps_nodes_for_a_job_that_waits_for_its_limit() {
    for (parameters, long) in [("bf_continue", true), ("assoc_limit_stop", false)] {
        let mut world = World::with(&format!("{ENFORCED}SchedulerParameters={parameters}"));
        let cap = [limit(Kind::GrpTres, "cpu", 3)];
        world.edit(ROOT, [member(OWNER, "root", 1, &cap), member(1, "root", 1, &[])]).unwrap();
        world.submit("w=n1 c=2 t=10");
        // The second could not start even alone, and so keeps nothing.
        let over = ["w=n1 c=3 t=10", "w=n2 c=4"].map(|words| world.submit(words));
        let others =
            ["w=n1 t=2", "w=n2", "w=n1 t=20", "w=n1 t=30"].map(|words| world.submit_as(1, words));
        world.backfill();
        assert_eq!(world.statuses(over), ["AssocGrpCpuLimit"; 2]);
        world.finish(others[0], exited(0));
        world.backfill();
        let has_started = others.map(|job| world.view(job).start_ms.is_some());
        assert_eq!(has_started, [true, true, true, long], "{parameters}");
    }
}

#[test]
fn arrays_and_scripts_have_the_sites_limits() {
    let mut world = tuned("max_array_tasks=3,max_script_size=100");
    assert_eq!(world.ask(OWNER, submit("a=1-4")), Err(Code::InvalidArray));
    world.submit("a=1,5,900");
    for (bytes, result) in [(100, Ok(())), (101, Err(Code::TooLarge))] {
        let payload = Some(Payload { script: vec![b'#'; bytes].into(), ..Payload::default() });
        let job = Submit { spec: Some(spec("")), payload, ..Submit::default() };
        assert_eq!(world.ask(OWNER, Action::Submit(job)).map(drop), result);
    }
}

#[test]
fn a_later_component_waits_for_a_completing_job_too() {
    let mut world = World::with(
        "CompleteWait=12\nPartitionName=two Nodes=n2\nPartitionName=gpu Nodes=g1\n\
         SchedulerParameters=reduce_completing_frag",
    );
    let slow = world.submit("p=two");
    world.cancel(OWNER, slow).unwrap();
    let first = world.submit("p=gpu : w=n1");
    assert_eq!(world.view(first).state(), JobState::Pending);
    world.finish(slow, exited(0));
    assert_eq!(world.statuses([first]), ["g1"]);
}

#[test]
fn no_job_starts_while_another_has_just_begun_to_complete() {
    const SITE: &str = "CompleteWait=12\nPartitionName=two Nodes=n2\nPartitionName=gpu Nodes=g1\n";
    let cases = [
        ("", ["None", "None"]),
        ("SchedulerParameters=reduce_completing_frag", ["Resources", "g1"]),
    ];
    for (lines, statuses) in cases {
        for ends in [false, true] {
            let mut world = World::with(&format!("{SITE}{lines}"));
            let slow = world.submit("p=two");
            world.cancel(OWNER, slow).unwrap();
            let jobs = ["w=n1", "p=gpu"].map(|words| world.submit(words));
            world.wait(11);
            world.backfill();
            assert_eq!(world.statuses(jobs), statuses);
            assert!(world.why(jobs[0]).contains("CompleteWait"));
            assert_eq!(world.state.next_deadline().unwrap().0, 12_000);
            if ends {
                world.finish(slow, exited(0))
            } else {
                world.wait(1)
            }
            assert_eq!(world.statuses(jobs), ["n1", "g1"]);
        }
    }
}
