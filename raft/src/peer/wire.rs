//! Converts openraft's requests and replies to and from protobuf. Incoming messages are validated
//! here, because openraft trusts them.

use muster_proto::raft::peer_reply::Kind as Reply;
use muster_proto::raft::{self as proto};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, TransferLeaderRequest, VoteRequest,
    VoteResponse,
};

use crate::entry::{self, Entry, EntryContent, LogId, Vote, detached, encode_vote};
use crate::runtime::OpenraftTypes;
use crate::{MAX_ATTACHED_BYTES, MAX_BODY_BYTES, Runtime};

pub type Result<T> = std::result::Result<T, &'static str>;

/// The limit on terms and indexes. No real value gets near it, and below it no sum overflows.
const MAX_COUNT: u64 = 1 << 62;
/// A body at its limit, with room for the names of its attachments.
const MAX_CONTENT_BYTES: usize = MAX_BODY_BYTES + (1 << 20);

fn encode_id(id: Option<LogId>) -> Option<proto::EntryId> {
    id.map(|id| proto::EntryId { term: id.leader_id.term, index: id.index })
}

fn decode_id(id: Option<proto::EntryId>) -> Result<Option<LogId>> {
    match id {
        Some(id) if id.term.max(id.index) > MAX_COUNT => Err("an entry's id is out of range"),
        id => Ok(id.map(|id| entry::log_id(id.term, id.index))),
    }
}

fn decode_vote(vote: Option<proto::Vote>) -> Result<Vote> {
    vote.filter(|vote| vote.term <= MAX_COUNT)
        .map(entry::decode_vote)
        .ok_or("a vote is missing or out of range")
}

pub fn encode_append<R: Runtime>(request: AppendEntriesRequest<OpenraftTypes<R>>) -> proto::Append {
    let entry = |Entry { log_id, payload }| proto::SentEntry {
        term: log_id.leader_id.term,
        content: payload.content,
        erased: (0..)
            .zip(&payload.attached)
            .filter(|(_, bytes)| bytes.is_none())
            .map(|(index, _)| index)
            .collect(),
        attachments: payload.attached.into_iter().map(Option::unwrap_or_default).collect(),
    };
    proto::Append {
        vote: Some(encode_vote(&request.vote)),
        previous: encode_id(request.prev_log_id),
        entries: request.entries.into_iter().map(entry).collect(),
        committed: encode_id(request.leader_commit),
    }
}

pub fn decode_append<R: Runtime>(
    append: proto::Append,
) -> Result<AppendEntriesRequest<OpenraftTypes<R>>> {
    let vote = decode_vote(append.vote)?;
    let prev_log_id = decode_id(append.previous)?;
    if !vote.committed {
        return Err("the sender has not been elected");
    }
    let terms = append
        .previous
        .iter()
        .map(|id| id.term)
        .chain(append.entries.iter().map(|entry| entry.term));
    if !terms.chain([vote.leader_id.term]).is_sorted() {
        return Err("the entries' terms are out of order");
    }
    let indexes = prev_log_id.map_or(0, |id| id.index + 1)..;
    let entries =
        append.entries.into_iter().zip(indexes).map(decode_entry).collect::<Result<_>>()?;
    Ok(AppendEntriesRequest {
        vote,
        prev_log_id,
        entries,
        leader_commit: decode_id(append.committed)?,
    })
}

fn decode_entry((sent, index): (proto::SentEntry, u64)) -> Result<Entry> {
    let attached: usize = sent.attachments.iter().map(|bytes| bytes.len()).sum();
    if sent.content.len() > MAX_CONTENT_BYTES || attached > MAX_ATTACHED_BYTES {
        return Err("an entry is too large");
    }
    let mut attached = Vec::from_iter(sent.attachments.iter().map(detached).map(Some));
    for place in sent.erased {
        *attached.get_mut(place as usize).ok_or("an entry has no such attachment")? = None;
    }
    let payload = EntryContent { attached, ..EntryContent::decode(detached(&sent.content))? };
    if !payload.has_its_attachments() {
        return Err("an entry came without its attachments");
    }
    Ok(Entry { log_id: entry::log_id(sent.term, index), payload })
}

/// The last entry that a follower has once it has taken the request.
pub fn last_of<R: Runtime>(request: &AppendEntriesRequest<OpenraftTypes<R>>) -> Option<LogId> {
    request.entries.last().map(|entry| entry.log_id).or(request.prev_log_id)
}

pub fn encode_appended<R: Runtime>(result: AppendResult<OpenraftTypes<R>>) -> Reply {
    match result {
        Ok(_) => Reply::Accepted(proto::Empty {}),
        Err(AppendError::Conflict { .. }) => Reply::Conflict(proto::Empty {}),
        Err(AppendError::HigherVote(vote)) => Reply::HigherVote(encode_vote(&vote)),
    }
}

/// `previous` and `last` are the entries that the request began after and ended with.
pub fn decode_appended<R: Runtime>(
    reply: Reply,
    previous: Option<LogId>,
    last: Option<LogId>,
) -> Result<AppendResult<OpenraftTypes<R>>> {
    match (reply, previous) {
        (Reply::Accepted(_), _) => Ok(Ok(last)),
        (Reply::Conflict(_), Some(log_id)) => Ok(Err(AppendError::Conflict { log_id, hint: None })),
        (Reply::HigherVote(vote), _) => Ok(Err(AppendError::HigherVote(decode_vote(Some(vote))?))),
        _ => Err("the reply does not fit the request"),
    }
}

pub fn encode_canvass<R: Runtime>(request: VoteRequest<OpenraftTypes<R>>) -> proto::Canvass {
    let vote = Some(encode_vote(&request.vote));
    let last = encode_id(request.last_log_id);
    proto::Canvass { vote, last, invited: request.leadership_transfer_from.is_some() }
}

/// `own` is this member's vote. An invited candidate stands in the term after its leader's, so the
/// term says whether the invitation came from the leader that this member follows.
pub fn decode_canvass<R: Runtime>(
    canvass: proto::Canvass,
    own: Option<Vote>,
) -> Result<VoteRequest<OpenraftTypes<R>>> {
    let vote = Vote { committed: false, ..decode_vote(canvass.vote)? };
    let invited_it = |own: &Vote| canvass.invited && own.leader_id.term + 1 == vote.leader_id.term;
    Ok(VoteRequest {
        vote,
        last_log_id: decode_id(canvass.last)?,
        leadership_transfer_from: own.filter(invited_it),
    })
}

pub fn encode_ballot<R: Runtime>(response: VoteResponse<OpenraftTypes<R>>) -> Reply {
    let vote = Some(encode_vote(&response.vote));
    let last = encode_id(response.last_log_id);
    Reply::Ballot(proto::Ballot { vote, granted: response.vote_granted, last })
}

pub fn decode_ballot<R: Runtime>(reply: Reply) -> Result<VoteResponse<OpenraftTypes<R>>> {
    let Reply::Ballot(ballot) = reply else { return Err("the reply does not fit the request") };
    Ok(VoteResponse::new(decode_vote(ballot.vote)?, decode_id(ballot.last)?, ballot.granted))
}

pub fn encode_transfer<R: Runtime>(
    request: TransferLeaderRequest<OpenraftTypes<R>>,
) -> proto::Transfer {
    let vote = Some(encode_vote(request.from_leader()));
    let last = encode_id(request.last_log_id().copied());
    proto::Transfer { vote, successor: *request.to_node_id(), last }
}

pub fn decode_transfer<R: Runtime>(
    transfer: proto::Transfer,
) -> Result<TransferLeaderRequest<OpenraftTypes<R>>> {
    Ok(TransferLeaderRequest::new(
        decode_vote(transfer.vote)?,
        transfer.successor,
        decode_id(transfer.last)?,
    ))
}
