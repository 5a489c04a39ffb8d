//! The leader's loop. It does the I/O around [`LeaderState`]: it gathers inputs, has them decided,
//! proposes each round's batch, and releases the round's replies and orders once the batch is
//! committed.
//!
//! Rounds are pipelined, and no timer waits for a round to fill. If any round fails, the loop ends
//! and drops its speculative state. Callers and agents then retry with the next loop, on this
//! controller or another.

mod inbox;
mod panics;
mod planner;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use muster_core::schedule::Plan;
use muster_core::sessions::TICK;
use muster_core::state::State;
use muster_proto::v1::command::Action;
use muster_proto::v1::{BatchId, Command};
use muster_raft::{MemberRole, MemberStatus, Record};
use muster_slurm::cost::{Cost, SLICE};
use muster_slurm::units::{Time, Uid};
use prost::Message;
use tokio::select;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use self::inbox::CommandInbox;
use self::panics::run_guarded;
use self::planner::BackgroundPlanner;
use crate::call_names;
use crate::controller::Controller;
use crate::error::Unavailable;
use crate::leader::handle::{LeaderHandle, LeaderRequest, NodeMessage, UserCommand};
use crate::leader::round::RoundEffects;
use crate::leader::state::LeaderState;
use crate::lock::lock;
use crate::platform::{LeaderWork, Platform};

/// The most rounds that may await their commit. Past this, inputs gather into larger rounds.
const PIPELINE: usize = 4;
/// The most inputs that may wait in each channel, and the most turns that one round takes at them.
const INBOX: usize = 4096;
/// The pause before a leader that could not commit tries again.
const RETRY: Duration = Duration::from_millis(25);

enum LoopInput {
    User(Box<UserCommand>),
    Node(Box<NodeMessage>),
    Plan(Box<Plan>),
    Request(Box<LeaderRequest>),
    /// The leader has work of its own, or a deadline has come.
    Wake,
}

/// Runs the leader's loop whenever this controller is elected.
pub async fn lead_when_elected<P: Platform>(controller: &Arc<Controller<P>>) -> ! {
    let mut log = controller.log.clone();
    let mut sequence = 0;
    let mut announced = None;
    loop {
        let status = log.status();
        if !may_decide(&status) {
            log.changed().await;
            continue;
        }
        if announced.replace(status.term) != Some(status.term) {
            info!("leading in term {}", status.term);
        }
        let Err(Unavailable) = LeaderLoop::run(controller, status.term, &mut sequence).await;
        *lock(&controller.leader) = None;
        if trusted_time(controller).is_err() {
            warn!("this host's clock is far from the other controllers'; giving up the lead");
            let _ = log.hand_over().await;
        }
        sleep(RETRY).await;
    }
}

/// A leader knows the whole state only once it has applied an entry of its own term.
fn may_decide(status: &MemberStatus) -> bool {
    status.role == MemberRole::Leader && status.applied_term == status.term
}

fn trusted_time<P: Platform>(controller: &Controller<P>) -> Result<Time, Unavailable> {
    let now = controller.platform.now();
    if lock(&controller.peers).outvote_clock(now) { Err(Unavailable) } else { Ok(now) }
}

/// One run of the loop, within one Raft term. It repeats `propose`, `next_input` and `decide` until
/// the lead is lost or a round fails.
struct LeaderLoop<'a, P: Platform> {
    controller: &'a Arc<Controller<P>>,
    term: u64,
    /// The sequence number of the last round. It outlives this loop, so that no two batches of one
    /// Raft term share an id.
    sequence: &'a mut u64,
    leader: LeaderState,
    planner: BackgroundPlanner<P::Runtime>,
    users: mpsc::Receiver<UserCommand>,
    inbox: CommandInbox<UserCommand>,
    /// The cost of the current round so far.
    cost: Cost,
    nodes: mpsc::Receiver<NodeMessage>,
    requests: mpsc::Receiver<LeaderRequest>,
    next_tick: Instant,
    /// Whether a round was pending at the last tick, and none has been released since.
    is_stalled: bool,
    pending: FuturesOrdered<BoxFuture<'static, Result<RoundEffects, Unavailable>>>,
}

impl<'a, P: Platform> LeaderLoop<'a, P> {
    async fn run(
        controller: &'a Arc<Controller<P>>,
        term: u64,
        sequence: &'a mut u64,
    ) -> Result<std::convert::Infallible, Unavailable> {
        let state = controller.replica.state();
        let has_mailer = controller.platform.mailer().is_some();
        let now = trusted_time(controller)?;
        let (mut leader, _) = run_guarded(controller, LeaderWork::Scheduler, || {
            LeaderState::new(state, &controller.founded, now, has_mailer)
        })?;
        leader.switches_power = controller.platform.switches_power();
        leader.set_room(controller.room());
        leader.seed_salts(controller.platform.secret());
        let (to_requests, requests) = mpsc::channel(INBOX);
        let (to_users, users) = mpsc::channel(INBOX);
        let (to_nodes, nodes) = mpsc::channel(INBOX);
        *lock(&controller.leader) = Some(LeaderHandle {
            term,
            users: to_users,
            nodes: to_nodes,
            requests: to_requests,
            soft_state: leader.soft_state(),
            stats: leader.stats.clone(),
        });
        let next_tick = Instant::now() + TICK;
        let pending = FuturesOrdered::new();
        let mut leader_loop = Self {
            controller,
            term,
            sequence,
            leader,
            planner: BackgroundPlanner::new(),
            users,
            inbox: CommandInbox::new(),
            cost: Cost(0),
            nodes,
            requests,
            next_tick,
            is_stalled: false,
            pending,
        };
        loop {
            leader_loop.propose().await?;
            let first = leader_loop.next_input().await?;
            leader_loop.take_inputs(first).await?;
        }
    }

    /// Waits for the first input of the next round, and meanwhile releases the effects of the
    /// rounds that commit.
    async fn next_input(&mut self) -> Result<LoopInput, Unavailable> {
        let mut log = self.controller.log.clone();
        loop {
            let status = log.status();
            if !may_decide(&status) || status.term != self.term {
                return Err(Unavailable);
            }
            let has_room = self.pending.len()
                < if self.leader.should_adopt_committed() { 1 } else { PIPELINE };
            let has_work = self.leader.has_work() || !self.inbox.is_empty();
            let wait = self.leader.next_deadline().since(self.controller.platform.now()).min(TICK);
            let planning = self.planner.start_if_due(&mut self.leader).unwrap_or(self.next_tick);
            let deadline = self.next_tick.min(planning).min(Instant::now() + wait);
            select! {
                biased;
                Some(committed) = self.pending.next() => {
                    committed?.release();
                    self.is_stalled = false;
                }
                () = log.changed() => {}
                plan = self.planner.finished(&self.leader.stats), if has_room => return Ok(plan.map_or(LoopInput::Wake, |plan| LoopInput::Plan(Box::new(plan)))),
                () = tokio::task::yield_now(), if has_room && has_work => return Ok(LoopInput::Wake),
                Some(input) = self.nodes.recv(), if has_room => return Ok(LoopInput::Node(Box::new(input))),
                Some(request) = self.requests.recv(), if has_room => return Ok(LoopInput::Request(Box::new(request))),
                Some(input) = self.users.recv(), if has_room => return Ok(LoopInput::User(Box::new(input))),
                () = sleep_until(deadline), if has_room => return Ok(LoopInput::Wake),
            }
        }
    }

    /// Decides `first` and whatever else is already waiting. Nodes and users take turns, so that
    /// neither a flood of commands nor one of short jobs starves the other.
    async fn take_inputs(&mut self, first: LoopInput) -> Result<(), Unavailable> {
        let tick_is_due = Instant::now() >= self.next_tick;
        if (tick_is_due || self.leader.should_adopt_committed()) && self.pending.is_empty() {
            self.leader.adopt_committed(self.controller.replica.state());
        }
        let now = trusted_time(self.controller)?;
        self.leader.set_room(self.controller.room());
        self.work(LeaderWork::Scheduler, |leader| leader.begin(now))?;
        self.take(first)?;
        // Commands and other inputs each have a slice of their own. After a round that commands
        // filled, commands sit out one round.
        let is_overdue = std::mem::take(&mut self.leader.is_schedule_overdue);
        let mut of_users = if is_overdue { SLICE } else { Cost(0) };
        let mut of_nodes = Cost(0);
        for _ in 0..INBOX {
            let has_room = |this: &Self, spent| !this.leader.is_full() && spent < SLICE;
            let command = if has_room(self, of_users) { self.take_command().await? } else { None };
            let other = if has_room(self, of_nodes) { self.take_other()? } else { None };
            if command.or(other).is_none() {
                break;
            }
            of_users = of_users + command.unwrap_or_default();
            of_nodes = of_nodes + other.unwrap_or_default();
        }
        if tick_is_due {
            self.next_tick = Instant::now() + TICK;
            if self.can_hear_nodes() {
                *lock(&self.controller.counted) = Instant::now();
                let watched = lock(&self.controller.watchers).take();
                self.work(LeaderWork::Scheduler, |leader| leader.on_tick(&watched))?;
            }
            self.is_stalled = !self.pending.is_empty();
        }
        Ok(())
    }

    /// Whether a node's silence may count against it. Agents avoid a leader without a quorum, and
    /// send no heartbeat until their welcome is committed, so at those times the leader causes the
    /// silence.
    fn can_hear_nodes(&self) -> bool {
        !self.is_stalled && self.controller.log.status().quorum
    }

    fn work(
        &mut self,
        task: LeaderWork,
        work: impl FnOnce(&mut LeaderState),
    ) -> Result<Cost, Unavailable> {
        let ((), cost) = run_guarded(self.controller, task, || work(&mut self.leader))?;
        self.cost = self.cost + cost;
        Ok(cost)
    }

    /// Decides one command, if any is waiting, and returns its cost.
    async fn take_command(&mut self) -> Result<Option<Cost>, Unavailable> {
        while let Ok(request) = self.users.try_recv() {
            self.queue(request);
        }
        let Some((user, request)) = self.inbox.pop() else { return Ok(None) };
        let Command { request_id, action } = &*request.command;
        if let Some(Action::Submit(_) | Action::StartStep(_) | Action::SetCrontab(_)) = action {
            self.fetch_key(user).await?;
        }
        let call = action.as_ref().map_or("", |action| call_names::of_command(action).own);
        let task = LeaderWork::Command { call, user, id: request_id.clone() };
        let cost = self.work(task, |leader| leader.on_command(request))?;
        self.inbox.charge(user, cost);
        Ok(Some(cost))
    }

    fn queue(&mut self, request: UserCommand) {
        self.inbox.push(Uid(request.caller.user.as_ref().map_or(0, |user| user.uid)), request);
    }

    /// Decides one [`LeaderRequest`] or else one node's message, if any is waiting, and returns its
    /// cost.
    fn take_other(&mut self) -> Result<Option<Cost>, Unavailable> {
        let request = self.requests.try_recv().map(|it| LoopInput::Request(Box::new(it)));
        let input = request
            .or_else(|_| self.nodes.try_recv().map(|message| LoopInput::Node(Box::new(message))));
        input.ok().map(|input| self.take(input)).transpose()
    }

    fn take(&mut self, input: LoopInput) -> Result<Cost, Unavailable> {
        match input {
            LoopInput::User(request) => self.queue(*request),
            LoopInput::Node(input) => {
                let (NodeMessage::Hello { node, .. } | NodeMessage::Report { node, .. }) = &*input;
                return self.work(LeaderWork::Node(node.clone()), |leader| match *input {
                    NodeMessage::Hello { node, admitted, session, hello, orders } => {
                        // The host's revocation may not be committed yet, in which case TLS still
                        // admits the host.
                        if leader.state().hosts().admits(&node, admitted) {
                            leader.on_hello(&node, session, hello, orders);
                        }
                    }
                    NodeMessage::Report { node, session, report } => {
                        leader.on_report(&node, session, report)
                    }
                });
            }
            LoopInput::Request(request) => {
                return self.work(LeaderWork::Upkeep, |leader| leader.on_request(*request));
            }
            LoopInput::Plan(plan) => self.leader.on_plan(*plan),
            LoopInput::Wake => {}
        }
        Ok(Cost(0))
    }

    /// Gives the leader a user's attachment key. The key is read or made once for each user in a
    /// run of the loop.
    async fn fetch_key(&mut self, owner: Uid) -> Result<(), Unavailable> {
        if self.leader.has_key(owner) {
            return Ok(());
        }
        let key = match self.leader.state().owner_key(owner) {
            None => self.controller.platform.secret(),
            Some(name) => {
                let stored = self.controller.attachment(name).await;
                let key = stored.and_then(|bytes| {
                    bytes.unwrap_or_default()[..].try_into().map_err(std::io::Error::other)
                });
                key.map_err(|error| self.controller.storage_failed(error))?
            }
        };
        self.leader.learn_key(owner, key);
        Ok(())
    }

    /// Finishes the round and proposes its batch. The round's effects join `pending`.
    async fn propose(&mut self) -> Result<(), Unavailable> {
        *self.sequence += 1;
        let controller = self.controller;
        let id = BatchId { term: self.term, sequence: *self.sequence };
        let began = self.leader.has_work().then(Instant::now);
        let ((batch, round), cost) =
            run_guarded(controller, LeaderWork::Scheduler, || self.leader.finish(id))?;
        controller.platform.note_round(std::mem::take(&mut self.cost) + cost, round.bytes());
        began.iter().for_each(|began| self.leader.stats.passed(began.elapsed()));
        if let Some(handle) = &mut *lock(&controller.leader) {
            handle.soft_state = self.leader.soft_state();
        }
        let effects = round.effects;
        let controller = controller.clone();
        let settled = match batch {
            Some(batch) => {
                let record =
                    Record { body: batch.encode_to_vec().into(), attachments: round.attachments };
                let committed = controller.log.propose(record).await;
                async move {
                    committed.await.is_ok() && took_effect(&controller.replica.state(), id)
                }
                    .boxed()
            }
            None if effects.is_empty() => return Ok(()),
            // Nothing changed, but a quorum must still confirm that the state behind the replies
            // was the latest.
            None => async move {
                controller.log.confirm_lead().await.is_ok()
                    && controller.log.status().term == id.term
            }
            .boxed(),
        };
        debug_assert!(self.pending.len() < PIPELINE);
        self.pending
            .push_back(settled.map(|holds| holds.then_some(effects).ok_or(Unavailable)).boxed());
        Ok(())
    }
}

/// Whether a committed batch took effect, rather than being void. Later batches of its term build
/// on it, so any of them proves that it did.
fn took_effect(committed: &State, id: BatchId) -> bool {
    committed.last_batch().is_some_and(|last| last.term == id.term && last.sequence >= id.sequence)
}
