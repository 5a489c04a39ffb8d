//! One member's copy of the log, and how the copy is created, checked and opened.
//! `docs/log-format.md` describes the bytes.

mod appender;
mod checker;
mod erase;
mod files;
mod frame;
mod index;
mod live;
mod manifest;
mod offline;
mod pack;
mod pack_cache;
mod raft;
mod reader;
mod recovery;
mod scan;
mod segment;
mod state;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use bytes::Buf;
use muster_proto::raft::Member;
use openraft::entry::RaftPayload;
use prost::Message;

use self::appender::{Appender, FileEnds};
pub use self::erase::Erasure;
use self::files::{ATTACHMENTS, LOG, NamedFile, Result, checksum};
pub use self::frame::FrameAddress;
use self::frame::{ChainedEntry, Frame};
pub(crate) use self::live::LiveStore;
pub use self::live::SyncStats;
pub(crate) use self::raft::{CommitAcknowledger, OpenraftStorage, Raft};
pub use self::reader::{AttachmentPacks, LogReader};
use self::recovery::Recovery;
pub use self::scan::TornTail;
use self::state::{EntryLocation, StoreState};
use crate::entry::{EntryContent, Membership};
use crate::{Access, Disk, Position, StoreError};

const IDENTITY: &str = "identity";
/// The name of the identity file until the store is complete. A file of this name marks the other
/// files as the remains of a failed attempt.
const DRAFT_IDENTITY: &str = "identity.new";
const MAX_IDENTITY_BYTES: u64 = 64 << 10;

/// A checked copy of the log, locked against other processes, and ready for
/// [`Log::start`](crate::Log::start).
pub struct Store {
    me: Member,
    disk: Arc<dyn Disk>,
    state: StoreState,
    appender: Appender,
    torn: Option<TornTail>,
    lock: Box<dyn Send + Sync>,
}

impl Store {
    /// Creates the store of a new member. Each founder of a cluster is given the same `founders`,
    /// in any order. Without `founders`, the member waits for a leader to
    /// [admit](crate::Log::admit) it.
    pub fn create(disk: impl Disk, me: Member, founders: Option<Vec<Member>>) -> Result<()> {
        let first = founders.map(|founders| founding_entry(&me, founders)).transpose()?;
        let disk: Arc<dyn Disk> = Arc::new(disk);
        disk.make_folder("").map_err(files::about(&*disk, ""))?;
        let _lock = lock(&*disk)?;
        if holds_a_store(&*disk)? {
            return Err(StoreError::Exists { path: disk.locate("") });
        }

        let member = me.encode_to_vec();
        NamedFile::create(
            &*disk,
            DRAFT_IDENTITY,
            &[&checksum(&[&member]).to_le_bytes()[..], &member].concat(),
        )?;
        for folder in [LOG, ATTACHMENTS] {
            disk.make_folder(folder).map_err(files::about(&*disk, folder))?;
        }
        files::sync_folder(&*disk, "")?;
        let mut appender = Appender::begin(disk.clone(), 1, me.id)?;
        // The empty frame keeps the first frame from being the last, so that damage to the first
        // cannot pass for a torn write.
        for mut frame in
            [Frame { entries: first.into_iter().collect(), ..Frame::default() }, Frame::default()]
        {
            appender.write(&mut frame)?;
            appender.sync()?;
        }
        disk.rename(DRAFT_IDENTITY, IDENTITY).map_err(files::about(&*disk, IDENTITY))?;
        files::sync_folder(&*disk, "")
    }

    /// Reads and checks the whole log. This never creates a log, because a member that has lost its
    /// disk has lost its votes too.
    pub fn open(disk: impl Disk) -> Result<Self> {
        Self::open_with(Arc::new(disk), |_| ())
    }

    /// Like [`open`](Self::open), but reads only the segments that have no manifest yet. A running
    /// [`Log`](crate::Log) checks the others in the background.
    pub fn open_from_manifests(disk: impl Disk) -> Result<Self> {
        Self::open_with(Arc::new(disk), |recovery| while recovery.skip_segment() {})
    }

    fn open_with(disk: Arc<dyn Disk>, skip: impl FnOnce(&mut Recovery)) -> Result<Self> {
        if !holds_a_store(&*disk)? {
            return Err(StoreError::Empty { path: disk.locate("") });
        }
        let lock = lock(&*disk)?;
        let me = read_identity(&*disk)?;
        let mut recovery = Recovery::new(disk.clone())?;
        if recovery.scan.segment.member != me.id {
            return Err(recovery.scan.segment.file.damaged(0, "another member wrote it"));
        }
        skip(&mut recovery);
        while recovery.read_frame()? {}
        recovery.check_pack()?;

        let Recovery { scan, state, pack_length } = recovery;
        let ends = FileEnds { segment: scan.offset, pack: pack_length };
        files::sync_folder(&*disk, "")?;
        let appender = Appender::resume(disk.clone(), scan.segment.number, ends)?;
        if let Some(torn) = &scan.torn {
            tracing::warn!("cut {torn}");
        }
        Ok(Self { me, disk, state, appender, torn: scan.torn, lock })
    }

    pub fn me(&self) -> &Member {
        &self.me
    }

    /// The members as of the last entry. The list is empty until this member is admitted.
    pub fn members(&self) -> Vec<Member> {
        let membership = self.state.outline.memberships.last();
        membership
            .iter()
            .flat_map(|(_, membership)| membership.nodes())
            .map(|(_, member)| member.clone())
            .collect()
    }

    /// The torn write that `open` cut from the end of the log, if any.
    pub fn torn_tail(&self) -> Option<&TornTail> {
        self.torn.as_ref()
    }

    /// Whether the log has exactly this entry, and therefore every entry before it.
    pub fn holds(&self, position: &Position) -> bool {
        let entries = match self.state.find(position.index..position.index.saturating_add(1)) {
            EntryLocation::Memory(entries) => entries,
            EntryLocation::Disk(on_disk) => on_disk.read(&*self.disk).unwrap_or_default(),
        };
        entries.first().is_some_and(|entry| entry.position == *position)
    }

    /// Starts a new segment at this size, in place of 64 MiB, so that a short run has many.
    #[cfg(any(test, feature = "simulation"))]
    pub fn with_segment_bytes(mut self, bytes: u64) -> Self {
        self.appender.segment_bytes = bytes;
        self
    }
}

fn founding_entry(me: &Member, founders: Vec<Member>) -> Result<ChainedEntry> {
    let names: BTreeSet<&str> = founders.iter().map(|founder| founder.name.as_str()).collect();
    let by_id: BTreeMap<u64, Member> =
        founders.iter().map(|founder| (founder.id, founder.clone())).collect();
    if names.len() != founders.len() || by_id.len() != founders.len() || !founders.contains(me) {
        return Err(StoreError::BadFounders);
    }
    Ok(ChainedEntry::after(None, 0, EntryContent::membership(Membership::from(by_id))))
}

fn lock(disk: &dyn Disk) -> Result<Box<dyn Send + Sync>> {
    disk.lock().map_err(|cause| match cause.kind() {
        io::ErrorKind::WouldBlock => StoreError::InUse { path: disk.locate("") },
        _ => files::about(disk, "")(cause),
    })
}

/// Whether the disk has a store, or anything left of one.
fn holds_a_store(disk: &dyn Disk) -> Result<bool> {
    let names = match disk.list("") {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(false),
        names => names.map_err(files::about(disk, ""))?,
    };
    let has = |wanted| names.iter().any(|name| name == wanted);
    Ok(has(IDENTITY)
        || (has(LOG) && !has(DRAFT_IDENTITY) && files::last_segment(disk, LOG)?.is_some()))
}

fn read_identity(disk: &dyn Disk) -> Result<Member> {
    let file = NamedFile::open(disk, IDENTITY, Access::Read)?;
    let contents = file.read(0, file.size()?.clamp(4, MAX_IDENTITY_BYTES) as usize)?;
    let (mut stored, member) = contents.split_at(4);
    let intact = stored.get_u32_le() == checksum(&[member]);
    Member::decode(member)
        .ok()
        .filter(|_| intact)
        .ok_or_else(|| file.damaged(0, "it fails its checksum"))
}
