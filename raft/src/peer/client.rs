//! The calling end: openraft's network, over a [`Network`].

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use muster_proto::raft::{
    Member, PeerReply, PeerRequest, peer_reply::Kind as Reply, peer_request::Kind as Request,
};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use prost::Message;
use tokio::time::{sleep, sleep_until, timeout};

use super::courtesy::{Claim, Courtesy};
use super::{Network, wire};
use crate::entry::Vote;
use crate::runtime::Types;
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
    courtesy: Arc<Mutex<Courtesy>>,
}

impl Peers {
    pub fn new(network: impl Network, store: Arc<LiveStore>) -> Self {
        Self { network: Arc::new(network), store, full: Arc::default(), courtesy: Arc::default() }
    }

    pub fn is_full(&self, id: u64) -> bool {
        lock(&self.full).contains(&id)
    }

    pub fn keep_open(&self, to: &Member) {
        self.network.keep_open(to);
    }

    pub(super) fn gives_way(&self, theirs: Claim) -> bool {
        lock(&self.courtesy).gives_way(theirs)
    }

    /// Waits out one election that this member has let another call.
    async fn take_the_floor(&self, own: Claim) -> bool {
        let ask = || lock(&self.courtesy).ask(own);
        let Err(until) = ask() else { return true };
        sleep_until(until).await;
        ask().is_ok()
    }

    /// openraft's own deadline is the heartbeat interval, far too short for a sync, and is ignored.
    async fn call(&self, to: &Member, request: Request) -> io::Result<Reply> {
        if self.store.must_keep_silent() {
            return Err(io::Error::other("this member's disk is full"));
        }
        let request = PeerRequest { target: to.id, kind: Some(request) };
        let deadline = timing::CALL + timing::CALL_PER_MIB * (request.encoded_len() >> 20) as u32;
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

impl<R: Runtime> RaftNetworkFactory<Types<R>> for Peers {
    type Network = Peer;

    async fn new_client(&mut self, _: u64, member: &Member) -> Peer {
        Peer { peers: self.clone(), member: member.clone() }
    }
}

pub(super) fn claim<R: Runtime>(request: &VoteRequest<Types<R>>) -> Claim {
    (request.last_log_id, request.vote.leader_id.voted_for)
}

pub struct Peer {
    peers: Peers,
    member: Member,
}

type Called<R, T> = Result<T, RPCError<Types<R>>>;

impl Peer {
    /// Every failure counts as "unreachable", because that is the one after which openraft backs
    /// off.
    async fn ask<R: Runtime, T>(
        &self,
        request: Request,
        decode: impl FnOnce(Reply) -> wire::Result<T>,
    ) -> Called<R, T> {
        let reply = self.peers.call(&self.member, request).await;
        let decoded = reply.and_then(|reply| decode(reply).map_err(io::Error::other));
        decoded.map_err(|cause| {
            Unreachable::from_string(format!("{}: {cause}", self.member.name)).into()
        })
    }
}

impl<R: Runtime> RaftNetworkV2<Types<R>> for Peer {
    type SnapshotData = ();

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types<R>>,
        _: RPCOption,
    ) -> Called<R, AppendEntriesResponse<Types<R>>> {
        let previous = request.prev_log_id;
        self.ask(Request::Append(wire::encode_append(request)), |reply| {
            wire::decode_appended(reply, previous)
        })
        .await
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types<R>>,
        _: RPCOption,
    ) -> Called<R, VoteResponse<Types<R>>> {
        self.ask(Request::Vote(wire::encode_canvass(request)), wire::decode_ballot).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types<R>>,
        _: RPCOption,
    ) -> Called<R, VoteResponse<Types<R>>> {
        // The election timer runs while a vote is synced. On slow disks, each election would be
        // overtaken by the next before its winner could be heard. So wait as long again, and up to
        // twice that, to break ties.
        if let Some(sync) = self.peers.store.open_election_sync() {
            sleep((sync + sync * (R::random() % 256) as u32 / 256).min(timing::CALL / 2)).await;
        }
        if !self.peers.take_the_floor(claim(&request)).await {
            return Err(Unreachable::from_string("another member is standing").into());
        }
        self.ask(Request::PreVote(wire::encode_canvass(request)), wire::decode_ballot).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types<R>>,
        _: RPCOption,
    ) -> Called<R, TransferLeaderResponse<Types<R>>> {
        self.ask(Request::Transfer(wire::encode_transfer(request)), |_| Ok(Ok(()))).await
    }

    async fn full_snapshot(
        &mut self,
        _: Vote,
        _: SnapshotOf<Types<R>, ()>,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types<R>>, StreamingError<Types<R>>> {
        Err(Unreachable::from_string("members copy the log, never a snapshot").into())
    }
}
