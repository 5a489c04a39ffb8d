//! Which job starts, and where.

use std::collections::BTreeSet;

use muster_core::schedule::Pass;
use muster_core::state::State;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::*;

#[test]
fn each_way_of_asking_gets_its_shape() {
    let shapes = [
        ("", "n1:1,1,10,0"),
        ("n=6", "n1:4,4,40,0 n2:2,2,20,0"),
        ("N=3 n=5", "n1:3,3,30,0 n2:1,1,10,0 g1:1,1,10,0"),
        ("N=2-9 x=g1", "n1:1,1,10,0 n2:1,1,10,0 g2:1,1,10,0"),
        ("N=2 each=2 c=2 mem=7", "n1:2,4,7,0 n2:2,4,7,0"),
        ("n=2 mem-per-cpu=600", "n1:1,1,600,0 n2:1,1,600,0"),
        ("mem=0", "n1:1,1,1000,0"),
        ("exclusive w=g2", "g2:1,4,40,2"),
        ("N=2 w=g2", "n1:1,1,10,0 g2:1,1,10,0"),
        ("G=3", "g1:1,1,10,2 g2:1,1,10,1"),
        ("n=3 gpus-per-task=1", "g1:2,2,20,2 g2:1,1,10,1"),
    ];
    for (words, expected) in shapes {
        let mut world = World::new();
        let job = world.submit(words);
        assert_eq!(shape(&world.view(job).allocation.unwrap().shares), expected, "{words}");
    }
}

#[test]
fn jobs_start_by_priority_and_then_by_age() {
    let mut world = World::new();
    let jobs = ["", "nice=5", "", "c=3"].map(|words| world.submit(&format!("w=n1 c=4 {words}")));
    assert_eq!(world.statuses(jobs), ["n1", "Priority", "Resources", "Priority"]);
    for [running, next] in [[0, 2], [2, 3], [3, 1]] {
        world.finish(jobs[running], exited(0));
        assert_eq!(world.status(jobs[next]), "n1");
    }
}

#[test]
fn a_higher_tier_goes_first() {
    let mut world = World::with("PartitionName=urgent Nodes=n1 PriorityTier=9");
    let jobs = ["w=n1 c=4", "w=n1 c=4", "p=urgent c=4"].map(|words| world.submit(words));
    world.finish(jobs[0], exited(0));
    assert_eq!(world.statuses(jobs), ["Completed", "Resources", "n1"]);
}

#[test]
fn a_waiting_job_keeps_only_the_nodes_that_it_could_use() {
    let mut world = World::new();
    let jobs = ["N=2 gpu=1", "N=2 gpu=2", "gpu=1", ""].map(|words| world.submit(words));
    assert_eq!(world.statuses(jobs), ["g[1-2]", "Resources", "Priority", "n1"]);
}

#[test]
fn many_stuck_jobs_do_not_hide_one_that_fits() {
    let mut world = World::new();
    (0..3000).for_each(|_| _ = world.submit("gpu=2"));
    let job = world.submit("");
    assert_eq!(world.status(job), "n1");
}

#[test]
fn a_job_that_needs_a_drained_node_holds_up_nobody() {
    let mut world = World::new();
    world.set_nodes("n2", update_nodes::Change::Drain);
    let jobs = ["w=n[1-2]", "N=4", "w=n1"].map(|words| world.submit(words));
    let [named, wide, small] = world.statuses(jobs);
    assert_eq!((&*named, &*small), ("ReqNodeNotAvail, UnavailableNodes:n2", "n1"));
    assert!(wide.starts_with("Nodes required for job are DOWN"), "{wide}");
    world.set_nodes("n2", update_nodes::Change::Resume);
    assert_eq!(world.statuses(jobs), ["n[1-2]", "n[1-2],g[1-2]", "n1"]);
}

#[test]
fn a_job_waits_for_its_begin_time() {
    let mut world = World::new();
    let job = world.submit("begin=60");
    world.wait(59);
    assert_eq!(world.status(job), "BeginTime");
    world.wait(1);
    assert_eq!(world.status(job), "n1");
}

const WORDS: &[&str] = &[
    "N=2",
    "N=1-3",
    "n=3",
    "n=7",
    "each=2",
    "c=2",
    "c=3",
    "mem=400",
    "mem=0",
    "mem-per-cpu=300",
    "gpu=1",
    "G=3",
    "gpus-per-task=1",
    "w=g1",
    "x=n1",
    "exclusive",
    "nice=3",
    "begin=5",
    "t=5",
    "t=500",
    "a=1-3",
    "a=1-4%2",
    "d=singleton",
    "d=afterany:1",
    "J=other",
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_given_twice_and_every_job_runs_in_the_end(
        asks in prop::collection::vec((prop::sample::subsequence(WORDS, 0..4), any::<bool>()), 1..30),
    ) {
        let mut world = World::with("EnforcePartLimits=ALL");
        let finish_one = |world: &mut World| {
            let running = world.state.jobs(..).find(|job| job.running().is_some()).map(|job| job.id());
            running.map(|job| world.finish(job, exited(0))).is_some()
        };
        for (words, then_finish) in asks {
            let _ = world.ask(OWNER, submit(&words.join(" ")));
            if then_finish {
                finish_one(&mut world);
            }
            check(&world.state);
        }
        world.wait(5);
        while finish_one(&mut world) {
            check(&world.state);
        }
        prop_assert_eq!(world.state.job_count(), 0);
    }
}

fn check(state: &State) {
    let shares: Vec<_> = state
        .jobs(..)
        .filter_map(|job| job.running())
        .flat_map(|run| &run.allocation.shares)
        .collect();
    for node in &state.config().nodes {
        let here = || shares.iter().filter(|share| share.node == node.name);
        let mut cpus = BTreeSet::new();
        let mut gpus = BTreeSet::new();
        assert!(
            here().flat_map(|share| &share.cpus).all(|cpu| *cpu < node.cpus && cpus.insert(cpu))
        );
        assert!(
            here()
                .flat_map(|share| &share.gpus)
                .all(|gpu| *gpu < 2 && !node.gpus.is_empty() && gpus.insert(gpu))
        );
        assert!(here().map(|share| share.memory_mib).sum::<u64>() <= node.memory_mib);
    }
    assert_eq!(Pass::new(state).next(state, |_| true), None);
}
