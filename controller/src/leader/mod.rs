//! The leader's loop: gather inputs, decide, propose, and release each round's effects once it is committed.
//!
//! Rounds are pipelined, and nothing waits on a timer to fill one. If any round fails, the whole term of
//! office ends: the speculative state is dropped, and callers and nodes come back to the next.

mod activity;
mod commands;
mod desk;
mod inbox;
mod notes;
mod planner;
mod round;
mod scheduling;
mod vault;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

pub use activity::{Activity, Task};
pub use desk::SessionId;
use desk::{Desk, Orders};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use inbox::Inbox;
use muster_core::attendance::TICK;
use muster_core::audit::Retention;
use muster_core::decide::Past;
use muster_core::schedule::Plan;
use muster_core::state::State;
use muster_core::view::Outlook;
use muster_proto::v1::command::Action;
use muster_proto::v1::{
    BatchId, Caller, Command, Hello, HostJoined, JoinRequest, MailHandled, PayloadRead, Refusal,
    Reply, report,
};
use muster_raft::{Record, Role, Status};
use muster_slurm::cost::{Cost, SLICE};
use muster_slurm::units::{AttachmentName, Time, Uid};
use planner::Planner;
use prost::Message;
use round::Effects;
use tokio::select;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{error, info, warn};

use crate::meter::Meter;
use crate::names;
use crate::replica::lock;
use crate::service::{Controller, Error, Unavailable, World};
use crate::site::Verdict;

/// The rounds that may await their commit. Past this, inputs gather into larger rounds.
const PIPELINE: usize = 4;
/// The inputs that one round takes, and that may wait for one.
const INBOX: usize = 4096;
/// The pause before a leader that could not commit tries again.
const RETRY: Duration = Duration::from_millis(25);
/// How many commands that could not be applied are remembered.
const FAILED_REQUESTS: usize = 256;

/// How the rest of the controller reaches the loop.
#[derive(Clone)]
pub struct Office {
    pub term: u64,
    pub users: mpsc::Sender<FromUser>,
    pub nodes: mpsc::Sender<FromNode>,
    pub errands: mpsc::Sender<Errand>,
    pub outlook: Outlook,
    pub meter: Meter,
}

pub struct FromUser {
    pub caller: Caller,
    pub command: Command,
    pub past: Past,
    /// The submit filter's.
    pub verdict: Verdict,
    pub answer: oneshot::Sender<Reply>,
}

pub enum FromNode {
    Hello { node: String, admitted: Time, session: SessionId, hello: Hello, orders: Orders },
    Report { node: String, session: SessionId, report: Option<report::Kind> },
}

/// What the rest of the controller has the loop record. Those with a sender are answered once committed.
pub enum Errand {
    Mailed(MailHandled),
    /// A query, by its name.
    Denied(Caller, &'static str),
    Read(Caller, PayloadRead, oneshot::Sender<Reply>),
    /// Attachments that this retention takes, and that had not been used since this time.
    Expire(BTreeSet<AttachmentName>, Retention, Time, oneshot::Sender<Reply>),
    /// The outcome is sent at once, and stands only when it is committed.
    Join(JoinRequest, oneshot::Sender<Result<HostJoined, Refusal>>, oneshot::Sender<Reply>),
}

enum Input {
    User(Box<FromUser>),
    Node(Box<FromNode>),
    Plan(Box<Plan>),
    Errand(Box<Errand>),
    /// The desk has work of its own, or a deadline has come.
    Nudge,
}

/// Leads whenever this controller is elected.
pub async fn serve<W: World>(controller: &Arc<Controller<W>>) -> ! {
    let mut log = controller.log.clone();
    let (mut sequence, mut announced) = (0, None);
    loop {
        let status = log.status();
        if !may_decide(&status) {
            log.changed().await;
            continue;
        }
        if announced.replace(status.term) != Some(status.term) {
            info!("leading in term {}", status.term);
        }
        let Err(Unavailable) = Term::hold(controller, status.term, &mut sequence).await;
        *lock(&controller.office) = None;
        if trusted_time(controller).is_err() {
            warn!("this host's clock is far from the other controllers'; giving up the lead");
            let _ = log.hand_over().await;
        }
        sleep(RETRY).await;
    }
}

/// A leader knows the whole state only once it has applied an entry of its own term.
fn may_decide(status: &Status) -> bool {
    status.role == Role::Leader && status.applied_term == status.term
}

fn trusted_time<W: World>(controller: &Controller<W>) -> Result<Time, Unavailable> {
    let now = controller.world.now();
    if lock(&controller.peers).outvote_clock(now) { Err(Unavailable) } else { Ok(now) }
}

struct Term<'a, W: World> {
    controller: &'a Arc<Controller<W>>,
    term: u64,
    /// Of the last round. It outlives a term of office, so no two batches of a Raft term share an id.
    sequence: &'a mut u64,
    desk: Desk,
    planner: Planner<W::Runtime>,
    users: mpsc::Receiver<FromUser>,
    inbox: Inbox<FromUser>,
    /// Of the round so far.
    cost: Cost,
    nodes: mpsc::Receiver<FromNode>,
    errands: mpsc::Receiver<Errand>,
    next_tick: Instant,
    /// Whether a round was pending at the last tick, and none has been released since.
    is_stalled: bool,
    pending: FuturesOrdered<BoxFuture<'static, Result<Effects, Unavailable>>>,
}

impl<'a, W: World> Term<'a, W> {
    async fn hold(
        controller: &'a Arc<Controller<W>>,
        term: u64,
        sequence: &'a mut u64,
    ) -> Result<std::convert::Infallible, Unavailable> {
        let (state, has_mailer) = (controller.replica.state(), controller.world.mailer().is_some());
        let now = trusted_time(controller)?;
        let (mut desk, _) = attend(controller, Task::Scheduler, || {
            Desk::new(state, &controller.founded, now, has_mailer)
        })?;
        desk.set_room(controller.room());
        let (to_errands, errands) = mpsc::channel(INBOX);
        let ((to_users, users), (to_nodes, nodes)) = (mpsc::channel(INBOX), mpsc::channel(INBOX));
        *lock(&controller.office) = Some(Office {
            term,
            users: to_users,
            nodes: to_nodes,
            errands: to_errands,
            outlook: desk.outlook(),
            meter: desk.meter.clone(),
        });
        let (next_tick, pending) = (Instant::now() + TICK, FuturesOrdered::new());
        let mut held = Self {
            controller,
            term,
            sequence,
            desk,
            planner: Planner::new(),
            users,
            inbox: Inbox::new(),
            cost: Cost(0),
            nodes,
            errands,
            next_tick,
            is_stalled: false,
            pending,
        };
        loop {
            held.propose().await?;
            let first = held.next_input().await?;
            held.decide(first).await?;
        }
    }

    /// Releases the rounds that commit meanwhile.
    async fn next_input(&mut self) -> Result<Input, Unavailable> {
        let mut log = self.controller.log.clone();
        loop {
            let status = log.status();
            if !may_decide(&status) || status.term != self.term {
                return Err(Unavailable);
            }
            let has_room = self.pending.len() < if self.desk.is_wasteful() { 1 } else { PIPELINE };
            let has_work = self.desk.has_work() || !self.inbox.is_empty();
            let wait = self.desk.next_deadline().since(self.controller.world.now()).min(TICK);
            let planning = self.planner.tend(&mut self.desk).unwrap_or(self.next_tick);
            let deadline = self.next_tick.min(planning).min(Instant::now() + wait);
            select! {
                biased;
                Some(committed) = self.pending.next() => {
                    committed?.release();
                    self.is_stalled = false;
                }
                () = log.changed() => {}
                plan = self.planner.finished(&self.desk.meter), if has_room => return Ok(plan.map_or(Input::Nudge, |plan| Input::Plan(Box::new(plan)))),
                () = tokio::task::yield_now(), if has_room && has_work => return Ok(Input::Nudge),
                Some(input) = self.nodes.recv(), if has_room => return Ok(Input::Node(Box::new(input))),
                Some(errand) = self.errands.recv(), if has_room => return Ok(Input::Errand(Box::new(errand))),
                Some(input) = self.users.recv(), if has_room => return Ok(Input::User(Box::new(input))),
                () = sleep_until(deadline), if has_room => return Ok(Input::Nudge),
            }
        }
    }

    /// Decides `first` and whatever else is already waiting. Nodes and users take turns, so that neither
    /// a flood of commands nor one of short jobs starves the other.
    async fn decide(&mut self, first: Input) -> Result<(), Unavailable> {
        let tick_is_due = Instant::now() >= self.next_tick;
        if (tick_is_due || self.desk.is_wasteful()) && self.pending.is_empty() {
            self.desk.share(self.controller.replica.state());
        }
        let now = trusted_time(self.controller)?;
        self.desk.set_room(self.controller.room());
        self.work(Task::Scheduler, |desk| desk.begin(now))?;
        self.take(first)?;
        // Each side has a slice of its own. After a round that commands filled, they sit one out.
        let is_overdue = std::mem::take(&mut self.desk.is_schedule_overdue);
        let (mut of_users, mut of_nodes) = (if is_overdue { SLICE } else { Cost(0) }, Cost(0));
        for _ in 0..INBOX {
            let has_room = |term: &Self, spent| !term.desk.is_full() && spent < SLICE;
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
                self.work(Task::Scheduler, |desk| desk.tick(&watched))?;
            }
            self.is_stalled = !self.pending.is_empty();
        }
        Ok(())
    }

    /// Agents shun a leader without a quorum, and send no heartbeat until their welcome is committed.
    /// Their silence is then the leader's own doing, and must not count against them.
    fn can_hear_nodes(&self) -> bool {
        !self.is_stalled && self.controller.log.status().quorum
    }

    fn work(&mut self, task: Task, work: impl FnOnce(&mut Desk)) -> Result<Cost, Unavailable> {
        let ((), cost) = attend(self.controller, task, || work(&mut self.desk))?;
        self.cost = self.cost + cost;
        Ok(cost)
    }

    /// Gives what it cost, if one was waiting.
    async fn take_command(&mut self) -> Result<Option<Cost>, Unavailable> {
        while let Ok(request) = self.users.try_recv() {
            self.queue(request);
        }
        let Some((user, request)) = self.inbox.pop() else { return Ok(None) };
        let Command { request_id, action } = &request.command;
        if let Some(Action::Submit(_) | Action::StartStep(_)) = action {
            self.fetch_key(user).await?;
        }
        let call = action.as_ref().map_or("", |action| names::of_command(action).own);
        let task = Task::Request { call, user, id: request_id.clone() };
        let cost = self.work(task, |desk| desk.command(request))?;
        self.inbox.charge(user, cost);
        Ok(Some(cost))
    }

    fn queue(&mut self, request: FromUser) {
        self.inbox.push(Uid(request.caller.user.as_ref().map_or(0, |user| user.uid)), request);
    }

    /// The same for an errand or a node's report.
    fn take_other(&mut self) -> Result<Option<Cost>, Unavailable> {
        let errand = self.errands.try_recv().map(|it| Input::Errand(Box::new(it)));
        let input = errand.or_else(|_| self.nodes.try_recv().map(|it| Input::Node(Box::new(it))));
        input.ok().map(|input| self.take(input)).transpose()
    }

    fn take(&mut self, input: Input) -> Result<Cost, Unavailable> {
        match input {
            Input::User(request) => self.queue(*request),
            Input::Node(input) => {
                let (FromNode::Hello { node, .. } | FromNode::Report { node, .. }) = &*input;
                return self.work(Task::Node(node.clone()), |desk| match *input {
                    FromNode::Hello { node, admitted, session, hello, orders } => {
                        // Its revocation may have yet to be committed, and so to reach the gate.
                        if desk.state().hosts().admits(&node, admitted) {
                            desk.hello(&node, session, hello, orders);
                        }
                    }
                    FromNode::Report { node, session, report } => {
                        desk.report(&node, session, report)
                    }
                });
            }
            Input::Errand(errand) => return self.work(Task::Errand, |desk| desk.run(*errand)),
            Input::Plan(plan) => self.desk.follow(*plan),
            Input::Nudge => {}
        }
        Ok(Cost(0))
    }

    /// Happens once a term for each user who submits.
    async fn fetch_key(&mut self, owner: Uid) -> Result<(), Unavailable> {
        if self.desk.has_key(owner) {
            return Ok(());
        }
        let key = match self.desk.state().owner_key(owner) {
            None => self.controller.world.secret(),
            Some(name) => {
                let stored = self.controller.attachment(name).await;
                let key = stored.and_then(|bytes| {
                    bytes.unwrap_or_default()[..].try_into().map_err(std::io::Error::other)
                });
                key.map_err(|error| self.controller.storage_failed(error))?
            }
        };
        self.desk.learn_key(owner, key);
        Ok(())
    }

    async fn propose(&mut self) -> Result<(), Unavailable> {
        *self.sequence += 1;
        let (controller, id) =
            (self.controller, BatchId { term: self.term, sequence: *self.sequence });
        let began = self.desk.has_work().then(Instant::now);
        let ((batch, round), cost) = attend(controller, Task::Scheduler, || self.desk.finish(id))?;
        controller.world.note_round(std::mem::take(&mut self.cost) + cost, round.bytes());
        began.iter().for_each(|began| self.desk.meter.passed(began.elapsed()));
        if let Some(office) = &mut *lock(&controller.office) {
            office.outlook = self.desk.outlook();
        }
        let (effects, controller) = (round.effects, controller.clone());
        let settled = match batch {
            Some(batch) => {
                let record =
                    Record { body: batch.encode_to_vec().into(), attachments: round.attachments };
                let committed = controller.log.propose(record).await;
                async move { committed.await.is_ok() && stands(&controller.replica.state(), id) }
                    .boxed()
            }
            None if effects.is_empty() => return Ok(()),
            // Nothing changed, but what was seen must still have been the latest.
            None => async move {
                controller.log.confirm_lead().await.is_ok()
                    && controller.log.status().term == id.term
            }
            .boxed(),
        };
        self.pending
            .push_back(settled.map(|holds| holds.then_some(effects).ok_or(Unavailable)).boxed());
        Ok(())
    }
}

/// Does one task of the loop. A panic may have left the desk half changed, so it ends the term of office,
/// and what caused it is kept out of the next.
fn attend<W: World, T>(
    controller: &Controller<W>,
    task: Task,
    work: impl FnOnce() -> T,
) -> Result<(T, Cost), Unavailable> {
    let job = match controller.activity.run(&task, work) {
        Ok((result, cost)) => {
            controller.world.note_task(&task, cost);
            return Ok((result, cost));
        }
        Err(job) => {
            job.filter(|job| !controller.replica.state().jobs_set_aside().any(|it| it == *job))
        }
    };
    match (&task, job) {
        (Task::Request { user, id, .. }, _) => {
            error!("{task} met a bug, and is refused");
            let mut failed = lock(&controller.failed_requests);
            failed.push_front((*user, id.to_vec().into()));
            failed.truncate(FAILED_REQUESTS);
        }
        (_, Some(job)) => {
            error!("{task} met a bug with job {job}, which is set aside; cancel it");
            controller.replica.set_aside(job);
        }
        (_, None) => _ = controller.failure.set(Error::Panicked(task.to_string())),
    }
    Err(Unavailable)
}

/// Whether a committed batch was not void. Later ones of its term build on it, so any of them proves it.
fn stands(committed: &State, id: BatchId) -> bool {
    committed.last_batch().is_some_and(|last| last.term == id.term && last.sequence >= id.sequence)
}
