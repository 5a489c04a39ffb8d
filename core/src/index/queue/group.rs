//! A partition's waiting jobs, in groups with equal demands and owners. If the first job of a group
//! does not fit or is over a limit, the same is true of the rest. Only age differs within a group,
//! so its order never changes.

use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, OrdSet};
use muster_proto::v1;
use muster_proto::v1::qos::Flag;
use muster_proto::v1::{Config, Qos};
use muster_slurm::associations::has_flag;
use muster_slurm::units::{JobId, Time};

use super::variant::JobVariant;
use crate::facts::{Facts, Job};
use crate::index::fit::demand::JobDemand;
use crate::index::resources::IndexedFacts;
use crate::index::resources::layout::Partition;
use crate::index::resources::node_sharing::NodeSharing;

/// All that the jobs of one group have in common.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueGroup {
    // The fields that are cheapest to compare come first.
    pub sharing: NodeSharing,
    association: u32,
    nice: i32,
    priority: Option<u32>,
    is_from_submit_host: bool,
    /// A heterogeneous job has a group to itself.
    first_component: Option<JobId>,
    /// Whether the group's jobs keep no nodes from the jobs behind them, and so start at once or not
    /// at all.
    pub keeps_nothing: bool,
    pub variant: JobVariant,
    pub demand: JobDemand,
    account: String,
    qos: String,
}

impl QueueGroup {
    pub fn new(
        state: &IndexedFacts,
        job: &Job,
        partition: &Partition,
        variant: JobVariant,
    ) -> Self {
        let spec = variant.spec(&job.spec);
        let account = spec.account.clone();
        let qos = spec.qos.clone();
        let never_reserves = |qos: &Qos| has_flag(qos, Flag::NoReserve);
        Self {
            demand: variant.demand(&job.spec, &partition.config, state),
            keeps_nothing: variant.is_optional()
                || state.directory().qos.get(&qos).is_some_and(never_reserves),
            variant,
            sharing: NodeSharing::new(job, Some(partition)),
            association: spec.association,
            account,
            qos,
            first_component: job.first_component(),
            nice: spec.nice,
            priority: spec.priority,
            is_from_submit_host: partition.takes_from(&spec.submit_host),
        }
    }
}

/// A job's position within its group. The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupRank {
    /// When the job began to wait, counted in points of age priority.
    age_points: u64,
    pub(crate) submitted_id: JobId,
    pub job: JobId,
    pub since: Time,
}

impl GroupRank {
    pub fn new(state: &Facts, job: &Job, since: Time) -> Self {
        let per_point = age_per_point(state.config()).map(|age| age.as_millis().max(1));
        let age_points =
            per_point.map_or(0, |per_point| since.since(Time(0)).as_millis() / per_point);
        Self {
            age_points: age_points as u64,
            submitted_id: job.submitted_id(),
            job: job.id(),
            since,
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct PartitionQueue(OrdMap<Arc<QueueGroup>, OrdSet<GroupRank>>);

impl PartitionQueue {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn groups(&self) -> impl Iterator<Item = (&Arc<QueueGroup>, &OrdSet<GroupRank>)> {
        self.0.iter()
    }

    pub fn groups_after(
        &self,
        last: Option<Arc<QueueGroup>>,
    ) -> impl Iterator<Item = (&Arc<QueueGroup>, &OrdSet<GroupRank>)> {
        self.0.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
    }

    pub fn first_of(&self, group: &QueueGroup) -> Option<GroupRank> {
        self.0.get(group)?.get_min().copied()
    }

    pub fn ranks_of(&self, group: &QueueGroup) -> Option<&OrdSet<GroupRank>> {
        self.0.get(group)
    }

    /// The copy of a group that the queue already has.
    pub fn find(&self, group: &QueueGroup) -> Option<Arc<QueueGroup>> {
        self.0.get_key_value(group).map(|(group, _)| group.clone())
    }

    pub fn insert(&mut self, group: Arc<QueueGroup>, ranks: impl IntoIterator<Item = GroupRank>) {
        self.0.entry(group).or_default().extend(ranks);
    }

    pub fn remove(&mut self, group: &QueueGroup, rank: GroupRank) {
        if self
            .0
            .get_mut(group)
            .is_some_and(|ranks| ranks.remove(&rank).is_some() && ranks.is_empty())
        {
            self.0.remove(group);
        }
    }
}

/// The priority weights, if `priority/multifactor` is in force.
pub fn priority_weights(config: &Config) -> Option<v1::Priorities> {
    config.priorities.filter(|priorities| priorities.multifactor)
}

/// How long a job waits for each point of priority, if age counts.
fn age_per_point(config: &Config) -> Option<Duration> {
    let weights = priority_weights(config)?;
    Duration::from_mins(weights.max_age_minutes.into()).checked_div(weights.age)
}
