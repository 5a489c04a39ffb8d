//! A log that stays open, for a reader such as the dashboard that asks about many moments.

use std::sync::{Arc, Mutex, PoisonError};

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
    copy: Option<(CopiedLog, Mutex<EndOfCopy>)>,
}

/// The cluster as of a copy's last entry, and the sizes of the segments when that was read.
struct EndOfCopy {
    cluster: Arc<HistoricalSource>,
    sizes: Vec<u64>,
}

fn sizes(files: &CopiedLog) -> Vec<u64> {
    files.reader().map(|reader| reader.sizes()).unwrap_or_default()
}

impl OpenLog {
    /// A copy is indexed up to its end, in the folder `cache` under the user's cache. Only one process can
    /// use that index at a time.
    pub async fn open(source: &LogSource, cache: &str) -> Result<Self, Exit> {
        let copy = match source.copy()? {
            Some(files) => {
                let sizes = sizes(&files);
                let end = source::resolve_moment(source.archive(cache)?, Moment::default()).await?;
                Some((files, EndOfCopy { cluster: end.into(), sizes }.into()))
            }
            None => ClusterConnection::find().map(|_| None)?,
        };
        Ok(Self { copy })
    }

    /// Returns the cluster as of a copy's last entry, or `None` for the live cluster. A copy that has
    /// grown, as a shadow's log does, is read on. If that fails, the earlier end stands.
    pub fn end_of_copy(&self) -> Option<Arc<HistoricalSource>> {
        let (files, end) = self.copy.as_ref()?;
        let mut end = end.lock().unwrap_or_else(PoisonError::into_inner);
        let sizes = sizes(files);
        if sizes != end.sizes
            && let Some(archive) = source::archive_of(&end.cluster).cloned()
            && let Ok(cluster) = source::moment_of_copy(archive, Moment::default())
        {
            *end = EndOfCopy { cluster: cluster.into(), sizes };
        }
        Some(end.cluster.clone())
    }

    /// Resolves a moment to an entry of this log.
    pub async fn resolve_moment(&self, moment: Moment) -> Result<HistoricalSource, Exit> {
        let archive = self.end_of_copy().and_then(|end| source::archive_of(&end).cloned());
        source::resolve_moment(archive, moment).await
    }

    /// Checks the log as `muster log verify` does without `--head`.
    pub async fn verify(&self) -> Result<VerificationReport, Exit> {
        verify::check(self.copy.as_ref().map(|(files, _)| files.clone()), Vec::new()).await
    }
}
