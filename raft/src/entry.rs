//! What the log holds: records as callers see them, and the payloads that carry them through
//! openraft.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use bytes::Bytes;
use muster_proto::raft::{self as proto, Member, content};
use openraft::entry::RaftPayload;
use openraft::vote::RaftLeaderId;
use prost::Message;
use serde::{Deserialize, Serialize};

pub const MAX_BODY_BYTES: usize = 8 << 20;
/// The limit on one record's attachments together.
pub const MAX_ATTACHED_BYTES: usize = 16 << 20;
pub const MAX_ATTACHMENTS: usize = 16 << 10;
/// The bytes that one frame, one message or one call of `apply` carries, unless a single entry is
/// larger.
pub(crate) const BATCH_BYTES: usize = 2 << 20;
/// An upper bound on what an entry or an attachment takes in a frame or a message, besides its own
/// bytes.
const OVERHEAD_BYTES: usize = 96;

/// Bytes that travel with a record but are kept outside the log, so that the log can be shown to
/// others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub name: [u8; 32],
    pub bytes: Bytes,
}

/// What a caller proposes: an opaque body and its attachments.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub body: Bytes,
    pub attachments: Vec<Attachment>,
}

impl Record {
    pub(crate) fn is_too_large(&self) -> bool {
        self.body.len() > MAX_BODY_BYTES
            || self.attachments.len() > MAX_ATTACHMENTS
            || self.attachments.iter().map(|attachment| attachment.bytes.len()).sum::<usize>()
                > MAX_ATTACHED_BYTES
    }
}

/// An entry's position in the log. The hash covers the entry and every earlier entry, and is the
/// same on every member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub index: u64,
    pub term: u64,
    pub hash: [u8; 32],
}

impl Position {
    /// The position of an entry with this term and content that follows `previous`.
    pub(crate) fn after(previous: Option<&Self>, term: u64, content: &[u8]) -> Self {
        let (index, link) =
            previous.map_or((0, [0; 32]), |previous| (previous.index + 1, previous.hash));
        let mut hasher = blake3::Hasher::new();
        hasher
            .update(&link)
            .update(&term.to_le_bytes())
            .update(&index.to_le_bytes())
            .update(content);
        Self { index, term, hash: hasher.finalize().into() }
    }
}

/// A committed entry, with the names of its attachments but not their bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed {
    pub position: Position,
    /// `None` for Raft's own entries: a change of members, or the blank that opens a term.
    pub body: Option<Bytes>,
    pub attachments: Vec<[u8; 32]>,
}

pub(crate) type LeaderId = openraft::impls::leader_id_std::LeaderId<u64, u64>;
pub(crate) type Term = <LeaderId as RaftLeaderId>::Committed;
pub(crate) type LogId = openraft::LogId<Term>;
pub(crate) type Vote = openraft::Vote<LeaderId>;
pub(crate) type Entry = openraft::Entry<Term, EntryContent>;
pub(crate) type Membership = openraft::Membership<u64, Member>;

pub(crate) fn log_id(term: u64, index: u64) -> LogId {
    LogId::new(term.into(), index)
}

pub(crate) fn encode_vote(vote: &Vote) -> proto::Vote {
    proto::Vote {
        term: vote.leader_id.term,
        candidate: vote.leader_id.voted_for,
        elected: vote.committed,
    }
}

pub(crate) fn decode_vote(vote: proto::Vote) -> Vote {
    Vote {
        leader_id: LeaderId { term: vote.term, voted_for: vote.candidate },
        committed: vote.elected,
    }
}

/// An entry without its id.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct EntryContent {
    /// The encoded `Content`. Only the leader encodes it, once, because the hash chain covers
    /// exactly these bytes.
    pub content: Bytes,
    pub kind: PayloadKind,
    /// The bytes of each named attachment, or `None` for an erased attachment. In a payload read
    /// from disk, the list is empty until the attachments are fetched.
    pub attached: Vec<Option<Bytes>>,
}

/// A payload's content, decoded.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum PayloadKind {
    #[default]
    Blank,
    Record {
        body: Bytes,
        names: Vec<[u8; 32]>,
    },
    Members(Membership),
}

impl EntryContent {
    pub fn decode(content: Bytes) -> Result<Self, &'static str> {
        let kind = match proto::Content::decode(content.clone())
            .map_err(|_| "an entry cannot be decoded")?
            .kind
        {
            None if content.is_empty() => PayloadKind::Blank,
            None => return Err("an entry is of an unknown kind"),
            Some(content::Kind::Record(record)) => {
                let names = record
                    .attachments
                    .iter()
                    .map(|name| name[..].try_into())
                    .collect::<Result<_, _>>();
                PayloadKind::Record {
                    body: record.body,
                    names: names.map_err(|_| "an attachment's name is not 32 bytes")?,
                }
            }
            Some(content::Kind::Membership(membership)) => {
                PayloadKind::Members(decode_membership(membership)?)
            }
        };
        Ok(Self { content, kind, attached: Vec::new() })
    }

    pub fn names(&self) -> &[[u8; 32]] {
        match &self.kind {
            PayloadKind::Record { names, .. } => names,
            PayloadKind::Blank | PayloadKind::Members(_) => &[],
        }
    }

    pub fn has_its_attachments(&self) -> bool {
        self.attached.len() == self.names().len()
    }

    /// The size that the payload counts for against limits in bytes.
    pub fn weight(&self) -> usize {
        let attached: usize = self.attached.iter().flatten().map(Bytes::len).sum();
        OVERHEAD_BYTES * (1 + self.attached.len()) + self.content.len() + attached
    }
}

fn encode(kind: content::Kind) -> Bytes {
    proto::Content { kind: Some(kind) }.encode_to_vec().into()
}

fn decode_membership(membership: proto::Membership) -> Result<Membership, &'static str> {
    let voters: Vec<BTreeSet<u64>> =
        membership.voters.into_iter().map(|set| set.ids.into_iter().collect()).collect();
    let members: BTreeMap<u64, Member> =
        membership.members.into_iter().map(|member| (member.id, member)).collect();
    if voters.is_empty() {
        return Err("a membership has no voters");
    }
    Membership::new(voters, members).map_err(|_| "a membership's voters are not among its members")
}

/// Copies bytes that an entry is to keep. A slice of a message would keep the message's whole buffer alive,
/// and the cache of recent entries would hold many times what it counts.
pub(crate) fn detached(bytes: &Bytes) -> Bytes {
    Bytes::copy_from_slice(bytes)
}

impl From<Record> for EntryContent {
    fn from(Record { body, attachments }: Record) -> Self {
        let (names, attached): (Vec<_>, _) =
            attachments.into_iter().map(|each| (each.name, Some(detached(&each.bytes)))).unzip();
        let attachments = names.iter().map(|name| Bytes::copy_from_slice(name)).collect();
        let content =
            encode(content::Kind::Record(proto::Record { body: body.clone(), attachments }));
        Self { content, kind: PayloadKind::Record { body, names }, attached }
    }
}

impl RaftPayload for EntryContent {
    type D = Self;
    type Membership = Membership;

    fn blank() -> Self {
        Self::default()
    }

    fn with_normal(self, record: Self) -> Self {
        record
    }

    fn with_membership(self, membership: Membership) -> Self {
        let members =
            membership.nodes().map(|(&id, member)| Member { id, ..member.clone() }).collect();
        let sets = membership.get_joint_config().iter();
        let voters = sets.map(|set| proto::Voters { ids: set.iter().copied().collect() }).collect();
        let content = encode(content::Kind::Membership(proto::Membership { members, voters }));
        Self { content, kind: PayloadKind::Members(membership), attached: Vec::new() }
    }

    fn get_membership(&self) -> Option<Membership> {
        match &self.kind {
            PayloadKind::Members(membership) => Some(membership.clone()),
            PayloadKind::Blank | PayloadKind::Record { .. } => None,
        }
    }
}

/// Gives sizes only: openraft traces payloads, and attachments hold secrets.
impl fmt::Display for EntryContent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            PayloadKind::Blank => write!(f, "blank"),
            PayloadKind::Record { body, names } => {
                write!(f, "{} bytes and {} attachments", body.len(), names.len())
            }
            PayloadKind::Members(membership) => write!(f, "{membership}"),
        }
    }
}

impl fmt::Debug for EntryContent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
