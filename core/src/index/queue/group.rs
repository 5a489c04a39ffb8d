//! A group is the waiting jobs of one partition that have equal demands and owners. If the first job
//! of a group does not fit or is over a limit, the same is true of the rest. Only age differs within
//! a group, so its order never changes.

use std::borrow::Cow;
use std::time::Duration;

use muster_proto::v1;
use muster_proto::v1::qos::Flag;
use muster_proto::v1::{Config, Qos};
use muster_slurm::associations::has_flag;
use muster_slurm::units::{JobId, Time};

use super::variant::JobVariant;
use crate::facts::{Facts, Job};
use crate::index::fit::demand::JobDemand;
use crate::index::fit::obstacle::obstacle;
use crate::index::resources::IndexedFacts;
use crate::index::resources::layout::Partition;
use crate::index::resources::node_sharing::NodeSharing;

/// All that the jobs of one group have in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueGroup {
    // The fields that are cheapest to compare come first.
    pub sharing: NodeSharing,
    /// The index of the partition.
    pub(super) partition: usize,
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
            demand: variant.demand(&job.spec, &partition.config, state).of_job(state, job),
            keeps_nothing: variant.is_optional()
                || state.directory().qos.get(&qos).is_some_and(never_reserves),
            variant,
            sharing: NodeSharing::new(job, Some(partition)),
            partition: partition.index,
            association: spec.association,
            account,
            qos,
            first_component: job.first_component(),
            nice: spec.nice,
            priority: spec.priority,
            is_from_submit_host: partition.takes_from(&spec.submit_host),
        }
    }

    /// The group of the same jobs under the partition's present size limits.
    pub(super) fn renewed(&self, state: &IndexedFacts) -> Cow<'_, Self> {
        let limits = self.demand.limits.renewed(&self.partition(state).config);
        let mut group = Cow::Borrowed(self);
        if limits != self.demand.limits {
            group.to_mut().demand.limits = limits;
        }
        group
    }

    /// Whether the jobs could not start even in an empty partition. `--switches` is no obstacle,
    /// since the wait for it ends.
    pub(super) fn has_obstacle(&self, state: &IndexedFacts) -> bool {
        let mut demand = Cow::Borrowed(&self.demand);
        if demand.arrangement.leaves.is_some() {
            demand.to_mut().arrangement.leaves = None;
        }
        obstacle(&demand, self.partition(state), state).is_some()
    }

    fn partition<'a>(&self, state: &'a IndexedFacts) -> &'a Partition {
        &state.layout().partitions()[self.partition]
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
        let aged = if priority_flags(state.config()).accrue_always { job.submitted } else { since };
        let age_points =
            per_point.map_or(0, |per_point| aged.since(Time(0)).as_millis() / per_point);
        Self {
            age_points: age_points as u64,
            submitted_id: job.submitted_id(),
            job: job.id(),
            since,
        }
    }
}

/// The priority weights, if `priority/multifactor` is in force.
pub fn priority_weights(config: &Config) -> Option<v1::Priorities> {
    config.priorities.filter(|priorities| priorities.multifactor)
}

/// `PriorityFlags`, which only `priority/multifactor` heeds.
pub fn priority_flags(config: &Config) -> v1::PriorityFlags {
    priority_weights(config).and_then(|weights| weights.flags).unwrap_or_default()
}

/// How long a job waits for each point of priority, if age counts.
fn age_per_point(config: &Config) -> Option<Duration> {
    let weights = priority_weights(config)?;
    Duration::from_mins(weights.max_age_minutes.into()).checked_div(weights.age)
}
