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
use tracing::warn;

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
}

impl TextReader {
    pub fn new<R: Runtime>(log: Log<R>, history: HistoryIndex) -> Self {
        let source = Box::new(move |index, name: AttachmentName| log.attachment(index, &name.0));
        Self { history, source, known: Mutex::default() }
    }

    /// Returns `None` if the texts have been erased.
    pub fn try_read(&self, name: AttachmentName) -> io::Result<Option<Vec<String>>> {
        let indexed = self.history.attachment_entry(name)?;
        let carrier = indexed.carrier().filter(|_| indexed.parts == PayloadParts::TEXTS);
        let bytes = carrier.map(|index| (self.source)(index, name)).transpose()?.flatten();
        Ok(bytes.map(PrivateTexts::decode).transpose()?.map(|stored| stored.texts))
    }

    /// As [`try_read`](Self::try_read), for an answer that is still of use without the texts.
    pub fn read(&self, name: AttachmentName) -> Option<Vec<String>> {
        let mut known = lock(&self.known);
        if known.len() == REMEMBERED {
            known.pop_first();
        }
        let read = || {
            self.try_read(name)
                .inspect_err(|cause| warn!("cannot read an attachment: {cause}"))
                .ok()?
        };
        known.entry(name).or_insert_with(read).clone()
    }
}
