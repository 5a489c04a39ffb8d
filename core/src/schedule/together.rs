//! Places and starts the components of a heterogeneous job, which start together or not at all.

use std::collections::BTreeMap;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Event, JobSpec, Transaction};
use muster_slurm::units::JobId;

use super::permit::StartPermit;
use super::start::{has_room, is_permitted, start, starts_jobs};
use crate::facts::Job;
use crate::index::{
    JobDemand, NodePortion, NodePosition, Partition, ResourceAmounts, TresInUse, obstacle, place,
};
use crate::state::State;

/// A component, with its demand in each of the partitions where it could start.
pub(super) struct Component<'a> {
    pub job: &'a Job,
    pub demands: Vec<(&'a Partition, JobDemand)>,
}

/// The placement of a job or a component.
#[derive(Clone)]
pub(super) struct Placement {
    pub job: JobId,
    pub partition: usize,
    pub portions: Vec<NodePortion>,
}

/// All components of `first`'s job, unless one of them waits for more than resources.
pub(super) fn ready_components<'a>(
    state: &'a State,
    first: &Job,
    tres_in_use: &TresInUse,
) -> Option<Vec<Component<'a>>> {
    let components = first.component_ids().map(|id| {
        let job = state.job(id).filter(|job| job.is_pending() && state.eligibility(job).is_ok())?;
        let demands = demands(state, &job.spec).into_iter();
        let mut demands =
            Vec::from_iter(demands.map(|(it, demand)| (it, demand.of_job(state, job))));
        demands.retain(|(it, demand)| {
            starts_jobs(it)
                && obstacle(demand, it, state).is_none()
                && StartPermit::new(state, job, demand, it, tres_in_use).is_ok()
        });
        (!demands.is_empty()).then_some(Component { job, demands })
    });
    components.collect()
}

fn demands<'a>(state: &'a State, spec: &JobSpec) -> Vec<(&'a Partition, JobDemand)> {
    let partitions = spec.partitions.iter().filter_map(|name| state.layout().find_partition(name));
    partitions.map(|it| (it, JobDemand::new(spec, &it.config, state))).collect()
}

/// Calls `attempt` with orders of `count` components until one succeeds. An attempt fails with the
/// component that found no room, and that one goes first in the next.
pub(super) fn in_some_order<T>(
    count: usize,
    mut attempt: impl FnMut(&[usize]) -> Result<T, usize>,
) -> Option<T> {
    const ORDERS: usize = 8;
    let mut order = Vec::from_iter(0..count);
    for _ in 0..count.min(ORDERS) {
        match attempt(&order) {
            Ok(found) => return Some(found),
            Err(failed) if failed == order[0] => break,
            Err(failed) => order.sort_by_key(|component| *component != failed),
        }
    }
    None
}

/// Places each component beside the others, and gives its partition and portions. `room` takes the
/// index of a component, and gives what it could have of a node by itself.
pub(super) fn place_together<'a>(
    state: &State,
    components: &[&[(&'a Partition, JobDemand)]],
    room: impl Fn(usize, &Partition, &JobDemand, NodePosition) -> Option<ResourceAmounts>,
) -> Option<Vec<(&'a Partition, Vec<NodePortion>)>> {
    in_some_order(components.len(), |order| {
        let mut taken = BTreeMap::<NodePosition, ResourceAmounts>::new();
        let mut placed = BTreeMap::new();
        for &index in order {
            let found = components[index].iter().find_map(|(partition, demand)| {
                let left = |node| {
                    let room = room(index, partition, demand, node)?;
                    Some(taken.get(&node).map(|load| room.without(load)).unwrap_or(room))
                };
                Some((*partition, place(demand, partition, state, left)?))
            });
            let found = found.ok_or(index)?;
            found
                .1
                .iter()
                .for_each(|portion| taken.entry(portion.node).or_default().add(&portion.load));
            placed.insert(index, found);
        }
        Ok(placed.into_values().collect())
    })
}

/// Whether components that each fit on an idle cluster would not fit there at once.
pub fn crowd_each_other(state: &State, specs: &[&JobSpec]) -> bool {
    let layout = state.layout();
    let mut licenses = ResourceAmounts::default();
    specs.iter().for_each(|spec| licenses.add(&layout.licenses(&spec.licenses)));
    if !layout.licenses(&state.config().licenses).covers(&licenses) {
        return true;
    }
    let demands = Vec::from_iter(specs.iter().map(|spec| demands(state, spec)));
    let fits = |components: &[&[_]]| {
        let idle = |_, partition: &Partition, _: &_, node| {
            let mut room = layout.capacity(node).clone();
            room.cpus = room.cpus.min(partition.config.max_cpus_per_node.unwrap_or(u32::MAX));
            Some(room)
        };
        place_together(state, components, idle).is_some()
    };
    let components = Vec::from_iter(demands.iter().map(Vec::as_slice));
    components.chunks(1).all(fits) && !fits(&components)
}

/// The events that start all components. `None` if one of them may not start beside those before it.
pub(super) fn start_together(
    state: &State,
    ready: &impl Fn(&str) -> bool,
    placements: &[Placement],
    score: i64,
    backfilled: bool,
) -> Option<Vec<Kind>> {
    let mut trial = state.clone();
    let mut all = Vec::new();
    for Placement { job, partition, portions } in placements {
        let job = state.job(*job).filter(|job| job.is_pending())?;
        let partition = &state.layout().partitions()[*partition];
        let demand = JobDemand::new(&job.spec, &partition.config, state).of_job(state, job);
        let may_start = is_permitted(&trial, ready, job, &demand, partition, portions)
            && has_room(&trial, job, &demand, partition, portions);
        let events = may_start
            .then(|| start(&trial, job, &demand, partition, portions, score, backfilled))??;
        all.extend(events.iter().cloned());
        let events = events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
        trial.transact(&Transaction { origin: None, events }).ok()?;
    }
    Some(all)
}
