//! What is computed from the facts to make decisions cheap. None of it is stored or compared.

use std::sync::Arc;

use imbl::{OrdSet, Vector};
use muster_proto::v1::{Share, job_spec};

use super::{Facts, Job, Layout, Phase, Usage};
use crate::schedule::{Demand, Queue, Rank, obstacle};
use crate::units::{JobId, Time};

#[derive(Clone, Default)]
pub(super) struct Index {
    pub layout: Arc<Layout>,
    /// By node.
    pub usage: Vector<Usage>,
    /// By partition: the jobs that want only resources.
    pub queues: Vector<Queue>,
    /// The jobs that wait for their begin time.
    pub postponed: OrdSet<(Time, JobId)>,
    pub attended: OrdSet<JobId>,
}

impl Index {
    pub fn build(facts: &Facts) -> Self {
        let mut index = Self {
            layout: Arc::new(Layout::new(facts.config.clone())),
            usage: facts.config.nodes.iter().map(|_| Usage::default()).collect(),
            queues: facts.config.partitions.iter().map(|_| Queue::default()).collect(),
            postponed: OrdSet::new(),
            attended: OrdSet::new(),
        };
        for job in facts.jobs.values() {
            index.insert(job, facts.now);
        }
        index
    }

    pub fn insert(&mut self, job: &Job, now: Time) {
        if job.spec.kind() == job_spec::Kind::Attended {
            self.attended.insert(job.id());
        }
        match (&job.phase, job.eligible) {
            (Phase::Running(run), _) => {
                self.on_nodes(&run.allocation.shares, |usage, share| usage.take(job.id(), share))
            }
            (Phase::Pending(_), Some(begin)) if begin > now => {
                self.postponed.insert((begin, job.id()));
            }
            (Phase::Pending(_), Some(_)) => {
                for partition in
                    job.partitions().iter().filter_map(|name| self.layout.find_partition(name))
                {
                    let demand = Demand::new(&job.spec, &partition.config, &self.layout);
                    if obstacle(&job.spec, &demand, partition, &self.layout).is_none() {
                        self.queues[partition.index].insert(demand, Rank::of(job));
                    }
                }
            }
            (Phase::Pending(_), None) | (Phase::Ended(_), _) => {}
        }
    }

    pub fn remove(&mut self, job: &Job) {
        self.attended.remove(&job.id());
        match (&job.phase, job.eligible) {
            (Phase::Running(run), _) => {
                self.on_nodes(&run.allocation.shares, |usage, share| {
                    usage.release(job.id(), share)
                });
            }
            (Phase::Pending(_), Some(begin)) => {
                self.postponed.remove(&(begin, job.id()));
                for partition in
                    job.partitions().iter().filter_map(|name| self.layout.find_partition(name))
                {
                    let demand = Demand::new(&job.spec, &partition.config, &self.layout);
                    self.queues[partition.index].remove(&demand, Rank::of(job));
                }
            }
            (Phase::Pending(_), None) | (Phase::Ended(_), _) => {}
        }
    }

    fn on_nodes(&mut self, shares: &[Share], mut change: impl FnMut(&mut Usage, &Share)) {
        for share in shares {
            if let Some(node) = self.layout.find_node(&share.node) {
                change(&mut self.usage[node.0], share);
            }
        }
    }
}
