//! Landmarks are the checkpoints that are kept for good, so that any past moment is a short replay
//! away. Their spacing grows with their size, so they take a bounded fraction of the log's space.

use std::io;
use std::ops::ControlFlow;

use muster_core::index::IndexedFacts;
use muster_core::state::{LogFollower, State};
use muster_proto::v1::{Moment, Refusal};
use muster_raft::{Committed, FrameAddress, Position};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::Time;
use serde::{Deserialize, Serialize};

use super::checkpoint::{CheckpointHeader, EncodedCheckpoint};
use super::snapshot::{ReplicaSnapshot, ReplicaView, batch};
use super::store::{CheckpointSlot, HistoryStore};
use super::{checkpoint, codec, key};

/// The log grows by at least this many times a landmark's size before the next landmark.
const SPACING: u64 = 4;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Landmark {
    pub position: Position,
    time: Time,
    /// Where the landmark's entry lies in the log's files. Only a copied log's landmarks have this.
    pub place: Option<FrameAddress>,
    /// The length of the log, in bytes, at which the next landmark is due.
    pub next_at: u64,
}

impl Landmark {
    /// Returns the last landmark that is not after `moment`.
    pub fn before(store: &dyn HistoryStore, moment: Moment) -> io::Result<Option<Self>> {
        let mut found = None;
        let readable = key::landmarks();
        store.scan(&key::landmark(moment.index.unwrap_or(u64::MAX)), &mut |key, value| {
            if !key.starts_with(&readable) {
                return Ok(ControlFlow::Break(()));
            }
            found = Some(codec::decode::<Self>(value)?)
                .filter(|landmark| !is_after(moment, landmark.position.index, Some(landmark.time)));
            Ok(if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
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

/// Returns the time to show for a moment, given that moment's state. The time is at most `latest`,
/// unless the moment has an index, since the clock of the leader at that entry may have been ahead
/// of the current leader's.
pub fn clock_at(moment: Moment, state: &State, latest: Time) -> Time {
    let latest = if moment.index.is_some() { Time::FOR_EVER } else { latest };
    moment.time_ms.map_or(Time(0), Time).min(latest).max(state.now())
}

impl ReplicaSnapshot<IndexedFacts> {
    /// Loads the last undamaged landmark that is not after `moment`, or else the empty state. The
    /// state is fit only for replay until [`finish_replay`](Self::finish_replay).
    pub fn before(
        store: &dyn HistoryStore,
        mut moment: Moment,
    ) -> io::Result<(Option<Landmark>, Self)> {
        while let Some(landmark) = Landmark::before(store, moment)? {
            let bytes = store.checkpoint(CheckpointSlot::Landmark(landmark.position.index));
            match bytes.and_then(|bytes| checkpoint::decode(&bytes)) {
                Ok((header, facts)) if header.position == landmark.position => {
                    let state = IndexedFacts::from(facts);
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
        Ok((None, Self { state: IndexedFacts::default(), ..Self::default() }))
    }

    /// Builds the state's indexes, once the replay has come as near to `moment` as the log allows.
    /// Refuses a moment that the log does not have.
    pub fn finish_replay(self, moment: Moment) -> Result<ReplicaSnapshot, Refusal> {
        self.check_reached(moment)?;
        Ok(ReplicaSnapshot {
            state: self.state.facts().clone().into(),
            header: self.header,
            pending_rows: self.pending_rows,
            capacities: self.capacities,
        })
    }
}

impl ReplicaSnapshot {
    /// Goes on from an earlier view, if that is nearer to `moment` than any landmark. The result has no
    /// rows, and must not be saved.
    pub fn resume_towards(
        earlier: ReplicaView,
        store: &dyn HistoryStore,
        moment: Moment,
    ) -> io::Result<Option<Self>> {
        let ReplicaView { position, state, .. } = earlier;
        let landmark = Landmark::before(store, moment)?;
        let is_nearer = !is_after(moment, position.index, Some(state.now()))
            && landmark.is_none_or(|landmark| landmark.position.index <= position.index);
        let header = Some(CheckpointHeader { position, log_bytes: 0 });
        Ok(is_nearer.then(|| Self { header, state, ..Self::default() }))
    }
}

impl<S: LogFollower> ReplicaSnapshot<S> {
    /// Applies the next entry. If the entry is after `moment`, returns `Break` instead.
    pub fn replay_towards(
        &mut self,
        moment: Moment,
        entry: &Committed,
    ) -> io::Result<ControlFlow<()>> {
        let Position { index, term, .. } = entry.position;
        let batch = batch(entry)?;
        let standing =
            batch.as_ref().filter(|batch| self.state.indexed().accepts(batch, term).is_some());
        if is_after(moment, index, standing.map(|batch| Time(batch.time_ms))) {
            return Ok(ControlFlow::Break(()));
        }
        self.apply(entry, batch.as_ref()).map(ControlFlow::Continue)
    }

    /// Refuses a moment that the log does not have. Call this once the replay has ended.
    pub fn check_reached(&self, moment: Moment) -> Result<(), Refusal> {
        let reached = self.position().unwrap_or_default().index;
        if moment.index.is_some_and(|index| index > reached) {
            return Err(refuse_with(Code::NoSuchMoment, format!("it ends at #{reached}")));
        }
        if moment.index.is_none() && self.state.indexed().founded().is_none() {
            return Err(refuse_with(Code::NoSuchMoment, "the cluster had not been founded"));
        }
        Ok(())
    }

    pub fn has_reached(&self, log_bytes: u64) -> bool {
        self.header.is_some_and(|header| header.log_bytes >= log_bytes)
    }

    pub fn encode(&self) -> EncodedCheckpoint {
        checkpoint::encode(self.header.unwrap_or_default(), self.state.indexed())
    }

    /// Writes the pending rows, and saves this snapshot's checkpoint as a landmark. The next
    /// landmark is due after at least `least_bytes` more of the log.
    pub fn make_landmark(
        &self,
        store: &dyn HistoryStore,
        EncodedCheckpoint { bytes, .. }: &EncodedCheckpoint,
        place: Option<FrameAddress>,
        least_bytes: u64,
    ) -> io::Result<Landmark> {
        let header = self.header.expect("a landmark is due only after some entry");
        let position = header.position;
        let next_at = header.log_bytes + least_bytes.max(bytes.len() as u64 * SPACING);
        let landmark = Landmark { position, time: self.state.indexed().now(), place, next_at };
        store.put_landmark(position.index, bytes)?;
        let row = (key::landmark(position.index), codec::encode(&landmark));
        self.pending_rows.write_to(store, position, Some(row)).map(|()| landmark)
    }

    pub fn forget_rows(&mut self) {
        self.pending_rows = Default::default();
    }
}
