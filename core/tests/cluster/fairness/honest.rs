//! The real scheduler on random workloads, with silent nodes and late plans. None of its starts may be
//! called unexplained.

use muster_core::fairness::{AuditScope, Verdict};
use muster_core::schedule::{Pass, Plan};
use muster_proto::v1::job_change::Field;
use muster_proto::v1::limit::Kind::{GrpTres, MaxJobs, MaxJobsAccrue};
use muster_proto::v1::qos::Flag;
use muster_proto::v1::update_nodes::Change;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::{ALICE, BOB, audit, reserve};
use crate::accounting::directory::*;
use crate::world::*;

const SITE: &str = "Licenses=solver:2\nPriorityWeightFairshare=100\nPriorityWeightAge=1000\nPriorityMaxAge=10
    PartitionName=high Nodes=n2,g1 PriorityTier=2 DefaultTime=7\nPartitionName=own Nodes=n[1-2] ExclusiveUser=YES
    PartitionName=few Nodes=ALL MaxCPUsPerNode=3\n";
const TUNINGS: &[&str] = &[
    "",
    "PriorityWeightJobSize=500",
    "SuspectAvoidWidth=2",
    "SuspectAvoidWidth=1 SchedulerType=sched/builtin",
    "SchedulerType=sched/builtin",
    "PreemptType=preempt/partition_prio",
    "SchedulerParameters=bf_max_job_user=2,bf_window=5",
    "SchedulerParameters=bf_job_part_count_reserve=1,assoc_limit_stop",
    "SchedulerParameters=bf_min_age_reserve=30,bf_max_job_array_resv=1",
];
const SIZES: &[&str] =
    &["c=1", "c=2", "c=3", "c=4", "c=4", "N=2 c=2", "N=1-3 c=3", "n=6", "exclusive", "gpu=2"];
const PLACES: &[&str] = &["", "", "", "w=n1", "x=n2", "p=high", "p=own", "p=few", "p=all,high"];
const EXTRAS: &[&str] = &[
    "",
    "",
    "",
    "",
    "a=0-3",
    "a=0-3%2",
    "L=2",
    "nice=50",
    "time-min=1",
    "q=meek",
    "q=meek,normal",
    "R=kept",
    ": c=2 t=3",
    "expedite",
    "expedite N=2",
    "expedite N=2",
    "expedite : c=2 t=3",
    "no-kill N=2",
];
const NODES: [&str; 4] = ["n1", "n2", "g1", "g2"];

#[derive(Clone, Debug)]
enum Step {
    Submit(u32, String),
    Finish(Index),
    Raise(Index),
    Wait(u64),
    ToggleSilence(usize),
    Suspect(usize),
    /// Sets a node down, or resumes it.
    ToggleOutage(usize),
    Reserve,
    Plan,
}

fn step() -> impl Strategy<Value = Step> {
    let job = (ALICE..=BOB + 1, select(SIZES), select(PLACES), 1..12, select(EXTRAS));
    prop_oneof![
        12 => job.prop_map(|(owner, size, place, time, extra)| {
            Step::Submit(owner, format!("{size} {place} t={time} {extra}"))
        }),
        6 => any::<Index>().prop_map(Step::Finish),
        1 => any::<Index>().prop_map(Step::Raise),
        6 => select(&[1, 2, 4, 25, 90][..]).prop_map(Step::Wait),
        2 => (0..NODES.len()).prop_map(Step::ToggleSilence),
        2 => (0..NODES.len()).prop_map(Step::Suspect),
        4 => (0..NODES.len()).prop_map(Step::ToggleOutage),
        1 => Just(Step::Reserve),
        8 => Just(Step::Plan),
    ]
}

fn site(tuning: &str) -> World {
    let mut world = World::with(&format!("{SITE}{ENFORCED}{tuning}"));
    world.starts_jobs = false;
    let edits = [
        account("lab", "root", 1, &[limit(GrpTres, "cpu", 9)]),
        account("other", "root", 1, &[]),
        member(ALICE, "other", 1, &[]),
        member(BOB, "lab", 1, &[limit(MaxJobs, "", 2)]),
        member(BOB + 1, "lab", 1, &[limit(MaxJobsAccrue, "", 2)]),
    ];
    world.edit(ROOT, edits).unwrap();
    let flags = vec![Flag::NoReserve.into()];
    world.add_qos(Qos { name: "meek".into(), flags, ..Qos::default() });
    world
}

/// A plan is acted on after the next step and its pass, as the leader would.
fn play(tuning: &str, steps: Vec<Step>) -> World {
    let mut world = site(tuning);
    let mut silent = [false; NODES.len()];
    let mut plan: Option<Plan> = None;
    for step in steps {
        let is_planned = matches!(step, Step::Plan);
        let (running, pending): (Vec<_>, Vec<_>) = world
            .state
            .jobs(..)
            .map(|job| job.id())
            .partition(|id| !world.state.job(*id).unwrap().is_pending());
        match step {
            Step::Submit(owner, words) => _ = world.ask(owner, submit(&words)),
            Step::Finish(which) if !running.is_empty() => {
                world.finish(*which.get(&running), exited(0))
            }
            Step::Raise(which) if !pending.is_empty() => {
                _ = world.update(ROOT, only(*which.get(&pending)), Field::Nice(-500))
            }
            Step::Wait(seconds) => {
                world.wait(seconds);
                world.review();
            }
            Step::ToggleSilence(node) => silent[node] = !silent[node] && !silent.contains(&true),
            Step::Suspect(node) => {
                let found = [Suspect { node: NODES[node].into(), ..Suspect::default() }];
                let now = world.state.now();
                world.apply(muster_core::decide::suspects::act_on(&world.state, &found, now))
            }
            Step::ToggleOutage(node) => {
                let is_down = world.state.outage(NODES[node]).is_some();
                world.set_nodes(NODES[node], if is_down { Change::Resume } else { Change::Down });
                let stopping = |id: &_| {
                    world.state.job(*id).is_some_and(|job| job.state() == JobState::Completing)
                };
                for id in Vec::from_iter(running.into_iter().filter(stopping)) {
                    world.finish(id, exited(0));
                }
            }
            Step::Reserve if world.state.reservation("kept").is_none() => {
                reserve(&mut world, "g2", ALICE)
            }
            Step::Finish(_) | Step::Raise(_) | Step::Reserve | Step::Plan => {}
        }
        let ready = |name: &str| NODES.iter().zip(silent).any(|it| it == (&name, false));
        let mut pass = Pass::new(&world.state);
        while let Some(events) = pass.next(&world.state, ready) {
            world.apply(events);
        }
        while let Some(events) = plan.as_mut().and_then(|plan| plan.next(&world.state, ready)) {
            world.apply(events);
        }
        plan = is_planned.then(|| Plan::new(&world.state, ready, None));
    }
    world
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() })]

    #[test]
    fn an_honest_scheduler_raises_no_alarm(tuning in select(TUNINGS), steps in prop::collection::vec(step(), 0..90)) {
        for it in audit(&play(tuning, steps), AuditScope::default()).0 {
            prop_assert!(it.cause.verdict() != Verdict::Unexplained, "#{}: {it}", it.index);
        }
    }
}
