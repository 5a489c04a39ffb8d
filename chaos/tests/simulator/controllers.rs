//! Faults of the controllers: elections, restarts, wrong clocks and wrong states.

use futures_util::future::join_all;
use muster_chaos::sim::{Fault, NODE_TIMEOUT};
use muster_proto::v1::command::Action;
use muster_proto::v1::refusal::Code;
use muster_proto::v1::{JobState, reply};
use tokio::join;
use tokio::time::sleep;

use crate::stage::*;

const HOUR_MS: i64 = 3_600_000;

#[test]
fn a_new_leader_marks_no_healthy_node_down() {
    play(async |sim| {
        let id = start(sim, anywhere(runs(22))).await;
        for (node, fault) in [Fault::Crash, Fault::Pause, Fault::Blackout].into_iter().enumerate() {
            let outage = sim.inject(fault, leader(sim).await, NODE_TIMEOUT + seconds(2));
            // One node is slow to find the new leader.
            join!(biased; outage, sim.inject(Fault::AgentPause, node, seconds(2)));
        }
        let job = ended(sim, id).await;
        assert_eq!((job.attempts.len(), job.state()), (1, JobState::Completed));
        assert!(!sim.has_said("is down"));
    });
}

#[test]
fn a_leader_that_cannot_commit_marks_no_healthy_node_down() {
    let faults = [Fault::StalledDisks, Fault::LostQuorum];
    // Other agents' heartbeats fill the leader's pipeline, which stops its ticks by itself.
    for (fault, away) in faults.into_iter().flat_map(|fault| [(fault, 0), (fault, 3)]) {
        play(async |sim| {
            let id = start(sim, anywhere(runs(12))).await;
            let outage = sim.inject(fault, leader(sim).await, NODE_TIMEOUT * 2);
            let others = (1..=away).map(async |node| {
                sleep(seconds(1) / 10).await;
                sim.inject(Fault::AgentCrash, node, NODE_TIMEOUT * 2).await;
            });
            // The job's agent restarts meanwhile, and its welcome waits behind a submission.
            let restart = sim.inject(Fault::AgentCrash, 0, seconds(1));
            join!(biased; outage, churn(sim, 1), restart, join_all(others));
            let job = ended(sim, id).await;
            assert_eq!((job.attempts.len(), job.state()), (1, JobState::Completed));
            assert!(!sim.has_said("is down"));
        });
    }
}

#[test]
fn a_restart_succeeds_after_a_checkpoint() {
    play(async |sim| {
        let id = start(sim, anywhere(runs(5))).await;
        churn(sim, 140).await;
        for index in 0..3 {
            sim.inject(Fault::Restart, index, seconds(1)).await;
            sim.until("it is back", || sim.is_whole()).await;
        }
        assert_eq!(sim.counted("seen: starts from a checkpoint"), 3);
        assert_eq!(ended(sim, id).await.state(), JobState::Completed);
    });
}

#[test]
fn a_leader_with_a_wrong_clock_steps_down_before_it_stamps_anything() {
    for leap_ms in [HOUR_MS, -HOUR_MS] {
        play(async |sim| {
            let first = leader(sim).await;
            join!(biased; sim.skew(first, leap_ms, seconds(3)), async {
                churn(sim, 3).await;
                assert_ne!(sim.leader(), Some(first));
                let lag = sim.now().0 - sim.checker().audit.time_ms;
                assert!((0..100).contains(&lag), "the log's time is {lag} ms behind");
            });
        });
    }
}

#[test]
fn a_replica_whose_digest_differs_stops_and_rebuilds_its_state_from_the_log() {
    play(async |sim| {
        let odd = (leader(sim).await + 1) % 3;
        sim.corrupt_replica(odd);
        churn(sim, 140).await;
        sim.until("it stops", || sim.has_said("differs from that of the other")).await;
        sim.until("it is back", || sim.is_whole()).await;
        assert_eq!(sim.counted("seen: starts from a checkpoint"), 0);
    });
}

#[test]
fn each_disk_in_turn_is_lost_and_no_job_is() {
    play(async |sim| {
        let id = start(sim, anywhere(runs(5))).await;
        for (index, fault) in
            [Fault::LostDisk, Fault::DamagedDisk, Fault::LostDisk].into_iter().enumerate()
        {
            join!(biased; sim.inject(fault, index, seconds(1)), churn(sim, 5));
        }
        assert_eq!(ended(sim, id).await.state(), JobState::Completed);
        assert_eq!(sim.checker().audit.jobs.len(), 16);
    });
}

#[test]
fn on_their_reserve_the_controllers_end_work_and_take_none() {
    play(async |sim| {
        let ends = start(sim, anywhere(runs(4))).await;
        let runs_on = start(sim, anywhere(runs(50))).await;
        let mut later = anywhere(runs(0));
        later.spec.get_or_insert_default().begin_ms = Some(sim.now().0 + 4000);
        let later = submit(sim, later).await;
        sim.set_on_reserve(true);
        sleep(seconds(2)).await;

        let refused = sim.execute(ALICE, Action::Submit(anywhere(runs(0)))).await;
        assert!(matches!(refused, Some(reply::Result::Refused(it)) if it.code() == Code::DiskFull));
        assert_eq!(ended(sim, ends).await.state(), JobState::Completed);
        cancel(sim, runs_on).await;
        assert_eq!(ended(sim, runs_on).await.state(), JobState::Cancelled);
        sleep(seconds(2)).await;
        assert_eq!(logged_job(sim, later).state(), JobState::Pending);

        sim.set_on_reserve(false);
        assert_eq!(ended(sim, later).await.state(), JobState::Completed);
    });
}
