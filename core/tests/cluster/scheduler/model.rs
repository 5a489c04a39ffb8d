//! The scheduler beside a model that tries every time and every set of nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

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
const BLOCKS: &str = "TopologyPlugin=topology/block\nBlockName=n Nodes=n[1-2]\nBlockName=g Nodes=g[1-2]\nBlockSizes=2,4";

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

/// The sets of nodes that a job may have on an idle cluster, in the order in which nodes are filled.
fn sets_for(state: &State, job: &Job) -> Vec<Vec<usize>> {
    let asked = job.spec.resources.as_ref().unwrap();
    let is_asked = |set: &Vec<usize>| {
        let names = Vec::from_iter(set.iter().map(|node| NODES[*node]));
        let (first, last) = (set[0], set[set.len() - 1]);
        let keeps_to_blocks = set.len() > 2 || first / 2 == last / 2;
        set.len() == asked.min_nodes() as usize
            && (asked.required_nodes.is_empty() || names.contains(&&*asked.required_nodes))
            && !names.contains(&&*asked.excluded_nodes)
            && (last - first < set.len() || !asked.contiguous)
            && (keeps_to_blocks || !has_blocks(state))
    };
    let sets = (1..16).map(|bits| Vec::from_iter((0..4).filter(|node| bits >> node & 1 == 1)));
    let mut sets = Vec::from_iter(sets.filter(is_asked));
    sets.sort();
    sets
}

fn has_blocks(state: &State) -> bool {
    state.config().topology.is_some()
}

/// The first claims for all of `jobs` from `at` that are possible beside `claims`. `fixed` has the
/// nodes of the jobs for which they are given.
fn first_claims(
    state: &State,
    jobs: &[&Job],
    at: i64,
    claims: &[Claim],
    fixed: &BTreeMap<JobId, String>,
) -> Option<Vec<Claim>> {
    let [job, rest @ ..] = jobs else { return Some(claims.to_vec()) };
    let until = at + limit_ms(job) + SLACK.as_millis() as i64;
    let sets = sets_for(state, job).into_iter();
    let mut sets = sets.filter(|set| fixed.get(&job.id()).is_none_or(|it| *it == names(set)));
    sets.find_map(|set| {
        let claims = [claims, &[claim(job, at, until, set)]].concat();
        is_possible(&claims).then(|| first_claims(state, rest, at, &claims, fixed))?
    })
}

fn names(nodes: &[usize]) -> String {
    hostlist::fold(nodes.iter().map(|node| NODES[*node]))
}

/// When and where each waiting job would start, if each in its order took the first time that it
/// could. It takes the first nodes too. Among blocks, and for components, several sets are as good:
/// there it takes the scheduler's, which must be possible at that time.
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
    let forecasts = Plan::new(state, |_| true, None).forecasts;
    let mut plan = BTreeMap::new();
    for job in waiting.into_iter().filter(|job| !job.is_later_component()) {
        let mut jobs = Vec::from_iter(job.component_ids().map(|id| &**state.job(id).unwrap()));
        jobs.extend(jobs.is_empty().then_some(&**job));
        let mut times = Vec::from_iter(claims.iter().map(|claim| claim.until).chain([now]));
        times.sort();
        let first_at = |at, fixed: &_| first_claims(state, &jobs, at, &claims, fixed);
        let at = times.into_iter().find(|at| first_at(*at, &BTreeMap::new()).is_some()).unwrap();
        let is_free = has_blocks(state) || jobs.len() > 1;
        let chosen = forecasts.iter().filter(|(_, it)| is_free && it.start_ms == at);
        let fixed = chosen.map(|(id, forecast)| (*id, forecast.nodes.clone())).collect();
        claims = first_at(at, &fixed).expect("the scheduler chose nodes that are not possible");
        for (job, claim) in jobs.iter().zip(&claims[claims.len() - jobs.len()..]) {
            plan.insert(job.id(), (at, names(&claim.nodes)));
        }
    }
    plan
}

/// Starts all that the scheduler would, and requires that no start moves a job that was ahead of it.
fn settle(world: &mut World) -> usize {
    let mut backfilled = 0;
    while let Some(events) = world.next_start() {
        let [Kind::JobStarted(started), ..] = &events[..] else { panic!("{events:?}") };
        let job = world.state.job(JobId(started.attempt.unwrap().job)).unwrap();
        assert_eq!(events.len(), job.component_ids().count().max(1), "a component is left behind");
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
    let extras = ["gpu=1", "gpu=2", "w=g1", "x=n1", "L=1", "L=2", "nice=1", "nice=2", "contiguous"];
    let memory = prop::sample::select(vec![10, 10, 400, 700]);
    let extras = prop::sample::subsequence(extras.to_vec(), 0..3);
    let partition = prop::sample::select(vec!["all", "all", "all", "own", "few", "few"]);
    let parts = (partition, 1..=4, 1..=4, memory, 1..=6, extras);
    let single = parts.prop_map(|(partition, nodes, cpus, memory, minutes, extras)| {
        format!("p={partition} N={nodes} c={cpus} mem={memory} t={minutes} {}", extras.join(" "))
    });
    let pair = (1..=2, 1..=4, 1..=2, 1..=2, 1..=6).prop_map(|(first, cpus, second, gpus, t)| {
        format!("N={first} c={cpus} mem=10 t={t} x=g1 : N={second} c=1 gpu={gpus} mem=400 t={t}")
    });
    prop_oneof![8 => single, 1 => pair]
}

#[test]
fn the_scheduler_starts_and_forecasts_what_the_model_does() {
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 200,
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
    proptest!(config, |(steps in steps, blocks in prop::option::weighted(0.3, Just(BLOCKS)))| {
        let mut world = World::with(&format!("{SITE}\n{}", blocks.unwrap_or_default()));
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
            let is_stopped = |job: &&Arc<Job>| job.running().is_some_and(|it| it.progress.stop.is_some());
            for job in Vec::from_iter(world.state.jobs(..).filter(is_stopped).map(|job| job.id())) {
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
