//! Any moment of a copied log. It trusts the segments alone, and keeps landmarks and an index of its own
//! in a cache, as far as it has had to read.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use muster_core::audit::Choice;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Moment, Refusal, User};
use muster_raft::Reader;
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::Time;

use super::{Copy, Events, Progress};
use crate::answer::{Begun, Failure, Reading};
use crate::replica::{Landmark, RedbShelf, Shelf, Snapshot, check_layout, clock_at};

/// The least of the log that lies between two landmarks.
const LANDMARK_BYTES: u64 = 1 << 20;

pub struct Archive {
    copy: Copy,
    cache: PathBuf,
    shelf: Arc<dyn Shelf>,
}

/// One moment, which answers queries as a controller would have to root.
pub struct Past {
    reading: Reading,
    cache: PathBuf,
}

impl Archive {
    /// Each log has a folder of its own in `caches`. `is_taken` is called before a wait for that.
    pub fn open(copy: Copy, caches: &Path, is_taken: impl FnOnce()) -> io::Result<Self> {
        let mut reader = copy.reader().map_err(io::Error::other)?;
        let cache = caches.join(hex::encode(reader.fingerprint()));
        let shelf = RedbShelf::open(&cache, is_taken).map_err(blame(&cache))?;
        // The chain vouches for all that was derived before the last landmark, or else for none of it.
        let last = check_layout(&shelf).and_then(|()| Landmark::before(&shelf, Moment::default()));
        if !last.is_ok_and(|last| last.is_none_or(|last| resume(&mut reader, last))) {
            shelf.clear().map_err(blame(&cache))?;
        }
        Ok(Self { copy, cache, shelf: Arc::new(shelf) })
    }

    /// `progress` is told how many bytes of the log have been read, and how many it has.
    pub fn at(
        &self,
        moment: Moment,
        mut progress: impl FnMut(u64, u64),
    ) -> io::Result<Result<Past, Refusal>> {
        let (mut reader, mut snapshot) = self.before(moment)?;
        let last = Landmark::before(&*self.shelf, Moment::default()).map_err(blame(&self.cache))?;
        let (mut due, sizes) =
            (last.map_or(LANDMARK_BYTES, |it| it.next_at), Progress::new(&reader));
        let mut goes_on = false;
        while let Some(entry) = reader.next().transpose().map_err(io::Error::other)? {
            goes_on = snapshot.approach(moment, &entry)?.is_break();
            if goes_on {
                break;
            }
            if snapshot.has_reached(due) {
                let made = snapshot.make_landmark(&*self.shelf, reader.place(), LANDMARK_BYTES);
                due = made.map_err(blame(&self.cache))?.next_at;
                snapshot.forget_rows();
                let (read, all) = sizes.of(&reader);
                progress(read, all);
            }
        }
        // Nothing is known of the time after the last entry.
        let latest = if goes_on { Time::FOR_EVER } else { snapshot.state.now() };
        Ok(snapshot.arrive(moment).map(|()| {
            let (now, today) = (clock_at(moment, &snapshot.state, latest), snapshot.state.clone());
            let reading =
                Reading::new(snapshot.view(self.shelf.clone()), now, User::default(), today);
            Past { reading, cache: self.cache.clone() }
        }))
    }

    /// From the last landmark before `first`, or for 0 before the choice's window.
    pub fn events(&self, choice: Choice, first: u64) -> io::Result<Events> {
        let moment =
            Moment { index: first.checked_sub(1), time_ms: Some(choice.window.since.0 - 1) };
        let (reader, snapshot) = self.before(moment)?;
        Ok(Events::new(reader, snapshot.state, choice))
    }

    fn before(&self, moment: Moment) -> io::Result<(Reader, Snapshot)> {
        let mut reader = self.copy.reader().map_err(io::Error::other)?;
        let (landmark, snapshot) =
            Snapshot::before(&*self.shelf, moment).map_err(blame(&self.cache))?;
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

fn resume(reader: &mut Reader, landmark: Landmark) -> bool {
    landmark.place.is_some_and(|place| reader.resume(place, landmark.position))
}

fn blame(cache: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| {
        io::Error::other(format!("the cache {}, which may be deleted: {cause}", cache.display()))
    }
}

impl Past {
    /// With its index and its time.
    pub fn heading(&self) -> Answer {
        self.reading.heading()
    }

    pub fn answer(&self, subject: Subject) -> io::Result<Answer> {
        let begun = match subject {
            // A copy of the log has none, so they are as another user's.
            Subject::Payload(_) => Err(refuse(Code::AccessDenied).into()),
            subject => self.reading.begin(subject),
        };
        match begun {
            Ok(Begun::Whole(answer)) => Ok(*answer),
            Ok(Begun::Paged(mut selection)) => {
                let mut answer = self.reading.page(&mut selection).map_err(blame(&self.cache))?;
                while !selection.is_empty() {
                    let page = self.reading.page(&mut selection).map_err(blame(&self.cache))?;
                    muster_proto::pages::merge(&mut answer, page);
                }
                Ok(answer)
            }
            Err(Failure::Refused(refusal)) => {
                Ok(Answer { refused: Some(refusal), ..Answer::default() })
            }
            Err(Failure::Storage(error)) => Err(blame(&self.cache)(error)),
            Err(Failure::Unavailable) => Err(io::ErrorKind::Interrupted.into()),
        }
    }
}
