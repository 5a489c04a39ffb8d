//! An agent's link to the controllers: it finds the leader by probing, and retries calls until one answers.
//!
//! The simulator runs this file as it is, so it must stay deterministic. It uses only tokio's clock, its
//! `select!`s are biased, and all I/O and randomness come from the [`LinkTransport`].

pub(crate) mod choice;
pub(crate) mod controllers;
mod disk_space;
mod encoded;
mod grpc;
pub(crate) mod renewal;
mod watched;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use choice::{KnownLeader, PROBE_TIMEOUT};
pub use controllers::ControllerStub;
pub use grpc::{GrpcTransport, is_broken};
use muster_proto::v1::ControllerStatus;
use tokio::select;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use self::choice::{
    LEADER_CHECK_INTERVAL, LeaderChoice, OTHERS_CHECK_INTERVAL, RETRY_PAUSE, SLOW_CALL,
    probe_interval_factor, stagger,
};
use self::watched::WatchedValue;

/// How long a call goes on without a leader before it fails.
const LEADERLESS_LIMIT: Duration = Duration::from_secs(2);

/// How soon a healthy leader answers a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallPace {
    Prompt,
    /// The leader holds the call until something happens, so silence starts no search for another leader.
    Held,
}

/// Who answered a probe, as the link judges once it has taken the answer into account.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProbeSender {
    /// `was_prompt` says that the answer came soon enough for its clock reading to be used.
    Leader {
        was_prompt: bool,
    },
    /// A controller other than the known leader.
    Other,
    NoLeaderKnown,
}

/// How a [`ControllerLink`] reaches the controllers, and where it gets its uptime and randomness.
pub trait LinkTransport: Sized + Send + Sync {
    /// A handle on one controller.
    type Connection: Send + Sync;
    /// What the caller of [`ControllerLink::call`] sends its request with.
    type Stub;
    type Error;

    /// Returns `None` once the controller has left the cluster.
    fn connection(&self, index: usize) -> Option<Self::Connection>;

    fn index_of(connection: &Self::Connection) -> usize;

    fn stub_for_users(connection: &Self::Connection) -> Self::Stub;

    /// Returns `None` if the probe fails. The link applies the timeout.
    fn probe(
        &self,
        connection: &Self::Connection,
        health: bool,
    ) -> impl Future<Output = Option<ControllerStatus>> + Send;

    /// Runs after every probe, answered or not, and may complete the status that the link returns.
    fn on_probed(
        link: &Arc<ControllerLink<Self>>,
        connection: &Self::Connection,
        status: &mut ControllerStatus,
        sender: ProbeSender,
    );

    /// Whether a call failed for lack of a leader or a connection, and so is to be sent again.
    fn is_broken(error: &Self::Error) -> bool;

    /// The error of a call that no leader has answered in time.
    fn no_leader_error(&self) -> Self::Error;

    /// Whether a controller has refused this host's certificate.
    fn is_revoked(&self) -> bool;

    fn uptime(&self) -> Duration;

    /// Returns a random duration from zero to `span`.
    fn random_part_of(&self, span: Duration) -> Duration;
}

/// Tracks which controller leads, and sends calls to it.
///
/// Its inputs are the answers to probes and the failures that callers report. After [`new`](Self::new),
/// spawn [`keep_probing`](Self::keep_probing) for each controller; [`start`](Self::start) does both for gRPC.
/// A single request then goes through [`call`](Self::call). A session takes the [`leader`](Self::leader) and
/// lasts [`until_replaced`](Self::until_replaced); if it breaks first, call [`failed`](Self::failed) and
/// [`stagger`](Self::stagger).
pub struct ControllerLink<T = GrpcTransport> {
    transport: T,
    choice: WatchedValue<LeaderChoice>,
    /// The uptime at which `choice` last lost its leader.
    lost_leader_at: WatchedValue<Option<Duration>>,
    /// How many [`LeaderSearch`]es are open on behalf of a call, and how many for the node's own needs.
    /// All nodes search at once for their own needs, so those searches are slower in a large cluster.
    call_searches: WatchedValue<usize>,
    node_searches: WatchedValue<usize>,
    /// The size of the cluster, from the leader's last prompt answer.
    node_count: AtomicU32,
}

impl<T: LinkTransport> ControllerLink<T> {
    pub fn new(transport: T) -> Arc<Self> {
        Arc::new(Self {
            transport,
            choice: WatchedValue::default(),
            lost_leader_at: WatchedValue::default(),
            call_searches: WatchedValue::default(),
            node_searches: WatchedValue::default(),
            node_count: AtomicU32::new(0),
        })
    }

    pub fn transport(&self) -> &T {
        &self.transport
    }

    /// Returns the leader, as soon as one is known.
    pub async fn leader(&self) -> (KnownLeader, T::Connection) {
        self.find_leader(&self.node_searches).await
    }

    async fn find_leader(&self, searches: &WatchedValue<usize>) -> (KnownLeader, T::Connection) {
        let mut search = None;
        loop {
            let change = self.choice.next_change();
            if let Some(leader) = self.choice.get().leader() {
                match self.transport.connection(leader.index) {
                    Some(connection) => return (leader, connection),
                    None => self.failed(leader),
                }
            }
            search.get_or_insert_with(|| LeaderSearch::begin(searches));
            change.await;
        }
    }

    pub fn has_leader(&self) -> bool {
        self.choice.get().leader().is_some()
    }

    /// Returns an uptime, or `None` if this agent has never lost a leader.
    pub fn lost_leader_at(&self) -> Option<Duration> {
        self.lost_leader_at.get()
    }

    /// Pauses between two sessions, for a random time that grows with the cluster.
    pub async fn stagger(&self) {
        let span = stagger(self.node_count.load(Relaxed));
        sleep(RETRY_PAUSE + self.transport.random_part_of(span)).await;
    }

    /// Reports that a call to `leader` has broken. No call goes there until a probe finds it leading again.
    pub fn failed(&self, leader: KnownLeader) {
        self.update_choice(|choice| choice.failed(leader));
    }

    /// Sends a call to whichever controller leads, and repeats it until a leader answers.
    pub async fn call<R, F>(
        &self,
        pace: CallPace,
        send: impl Fn(T::Stub) -> F,
    ) -> Result<(KnownLeader, R), T::Error>
    where
        F: Future<Output = Result<R, T::Error>>,
    {
        self.call_on(pace, move |connection| send(T::stub_for_users(&connection))).await
    }

    /// Like [`call`](Self::call), but `send` gets the leader's whole connection.
    pub async fn call_on<R, F>(
        &self,
        pace: CallPace,
        send: impl Fn(T::Connection) -> F,
    ) -> Result<(KnownLeader, R), T::Error>
    where
        F: Future<Output = Result<R, T::Error>>,
    {
        let deadline = Instant::now() + LEADERLESS_LIMIT;
        while Instant::now() < deadline {
            let found = timeout_at(deadline, self.find_leader(&self.call_searches)).await;
            let Ok((leader, connection)) = found else { break };
            let call = send(connection);
            match self.wait_on(leader, deadline, self.paced(pace, call)).await {
                Some(Err(error)) if T::is_broken(&error) => {
                    self.failed(leader);
                    sleep(RETRY_PAUSE).await;
                }
                Some(answer) => return Ok((leader, answer?)),
                None => {}
            }
        }
        Err(self.transport.no_leader_error())
    }

    /// Returns once a leader of a later term is known.
    pub async fn until_replaced(&self, leader: KnownLeader) {
        self.choice.until(|choice| choice.has_replaced(leader)).await;
    }

    /// Returns `None` if `leader` is replaced before `answer` comes, or if no leader is known after
    /// `deadline`. A slow leader that still answers probes is waited for.
    async fn wait_on<R>(
        &self,
        leader: KnownLeader,
        deadline: Instant,
        answer: impl Future<Output = R>,
    ) -> Option<R> {
        let leaderless = async {
            sleep_until(deadline).await;
            self.choice.until(|choice| choice.leader().is_none()).await;
        };
        select! {
            biased;
            answer = answer => Some(answer),
            () = self.until_replaced(leader) => None,
            () = leaderless => None,
        }
    }

    async fn paced<R>(&self, pace: CallPace, answer: impl Future<Output = R>) -> R {
        match pace {
            CallPace::Prompt => searching_if_slow(&self.call_searches, answer).await,
            CallPace::Held => answer.await,
        }
    }

    /// Probes one controller until it leaves the cluster. Each controller has its own loop, so that a
    /// frozen controller does not delay the probes of the others.
    pub async fn keep_probing(self: Arc<Self>, connection: T::Connection) {
        let index = T::index_of(&connection);
        let leads = || self.choice.get().leader().is_some_and(|leader| leader.index == index);
        while self.transport.connection(index).is_some() {
            if leads() {
                searching_if_slow(&self.node_searches, self.probe(&connection, false)).await;
            } else {
                self.probe(&connection, false).await;
            }
            sleep(if self.transport.is_revoked() { OTHERS_CHECK_INTERVAL } else { RETRY_PAUSE })
                .await;
            let factor = probe_interval_factor(self.node_count.load(Relaxed));
            let rest = if leads() {
                LEADER_CHECK_INTERVAL * factor
            } else {
                // A failover puts all nodes in step. If they stayed so, a controller that comes back
                // would meet all their handshakes at once.
                let spread = OTHERS_CHECK_INTERVAL * (factor - 1);
                OTHERS_CHECK_INTERVAL + spread / 2 + self.transport.random_part_of(spread)
            };
            let node_searches = async {
                sleep(RETRY_PAUSE * (factor - 1)).await;
                self.node_searches.until(|count| count > 0).await;
            };
            select! {
                biased;
                () = self.call_searches.until(|count| count > 0) => {}
                () = node_searches => {}
                () = sleep(rest) => {}
            }
        }
    }

    /// Probes a controller once, and updates the choice of leader. Without an answer, the role in the
    /// status is `Unreachable`.
    pub async fn probe(
        self: &Arc<Self>,
        connection: &T::Connection,
        health: bool,
    ) -> ControllerStatus {
        let index = T::index_of(connection);
        let asked = Instant::now();
        let answer = timeout(PROBE_TIMEOUT, self.transport.probe(connection, health)).await;
        let mut status = answer.ok().flatten().unwrap_or_default();
        self.update_choice(|choice| choice.probed(index, &status));
        let sender = match self.choice.get().leader() {
            Some(leader) if leader == (KnownLeader { index, term: status.term }) => {
                ProbeSender::Leader { was_prompt: asked.elapsed() < SLOW_CALL }
            }
            Some(_) => ProbeSender::Other,
            None => ProbeSender::NoLeaderKnown,
        };
        if matches!(sender, ProbeSender::Leader { was_prompt: true }) {
            self.node_count.store(status.nodes, Relaxed);
        }
        T::on_probed(self, connection, &mut status, sender);
        status
    }

    fn update_choice(&self, change: impl FnOnce(&mut LeaderChoice)) {
        self.choice.update(|choice| {
            let had_leader = choice.leader().is_some();
            change(choice);
            if had_leader && choice.leader().is_none() {
                self.lost_leader_at.update(|lost_at| *lost_at = Some(self.transport.uptime()));
            }
        });
    }
}

async fn searching_if_slow<R>(
    searches: &WatchedValue<usize>,
    answer: impl Future<Output = R>,
) -> R {
    let search = async {
        sleep(SLOW_CALL).await;
        let _search = LeaderSearch::begin(searches);
        std::future::pending::<Infallible>().await
    };
    select! {
        biased;
        answer = answer => answer,
        never = search => match never {},
    }
}

/// While any of these exists, the controllers are probed with only a short pause.
struct LeaderSearch<'a>(&'a WatchedValue<usize>);

impl<'a> LeaderSearch<'a> {
    fn begin(searches: &'a WatchedValue<usize>) -> Self {
        searches.update(|count| *count += 1);
        Self(searches)
    }
}

impl Drop for LeaderSearch<'_> {
    fn drop(&mut self) {
        self.0.update(|count| *count -= 1);
    }
}
