//! When an expedited job loses its kept nodes or its place, by what happens to the job itself.

use muster_proto::v1::expedite_lapsed::Cause;
use muster_proto::v1::{Hold, JobSpec, PartitionConfig, Resources};
use muster_slurm::units::Time;

use crate::facts::Job;
use crate::index::fit::demand::JobDemand;
use crate::index::resources::IndexedFacts;

pub(super) fn next_lapse(state: &IndexedFacts, job: &Job) -> Option<(Time, Cause)> {
    let expedited = state.expedited().get(job.id())?;
    if job.hold != Hold::None {
        Some((job.submitted, Cause::Held))
    } else if job.dependency.is_some() || !asks_no_more(state, &expedited.spec, &job.spec) {
        Some((job.submitted, Cause::Changed))
    } else {
        (!expedited.kept_nodes.is_empty()).then_some((expedited.kept_until, Cause::KeepTime))
    }
}

/// The owner may make the job smaller or shorter, and name other nodes, so that it starts on what is left.
fn asks_no_more(state: &IndexedFacts, old: &JobSpec, new: &JobSpec) -> bool {
    let on_each_node = |spec: &JobSpec| Resources {
        min_nodes: None,
        max_nodes: None,
        tasks: None,
        required_nodes: String::new(),
        excluded_nodes: String::new(),
        ..spec.resources.clone().unwrap_or_default()
    };
    let [before, after] =
        [old, new].map(|spec| JobDemand::anywhere(spec, &PartitionConfig::default(), state));
    let most_nodes = |demand: &JobDemand| match demand.spreads {
        true => demand.max_nodes,
        false => demand.min_nodes,
    };
    most_nodes(&after) <= most_nodes(&before)
        && after.totals().tasks <= before.totals().tasks
        && new.time_limit_minutes <= old.time_limit_minutes
        && new.begin_ms <= old.begin_ms
        && on_each_node(new) == on_each_node(old)
        && (&new.partitions, &new.qos, &new.account) == (&old.partitions, &old.qos, &old.account)
        && (&new.qos_choices, &new.licenses) == (&old.qos_choices, &old.licenses)
        && (new.reservation == old.reservation || old.is_drawn_in && new.reservation.is_empty())
}
