//! Fair share, warnings and preemption, through failovers.

use std::collections::BTreeMap;

use muster_chaos::sim::{ACCOUNTS, Fault, ROOT, Script, job};
use muster_proto::v1::command::Action;
use muster_proto::v1::{Edit, Edits, JobState, Limit, Qos, Resources, edit, limit};
use muster_slurm::syntax::signal;
use tokio::time::sleep;

use crate::stage::*;

#[test]
fn shares_of_three_and_one_get_that_split_through_failovers() {
    play(async |sim| {
        for (_, _, users) in ACCOUNTS {
            let script = Script { runs_ms: 1500, ..Script::default() };
            let mut endless = job(script, Resources { cpus_per_task: Some(4), ..<_>::default() });
            endless.spec.as_mut().unwrap().array = "0-1000".into();
            sim.submit(users[0], endless).await.unwrap();
        }
        for fault in [Fault::Crash, Fault::Pause, Fault::Blackout, Fault::Crash] {
            sleep(seconds(12)).await;
            sim.inject(fault, leader(sim).await, seconds(2)).await;
        }
        sleep(seconds(12)).await;
        let cut = sim.now();
        let waiting = sim.checker().audit.jobs.values().filter(|it| it.tasks.len() > 1).count();
        assert_eq!(waiting, 2, "the demand has run out");
        sim.execute(ROOT, Action::Cancel(<_>::default())).await.unwrap();
        sim.until("all end", || sim.checker().audit.jobs.values().all(|it| it.has_ended())).await;

        // At the end of every run, the checkers compare `sreport`'s totals with `sacct`'s rows.
        let mut used = BTreeMap::<_, i64>::new();
        for logged_job in sim.checker().audit.jobs.values() {
            for attempt in logged_job.attempts.iter().filter(|it| it.allocation.is_some()) {
                let end = attempt.end.as_ref().unwrap().end_ms.min(cut.0);
                *used.entry(logged_job.spec.account.clone()).or_default() +=
                    (end - attempt.started_ms).max(0);
            }
        }
        let per_mille = 1000 * used["big"] / (used["big"] + used["small"]);
        println!("the larger share got {per_mille} in 1000");
        assert!((735..=765).contains(&per_mille));
    });
}

#[test]
fn a_warning_that_falls_due_during_an_election_is_sent_once() {
    play(async |sim| {
        let mut warned = anywhere(runs(40));
        let spec = warned.spec.as_mut().unwrap();
        spec.time_limit_minutes = Some(1);
        spec.warning = signal::parse_warning("B:USR1@30").ok();
        let id = start(sim, warned).await;
        sleep(seconds(29)).await;
        sim.inject(Fault::Blackout, 0, seconds(2)).await;
        assert_eq!(ended(sim, id).await.last().signals.len(), 1);
    });
}

#[test]
fn a_grace_outlasts_a_failover_and_the_victim_runs_again() {
    play(async |sim| {
        let victim = start(sim, job(runs(5), whole(2))).await;
        let mut urgent = job(runs(1), whole(2));
        urgent.spec.as_mut().unwrap().partitions = vec!["gpu".into()];
        let urgent = submit(sim, urgent).await;
        sim.until("it is chosen", || logged_job(sim, victim).last().grace_end_ms.is_some()).await;
        sim.inject(Fault::Crash, leader(sim).await, seconds(2)).await;
        let attempts = ended(sim, victim).await.attempts;
        assert_eq!(
            Vec::from_iter(attempts.iter().map(|it| it.state())),
            [JobState::Preempted, JobState::Completed]
        );
        assert_eq!(attempts[0].stop.as_ref().unwrap().by_job, urgent);
    });
}

#[test]
fn a_job_ends_once_its_budget_is_spent_whoever_leads() {
    play(async |sim| {
        let limits =
            vec![Limit { kind: limit::Kind::GrpWall.into(), tres: String::new(), value: 1 }];
        let qos = edit::Kind::Qos(Qos { name: "normal".into(), limits, ..Qos::default() });
        let mut long = anywhere(runs(300));
        long.spec.as_mut().unwrap().time_limit_minutes = Some(10);
        let id = start(sim, long).await;
        let revision = sim.checker().audit.accounts.revision;
        let edits = Edits { revision, edits: vec![Edit { kind: Some(qos) }] };
        sim.execute(ROOT, Action::EditDirectory(edits)).await.unwrap();
        sleep(seconds(55)).await;
        assert_eq!(logged_job(sim, id).last().state(), JobState::Running);
        sim.inject(Fault::Crash, leader(sim).await, seconds(2)).await;
        assert_eq!(ended(sim, id).await.last().state(), JobState::Timeout);
    });
}
