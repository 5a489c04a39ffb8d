//! What an input costs the leader, in counted work and in bytes. No clock bears on any of it.

use muster_core::decide;
use muster_core::decide::EndedJobs;
use muster_core::facts::PayloadNames;
use muster_core::schedule::{Pass, PassProgress};
use muster_core::sessions::NodeSessions;
use muster_proto::v1::job_change::Field;
use muster_slurm::cost::{CostGauge, SLICE};
use muster_slurm::refusal::abridged;
use muster_slurm::units::JobId;
use prost::Message;

use crate::world::*;

const ROOMY: &str = "MaxArraySize=100001 MaxJobCount=1000000";

fn cost(work: impl FnOnce()) -> u64 {
    let gauge = CostGauge::start();
    work();
    gauge.read().0
}

/// Calls `measure` with a size and with ten times that size, and compares the costs.
#[track_caller]
fn assert_grows_by_at_most(factor: u64, size: usize, measure: impl Fn(usize) -> u64) {
    let small = measure(size);
    let large = measure(size * 10);
    assert!(
        small > 0 && large <= small * factor,
        "{small} at {size}, and {large} at ten times that"
    );
}

/// A world with so many jobs that it no longer checks its indexes at each step, since that check
/// would be counted.
fn crowded(lines: &str) -> World {
    let mut world = World::with(&format!("{ROOMY}\n{lines}"));
    (0..60).for_each(|_| _ = world.submit_as(OWNER + 1, "hold"));
    world
}

fn held(world: &mut World, count: usize) -> Vec<JobId> {
    (0..count).map(|_| world.submit("hold J=many")).collect()
}

fn ids(jobs: impl IntoIterator<Item = JobId>) -> String {
    jobs.into_iter().map(|job| format!(":{job}")).collect()
}

fn end_a_task(world: &mut World, array: JobId) -> u64 {
    let task = world.state.array_parts().running_parts(array).next().unwrap();
    let spent = cost(|| world.finish(task, exited(0)));
    assert!(world.state.has_true_indexes());
    spent
}

fn decided(world: &World, action: Action) -> (JobsChanged, u64) {
    let gauge = CostGauge::start();
    let names = |_| PayloadNames::default();
    let decision =
        decide::command(&world.state, &EndedJobs::default(), &user(OWNER), action, names);
    let Ok(reply::Result::JobsChanged(changed)) = decision.map(|it| it.result) else { panic!() };
    (changed, gauge.read().0)
}

fn by_name() -> Option<JobFilter> {
    Some(JobFilter { names: vec!["many".into()], ..JobFilter::default() })
}

#[test]
fn an_end_costs_the_same_however_long_the_list_that_names_it() {
    assert_grows_by_at_most(1, 50, |size| {
        let mut world = crowded("");
        let many = held(&mut world, size);
        world.submit(&format!("d=afterany{}", ids(many.iter().copied())));
        many[2..].iter().rev().for_each(|job| world.cancel(OWNER, *job).unwrap());
        cost(|| world.cancel(OWNER, many[1]).unwrap())
    });
}

#[test]
fn a_task_costs_the_same_however_many_wait_for_its_array() {
    assert_grows_by_at_most(1, 20, |size| {
        let mut world = crowded("");
        let array = world.submit("a=1-100");
        (0..size).for_each(|_| _ = world.submit(&format!("d=afterok:{array}")));
        end_a_task(&mut world, array)
    });
}

#[test]
fn a_task_costs_the_same_however_many_conditions_its_array_had() {
    assert_grows_by_at_most(1, 50, |size| {
        let mut world = crowded("");
        let many = held(&mut world, size);
        let array =
            world.submit(&format!("a=1-100 d=afterany{},singleton", ids(many.iter().copied())));
        many.iter().for_each(|job| world.cancel(OWNER, *job).unwrap());
        end_a_task(&mut world, array)
    });
}

#[test]
fn aftercorr_costs_its_conditions_and_not_their_square_times_the_tasks() {
    assert_grows_by_at_most(11, 10, |size| {
        let mut world = crowded("");
        let others = Vec::from_iter((0..size).map(|_| world.submit("a=0-999 hold")));
        let terms = Vec::from_iter(others.iter().map(|array| format!("aftercorr:{array}")));
        world.submit(&format!("a=0-999 d={}", terms.join("?")));
        let spent = cost(|| world.cancel(OWNER, others[0]).unwrap());
        assert!(spent < SLICE.0, "{spent}");
        spent
    });
}

#[test]
fn a_task_costs_the_same_however_many_parts_its_throttled_array_has() {
    assert_grows_by_at_most(2, 80, |size| {
        let mut world = crowded("");
        let array = world.submit(&format!("a=1-{size}%1 hold"));
        for task in 1..size {
            world
                .update(OWNER, some(array, &task.to_string()), Field::Comment("apart".into()))
                .unwrap();
        }
        world
            .ask(OWNER, Action::SetHold(SetHold { filter: only(array), ..<_>::default() }))
            .unwrap();
        let spent = end_a_task(&mut world, array);
        assert_eq!(world.state.array_parts().running(array), 1);
        spent
    });
}

#[test]
fn lists_are_kept_without_their_repeats_and_padding() {
    let mut world = World::new();
    let other = world.submit("hold");
    let array = format!("{}1-9:2%3", "0".repeat(5000));
    let hosts = "n2,n[1-2],".repeat(3);
    let job = world.submit(&format!("a={array} x={hosts} d=afterok:{other}:{other},{other}"));
    let spec = world.view(job).spec.unwrap();
    let excluded = spec.resources.unwrap().excluded_nodes;
    assert_eq!(
        [spec.array, spec.dependency, excluded],
        ["1-9:2%3", "afterok:1,afterany:1", "n[1-2]"]
    );
}

#[test]
fn a_list_that_would_not_fold_again_is_kept_as_it_was_typed() {
    let mut world = World::with("NodeName=r[1-1000]-ib CPUs=1");
    let typed = "r[1-1000]-ib,r1-ib";
    let job = world.submit(&format!("hold x={typed}"));
    assert_eq!(world.view(job).spec.unwrap().resources.unwrap().excluded_nodes, typed);
}

#[test]
fn tasks_that_are_sized_as_they_start_share_their_long_lists() {
    let mut world = crowded("PartitionName=down Nodes=ALL State=DOWN DefaultTime=5");
    let many = held(&mut world, 1200);
    let array = world.submit(&format!("a=1-5 p=down,all d=afterany{}", ids(many.iter().copied())));
    world.ask(OWNER, Action::Cancel(Cancel { filter: by_name(), ..<_>::default() })).unwrap();
    many.iter().for_each(|job| _ = world.cancel(OWNER, *job));
    let tasks = Vec::from_iter(
        world.state.array_parts().running_parts(array).map(|id| world.state.job(id).unwrap()),
    );
    assert_eq!((tasks.len(), tasks[0].time_limit().0), (5, 60));
    assert!(tasks.iter().all(|task| std::sync::Arc::ptr_eq(&task.spec, &tasks[0].spec)));
    let weight = muster_slurm::lists::weight(&tasks[0].spec);
    assert!(weight > 0 && world.state.list_bytes(muster_slurm::units::Uid(OWNER)) == weight);
}

#[test]
fn a_refused_host_list_is_read_once_for_all_jobs() {
    assert_grows_by_at_most(2, 10, |size| {
        let mut world = crowded("");
        let many = held(&mut world, size);
        let filter =
            Some(JobFilter { ids: many.iter().map(|job| job.0).collect(), ..<_>::default() });
        let changes = vec![JobChange { field: Some(Field::ExcludedNodes("n[1-65000]".into())) }];
        let (changed, spent) =
            decided(&world, Action::UpdateJobs(UpdateJobs { filter, changes, after: 0 }));
        assert_eq!(changed.refusals.len(), size);
        spent
    });
}

#[test]
fn a_page_of_a_command_costs_the_same_however_many_jobs_are_left() {
    let mut world = crowded("");
    let many = held(&mut world, 5000);
    let mine = Some(JobFilter { uids: vec![OWNER], ..JobFilter::default() });
    let mut after = Some(0);
    let mut count = 0;
    let mut pages = 0;
    while let Some(last) = after {
        let cancel = Cancel { filter: mine.clone(), after: last, ..Cancel::default() };
        let (changed, spent) = decided(&world, Action::Cancel(cancel));
        assert!(spent < SLICE.0 * 11 / 10, "{spent}");
        after = changed.resume_after;
        count += changed.count;
        pages += 1;
    }
    assert!(count as usize == many.len() && pages > 1, "{count} in {pages}");
}

#[test]
fn a_remembered_reply_is_small_and_keeps_each_kind_of_refusal() {
    let mut world = World::new();
    let others = world.submit_as(OWNER + 1, "hold");
    let mut filter = some(JobId(5), "0-1500000:3,1-1500000:3").unwrap();
    filter.ids = (100..2000).chain([others.0]).collect();
    let (changed, _) =
        decided(&world, Action::Cancel(Cancel { filter: Some(filter), ..<_>::default() }));
    let kept = abridged(&Reply { result: Some(reply::Result::JobsChanged(changed)) });
    assert!(kept.encoded_len() < 100, "{kept:?}");
    let Some(reply::Result::JobsChanged(kept)) = kept.result else { panic!() };
    assert_eq!(kept.refusals[0].code(), Code::AccessDenied);
    assert_eq!(kept.refusals[1].tasks, [TaskRange { first: 0, last: 1_500_000, step: 1 }]);
}

#[test]
fn a_pass_that_pauses_at_every_step_starts_the_same_jobs() {
    let mut world = World::new();
    world.starts_jobs = false;
    for words in ["c=4 nice=5", "N=3 c=4", "c=2 nice=1", "N=2 c=4 nice=2", "gpu=1 nice=3"] {
        world.submit(words);
    }
    let starts = |pauses: bool| {
        let mut state = world.state.clone();
        let mut all = Vec::new();
        let mut pass = Pass::new(&state);
        let asked = std::cell::Cell::new(0);
        loop {
            match pass.advance(
                &state,
                |_| true,
                || pauses && asked.replace(asked.get() + 1) % 2 == 0,
            ) {
                PassProgress::Start(events) => {
                    let events =
                        events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
                    all.push(Transaction { origin: None, events });
                    state.transact(all.last().unwrap()).unwrap();
                }
                PassProgress::Paused => {}
                PassProgress::Done => return all,
            }
        }
    };
    assert_eq!((starts(true), starts(false).len()), (starts(false), 2));
}

#[test]
fn the_launches_of_a_wide_job_and_its_step_grow_with_its_width_alone() {
    let launch_all = |size: usize| {
        let lines = format!(
            "NodeName=w[1-{size}] CPUs=4 RealMemory=100\nPartitionName=wide Nodes=w[1-{size}]"
        );
        let mut world = crowded(&lines);
        let mut sessions = NodeSessions::default();
        let nodes = (1..=size).map(|it| format!("w{it}"));
        let software = Some(muster_core::facts::software());
        let hello = Hello { software, ..Hello::default() };
        nodes.clone().for_each(|node| world.apply(decide::register(&world.state, &node, &hello)));
        let job = world.submit(&format!("p=wide N={size} attended"));
        crate::jobs::steps::start(&mut world, job, "").unwrap();
        let gauge = CostGauge::start();
        let mut bytes = 0;
        for node in nodes {
            let orders = sessions.open(&world.state, &node, std::iter::empty());
            assert_eq!(orders.len(), 2);
            bytes += orders.iter().map(|it| it.order.encoded_len() as u64).sum::<u64>();
        }
        (bytes, gauge.read().0)
    };
    assert_grows_by_at_most(11, 40, |size| launch_all(size).0);
    assert_grows_by_at_most(11, 40, |size| launch_all(size).1);
}
