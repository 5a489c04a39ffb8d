//! A copy of a controller's files, and its events.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use muster_core::audit::{Brief, Choice, annotate};
use muster_core::state::{Facts, State};
use muster_proto::v1::LoggedEvent;
use muster_raft::{Committed, Packs, Reader, StoreError};
use muster_slurm::units::{Attempt, Time};

use crate::replica::{batch, unfit};

#[derive(Clone)]
pub struct Copy {
    pub log: PathBuf,
    pub attachments: Option<PathBuf>,
}

/// How many of a log's bytes have been read.
pub struct Progress {
    sizes: Vec<u64>,
}

impl Copy {
    /// A folder of segments, or a controller's whole folder.
    pub fn at(path: &Path) -> Self {
        let inner = |name| Some(path.join(name)).filter(|folder| folder.is_dir());
        match inner("log") {
            Some(log) => Self { log, attachments: inner("attachments") },
            None => Self { log: path.to_owned(), attachments: None },
        }
    }

    pub fn reader(&self) -> Result<Reader, StoreError> {
        Reader::folder(&self.log)
    }

    pub fn packs(&self) -> Option<Packs> {
        self.attachments.as_ref().map(Packs::folder)
    }

    /// From the start, and so with no need of a cache.
    pub fn events(&self, choice: Choice) -> io::Result<Events> {
        let reader = self.reader().map_err(io::Error::other)?;
        Ok(Events::new(reader, State::for_replay(Facts::default()), choice))
    }
}

impl Progress {
    pub fn new(reader: &Reader) -> Self {
        Self { sizes: reader.sizes() }
    }

    /// What has been read, and all that there is.
    pub fn of(&self, reader: &Reader) -> (u64, u64) {
        let read = reader.place().map_or(0, |place| {
            self.sizes.iter().take(place.segment as usize - 1).sum::<u64>() + place.offset
        });
        (read, self.sizes.iter().sum())
    }
}

/// The chosen events of each entry in turn.
pub struct Events {
    reader: Reader,
    progress: Progress,
    state: State,
    choice: Choice,
    indexes: RangeInclusive<u64>,
}

impl Events {
    /// `state` is the one before the reader's next entry.
    pub(super) fn new(reader: Reader, state: State, choice: Choice) -> Self {
        Self { progress: Progress::new(&reader), reader, state, choice, indexes: 0..=u64::MAX }
    }

    /// Only of these entries.
    pub fn within(self, indexes: RangeInclusive<u64>) -> Self {
        Self { indexes, ..self }
    }

    pub fn progress(&self) -> (u64, u64) {
        self.progress.of(&self.reader)
    }

    fn of(&mut self, entry: &Committed) -> io::Result<Vec<LoggedEvent>> {
        let (state, term) = (&mut self.state, entry.position.term);
        let Some(batch) = batch(entry)?.filter(|batch| state.accepts(batch, term).is_some()) else {
            return Ok(Vec::new());
        };
        let ended = state.apply(&batch, term).map_err(|cause| unfit(entry, cause))?;
        if Time(batch.time_ms) < self.choice.window.since
            || entry.position.index < *self.indexes.start()
        {
            return Ok(Vec::new());
        }
        let ended = BTreeMap::from_iter(ended.into_iter().map(|job| (job.attempt, Arc::new(job))));
        // An array's throttle may be changed after the job with its id has ended.
        let find = |wanted: Attempt| {
            let live = || {
                state.job(wanted.job).or_else(|| state.job(state.kin().parts(wanted.job).next()?))
            };
            let any =
                || ended.range(wanted..).next().filter(|it| it.0.job == wanted.job).map(|it| it.1);
            let job = ended.get(&wanted).or_else(live).or_else(any);
            io::Result::Ok(job.map(|job| Arc::new(Brief::from(&**job))))
        };
        let all = annotate(entry.position.index, batch, find)?.into_iter().map(|it| it.logged);
        Ok(all.filter(|logged| self.choice.picks(logged)).collect())
    }
}

impl Iterator for Events {
    type Item = io::Result<Vec<LoggedEvent>>;

    fn next(&mut self) -> Option<Self::Item> {
        let entry =
            (self.state.now() <= self.choice.window.until).then(|| self.reader.next())??;
        match entry {
            Ok(entry) => (entry.position.index <= *self.indexes.end()).then(|| self.of(&entry)),
            Err(error) => Some(Err(io::Error::other(error))),
        }
    }
}
