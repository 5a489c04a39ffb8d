//! The server end of the peer protocol: hands a request to openraft, unless the request must be
//! refused or can be answered sooner.

use muster_proto::raft::peer_reply::Kind as Reply;
use muster_proto::raft::peer_request::Kind as Request;
use muster_proto::raft::{Empty, PeerReply, PeerRequest};
use openraft::raft::{AppendEntriesRequest, AppendResult};
use tokio::time::{Instant, timeout};

use super::client::{Peers, rank};
use super::wire::{self, Result};
use crate::entry::{LogId, Vote};
use crate::runtime::OpenraftTypes;
use crate::store::{LiveStore, Raft};
use crate::{Runtime, timing};

const DISK_FULL: &str = "its disk is full";
const STOPPED: &str = "it has stopped";

pub async fn answer<R: Runtime>(
    raft: &Raft<R>,
    store: &LiveStore,
    peers: &Peers,
    request: PeerRequest,
) -> PeerReply {
    let reply = match decide(raft, store, peers, request).await {
        Ok(_) if store.has_unsynced_vote() => Reply::Refused(DISK_FULL.into()),
        Ok(reply) => reply,
        Err(reason) => Reply::Refused(reason.into()),
    };
    PeerReply { kind: Some(reply), disk_full: store.is_full() }
}

async fn decide<R: Runtime>(
    raft: &Raft<R>,
    store: &LiveStore,
    peers: &Peers,
    request: PeerRequest,
) -> Result<Reply> {
    if request.target != *raft.node_id() {
        return Err("another member now has its address");
    }
    let own_vote = store.state().vote;
    match request.kind.ok_or("the request is of an unknown kind")? {
        _ if store.is_stopped() => Err(STOPPED),
        Request::Hold(_) => match timeout(timing::HOLD, store.stopped()).await {
            Ok(_) => Err(STOPPED),
            Err(_) => Ok(Reply::Accepted(Empty {})),
        },
        Request::Append(append) if append.entries.is_empty() => {
            let arrived = Instant::now();
            let appended = heartbeat(raft, store, wire::decode_append(append)?).await?;
            if appended.is_ok() {
                peers.hear_leader(arrived);
            }
            Ok(wire::encode_appended(appended))
        }
        _ if store.is_full() => Err(DISK_FULL),
        Request::Append(append) => tokio::select! {
            biased;
            response = raft.append_entries(wire::decode_append(append)?) => {
                response.map(wire::encode_appended).or(Err(STOPPED))
            }
            () = store.progress.until(|progress| progress.disk_full) => Err(DISK_FULL),
        },
        Request::Vote(canvass) => raft
            .vote(wire::decode_canvass(canvass, own_vote)?)
            .await
            .map(wire::encode_ballot)
            .or(Err(STOPPED)),
        Request::PreVote(canvass) => {
            let request = wire::decode_canvass(canvass, own_vote)?;
            let theirs = rank(&request);
            let mut ballot = raft.pre_vote(request).await.or(Err(STOPPED))?;
            ballot.vote_granted = ballot.vote_granted && peers.gives_way(theirs);
            Ok(wire::encode_ballot(ballot))
        }
        Request::Transfer(transfer) => {
            let response = raft
                .handle_transfer_leader(wire::decode_transfer(transfer)?)
                .await
                .or(Err(STOPPED))?;
            response
                .map(|()| Reply::Accepted(Empty {}))
                .or(Err("it is behind, or follows another leader"))
        }
    }
}

/// Answers a heartbeat without waiting for the disk. openraft answers only once every earlier write
/// is synced, so a slow disk would cost the leader its lease. The answer claims only two facts,
/// which [`agrees`] checks at once.
async fn heartbeat<R: Runtime>(
    raft: &Raft<R>,
    store: &LiveStore,
    request: AppendEntriesRequest<OpenraftTypes<R>>,
) -> Result<AppendResult<OpenraftTypes<R>>> {
    let accepted = Ok(request.prev_log_id);
    let agrees = agrees(raft, store, request.vote, request.prev_log_id);
    // openraft would hold every heartbeat until the disk has room. So while the disk is full, pass
    // on only a heartbeat that brings a new vote.
    if store.is_full() && store.state().vote == Some(request.vote) {
        return if agrees.await { Ok(accepted) } else { Err(DISK_FULL) };
    }
    tokio::select! {
        // Poll in this order, so that openraft's core has the heartbeat before it is asked for its
        // vote.
        biased;
        response = raft.append_entries(request) => response.or(Err(STOPPED)),
        true = agrees => Ok(accepted),
    }
}

/// Whether this member still follows that leader, and has the entry on disk.
async fn agrees<R: Runtime>(
    raft: &Raft<R>,
    store: &LiveStore,
    leader: Vote,
    entry: Option<LogId>,
) -> bool {
    let follows =
        raft.with_raft_state(move |state| *state.vote_ref() == leader).await.unwrap_or(false);
    follows && entry.is_none_or(|entry| store.state().is_synced(entry))
}
