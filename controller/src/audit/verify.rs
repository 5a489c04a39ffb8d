//! Checks a log from its first byte: checksums, the hash chain, every event against the invariants, and
//! whatever attachments, heads and digests there are to hold it against.
//!
//! One thread reads, hashes and decodes, while another replays.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use bytes::Bytes;
use muster_core::audit::check_signature;
use muster_core::state::{Facts, State};
use muster_proto::v1::verification::{self, Flaw, Sound};
use muster_proto::v1::{Batch, Head, Verification};
use muster_raft::{Packs, Place, Position, Reader, StoreError};
use muster_slurm::units::AttachmentName;
use prost::Message;

use super::Progress;
use super::secrets::Secrets;
use crate::replica::{Digest, LAYOUT, digest};

/// Of records. Small enough that a chunk is still in the cache when it is replayed.
const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_AHEAD: usize = 4;

pub struct Verifier {
    pub reader: Reader,
    pub packs: Option<Packs>,
    /// The last entry to check. Unset, the files must be whole to their end.
    pub through: Option<u64>,
    pub heads: Vec<Head>,
    /// By index, what the state of a running controller came to.
    pub digests: BTreeMap<u64, Digest>,
}

struct Entry {
    position: Position,
    place: Place,
    batch: Option<Batch>,
    attachments: Vec<([u8; 32], Option<Bytes>)>,
}

#[derive(Default)]
struct Chunk {
    entries: Vec<Entry>,
    /// Of bytes: those read by its end, and all.
    progress: (u64, u64),
}

struct Replay {
    state: State,
    secrets: Option<Secrets>,
    /// The latest first.
    heads: Vec<Head>,
    digests: BTreeMap<u64, Digest>,
    /// The first entry that no head has vouched for.
    unproven: u64,
    last: Position,
    so_far: Verification,
}

/// An index, perhaps a place, and a cause.
type Fault = (u64, Option<Place>, String);

impl Verifier {
    /// `progress` is told what has been found, how many bytes have been read and how many there are.
    /// `was_erased` says whether an erasure after the last entry accounts for a missing attachment.
    pub fn run(
        mut self,
        mut progress: impl FnMut(&Verification, (u64, u64)) -> ControlFlow<()>,
        was_erased: impl Fn(AttachmentName) -> bool,
    ) -> Verification {
        let mut replay = Replay::new(&mut self);
        let (read, replayed) = std::thread::scope(|scope| {
            let ((to_replay, chunks), (to_reuse, spent)) =
                (sync_channel(CHUNKS_AHEAD), sync_channel(2 * CHUNKS_AHEAD));
            let reading = scope.spawn(|| self.read(to_replay, spent));
            let replayed = chunks.into_iter().try_for_each(|chunk: Chunk| {
                chunk.entries.iter().try_for_each(|entry| replay.follow(entry))?;
                let stopped = (replay.so_far.entries, None, "it was stopped".into());
                progress(&replay.so_far, chunk.progress).continue_value().ok_or(stopped)?;
                // Memory is freed fastest by the thread that took it.
                let _ = to_reuse.try_send(chunk);
                Ok(())
            });
            (reading.join().expect("it has said why"), replayed)
        });
        let locate = |(index, place, cause): Fault| {
            let (file, offset) =
                place.map(|it| (self.reader.file(it), it.offset)).unwrap_or_default();
            flaw(index, file, offset, cause)
        };
        let sound = replayed
            .map_err(locate)
            .and(read)
            .and_then(|()| replay.finish(was_erased).map_err(locate));
        let result = sound.map_or_else(verification::Result::Flaw, verification::Result::Sound);
        Verification { result: Some(result), ..replay.so_far }
    }

    fn read(&mut self, to_replay: SyncSender<Chunk>, spent: Receiver<Chunk>) -> Result<(), Flaw> {
        let sizes = Progress::new(&self.reader);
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

    /// Breaks at the end.
    fn fill(&mut self, entries: &mut Vec<Entry>) -> Result<ControlFlow<()>, Flaw> {
        let mut bytes = 0;
        while bytes < CHUNK_BYTES {
            let next = self.reader.next().transpose();
            let Some(entry) = next.map_err(|error| damage(self.reader.chained(), error))? else {
                return self.check_end().map(ControlFlow::Break);
            };
            let (position, place) =
                (entry.position, self.reader.place().expect("it gave an entry"));
            let packed = self.packs.as_mut().map(|packs| self.reader.attachments(&entry, packs));
            let packed = packed
                .transpose()
                .map_err(|error| damage(position.index, error))?
                .unwrap_or_default();
            bytes += packed.iter().chain([&entry.body]).flatten().map(Bytes::len).sum::<usize>()
                + size_of::<Entry>();
            let batch = entry.body.map(Batch::decode).transpose();
            let batch = batch.map_err(|cause| {
                flaw(position.index, self.reader.file(place), place.offset, cause)
            })?;
            entries.push(Entry {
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

    /// A controller would cut a torn frame, but here it may as well be damage.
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

/// What keeps the entries from `index` on from being read.
pub fn damage(index: u64, error: StoreError) -> Flaw {
    match error {
        StoreError::Damaged { file, offset, cause } => flaw(index, file, offset, cause),
        StoreError::Missing { file } => flaw(index, file, 0, "the file is missing"),
        other => flaw(index, PathBuf::new(), 0, other),
    }
}

impl Replay {
    fn new(verifier: &mut Verifier) -> Self {
        let mut heads = std::mem::take(&mut verifier.heads);
        heads.sort_by_key(|head| std::cmp::Reverse(head.index));
        Self {
            state: State::for_replay(Facts::default()),
            secrets: verifier.packs.is_some().then(Secrets::default),
            heads,
            digests: std::mem::take(&mut verifier.digests),
            unproven: 0,
            last: Position::default(),
            so_far: Verification::default(),
        }
    }

    fn follow(
        &mut self,
        Entry { position, place, batch, attachments }: &Entry,
    ) -> Result<(), Fault> {
        let (index, so_far) = (position.index, &mut self.so_far);
        let fault = |cause: &dyn ToString| (index, Some(*place), cause.to_string());
        let stands = batch.as_ref().map(|batch| self.state.apply_checked(batch, position.term));
        let stands = stands.transpose().map_err(|breach| fault(&breach))?;
        let standing = batch.as_ref().filter(|_| stands == Some(true));
        if self.secrets.as_mut().is_some_and(|it| !it.follow(index, standing, attachments)) {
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
            .flat_map(|it| &it.transactions)
            .map(|it| it.events.len() as u64)
            .sum::<u64>();
        (so_far.entries, self.last) = (index + 1, *position);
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
        let (index, ca) = (head.index, self.state.founded().map_or("", |it| &it.ca_certificate));
        let is_held = self.holds(head);
        match check_signature(head, ca) {
            Ok(_) if is_held => Ok(()),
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

    fn finish(&self, was_erased: impl Fn(AttachmentName) -> bool) -> Result<Sound, Fault> {
        let next = self.so_far.entries;
        if let Some(head) = self.heads.first() {
            return Err((
                next,
                None,
                format!("the log is cut off: a head was given of #{}", head.index),
            ));
        }
        let missing = self.secrets.iter().flat_map(|secrets| &secrets.missing);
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
