//! The pending jobs that are first in line after the loss of a node, and the nodes that are kept for them.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use muster_proto::v1::JobSpec;
use muster_slurm::units::{JobId, Time};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct ExpeditedJob {
    /// What the job asked for when it was expedited.
    pub spec: Arc<JobSpec>,
    /// Empty once they have been released.
    pub kept_nodes: Arc<[String]>,
    pub kept_until: Time,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ExpeditedJobs {
    jobs: OrdMap<JobId, ExpeditedJob>,
    /// By node. Jobs that had shared a node may all keep it.
    keepers: OrdMap<String, OrdSet<JobId>>,
}

impl ExpeditedJobs {
    pub fn get(&self, job: JobId) -> Option<&ExpeditedJob> {
        self.jobs.get(&job)
    }

    pub fn iter(&self) -> impl Iterator<Item = (JobId, &ExpeditedJob)> {
        self.jobs.iter().map(|(id, expedited)| (*id, expedited))
    }

    /// The nodes that are kept for any job.
    pub fn kept_nodes(&self) -> impl Iterator<Item = &str> {
        self.keepers.keys().map(String::as_str)
    }

    pub fn keeps_nodes(&self) -> bool {
        !self.keepers.is_empty()
    }

    /// The jobs for which a node is kept, each with the end of that.
    pub fn keepers(&self, node: &str) -> impl Iterator<Item = (JobId, Time)> + use<'_> {
        let ids = self.keepers.get(node).into_iter().flatten();
        ids.filter_map(|id| Some((*id, self.get(*id)?.kept_until)))
    }

    /// When a node is open to all jobs again at the latest, if it is kept.
    pub fn kept_until(&self, node: &str) -> Option<Time> {
        self.keepers(node).map(|(_, until)| until).max()
    }

    pub(super) fn insert(&mut self, job: JobId, expedited: ExpeditedJob) {
        self.remove(job);
        for node in expedited.kept_nodes.iter() {
            self.keepers.entry(node.clone()).or_default().insert(job);
        }
        self.jobs.insert(job, expedited);
    }

    /// Releases the job's nodes, and leaves it first in line.
    pub(super) fn release_nodes(&mut self, job: JobId) {
        if let Some(expedited) = self.get(job).cloned() {
            self.insert(job, ExpeditedJob { kept_nodes: Arc::default(), ..expedited });
        }
    }

    pub(super) fn remove(&mut self, job: JobId) {
        let Some(expedited) = self.jobs.remove(&job) else { return };
        for node in expedited.kept_nodes.iter() {
            let others = self.keepers.remove(node).unwrap_or_default().without(&job);
            if !others.is_empty() {
                self.keepers.insert(node.clone(), others);
            }
        }
    }
}
