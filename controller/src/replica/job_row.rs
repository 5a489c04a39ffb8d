//! Encodes an ended attempt as a row of the index. A specification with long lists has a row of its
//! own, keyed by its hash, which all the tasks of an array share.

use std::io;
use std::sync::{Arc, Mutex};

use muster_core::facts::Job;
use muster_core::index::LruCache;
use muster_proto::v1::JobSpec;
use muster_slurm::lists;

use super::store::{HistoryStore, StoreRow};
use super::{codec, key};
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
        if !lists::are_long(&job.spec) {
            return (codec::encode(&(job, None::<SpecHash>)), None);
        }
        let known =
            lock(&self.0).find(|(_, spec)| Arc::ptr_eq(spec, &job.spec)).map(|(hash, _)| *hash);
        let (hash, row) = known.map_or_else(
            || {
                let bytes = codec::encode(&job.spec);
                let hash = blake3::hash(&bytes).into();
                self.remember(hash, job.spec.clone());
                (hash, Some((key::spec(&hash), bytes)))
            },
            |hash| (hash, None),
        );
        (codec::encode(&(Job { spec: Arc::default(), ..job.clone() }, Some(hash))), row)
    }

    pub fn decode(&self, store: &dyn HistoryStore, value: &[u8]) -> io::Result<Arc<Job>> {
        let (mut job, hash): (Job, Option<SpecHash>) = codec::decode(value)?;
        if let Some(hash) = hash {
            let known =
                lock(&self.0).find(|(known, _)| *known == hash).map(|(_, spec)| spec.clone());
            job.spec = match known {
                Some(spec) => spec,
                None => {
                    let spec: Arc<JobSpec> =
                        codec::decode(&store.get(&key::spec(&hash))?.unwrap_or_default())?;
                    self.remember(hash, spec.clone());
                    spec
                }
            };
        }
        Ok(Arc::new(job))
    }

    fn remember(&self, hash: SpecHash, spec: Arc<JobSpec>) {
        lock(&self.0).insert((hash, spec));
    }
}
