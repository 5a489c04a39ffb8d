//! Writes a long log in a short time. The real core decides every event, and the real log stores them.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use fastrand::Rng;
use muster_core::config;
use muster_core::decide::{self, Past};
use muster_core::schedule::Pass;
use muster_core::state::{FORMAT_VERSION, PayloadNames, State};
use muster_core::units::{AttachmentName, Attempt, Time};
use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    Batch, BatchId, Caller, Event, Founded, JobSpec, Outcome, Payload, Reply, Request, Resources,
    Submit, Transaction, Usage, User, outcome,
};
use muster_raft::{
    Committed, Directory, Log, Machine, Member, Network, PeerReply, PeerRequest, Position, Record,
    Store,
};
use prost::Message;

const CONF: &str = "ClusterName=bench\nDefMemPerCPU=1000\nNodeName=n[001-100] CPUs=32 RealMemory=128000\n\
                    PartitionName=main Nodes=ALL Default=YES DefaultTime=60\n";
const USERS: u32 = 100;
const RUNNING: usize = 1000;
/// Between two submissions, in the log's time.
const PACE: Duration = Duration::from_millis(100);
const EPOCH: Time = Time(1_800_000_000_000);

/// A leader's decisions, without its I/O.
struct Author {
    state: State,
    transactions: Vec<Transaction>,
    running: VecDeque<(Attempt, String)>,
    rng: Rng,
}

/// `batch` jobs are submitted and started in each entry, and as many end.
pub async fn write(folder: &Path, jobs: u32, batch: u32) -> Result<()> {
    let me = Member { id: 1, name: "ctl".into(), address: String::new() };
    Store::create(Directory::new(folder), me.clone(), Some(vec![me]))?;
    let mut log: Log = Log::start(Store::open(Directory::new(folder))?, Alone, Alone).await?;
    while log.confirm_lead().await.is_err() {
        log.changed().await;
    }
    let (state, transactions, running) = Default::default();
    let mut author = Author { state, transactions, running, rng: Rng::with_seed(1) };
    author.found()?;
    let mut unsynced = VecDeque::new();
    for sequence in 1..=u64::from(jobs.div_ceil(batch)) {
        author.state.advance(EPOCH + PACE * batch * sequence as u32);
        (0..batch).try_for_each(|_| author.submit())?;
        author.schedule();
        let body =
            author.finish(BatchId { term: log.status().term, sequence }).encode_to_vec().into();
        unsynced.push_back(log.propose(Record { body, attachments: Vec::new() }).await);
        // As deep as a leader's pipeline, so that frames are as small as its.
        if unsynced.len() == 4
            && let Some(first) = unsynced.pop_front()
        {
            first.await?;
        }
    }
    for proposal in unsynced {
        proposal.await?;
    }
    log.shutdown().await;
    Ok(())
}

impl Author {
    fn found(&mut self) -> Result<()> {
        self.state.advance(EPOCH);
        let founded = Founded { format_version: FORMAT_VERSION, ..Founded::default() };
        let config = config::parse_alone("slurm.conf", CONF)?.config;
        self.record(None, vec![Kind::Founded(founded), Kind::Configured(config)]);
        Ok(())
    }

    fn submit(&mut self) -> Result<()> {
        let uid = 1000 + self.rng.u32(..USERS);
        let user = User {
            uid,
            gid: 100,
            name: format!("user{uid}"),
            group: "users".into(),
            groups: Vec::new(),
        };
        let home = format!("/home/{}/project", user.name);
        let spec = JobSpec {
            name: format!("run-{}", self.rng.u32(..1000)),
            resources: Some(Resources {
                cpus_per_task: Some(self.rng.u32(1..=4)),
                ..<_>::default()
            }),
            command: format!("{home}/job.sh").into(),
            work_dir: home.clone().into(),
            submit_dir: home.into(),
            submit_host: "login1".into(),
            ..JobSpec::default()
        };
        let submit =
            Submit { spec: Some(spec), payload: Some(Payload::default()), ..Submit::default() };
        let [script, environment, invocation] =
            [0, 1, 2].map(|part| AttachmentName(blake3::hash(&[part, uid as u8]).into()));
        let names = |_| PayloadNames { script, environment, invocation };
        let decision =
            decide::command(&self.state, &Past::default(), &user, Action::Submit(submit), names);
        let decision = decision.map_err(|refusal| anyhow!("a job is refused: {refusal:?}"))?;
        let request = Request {
            caller: Some(Caller { user: Some(user), host: "login1".into(), console: false }),
            id: self.rng.u128(..).to_le_bytes().to_vec().into(),
            reply: Some(Reply { result: Some(decision.result) }),
            amendments: Vec::new(),
        };
        self.record(Some(Origin::Request(request)), decision.events);
        Ok(())
    }

    fn schedule(&mut self) {
        while self.running.len() > RUNNING
            && let Some((attempt, node)) = self.running.swap_remove_back(self.rng.usize(..RUNNING))
        {
            let usage = Usage {
                user_us: 90_000_000,
                system_us: 1_000_000,
                peak_memory_bytes: 1 << 29,
                gpus: None,
            };
            let outcome = Outcome {
                kind: outcome::Kind::Ran.into(),
                end_ms: self.state.now().0,
                usage: Some(usage),
                ..<_>::default()
            };
            let events = decide::ended(&self.state, &node, attempt.into(), outcome);
            self.record(Some(Origin::Node(node)), events);
        }
        self.record(None, decide::due(&self.state));
        let mut pass = Pass::new(&self.state);
        while let Some(events) = pass.next(&self.state, |_| true) {
            if let Some(Kind::JobStarted(started)) = events.last() {
                let node =
                    started.allocation.iter().flat_map(|it| &it.shares).map(|it| it.node.clone());
                self.running.extend(started.attempt.map(Attempt::from).into_iter().zip(node));
            }
            self.record(None, events);
        }
    }

    fn record(&mut self, origin: Option<Origin>, events: Vec<Kind>) {
        let events = Vec::from_iter(events.into_iter().map(|kind| Event { kind: Some(kind) }));
        let transaction = Transaction { origin, events };
        self.state.transact(&transaction).expect("a decision fits the state that it was made on");
        self.transactions.extend((!transaction.events.is_empty()).then_some(transaction));
    }

    fn finish(&mut self, id: BatchId) -> Batch {
        let (after, transactions) =
            (self.state.last_batch(), std::mem::take(&mut self.transactions));
        self.state.seal(id);
        Batch { id: Some(id), after, time_ms: self.state.now().0, transactions }
    }
}

/// A log of one member, which nothing follows.
struct Alone;

impl Network for Alone {
    async fn call(&self, _: &Member, _: PeerRequest) -> io::Result<PeerReply> {
        Err(io::ErrorKind::NotConnected.into())
    }
}

impl Machine for Alone {
    fn applied(&self) -> Option<Position> {
        None
    }

    fn apply(&mut self, _: &[Committed]) -> io::Result<()> {
        Ok(())
    }
}
