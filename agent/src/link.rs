//! Warm connections to the controllers, and the probes that find the leader among them.

use std::convert::Infallible;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use muster_proto::MAX_MESSAGE_BYTES;
use muster_proto::tls::Credentials;
use muster_proto::v1::controller_client::ControllerClient;
use muster_proto::v1::{ControllerStatus, ProbeRequest};
use tokio::select;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::leader::{
    Choice, LEADER_CHECK_INTERVAL, Leader, OTHERS_CHECK_INTERVAL, PATIENCE, PAUSE, PROBE_TIMEOUT,
};
use crate::room::Room;

/// How long a call goes on without a leader before the client is told.
const LEADERLESS_LIMIT: Duration = Duration::from_secs(2);

pub type Client = ControllerClient<Channel>;

/// How soon a healthy leader answers a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    Prompt,
    /// It waits for something to happen, so its silence is no reason to look for another leader.
    Held,
}

struct Controller {
    name: String,
    address: String,
    /// Users' calls have a connection of their own, so that a flood cannot hold up the other.
    for_users: Client,
    for_node: Client,
}

pub struct Link {
    controllers: Vec<Controller>,
    choice: watch::Sender<Choice>,
    room: watch::Sender<Room>,
    /// How many calls want the controllers probed without rest.
    searchers: watch::Sender<usize>,
}

impl Link {
    pub fn start(
        credentials: &Credentials,
        controllers: &[(String, String)],
    ) -> anyhow::Result<Arc<Self>> {
        anyhow::ensure!(!controllers.is_empty(), "no controller is named");
        let controllers = controllers.iter().map(|(name, address)| {
            let dial = || {
                let channel = credentials.dial(address).with_context(|| address.clone())?;
                anyhow::Ok(Client::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES))
            };
            let (name, address) = (name.clone(), address.clone());
            Ok(Controller { name, address, for_users: dial()?, for_node: dial()? })
        });
        let link = Arc::new(Self {
            controllers: controllers.collect::<anyhow::Result<_>>()?,
            choice: watch::Sender::default(),
            room: watch::Sender::default(),
            searchers: watch::Sender::default(),
        });
        for index in 0..link.controllers.len() {
            tokio::spawn(link.clone().keep_probing(index));
        }
        Ok(link)
    }

    pub fn name(&self, leader: Leader) -> &str {
        &self.controllers[leader.index].name
    }

    pub fn session_client(&self, leader: Leader) -> Client {
        self.controllers[leader.index].for_node.clone()
    }

    /// Each controller's name, and a client for users' calls to it.
    pub fn everyone(&self) -> impl Iterator<Item = (String, Client)> {
        self.controllers.iter().map(|it| (it.name.clone(), it.for_users.clone()))
    }

    pub async fn statuses(&self) -> Vec<ControllerStatus> {
        join_all((0..self.controllers.len()).map(|index| self.probe(index))).await
    }

    /// The leader, as soon as there is one.
    pub async fn leader(&self) -> Leader {
        let mut choice = self.choice.subscribe();
        let mut search = None;
        loop {
            if let Some(leader) = choice.borrow_and_update().leader() {
                return leader;
            }
            search.get_or_insert_with(|| Search::begin(self));
            let _ = choice.changed().await;
        }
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
            let leader = select! {
                leader = self.leader() => leader,
                () = sleep_until(deadline) => break,
            };
            let call = send(self.controllers[leader.index].for_users.clone());
            match self.wait_on(leader, deadline, self.paced(pace, call)).await {
                Some(Err(status)) if is_broken(&status) => {
                    self.failed(leader);
                    sleep(PAUSE).await;
                }
                Some(answer) => return Ok((leader, answer?)),
                None => {}
            }
        }
        let cause = self.room.borrow().shortage(self.controllers.len());
        Err(Status::unavailable(cause.as_deref().unwrap_or("no quorum of controllers answers")))
    }

    /// Returns once full disks keep the cluster from writing, with that as the cause.
    pub async fn out_of_room(&self) -> Status {
        let mut room = self.room.subscribe();
        loop {
            if let Some(cause) = room.borrow_and_update().shortage(self.controllers.len()) {
                return Status::unavailable(cause);
            }
            let _ = room.changed().await;
        }
    }

    /// Awaits the next part of an answer that `leader` has begun.
    pub async fn follow<T>(
        &self,
        leader: Leader,
        part: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let part = self.searching_if_slow(part);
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
    async fn keep_probing(self: Arc<Self>, index: usize) {
        let mut searchers = self.searchers.subscribe();
        let leads = || self.choice.borrow().leader().is_some_and(|leader| leader.index == index);
        loop {
            if leads() {
                self.searching_if_slow(self.probe(index)).await;
            } else {
                self.probe(index).await;
            }
            sleep(PAUSE).await;
            let rest = if leads() { LEADER_CHECK_INTERVAL } else { OTHERS_CHECK_INTERVAL };
            let _ = timeout(rest, searchers.wait_for(|&count| count > 0)).await;
        }
    }

    async fn probe(&self, index: usize) -> ControllerStatus {
        let Controller { name, address, for_node, .. } = &self.controllers[index];
        let status = match timeout(PROBE_TIMEOUT, for_node.clone().probe(ProbeRequest {})).await {
            Ok(Ok(status)) => status.into_inner(),
            Ok(Err(_)) | Err(_) => ControllerStatus::default(),
        };
        let status = ControllerStatus { name: name.clone(), address: address.clone(), ..status };
        self.revise(|choice| choice.probed(index, &status));
        self.room.send_if_modified(|room| room.probed(&status));
        status
    }

    fn revise(&self, change: impl FnOnce(&mut Choice)) {
        self.choice.send_if_modified(|choice| {
            let before = *choice;
            change(choice);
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
