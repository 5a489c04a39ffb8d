//! Checks whether a job could ever run. A job that no node can hold is refused. A job that only
//! exceeds its partition's limits waits for them to change, unless `EnforcePartLimits` says
//! otherwise.

use std::time::Duration;

use muster_proto::v1::memory::Per;
use muster_proto::v1::partition_config::State as PartitionState;
use muster_proto::v1::{Counted, JobSpec, PartitionLimits, Refusal, Resources, User};
use muster_slurm::cost::{Work, charge};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::constraint;
use muster_slurm::units::{Mib, Minutes, Time};

use super::associate;
use crate::index::{
    ClusterLayout, JobDemand, MemoryDemand, Partition, PartitionObstacle, admits, could_hold,
    is_within, obstacle, place, reserved,
};
use crate::policy::sizing;
use crate::state::State;

pub(in crate::decide) fn admit(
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
        check_features(&asked.preferred, layout).or(Err(refuse(Code::InvalidPreference)))?;
        asked.counted.iter().try_for_each(|counted| check_resource(counted, layout))?;
    }
    check_licenses(&spec.licenses, layout)?;
    check_reservation(state, owner, spec)?;
    let results: Vec<_> = partitions
        .iter()
        .map(|partition| {
            check_deadline(state.now(), spec, partition)?;
            check_memory(state, spec, partition)?;
            associate::admit_to(state, owner, spec, partition, tasks)?;
            admit_to(spec, partition, state)
        })
        .collect();
    let needs_all = layout.config().partition_limits() == PartitionLimits::All;
    if !needs_all && results.iter().any(Result::is_ok) {
        Ok(())
    } else {
        results.into_iter().collect()
    }
}

fn check_features(text: &str, layout: &ClusterLayout) -> Result<(), Refusal> {
    let all =
        || layout.nodes().flat_map(|(_, node)| muster_slurm::config::available_features(node));
    let exists = |name: &str| all().inspect(|_| charge(Work::Item, 1)).any(|it| it == name);
    let is_sound = constraint::parse(text).is_ok() && constraint::features(text).all(exists);
    if is_sound { Ok(()) } else { Err(refuse(Code::InvalidFeature)) }
}

fn check_resource(asked: &Counted, layout: &ClusterLayout) -> Result<(), Refusal> {
    let mut all = layout.nodes().flat_map(|(_, node)| &node.resources).flat_map(|it| &it.has);
    if all.any(|has| has.name == asked.name) { Ok(()) } else { Err(refuse(Code::InvalidGres)) }
}

fn check_licenses(asked: &[Counted], layout: &ClusterLayout) -> Result<(), Refusal> {
    let all = &layout.config().licenses;
    let is_known = |asked: &Counted| {
        all.iter().any(|known| (&known.name, &known.model) == (&asked.name, &asked.model))
    };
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

/// As in Slurm, a job whose time limit comes from its deadline is accepted until the deadline has
/// passed.
fn check_deadline(now: Time, spec: &JobSpec, partition: &Partition) -> Result<(), Refusal> {
    let Some(deadline) = spec.deadline_ms.map(Time) else { return Ok(()) };
    let begin = spec.begin_ms.map_or(now, Time).max(now);
    let limit = sizing::in_partition(spec, &partition.config.name).time_limit_minutes();
    let limit = spec.least_minutes.map_or(limit, |least| least.min(limit));
    let yields = sizing::is_untimed(spec) && sizing::yields_to_deadline(spec, &partition.config);
    let end = if yields { begin } else { begin + Minutes(limit).horizon() };
    // A deadline is given in whole seconds.
    if end.since(deadline) < Duration::from_secs(1) {
        return Ok(());
    }
    let advice =
        "its time limit would end after its deadline, even if it started as soon as it may";
    Err(Refusal { advice: vec![advice.into()], ..refuse(Code::InvalidTimeLimit) })
}

fn check_memory(state: &State, spec: &JobSpec, partition: &Partition) -> Result<(), Refusal> {
    let asked = sizing::in_partition(spec, &partition.config.name).memory.unwrap_or_default();
    let max = sizing::max_memory(state.config(), &partition.config);
    let is_over = max.is_some_and(|max| max.per() != Per::Cpu && asked.mib > max.mib);
    if is_over { Err(refuse(Code::InvalidMemory)) } else { Ok(()) }
}

fn check_named_nodes(asked: &Resources, layout: &ClusterLayout) -> Result<(), Refusal> {
    let resolve = |hosts| {
        layout.resolve(hosts).map_err(|error| refuse_with(Code::InvalidNodeName, error.to_string()))
    };
    let required = resolve(&asked.required_nodes)?;
    let excluded = resolve(&asked.excluded_nodes)?;
    let unknown = resolve(&asked.task_nodes)?.unknown.is_some()
        || required.unknown.is_some()
        || excluded.unknown.is_some();
    let contradictory = required.first_shared(&excluded).is_some();
    if unknown || contradictory { Err(refuse(Code::InvalidNodeName)) } else { Ok(()) }
}

fn admit_to(spec: &JobSpec, partition: &Partition, state: &State) -> Result<(), Refusal> {
    let layout = state.layout();
    if matches!(partition.config.state(), PartitionState::Drain | PartitionState::Inactive) {
        return Err(refuse(Code::PartitionClosed));
    }
    let demand = JobDemand::new(spec, &partition.config, state);
    let nodes = || partition.nodes.iter().map(|node| layout.capacity(*node));
    let lacks_memory =
        || refuse_with(Code::NoSuchNodes, "Memory specification can not be satisfied");
    // A job has to fit a node even where memory is not scheduled. Format 1 did not require that.
    if let MemoryDemand::Uncounted(asked @ Mib(1..)) = demand.memory
        && state.format() > 1
        && nodes().all(|node| node.memory < asked)
    {
        return Err(lacks_memory());
    }
    let Some(obstacle) = obstacle(&demand, partition, state) else {
        let own = state.reservation(&demand.reservation);
        let fits = own.is_none_or(|own| {
            let span = Time(own.start_ms)..Time(own.end_ms);
            let room = |node| {
                let all = is_within(state, &demand, node).then(|| layout.capacity(node).clone())?;
                Some(reserved::node_room(state, &demand, (node, &span), all, &|_| <_>::default()))
            };
            place(&demand, partition, state, room).is_some()
        });
        return if fits { Ok(()) } else { Err(refuse(Code::NoSuchNodes)) };
    };
    let least = demand.least();
    if nodes().all(|node| u64::from(node.cpus) < least.cpus) {
        return Err(refuse_with(Code::NoSuchNodes, "CPU count per node can not be satisfied"));
    }
    if nodes().all(|node| node.memory < demand.memory_for(1, 1, 1)) {
        return Err(lacks_memory());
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
        PartitionObstacle::TimeLimit => Code::InvalidTimeLimit,
        PartitionObstacle::NodeLimit => Code::InvalidNodeCount,
        PartitionObstacle::Size if demand.min_nodes as usize > partition.nodes.len() => {
            Code::InvalidNodeCount
        }
        PartitionObstacle::Size
            if u64::from(demand.totals().cpus) > nodes().map(|node| u64::from(node.cpus)).sum() =>
        {
            Code::TooManyCpus
        }
        PartitionObstacle::Size | PartitionObstacle::Licenses => {
            return Err(refuse(Code::NoSuchNodes));
        }
    };
    match layout.config().partition_limits() {
        // As in Slurm, a job may wait for a higher limit, but only a held one for more nodes.
        PartitionLimits::Wait if obstacle != PartitionObstacle::Size || spec.hold => Ok(()),
        PartitionLimits::Wait => Err(refuse(Code::NoSuchNodes)),
        _ => Err(refuse(code)),
    }
}
