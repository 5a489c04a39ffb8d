//! Faults in the handling of jobs that other schedulers on Raft have shipped.

use muster_chaos::sim::{Fault, NODE_TIMEOUT, NODES, ROOT, Script, config, job, named};
use muster_proto::v1::command::Action;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::query::Subject;
use muster_proto::v1::refusal::Code;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{
    Cancel, Command, GpuRequest, HistoryQuery, Hold, JobChange, JobFilter, JobState, QueueQuery,
    Requeue, Resources, SetHold, TaskRange, Tasks, UpdateJobs, UpdateNodes, reply,
};
use tokio::join;
use tokio::time::sleep;

use crate::stage::*;

fn update(node: usize, change: Change) -> Action {
    let nodes = NODES[node].into();
    let reason = "test".into();
    Action::UpdateNodes(UpdateNodes { nodes, change: change.into(), reason, ..<_>::default() })
}

#[test]
fn an_old_attempts_completion_does_not_end_its_requeued_successor() {
    play(async |sim| {
        // The old attempt ends while its node is cut off, and is reported while its successor runs on
        // another node.
        let id = start(sim, anywhere(runs(9))).await;
        sim.inject(Fault::AgentPause, 0, seconds(10)).await;
        sim.until("n0 is back", || sim.checker().audit.outages.is_empty()).await;
        let moved = logged_job(sim, id);
        assert_eq!((moved.attempts.len(), moved.state()), (2, JobState::Running));

        // Here the successor is given the same node, whose agent restarts before it is told to
        // forget the old attempt, and so reports it again.
        let id = start(sim, job(runs(3), whole(0))).await;
        join!(biased; sim.inject(Fault::StalledDisks, 0, seconds(3)), async {
            sim.inject(Fault::Reboot, 0, seconds(1) / 4).await;
            sleep(seconds(1) / 4).await;
            sim.inject(Fault::AgentCrash, 0, seconds(1) / 4).await;
        });
        let job = ended(sim, id).await;
        assert_eq!((job.attempts.len(), job.state()), (2, JobState::Completed));
    });
}

#[test]
fn resources_are_not_freed_while_the_agent_still_holds_them() {
    play(async |sim| {
        let stubborn = Script { ignores_sigterm: true, ..runs(20) };
        let first = start(sim, job(stubborn, whole(0))).await;
        let second = submit(sim, job(runs(4), whole(0))).await;
        cancel(sim, first).await;
        let states = [first, second].map(|id| logged_job(sim, id).state());
        assert_eq!(states, [JobState::Completing, JobState::Pending]);

        // The log ends the second job while its agent cannot be told.
        sim.until("the second starts", || sim.checker().has_started(second, 0)).await;
        join!(biased; sim.inject(Fault::AgentPause, 0, seconds(1)), async {
            sim.execute(ROOT, update(0, Change::Down)).await;
            sim.execute(ROOT, update(0, Change::Resume)).await;
        });
        assert_eq!(ended(sim, second).await.state(), JobState::Completed);
    });
}

#[test]
fn a_launch_does_not_precede_its_commit() {
    play(async |sim| {
        let mut soon = anywhere(runs(0));
        soon.spec.as_mut().unwrap().begin_ms = Some(sim.now().0 + 200);
        let id = submit(sim, soon).await;
        sim.inject(Fault::LostQuorum, sim.leader().unwrap(), seconds(3)).await;
        assert!(!sim.checker().has_started(id, 0));
        assert_eq!(ended(sim, id).await.state(), JobState::Completed);
    });
}

#[test]
fn a_completion_is_not_dropped_during_a_long_election() {
    play(async |sim| {
        let id = start(sim, job(Script { exit_code: 42, ..runs(1) }, whole(0))).await;
        join!(biased; sim.inject(Fault::Blackout, 0, seconds(20)), async {
            sleep(seconds(10)).await;
            sim.inject(Fault::Reboot, 0, seconds(1)).await;
        });
        let job = ended(sim, id).await;
        assert_eq!((job.attempts.len(), job.exit_code()), (1, Some(42)));
    });
}

#[test]
fn a_cancelled_launch_leaks_no_gpu() {
    play(async |sim| {
        let gpus = Some(GpuRequest { count: 2, ..GpuRequest::default() });
        let both = job(runs(1), Resources { gpus, exclusive: false, ..whole(2) });
        let (_, cancelled) = join!(biased; sim.inject(Fault::AgentCrash, 2, seconds(1)), async {
            let id = submit(sim, both.clone()).await;
            cancel(sim, id).await;
            id
        });
        let (_, given) = join!(biased; async {
            sleep(seconds(1)).await;
            sim.inject(Fault::AgentPause, 2, seconds(2)).await;
        }, async {
            let mut soon = both.clone();
            soon.spec.as_mut().unwrap().begin_ms = Some(sim.now().0 + 1100);
            let id = submit(sim, soon).await;
            sim.until("it is given", || logged_job(sim, id).state() == JobState::Running).await;
            cancel(sim, id).await;
            id
        });
        for id in [cancelled, given] {
            assert_eq!(ended(sim, id).await.state(), JobState::Cancelled);
        }
        assert!(nodes(sim).await[2].allocated_gpus.is_empty());
        assert_eq!(ended(sim, submit(sim, both).await).await.state(), JobState::Completed);
    });
}

#[test]
fn a_multi_node_launch_that_half_fails_is_requeued_whole() {
    for (fault, node) in [(Fault::FailingLaunches, 0), (Fault::LostNode, 1)] {
        play(async |sim| {
            let mut soon = job(runs(8), Resources { min_nodes: Some(2), ..Resources::default() });
            soon.spec.as_mut().unwrap().begin_ms = Some(sim.now().0 + 100);
            let id = submit(sim, soon).await;
            let wait = if fault == Fault::LostNode { 1 } else { 0 };
            sleep(seconds(wait)).await;
            sim.inject(fault, node, seconds(2)).await;
            let job = ended(sim, id).await;
            let states: Vec<_> = job.attempts.iter().map(|attempt| attempt.state()).collect();
            assert_eq!(states, [JobState::NodeFail, JobState::Completed]);
            assert!(job.last().nodes().all(|name| name != NODES[node]));
            assert!(nodes(sim).await.iter().all(|node| node.allocated_cpus == 0));
        });
    }
}

#[test]
fn one_broken_node_does_not_burn_a_jobs_requeues() {
    play(async |sim| {
        let jobs = futures_util::future::join_all((0..12).map(|_| submit(sim, anywhere(runs(0)))));
        let (_, ids) = join!(biased; sim.inject(Fault::FailingLaunches, 0, seconds(3)), jobs);
        for id in ids {
            let job = logged_job(sim, id);
            assert!(job.attempts.len() <= 2 && job.state() == JobState::Completed, "{job:?}");
        }
        let outage = nodes(sim).await.swap_remove(0).outage.unwrap();
        assert!(outage.drained && outage.reason.contains("launch failed"), "{outage:?}");
    });
}

#[test]
fn an_unkillable_job_ends_and_drains_its_node() {
    play(async |sim| {
        let id = start(sim, job(runs(30), whole(1))).await;
        join!(biased; sim.inject(Fault::UnkillableJobs, 1, seconds(1)), cancel(sim, id));
        assert_eq!(ended(sim, id).await.state(), JobState::Cancelled);
        let outage = nodes(sim).await.swap_remove(1).outage.unwrap();
        assert_eq!((outage.drained, outage.reason.as_str()), (true, "Kill task failed"));
    });
}

#[test]
fn sacct_does_not_drift_from_squeue() {
    play(async |sim| {
        start(sim, job(runs(1), whole(0))).await;
        sim.inject(Fault::LostNode, 0, NODE_TIMEOUT / 5).await;
        churn(sim, 70).await;
        for index in 0..3 {
            sim.inject(Fault::DamagedShelf, index, seconds(1)).await;
            sim.until("it is back", || sim.is_whole()).await;
        }
        start(sim, anywhere(runs(3))).await;
        let queue = QueueQuery { recently_ended: true, ..QueueQuery::default() };
        let queue = sim.read(ALICE, Subject::Queue(queue)).await.unwrap().jobs;
        let history =
            sim.read(ALICE, Subject::History(HistoryQuery::default())).await.unwrap().jobs;
        assert_eq!(queue.len(), 72);
        assert_eq!(queue, history);
    });
}

#[test]
fn no_rpc_forgets_to_authorise() {
    play(async |sim| {
        const MALLORY: u32 = 1002;
        let mut held = anywhere(runs(0));
        held.spec.as_mut().unwrap().hold = true;
        let id = submit(sim, held.clone()).await;
        held.spec.as_mut().unwrap().nice = -1;
        for action in [
            Action::Submit(held),
            Action::Cancel(Cancel { filter: named([id]), ..Cancel::default() }),
            Action::SetHold(SetHold { filter: named([id]), ..SetHold::default() }),
            update(0, Change::Down),
            Action::Configure(config()),
        ] {
            let code = match sim.execute(MALLORY, action).await.unwrap() {
                reply::Result::Refused(refusal) => refusal.code(),
                reply::Result::JobsChanged(changed) => changed.refusals[0].code(),
                other => panic!("{other:?}"),
            };
            assert_eq!(code, Code::AccessDenied);
        }
        let answer = sim.read(MALLORY, Subject::Payload(id)).await.unwrap();
        assert_eq!(answer.refused.map(|refusal| refusal.code()), Some(Code::AccessDenied));
        assert_eq!(logged_job(sim, id).last().hold, Hold::User);
    });
}

#[test]
fn an_owner_gets_no_more_time_than_the_partition_allows() {
    play(async |sim| {
        let mut limited = config();
        limited.partitions.iter_mut().for_each(|partition| partition.max_time_minutes = 30);
        sim.execute(ROOT, Action::Configure(limited)).await.unwrap();
        let mut held = anywhere(runs(0));
        held.spec.iter_mut().for_each(|it| (it.hold, it.time_limit_minutes) = (true, Some(1)));
        let id = submit(sim, held).await;
        for minutes in [30, 31] {
            let changes = vec![JobChange { field: Some(Field::TimeLimitMinutes(minutes)) }];
            let update = UpdateJobs { filter: named([id]), changes, after: 0 };
            sim.execute(ALICE, Action::UpdateJobs(update)).await.unwrap();
            assert_eq!(logged_job(sim, id).spec.time_limit_minutes, Some(30));
        }
    });
}

#[test]
fn a_task_that_split_from_a_revived_job_is_requeued_alone() {
    play(async |sim| {
        let mut array = anywhere(runs(0));
        array.spec.iter_mut().for_each(|spec| (spec.array, spec.hold) = ("0-1".into(), true));
        let id = submit(sim, array).await;
        cancel(sim, id).await;
        let first = Tasks { array: id, ranges: vec![TaskRange { first: 0, last: 0, step: 1 }] };
        for filter in [named([id]), Some(JobFilter { tasks: vec![first], ..JobFilter::default() })]
        {
            sim.execute(ALICE, Action::Requeue(Requeue { filter, ..Requeue::default() })).await;
            sim.until("all end", || sim.checker().audit.jobs.values().all(|it| it.has_ended()))
                .await;
        }
        assert_eq!([id, id + 1].map(|id| logged_job(sim, id).attempts.len()), [2, 2]);
    });
}

#[test]
fn a_late_copy_of_a_refused_submission_makes_no_job() {
    play(async |sim| {
        let mut early = anywhere(runs(0));
        early.spec.as_mut().unwrap().dependency = "afterany:1".into();
        // These are more refusals than the leader logs.
        let commands = (0..30u128).map(|id| Command {
            request_id: id.to_be_bytes().to_vec().into(),
            action: Some(Action::Submit(early.clone())),
        });
        for command in commands.clone() {
            sim.send(ALICE, command).await.unwrap();
        }
        submit(sim, anywhere(runs(0))).await;
        for command in commands {
            assert!(matches!(sim.send(ALICE, command).await, Some(reply::Result::Refused(_))));
        }
    });
}
