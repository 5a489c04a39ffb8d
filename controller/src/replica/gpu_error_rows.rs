//! The history index's rows of GPU errors, in the order of the log.

use std::io;
use std::ops::ControlFlow;

use imbl::OrdMap;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Batch, GpuError};
use muster_slurm::units::Time;
use prost::Message;

use super::history::HistoryIndex;
use super::key;
use super::store::StoreRow;

/// The memory that a pending row takes.
const ROW_BYTES: usize = 320;

/// The rows that have yet to be written. A key has the time, the entry's index and the event's ordinal.
#[derive(Clone, Default)]
pub struct GpuErrorRows(OrdMap<Vec<u8>, Vec<u8>>);

impl GpuErrorRows {
    pub fn note(&mut self, now: Time, index: u64, batch: &Batch) {
        let events = batch.transactions.iter().flat_map(|transaction| &transaction.events);
        for (event, ordinal) in events.zip(0_u32..) {
            if let Some(Kind::GpuError(error)) = &event.kind {
                let key = [&first_key(now)[..], &index.to_be_bytes(), &ordinal.to_be_bytes()];
                self.0.insert(key.concat(), error.encode_to_vec());
            }
        }
    }

    pub fn bytes(&self) -> usize {
        self.0.len() * ROW_BYTES
    }

    pub fn rows(&self) -> impl Iterator<Item = StoreRow> {
        self.0.clone().into_iter()
    }

    pub fn forget(&mut self, written: &Self) {
        written.0.keys().for_each(|key| drop(self.0.remove(key)));
    }
}

fn first_key(time: Time) -> Vec<u8> {
    key::numbered(key::GPU_ERROR, time.0.max(0) as u64)
}

fn time_and_index(key: &[u8]) -> Option<(Time, u64)> {
    let (time, rest) = key.get(1..)?.split_first_chunk()?;
    Some((Time(i64::from_be_bytes(*time)), u64::from_be_bytes(*rest.first_chunk()?)))
}

impl HistoryIndex {
    /// Visits each GPU error that was logged from the time `since` through the entry `through`, with that time.
    pub fn gpu_errors(
        &self,
        since: Time,
        through: u64,
        mut visit: impl FnMut(Time, &GpuError),
    ) -> io::Result<()> {
        let mut take = |key: &[u8], row: &[u8]| -> io::Result<()> {
            if let Some((time, _)) = time_and_index(key).filter(|(_, index)| *index <= through) {
                visit(time, &GpuError::decode(row)?);
            }
            Ok(())
        };
        let GpuErrorRows(pending) = &self.pending_rows.gpu_errors;
        let copy = |key: &[u8], row: &[u8]| (key.to_vec(), row.to_vec());
        let _ = self.scan(&first_key(since), &[key::GPU_ERROR], copy, |(key, row)| {
            if !pending.contains_key(&key) {
                take(&key, &row)?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        pending.range(first_key(since)..).try_for_each(|(key, row)| take(key, row))
    }
}
