//! Landmarks are the checkpoints that are kept for good, so that any moment of the past is a short
//! replay away. They are spaced by their own size, and so take a bounded part of what the log does.

use std::io;
use std::ops::ControlFlow;

use muster_core::state::State;
use muster_proto::v1::{Moment, Refusal};
use muster_raft::{Committed, Place, Position};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::Time;
use serde::{Deserialize, Serialize};

use super::history::rows;
use super::snapshot::batch;
use super::{Shelf, Slot, Snapshot, checkpoint, codec, key};

/// How many times its own size the log grows before the next.
const SPACING: u64 = 4;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Landmark {
    pub position: Position,
    time: Time,
    /// Where its entry lies, for a reader of files.
    pub place: Option<Place>,
    /// The length of the log at which the next is due.
    pub next_at: u64,
}

impl Landmark {
    /// The last that is not after `moment`.
    pub fn before(shelf: &dyn Shelf, moment: Moment) -> io::Result<Option<Self>> {
        let mut found = None;
        rows(shelf, &key::landmark(moment.index.unwrap_or(u64::MAX)), |landmark: Self| {
            found = Some(landmark).filter(|it| !is_after(moment, it.position.index, Some(it.time)));
            if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        Ok(found)
    }
}

fn is_after(moment: Moment, index: u64, time: Option<Time>) -> bool {
    match moment {
        Moment { index: Some(last), .. } => index > last,
        Moment { time_ms, .. } => time.zip(time_ms).is_some_and(|(time, last)| time.0 > last),
    }
}

/// The clock at a moment, with the state of then. It is at most `latest`, unless the moment has an index: the
/// leader of the day may have been ahead of today's.
pub fn clock_at(moment: Moment, state: &State, latest: Time) -> Time {
    let latest = if moment.index.is_some() { Time::FOR_EVER } else { latest };
    moment.time_ms.map_or(Time(0), Time).min(latest).max(state.now())
}

impl Snapshot {
    /// At the last sound landmark that is not after `moment`, or else before the log. Its state is only
    /// for replay.
    pub fn before(shelf: &dyn Shelf, mut moment: Moment) -> io::Result<(Option<Landmark>, Self)> {
        while let Some(landmark) = Landmark::before(shelf, moment)? {
            let bytes = shelf.checkpoint(Slot::Landmark(landmark.position.index));
            match bytes.and_then(|bytes| checkpoint::decode(&bytes)) {
                Ok((header, facts)) if header.position == landmark.position => {
                    let state = State::for_replay(facts);
                    return Ok((
                        Some(landmark),
                        Self { header: Some(header), state, ..Self::default() },
                    ));
                }
                _ => moment.index = Some(landmark.position.index.saturating_sub(1)),
            }
            if landmark.position.index == 0 {
                break;
            }
        }
        Ok((None, Self { state: State::for_replay(Default::default()), ..Self::default() }))
    }

    /// Applies the next entry, unless it is after `moment`.
    pub fn approach(&mut self, moment: Moment, entry: &Committed) -> io::Result<ControlFlow<()>> {
        let (Position { index, term, .. }, batch) = (entry.position, batch(entry)?);
        let standing = batch.as_ref().filter(|batch| self.state.accepts(batch, term).is_some());
        if is_after(moment, index, standing.map(|batch| Time(batch.time_ms))) {
            return Ok(ControlFlow::Break(()));
        }
        self.apply(entry, batch.as_ref()).map(ControlFlow::Continue)
    }

    /// Makes the state fit to be shown, once it has come as near to `moment` as the log allows.
    pub fn arrive(&mut self, moment: Moment) -> Result<(), Refusal> {
        let reached = self.position().unwrap_or_default().index;
        if moment.index.is_some_and(|index| index > reached) {
            return Err(refuse_with(Code::NoSuchMoment, format!("it ends at #{reached}")));
        }
        if moment.index.is_none() && self.state.founded().is_none() {
            return Err(refuse_with(Code::NoSuchMoment, "the cluster had not been founded"));
        }
        self.state = self.state.facts().clone().into();
        Ok(())
    }

    pub fn has_reached(&self, log_bytes: u64) -> bool {
        self.header.is_some_and(|header| header.log_bytes >= log_bytes)
    }

    /// Files the rows, and keeps the state as a landmark. The next is due after at least `least_bytes`.
    pub fn make_landmark(
        &self,
        shelf: &dyn Shelf,
        place: Option<Place>,
        least_bytes: u64,
    ) -> io::Result<Landmark> {
        let header = self.header.expect("a landmark is due only after some entry");
        let (position, bytes) = (header.position, checkpoint::encode(header, &self.state));
        let next_at = header.log_bytes + least_bytes.max(bytes.len() as u64 * SPACING);
        let landmark = Landmark { position, time: self.state.now(), place, next_at };
        shelf.put_landmark(position.index, &bytes)?;
        let row = (key::landmark(position.index), codec::encode(&landmark));
        self.unfiled.file(shelf, position, Some(row)).map(|()| landmark)
    }

    pub fn forget_rows(&mut self) {
        self.unfiled = Default::default();
    }
}
