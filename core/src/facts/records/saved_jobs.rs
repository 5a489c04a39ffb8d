//! How the live jobs are saved in a checkpoint. What the parts of an array share is written once, and
//! is shared again when it is read.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use imbl::OrdMap;
use muster_proto::v1::JobSpec;
use muster_slurm::units::JobId;
use prost::Message;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::facts::records::job::Job;
use crate::facts::waits::dependency::DependencyId;

type Jobs = OrdMap<JobId, Arc<Job>>;

/// A job without the specification or dependency that it shares with an earlier job.
#[derive(Serialize, Deserialize)]
struct SavedJob<'a> {
    job: Cow<'a, Job>,
    spec_of: Option<JobId>,
    dependency_of: Option<JobId>,
}

/// The first job that had each specification and dependency. Equal states give equal bytes,
/// whatever they share in memory.
#[derive(Default)]
struct FirstHolders {
    by_address: HashMap<*const JobSpec, JobId>,
    by_content: BTreeMap<(JobId, [u8; 32]), JobId>,
    dependencies: BTreeMap<DependencyId, JobId>,
}

impl FirstHolders {
    fn save<'a>(&mut self, job: &'a Job) -> SavedJob<'a> {
        let mut saved = SavedJob { job: Cow::Borrowed(job), spec_of: None, dependency_of: None };
        if job.part.is_none() {
            return saved;
        }
        let first = self.by_address.entry(Arc::as_ptr(&job.spec)).or_insert_with(|| {
            let content = (job.submitted_id(), blake3::hash(&job.spec.encode_to_vec()).into());
            *self.by_content.entry(content).or_insert(job.id())
        });
        if *first != job.id() {
            saved.spec_of = Some(*first);
            saved.job.to_mut().spec = Arc::default();
        }
        let first = job
            .dependency
            .as_ref()
            .map(|dependency| *self.dependencies.entry(dependency.id).or_insert(job.id()));
        if first.is_some_and(|first| first != job.id()) {
            saved.dependency_of = first;
            saved.job.to_mut().dependency = None;
        }
        saved
    }
}

pub(in crate::facts) fn serialize<S: Serializer>(
    jobs: &Jobs,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    use serde::ser::SerializeSeq;
    let mut list = serializer.serialize_seq(Some(jobs.len()))?;
    let mut firsts = FirstHolders::default();
    jobs.values().try_for_each(|job| list.serialize_element(&firsts.save(job)))?;
    list.end()
}

pub(in crate::facts) fn deserialize<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Jobs, D::Error> {
    deserializer.deserialize_seq(JobsVisitor)
}

struct JobsVisitor;

impl<'de> Visitor<'de> for JobsVisitor {
    type Value = Jobs;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a list of jobs")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Jobs, A::Error> {
        let mut jobs = Jobs::new();
        while let Some(SavedJob { job, spec_of, dependency_of }) = list.next_element()? {
            let earlier =
                |id: JobId| jobs.get(&id).ok_or_else(|| A::Error::custom("a job is missing"));
            let mut job = job.into_owned();
            if let Some(id) = spec_of {
                job.spec = earlier(id)?.spec.clone();
            }
            if let Some(id) = dependency_of {
                job.dependency.clone_from(&earlier(id)?.dependency);
            }
            jobs.insert(job.id(), Arc::new(job));
        }
        Ok(jobs)
    }
}
