//! What a controller does for those who call it, whatever carries the calls.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use muster_core::access::{Act, permit, permit_command};
use muster_core::attendance::Directive;
use muster_core::decide::{Past, Recall};
use muster_core::quota::Room;
use muster_core::state::{PayloadNames, software};
use muster_core::view::redact_order;
use muster_proto::Address;
use muster_proto::tls::Signature;
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::{
    Caller, Command, ControllerStatus, Founded, Order, Payload, Refusal, Reply, Report, User,
    order, reply, report,
};
use muster_raft::{Log, Member, Runtime};
use muster_slurm::config::certificate_lifetime;
use muster_slurm::cost::Cost;
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::{AttachmentName, RequestId, Time, Uid};
use tokio::sync::{SetOnce, mpsc, oneshot};
use tokio::time::Instant;
use tracing::info;

use crate::answer::Failure;
use crate::audit::Auditing;
use crate::guard::{Panicked, contain};
use crate::leader::{Activity, Errand, FromNode, FromUser, Office, SessionId, Task};
use crate::past::LastMoment;
use crate::peers::Peers;
use crate::pool::Pool;
use crate::replica::{LAYOUT, Replica, View, lock};
use crate::site::{Call, Filtering, Verdict};
use crate::turnstile::Turnstile;
use crate::wakeups::Wakeups;
use crate::watchers::Watchers;
use crate::{names, recall};

/// How many of one user's commands, and of their reads, are served at once.
const COMMANDS_AT_ONCE: usize = 256;
const READS_AT_ONCE: usize = 1;
const RECALLS_AT_ONCE: usize = 2;
/// How often the history is read again for one command.
const RECALLS: u32 = 8;

/// What a controller needs of the world, besides its log and its shelf.
pub trait World: Send + Sync + 'static {
    type Runtime: Runtime;

    /// The wall clock. Intervals are measured by tokio's.
    fn now(&self) -> Time;
    fn secret(&self) -> [u8; 32];
    /// With this controller's key.
    fn sign(&self, statement: &[u8]) -> io::Result<Signature>;
    fn probe(&self, peer: &Member) -> impl Future<Output = Option<ControllerStatus>> + Send;
    /// Asks a peer to admit this controller.
    fn rejoin(&self, peer: &Member, me: &Member) -> impl Future<Output = ()> + Send;
    /// The controllers to ask while this one has no vote. Their ids mean nothing.
    fn seeds(&self) -> &[Member];
    /// A user as this host's name service has them now, with their groups. `None` if it has no such user.
    fn look_up(&self, uid: Uid) -> impl Future<Output = io::Result<Option<User>>> + Send;
    /// The program that sends mail if the configuration names none.
    fn mailer(&self) -> Option<&str>;
    /// Runs one of the site's programs, and gives what it printed if it succeeded. Dropping this ends it.
    fn run(&self, call: Call) -> impl Future<Output = io::Result<Vec<u8>>> + Send;
    /// How many reads may run at once.
    fn readers(&self) -> usize;
    /// As [`Runtime::blocking`], at low priority.
    fn background<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> BoxFuture<'static, io::Result<T>>;
    fn space(&self) -> Space;
    /// Told what each task of the leader's loop has cost, and then each round, with its bytes.
    fn note_task(&self, _task: &Task, _cost: Cost) {}
    fn note_round(&self, _cost: Cost, _bytes: usize) {}
}

/// What one controller's disk has left.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    /// Beyond the reserve, if it is known.
    pub free_bytes: Option<u64>,
    pub is_on_reserve: bool,
}

/// This controller does not lead, or stopped leading before it could answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unavailable;

/// Why a controller stopped.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Log(#[from] muster_raft::Error),
    #[error("cannot read what is stored: {0}")]
    Storage(Arc<io::Error>),
    #[error("the state at log entry {0} differs from that of the other controllers")]
    Diverged(u64),
    #[error("{0} met a bug that is no one job's")]
    Panicked(String),
}

pub struct Controller<W: World> {
    pub(crate) world: W,
    pub(crate) log: Log<W::Runtime>,
    pub(crate) replica: Replica,
    /// What this controller would record if it led an empty log.
    pub(crate) founded: Founded,
    /// Open while it leads.
    pub(crate) office: Mutex<Option<Office>>,
    pub(crate) peers: Mutex<Peers>,
    pub(crate) watchers: Mutex<Watchers>,
    /// When it last counted the silence of nodes, or else when it started.
    pub(crate) counted: Mutex<Instant>,
    pub(crate) failure: SetOnce<Error>,
    pub(crate) filtering: Filtering,
    pub(crate) auditing: Auditing,
    pub(crate) last_moment: LastMoment,
    pub(crate) activity: Activity,
    /// The last few commands whose events could not be applied. They are refused when they come again.
    pub(crate) failed_requests: Mutex<VecDeque<(Uid, Bytes)>>,
    pub(crate) wakeups: Wakeups,
    pub(crate) pool: Arc<Pool>,
    pub(crate) messages: Turnstile,
    commands: Turnstile,
    pub(crate) recalls: Turnstile,
    pub(crate) reads: Turnstile,
    pub(crate) followers: Turnstile,
    pub(crate) watches: Turnstile,
    sessions: AtomicU64,
}

impl<W: World> Controller<W> {
    /// `log` must feed `replica`. Nothing is served until the controller is [run](Self::run).
    pub fn new(world: W, log: Log<W::Runtime>, replica: Replica, founded: Founded) -> Arc<Self> {
        let pool = Pool::new(world.readers());
        Arc::new(Self {
            world,
            log,
            replica,
            founded,
            office: Mutex::default(),
            peers: Mutex::default(),
            watchers: Mutex::default(),
            counted: Instant::now().into(),
            failure: SetOnce::new(),
            filtering: Filtering::default(),
            auditing: Auditing::default(),
            last_moment: LastMoment::default(),
            commands: Turnstile::new(COMMANDS_AT_ONCE),
            activity: Activity::default(),
            failed_requests: Mutex::default(),
            wakeups: Wakeups::default(),
            messages: Turnstile::new(crate::relayed::BYTES_AT_ONCE),
            recalls: Turnstile::new(RECALLS_AT_ONCE),
            reads: Turnstile::new(READS_AT_ONCE).pooled(&pool),
            followers: Turnstile::new(READS_AT_ONCE).pooled(&pool),
            watches: Turnstile::lasting(READS_AT_ONCE),
            pool,
            sessions: AtomicU64::new(0),
        })
    }

    pub fn log(&self) -> &Log<W::Runtime> {
        &self.log
    }

    pub fn status(&self) -> ControllerStatus {
        let status = self.log.status();
        let role = match status.role {
            muster_raft::Role::Leader if status.quorum => Role::Leader,
            // Raft has a leader keep its title when it loses its quorum.
            muster_raft::Role::Leader | muster_raft::Role::Candidate => Role::Candidate,
            muster_raft::Role::Follower if status.admitted => Role::Follower,
            muster_raft::Role::Follower | muster_raft::Role::Learner => Role::Learner,
        };
        let (state, members) = (self.replica.state(), status.members.iter());
        let leaderless = self.log.unled_for().min(lock(&self.counted).elapsed());
        let Space { free_bytes, is_on_reserve } = self.world.space();
        ControllerStatus {
            free_bytes,
            is_on_reserve,
            stall: self.activity.stall(),
            set_aside: state.jobs_set_aside().map(|job| job.0).collect(),
            operator_uid: state.founded().map_or(0, |founded| founded.operator_uid),
            leaderless_ms: leaderless.as_millis() as u64,
            controllers: members.filter_map(Address::of_member).map(|it| it.to_string()).collect(),
            software: Some(software()),
            format: state.format(),
            nodes: state.config().nodes.len() as u32,
            layout: LAYOUT.into(),
            certificate_lifetime_s: certificate_lifetime(state.config()).as_secs(),
            name: status.me.name,
            role: role.into(),
            term: status.term,
            leader: status.leader.map(|leader| leader.name).unwrap_or_default(),
            applied: status.applied,
            disk_full: status.disk_full,
            erased_through: self.erased_through(),
            clock_ms: self.world.now().0,
            digests: self
                .replica
                .digests()
                .into_iter()
                .map(|(index, digest)| (index, digest.to_vec().into()))
                .collect(),
            ..ControllerStatus::default()
        }
    }

    /// What the disks of a quorum have left.
    pub(crate) fn room(&self) -> Room {
        lock(&self.peers).room(|| self.log.status().me.name, self.world.space())
    }

    pub async fn execute(&self, caller: Caller, command: Command) -> Result<Reply, Unavailable> {
        self.answer_command(caller, command, None).await
    }

    /// With a `refusal`, nothing is done, and the command need have only its id and its kind.
    pub(crate) async fn answer_command(
        &self,
        caller: Caller,
        mut command: Command,
        refusal: Option<Refusal>,
    ) -> Result<Reply, Unavailable> {
        let user = caller.user.clone().unwrap_or_default();
        let place = match self.commands.join(Uid(user.uid)) {
            Ok(place) => place,
            Err(refusal) => return Ok(refused(refusal)),
        };
        // Only with an open office is the state known to have the latest filter.
        let (meter, began, uid) = (self.office()?.meter, Instant::now(), user.uid);
        let (name, request) =
            (command.action.as_ref().map(names::of_command), command.request_id.clone());
        let has_failed = lock(&self.failed_requests).contains(&(Uid(uid), request.clone()));
        let verdict = match refusal.or(has_failed.then(|| Panicked.into())) {
            Some(refusal) => Err(refusal),
            None => self.screen(&caller, &user, &mut command).await?,
        };
        let reply = place.serve(self.decide(&caller, command, verdict)).await?;
        if let Some(name) = name {
            meter.served(name.slurm, uid, began.elapsed());
            trace(&caller, &request, name.own, &reply);
        }
        Ok(reply)
    }

    /// A command that was answered is not filtered again. Even a refusal goes by way of the leader's
    /// loop, which alone knows whether an earlier copy of the command is about to be committed.
    async fn screen(
        &self,
        caller: &Caller,
        user: &User,
        command: &mut Command,
    ) -> Result<Verdict, Unavailable> {
        let id = command.request_id[..].try_into().map(RequestId);
        let state = self.replica.state();
        let is_new = id.is_ok_and(|id| state.reply(Uid(user.uid), id).is_none());
        let Some(action) = command.action.as_mut().filter(|_| is_new) else {
            // The loop has the reply. If that has just expired, the command must not pass unfiltered.
            return Ok(Err(refuse(Code::Busy)));
        };
        if let Err(denied) = permit_command(&state, caller, action) {
            // Who may act is known only once the founding is committed.
            return state.founded().map(|_| Err(denied)).ok_or(Unavailable);
        }
        drop(state);
        match self.prepare(action).await {
            Ok(()) => Ok(self.filter(user, action).await),
            Err(failure) => self.refusal(failure).map(Err),
        }
    }

    pub(crate) fn refusal(&self, failure: Failure) -> Result<Refusal, Unavailable> {
        match failure {
            Failure::Refused(refusal) => Ok(refusal),
            Failure::Storage(error) if error.kind() == io::ErrorKind::Interrupted => {
                Err(Unavailable)
            }
            Failure::Storage(error) => Err(self.storage_failed(error)),
            Failure::Unavailable => Err(Unavailable),
        }
    }

    /// The history is read here, so that the leader's loop never waits for it. If the state has moved on
    /// from what was read, the refusal comes once that move is committed, and it is read again.
    async fn decide(
        &self,
        caller: &Caller,
        command: Command,
        verdict: Verdict,
    ) -> Result<Reply, Unavailable> {
        let (mut tries, user) = (1..=RECALLS, caller.user.clone().unwrap_or_default());
        loop {
            let recalled = async {
                if verdict.is_err() {
                    return Ok(Past::default());
                }
                let past = self.recall(&user, &command).await?;
                self.with_owners(&user, &command, past).await
            };
            let past = match recalled.await {
                Ok(past) => past,
                Err(failure) => return self.refusal(failure).map(refused),
            };
            let (answer, answered) = oneshot::channel();
            let request = FromUser {
                caller: caller.clone(),
                command: command.clone(),
                past,
                verdict: verdict.clone(),
                answer,
            };
            self.office()?.users.send(request).await.or(Err(Unavailable))?;
            let reply = answered.await.or(Err(Unavailable))?;
            if reply != refused(refuse(Code::Busy)) || tries.next().is_none() {
                return Ok(reply);
            }
        }
    }

    async fn recall(&self, user: &User, command: &Command) -> Result<Past, Failure> {
        let View { state, history, .. } = self.replica.view();
        let recall = contain(|| command.action.as_ref().map(|action| Recall::new(&state, action)));
        let recall = recall.map_err(Refusal::from)?;
        let Some(recall) = recall.filter(|recall| !recall.is_empty()) else {
            return Ok(Past::default());
        };
        // To find a user's attachments is too much work to do for just anyone.
        if recall.secrets.is_some() && permit(&state, user, Act::Erase, None).is_err() {
            return Ok(Past::default());
        }
        let place = self.recalls.join(Uid(user.uid))?;
        place.work::<W, _>(move || recall::read(&state, &history, recall)).await?
    }

    /// Runs the session of a node whose certificate was `admitted` then. The orders end when it does.
    pub async fn attend(
        self: Arc<Self>,
        node: String,
        admitted: Time,
        mut reports: impl Stream<Item = Report> + Send + Unpin + 'static,
    ) -> Result<BoxStream<'static, Order>, Unavailable> {
        let Some(report::Kind::Hello(hello)) = reports.next().await.and_then(|report| report.kind)
        else {
            return Err(Unavailable);
        };
        let Office { nodes, term, .. } = self.office()?;
        let session = SessionId(self.sessions.fetch_add(1, Ordering::Relaxed));
        let (orders, directives) = mpsc::unbounded_channel();
        nodes
            .send(FromNode::Hello { node: node.clone(), admitted, session, hello, orders })
            .await
            .or(Err(Unavailable))?;
        W::Runtime::spawn(async move {
            // A kind of report that this build does not know is passed over.
            let mut reports = reports
                .filter_map(|report| std::future::ready(report.kind))
                .map(Some)
                .chain(stream::iter([None]));
            while let Some(report) = reports.next().await {
                if nodes
                    .send(FromNode::Report { node: node.clone(), session, report })
                    .await
                    .is_err()
                {
                    break;
                }
            }
        });
        let orders =
            stream::unfold((self, directives), move |(controller, mut directives)| async move {
                let kind = controller.complete(directives.recv().await?).await.ok()?;
                Some((Order { term, kind: Some(kind) }, (controller, directives)))
            });
        Ok(orders.boxed())
    }

    /// A launch that has been overtaken by its job's end and erasure ends the session, to be put right
    /// by the next.
    async fn complete(&self, mut directive: Directive) -> Result<order::Kind, Unavailable> {
        redact_order(&self.replica.state(), &mut directive.order);
        if let (order::Kind::Launch(launch), Some(names)) =
            (&mut directive.order, directive.payload)
        {
            let parts = self.parts(names).await.map_err(|error| self.storage_failed(error))?;
            if parts.contains(&None) {
                return Err(Unavailable);
            }
            launch.payload = Some(assemble(parts).map_err(|error| self.storage_failed(error))?);
        }
        Ok(directive.order)
    }

    pub(crate) async fn parts(&self, names: PayloadNames) -> io::Result<[Option<Bytes>; 3]> {
        let [script, environment, invocation] = names.all().map(|name| self.attachment(name));
        futures_util::try_join!(script, environment, invocation).map(Into::into)
    }

    /// `None` if it has been erased.
    pub(crate) async fn attachment(&self, name: AttachmentName) -> io::Result<Option<Bytes>> {
        let history = self.replica.view().history;
        let custody = W::Runtime::blocking(move || history.custody(name)).await??;
        match custody.carrier() {
            Some(index) => self.log.attachment(index, &name.0).await,
            None if custody.erased.is_some() => Ok(None),
            None => Err(io::Error::other("an attachment is not indexed")),
        }
    }

    /// Has the leader's loop do something, and waits until that is committed.
    pub(crate) async fn errand(
        &self,
        errand: impl FnOnce(oneshot::Sender<Reply>) -> Errand,
    ) -> Result<(), Unavailable> {
        let (done, committed) = oneshot::channel();
        self.office()?.errands.send(errand(done)).await.or(Err(Unavailable))?;
        committed.await.map(drop).or(Err(Unavailable))
    }

    /// A controller that cannot read its own files leaves the work to the others, unless it only lacks room.
    pub(crate) fn storage_failed(&self, error: io::Error) -> Unavailable {
        if !matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            let _ = self.failure.set(Error::Storage(Arc::new(error)));
        }
        Unavailable
    }

    pub(crate) fn office(&self) -> Result<Office, Unavailable> {
        lock(&self.office).clone().ok_or(Unavailable)
    }
}

fn trace(caller: &Caller, request: &[u8], call: &str, reply: &Reply) {
    let (job, refused) = match &reply.result {
        Some(reply::Result::Submitted(submitted)) => (Some(submitted.job), None),
        Some(reply::Result::Refused(refusal)) => (None, Some(refusal.code().as_str_name())),
        _ => (None, None),
    };
    let (uid, host) = (caller.user.as_ref().map(|user| user.uid), &caller.host);
    let request = &request[..request.len().min(size_of::<RequestId>())];
    info!(request = %hex::encode(request), uid, %host, job, refused, "{call}");
}

pub(crate) fn refused(refusal: Refusal) -> Reply {
    Reply { result: Some(reply::Result::Refused(refusal)) }
}

pub(crate) fn assemble(parts: [Option<Bytes>; 3]) -> io::Result<Payload> {
    Ok(crate::payload::join(parts)?)
}
