//! The scheduler beside a model that tries every time and every set of nodes.

use std::collections::BTreeMap;

use muster_core::facts::Job;
use muster_core::schedule::{Plan, SLACK};
use muster_core::state::State;
use muster_proto::v1::event::Kind;
use muster_slurm::syntax::hostlist;
use muster_slurm::units::JobId;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::*;

const NODES: [&str; 4] = ["n1", "n2", "g1", "g2"];
const LICENSES: u64 = 2;
const SITE: &str = "EnforcePartLimits=ALL\nLicenses=solver:2
    PartitionName=own Nodes=ALL ExclusiveUser=YES\nPartitionName=few Nodes=ALL MaxCPUsPerNode=3";
const FEW: u64 = 3;

/// CPUs, memory and GPUs.
type Amounts = [u64; 3];
const SIZES: [Amounts; 4] = [[4, 1000, 0], [4, 1000, 0], [4, 1000, 2], [4, 1000, 2]];

/// A claim on the same amounts of several nodes, and on some licences, for a span of time.
#[derive(Clone)]
struct Claim {
    from: i64,
    until: i64,
    nodes: Vec<usize>,
    each: Amounts,
    licenses: u64,
    owner: u32,
    partition: String,
}

fn claim(job: &Job, from: i64, until: i64, nodes: Vec<usize>) -> Claim {
    let asked = job.spec.resources.as_ref().unwrap();
    let gpus = asked.gpus.as_ref().map_or(0, |gpus| gpus.count);
    let each = [asked.cpus_per_task().into(), asked.memory.unwrap().mib, gpus.into()];
    let licenses = job.spec.licenses.iter().map(|it| it.count).sum();
    let partition = job.partitions()[0].clone();
    Claim { from, until, nodes, each, licenses, owner: job.owner.uid, partition }
}

fn limit_ms(job: &Job) -> i64 {
    i64::from(job.spec.time_limit_minutes()) * 60_000
}

/// Whether at no moment more is claimed than there is.
fn is_possible(claims: &[Claim]) -> bool {
    claims.iter().map(|claim| claim.from).all(|moment| {
        let active = || claims.iter().filter(|claim| (claim.from..claim.until).contains(&moment));
        let fits = |node: usize, kind: usize| {
            let here = active().filter(|claim| claim.nodes.contains(&node));
            here.map(|claim| claim.each[kind]).sum::<u64>() <= SIZES[node][kind]
        };
        let is_shared_rightly = |node: usize| {
            let here = || active().filter(|claim| claim.nodes.contains(&node));
            let mut alone = here().filter(|claim| claim.partition == "own");
            let capped = here().filter(|claim| claim.partition == "few");
            alone.all(|alone| here().all(|claim| claim.owner == alone.owner))
                && capped.map(|claim| claim.each[0]).sum::<u64>() <= FEW
        };
        (0..NODES.len()).all(is_shared_rightly)
            && active().map(|claim| claim.licenses).sum::<u64>() <= LICENSES
            && (0..NODES.len()).all(|node| (0..3).all(|kind| fits(node, kind)))
    })
}

/// When and where each waiting job would start, if each in its order took the first that it could.
fn model(state: &State) -> BTreeMap<JobId, (i64, String)> {
    let now = state.now().0;
    let slack = SLACK.as_millis() as i64;
    let running = state.jobs(..).filter_map(|job| {
        let run = job.running()?;
        let nodes = run.nodes().map(|name| NODES.iter().position(|known| *known == name).unwrap());
        let until = (run.started.0 + limit_ms(job)).max(now + slack);
        Some(claim(job, now, until, nodes.collect()))
    });
    let mut claims: Vec<_> = running.collect();
    assert!(is_possible(&claims), "more is given than there is");

    let mut waiting: Vec<_> = state.jobs(..).filter(|job| job.is_pending()).collect();
    waiting.sort_by_key(|job| (job.spec.nice, job.id()));
    let sets = (1..16).map(|bits| Vec::from_iter((0..4).filter(|node| bits >> node & 1 == 1)));
    let mut sets: Vec<_> = sets.collect();
    sets.sort();
    let mut plan = BTreeMap::new();
    for job in waiting {
        let asked = job.spec.resources.as_ref().unwrap();
        let is_asked = |set: &&Vec<usize>| {
            let names = Vec::from_iter(set.iter().map(|node| NODES[*node]));
            set.len() == asked.min_nodes() as usize
                && (asked.required_nodes.is_empty() || names.contains(&&*asked.required_nodes))
                && !names.contains(&&*asked.excluded_nodes)
        };
        let mut times = Vec::from_iter(claims.iter().map(|claim| claim.until).chain([now]));
        times.sort();
        let mut tries = times.into_iter().flat_map(|at| {
            sets.iter()
                .filter(is_asked)
                .map(move |set| claim(job, at, at + limit_ms(job) + slack, set.clone()))
        });
        let first = tries
            .find(|new| is_possible(&[&claims[..], std::slice::from_ref(new)].concat()))
            .unwrap();
        plan.insert(
            job.id(),
            (first.from, hostlist::fold(first.nodes.iter().map(|node| NODES[*node]))),
        );
        claims.push(first);
    }
    plan
}

/// Starts all that the scheduler would, and requires that no start moves a job that was ahead of it.
fn settle(world: &mut World) -> usize {
    let mut backfilled = 0;
    while let Some(events) = world.next_start() {
        let [Kind::JobStarted(started)] = &events[..] else { panic!("{events:?}") };
        let rank = |state: &State, id| (state.job(id).unwrap().spec.nice, id);
        let own = rank(&world.state, JobId(started.attempt.unwrap().job));
        backfilled += usize::from(started.backfilled);
        let mut before = model(&world.state);
        world.apply(events);
        let mut after = model(&world.state);
        for plan in [&mut before, &mut after] {
            plan.retain(|id, _| rank(&world.state, *id) < own);
        }
        assert_eq!(before, after, "{own:?} delays another");
    }
    backfilled
}

fn any_job() -> impl Strategy<Value = String> {
    let extras = ["gpu=1", "gpu=2", "w=g1", "x=n1", "L=1", "L=2", "nice=1", "nice=2"];
    let memory = prop::sample::select(vec![10, 10, 400, 700]);
    let extras = prop::sample::subsequence(extras.to_vec(), 0..3);
    let partition = prop::sample::select(vec!["all", "all", "all", "own", "few", "few"]);
    let parts = (partition, 1..=4, 1..=4, memory, 1..=6, extras);
    parts.prop_map(|(partition, nodes, cpus, memory, minutes, extras)| {
        format!("p={partition} N={nodes} c={cpus} mem={memory} t={minutes} {}", extras.join(" "))
    })
}

#[test]
fn the_scheduler_starts_and_forecasts_what_the_model_does() {
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 150,
        ..ProptestConfig::default()
    };
    let backfilled = std::cell::Cell::new(0);
    // After each submission some seconds may pass, and a job may end early.
    let steps = prop::collection::vec(
        (
            0..2u32,
            any_job(),
            prop::option::weighted(0.3, 0..100u64),
            prop::option::weighted(0.2, 0..8usize),
        ),
        1..16,
    );
    proptest!(config, |(steps in steps)| {
        let mut world = World::with(SITE);
        world.starts_jobs = false;
        for (user, words, seconds, early) in steps {
            let _ = world.ask(OWNER + user, submit(&words));
            world.wait(seconds.unwrap_or(0));
            let now = world.state.now();
            let running = world.state.jobs(..).filter(|job| job.running().is_some()).enumerate();
            let over = running.filter(|(nth, job)| early == Some(*nth) || job.expiry(now) <= Some(now));
            for job in Vec::from_iter(over.map(|(_, job)| job.id())) {
                world.finish(job, exited(0));
            }
            backfilled.set(backfilled.get() + settle(&mut world));

            let expected = model(&world.state);
            prop_assert!(expected.values().all(|(start, _)| *start > now.0), "one waits: {expected:?}");
            let forecasts = Plan::new(&world.state, |_| true, None).forecasts;
            for (id, forecast) in forecasts.iter() {
                let cut_short = Plan::new(&world.state, |_| true, Some(*id)).forecasts;
                prop_assert_eq!(&cut_short[id], forecast);
            }
            let forecasts = forecasts.iter().map(|(id, forecast)| (*id, (forecast.start_ms, forecast.nodes.clone())));
            prop_assert_eq!(BTreeMap::from_iter(forecasts), expected);
        }
    });
    assert!(backfilled.get() > 50, "only {} jobs were backfilled", backfilled.get());
}
