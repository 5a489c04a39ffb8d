//! Encodes an ended attempt as a row of the index. A specification with long lists has a row of its
//! own, keyed by its hash, which all the tasks of an array share.

use std::io;
use std::sync::{Arc, Mutex};

use muster_core::facts::{EndedRow, Job};
use muster_core::index::LruCache;
use muster_proto::v1::JobSpec;
use muster_slurm::lists;
use prost::Message;

use super::key;
use super::store::{HistoryStore, StoreRow};
use crate::lock::lock;

/// How many arrays' rows may be interleaved before a specification is encoded or read again.
const REMEMBERED: usize = 16;

type SpecHash = [u8; 32];
type RecentSpecs = LruCache<(SpecHash, Arc<JobSpec>), REMEMBERED>;

/// The long specifications that were lately written or read.
#[derive(Clone, Default)]
pub struct SpecCache(Arc<Mutex<RecentSpecs>>);

impl SpecCache {
    /// Returns the value of the job's row, and its specification's row if that has to be written.
    pub fn encode(&self, job: &Job) -> (Vec<u8>, Option<StoreRow>) {
        let (hash, spec_row) = lists::are_long(&job.spec).then(|| self.hash(&job.spec)).unzip();
        let row = EndedRow::new(job, hash.map(|hash| hash.to_vec().into()));
        (row.expect("only ended attempts are filed").encode_to_vec(), spec_row.flatten())
    }

    pub fn decode(&self, store: &dyn HistoryStore, value: &[u8]) -> io::Result<Arc<Job>> {
        let row = EndedRow::decode(value)?;
        let hash = row.spec_hash.as_deref().map(|hash| hash.try_into().or(Err(malformed())));
        let spec = hash.map(|hash| self.load(store, hash?)).transpose()?;
        row.into_job(spec).map(Arc::new).ok_or_else(malformed)
    }

    /// Returns the specification's hash, and its row unless that was lately written.
    fn hash(&self, spec: &Arc<JobSpec>) -> (SpecHash, Option<StoreRow>) {
        if let Some((hash, _)) = lock(&self.0).find(|(_, known)| Arc::ptr_eq(known, spec)) {
            return (*hash, None);
        }
        let bytes = spec.encode_to_vec();
        let hash = blake3::hash(&bytes).into();
        self.remember(hash, spec.clone());
        (hash, Some((key::spec(&hash), bytes)))
    }

    fn load(&self, store: &dyn HistoryStore, hash: SpecHash) -> io::Result<Arc<JobSpec>> {
        if let Some((_, spec)) = lock(&self.0).find(|(known, _)| *known == hash) {
            return Ok(spec.clone());
        }
        let bytes = store.get(&key::spec(&hash))?.ok_or_else(malformed)?;
        let spec = Arc::new(JobSpec::decode(&bytes[..])?);
        self.remember(hash, spec.clone());
        Ok(spec)
    }

    fn remember(&self, hash: SpecHash, spec: Arc<JobSpec>) {
        lock(&self.0).insert((hash, spec));
    }
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a job's row in the history index is malformed")
}
