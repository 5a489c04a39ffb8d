//! Whether a job could ever run. One that no node can hold is refused; one that is only beyond its
//! partition's limits waits for them to change, unless `EnforcePartLimits` says otherwise.

use muster_proto::v1::partition_config::State as PartitionState;
use muster_proto::v1::{Counted, JobSpec, PartitionLimits, Refusal, Resources, User};

use super::associate;
use crate::refusal::{Code, refuse, refuse_with};
use crate::schedule::reserved::{admits, is_within};
use crate::schedule::{Demand, Obstacle, could_hold, fits_idle, obstacle};
use crate::state::{Layout, Partition, State};
use crate::syntax::{constraint, hostlist};
use crate::units::Time;

pub(super) fn admit(
    state: &State,
    owner: &User,
    spec: &JobSpec,
    partitions: &[&Partition],
    tasks: u64,
) -> Result<(), Refusal> {
    let layout = state.layout();
    if let Some(asked) = &spec.resources {
        check_named_nodes(asked, layout)?;
        check_features(&asked.constraint, layout)?;
        asked.counted.iter().try_for_each(|counted| check_resource(counted, layout))?;
    }
    check_licenses(&spec.licenses, layout)?;
    check_reservation(state, owner, spec)?;
    check_deadline(state.now(), spec)?;
    let verdicts: Vec<_> = partitions
        .iter()
        .map(|it| {
            associate::admit_to(state, owner, spec, it, tasks)
                .and_then(|()| admit_to(spec, it, state))
        })
        .collect();
    let needs_all = layout.config().partition_limits() == PartitionLimits::All;
    if !needs_all && verdicts.iter().any(Result::is_ok) {
        Ok(())
    } else {
        verdicts.into_iter().collect()
    }
}

fn check_features(text: &str, layout: &Layout) -> Result<(), Refusal> {
    let exists =
        |name: &str| layout.nodes().any(|(_, node)| node.features.iter().any(|it| it == name));
    let is_sound = constraint::parse(text).is_ok() && constraint::features(text).all(exists);
    if is_sound { Ok(()) } else { Err(refuse(Code::InvalidFeature)) }
}

fn check_resource(asked: &Counted, layout: &Layout) -> Result<(), Refusal> {
    let mut all = layout.nodes().flat_map(|(_, node)| &node.resources).flat_map(|it| &it.has);
    if all.any(|has| has.name == asked.name) { Ok(()) } else { Err(refuse(Code::InvalidGres)) }
}

fn check_licenses(asked: &[Counted], layout: &Layout) -> Result<(), Refusal> {
    let all = &layout.config().licenses;
    let is_known =
        |asked: &Counted| all.iter().any(|it| (&it.name, &it.model) == (&asked.name, &asked.model));
    let is_sound =
        asked.iter().all(is_known) && layout.licenses(all).covers(&layout.licenses(asked));
    if is_sound { Ok(()) } else { Err(refuse(Code::InvalidLicense)) }
}

fn check_reservation(state: &State, owner: &User, spec: &JobSpec) -> Result<(), Refusal> {
    match state.reservation(&spec.reservation) {
        None if spec.reservation.is_empty() => Ok(()),
        None => Err(refuse(Code::InvalidReservation)),
        Some(reservation) if admits(state, reservation, owner, spec) => Ok(()),
        Some(_) => Err(refuse(Code::ReservationDenied)),
    }
}

/// One that is merely too near is taken, as in Slurm, and the job then ends as `DEADLINE`.
fn check_deadline(now: Time, spec: &JobSpec) -> Result<(), Refusal> {
    let has_passed = spec.deadline_ms.is_some_and(|deadline| Time(deadline) < now);
    if has_passed { Err(refuse(Code::InvalidTimeLimit)) } else { Ok(()) }
}

fn check_named_nodes(asked: &Resources, layout: &Layout) -> Result<(), Refusal> {
    let expand = |hosts| {
        hostlist::expand(hosts)
            .map_err(|error| refuse_with(Code::InvalidNodeName, error.to_string()))
    };
    let (required, mut excluded) = (expand(&asked.required_nodes)?, expand(&asked.excluded_nodes)?);
    excluded.sort();
    let unknown = required.iter().chain(&excluded).any(|name| layout.find_node(name).is_none());
    let contradictory = required.iter().any(|name| excluded.binary_search(name).is_ok());
    if unknown || contradictory { Err(refuse(Code::InvalidNodeName)) } else { Ok(()) }
}

fn admit_to(spec: &JobSpec, partition: &Partition, state: &State) -> Result<(), Refusal> {
    let layout = state.layout();
    if matches!(partition.config.state(), PartitionState::Drain | PartitionState::Inactive) {
        return Err(refuse(Code::PartitionClosed));
    }
    let demand = Demand::new(spec, &partition.config, state);
    let Some(obstacle) = obstacle(&demand, partition, state) else {
        let is_reserved = |node| is_within(state, &demand, node);
        let fits =
            demand.reservation.is_empty() || fits_idle(&demand, partition, state, is_reserved);
        return if fits { Ok(()) } else { Err(refuse(Code::NoSuchNodes)) };
    };
    let nodes = || partition.nodes.iter().map(|node| layout.capacity(*node));
    let least = demand.least();
    if nodes().all(|node| u64::from(node.cpus) < least.cpus) {
        return Err(refuse_with(Code::NoSuchNodes, "CPU count per node can not be satisfied"));
    }
    if nodes().all(|node| node.memory < demand.memory_for(1, 1, 1)) {
        return Err(refuse_with(Code::NoSuchNodes, "Memory specification can not be satisfied"));
    }
    if partition.nodes.iter().all(|node| layout.node(*node).tmp_disk_mib < demand.tmp_disk.0) {
        return Err(refuse_with(
            Code::NoSuchNodes,
            "Temporary disk specification can not be satisfied",
        ));
    }
    let could_hold = partition.nodes.iter().any(|node| could_hold(&demand, layout, *node));
    if demand.min_nodes > demand.max_nodes || !could_hold {
        return Err(refuse(Code::NoSuchNodes));
    }
    let code = match obstacle {
        Obstacle::TimeLimit => Code::InvalidTimeLimit,
        Obstacle::NodeLimit => Code::InvalidNodeCount,
        Obstacle::Size if demand.min_nodes as usize > partition.nodes.len() => {
            Code::InvalidNodeCount
        }
        Obstacle::Size
            if u64::from(demand.totals().cpus) > nodes().map(|node| u64::from(node.cpus)).sum() =>
        {
            Code::TooManyCpus
        }
        Obstacle::Size | Obstacle::Licenses => return Err(refuse(Code::NoSuchNodes)),
    };
    if layout.config().partition_limits() == PartitionLimits::Wait {
        Ok(())
    } else {
        Err(refuse(code))
    }
}
