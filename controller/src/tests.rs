//! Tests of what a replica stores, and of what its readers are sent, when jobs are large or many.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use muster_core::decide;
use muster_core::decide::{EndedJobs, HistoryLookup};
use muster_core::facts::{FORMAT_VERSION, PayloadNames};
use muster_core::schedule::Pass;
use muster_proto::pages::merge;
use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::*;
use muster_raft::{Committed, Position, StateMachine};
use muster_slurm::units::{Attempt, JobId, StepId, Time};
use prost::Message;

use crate::controller::wakeups::JobWakeups;
use crate::limiter::read_pool;
use crate::limiter::read_pool::ReadPool;
use crate::query::answer::StartedAnswer;
use crate::query::context::QueryContext;
use crate::reads::pages::with_keepalive;
use crate::replica::{RedbHistoryStore, Replica, checkpoint, digest};

const CONF: &str = "ClusterName=c MaxArraySize=100001\nNodeName=n1 CPUs=2\nNodeName=x[1-4000]\nPartitionName=p Nodes=ALL Default=YES";
const FIRST: Attempt = Attempt { job: JobId(1), number: 0 };

/// A replica that is fed the events of root's commands.
struct TestReplica {
    replica: Replica,
    _folder: tempfile::TempDir,
}

impl TestReplica {
    fn new() -> Self {
        let _folder = tempfile::tempdir().unwrap();
        let store =
            Arc::new(RedbHistoryStore::open_checked(_folder.path(), |store| store).unwrap());
        let mut rig =
            Self { replica: Replica::open(store, 1 << 20, &[], |_| true).unwrap(), _folder };
        let config = muster_slurm::config::parse_alone("slurm.conf", CONF).unwrap().config;
        let founded = Founded { format_version: FORMAT_VERSION, ..Founded::default() };
        rig.commit(vec![Kind::Founded(founded), Kind::Configured(Box::new(config))]);
        rig
    }

    fn commit(&mut self, events: Vec<Kind>) {
        let index = self.replica.applied().map_or(1, |position| position.index + 1);
        let events = events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
        let batch = Batch {
            id: Some(BatchId { term: 1, sequence: index }),
            after: self.replica.state().last_batch(),
            time_ms: 1000,
            transactions: vec![Transaction { origin: None, events }],
        };
        let position = Position { index, term: 1, hash: [0; 32] };
        let body = batch.encode_to_vec();
        self.replica
            .apply(&[Committed { position, body: Some(body.into()), attachments: Vec::new() }])
            .unwrap();
    }

    fn ask(&mut self, action: Action) {
        let state = self.replica.state();
        let past =
            EndedJobs { lookup: HistoryLookup::new(&state, &action), ..EndedJobs::default() };
        let names = |_| PayloadNames::default();
        self.commit(
            decide::command(&state, &past, &User::default(), action, names).unwrap().events,
        );
    }

    fn submit(&mut self, spec: JobSpec) {
        self.ask(Action::Submit(Submit {
            spec: Some(spec),
            payload: Some(<_>::default()),
            ..<_>::default()
        }));
    }

    fn start_job(&mut self) {
        let state = self.replica.state();
        self.commit(Pass::new(&state).next(&state, |_| true).unwrap());
    }

    fn with_running_job() -> Self {
        let mut rig = Self::new();
        let resources = Some(Resources { tasks: Some(2), ..Resources::default() });
        rig.submit(JobSpec { resources, ..JobSpec::default() });
        rig.start_job();
        rig
    }

    fn start_step(&mut self, resources: StepResources, tasks: TaskOptions) {
        let spec =
            Some(StepSpec { resources: Some(resources), tasks: Some(tasks), ..<_>::default() });
        self.ask(Action::StartStep(StartStep {
            job: 1,
            spec,
            payload: Some(<_>::default()),
            ..<_>::default()
        }));
    }

    fn pages(&self, subject: Subject) -> Vec<Answer> {
        let context = QueryContext::new(
            self.replica.view(),
            Time(2000),
            User::default(),
            self.replica.state(),
        );
        let Ok(StartedAnswer::Paged(mut selection)) = context.begin(subject) else {
            panic!("it has no pages")
        };
        std::iter::from_fn(|| {
            (!selection.is_empty()).then(|| context.page(&mut selection).unwrap())
        })
        .collect()
    }

    fn stored_bytes(&self) -> usize {
        let mut bytes = 0;
        let mut add = |_: &[u8], value: &[u8]| {
            bytes += value.len();
            Ok(ControlFlow::Continue(()))
        };
        self.replica.store().scan(&[], &mut add).unwrap();
        bytes
    }
}

fn whole(pages: Vec<Answer>) -> Answer {
    let mut answer = Answer::default();
    pages.into_iter().for_each(|page| merge(&mut answer, page));
    answer
}

fn history() -> Subject {
    Subject::History(HistoryQuery { steps: true, ..HistoryQuery::default() })
}

#[test]
fn no_page_outgrows_a_message_whatever_a_jobs_steps_hold() {
    let mut rig = TestReplica::with_running_job();
    for _ in 0..150 {
        let tasks = TaskOptions { work_dir: vec![b'x'; 60_000].into(), ..TaskOptions::default() };
        rig.start_step(StepResources { overlap: true, ..<_>::default() }, tasks);
    }
    let pages = rig.pages(history());
    assert!(pages.len() > 2 && pages.iter().all(|page| page.encoded_len() < 4 << 20));
    let [job] = &whole(pages).jobs[..] else { panic!("a job is one row") };
    assert!(job.steps.iter().map(|step| step.id).eq(0..150));
}

#[test]
fn an_arrays_long_list_is_saved_stored_and_sent_once() {
    const TASKS: u32 = 500;
    let mut rig = TestReplica::new();
    let excluded_nodes =
        muster_slurm::syntax::hostlist::fold((1..4000).step_by(2).map(|it| format!("x{it}")));
    let length = excluded_nodes.len();
    let resources = Some(Resources { excluded_nodes, ..<_>::default() });
    let bound = length + TASKS as usize * 1000;
    rig.submit(JobSpec { array: format!("1-{TASKS}"), resources, ..JobSpec::default() });
    let splits = (1..TASKS).map(|task| {
        let tasks = vec![TaskRange { first: task, last: task, step: 1 }];
        Kind::TasksSplit(TasksSplit { from: 1, job: u64::from(task) + 1, tasks })
    });
    rig.commit(splits.collect());
    let state = rig.replica.state();
    let saved = checkpoint::encode(Default::default(), &state);
    assert_eq!(saved.digest(), digest(&state));
    let saved = saved.bytes;
    let loaded = checkpoint::decode(&saved).unwrap().1.into();
    assert_eq!(digest(&loaded), digest(&state));
    assert!(saved.len() < bound + state.config().encoded_len() * 2, "{}", saved.len());

    rig.ask(Action::Cancel(Cancel::default()));
    rig.replica.write_pending_rows();
    assert!((length..bound).contains(&rig.stored_bytes()), "{}", rig.stored_bytes());
    let answer = whole(rig.pages(history()));
    assert_eq!(answer.jobs.len(), TASKS as usize);
    assert!((length..bound).contains(&answer.encoded_len()));
    let task = rig.replica.view().history.attempt(Attempt { job: JobId(77), number: 0 }).unwrap();
    assert_eq!(task.spec.resources.as_ref().unwrap().excluded_nodes.len(), length);
}

#[test]
fn many_rows_are_written_without_a_checkpoint_and_all_are_answered() {
    const JOBS: u64 = 24_000;
    let mut rig = TestReplica::new();
    let imported = |job| {
        let attempt = Some(AttemptId { job, attempt: 0 });
        let state = JobState::Cancelled.into();
        let owner = Some(User::default());
        let spec = Some(JobSpec::default());
        Kind::JobImported(Box::new(ImportedJob {
            attempt,
            owner,
            spec,
            state,
            end_ms: 500,
            ..<_>::default()
        }))
    };
    for first in (1..JOBS).step_by(4000) {
        rig.commit((first..first + 4000).map(imported).collect());
    }
    assert!(rig.stored_bytes() > 500_000, "{}", rig.stored_bytes());
    assert!(whole(rig.pages(history())).jobs.iter().map(|job| job.id).eq(1..=JOBS));
}

#[tokio::test]
async fn a_steps_end_wakes_its_own_watcher_and_the_first_step_that_waits() {
    let mut rig = TestReplica::with_running_job();
    let wakeups = JobWakeups::default();
    let one = StepResources { tasks: Some(1), exact: true, ..StepResources::default() };
    (0..2).for_each(|_| rig.start_step(one.clone(), TaskOptions::default()));
    let replica = rig.replica.clone();
    let revision = rig.replica.state().job(FIRST.job).unwrap().revision;
    let watch = |step, room_for| WatchQuery { job: 1, revision, step, room_for };
    let two = StepResources { tasks: Some(2), ..one.clone() };
    let waiting = [two, one.clone(), one].map(|asked| watch(None, Some(asked)));
    let queries =
        Vec::from_iter([0, 1].map(|step| watch(Some(step), None)).into_iter().chain(waiting));
    let mut calls =
        Vec::from_iter(queries.iter().map(|query| wakeups.wait(&replica, query).boxed()));
    let mut woken = || Vec::from_iter(calls.iter_mut().map(|call| call.now_or_never().is_some()));
    assert_eq!(woken(), [false; 5]);

    let outcome = Outcome { kind: outcome::Kind::Ran.into(), ..Outcome::default() };
    rig.commit(decide::ended(&replica.state(), "n1", FIRST.step(StepId(0)), outcome));
    assert!(wakeups.run(&replica).now_or_never().is_none());
    assert_eq!(woken(), [true, false, false, true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_read_says_that_it_goes_on_only_while_it_does() {
    let pool = ReadPool::new(1);
    let mut pages = with_keepalive(stream::pending().boxed(), pool.clone());
    let work = async { read_pool::serve(Some(pool), <_>::default(), || ()) };
    assert_eq!(tokio::join!(biased; pages.next(), work).0, Some(Ok(Answer::default())));
    assert!(tokio::time::timeout(Duration::from_mins(1), pages.next()).await.is_err());
}
