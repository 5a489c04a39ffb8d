//! The leader's thinking, without I/O. Inputs are decided against a state that includes all that has
//! been proposed; what they lead to is gathered in a [`Round`] and shown to nobody until it is committed.

use std::collections::{BTreeMap, BTreeSet};

use muster_core::attendance::{Attendance, Directive, Keepers, heartbeat_interval, site};
use muster_core::decide::{self};
use muster_core::mail;
use muster_core::policy::priority::FairShares;
use muster_core::quota::{Logged, Room};
use muster_core::schedule::{Forecasts, Pass, Plan, bears_on_schedule, next_review};
use muster_core::state::State;
use muster_core::view::Outlook;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    Batch, BatchId, Ended, Event, Founded, Hello, NodeChanged, NodeRegistered, Reply, Request,
    Transaction, Vitals, Welcome, order, report,
};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::{Attempt, JobId, Time, Unit};
use tokio::sync::mpsc;

use super::Errand;
use super::notes::{Note, Notes};
use super::round::Round;
use super::vault::Vault;
use crate::meter::Meter;
use crate::service::refused;

const MOST_UNSHARED: usize = 20_000;

/// Where a session's orders go. The session lasts until one side drops its end.
pub type Orders = mpsc::UnboundedSender<Directive>;

/// Tells a node's sessions apart, so that what trickles in from a replaced one is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId(pub u64);

struct Session {
    id: SessionId,
    /// The name in the agent's certificate.
    host: String,
    orders: Orders,
    /// What the agent learnt when the session began. If that changes, the session ends.
    welcome: Welcome,
}

pub struct Desk {
    pub(super) state: State,
    pub(super) attendance: Attendance,
    keepers: Keepers,
    sessions: BTreeMap<String, Session>,
    pub(super) vault: Vault,
    pub(super) notes: Notes,
    pub(super) logged: Logged,
    pub(super) room: Room,
    pub(super) round: Round,
    /// Whether a job might start that could not at the last pass.
    pub(super) should_schedule: bool,
    /// One that has paused, and started nothing.
    pub(super) pass: Option<Pass>,
    /// Whether the last round's commands left the scheduler no room.
    pub(super) is_schedule_overdue: bool,
    /// Whether anything has changed since the last plan was begun.
    pub(super) should_plan: bool,
    /// One whose starts have yet to be tried.
    pub(super) plan: Option<Plan>,
    forecasts: Forecasts,
    review: Time,
    /// Since the last review or change to the accounts.
    pub(super) fair_shares: FairShares,
    /// Transactions since the state was last shared.
    unshared: usize,
    /// Whether this host can send mail without a `MailProg`.
    has_mailer: bool,
    pub meter: Meter,
}

impl Desk {
    /// The first round is always proposed: once it is committed, `state` is known to have been the latest.
    pub fn new(state: State, founded: &Founded, now: Time, has_mailer: bool) -> Self {
        let mut desk = Self {
            state,
            attendance: Attendance::default(),
            keepers: Keepers::default(),
            sessions: BTreeMap::new(),
            vault: Vault::default(),
            notes: Notes::default(),
            round: Round::default(),
            logged: Logged::default(),
            room: Room::default(),
            should_schedule: true,
            pass: None,
            is_schedule_overdue: false,
            should_plan: false,
            plan: None,
            forecasts: Forecasts::default(),
            review: now,
            fair_shares: FairShares::default(),
            unshared: 0,
            has_mailer,
            meter: Meter::new(now),
        };
        desk.attendance.expect(&desk.state);
        desk.begin(now);
        desk.round.must_propose = true;
        if desk.state.founded().is_none() {
            desk.record(None, vec![Kind::Founded(founded.clone())]);
        }
        desk
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn outlook(&self) -> Outlook {
        Outlook { presence: self.attendance.presence().clone(), forecasts: self.forecasts.clone() }
    }

    pub fn wants_plan(&self) -> bool {
        self.should_plan && (!self.should_schedule || self.pass.is_some()) && !self.room.is_full()
    }

    /// The work of making a plan, which may take long and needs nothing more of the desk.
    pub fn planning(&mut self) -> impl FnOnce() -> Plan + use<> {
        self.should_plan = false;
        let (state, nodes) = (self.state.clone(), self.state.config().nodes.iter());
        let unready = nodes.map(|node| &node.name).filter(|node| !self.attendance.is_ready(node));
        let unready: BTreeSet<_> = unready.cloned().collect();
        move || Plan::new(&state, |node| !unready.contains(node), None)
    }

    pub fn follow(&mut self, plan: Plan) {
        self.forecasts = plan.forecasts.clone();
        (self.plan, self.should_schedule) = (Some(plan), true);
    }

    pub fn is_full(&self) -> bool {
        self.round.is_full()
    }

    /// Whether the next round has something to do without any input.
    pub fn has_work(&self) -> bool {
        self.should_schedule || self.pass.is_some()
    }

    pub fn set_room(&mut self, room: Room) {
        if self.room.is_full() && !room.is_full() {
            self.stir();
        }
        self.room = room;
    }

    /// Swaps the state for the committed one if they are the same, so that one copy is in memory.
    pub fn share(&mut self, committed: State) {
        if committed.last_batch() == self.state.last_batch() {
            (self.state, self.unshared) = (committed, 0);
        }
    }

    /// Whether so much is in memory twice that it is worth letting the rounds in flight finish, to share it.
    pub fn is_wasteful(&self) -> bool {
        self.unshared > MOST_UNSHARED
    }

    /// When a round should begin, even with no input.
    pub fn next_deadline(&self) -> Time {
        self.state.next_deadline().map_or(self.review, |deadline| deadline.min(self.review))
    }

    pub fn begin(&mut self, now: Time) {
        let is_review = std::mem::replace(&mut self.review, next_review(now)) <= now;
        if is_review && self.state.has_queue() {
            self.stir();
        }
        if self.state.next_deadline().is_some_and(|deadline| deadline <= now) {
            // A begin time passes for readers too only once the log's time has passed it.
            self.round.must_propose = true;
            self.stir();
        }
        self.state.advance(now);
        if is_review {
            self.fair_shares = FairShares::default();
            self.logged.forget_forgiven(&self.state);
            self.record(None, decide::overspent(&self.state));
        }
    }

    pub fn hello(&mut self, host: &str, session: SessionId, hello: Hello, orders: Orders) {
        let node = &self.state.node_of_host(host).to_owned();
        self.close(node);
        let ended: Vec<_> =
            hello.ended.iter().filter_map(|ended| self.decide_end(node, ended.clone())).collect();
        self.record_for(node, decide::register(&self.state, host, &hello));

        let welcome = welcome(&self.state, node);
        let session = Session { id: session, host: host.into(), orders, welcome: welcome.clone() };
        self.sessions.insert(node.to_owned(), session);
        self.send(node, [order::Kind::Welcome(welcome).into()]);
        let repairs =
            self.attendance.open(&self.state, node, hello.running.into_iter().map(Unit::from));
        for (other, lease) in self.attendance.renew_unwitnessed(&self.state, node) {
            self.send(&other, [lease]);
        }
        self.hear(node, hello.vitals);
        let forgets: Vec<_> =
            ended.into_iter().filter_map(|unit| self.attendance.forget(node, unit)).collect();
        self.send(node, forgets.into_iter().chain(repairs));
        self.welcome_back(node);
    }

    /// `None` is the end of the session.
    pub fn report(&mut self, host: &str, session: SessionId, report: Option<report::Kind>) {
        let node = &self.state.node_of_host(host).to_owned();
        if self.sessions.get(node).is_none_or(|current| current.id != session) {
            return;
        }
        let was_ready = self.attendance.is_ready(node);
        match report {
            Some(report::Kind::Heartbeat(vitals)) => self.hear(node, Some(vitals)),
            Some(report::Kind::Ended(ended)) => {
                self.attendance.hear(&self.state, node, None);
                let forget = ended.unit.and_then(|unit| self.attendance.forget(node, unit.into()));
                self.decide_end(node, ended);
                self.send(node, forget);
            }
            Some(report::Kind::Trouble(reason)) => {
                self.record_for(node, decide::trouble(&self.state, node, reason))
            }
            Some(report::Kind::Frozen(frozen)) => {
                self.record_for(node, decide::thawed(&self.state, node, frozen))
            }
            Some(report::Kind::Hello(_)) | None => self.close(node),
        }
        if !was_ready {
            self.welcome_back(node);
        }
    }

    pub fn run(&mut self, errand: Errand) {
        match errand {
            Errand::Mailed(handled) => self.record(None, mail::handled(&self.state, handled)),
            Errand::Denied(caller, call) => {
                let reply = refused(refuse(Code::AccessDenied));
                let note = self.notes.answered(caller, None, call, &reply, &self.room);
                self.note(note);
            }
            Errand::Read(caller, read, done) => {
                self.note([(Origin::Caller(caller), Kind::PayloadRead(read))]);
                self.round.effects.reply(done, Reply::default());
            }
            Errand::Expire(mut names, retention, cutoff, done) => {
                names.retain(|name| !self.vault.was_handed_in_after(name, cutoff));
                self.record(None, decide::expire(&self.state, &names, retention, cutoff));
                self.round.effects.reply(done, Reply::default());
            }
            Errand::Join(request, outcome, done) => {
                let joined = decide::join(&self.state, &request).map(|(joined, events)| {
                    self.record_for(&joined.host, events);
                    joined
                });
                let _ = outcome.send(joined);
                self.round.effects.reply(done, Reply::default());
            }
        }
    }

    /// `watched` are the jobs that their owners have asked after since the last tick.
    pub fn tick(&mut self, watched: &BTreeSet<JobId>) {
        let omitted = self.notes.tick(self.state.now());
        self.note(omitted);
        // Those that do not fit in this round are still silent at the next tick.
        for node in self.attendance.tick(&self.state) {
            if !self.is_full() {
                self.record(None, decide::silence(&self.state, &node));
            }
        }
        for job in self.keepers.tick(&self.state, watched) {
            if !self.is_full() {
                self.record(None, decide::abandon(&self.state, job));
            }
        }
    }

    /// Starts what can start, and ends the round. The batch, if there is one, takes the id `id`.
    pub fn finish(&mut self, id: BatchId) -> (Option<Batch>, Round) {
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

    fn decide_end(&mut self, node: &str, ended: Ended) -> Option<Unit> {
        let unit = ended.unit?.into();
        self.record_for(
            node,
            decide::ended(&self.state, node, unit, ended.outcome.unwrap_or_default()),
        );
        Some(unit)
    }

    fn hear(&mut self, node: &str, vitals: Option<Vitals>) {
        self.attendance.hear(&self.state, node, vitals);
        let lease = vitals.and_then(|vitals| self.attendance.renew(&self.state, node, vitals));
        self.send(node, lease);
    }

    fn welcome_back(&mut self, node: &str) {
        if self.attendance.is_ready(node) {
            self.record_for(node, decide::restore(&self.state, node));
            self.stir();
        }
    }

    fn close(&mut self, node: &str) {
        self.sessions.remove(node);
        self.attendance.close(node);
    }

    fn close_host(&mut self, host: &str) {
        let node = self.state.node_of_host(host).to_owned();
        if self.sessions.get(&node).is_none_or(|session| session.host == host) {
            self.close(&node);
        }
    }

    fn send(&mut self, node: &str, directives: impl IntoIterator<Item = Directive>) {
        if let Some(Session { orders, .. }) = self.sessions.get(node) {
            directives
                .into_iter()
                .for_each(|directive| self.round.effects.order(orders, directive));
        }
    }

    pub(super) fn note(&mut self, notes: impl IntoIterator<Item = Note>) {
        notes.into_iter().for_each(|(origin, event)| self.record(Some(origin), vec![event]));
    }

    fn record_for(&mut self, node: &str, events: Vec<Kind>) {
        self.record(Some(Origin::Node(node.to_owned())), events);
    }

    /// Applies events, adds them to the round, and orders what they call for. A request is recorded even
    /// if it led to none, so that a late copy of it leads to none either.
    pub(super) fn record(&mut self, origin: Option<Origin>, events: Vec<Kind>) {
        let events = events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
        let mut transaction = Transaction { origin, events };
        decide::fit(&self.state, &mut transaction);
        match &mut transaction.origin {
            Some(
                Origin::Request(Request { caller: Some(caller), .. }) | Origin::Caller(caller),
            ) => caller.user.iter_mut().for_each(|user| user.groups.clear()),
            _ if transaction.events.is_empty() => return,
            _ => {}
        }
        let ended = self.state.transact(&transaction);
        let ended = ended.expect("a decision fits the state that it was made on");
        self.meter.count(&transaction.events, &ended);
        let may_mail = self.has_mailer || !self.state.config().mail_program.is_empty();
        let mail = may_mail.then(|| mail::called_for(&self.state, &transaction.events, &ended));
        let mut changed = BTreeSet::new();
        for event in transaction.events.iter().filter_map(|event| event.kind.as_ref()) {
            match event {
                Kind::JobSubmitted(it) if self.state.is_behind_its_like(JobId(it.job)) => {
                    self.should_plan = true
                }
                _ if bears_on_schedule(event) => self.stir(),
                _ => {}
            }
            for (node, unit) in concerned(&self.state, event) {
                let directives = self.attendance.reconcile(&self.state, &node, unit);
                self.send(&node, directives);
            }
            match event {
                Kind::Configured(_) | Kind::FormatRaised(_) => {
                    self.reconfigure();
                    changed.extend(self.state.config().nodes.iter().map(|node| node.name.clone()));
                }
                Kind::NodeRegistered(NodeRegistered { node, .. })
                | Kind::NodeChanged(NodeChanged { node, .. }) => _ = changed.insert(node.clone()),
                Kind::DirectoryEdited(_) => (self.fair_shares, self.pass) = Default::default(),
                Kind::HostRevoked(revoked) => self.close_host(&revoked.host),
                Kind::Erased(erased) => self.vault.forget(&erased.attachments),
                _ => {}
            }
        }
        self.round.add(transaction);
        self.unshared += 1;
        // In the same batch, so that no failover can come between an event and its mail.
        self.record(None, mail.unwrap_or_default());
        self.record(None, changed.iter().flat_map(|it| decide::fitness(&self.state, it)).collect());
    }

    fn reconfigure(&mut self) {
        self.pass = None;
        self.attendance.expect(&self.state);
        let outdated = self.sessions.extract_if(.., |node, session| {
            self.state.node_of_host(&session.host) != node
                || session.welcome != welcome(&self.state, node)
        });
        outdated.for_each(|(node, _)| self.attendance.close(&node));
    }

    fn stir(&mut self) {
        (self.should_schedule, self.should_plan) = (true, true);
    }
}

fn welcome(state: &State, node: &str) -> Welcome {
    let heartbeat_interval_ms = heartbeat_interval(state.config()).as_millis() as u32;
    Welcome { heartbeat_interval_ms, site: Some(site(state, node)), grants_leases: true }
}

/// The nodes that may need orders after an event, each with the one unit that is concerned, if it is one.
fn concerned(state: &State, event: &Kind) -> Vec<(String, Option<Unit>)> {
    let unit = match event {
        Kind::NodeChanged(changed) => return vec![(changed.node.clone(), None)],
        Kind::JobStarted(started) => started.attempt.map(|attempt| Attempt::from(attempt).into()),
        Kind::JobSuspended(it) => it.attempt.map(|attempt| Attempt::from(attempt).into()),
        Kind::JobThawed(it) => it.attempt.map(|attempt| Attempt::from(attempt).into()),
        Kind::JobUpdated(updated) => state.job(JobId(updated.job)).map(|job| job.attempt.into()),
        Kind::StepStarted(started) => started.unit.map(Unit::from),
        Kind::Signalled(signalled) => signalled.unit.map(Unit::from),
        Kind::Stopping(stopping) => stopping.unit.map(Unit::from),
        _ => None,
    };
    let units = match unit {
        Some(Unit { attempt, step: None }) => state.live_units(attempt).collect(),
        step => Vec::from_iter(step.and_then(|step| state.live(step))),
    };
    units
        .into_iter()
        .flat_map(|live| {
            live.nodes().into_iter().map(move |node| (node.to_owned(), Some(live.unit)))
        })
        .collect()
}
