//! Jobs that are preempted by others.

use muster_slurm::units::JobId;

use crate::world::*;

const TIERS: &str = "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n\
    PartitionName=low Nodes=n[1-2] PriorityTier=0\nPartitionName=high Nodes=n[1-2] PriorityTier=5\n";

fn victims(world: &World) -> Vec<JobId> {
    world
        .state
        .jobs(..)
        .filter(|job| job.running().is_some_and(|run| run.is_leaving()))
        .map(|job| job.id())
        .collect()
}

#[test]
fn as_little_is_displaced_as_will_do() {
    let cases: [(&[&str], &str, &[usize]); 6] = [
        (&["w=n1 c=4", "w=n2 c=3"], "c=1", &[]),
        (&["w=n1 c=4", "w=n2 c=1", "w=n2 c=3"], "c=1", &[1]),
        (&["w=n1 c=4", "w=n2 c=1", "w=n2 c=3"], "c=3", &[2]),
        (&["w=n1 c=2", "w=n1 c=2", "w=n2 c=4"], "c=4", &[2]),
        (&["w=n1 mem=900", "w=n1", "w=n1"], "w=n1 mem=500", &[0]),
        (&["w=n1 c=2", "w=n1 c=2 p=high"], "w=n1 c=3", &[]),
    ];
    for (running, words, expected) in cases {
        let mut world = World::with(TIERS);
        let jobs =
            Vec::from_iter(running.iter().map(|words| world.submit(&format!("p=low {words}"))));
        world.submit(&format!("p=high {words}"));
        world.backfill();
        assert_eq!(
            victims(&world),
            Vec::from_iter(expected.iter().map(|it| jobs[*it])),
            "{running:?} {words}"
        );
    }
}

#[test]
fn a_victim_is_requeued_or_ends_and_its_record_names_who_displaced_it() {
    for (lines, words, status) in [
        ("", "", "Resources"),
        ("", "no-requeue", "Preempted"),
        ("PreemptMode=CANCEL", "", "Preempted"),
    ] {
        let mut world = World::with(&format!("{TIERS}{lines}"));
        let jobs =
            [&format!("p=low {words}"), "p=high"].map(|it| world.submit(&format!("w=n1 c=4 {it}")));
        world.backfill();
        assert_eq!(world.view(jobs[0]).stop.unwrap().by_job, jobs[1].0);
        world.finish(jobs[0], exited(0));
        assert_eq!(world.statuses(jobs), [status, "n1"]);
    }
}

#[test]
fn a_grace_is_waited_out_once_and_for_many_at_a_time() {
    let mut world = World::with(&TIERS.replace("PriorityTier=0", "PriorityTier=0 GraceTime=60"));
    let low = world.submit("p=low c=2 a=1-4");
    let high = world.submit("p=high c=2 a=1-3");
    for seconds in [0, 59] {
        world.wait(seconds);
        world.backfill();
        assert_eq!((victims(&world).len(), &*world.tasks(low, JobState::Running)), (3, "1-4"));
    }
    world.wait(1);
    victims(&world).into_iter().for_each(|job| world.finish(job, exited(0)));
    world.backfill();
    assert_eq!((victims(&world).len(), &*world.tasks(high, JobState::Running)), (0, "1-3"));
}

#[test]
fn a_qos_displaces_those_that_it_lists_even_if_they_rank_higher() {
    let mut world = World::with(
        "PreemptType=preempt/qos\nPriorityType=priority/multifactor\nPriorityWeightQOS=100",
    );
    world.add_qos(Qos { name: "spare".into(), priority: 9, ..Qos::default() });
    world.add_qos(Qos { name: "urgent".into(), preempt: vec!["spare".into()], ..Qos::default() });
    let jobs =
        ["w=n1", "w=n2 q=spare", "x=g[1-2] q=urgent"].map(|it| world.submit(&format!("c=4 {it}")));
    world.backfill();
    world.finish(jobs[1], exited(0));
    assert_eq!(world.statuses(jobs), ["n1", "Resources", "n2"]);
}

#[test]
fn a_job_behind_a_stuck_one_displaces_only_if_it_ends_in_time() {
    let mut world = World::with(TIERS);
    let jobs = ["p=high w=n1 t=10", "p=low w=n2 t=500", "p=high N=2", "p=high t=20"]
        .map(|it| world.submit(&format!("c=4 {it}")));
    world.backfill();
    assert_eq!((victims(&world), world.forecast(jobs[2]).unwrap().0), (vec![], 600));
    world.submit("p=high c=4 t=5");
    world.backfill();
    assert_eq!(victims(&world), [jobs[1]]);
}
