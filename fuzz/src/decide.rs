//! Commands, reports and the passing of time, each decided and then applied. Every decision must fit its
//! state, and leave the indexes as they would be if built afresh.
//!
//! An input is a row of moves: a byte that says what happens, a length, and so many bytes.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use muster_core::decide;
use muster_core::decide::{EndedJobs, HistoryLookup};
use muster_core::facts::{FORMAT_VERSION, Job, PayloadNames};
use muster_core::schedule::{Pass, Plan};
use muster_core::state::State;
use muster_core::view::{SoftState, StepSelection, ViewBuilder};
use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::*;
use muster_slurm::units::{JobId, Time};
use prost::Message;

const CONF: &str = "ClusterName=c MaxArraySize=40 MaxJobCount=100 DefMemPerCPU=10 GresTypes=gpu\n\
    Licenses=solver:2 PreemptType=preempt/partition_prio PreemptMode=REQUEUE PriorityWeightAge=10\n\
    NodeName=n[1-2] CPUs=4 RealMemory=1000 Features=a\nNodeName=n3 CPUs=4 RealMemory=1000 Gres=gpu:2\n\
    PartitionName=all Nodes=ALL Default=YES MaxTime=60\nPartitionName=top Nodes=n3 PriorityTier=2";
const MOVES: usize = 32;

/// The kinds of move, which are a move's first byte modulo 5.
const AS_ROOT: u8 = 0;
const AS_USER: u8 = 1;
const REPORT: u8 = 2;
const WAIT: u8 = 3;
const PLAN: u8 = 4;

#[derive(Clone, Default)]
struct FuzzedCluster {
    state: State,
    ended: BTreeMap<JobId, Arc<Job>>,
}

static FOUNDED: LazyLock<FuzzedCluster> = LazyLock::new(|| {
    let mut cluster = FuzzedCluster::default();
    let config = muster_slurm::config::parse_alone("slurm.conf", CONF).expect("it is sound").config;
    cluster.state.advance(Time(1_000_000));
    let founded = Founded { format_version: FORMAT_VERSION, ..Founded::default() };
    cluster.apply(vec![Kind::Founded(founded), Kind::Configured(Box::new(config))]);
    cluster
});

pub fn run(mut input: &[u8]) {
    let mut cluster = FOUNDED.clone();
    for _ in 0..MOVES {
        let [kind, length, rest @ ..] = input else { break };
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min((*length).into()));
        match kind % 5 {
            AS_ROOT => cluster.ask(0, bytes),
            AS_USER => cluster.ask(1000 + u32::from(kind / 128), bytes),
            REPORT => cluster.report(kind / 5, bytes),
            WAIT => cluster
                .state
                .advance(cluster.state.now() + Duration::from_secs(u64::from(*kind).pow(2))),
            _ => {
                let mut plan = Plan::new(&cluster.state, |_| true, None);
                cluster.drain(|state| plan.next(state, |_| true));
            }
        }
        cluster.drain(|state| Some(decide::due(state)).filter(|events| !events.is_empty()));
        let mut pass = Pass::new(&cluster.state);
        cluster.drain(|state| pass.next(state, |_| true));
        assert!(cluster.state.has_true_indexes());
    }
    let state = &cluster.state;
    let soft_state = SoftState::assumed(&cluster.state);
    let mut viewer = ViewBuilder::new(state, &soft_state, state.now());
    state
        .jobs(..)
        .chain(cluster.ended.values())
        .for_each(|job| drop(viewer.job(job, StepSelection::All)));
}

impl FuzzedCluster {
    fn apply(&mut self, events: Vec<Kind>) {
        let events = events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
        let ended = self.state.transact(&Transaction { origin: None, events });
        let ended = ended.expect("a decision fits the state that it was made on");
        self.ended.extend(ended.into_iter().map(|job| (job.id(), Arc::new(job))));
    }

    fn drain(&mut self, mut next: impl FnMut(&State) -> Option<Vec<Kind>>) {
        for _ in 0..1000 {
            let Some(events) = next(&self.state) else { return };
            self.apply(events);
        }
        panic!("the scheduler does not come to rest");
    }

    fn ask(&mut self, uid: u32, bytes: &[u8]) {
        let Ok(Command { action: Some(action), .. }) = Command::decode(bytes) else { return };
        let user = User { uid, name: format!("u{uid}"), ..User::default() };
        let lookup = HistoryLookup::new(&self.state, &action);
        let gone = || self.ended.values().filter(|job| self.state.job(job.id()).is_none());
        let wanted = gone().filter(|job| {
            lookup.jobs.contains(&job.id()) || lookup.tasks.contains_key(&job.submitted_id())
        });
        let jobs = wanted.map(|job| (job.id(), job.clone())).collect();
        let array_outcomes = gone()
            .filter_map(|job| Some((job.submitted_id(), job.end()?.array_outcome.clone()?)))
            .collect();
        let past = EndedJobs { lookup, jobs, array_outcomes, ..EndedJobs::default() };
        if let Ok(decision) =
            decide::command(&self.state, &past, &user, action, |_| PayloadNames::default())
        {
            self.apply(decision.events);
        }
    }

    /// Reports the end of one running unit on one of its nodes.
    fn report(&mut self, choice: u8, bytes: &[u8]) {
        let units = self.state.running().flat_map(|job| self.state.live_units(job.attempt));
        let parts = Vec::from_iter(
            units.flat_map(|live| live.nodes().into_iter().map(move |node| (live.unit, node))),
        );
        if let Some((unit, node)) = parts.get(usize::from(choice) % parts.len().max(1)) {
            let outcome = Outcome::decode(bytes).unwrap_or_default();
            self.apply(decide::ended(&self.state, node, *unit, outcome));
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let moved = |kind: u8, bytes: Vec<u8>| [vec![kind, bytes.len() as u8], bytes].concat();
    let command = |kind, action| {
        moved(kind, Command { action: Some(action), ..Command::default() }.encode_to_vec())
    };
    let submit = |array: &str, dependency: &str, partition: &str| {
        let resources =
            Some(Resources { tasks: Some(2), excluded_nodes: "n1".into(), ..<_>::default() });
        let array = array.into();
        let dependency = dependency.into();
        let partitions = vec![partition.into()];
        let spec = Some(JobSpec {
            array,
            dependency,
            partitions,
            resources,
            time_limit_minutes: Some(5),
            ..<_>::default()
        });
        command(
            AS_USER,
            Action::Submit(Submit { spec, payload: Some(<_>::default()), ..<_>::default() }),
        )
    };
    let tasks = vec![Tasks { array: 2, ranges: vec![TaskRange { first: 1, last: 4, step: 2 }] }];
    let filter = Some(JobFilter { ids: vec![1], tasks, ..JobFilter::default() });
    let update = |field| {
        Action::UpdateJobs(UpdateJobs {
            filter: filter.clone(),
            changes: vec![JobChange { field: Some(field) }],
            after: 0,
        })
    };
    let step = Some(StepSpec {
        resources: Some(StepResources { tasks: Some(1), ..<_>::default() }),
        ..<_>::default()
    });
    let settings = vec![Setting { key: "MaxTime".into(), value: "1".into() }];
    let attempt = Some(AttemptId { job: 50, attempt: 0 });
    let state = JobState::Completed.into();
    let imported = ImportedJob {
        attempt,
        state,
        owner: Some(<_>::default()),
        spec: Some(<_>::default()),
        ..<_>::default()
    };
    let account = Some(edit::Kind::Account(Account { name: "a".into(), ..Account::default() }));
    let actions = [
        Action::Cancel(Cancel { filter: filter.clone(), ..<_>::default() }),
        Action::SetHold(SetHold { filter: filter.clone(), hold: Hold::User.into(), after: 0 }),
        Action::Requeue(Requeue { filter: filter.clone(), ..<_>::default() }),
        Action::Suspend(Suspend { filter: filter.clone(), ..<_>::default() }),
        update(Field::Dependency("afterany:1".into())),
        update(Field::ArrayThrottle(1)),
        update(Field::Name("b".into())),
        Action::StartStep(StartStep {
            job: 1,
            spec: step,
            payload: Some(<_>::default()),
            ..<_>::default()
        }),
        Action::UpdateNodes(UpdateNodes {
            nodes: "n2".into(),
            change: 2,
            reason: "r".into(),
            ..<_>::default()
        }),
        Action::Amend(Amend {
            subject: Some(amend::Subject::UpdatePartition("all".into())),
            settings,
        }),
        Action::Reserve(Reserve {
            name: "r".into(),
            create: true,
            start_ms: Some(2_000_000),
            end: Some(reserve::End::EndMs(3_000_000)),
            r#where: Some(reserve::Where::Nodes("n1".into())),
            users: Some(NameChange { names: vec!["u1000".into()], ..<_>::default() }),
            ..Reserve::default()
        }),
        Action::Import(Import { jobs: vec![imported], ..Import::default() }),
        Action::EditDirectory(Edits { revision: 0, edits: vec![Edit { kind: account }] }),
    ];
    let opening = [
        submit("", "", "all"),
        submit("0-7%3", "singleton", "all"),
        submit("0-7", "aftercorr:2?after:2_6+1", "top"),
    ]
    .concat();
    let ran = moved(
        REPORT,
        Outcome { kind: outcome::Kind::Ran.into(), ..<_>::default() }.encode_to_vec(),
    );
    let closing = [ran.repeat(3), moved(WAIT + 10, Vec::new()), moved(PLAN, Vec::new())].concat();
    let seed = |action: Action| {
        [&opening[..], &command(AS_ROOT, action.clone()), &closing, &command(AS_USER, action)]
            .concat()
    };
    actions.map(seed).into()
}
