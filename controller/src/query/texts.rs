//! Reads [private texts](muster_slurm::private_texts) back from their attachments.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

use bytes::Bytes;
use muster_core::policy::retention::PayloadParts;
use muster_proto::v1::PrivateTexts;
use muster_raft::{Log, Runtime};
use muster_slurm::units::AttachmentName;
use prost::Message;

use crate::lock::lock;
use crate::replica::HistoryIndex;

/// How many attachments one reader remembers. Most jobs of one user share an address.
const REMEMBERED: usize = 4096;

type AttachmentSource = dyn Fn(u64, AttachmentName) -> io::Result<Option<Bytes>> + Send + Sync;

/// Serves one query, so that it holds no text for long after an erasure. The methods block.
pub struct TextReader {
    history: HistoryIndex,
    source: Box<AttachmentSource>,
    known: Mutex<BTreeMap<AttachmentName, Option<Vec<String>>>>,
    /// The first error that `read` has met.
    failure: Mutex<Option<io::Error>>,
}

impl TextReader {
    pub fn new<R: Runtime>(log: Log<R>, history: HistoryIndex) -> Self {
        let source = Box::new(move |index, name: AttachmentName| log.attachment(index, &name.0));
        Self { history, source, known: Mutex::default(), failure: Mutex::default() }
    }

    /// Returns `None` if the texts have been erased.
    pub fn try_read(&self, name: AttachmentName) -> io::Result<Option<Vec<String>>> {
        let indexed = self.history.attachment_entry(name)?;
        let carrier = indexed.carrier().filter(|_| indexed.parts == PayloadParts::TEXTS);
        let bytes = carrier.map(|index| (self.source)(index, name)).transpose()?.flatten();
        Ok(bytes.map(PrivateTexts::decode).transpose()?.map(|stored| stored.texts))
    }

    /// As [`try_read`](Self::try_read), for a callback that cannot fail. Call [`check`](Self::check)
    /// before the answer is sent, or a damaged text would pass for an erased one.
    pub fn read(&self, name: AttachmentName) -> Option<Vec<String>> {
        let mut known = lock(&self.known);
        if known.len() == REMEMBERED {
            known.pop_first();
        }
        let read = || {
            self.try_read(name).unwrap_or_else(|error| {
                lock(&self.failure).get_or_insert(error);
                None
            })
        };
        known.entry(name).or_insert_with(read).clone()
    }

    pub fn check(&self) -> io::Result<()> {
        lock(&self.failure).take().map_or(Ok(()), Err)
    }
}
