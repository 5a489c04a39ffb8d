//! The stream of events and erasure through faults, and `whatif` against a schedule that really happened.

use std::sync::Arc;
use std::time::Duration;

use muster_chaos::sim::{self, ACCOUNTS, Fault, ROOT, Script, Sim, job};
use muster_core::whatif::{WorkloadRecorder, rerun};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{Config, EventsQuery, LoggedEvent, Resources, UpdateNodes};
use muster_slurm::units::Time;
use tokio::time::sleep;

use crate::stage::*;

/// Reads events page by page. The checkers compare each page with the log, so adjoining pages miss
/// nothing.
async fn follow(sim: &Arc<Sim>, is_done: impl Fn() -> bool) -> Vec<LoggedEvent> {
    let mut query = EventsQuery { follow: true, ..EventsQuery::default() };
    let mut events = Vec::new();
    while !is_done() || query.from_index < sim.checker().entries() {
        let page = sim.read(ROOT, Subject::Events(query.clone())).await.unwrap().page.unwrap();
        query.from_index = page.next_index;
        query.from_ordinal = page.next_ordinal;
        events.extend(page.events);
    }
    events
}

#[test]
fn a_follower_has_each_event_once_through_failovers() {
    play(async |sim| {
        let work = async {
            for fault in [Fault::Crash, Fault::Pause, Fault::Blackout] {
                let leader = leader(sim).await;
                tokio::join!(biased; sim.inject(fault, leader, seconds(2)), churn(sim, 10));
            }
        };
        let is_done =
            || sim.checker().audit.jobs.values().filter(|it| it.has_ended()).count() == 30;
        let (events, ()) = tokio::join!(biased; follow(sim, is_done), work);
        let submitted = events.iter().filter(|event| event.kind == "job_submitted");
        assert!(submitted.map(|event| event.job.as_ref().unwrap().id).eq(1..=30));
    });
}

/// All jobs have the same environment, and come about as often as it expires. The checkers see that none
/// loses it early or starts without it, and that in the end no disk has it.
#[test]
fn an_environment_goes_after_its_last_job_whatever_races_with_that() {
    play(async |sim| {
        let config = Config {
            script_retention_s: None,
            keeps_environments: false,
            min_job_age_s: 1,
            ..sim::config()
        };
        sim.execute(ROOT, Action::Configure(config)).await.unwrap();
        let mut last = 0;
        for fault in [Fault::Crash, Fault::Pause, Fault::LostDisk, Fault::Blackout] {
            let work = async {
                for pause_ms in (900..2400).step_by(150) {
                    last = submit(sim, anywhere(runs(0))).await;
                    sleep(Duration::from_millis(pause_ms)).await;
                }
            };
            let leader = leader(sim).await;
            tokio::join!(biased; sim.inject(fault, leader, seconds(3)), work);
        }
        let is_gone = || sim.checker().audit.jobs.values().all(|job| job.lost[1]);
        sim.until("the environment is erased", is_gone).await;
        assert_eq!(logged_job(sim, last).lost, [false, true, false]);
    });
}

/// Wide and narrow jobs of two accounts, with arrays, dependencies and an urgent partition. They come and
/// go on a grid of times, as real ones do not race within milliseconds of one another.
async fn crowd(sim: &Arc<Sim>, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut last = 0;
    for number in 0..60 {
        let script = Script { runs_ms: rng.u64(5..40) * 1000 + number * 131, ..Script::default() };
        let asked = Resources {
            min_nodes: Some(rng.u32(1..=2)),
            cpus_per_task: Some(2 * rng.u32(1..=3)),
            ..<_>::default()
        };
        let mut request = job(script, asked);
        let spec = request.spec.as_mut().unwrap();
        spec.time_limit_minutes = Some(rng.u32(1..4));
        match rng.u32(..12) {
            0 => spec.array = "0-3%2".into(),
            1 if last > 0 => spec.dependency = format!("afterok:{last}"),
            2 => spec.partitions = vec!["gpu".into()],
            _ => {}
        }
        last = sim.submit(rng.choice(ACCOUNTS).unwrap().2[0], request).await.unwrap();
        sleep(Duration::from_millis(rng.u64(300..4000))).await;
    }
    while !sim.checker().audit.jobs.values().all(|logged_job| logged_job.has_ended()) {
        sleep(seconds(1)).await;
    }
}

#[test]
fn whatif_under_the_same_configuration_gives_the_same_schedule() {
    for seed in 0..6 {
        let report = sim::run_scenario(seed, async |sim| {
            while !nodes(sim).await.iter().all(|node| node.attending) {}
            crowd(sim, seed).await;
            let mut recorder = WorkloadRecorder::new(Time(0));
            follow(sim, || true)
                .await
                .into_iter()
                .for_each(|event| recorder.follow(event).unwrap());
            let workload = recorder.finish();
            let jobs = sim.checker().audit.jobs.clone();
            let attempts = || jobs.values().flat_map(|logged_job| &logged_job.attempts);
            assert!(
                attempts().any(|it| it.was_backfilled)
                    && attempts().any(|it| it.grace_end_ms.is_some())
            );

            let agreement = |config| {
                workload.happened.agreement(&rerun(&workload, config, || ()).unwrap().schedule)
            };
            println!("seed {seed}: {} of {}", agreement(None), jobs.len());
            assert_eq!([agreement(None), agreement(Some(sim::config()))], [jobs.len(); 2]);
            let in_order = Config { backfill: false, ..sim::config() };
            assert!(agreement(Some(in_order)) < jobs.len() / 2);
        });
        assert!(report.violation.is_none(), "{report}");
    }
}

#[test]
fn whatif_follows_jobs_that_outlive_a_node() {
    play(async |sim| {
        while !nodes(sim).await.iter().all(|node| node.attending) {}
        let mut ids = Vec::new();
        for no_kill in [true, false] {
            let pair = Resources { required_nodes: "n[0-1]".into(), ..whole(0) };
            let mut wide = job(runs(30), pair);
            let spec = wide.spec.as_mut().unwrap();
            (spec.no_kill, spec.expedite) = (no_kill, !no_kill);
            ids.push(start(sim, wide).await);
            ids.push(submit(sim, job(runs(3), whole(no_kill.into()))).await);
            for change in [Change::Down, Change::Resume] {
                sleep(seconds(5)).await;
                let (nodes, reason) = ("n1".into(), "test".into());
                let update = UpdateNodes { nodes, change: change.into(), reason, ..<_>::default() };
                sim.execute(ROOT, Action::UpdateNodes(update)).await.unwrap();
            }
            sim.until("all end", || ids.iter().all(|id| logged_job(sim, *id).has_ended())).await;
        }
        let mut recorder = WorkloadRecorder::new(Time(0));
        follow(sim, || true).await.into_iter().for_each(|event| recorder.follow(event).unwrap());
        let workload = recorder.finish();
        let again = rerun(&workload, None, || ()).unwrap().schedule;
        assert_eq!(workload.happened.agreement(&again), ids.len());
    });
}
