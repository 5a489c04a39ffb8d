//! Makes a leader's decisions with the real core and no I/O, to produce states and logs for benchmarks.

use std::collections::VecDeque;

use anyhow::{Result, anyhow};
use fastrand::Rng;
use muster_core::decide;
use muster_core::decide::{EndedJobs, HistoryLookup};
use muster_core::facts::{FORMAT_VERSION, Job, PayloadNames};
use muster_core::schedule::Pass;
use muster_core::state::State;
use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    Batch, BatchId, Caller, Event, Founded, Outcome, Reply, Request, Submit, Transaction, Usage,
    User, outcome,
};
use muster_slurm::config;
use muster_slurm::units::{AttachmentName, Attempt, Time};

pub const EPOCH: Time = Time(1_800_000_000_000);

pub struct OfflineLeader {
    pub state: State,
    transactions: Vec<Transaction>,
    /// The running attempts, each with its nodes.
    running: VecDeque<(Attempt, Vec<String>)>,
    rng: Rng,
}

impl OfflineLeader {
    pub fn new(conf: &str) -> Result<Self> {
        let mut leader = Self {
            state: State::default(),
            transactions: Vec::new(),
            running: VecDeque::new(),
            rng: Rng::with_seed(1),
        };
        leader.state.advance(EPOCH);
        let founded = Founded { format_version: FORMAT_VERSION, ..Founded::default() };
        let config = config::parse_alone("slurm.conf", conf)?.config;
        leader.record(None, vec![Kind::Founded(founded), Kind::Configured(Box::new(config))]);
        Ok(leader)
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn submit(&mut self, user: User, submit: Submit) -> Result<()> {
        self.ask(user, Action::Submit(submit))
    }

    pub fn ask(&mut self, user: User, action: Action) -> Result<()> {
        let [script, environment, invocation] =
            [0, 1, 2].map(|part| AttachmentName(blake3::hash(&[part, user.uid as u8]).into()));
        let names = |_| PayloadNames { script, environment, invocation };
        let past =
            EndedJobs { lookup: HistoryLookup::new(&self.state, &action), ..EndedJobs::default() };
        let decision = decide::command(&self.state, &past, &user, action, names);
        let decision = decision.map_err(|refusal| anyhow!("a command is refused: {refusal:?}"))?;
        let request = Request {
            attached: Vec::new(),
            caller: Some(Caller { user: Some(user), host: "login1".into(), console: false }),
            id: self.rng.u128(..).to_le_bytes().to_vec().into(),
            reply: Some(Reply { result: Some(decision.result) }),
            amendments: Vec::new(),
            texts: Vec::new(),
        };
        self.record(Some(Origin::Request(request)), decision.events);
        Ok(())
    }

    /// Ends jobs at random until `count` are left running.
    pub fn end_down_to(&mut self, count: usize) {
        while self.running() > count
            && let Some((attempt, nodes)) = self.running.swap_remove_back(self.rng.usize(..=count))
        {
            let usage = Usage {
                user_us: 90_000_000,
                system_us: 1_000_000,
                peak_memory_bytes: 1 << 29,
                gpus: None,
                ..Default::default()
            };
            let outcome = Outcome {
                kind: outcome::Kind::Ran.into(),
                end_ms: self.state.now().0,
                usage: Some(usage),
                ..<_>::default()
            };
            for node in nodes {
                let events = decide::ended(&self.state, &node, attempt.into(), outcome.clone());
                self.record(Some(Origin::Node(node)), events);
            }
        }
    }

    /// Returns how many jobs have started.
    pub fn schedule(&mut self) -> usize {
        let before = self.running();
        self.record(None, decide::due(&self.state));
        let mut pass = Pass::new(&self.state);
        while let Some(events) = pass.next(&self.state, |_| true) {
            if let Some(Kind::JobStarted(started)) = events.last() {
                let nodes =
                    started.allocation.iter().flat_map(|it| &it.shares).map(|it| it.node.clone());
                self.running
                    .extend(started.attempt.map(Attempt::from).map(|it| (it, nodes.collect())));
            }
            self.record(None, events);
        }
        self.running() - before
    }

    /// Returns the attempts that ended.
    pub fn record(&mut self, origin: Option<Origin>, events: Vec<Kind>) -> Vec<Job> {
        let events = Vec::from_iter(events.into_iter().map(|kind| Event { kind: Some(kind) }));
        let transaction = Transaction { origin, events };
        let ended = self.state.transact(&transaction);
        self.transactions.extend((!transaction.events.is_empty()).then_some(transaction));
        ended.expect("a decision fits the state that it was made on")
    }

    pub fn finish(&mut self, id: BatchId) -> Batch {
        let after = self.state.last_batch();
        let transactions = std::mem::take(&mut self.transactions);
        self.state.seal(id);
        Batch { id: Some(id), after, time_ms: self.state.now().0, transactions }
    }
}
