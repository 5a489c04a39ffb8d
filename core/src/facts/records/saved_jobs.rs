//! How the live jobs are saved in a checkpoint. What jobs have in common is written once, and is
//! shared again when it is read.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use imbl::OrdMap;
use muster_proto::v1::{Hold, JobSpec, User};
use muster_slurm::lists;
use muster_slurm::units::{Attempt, JobId, Time};
use prost::Message;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::facts::records::job::{ArrayPart, Job, JobPhase};
use crate::facts::records::labels::JobLabels;
use crate::facts::records::payload::PayloadNames;
use crate::facts::waits::dependency::{DependencyId, JobDependency};

type Jobs = OrdMap<JobId, Arc<Job>>;

#[derive(Serialize, Deserialize)]
enum SavedField<'a, T: Clone> {
    Own(Cow<'a, T>),
    SameAs(JobId),
}

impl<'a, T: Clone> SavedField<'a, T> {
    fn new(job: &Job, first_holder: JobId, value: &'a T) -> Self {
        match first_holder == job.id() {
            true => Self::Own(Cow::Borrowed(value)),
            false => Self::SameAs(first_holder),
        }
    }

    fn load(self, earlier: &Jobs, field: fn(&Job) -> &T) -> Option<T> {
        match self {
            Self::Own(value) => Some(value.into_owned()),
            Self::SameAs(id) => earlier.get(&id).map(|job| field(job).clone()),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct SavedJob<'a> {
    attempt: Attempt,
    owner: SavedField<'a, Arc<User>>,
    spec: SavedField<'a, Arc<JobSpec>>,
    name: SavedField<'a, Arc<str>>,
    other_labels: SavedField<'a, Arc<Vec<u8>>>,
    payload: PayloadNames,
    part: Option<Arc<ArrayPart>>,
    dependency: SavedField<'a, Option<Arc<JobDependency>>>,
    submitted: Time,
    eligible: Option<Time>,
    hold: Hold,
    node_failures: u32,
    phase: Cow<'a, JobPhase>,
    revision: u64,
    own_revision: u64,
}

impl SavedJob<'_> {
    fn load(self, earlier: &Jobs) -> Option<Job> {
        Some(Job {
            attempt: self.attempt,
            owner: self.owner.load(earlier, |job| &job.owner)?,
            spec: self.spec.load(earlier, |job| &job.spec)?,
            labels: JobLabels {
                name: self.name.load(earlier, |job| &job.labels.name)?,
                others: self.other_labels.load(earlier, |job| &job.labels.others)?,
            },
            payload: self.payload,
            part: self.part,
            dependency: self.dependency.load(earlier, |job| &job.dependency)?,
            submitted: self.submitted,
            eligible: self.eligible,
            hold: self.hold,
            node_failures: self.node_failures,
            phase: self.phase.into_owned(),
            revision: self.revision,
            own_revision: self.own_revision,
        })
    }
}

/// The first job that had each message. Equal states give equal bytes, whatever they share in
/// memory.
#[derive(Default)]
struct MessageHolders {
    by_address: HashMap<usize, JobId>,
    by_content: HashMap<(Option<JobId>, [u8; 32]), JobId>,
}

impl MessageHolders {
    /// `array` gives the array whose parts alone may share the message, if there is one.
    fn save<'a, T: Message>(
        &mut self,
        job: &Job,
        message: &'a Arc<T>,
        array: impl FnOnce() -> Option<JobId>,
    ) -> SavedField<'a, Arc<T>> {
        let first = self.by_address.entry(Arc::as_ptr(message).addr()).or_insert_with(|| {
            let content = (array(), blake3::hash(&message.encode_to_vec()).into());
            *self.by_content.entry(content).or_insert(job.id())
        });
        SavedField::new(job, *first, message)
    }
}

#[derive(Default)]
struct FirstHolders<'a> {
    owners: MessageHolders,
    specs: MessageHolders,
    labels: MessageHolders,
    /// For each array, the last part that had a name of its own.
    names: BTreeMap<JobId, &'a Job>,
    dependencies: BTreeMap<DependencyId, JobId>,
}

impl<'a> FirstHolders<'a> {
    fn save(&mut self, job: &'a Job) -> SavedJob<'a> {
        let named = job.part.as_ref().map_or(job.id(), |part| {
            let earlier = self.names.entry(part.array).or_insert(job);
            if earlier.labels.name != job.labels.name {
                *earlier = job;
            }
            earlier.id()
        });
        let dependent = job.dependency.as_ref().map_or(job.id(), |dependency| {
            *self.dependencies.entry(dependency.id).or_insert(job.id())
        });
        // Long lists count against their owner's limit once for each copy.
        let array = || (lists::weight(&job.spec) > 0).then(|| job.submitted_id());
        SavedJob {
            attempt: job.attempt,
            owner: self.owners.save(job, &job.owner, || None),
            spec: self.specs.save(job, &job.spec, array),
            name: SavedField::new(job, named, &job.labels.name),
            other_labels: self.labels.save(job, &job.labels.others, || None),
            payload: job.payload,
            part: job.part.clone(),
            dependency: SavedField::new(job, dependent, &job.dependency),
            submitted: job.submitted,
            eligible: job.eligible,
            hold: job.hold,
            node_failures: job.node_failures,
            phase: Cow::Borrowed(&job.phase),
            revision: job.revision,
            own_revision: job.own_revision,
        }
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
        while let Some(saved) = list.next_element::<SavedJob>()? {
            let job = saved.load(&jobs).ok_or_else(|| A::Error::custom("a job is missing"))?;
            jobs.insert(job.id(), Arc::new(job));
        }
        Ok(jobs)
    }
}
