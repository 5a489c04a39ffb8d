//! The contents of a frame, and their encoding.

use bytes::Bytes;
use muster_proto::raft as proto;
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::entry::{self, Committed, Entry, EntryContent, PayloadKind, Position, Vote};

/// An entry with its position in the hash chain.
#[derive(Clone, Debug, Default)]
pub struct ChainedEntry {
    pub position: Position,
    pub payload: EntryContent,
    /// Where the entry's attachments are. This is set when the entry is written to or read from
    /// disk.
    pub packed: PackOffsets,
}

#[derive(Clone, Debug, Default)]
pub struct PackOffsets {
    pub pack: u64,
    pub offsets: Vec<u64>,
}

impl ChainedEntry {
    pub fn after(previous: Option<&Position>, term: u64, payload: EntryContent) -> Self {
        Self {
            position: Position::after(previous, term, &payload.content),
            payload,
            packed: PackOffsets::default(),
        }
    }

    fn decode(entry: proto::StoredEntry, pack: u64) -> Result<Self, &'static str> {
        let hash = entry.hash[..].try_into().map_err(|_| "an entry's hash is not 32 bytes")?;
        let payload = EntryContent::decode(entry.content)?;
        if entry.attachment_offsets.len() != payload.names().len() {
            return Err("an entry does not say where its attachments lie");
        }
        let position = Position { index: entry.index, term: entry.term, hash };
        Ok(Self {
            position,
            payload,
            packed: PackOffsets { pack, offsets: entry.attachment_offsets },
        })
    }
}

impl From<ChainedEntry> for Entry {
    fn from(ChainedEntry { position, payload, .. }: ChainedEntry) -> Self {
        Self { log_id: entry::log_id(position.term, position.index), payload }
    }
}

impl From<ChainedEntry> for Committed {
    fn from(ChainedEntry { position, payload, .. }: ChainedEntry) -> Self {
        match payload.kind {
            PayloadKind::Record { body, names } => {
                Self { position, body: Some(body), attachments: names }
            }
            PayloadKind::Blank | PayloadKind::Members(_) => {
                Self { position, body: None, attachments: Vec::new() }
            }
        }
    }
}

/// The changes that one sync makes durable. `raft.proto` explains the fields.
#[derive(Debug, Default)]
pub struct Frame {
    pub vote: Option<Vote>,
    pub cut_from: Option<u64>,
    pub entries: Vec<ChainedEntry>,
    pub committed: Option<u64>,
    pub pack_length: u64,
    pub seal: bool,
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let entry =
            |ChainedEntry { position, payload, packed }: &ChainedEntry| proto::StoredEntry {
                term: position.term,
                index: position.index,
                content: payload.content.clone(),
                hash: Bytes::copy_from_slice(&position.hash),
                attachment_offsets: packed.offsets.clone(),
            };
        let frame = proto::Frame {
            vote: self.vote.as_ref().map(entry::encode_vote),
            cut_from: self.cut_from,
            entries: self.entries.iter().map(entry).collect(),
            committed: self.committed,
            pack_length: self.pack_length,
            seal: self.seal,
        };
        frame.encode_to_vec()
    }

    pub fn decode(payload: Bytes, segment: u64) -> Result<Self, &'static str> {
        let frame = proto::Frame::decode(payload).map_err(|_| "a frame cannot be decoded")?;
        Ok(Self {
            vote: frame.vote.map(entry::decode_vote),
            cut_from: frame.cut_from,
            entries: frame
                .entries
                .into_iter()
                .map(|entry| ChainedEntry::decode(entry, segment))
                .collect::<Result<_, _>>()?,
            committed: frame.committed,
            pack_length: frame.pack_length,
            seal: frame.seal,
        })
    }

    /// Whether the frame has a vote, a cut or entries. Losing any other frame loses only a commit
    /// index, which a leader sends again.
    pub fn must_survive(&self) -> bool {
        self.vote.is_some() || self.cut_from.is_some() || !self.entries.is_empty()
    }
}

/// Where a frame starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrameAddress {
    pub segment: u64,
    pub offset: u64,
}
