//! [`LeaderState`], and the calls that begin and finish a round.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_core::decide;
use muster_core::decide::mail;
use muster_core::policy::priority::FairShares;
use muster_core::policy::quota::{ControllerDiskSpace, LoggedBytes};
use muster_core::schedule::{Forecasts, KnownTurns, Pass, Plan, StandingPlan, next_review};
use muster_core::sessions::{ClientKeepAlives, NodeSessions};
use muster_core::state::State;
use muster_core::view::SoftState;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Batch, BatchId, Founded, Reply, Welcome};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::{JobId, Time};

use super::attachment_store::AttachmentStore;
use super::handle::{LeaderRequest, OrderSender, SessionId};
use super::refusal_log::RefusalLog;
use super::round::LeaderRound;
use super::stats::LeaderStats;
use crate::error::refused;

/// After this many transactions, the committed state is adopted even if the pipeline must drain.
const MOST_UNSHARED: usize = 20_000;

/// The open stream to one agent.
pub(super) struct AgentSession {
    pub(super) id: SessionId,
    /// The name in the agent's certificate.
    pub(super) host: String,
    pub(super) orders: OrderSender,
    /// What the agent was told when the session began. If that changes, the session ends.
    pub(super) welcome: Welcome,
}

/// The leader's state machine. It does no I/O and reads no clock.
///
/// It decides against a state that includes everything proposed so far, committed or not. So
/// nothing that it decides may be shown until that round is committed. If any round fails, drop the
/// whole value and make a new one from the committed state.
///
/// # Inputs
///
/// - [`on_command`](Self::on_command): a user's command
/// - [`on_hello`](Self::on_hello) and [`on_report`](Self::on_report): an agent's session
/// - [`on_request`](Self::on_request): a request from the rest of the controller
/// - [`on_plan`](Self::on_plan): a backfill plan, made by [`start_plan`](Self::start_plan)
/// - [`on_tick`](Self::on_tick): half a second in which the leader could hear the nodes
///
/// # Outputs
///
/// [`finish`](Self::finish) returns the batch to propose, and a [`LeaderRound`] with the batch's
/// attachments and the replies and orders that wait for its commit.
///
/// # Order of calls
///
/// 1. [`new`](Self::new), which begins the first round. Continue at step 4.
/// 2. [`set_room`](Self::set_room), then [`begin`](Self::begin).
/// 3. Any number of inputs, until [`is_full`](Self::is_full). Before a user's first submission or
///    step, call [`learn_key`](Self::learn_key).
/// 4. [`finish`](Self::finish).
/// 5. Go to step 2 when an input arrives, at once if [`has_work`](Self::has_work), and at
///    [`next_deadline`](Self::next_deadline) at the latest. Earlier rounds may still be
///    uncommitted.
///
/// Between rounds, call `start_plan` if [`wants_plan`](Self::wants_plan), and now and then
/// [`adopt_committed`](Self::adopt_committed).
pub struct LeaderState {
    pub(super) state: State,
    pub(super) node_sessions: NodeSessions,
    keep_alives: ClientKeepAlives,
    pub(super) idle_gpus: decide::IdleGpuWatch,
    pub(super) sessions: BTreeMap<String, AgentSession>,
    pub(super) attachment_store: AttachmentStore,
    pub(super) refusal_log: RefusalLog,
    pub(super) logged: LoggedBytes,
    pub(super) room: ControllerDiskSpace,
    pub(super) round: LeaderRound,
    /// Whether a job might start that could not at the last pass.
    pub(super) should_schedule: bool,
    /// A pass that paused before it had started any job.
    pub(super) pass: Option<Pass>,
    /// The order that the last pass worked out.
    pub(super) turns: KnownTurns,
    /// Whether the last round's commands left the scheduler no room.
    pub is_schedule_overdue: bool,
    /// Whether anything has changed since the last plan was begun.
    pub(super) should_plan: bool,
    /// A plan whose steps have yet to be tried.
    pub(super) plan: Option<Plan>,
    pub(super) standing_plan: Option<Arc<StandingPlan>>,
    forecasts: Forecasts,
    /// When an unchanged queue is next looked at again.
    review: Time,
    /// The fair-share factors computed since the last review or the last change to the accounts.
    pub(super) fair_shares: FairShares,
    /// The number of transactions since the last successful `adopt_committed`.
    pub(super) unshared: usize,
    /// Whether this host can send mail without a `MailProg`.
    pub(super) has_mailer: bool,
    /// Without this, wishes to power nodes down or up, or to reboot them, only wait.
    pub switches_power: bool,
    pub(super) power: decide::PowerManager,
    pub stats: LeaderStats,
}

impl LeaderState {
    /// Begins the first round. That round is always proposed, since its commit proves that `state`
    /// was the latest.
    pub fn new(state: State, founded: &Founded, now: Time, has_mailer: bool) -> Self {
        let mut leader = Self {
            state,
            node_sessions: NodeSessions::default(),
            keep_alives: ClientKeepAlives::default(),
            idle_gpus: decide::IdleGpuWatch::default(),
            sessions: BTreeMap::new(),
            attachment_store: AttachmentStore::default(),
            refusal_log: RefusalLog::default(),
            round: LeaderRound::default(),
            logged: LoggedBytes::default(),
            room: ControllerDiskSpace::default(),
            should_schedule: true,
            pass: None,
            turns: KnownTurns::default(),
            is_schedule_overdue: false,
            should_plan: false,
            plan: None,
            standing_plan: None,
            forecasts: Forecasts::default(),
            review: now,
            fair_shares: FairShares::default(),
            unshared: 0,
            has_mailer,
            switches_power: true,
            power: decide::PowerManager::default(),
            stats: LeaderStats::new(now),
        };
        leader.node_sessions.expect(&leader.state);
        leader.begin(now);
        leader.round.must_propose = true;
        if leader.state.founded().is_none() {
            leader.record(None, vec![Kind::Founded(founded.clone())]);
        }
        leader
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn soft_state(&self) -> SoftState {
        SoftState {
            presence: self.node_sessions.presence().clone(),
            forecasts: self.forecasts.clone(),
        }
    }

    pub fn wants_plan(&self) -> bool {
        self.should_plan && (!self.should_schedule || self.pass.is_some()) && !self.room.is_full()
    }

    /// Returns a closure that makes a plan. The closure may take long, and borrows nothing from the
    /// leader.
    pub fn start_plan(&mut self) -> impl FnOnce() -> Plan + use<> {
        self.should_plan = false;
        let state = self.state.clone();
        let nodes = self.state.config().nodes.iter();
        let unready =
            nodes.map(|node| &node.name).filter(|node| !self.node_sessions.is_ready(node));
        let unready: BTreeSet<_> = unready.cloned().collect();
        move || Plan::new(&state, |node| !unready.contains(node), None)
    }

    pub fn on_plan(&mut self, plan: Plan) {
        self.forecasts = plan.forecasts.clone();
        self.standing_plan.clone_from(&plan.standing);
        self.plan = Some(plan);
        self.should_schedule = true;
    }

    pub fn is_full(&self) -> bool {
        self.round.is_full()
    }

    /// Whether the next round has something to do without any input.
    pub fn has_work(&self) -> bool {
        self.should_schedule || self.pass.is_some()
    }

    pub fn set_room(&mut self, room: ControllerDiskSpace) {
        if self.room.is_full() && !room.is_full() {
            self.request_schedule();
        }
        self.room = room;
    }

    /// Replaces the state by the committed state if they are the same, so that only one copy is in
    /// memory.
    pub fn adopt_committed(&mut self, committed: State) {
        if committed.last_batch() == self.state.last_batch() {
            self.state = committed;
            self.unshared = 0;
        }
    }

    /// Whether so much of the state is in memory twice that the rounds in flight should finish
    /// first, so that `adopt_committed` can succeed.
    pub fn should_adopt_committed(&self) -> bool {
        self.unshared > MOST_UNSHARED
    }

    /// Returns the time at which a round should begin, even with no input.
    pub fn next_deadline(&self) -> Time {
        self.state.next_deadline().map_or(self.review, |deadline| deadline.min(self.review))
    }

    /// Begins a round at the time `now`.
    pub fn begin(&mut self, now: Time) {
        let is_review = std::mem::replace(&mut self.review, next_review(now)) <= now;
        if is_review && self.state.has_queue() {
            self.request_schedule();
        }
        if self.state.next_deadline().is_some_and(|deadline| deadline <= now) {
            // Readers see that a begin time has passed only once the log's time has passed it.
            self.round.must_propose = true;
            self.request_schedule();
        }
        self.state.advance(now);
        if is_review {
            self.fair_shares = FairShares::default();
            self.logged.forget_forgiven(&self.state);
            for check in decide::review() {
                self.record(None, check(&self.state));
            }
        }
    }

    pub fn on_request(&mut self, request: LeaderRequest) {
        match request {
            LeaderRequest::Mailed(handled) => {
                self.record(None, mail::handled(&self.state, handled))
            }
            LeaderRequest::Ran(programs) => programs.into_iter().for_each(|it| self.on_program(it)),
            LeaderRequest::Denied(caller, call) => {
                let reply = refused(refuse(Code::AccessDenied));
                let refusal = self.refusal_log.answered(caller, None, call, &reply, &self.room);
                self.record_each(refusal);
            }
            LeaderRequest::Read(caller, read, done) => {
                self.record_each([(Origin::Caller(caller), *read)]);
                self.round.effects.reply(done, Reply::default());
            }
            LeaderRequest::Expire(mut names, retention, cutoff, done) => {
                names.retain(|name| !self.attachment_store.was_handed_in_after(name, cutoff));
                self.record(None, decide::expire(&self.state, &names, retention, cutoff));
                self.round.effects.reply(done, Reply::default());
            }
            LeaderRequest::Suspects(found, as_of) => {
                self.record(None, decide::suspects::act_on(&self.state, &found, as_of))
            }
            LeaderRequest::Join(request, outcome, done) => {
                let joined = decide::join(&self.state, &request).map(|(joined, events)| {
                    self.record_for(&joined.host, events);
                    joined
                });
                let _ = outcome.send(joined);
                self.round.effects.reply(done, Reply::default());
            }
        }
    }

    /// Counts half a second of silence for nodes and clients. `watched` are the jobs that their
    /// clients have watched since the last tick.
    pub fn on_tick(&mut self, watched: &BTreeSet<JobId>) {
        let omitted = self.refusal_log.tick(self.state.now());
        self.record_each(omitted);
        // The nodes and jobs that do not fit in this round are still silent at the next tick.
        for node in self.node_sessions.tick(&self.state) {
            if !self.is_full() {
                self.record(None, decide::set_down_silent(&self.state, &node));
            }
        }
        self.tick_power();
        for attempt in self.idle_gpus.tick(&self.state, muster_core::sessions::TICK) {
            if !self.is_full() {
                let is_ready = |node: &str| self.node_sessions.is_ready(node);
                let events = self.idle_gpus.judge(&self.state, attempt, is_ready);
                self.record(None, events);
            }
        }
        for job in self.keep_alives.tick(&self.state, watched) {
            if !self.is_full() {
                self.record(None, decide::abandon(&self.state, job));
            }
        }
    }

    /// Runs the scheduler and ends the round. Returns the batch to propose, if any, under the id
    /// `id`, and the round's attachments and effects.
    pub fn finish(&mut self, id: BatchId) -> (Option<Batch>, LeaderRound) {
        if self.has_work() {
            self.schedule();
        }
        let mut round = std::mem::take(&mut self.round);
        let transactions = std::mem::take(&mut round.transactions);
        let batch = (round.must_propose || !transactions.is_empty()).then(|| {
            let after = self.state.last_batch();
            self.state.seal(id);
            Batch { id: Some(id), after, time_ms: self.state.now().0, transactions }
        });
        (batch, round)
    }

    pub(super) fn request_schedule(&mut self) {
        self.should_schedule = true;
        self.should_plan = true;
    }
}
