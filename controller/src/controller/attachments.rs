//! Reads attachments back from the log.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use muster_core::facts::PayloadNames;
use muster_raft::Runtime;
use muster_slurm::private_texts::{self, HasPrivateTexts};
use muster_slurm::units::AttachmentName;

use super::Controller;
use crate::platform::Platform;
use crate::query::texts::TextReader;
use crate::replica::HistoryIndex;

impl<P: Platform> Controller<P> {
    pub(crate) async fn payload_parts(
        self: &Arc<Self>,
        names: PayloadNames,
    ) -> io::Result<[Option<Bytes>; 3]> {
        // A stream to a frozen agent is not polled, so the turn is held by a task of its own.
        let controller = self.clone();
        let read = async move {
            let _turn = controller.payload_turns.acquire().await;
            let [script, environment, invocation] = controller.attachments(names.all()).await?;
            Ok([script?, environment?, invocation?])
        };
        P::Runtime::spawn(read).await?
    }

    /// Reads an attachment from the log. Returns `None` if it has been erased.
    pub(crate) async fn attachment(&self, name: AttachmentName) -> io::Result<Option<Bytes>> {
        let [read] = self.attachments([name]).await?;
        read
    }

    pub(crate) fn text_reader(&self, history: &HistoryIndex) -> TextReader {
        TextReader::new(self.log.clone(), history.clone())
    }

    /// Reads private texts from the log. Returns `None` if they have been erased.
    pub(crate) async fn texts(&self, name: AttachmentName) -> io::Result<Option<Vec<String>>> {
        let reader = self.text_reader(&self.replica.view().history);
        P::Runtime::blocking(move || reader.try_read(name)).await?
    }

    /// Puts a message's private texts back, unless they have been erased.
    pub(crate) async fn restore_texts(
        &self,
        message: &mut (dyn HasPrivateTexts + '_),
    ) -> io::Result<()> {
        if let Some(name) = private_texts::attachment(message) {
            let texts = self.texts(name).await?;
            private_texts::restore(message, |_| texts);
        }
        Ok(())
    }

    async fn attachments<const N: usize>(
        &self,
        names: [AttachmentName; N],
    ) -> io::Result<[io::Result<Option<Bytes>>; N]> {
        let history = self.replica.view().history;
        let log = self.log.clone();
        let read = move |name: AttachmentName| {
            let indexed = history.attachment_entry(name)?;
            match indexed.carrier() {
                Some(index) => log.attachment(index, &name.0),
                None if indexed.erased.is_some() => Ok(None),
                None => Err(io::Error::other("an attachment is not indexed")),
            }
        };
        P::Runtime::blocking(move || names.map(read)).await
    }
}
