//! An ended attempt as a row of the index. A specification with long lists has a row of its own, by its
//! hash, which all the tasks of an array share.

use std::io;
use std::sync::{Arc, Mutex};

use muster_core::recent::Recent;
use muster_core::state::Job;
use muster_proto::v1::JobSpec;
use muster_slurm::lists;

use super::shelf::{Row, Shelf};
use super::{codec, key, lock};

/// How many arrays' rows may be mixed before one's specification is dealt with again.
const REMEMBERED: usize = 16;

type Hash = [u8; 32];
type RecentSpecs = Recent<(Hash, Arc<JobSpec>), REMEMBERED>;

/// The long specifications that were lately written or read.
#[derive(Clone, Default)]
pub struct Specs(Arc<Mutex<RecentSpecs>>);

impl Specs {
    /// Gives the value of the job's row, and its specification's row if that is needed.
    pub fn encode(&self, job: &Job) -> (Vec<u8>, Option<Row>) {
        if !lists::are_long(&job.spec) {
            return (codec::encode(&(job, None::<Hash>)), None);
        }
        let known = lock(&self.0).find(|it| Arc::ptr_eq(&it.1, &job.spec)).map(|it| it.0);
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

    pub fn decode(&self, shelf: &dyn Shelf, value: &[u8]) -> io::Result<Arc<Job>> {
        let (mut job, hash): (Job, Option<Hash>) = codec::decode(value)?;
        if let Some(hash) = hash {
            let known = lock(&self.0).find(|it| it.0 == hash).map(|it| it.1.clone());
            job.spec = match known {
                Some(spec) => spec,
                None => {
                    let spec: Arc<JobSpec> =
                        codec::decode(&shelf.get(&key::spec(&hash))?.unwrap_or_default())?;
                    self.remember(hash, spec.clone());
                    spec
                }
            };
        }
        Ok(Arc::new(job))
    }

    fn remember(&self, hash: Hash, spec: Arc<JobSpec>) {
        lock(&self.0).insert((hash, spec));
    }
}
