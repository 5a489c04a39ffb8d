//! Checks a log from its first byte: the checksums, the hash chain, every event against the
//! invariants, and any attachments, heads and digests that are given.
//!
//! One thread reads, hashes and decodes, while another replays.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use bytes::Bytes;
use muster_core::facts::Facts;
use muster_core::index::IndexedFacts;
use muster_core::view::audit::check_signature;
use muster_proto::v1::verification::{self, Flaw, Sound};
use muster_proto::v1::{Batch, Head, Verification};
use muster_raft::{AttachmentPacks, FrameAddress, LogReader, Position, StoreError};
use muster_slurm::units::AttachmentName;
use prost::Message;

use super::attachments::AttachmentChecker;
use super::copied_log::ReadProgress;
use crate::replica::{LAYOUT, StateDigest, digest};

/// The size of a chunk of entries. A chunk is small enough to be still in the CPU's cache when it
/// is replayed.
const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_AHEAD: usize = 4;

/// What to verify. Fill in the fields, then call [`run`](Self::run).
pub struct LogVerifier {
    pub reader: LogReader,
    pub packs: Option<AttachmentPacks>,
    /// The last entry to check. If it is `None`, the files must be whole to their end.
    pub through: Option<u64>,
    pub heads: Vec<Head>,
    /// The digests of a running controller's state, by log index.
    pub digests: BTreeMap<u64, StateDigest>,
}

struct DecodedEntry {
    position: Position,
    place: FrameAddress,
    batch: Option<Batch>,
    attachments: Vec<([u8; 32], Option<Bytes>)>,
}

#[derive(Default)]
struct EntryChunk {
    entries: Vec<DecodedEntry>,
    /// The bytes read by the end of this chunk, and the total.
    progress: (u64, u64),
}

struct CheckedReplay {
    state: IndexedFacts,
    checker: Option<AttachmentChecker>,
    /// The heads still to be checked, latest first.
    heads: Vec<Head>,
    digests: BTreeMap<u64, StateDigest>,
    /// The first entry that no head has vouched for.
    unproven: u64,
    last: Position,
    so_far: Verification,
}

/// A flaw's log index, its place in the files if that is known, and its cause.
type UnlocatedFlaw = (u64, Option<FrameAddress>, String);

impl LogVerifier {
    /// Verifies the log. `progress` is given the findings so far, the bytes read and the total, and
    /// may stop the work. `was_erased` says whether an erasure after the last checked entry
    /// explains a missing attachment.
    pub fn run(
        mut self,
        mut progress: impl FnMut(&Verification, (u64, u64)) -> ControlFlow<()>,
        was_erased: impl Fn(AttachmentName) -> bool,
    ) -> Verification {
        let mut replay = CheckedReplay::new(&mut self);
        let (read, replayed) = std::thread::scope(|scope| {
            let (to_replay, chunks) = sync_channel(CHUNKS_AHEAD);
            let (to_reuse, spent) = sync_channel(2 * CHUNKS_AHEAD);
            let context = scope.spawn(|| self.read(to_replay, spent));
            let replayed = chunks.into_iter().try_for_each(|chunk: EntryChunk| {
                chunk.entries.iter().try_for_each(|entry| replay.follow(entry))?;
                let stopped = (replay.so_far.entries, None, "it was stopped".into());
                progress(&replay.so_far, chunk.progress).continue_value().ok_or(stopped)?;
                // Memory is freed fastest by the thread that allocated it.
                let _ = to_reuse.try_send(chunk);
                Ok(())
            });
            (context.join().expect("it has said why"), replayed)
        });
        let locate = |(index, place, cause): UnlocatedFlaw| {
            let (file, offset) =
                place.map(|place| (self.reader.file(place), place.offset)).unwrap_or_default();
            flaw(index, file, offset, cause)
        };
        let sound = replayed
            .map_err(locate)
            .and(read)
            .and_then(|()| replay.finish(was_erased).map_err(locate));
        let result = sound.map_or_else(verification::Result::Flaw, verification::Result::Sound);
        Verification { result: Some(result), ..replay.so_far }
    }

    fn read(
        &mut self,
        to_replay: SyncSender<EntryChunk>,
        spent: Receiver<EntryChunk>,
    ) -> Result<(), Flaw> {
        let sizes = ReadProgress::new(&self.reader);
        loop {
            let mut chunk = spent.try_recv().unwrap_or_default();
            chunk.entries.clear();
            let filled = self.fill(&mut chunk.entries);
            chunk.progress = sizes.of(&self.reader);
            if to_replay.send(chunk).is_err() || filled?.is_break() {
                return Ok(());
            }
        }
    }

    /// Reads one chunk of entries. Returns `Break` after the last entry to check.
    fn fill(&mut self, entries: &mut Vec<DecodedEntry>) -> Result<ControlFlow<()>, Flaw> {
        let mut bytes = 0;
        while bytes < CHUNK_BYTES {
            let next = self.reader.next().transpose();
            let Some(entry) = next.map_err(|error| damage(self.reader.chained(), error))? else {
                return self.check_end().map(ControlFlow::Break);
            };
            let position = entry.position;
            let place = self.reader.place().expect("it gave an entry");
            let packed = self.packs.as_mut().map(|packs| self.reader.attachments(&entry, packs));
            let packed = packed
                .transpose()
                .map_err(|error| damage(position.index, error))?
                .unwrap_or_default();
            bytes += packed.iter().chain([&entry.body]).flatten().map(Bytes::len).sum::<usize>()
                + size_of::<DecodedEntry>();
            let batch = entry.body.map(Batch::decode).transpose();
            let batch = batch.map_err(|cause| {
                flaw(position.index, self.reader.file(place), place.offset, cause)
            })?;
            entries.push(DecodedEntry {
                position,
                place,
                batch,
                attachments: entry.attachments.into_iter().zip(packed).collect(),
            });
            if self.through == Some(position.index) {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Checks how the log ends. A controller would cut a torn frame, but in a copy the frame may as
    /// well be damaged.
    fn check_end(&self) -> Result<(), Flaw> {
        let next = self.reader.chained();
        match (self.reader.torn_tail(), self.through) {
            (Some(torn), _) => {
                let cause = "the last frame is damaged, or was being written as it was copied";
                Err(flaw(next, torn.file.clone(), torn.offset, cause))
            }
            (None, Some(through)) => {
                Err(flaw(next, PathBuf::new(), 0, format!("the log ends before #{through}")))
            }
            (None, None) => Ok(()),
        }
    }
}

fn flaw(index: u64, file: PathBuf, offset: u64, cause: impl ToString) -> Flaw {
    Flaw { index, file: file.display().to_string(), offset, cause: cause.to_string() }
}

fn lost_in_a_fork(Head { index, .. }: &Head) -> String {
    format!("the history has forked: a restore or a rebuild has lost the head of #{index}")
}

/// Describes the error that keeps the entries from `index` on from being read.
pub fn damage(index: u64, error: StoreError) -> Flaw {
    match error {
        StoreError::Damaged { file, offset, cause } => flaw(index, file, offset, cause),
        StoreError::Missing { file } => flaw(index, file, 0, "the file is missing"),
        other => flaw(index, PathBuf::new(), 0, other),
    }
}

impl CheckedReplay {
    fn new(verifier: &mut LogVerifier) -> Self {
        let mut heads = std::mem::take(&mut verifier.heads);
        heads.sort_by_key(|head| std::cmp::Reverse(head.index));
        Self {
            state: IndexedFacts::from(Facts::default()),
            checker: verifier.packs.is_some().then(AttachmentChecker::default),
            heads,
            digests: std::mem::take(&mut verifier.digests),
            unproven: 0,
            last: Position::default(),
            so_far: Verification::default(),
        }
    }

    fn follow(
        &mut self,
        DecodedEntry { position, place, batch, attachments }: &DecodedEntry,
    ) -> Result<(), UnlocatedFlaw> {
        let index = position.index;
        let so_far = &mut self.so_far;
        let fault = |cause: &dyn ToString| (index, Some(*place), cause.to_string());
        let stands = batch.as_ref().map(|batch| self.state.apply_checked(batch, position.term));
        let stands = stands.transpose().map_err(|breach| fault(&breach))?;
        let standing = batch.as_ref().filter(|_| stands == Some(true));
        if self
            .checker
            .as_mut()
            .is_some_and(|checker| !checker.follow(index, standing, attachments))
        {
            return Err(fault(&"an attachment is not what its name says"));
        }
        if self.digests.get(&index).is_some_and(|live| *live != digest(&self.state)) {
            return Err(fault(&"the running controller's state is not what its log gives"));
        }
        let erased = attachments.iter().filter(|(_, bytes)| bytes.is_none()).count();
        so_far.erased_attachments += erased as u64;
        so_far.attachments += (attachments.len() - erased) as u64;
        so_far.void_batches += u64::from(stands == Some(false));
        so_far.events += standing
            .iter()
            .flat_map(|batch| &batch.transactions)
            .map(|transaction| transaction.events.len() as u64)
            .sum::<u64>();
        so_far.entries = index + 1;
        self.last = *position;
        while let Some(head) = self.heads.pop_if(|head| head.index == index) {
            let first = if self.holds(&head) { index } else { self.unproven.min(index) };
            self.check_head(&head).map_err(|cause| (first, Some(*place), cause))?;
            self.unproven = index + 1;
        }
        Ok(())
    }

    fn holds(&self, head: &Head) -> bool {
        head.hash.eq_ignore_ascii_case(&hex::encode(self.last.hash))
    }

    fn check_head(&self, head: &Head) -> Result<(), String> {
        let index = head.index;
        let ca = self.state.founded().map_or("", |it| &it.ca_certificate);
        let is_held = self.holds(head);
        // A fork's first entry precedes its event, but already has the fork's second as its term.
        let is_term_later = (1..=self.last.term).contains(&(head.time_ms.unsigned_abs() / 1000));
        let has_forked = head.epoch < self.state.epoch() || is_term_later;
        match check_signature(head, ca) {
            Ok(_) if is_held => Ok(()),
            _ if !is_held && has_forked => Err(lost_in_a_fork(head)),
            Ok(signer) => {
                let signed =
                    signer.map(|name| format!(", which {name} signed,")).unwrap_or_default();
                Err(format!(
                    "the head of #{index}{signed} has another hash: the history up to there was rewritten"
                ))
            }
            Err(cause) if is_held => Err(format!("the head of #{index} was altered: {cause}")),
            Err(cause) => Err(format!(
                "the head of #{index} has another hash, and {cause}: it is of another history"
            )),
        }
    }

    fn finish(&self, was_erased: impl Fn(AttachmentName) -> bool) -> Result<Sound, UnlocatedFlaw> {
        let next = self.so_far.entries;
        if let Some(head) = self.heads.first().filter(|head| head.epoch < self.state.epoch()) {
            return Err((next, None, lost_in_a_fork(head)));
        }
        if let Some(head) = self.heads.first() {
            return Err((
                next,
                None,
                format!("the log is cut off: a head was given of #{}", head.index),
            ));
        }
        let missing = self.checker.iter().flat_map(|checker| &checker.missing);
        if let Some(index) =
            missing.filter(|(name, _)| !was_erased(**name)).map(|(_, index)| *index).min()
        {
            return Err((index, None, "an attachment is gone, and no event erased it".into()));
        }
        if next == 0 {
            return Err((0, None, "the log has no committed entry".into()));
        }
        Ok(Sound {
            cluster: self.state.config().cluster_name.clone(),
            time_ms: self.state.now().0,
            hash: self.last.hash.to_vec().into(),
            digest: digest(&self.state).to_vec().into(),
            layout: LAYOUT.into(),
            epoch: self.state.epoch(),
        })
    }
}
