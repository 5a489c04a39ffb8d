//! Jobs with `--requeue=expedite`, which go first after the loss of a node and keep their other nodes.

use muster_core::state::State;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::limit::Kind::GrpTres;
use muster_proto::v1::update_nodes::Change;
use muster_slurm::syntax::hostlist;
use muster_slurm::units::JobId;

use crate::accounting::directory::*;
use crate::world::*;

const OTHER: u32 = OWNER + 1;
const EXPEDITED: &str = "ExpeditedRequeue";

/// Fails n2 under a job on n[1-2], while two other jobs have g1 and g2. Returns the three.
fn lose_n2(world: &mut World, words: &str) -> [JobId; 3] {
    let job = world.submit(&format!("N=2 c=4 expedite {words}"));
    let [on_g1, on_g2] = ["w=g1 c=4", "w=g2 c=4"].map(|words| world.submit_as(OTHER, words));
    world.set_nodes("n2", Change::Down);
    world.report("n1", world.unit(job, None), exited(1));
    [job, on_g1, on_g2]
}

fn kept(world: &World) -> String {
    hostlist::fold(world.state.expedited().kept_nodes())
}

fn is_first(world: &World, job: JobId) -> bool {
    world.view(job).expedited.is_some()
}

#[test]
fn the_job_keeps_its_healthy_node_and_gets_the_next_free_one() {
    for lines in ["", "SchedulerType=sched/builtin"] {
        let mut world = World::with(lines);
        let [job, on_g1, _] = lose_n2(&mut world, "nice=1000");
        let short = world.submit_as(OTHER, "t=1");
        world.backfill();
        let waiting = [EXPEDITED, "ReqNodeNotAvail, Kept for an expedited job"];
        let pinned = world.submit_as(OTHER, "w=n1 t=1");
        assert_eq!(world.statuses([job, pinned]), waiting);
        assert_eq!((kept(&world), &*world.status(short)), ("n1".into(), "Priority"));
        let why = "It lost a node, and is first in line (--requeue=expedite). \
                   It keeps n1 from other jobs for 10:00 more.";
        assert!(world.why(job).starts_with(why), "{}", world.why(job));
        assert!(world.why(pinned).contains("kept for a job that lost a node"));

        // A new leader has only the facts.
        world.state = State::from(world.state.facts().clone());
        world.finish(on_g1, exited(0));
        assert_eq!((&*world.status(job), &*kept(&world)), ("n1,g1", ""));
    }
}

#[test]
fn the_nodes_are_kept_for_a_set_time_and_the_place_for_longer() {
    let mut world = World::with("SchedulerParameters=expedite_keep_time=60");
    let [job, on_g1, _] = lose_n2(&mut world, "nice=1000");
    let [short, long] = ["t=1", "t=600"].map(|words| world.submit_as(OTHER, words));
    assert_eq!(world.forecast(short), Some((60, "n1".into())));
    world.wait(59);
    assert!(world.next_start().is_none());
    world.wait(1);
    world.backfill();
    assert_eq!(world.statuses([job, short, long]), [EXPEDITED, "n1", "Priority"]);
    world.finish(short, exited(0));
    world.finish(on_g1, exited(0));
    assert_eq!(world.status(job), "n1,g1");
}

#[test]
fn a_cancellation_a_hold_or_a_greater_request_ends_it() {
    let endings: [fn(&mut World, JobId); 4] = [
        |world, job| world.cancel(OWNER, job).unwrap(),
        |world, job| {
            let hold = SetHold { filter: only(job), hold: Hold::User.into(), ..<_>::default() };
            world.ask(OWNER, Action::SetHold(hold)).unwrap();
        },
        |world, job| world.update(OWNER, only(job), Field::TimeLimitMinutes(61)).unwrap(),
        |world, job| {
            world.update(OWNER, only(job), Field::Dependency("afterany:2".into())).unwrap()
        },
    ];
    for end in endings {
        let mut world = World::new();
        let [job, ..] = lose_n2(&mut world, "");
        world.update(OWNER, only(job), Field::TimeLimitMinutes(30)).unwrap();
        assert_eq!((is_first(&world, job), &*kept(&world)), (true, "n1"));
        end(&mut world, job);
        assert_eq!((is_first(&world, job), &*kept(&world)), (false, ""));
    }
}

#[test]
fn only_a_fault_of_a_node_expedites() {
    let lost = ended_as(outcome::Kind::Lost);
    let with_epilog = |code| Outcome { epilog_failed: true, ..exited(code) };
    for (outcome, attempt, expected) in [
        (exited(1), 0, ""),
        (exited(99), 1, ""),
        (lost, 1, ""),
        (with_epilog(0), 0, ""),
        (with_epilog(1), 1, "n2"),
    ] {
        let mut world = World::with("RequeueExit=99");
        let job = world.submit("N=2 expedite");
        world.starts_jobs = false;
        let unit = world.unit(job, None);
        world.report("n1", unit, outcome);
        world.report("n2", unit, exited(0));
        assert_eq!((world.view(job).attempt, &*kept(&world)), (attempt, expected));
        assert_eq!(is_first(&world, job), !expected.is_empty());
    }

    let mut world = World::new();
    let job = world.submit("N=2 expedite");
    world.starts_jobs = false;
    world.ask(OWNER, Action::Requeue(Requeue { filter: only(job), ..<_>::default() })).unwrap();
    world.set_nodes("n2", Change::Down);
    world.report("n1", world.unit(job, None), exited(0));
    assert!(!is_first(&world, job));

    let mut world = World::with("SchedulerParameters=no_expedite");
    let [job, ..] = lose_n2(&mut world, "");
    assert_eq!((world.view(job).attempt, is_first(&world, job)), (1, false));
}

#[test]
fn limits_hold_and_a_job_that_is_over_one_keeps_nothing() {
    let mut world = World::with("AccountingStorageEnforce=limits");
    let lab = |cpus| account("lab", "root", 1, &[limit(GrpTres, "cpu", cpus)]);
    world
        .edit(ROOT, [lab(16), member(OWNER, "lab", 1, &[]), member(OTHER, "lab", 1, &[])])
        .unwrap();
    let [job, on_g1, _] = lose_n2(&mut world, "");
    world.review();
    assert_eq!(kept(&world), "n1");
    let limits = vec![limit(GrpTres, "cpu", 8)];
    world.add_qos(Qos { name: "normal".into(), limits, ..Qos::default() });
    world.finish(on_g1, exited(0));
    world.review();
    assert_eq!((&*world.status(job), &*kept(&world)), ("QOSGrpCpuLimit", ""));
    assert!(is_first(&world, job));
}

#[test]
fn kept_nodes_are_no_safer_from_preemption_than_a_running_job() {
    let tiers = "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n\
                 PartitionName=high Nodes=n1 PriorityTier=5";
    let mut world = World::with(tiers);
    let [job, ..] = lose_n2(&mut world, "");
    world.review();
    assert_eq!(kept(&world), "n1");
    let urgent = world.submit_as(OTHER, "p=high");
    world.review();
    assert_eq!((&*world.status(urgent), is_first(&world, job)), ("n1", false));
}

#[test]
fn the_components_of_a_job_keep_their_nodes_together() {
    let mut world = World::new();
    let first = world.submit("c=4 expedite : N=2 c=4");
    let second = JobId(first.0 + 1);
    let on_g2 = world.submit_as(OTHER, "c=4");
    let waiting = world.submit_as(OTHER, "c=4 t=1");
    assert_eq!(world.statuses([first, second]), ["n1", "n2,g1"]);
    world.set_nodes("n2", Change::Down);
    world.report("g1", world.unit(second, None), exited(0));
    world.finish(first, exited(1));
    world.backfill();
    assert_eq!(kept(&world), "g1,n1");
    world.finish(on_g2, exited(0));
    assert_eq!(world.statuses([first, second, waiting]), ["n1", "g[1-2]", "Resources"]);
}

#[test]
fn a_component_that_asks_for_more_or_is_held_costs_the_whole_job_its_place() {
    for is_held in [false, true] {
        let mut world = World::new();
        let first = world.submit("N=2 c=4 expedite : c=4");
        let second = JobId(first.0 + 1);
        world.starts_jobs = false;
        world.set_nodes("n2", Change::Down);
        world.report("n1", world.unit(first, None), exited(1));
        assert!(is_first(&world, first));
        if is_held {
            // It is still stopping, and so it is never expedited.
            let hold = SetHold { filter: only(second), hold: Hold::User.into(), ..<_>::default() };
            world.ask(OWNER, Action::SetHold(hold)).unwrap();
            world.finish(second, exited(0));
            world.review();
        } else {
            world.finish(second, exited(0));
            world.review();
            assert!(is_first(&world, first) && is_first(&world, second));
            world.update(OWNER, only(second), Field::TimeLimitMinutes(61)).unwrap();
        }
        assert_eq!((is_first(&world, first), &*kept(&world)), (false, ""));
    }
}
