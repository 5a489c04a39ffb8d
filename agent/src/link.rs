//! Warm connections to the controllers, and the probes that find the leader among them.

use std::convert::Infallible;
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use muster_proto::Address;
use muster_proto::tls::{self, Credentials};
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::{ControllerStatus, ProbeRequest, Vitals};
use tokio::select;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::{Code, Status};

pub use crate::controllers::Client;
use crate::controllers::{Controller, Controllers};
use crate::leader::{
    Choice, LEADER_CHECK_INTERVAL, Leader, OTHERS_CHECK_INTERVAL, PATIENCE, PAUSE, PROBE_TIMEOUT,
    restraint, stagger,
};
use crate::machine;
use crate::room::Room;

/// How long a call goes on without a leader before the client is told.
const LEADERLESS_LIMIT: Duration = Duration::from_secs(2);

/// How soon a healthy leader answers a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    Prompt,
    /// It waits for something to happen, so its silence is no reason to look for another leader.
    Held,
}

/// What the leader last said that concerns this host.
#[derive(Clone, Default)]
pub struct News {
    pub clock_ahead_ms: i64,
    /// The user that the controllers run as.
    pub operator_uid: u32,
    pub certificate_lifetime: Option<Duration>,
    nodes: u32,
    /// Why a controller has shut this host out.
    revoked: Option<String>,
}

pub struct Link {
    credentials: Credentials,
    controllers: watch::Sender<Controllers>,
    choice: watch::Sender<Choice>,
    /// The uptime at which `choice` last lost its leader.
    lost_leader_at: watch::Sender<Option<Duration>>,
    room: watch::Sender<Room>,
    news: watch::Sender<News>,
    /// How many calls want the controllers probed without rest.
    searchers: watch::Sender<usize>,
}

impl Link {
    pub fn start(credentials: &Credentials) -> anyhow::Result<Arc<Self>> {
        let addresses = credentials.folder().controllers()?;
        anyhow::ensure!(!addresses.is_empty(), "no controller is named");
        let link = Arc::new(Self {
            credentials: credentials.clone(),
            controllers: watch::Sender::default(),
            choice: watch::Sender::default(),
            lost_leader_at: watch::Sender::default(),
            room: watch::Sender::default(),
            news: watch::Sender::default(),
            searchers: watch::Sender::default(),
        });
        link.meet(&addresses)?;
        Ok(link)
    }

    fn meet(self: &Arc<Self>, addresses: &[Address]) -> Result<(), tls::Error> {
        let mut added = Ok(Vec::new());
        self.controllers.send_modify(|known| added = known.add(addresses, &self.credentials));
        added?.into_iter().for_each(|it| drop(tokio::spawn(self.clone().keep_probing(it))));
        Ok(())
    }

    pub fn addresses(&self) -> Vec<Address> {
        self.everyone().iter().map(|it| it.address.clone()).collect()
    }

    pub fn everyone(&self) -> Vec<Arc<Controller>> {
        self.controllers.borrow().all.clone()
    }

    pub fn news(&self) -> News {
        self.news.borrow().clone()
    }

    pub fn vitals(&self) -> Vitals {
        Vitals {
            clock_ahead_ms: self.news.borrow().clock_ahead_ms,
            certificate_expires_ms: self.credentials.expires_ms(),
            ..machine::vitals()
        }
    }

    pub async fn statuses(self: &Arc<Self>) -> Vec<ControllerStatus> {
        join_all(self.everyone().iter().map(|controller| self.probe(controller, true))).await
    }

    /// The leader, as soon as there is one.
    pub async fn leader(&self) -> (Leader, Arc<Controller>) {
        let mut choice = self.choice.subscribe();
        let mut search = None;
        loop {
            let chosen = choice.borrow_and_update().leader();
            if let Some(leader) = chosen {
                let controller = self.controllers.borrow().get(leader.index);
                match controller {
                    Some(controller) => return (leader, controller),
                    None => self.failed(leader),
                }
            }
            search.get_or_insert_with(|| Search::begin(self));
            let _ = choice.changed().await;
        }
    }

    pub fn has_leader(&self) -> bool {
        self.choice.borrow().leader().is_some()
    }

    /// The newest format that the leader's software knows. `None` without a leader.
    pub fn leaders_format(&self) -> Option<u32> {
        let leader = self.choice.borrow().leader()?;
        Some(self.controllers.borrow().get(leader.index)?.known_format.load(Relaxed))
    }

    /// An uptime. `None` if this agent has never lost a leader.
    pub fn lost_leader_at(&self) -> Option<Duration> {
        *self.lost_leader_at.borrow()
    }

    /// The pause between a node's sessions.
    pub async fn stagger(&self) {
        let span = stagger(self.news.borrow().nodes);
        sleep(PAUSE + machine::part_of(span)).await;
    }

    pub fn failed(&self, leader: Leader) {
        self.revise(|choice| choice.failed(leader));
    }

    /// Makes a call to whichever controller leads, again and again until one answers.
    pub async fn call<T, F>(
        &self,
        pace: Pace,
        send: impl Fn(Client) -> F,
    ) -> Result<(Leader, T), Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let deadline = Instant::now() + LEADERLESS_LIMIT;
        while Instant::now() < deadline {
            let (leader, controller) = select! {
                leader = self.leader() => leader,
                () = sleep_until(deadline) => break,
            };
            let call = send(controller.for_users.clone());
            match self.wait_on(leader, deadline, self.paced(pace, call)).await {
                Some(Err(status)) if is_broken(&status) => {
                    self.failed(leader);
                    sleep(PAUSE).await;
                }
                Some(answer) => return Ok((leader, answer?)),
                None => {}
            }
        }
        Err(self.excuse())
    }

    /// Why no leader answers.
    fn excuse(&self) -> Status {
        let has_expired = self.credentials.expires_ms() < machine::now().0;
        let expired = has_expired.then(|| "this host's certificate has expired".to_owned());
        if let Some(cause) = self.news().revoked.or(expired) {
            return Status::permission_denied(format!("{cause}; see `muster join --help`"));
        }
        let cause = self.room.borrow().shortage(self.controllers.borrow().all.len());
        Status::unavailable(cause.as_deref().unwrap_or("no quorum of controllers answers"))
    }

    /// Returns once full disks keep the cluster from writing, with that as the cause.
    pub async fn out_of_room(&self) -> Status {
        let mut room = self.room.subscribe();
        loop {
            let count = self.controllers.borrow().all.len();
            if let Some(cause) = room.borrow_and_update().shortage(count) {
                return Status::unavailable(cause);
            }
            let _ = room.changed().await;
        }
    }

    /// Awaits the next part of an answer that `leader` has begun.
    pub async fn follow<T>(
        &self,
        leader: Leader,
        pace: Pace,
        part: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let part = self.paced(pace, part);
        match self.wait_on(leader, Instant::now() + LEADERLESS_LIMIT, part).await {
            Some(Err(status)) if !is_broken(&status) => Err(status),
            Some(Ok(part)) => Ok(part),
            Some(Err(_)) | None => Err(Status::unavailable("the leader was lost as it answered")),
        }
    }

    /// Returns once another leader has replaced this one.
    pub async fn outlast(&self, leader: Leader) {
        self.until(|choice| choice.has_replaced(leader)).await;
    }

    /// `None` if `leader` is replaced first, or if nobody leads after `deadline`. A leader that is
    /// slow, but answers probes, is waited for.
    async fn wait_on<T>(
        &self,
        leader: Leader,
        deadline: Instant,
        answer: impl Future<Output = T>,
    ) -> Option<T> {
        let leaderless = async {
            sleep_until(deadline).await;
            self.until(|choice| choice.leader().is_none()).await;
        };
        select! {
            biased;
            answer = answer => Some(answer),
            () = self.outlast(leader) => None,
            () = leaderless => None,
        }
    }

    async fn paced<T>(&self, pace: Pace, answer: impl Future<Output = T>) -> T {
        match pace {
            Pace::Prompt => self.searching_if_slow(answer).await,
            Pace::Held => answer.await,
        }
    }

    async fn searching_if_slow<T>(&self, answer: impl Future<Output = T>) -> T {
        let search = async {
            sleep(PATIENCE).await;
            let _search = Search::begin(self);
            std::future::pending::<Infallible>().await
        };
        select! {
            answer = answer => answer,
            never = search => match never {},
        }
    }

    async fn until(&self, condition: impl FnMut(&Choice) -> bool) {
        let _ = self.choice.subscribe().wait_for(condition).await;
    }

    /// Each controller has its own loop, so that a frozen one delays no news of the others.
    async fn keep_probing(self: Arc<Self>, controller: Arc<Controller>) {
        let (mut searchers, index) = (self.searchers.subscribe(), controller.index);
        let leads = || self.choice.borrow().leader().is_some_and(|leader| leader.index == index);
        while self.controllers.borrow().get(index).is_some() {
            if leads() {
                self.searching_if_slow(self.probe(&controller, false)).await;
            } else {
                self.probe(&controller, false).await;
            }
            let is_shut_out = self.news.borrow().revoked.is_some();
            sleep(if is_shut_out { OTHERS_CHECK_INTERVAL } else { PAUSE }).await;
            let rest = if leads() { LEADER_CHECK_INTERVAL } else { OTHERS_CHECK_INTERVAL };
            let rest = rest * restraint(self.news.borrow().nodes);
            let _ = timeout(rest, searchers.wait_for(|&count| count > 0)).await;
        }
        let gone = ControllerStatus { name: controller.address.name.clone(), ..<_>::default() };
        self.room.send_if_modified(|room| room.probed(&gone));
    }

    pub(crate) async fn probe(
        self: &Arc<Self>,
        controller: &Controller,
        health: bool,
    ) -> ControllerStatus {
        let (Controller { index, address, .. }, asked) = (controller, Instant::now());
        let revocations = Some(self.credentials.revocations().revision);
        let mut client = controller.for_node.clone();
        let answer = timeout(PROBE_TIMEOUT, client.probe(ProbeRequest { health, revocations }));
        let mut status = match answer.await {
            Ok(Ok(status)) => status.into_inner(),
            Ok(Err(refusal)) if refusal.code() == Code::Unauthenticated => {
                self.news.send_modify(|news| news.revoked = Some(refusal.message().into()));
                ControllerStatus::default()
            }
            Ok(Err(_)) | Err(_) => ControllerStatus::default(),
        };
        (status.name, status.address) = (address.name.clone(), address.for_agents());
        if let Some(software) = &status.software {
            controller.known_format.store(software.format, Relaxed);
        }
        self.revise(|choice| choice.probed(*index, &status));
        self.room.send_if_modified(|room| room.probed(&status));
        self.learn(*index, &mut status, asked.elapsed());
        status
    }

    /// The leader's word is final. Another's only helps to find a leader that is not yet known.
    fn learn(self: &Arc<Self>, index: usize, status: &mut ControllerStatus, took: Duration) {
        let chosen = self.choice.borrow().leader();
        let leads = chosen == Some(Leader { index, term: status.term });
        let is_lost = chosen.is_none() && matches!(status.role(), Role::Follower | Role::Candidate);
        let addresses = Vec::from_iter(status.controllers.iter().flat_map(|it| it.parse()));
        let has_met = (leads || is_lost) && !addresses.is_empty() && self.meet(&addresses).is_ok();
        if has_met && leads {
            self.controllers.send_modify(|it| it.all.retain(|it| addresses.contains(&it.address)));
        }
        if let Some(revocations) = status.revocations.take().filter(|_| leads) {
            self.credentials.set_revocations(revocations);
        }
        if leads && took < PATIENCE {
            let lifetime = Duration::from_secs(status.certificate_lifetime_s);
            self.news.send_replace(News {
                clock_ahead_ms: machine::now().0 - status.clock_ms,
                certificate_lifetime: Some(lifetime).filter(|it| !it.is_zero()),
                nodes: status.nodes,
                operator_uid: status.operator_uid,
                revoked: None,
            });
        }
    }

    fn revise(&self, change: impl FnOnce(&mut Choice)) {
        self.choice.send_if_modified(|choice| {
            let before = *choice;
            change(choice);
            if before.leader().is_some() && choice.leader().is_none() {
                self.lost_leader_at.send_replace(Some(machine::uptime()));
            }
            *choice != before
        });
    }
}

/// Whether a call failed for want of a leader or a connection, as opposed to being refused.
pub fn is_broken(status: &Status) -> bool {
    // A status that a controller sent has no source.
    matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::Unknown)
        || status.source().is_some()
}

/// The controllers are probed without rest for as long as one of these lives.
struct Search<'a>(&'a Link);

impl<'a> Search<'a> {
    fn begin(link: &'a Link) -> Self {
        link.searchers.send_modify(|count| *count += 1);
        Self(link)
    }
}

impl Drop for Search<'_> {
    fn drop(&mut self) {
        self.0.searchers.send_modify(|count| *count -= 1);
    }
}
