//! A mistake that is undone before anything else happens leaves the queue as it was.

use std::sync::Arc;

use muster_chaos::sim::{Fault, NODES, ROOT, Sim, config, job, named};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{
    Amend, Cancel, Config, Directory, DirectoryQuery, Edit, Edits, Hold, JobFilter, JobSpec,
    JobState, JobView, Outage, QueueQuery, SetHold, Setting, Submit, UndoQuery, UpdateNodes, amend,
    edit,
};

use crate::stage::*;

/// Fills every node, and then queues jobs of every shape behind that. Returns the jobs that wait.
async fn fill_queue(sim: &Arc<Sim>) -> Vec<u64> {
    for node in 0..NODES.len() {
        start(sim, job(runs(200), whole(node))).await;
    }
    let mut waiting = Vec::new();
    let shapes: [fn(&mut JobSpec, &[u64]); 7] = [
        |_, _| {},
        |spec, _| spec.array = "0-6:2%2".into(),
        |spec, _| spec.hold = true,
        |spec, ids| spec.dependency = format!("afterany:{}", ids[2]),
        |spec, ids| spec.dependency = format!("after:{}_2", ids[1]),
        |spec, ids| {
            spec.dependency = format!("afterok:{}", ids[0]);
            spec.kill_on_invalid_dependency = Some(true);
        },
        |spec, _| spec.nice = 7,
    ];
    for shape in shapes {
        let mut request = anywhere(runs(0));
        shape(request.spec.as_mut().unwrap(), &waiting);
        waiting.push(submit(sim, request).await);
    }
    let first = anywhere(runs(0));
    let components = Vec::from_iter(first.spec.clone());
    waiting.push(submit(sim, Submit { components, ..first }).await);
    waiting
}

type Snapshot = (Vec<JobView>, Vec<Option<Outage>>, Config, Directory);

/// The queue, the nodes, the configuration and the accounts. Left out are the counters that any change
/// raises, and what moves with the clock or with the next backfill plan.
async fn snapshot(sim: &Arc<Sim>) -> Snapshot {
    let plain = |view: JobView| {
        let spec = view.spec.map(|it| JobSpec { undone_attempts: 0, undone_part: 0, ..it });
        JobView { attempt: 0, revision: 0, priority: 0, forecast: None, spec, ..view }
    };
    let jobs = sim.read(ROOT, Subject::Queue(QueueQuery::default())).await.unwrap().jobs;
    let accounts = sim.read(ROOT, Subject::Directory(DirectoryQuery::default())).await.unwrap();
    let outages = nodes(sim).await.into_iter().map(|node| node.outage).collect();
    let config = sim.checker().audit.config.clone();
    let directory = Directory { revision: 0, ..accounts.directory.unwrap() };
    (jobs.into_iter().map(plain).collect(), outages, config, directory)
}

fn mistakes(waiting: &[u64], accounts: &Directory, revision: u64) -> Vec<(u32, Action)> {
    let cancel = |filter| Action::Cancel(Cancel { filter, ..Cancel::default() });
    let pending = || Some(JobFilter { states: vec![JobState::Pending.into()], ..<_>::default() });
    let hold =
        |hold: Hold| Action::SetHold(SetHold { filter: pending(), hold: hold.into(), after: 0 });
    let change = Change::Drain.into();
    let drain =
        UpdateNodes { nodes: "ALL".into(), reason: "typo".into(), change, ..<_>::default() };
    let subject = Some(amend::Subject::UpdatePartition("all".into()));
    let settings = vec![Setting { key: "State".into(), value: "DOWN".into() }];
    let unused =
        accounts.associations.iter().find(|it| it.account == "small" && !it.user.is_empty());
    let unused = unused.unwrap();
    let edits =
        [edit::Kind::RemoveAssociation(unused.id), edit::Kind::RemovePerson(unused.user.clone())];
    let edits = edits.map(|kind| Edit { kind: Some(kind) }).into();
    vec![
        (ALICE, cancel(pending())),
        (ALICE, cancel(named([waiting[0]]))),
        (ROOT, cancel(named(waiting[1..].to_vec()))),
        (ALICE, hold(Hold::User)),
        (ROOT, hold(Hold::Admin)),
        (ROOT, Action::UpdateNodes(drain)),
        (ROOT, Action::Amend(Amend { subject, settings })),
        (ROOT, Action::Configure(Config { backfill: false, ..config() })),
        (ROOT, Action::EditDirectory(Edits { revision, edits })),
    ]
}

#[test]
fn a_mistake_undone_before_anything_else_happens_leaves_the_queue_as_it_was() {
    play(async |sim| {
        let waiting = fill_queue(sim).await;
        let before = snapshot(sim).await;
        let revision = sim.checker().audit.accounts.revision;
        for (number, (uid, mistake)) in
            mistakes(&waiting, &before.3, revision).into_iter().enumerate()
        {
            sim.execute(uid, mistake.clone()).await.unwrap();
            assert!(snapshot(sim).await != before, "{mistake:?} changes nothing");
            if number % 4 == 0 {
                sim.inject(Fault::Crash, leader(sim).await, seconds(1)).await;
                while !nodes(sim).await.iter().all(|node| node.attending) {}
            }
            assert!(sim.undo(uid, UndoQuery::default()).await, "{mistake:?} is not undone");
            assert_eq!(snapshot(sim).await, before, "after {mistake:?}");
            assert!(!sim.undo(uid, UndoQuery::default()).await, "{mistake:?} is undone twice");
        }
    });
}
