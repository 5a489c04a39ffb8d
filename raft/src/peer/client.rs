//! The client end of the peer protocol: implements openraft's network traits over a [`Network`].

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use muster_proto::raft::peer_reply::Kind as Reply;
use muster_proto::raft::peer_request::Kind as Request;
use muster_proto::raft::{Empty, Member, PeerReply, PeerRequest};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use prost::Message;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::pre_vote::{CandidateRank, PreVoteArbiter};
use super::{Network, wire};
use crate::entry::Vote;
use crate::runtime::OpenraftTypes;
use crate::store::LiveStore;
use crate::{Runtime, lock, timing};

/// A [`Network`] with its type erased.
trait AnyNetwork: Send + Sync {
    fn send<'a>(
        &'a self,
        to: &'a Member,
        request: PeerRequest,
    ) -> BoxFuture<'a, io::Result<PeerReply>>;

    fn keep_open(&self, to: &Member);
}

impl<N: Network> AnyNetwork for N {
    fn send<'a>(
        &'a self,
        to: &'a Member,
        request: PeerRequest,
    ) -> BoxFuture<'a, io::Result<PeerReply>> {
        Box::pin(self.call(to, request))
    }

    fn keep_open(&self, to: &Member) {
        Network::keep_open(self, to);
    }
}

#[derive(Clone)]
pub struct Peers {
    network: Arc<dyn AnyNetwork>,
    store: Arc<LiveStore>,
    /// The members whose last reply said that their disk is full.
    full: Arc<Mutex<BTreeSet<u64>>>,
    pre_vote: Arc<Mutex<PreVoteArbiter>>,
}

impl Peers {
    pub fn new(network: impl Network, store: Arc<LiveStore>) -> Self {
        Self { network: Arc::new(network), store, full: Arc::default(), pre_vote: Arc::default() }
    }

    pub fn is_full(&self, id: u64) -> bool {
        lock(&self.full).contains(&id)
    }

    pub fn keep_open(&self, to: &Member) {
        self.network.keep_open(to);
    }

    /// Keeps a request waiting at a member. It fails at once if the connection closes.
    pub async fn hold(&self, to: &Member) -> io::Result<()> {
        let request = PeerRequest { target: to.id, kind: Some(Request::Hold(Empty {})) };
        timeout(timing::CALL, self.network.send(to, request)).await?.map(drop)
    }

    pub(super) fn hear_leader(&self, arrived: Instant) {
        lock(&self.pre_vote).hear_leader(arrived);
    }

    pub fn lose_leader(&self) {
        lock(&self.pre_vote).lose_leader();
    }

    pub(super) fn gives_way(&self, theirs: CandidateRank) -> bool {
        lock(&self.pre_vote).gives_way(theirs)
    }

    /// Returns whether this member may ask for pre-votes. If it has just granted one, it first
    /// waits once for that election.
    async fn may_ask_for_pre_votes(&self, own: CandidateRank) -> bool {
        let ask = || lock(&self.pre_vote).ask(own);
        let Err(until) = ask() else { return true };
        sleep_until(until).await;
        ask().is_ok()
    }

    /// Sends one request. openraft's own deadline is ignored, because it is the heartbeat interval,
    /// which is far too short for a sync.
    async fn call(&self, to: &Member, request: Request, patience: Duration) -> io::Result<Reply> {
        if self.store.has_unsynced_vote() {
            return Err(io::Error::other("this member's disk is full"));
        }
        let request = PeerRequest { target: to.id, kind: Some(request) };
        let deadline = patience + timing::CALL_PER_MIB * (request.encoded_len() >> 20) as u32;
        let reply = timeout(deadline, self.network.send(to, request)).await??;
        if reply.disk_full {
            lock(&self.full).insert(to.id);
        } else {
            lock(&self.full).remove(&to.id);
        }
        match reply.kind {
            Some(Reply::Refused(reason)) => Err(io::Error::other(reason)),
            Some(reply) => Ok(reply),
            None => Err(io::Error::other("the reply is of an unknown kind")),
        }
    }
}

impl<R: Runtime> RaftNetworkFactory<OpenraftTypes<R>> for Peers {
    type Network = PeerConnection;

    async fn new_client(&mut self, _: u64, member: &Member) -> PeerConnection {
        PeerConnection { peers: self.clone(), member: member.clone(), patience: timing::CALL }
    }

    /// Heartbeats go one at a time, so one that is lost must not hold up the next for long.
    async fn new_heartbeat_client(&mut self, _: u64, member: &Member) -> PeerConnection {
        let patience = timing::HEARTBEAT_DEADLINE;
        PeerConnection { peers: self.clone(), member: member.clone(), patience }
    }
}

pub(super) fn rank<R: Runtime>(request: &VoteRequest<OpenraftTypes<R>>) -> CandidateRank {
    (request.last_log_id, request.vote.leader_id.voted_for)
}

pub struct PeerConnection {
    peers: Peers,
    member: Member,
    /// How long the answer to a small request may take.
    patience: Duration,
}

type Called<R, T> = Result<T, RPCError<OpenraftTypes<R>>>;

impl PeerConnection {
    /// Every failure is reported as "unreachable", because openraft backs off only after that
    /// error.
    async fn ask<R: Runtime, T>(
        &self,
        request: Request,
        decode: impl FnOnce(Reply) -> wire::Result<T>,
    ) -> Called<R, T> {
        let reply = self.peers.call(&self.member, request, self.patience).await;
        let decoded = reply.and_then(|reply| decode(reply).map_err(io::Error::other));
        decoded.map_err(|cause| {
            Unreachable::from_string(format!("{}: {cause}", self.member.name)).into()
        })
    }
}

impl<R: Runtime> RaftNetworkV2<OpenraftTypes<R>> for PeerConnection {
    type SnapshotData = ();

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<OpenraftTypes<R>>,
        _: RPCOption,
    ) -> Called<R, AppendResult<OpenraftTypes<R>>> {
        let previous = request.prev_log_id;
        let last = wire::last_of(&request);
        self.ask(Request::Append(wire::encode_append(request)), |reply| {
            wire::decode_appended(reply, previous, last)
        })
        .await
    }

    async fn vote(
        &mut self,
        request: VoteRequest<OpenraftTypes<R>>,
        _: RPCOption,
    ) -> Called<R, VoteResponse<OpenraftTypes<R>>> {
        self.ask(Request::Vote(wire::encode_canvass(request)), wire::decode_ballot).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<OpenraftTypes<R>>,
        _: RPCOption,
    ) -> Called<R, VoteResponse<OpenraftTypes<R>>> {
        // The election timer runs while a vote is synced. On slow disks, the next election would
        // start before the winner of this one could be heard. So wait for a random time of one to
        // two such syncs, which also breaks ties.
        if let Some(sync) = self.peers.store.open_election_sync() {
            sleep((sync + sync * (R::random() % 256) as u32 / 256).min(timing::CALL / 2)).await;
        }
        if !self.peers.may_ask_for_pre_votes(rank(&request)).await {
            return Err(Unreachable::from_string("another member is standing").into());
        }
        self.ask(Request::PreVote(wire::encode_canvass(request)), wire::decode_ballot).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<OpenraftTypes<R>>,
        _: RPCOption,
    ) -> Called<R, TransferLeaderResponse<OpenraftTypes<R>>> {
        self.ask(Request::Transfer(wire::encode_transfer(request)), |_| Ok(Ok(()))).await
    }

    async fn full_snapshot(
        &mut self,
        _: Vote,
        _: SnapshotOf<OpenraftTypes<R>, ()>,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<OpenraftTypes<R>>, StreamingError<OpenraftTypes<R>>> {
        Err(Unreachable::from_string("members copy the log, never a snapshot").into())
    }
}
