//! A log that stays open, for a reader such as the dashboard that asks about many moments.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use muster_client::console::Exit;
use muster_client::{ClusterConnection, HistoricalSource};
use muster_commands::queries::refusals::granted;
use muster_controller::audit::{CachedLogCopy, CopiedLog};
use muster_proto::v1::query::Subject;
use muster_proto::v1::verification::Result as Outcome;
use muster_proto::v1::{HeadQuery, Moment, Verification};

use super::source::{self, LogSource};
use super::verify::{self, VerificationReport};

/// How many processes of one user may keep copies of the same controller's log open. Each has an index.
const MOST_OPEN: usize = 16;

/// The live cluster's log, or a copied log with its index.
///
/// After [`open`](Self::open), resolve any moment with [`resolve_moment`](Self::resolve_moment),
/// and give the result to [`ClusterConnection::as_of`] to read the cluster as it was then. A copy that
/// is found to be damaged is read as if it ended before the damage.
pub struct OpenLog {
    copy: Option<OpenCopy>,
}

struct OpenCopy {
    files: CopiedLog,
    /// `None` if the first segment cannot be opened.
    archive: Option<Arc<CachedLogCopy>>,
    end: Mutex<EndOfCopy>,
}

/// The cluster as of a copy's last sound entry, and the sizes of the segments when that was read.
struct EndOfCopy {
    /// `None` if the damage comes before the cluster's founding.
    cluster: Option<Arc<HistoricalSource>>,
    sizes: Vec<u64>,
}

impl OpenLog {
    /// A copy is indexed up to its end.
    pub fn open(source: &LogSource) -> Result<Self, Exit> {
        let copy = match source.copy()? {
            Some(files) => Some(OpenCopy::open(files)?),
            None => ClusterConnection::find().map(|_| None)?,
        };
        Ok(Self { copy })
    }

    pub fn is_copy(&self) -> bool {
        self.copy.is_some()
    }

    /// Returns the cluster as of a copy's last sound entry, or `None` for the live cluster.
    pub fn end_of_copy(&self) -> Result<Option<Arc<HistoricalSource>>, Exit> {
        let unsound = || Exit::error("No part of this copy is sound, so there is nothing to show.");
        self.copy.as_ref().map(|copy| copy.latest_end().ok_or_else(unsound)).transpose()
    }

    /// Resolves a moment to an entry of this log.
    pub async fn resolve_moment(&self, moment: Moment) -> Result<HistoricalSource, Exit> {
        let archive = self.end_of_copy()?.and_then(|end| source::archive_of(&end).cloned());
        source::resolve_moment(archive, moment).await
    }

    /// Whether [`verify`](Self::verify) is open to this user. The cluster logs a refused verification,
    /// and does not log this question.
    pub async fn may_verify(&self) -> Result<bool, Exit> {
        if self.is_copy() {
            return Ok(true);
        }
        Ok(granted(ClusterConnection::find()?.read(Subject::Head(HeadQuery {})).await?)?.may_verify)
    }

    /// Checks the log as `muster log verify` does without `--head`.
    pub async fn verify(&self) -> Result<VerificationReport, Exit> {
        let Some(copy) = &self.copy else { return verify::check(None, Vec::new()).await };
        let checked = verify::check_copy(&copy.files, Vec::new());
        copy.end_with_sound_part(&checked);
        Ok(verify::summarise(&[checked], copy.files.attachments.is_some(), &[]))
    }
}

impl OpenCopy {
    fn open(files: CopiedLog) -> Result<Self, Exit> {
        let caches = source::caches()?;
        let folders = (1..=MOST_OPEN).map(|number| caches.join(format!("web-{number}")));
        let sizes = sizes(&files);
        let archive = match CachedLogCopy::open_first_free(files.clone(), folders) {
            Ok(archive) => Ok(Arc::new(archive)),
            Err(cause) if files.reader().is_ok() => return Err(Exit::error(cause)),
            Err(cause) => Err(cause.to_string()),
        };
        let end = archive.clone().map_err(Exit::error).and_then(end_of);
        let cluster = end.as_ref().ok().cloned();
        let copy = Self { files, archive: archive.ok(), end: EndOfCopy { cluster, sizes }.into() };
        if let Err(exit) = end {
            let checked = verify::check_copy(&copy.files, Vec::new());
            // A folder with no segment to find fault with is no copy of a log.
            let has_damage = matches!(&checked.result, Some(Outcome::Flaw(flaw))
                if checked.entries > 0 || Path::new(&flaw.file).is_file());
            if !has_damage {
                return Err(exit);
            }
            copy.end_with_sound_part(&checked);
        }
        Ok(copy)
    }

    fn end(&self) -> MutexGuard<'_, EndOfCopy> {
        self.end.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A copy that has grown, as a shadow's log does, is read on. If that fails, the earlier end stands.
    fn latest_end(&self) -> Option<Arc<HistoricalSource>> {
        let mut end = self.end();
        let sizes = sizes(&self.files);
        if sizes != end.sizes
            && let Some(archive) = end.cluster.as_deref().and_then(source::archive_of)
            && let Ok(cluster) = end_of(archive.clone())
        {
            *end = EndOfCopy { cluster: Some(cluster), sizes };
        }
        end.cluster.clone()
    }

    /// Moves the end to the last entry that passed the check. An index that was built earlier lets a
    /// reader pass over damage, so only a check finds all of it.
    fn end_with_sound_part(&self, checked: &Verification) {
        let Some(archive) = &self.archive else { return };
        let is_sound = matches!(checked.result, Some(Outcome::Sound(_)));
        // A log whose last frame is torn needs no bound, and may yet grow.
        let whole =
            end_of(archive.clone()).ok().filter(|end| is_sound || end.index < checked.entries);
        let sound_part = || end_of(archive.through(checked.entries.checked_sub(1)?).into()).ok();
        let cluster = whole.or_else(sound_part);
        self.end().cluster = cluster;
    }
}

fn end_of(archive: Arc<CachedLogCopy>) -> Result<Arc<HistoricalSource>, Exit> {
    source::moment_of_copy(archive, Moment::default()).map(Arc::new)
}

fn sizes(files: &CopiedLog) -> Vec<u64> {
    files.reader().map(|reader| reader.sizes()).unwrap_or_default()
}
