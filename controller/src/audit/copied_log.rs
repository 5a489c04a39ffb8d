//! A copy of a controller's log in a folder, and the reading of its events.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use muster_core::facts::Facts;
use muster_core::index::IndexedFacts;
use muster_core::view::audit::{
    AnnotatedEvent, AttemptSummary, EventMatcher, add_replaced, annotate, apply_and_note,
};
use muster_proto::v1::LoggedEvent;
use muster_raft::{AttachmentPacks, Committed, LogReader, StoreError};
use muster_slurm::units::{Attempt, Time};

use super::remarked_jobs::{RemarkedJobs, remarks_in};
use crate::replica::{batch, unfit};

/// The folders of a log's segments and, if they are there, of its attachments.
#[derive(Clone)]
pub struct CopiedLog {
    pub log: PathBuf,
    pub attachments: Option<PathBuf>,
}

/// Measures how many of a log's bytes have been read.
pub struct ReadProgress {
    sizes: Vec<u64>,
}

impl CopiedLog {
    /// `path` is a folder of segments, or a controller's whole data folder.
    pub fn at(path: &Path) -> Self {
        let inner = |name| Some(path.join(name)).filter(|folder| folder.is_dir());
        match inner("log") {
            Some(log) => Self { log, attachments: inner("attachments") },
            None => Self { log: path.to_owned(), attachments: None },
        }
    }

    pub fn reader(&self) -> Result<LogReader, StoreError> {
        LogReader::folder(&self.log)
    }

    pub fn packs(&self) -> Option<AttachmentPacks> {
        self.attachments.as_ref().map(AttachmentPacks::folder)
    }

    /// Reads events from the start of the log, and so needs no cache.
    pub fn events(&self, choice: EventMatcher) -> io::Result<EventReader> {
        let reader = self.reader().map_err(io::Error::other)?;
        Ok(EventReader::new(self.clone(), reader, IndexedFacts::from(Facts::default()), choice))
    }
}

impl ReadProgress {
    pub fn new(reader: &LogReader) -> Self {
        Self { sizes: reader.sizes() }
    }

    /// Returns the bytes that have been read, and the total.
    pub fn of(&self, reader: &LogReader) -> (u64, u64) {
        let read = reader.place().map_or(0, |place| {
            self.sizes.iter().take(place.segment as usize - 1).sum::<u64>() + place.offset
        });
        (read, self.sizes.iter().sum())
    }
}

/// Iterates over a log's entries, and yields the chosen events of each.
pub struct EventReader {
    copy: CopiedLog,
    reader: LogReader,
    progress: ReadProgress,
    state: IndexedFacts,
    choice: EventMatcher,
    indexes: RangeInclusive<u64>,
    /// Read at the first remark that may be chosen.
    remarked: Option<RemarkedJobs>,
    /// Whether the last of `indexes` has been read. What follows it may be damaged.
    is_done: bool,
}

impl EventReader {
    /// `state` must be the state before the reader's next entry.
    pub(super) fn new(
        copy: CopiedLog,
        reader: LogReader,
        state: IndexedFacts,
        choice: EventMatcher,
    ) -> Self {
        let progress = ReadProgress::new(&reader);
        Self {
            copy,
            progress,
            reader,
            state,
            choice,
            indexes: 0..=u64::MAX,
            remarked: None,
            is_done: false,
        }
    }

    /// Keeps only the events of these entries.
    pub fn within(self, indexes: RangeInclusive<u64>) -> Self {
        Self { indexes, ..self }
    }

    pub fn progress(&self) -> (u64, u64) {
        self.progress.of(&self.reader)
    }

    fn of(&mut self, entry: &Committed) -> io::Result<Vec<LoggedEvent>> {
        let state = &mut self.state;
        let term = entry.position.term;
        let Some(batch) = batch(entry)?.filter(|batch| state.accepts(batch, term).is_some()) else {
            return Ok(Vec::new());
        };
        let (ended, replaced) =
            apply_and_note(state, &batch, term).map_err(|cause| unfit(entry, cause))?;
        if Time(batch.time_ms) < self.choice.window.since
            || entry.position.index < *self.indexes.start()
        {
            return Ok(Vec::new());
        }
        if self.remarked.is_none()
            && remarks_in(&batch).next().is_some()
            && self.choice.may_pick(&batch)
        {
            let open = || self.copy.reader().map_err(io::Error::other);
            self.remarked = Some(RemarkedJobs::read(open)?);
        }
        let remarked = self.remarked.as_ref();
        let ended = BTreeMap::from_iter(ended.into_iter().map(|job| (job.attempt, Arc::new(job))));
        let find = |wanted: Attempt| {
            let live = || state.job(wanted.job);
            // An array's throttle may be changed after the job with its id has ended.
            let other_part = || state.job(state.array_parts().parts(wanted.job).next()?);
            let any = || {
                ended
                    .range(wanted..)
                    .next()
                    .filter(|(attempt, _)| attempt.job == wanted.job)
                    .map(|(_, job)| job)
            };
            let long_ended = || remarked.and_then(|it| it.attempts(wanted.job).first());
            let job = ended
                .get(&wanted)
                .or_else(live)
                .or_else(any)
                .or_else(long_ended)
                .or_else(other_part);
            io::Result::Ok(job.map(|job| Arc::new(AttemptSummary::from(&**job))))
        };
        let mut all = annotate(entry.position.index, batch, find)?;
        add_replaced(&mut all, replaced);
        if let Some(remarked) = remarked {
            all.iter_mut().for_each(|event| remarked.complete(event));
        }
        Ok(all.iter().filter_map(|it| self.choice.pick(it, AnnotatedEvent::with_changes)).collect())
    }
}

impl Iterator for EventReader {
    type Item = io::Result<Vec<LoggedEvent>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.is_done || self.state.now() > self.choice.window.until {
            return None;
        }
        match self.reader.next()? {
            Ok(entry) => {
                self.is_done = entry.position.index >= *self.indexes.end();
                (entry.position.index <= *self.indexes.end()).then(|| self.of(&entry))
            }
            Err(error) => Some(Err(io::Error::other(error))),
        }
    }
}
