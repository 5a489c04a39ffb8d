//! Answers queries about any moment of a copied log. Only the log's segments are trusted. Landmarks
//! and a history index are built in a cache, as far as the log has had to be read.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use muster_core::index::IndexedFacts;
use muster_core::view::audit::EventMatcher;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Moment, Refusal, User};
use muster_raft::LogReader;
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::Time;

use super::copied_log::{CopiedLog, EventReader, ReadProgress};
use crate::error::RequestError;
use crate::query::answer::StartedAnswer;
use crate::query::context::QueryContext;
use crate::replica::{
    HistoryStore, Landmark, RedbHistoryStore, ReplicaSnapshot, check_complete, clock_at,
};

/// The least number of log bytes between two landmarks.
const LANDMARK_BYTES: u64 = 1 << 20;

/// A copied log with its cache. Call [`open`](Self::open), then [`at`](Self::at) or
/// [`events`](Self::events) any number of times.
#[derive(Clone)]
pub struct CachedLogCopy {
    copy: CopiedLog,
    cache: PathBuf,
    store: Arc<dyn HistoryStore>,
    /// No entry after this one is read.
    last_index: u64,
    /// The lock by which [`open_first_free`](Self::open_first_free) has the cache.
    _claim: Option<Arc<File>>,
}

/// One moment of a copied log. It answers queries as a controller would have answered root.
pub struct ArchiveMoment {
    context: QueryContext,
    cache: PathBuf,
}

impl CachedLogCopy {
    /// Opens the log's cache, which is a folder of its own in `caches`. If another process has that
    /// folder, this calls `is_taken` and waits.
    pub fn open(copy: CopiedLog, caches: &Path, is_taken: impl FnOnce()) -> io::Result<Self> {
        let mut reader = copy.reader().map_err(io::Error::other)?;
        let cache = caches.join(cache_name(&reader));
        let store = RedbHistoryStore::open(&cache, is_taken).map_err(in_cache(&cache))?;
        // If the log still has the last landmark's hash, the hash chain vouches for the whole
        // cache. Otherwise the cache is cleared.
        let last = check_complete(&store).and_then(|_| Landmark::before(&store, Moment::default()));
        if !last.is_ok_and(|last| last.is_some_and(|last| resume(&mut reader, last))) {
            store.clear().map_err(in_cache(&cache))?;
        }
        Ok(Self { copy, cache, store: Arc::new(store), last_index: u64::MAX, _claim: None })
    }

    /// Opens the log's cache in the first of `folders` where no other process has it, and so never
    /// waits. All copies of one controller's log have the same cache.
    pub fn open_first_free(
        copy: CopiedLog,
        folders: impl IntoIterator<Item = PathBuf>,
    ) -> io::Result<Self> {
        let name = cache_name(&copy.reader().map_err(io::Error::other)?);
        for caches in folders {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&caches);
            let claim = made.and_then(|()| File::create(caches.join(format!("{name}.lock"))));
            let claim = claim.map_err(in_cache(&caches))?;
            if claim.try_lock().is_ok() {
                return Ok(Self {
                    _claim: Some(claim.into()),
                    ..Self::open(copy, &caches, || ())?
                });
            }
        }
        Err(io::Error::other("too many copies of this log are open; close one of them"))
    }

    /// The same copy as if it ended with this entry. That leaves out any damage after the entry.
    pub fn through(&self, last_index: u64) -> Self {
        Self { last_index, ..self.clone() }
    }

    /// Replays the log up to `moment`. `progress` is given the bytes of the log that have been
    /// read, and the total.
    pub fn at(
        &self,
        moment: Moment,
        mut progress: impl FnMut(u64, u64),
    ) -> io::Result<Result<ArchiveMoment, Refusal>> {
        let (mut reader, mut snapshot) = self.before(moment)?;
        let last =
            Landmark::before(&*self.store, Moment::default()).map_err(in_cache(&self.cache))?;
        let mut due = last.map_or(LANDMARK_BYTES, |it| it.next_at);
        let sizes = ReadProgress::new(&reader);
        let mut goes_on = false;
        while snapshot.position().is_none_or(|it| it.index < self.last_index)
            && let Some(entry) = reader.next().transpose().map_err(io::Error::other)?
        {
            goes_on = snapshot.replay_towards(moment, &entry)?.is_break();
            if goes_on {
                break;
            }
            if snapshot.has_reached(due) {
                let made = snapshot.make_landmark(
                    &*self.store,
                    &snapshot.encode(),
                    reader.place(),
                    LANDMARK_BYTES,
                );
                due = made.map_err(in_cache(&self.cache))?.next_at;
                snapshot.forget_rows();
                let (read, all) = sizes.of(&reader);
                progress(read, all);
            }
        }
        // Nothing is known of the time after the last entry.
        let latest = if goes_on { Time::FOR_EVER } else { snapshot.state.now() };
        Ok(snapshot.finish_replay(moment).map(|snapshot| {
            let now = clock_at(moment, &snapshot.state, latest);
            let current = snapshot.state.clone();
            let context =
                QueryContext::new(snapshot.view(self.store.clone()), now, User::default(), current);
            ArchiveMoment { context, cache: self.cache.clone() }
        }))
    }

    /// Reads events from the last landmark before entry `first`. If `first` is 0, it reads from the
    /// last landmark before the choice's window.
    pub fn events(&self, choice: EventMatcher, first: u64) -> io::Result<EventReader> {
        let moment =
            Moment { index: first.checked_sub(1), time_ms: Some(choice.window.since.0 - 1) };
        let (reader, snapshot) = self.before(moment)?;
        Ok(EventReader::new(self.copy.clone(), reader, snapshot.state, choice))
    }

    fn before(&self, moment: Moment) -> io::Result<(LogReader, ReplicaSnapshot<IndexedFacts>)> {
        let mut reader = self.copy.reader().map_err(io::Error::other)?;
        let nearest = Landmark::before(&*self.store, moment).map_err(in_cache(&self.cache))?;
        let moment = match nearest.is_some_and(|it| it.position.index >= self.last_index) {
            true => Moment { index: Some(self.last_index.saturating_sub(1)), time_ms: None },
            false => moment,
        };
        let (landmark, snapshot) =
            ReplicaSnapshot::before(&*self.store, moment).map_err(in_cache(&self.cache))?;
        match landmark {
            Some(landmark) if !resume(&mut reader, landmark) => Err(io::Error::other(format!(
                "{} no longer has entry {} where it had it; run `muster log verify`",
                self.copy.log.display(),
                landmark.position.index
            ))),
            _ => Ok((reader, snapshot)),
        }
    }
}

/// The number rises when the folder's layout changes, so that two releases never share one.
fn cache_name(reader: &LogReader) -> String {
    format!("{}-2", hex::encode(reader.fingerprint()))
}

fn resume(reader: &mut LogReader, landmark: Landmark) -> bool {
    landmark.place.is_some_and(|place| reader.resume(place, landmark.position))
}

fn in_cache(cache: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| {
        io::Error::other(format!("the cache {}, which may be deleted: {cause}", cache.display()))
    }
}

impl ArchiveMoment {
    /// Returns an empty answer with this moment's index and time.
    pub fn heading(&self) -> Answer {
        self.context.heading()
    }

    pub fn answer(&self, subject: Subject) -> io::Result<Answer> {
        let begun = match subject {
            // Payloads are not read from a copy, so the query is refused as for another user's job.
            Subject::Payload(_) => Err(refuse(Code::AccessDenied).into()),
            subject => self.context.begin(subject),
        };
        match begun {
            Ok(StartedAnswer::Whole(answer)) => Ok(*answer),
            Ok(StartedAnswer::Paged(mut selection)) => {
                let mut answer =
                    self.context.page(&mut selection).map_err(in_cache(&self.cache))?;
                while !selection.is_empty() {
                    let page = self.context.page(&mut selection).map_err(in_cache(&self.cache))?;
                    muster_proto::pages::merge(&mut answer, page);
                }
                Ok(answer)
            }
            Err(RequestError::Refused(refusal)) => {
                Ok(Answer { refused: Some(refusal), ..Answer::default() })
            }
            Err(RequestError::Storage(error)) => Err(in_cache(&self.cache)(error)),
            Err(RequestError::Unavailable) => Err(io::ErrorKind::Interrupted.into()),
        }
    }
}
