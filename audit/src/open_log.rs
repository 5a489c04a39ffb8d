//! A log that stays open, for a reader such as the dashboard that asks about many moments.

use std::sync::Arc;

use muster_client::console::Exit;
use muster_client::{ClusterConnection, HistoricalSource};
use muster_controller::audit::CopiedLog;
use muster_proto::v1::Moment;

use super::source::{self, LogSource};
use super::verify::{self, VerificationReport};

/// The live cluster's log, or a copied log with its index.
///
/// After [`open`](Self::open), resolve any moment with [`resolve_moment`](Self::resolve_moment),
/// and give the result to [`ClusterConnection::as_of`] to read the cluster as it was then.
pub struct OpenLog {
    /// The copy's files, and the cluster as of the copy's last entry.
    copy: Option<(CopiedLog, Arc<HistoricalSource>)>,
}

impl OpenLog {
    /// A copy is indexed up to its end, in the folder `cache` under the user's cache. Only one process can
    /// use that index at a time.
    pub async fn open(source: &LogSource, cache: &str) -> Result<Self, Exit> {
        let copy = match source.copy()? {
            Some(files) => {
                let end = source::resolve_moment(source.archive(cache)?, Moment::default()).await?;
                Some((files, Arc::new(end)))
            }
            None => ClusterConnection::find().map(|_| None)?,
        };
        Ok(Self { copy })
    }

    /// Returns the cluster as of a copy's last entry, or `None` for the live cluster.
    pub fn end_of_copy(&self) -> Option<&Arc<HistoricalSource>> {
        self.copy.as_ref().map(|(_, end)| end)
    }

    /// Resolves a moment to an entry of this log.
    pub async fn resolve_moment(&self, moment: Moment) -> Result<HistoricalSource, Exit> {
        let archive = self.end_of_copy().and_then(|end| source::archive_of(end).cloned());
        source::resolve_moment(archive, moment).await
    }

    /// Checks the log as `muster log verify` does without `--head`.
    pub async fn verify(&self) -> Result<VerificationReport, Exit> {
        verify::check(self.copy.as_ref().map(|(files, _)| files.clone()), Vec::new()).await
    }
}
