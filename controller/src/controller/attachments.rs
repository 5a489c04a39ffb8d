//! Reads attachments back from the log.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use muster_core::facts::PayloadNames;
use muster_raft::Runtime;
use muster_slurm::units::AttachmentName;

use super::Controller;
use crate::platform::Platform;
use crate::replica::AttachmentIndexEntry;

impl<P: Platform> Controller<P> {
    pub(crate) async fn payload_parts(
        self: &Arc<Self>,
        names: PayloadNames,
    ) -> io::Result<[Option<Bytes>; 3]> {
        // A stream to a frozen agent is not polled, so the turn is held by a task of its own.
        let controller = self.clone();
        P::Runtime::spawn(async move { controller.read_payload_parts(names).await }).await?
    }

    async fn read_payload_parts(&self, names: PayloadNames) -> io::Result<[Option<Bytes>; 3]> {
        let _turn = self.payload_turns.acquire().await;
        let history = self.replica.view().history;
        let names = names.all();
        let look_up = move || names.map(|name| history.attachment_entry(name));
        let [script, environment, invocation] = P::Runtime::blocking(look_up).await?;
        let script = self.read_attachment(names[0], script?);
        let environment = self.read_attachment(names[1], environment?);
        let invocation = self.read_attachment(names[2], invocation?);
        futures_util::try_join!(script, environment, invocation).map(Into::into)
    }

    /// Reads an attachment from the log. Returns `None` if it has been erased.
    pub(crate) async fn attachment(&self, name: AttachmentName) -> io::Result<Option<Bytes>> {
        let history = self.replica.view().history;
        let indexed = P::Runtime::blocking(move || history.attachment_entry(name)).await??;
        self.read_attachment(name, indexed).await
    }

    async fn read_attachment(
        &self,
        name: AttachmentName,
        indexed: AttachmentIndexEntry,
    ) -> io::Result<Option<Bytes>> {
        match indexed.carrier() {
            Some(index) => self.log.attachment(index, &name.0).await,
            None if indexed.erased.is_some() => Ok(None),
            None => Err(io::Error::other("an attachment is not indexed")),
        }
    }
}
