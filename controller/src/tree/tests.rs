//! The tree over the stored logs, and over logs of large jobs.

use std::path::Path;

use muster_core::facts::{FORMAT_VERSION, Job};
use muster_core::index::IndexedFacts;
use muster_core::view::receipt::LeafLines;
use muster_proto::v1::event::Kind;
use muster_proto::v1::*;
use muster_raft::LogReader;
use tempfile::TempDir;

use super::*;
use crate::controller::shared_tree::compare;
use crate::replica::{RedbHistoryStore, batch};

const SEED: [u8; 32] = [7; 32];
const FIRST: Attempt = Attempt { job: JobId(1), number: 0 };

fn sample(format: u32) -> Vec<Committed> {
    let log =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/logs/format-{format}/log"));
    LogReader::folder(log).unwrap().map(Result::unwrap).collect()
}

fn new_store() -> (TempDir, Arc<dyn HistoryStore>) {
    let folder = tempfile::tempdir().unwrap();
    let store = Arc::new(RedbHistoryStore::open(folder.path(), || {}).unwrap());
    (folder, store)
}

/// Opens the store's tree, and follows the log to its end.
fn grown(store: &Arc<dyn HistoryStore>, save_bytes: u64, log: &[Committed]) -> EventTree {
    let holds = |position: &Position| log.iter().any(|entry| entry.position == *position);
    let mut tree = EventTree::open(store.clone(), save_bytes, holds);
    while let rest @ [_, ..] = &log[tree.next_index() as usize..] {
        tree.advance(rest.iter().cloned().map(Ok), true).unwrap();
    }
    tree
}

fn in_memory(log: &[Committed]) -> (TempDir, EventTree) {
    let (folder, store) = new_store();
    (folder, grown(&store, u64::MAX / 2, log))
}

/// A log with one entry for each list of events, after the cluster's configuration.
fn log_of(entries: impl IntoIterator<Item = Vec<Kind>>) -> Vec<Committed> {
    let config = Config { cluster_name: "lab".into(), ..Config::default() };
    let id = |sequence| BatchId { term: 1, sequence };
    let entries = [vec![Kind::Configured(config.into())]].into_iter().chain(entries);
    let entry = |(index, events): (u64, Vec<Kind>)| {
        let events = events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
        let batch = Batch {
            id: Some(id(index)),
            after: index.checked_sub(1).map(id),
            time_ms: index as i64 * 1000,
            transactions: vec![Transaction { origin: None, events }],
        };
        let body = batch.encode_to_vec();
        let position = Position { index, term: 1, hash: blake3::hash(&body).into() };
        Committed { position, body: Some(body.into()), attachments: Vec::new() }
    };
    (0..).zip(entries).map(entry).collect()
}

fn submitted(job: u64, spec: JobSpec) -> Vec<Kind> {
    vec![Kind::JobSubmitted(JobSubmitted { job, spec: Some(spec), ..<_>::default() }.into())]
}

fn receipt(tree: &EventTree, attempt: Attempt) -> InclusionProof {
    let key = tree.key(&SEED).unwrap();
    let proof = tree.receipt(attempt, &key, None).unwrap();
    proof.verify(&proof.extra, key.verifier()).unwrap();
    proof
}

#[test]
fn the_released_log_has_the_root_that_it_always_had() {
    let (_folder, tree) = in_memory(&sample(1));
    assert_eq!(
        (tree.size(), &*tree.root().to_string()),
        (75, "3rCfSl++BonSdYbzOk42r2BVXuGEUkCHY61QzFEKlxU=")
    );
}

#[test]
fn every_record_agrees_with_the_facts() {
    for log in (1..=FORMAT_VERSION).map(sample) {
        let (_folder, tree) = in_memory(&log);
        let mut facts = IndexedFacts::default();
        let mut jobs = Vec::<Job>::new();
        for entry in &log {
            let batch = batch(entry).unwrap().unwrap_or_default();
            jobs.extend(facts.apply(&batch, entry.position.term).unwrap());
        }
        assert!(jobs.len() > 5);
        for job in jobs {
            let leaf = receipt(&tree, job.attempt).extra;
            let lines = LeafLines::parse(&leaf).unwrap();
            let run = job.run();
            let end = job.end().unwrap();
            // As in `sacct`, the record of a job that outlived nodes begins at its last loss.
            let loss = run.and_then(|run| run.losses.last());
            let lost =
                run.iter().flat_map(|run| run.losses.iter()).map(|it| it.shares.len() as i64);
            let earlier_ms = loss.map_or(0, |loss| loss.suspended_ms as i64);
            let suspended =
                run.map(|run| run.suspension.total(end.at).as_millis() as i64 - earlier_ms);
            let task = job.part.as_ref().and_then(|part| part.tasks.only());
            let numbers = [
                ("uid", Some(job.owner.uid.into())),
                ("tasks", task.map(i64::from)),
                ("limit-minutes", job.spec.time_limit_minutes.map(i64::from)),
                ("submit-ms", Some(job.submitted.0)),
                ("start-ms", loss.map(|loss| loss.at_ms).or(run.map(|run| run.started.0))),
                ("lost-nodes", loss.and(Some(lost.sum::<i64>()))),
                ("end-ms", Some(end.at.0)),
                ("suspended-ms", suspended),
                ("nodes", run.map(|run| run.nodes().count() as i64)),
            ];
            for (key, number) in numbers {
                assert_eq!(lines.number(key), number, "{key} of {}", job.id());
            }
            assert_eq!(lines.text("account").unwrap_or_default(), job.spec.account);
            assert!(job.state().as_str_name().ends_with(lines.text("state").unwrap()));
        }
    }
}

#[test]
fn a_tree_resumes_from_its_store_unless_the_log_is_another() {
    let log = log_of((1..200).map(|job| submitted(job, JobSpec::default())));
    let (_other, whole) = in_memory(&log);
    let (_folder, store) = new_store();
    let half = grown(&store, 2000, &log[..100]);
    assert!(EventTree::open(store.clone(), 2000, |_| true).next_index() > 50);
    let resumed = grown(&store, 2000, &log);
    assert_eq!(receipt(&resumed, FIRST), receipt(&whole, FIRST));

    let key = whole.key(&SEED).unwrap();
    let proof = resumed.consistency_proof(half.size(), resumed.checkpoint(&key)).unwrap();
    assert_eq!(proof.extends(Some(half.checkpoint(&key).claimed())), Ok(()));

    let other = sample(1);
    assert_eq!(grown(&store, 2000, &other).root(), in_memory(&other).1.root());
}

#[test]
fn a_rewritten_row_is_never_signed_for() {
    let log = log_of((1..200).map(|job| submitted(job, JobSpec::default())));
    let first_hashes = [&b"h"[..], &[0; 8]].concat();
    for key in [record_key(FIRST), first_hashes] {
        let (_folder, store) = new_store();
        let tree = grown(&store, 2000, &log);
        let mut row = store.get(&key).unwrap().unwrap();
        row[20] ^= 1;
        store.write(Vec::new(), &|_| (key.clone(), row.clone())).unwrap();
        let refused = tree.receipt(FIRST, &tree.key(&SEED).unwrap(), None);
        assert!(matches!(refused, Err(TreeError::Damaged(_))), "{refused:?}");
        assert_eq!(tree.root(), in_memory(&log).1.root());
    }
}

#[test]
fn a_rewritten_record_is_never_built_on() {
    let mut entries = Vec::from_iter((1..200).map(|job| submitted(job, JobSpec::default())));
    entries.push(vec![Kind::JobEnded(JobEnded { attempt: Some(FIRST.into()), ..<_>::default() })]);
    let log = log_of(entries);
    let (_folder, store) = new_store();
    let mut tree = grown(&store, 2000, &log[..200]);
    let mut row = store.get(&record_key(FIRST)).unwrap().unwrap();
    row[20] ^= 1;
    store.write(Vec::new(), &|_| (record_key(FIRST), row.clone())).unwrap();
    let refused = tree.advance([Ok(log[200].clone())].into_iter(), true);
    assert!(matches!(refused, Err(TreeError::Damaged(_))), "{refused:?}");
    assert_eq!(tree.next_index(), 200);
}

#[test]
fn a_tree_that_peers_contradict_signs_nothing() {
    let (_folder, tree) = in_memory(&sample(1));
    let same = |size| (size, tree.root_at(size).unwrap().unwrap().0.to_vec().into());
    let other = |size| (size, vec![0; 32].into());
    assert!(compare(&tree, &[same(9), other(9)], 3).is_ok());
    assert!(compare(&tree, &[other(0), other(tree.size() + 1)], 3).is_ok());
    assert!(matches!(compare(&tree, &[same(8), other(9)], 3), Err(TreeError::Disputed)));
    assert!(matches!(compare(&tree, &[other(8), other(9)], 3), Err(TreeError::Damaged(_))));
}

#[test]
fn a_full_disk_bounds_the_rows_in_memory_and_loses_none() {
    let long = JobSpec { comment: "x".repeat(1 << 20), ..JobSpec::default() };
    let log = log_of((1..12).map(|job| submitted(job, long.clone())));
    let (_folder, store) = new_store();
    let mut tree = EventTree::open(store, SAVE_BYTES, |_| false);
    let mut step = |has_room| {
        let rest = log[tree.next_index() as usize..].iter().cloned().map(Ok);
        tree.advance(rest, has_room).map(|()| tree.next_index())
    };
    assert_eq!(std::iter::from_fn(|| step(false).ok()).take(20).last(), Some(9));
    assert_eq!([(); 3].map(|()| step(true).unwrap()), [10, 11, 12]);
    receipt(&tree, FIRST);
}

#[test]
fn the_largest_job_has_a_small_receipt() {
    let long = || "é\n".repeat(5000);
    let spec = JobSpec {
        name: long(),
        account: long(),
        qos: long(),
        partitions: vec![long(); 100],
        ..JobSpec::default()
    };
    let owner = Some(User { name: long(), ..User::default() });
    let tasks = vec![TaskRange { first: 0, last: 4_000_000, step: 2 }];
    let job = JobSubmitted { job: 1, owner, spec: Some(spec), tasks, ..<_>::default() };
    let sized = JobUpdated { job: 1, sizing: Some(Sizing::default()), ..<_>::default() };
    let share = |node| Share { node: format!("node{node}"), cpus: vec![0, 1], ..<_>::default() };
    let named = (0..256).map(|kind| (format!("license/{kind}"), u64::MAX)).collect();
    let allocation = Allocation {
        partition: long(),
        shares: (0..1000).map(share).collect(),
        charge: Some(Charge { named, ..Charge::default() }),
    };
    let attempt = Some(FIRST.into());
    let log = log_of([
        vec![Kind::JobSubmitted(job.into())],
        vec![Kind::JobUpdated(sized.into()); 1000],
        vec![Kind::JobStarted(JobStarted {
            attempt,
            allocation: Some(allocation),
            ..<_>::default()
        })],
        vec![Kind::StepEnded(StepEnded::default()); 3000],
        vec![Kind::JobEnded(JobEnded { attempt, end_ms: 13_000, requeue: true, ..<_>::default() })],
    ]);
    let (_folder, tree) = in_memory(&log);
    let proof = receipt(&tree, FIRST);
    let deepest_proof = 63 * 45;
    assert!(proof.to_string().len() + deepest_proof < 8 << 10);
    let lines = LeafLines::parse(&proof.extra).unwrap();
    assert_eq!([lines.number("nodes"), lines.number("cpus")], [Some(1000), Some(2000)]);
    let next = receipt(&tree, Attempt { number: 1, ..FIRST }).extra;
    assert_eq!(LeafLines::parse(&next).unwrap().number("earlier-cpu-s"), Some(20_000));
}

#[test]
fn a_leaf_is_salted_by_all_that_came_before() {
    let event_of_job = |key: u8| {
        let made = Kind::OwnerKeyMade(OwnerKeyMade { uid: 0, key: vec![key; 32].into() });
        let (_folder, tree) = in_memory(&log_of([vec![made], submitted(1, JobSpec::default())]));
        receipt(&tree, FIRST).extra
    };
    assert_ne!(event_of_job(1), event_of_job(2));
}

#[test]
fn a_fork_changes_the_origin_and_a_new_name_does_not() {
    let renamed = Config { cluster_name: "other".into(), ..Config::default() };
    let forked = Forked { epoch: 9, ..Forked::default() };
    let log = log_of([vec![Kind::Configured(renamed.into())], vec![Kind::Forked(forked)]]);
    let origin = |log| in_memory(log).1.key(&SEED).unwrap().verifier().name().to_owned();
    assert_eq!([origin(&log[..2]), origin(&log[..])], ["muster/lab/0", "muster/lab/9"]);
}

#[test]
fn a_void_batch_has_no_leaves() {
    let mut log = log_of([submitted(1, JobSpec::default())]);
    log[1].position.term = 2;
    assert_eq!(in_memory(&log).1.size(), 1);
}
