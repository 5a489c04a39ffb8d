//! Whether a job could ever start, as it and the rules now are.

use muster_proto::v1::JobSpec;
use muster_slurm::units::Uid;

use super::{Demand, Obstacle, Permit, Veto, candidates, obstacle, place};
use crate::state::{NodeIndex, Partition, State};

/// What would keep a job out of a partition even if no other job ran, or ever had.
#[derive(Clone, Copy)]
pub enum Blocker<'a> {
    Obstacle(Obstacle),
    Veto(Veto<'a>),
}

pub struct Blocked<'a> {
    pub partition: &'a Partition,
    pub demand: Demand,
    pub blocker: Blocker<'a>,
}

impl Blocked<'_> {
    pub fn reason(&self) -> String {
        match self.blocker {
            Blocker::Obstacle(obstacle) => obstacle.reason(&self.demand).to_owned(),
            Blocker::Veto(veto) => veto.reason(),
        }
    }
}

/// What blocks the job in each of its partitions. `None` if there is one where it could start.
pub fn blocked<'a>(state: &'a State, owner: Uid, spec: &'a JobSpec) -> Option<Vec<Blocked<'a>>> {
    let partitions = spec.partitions.iter().filter_map(|name| state.layout().find_partition(name));
    let each = partitions.map(|partition| {
        let demand = Demand::new(spec, &partition.config, state);
        let blocker = match obstacle(&demand, partition, state) {
            Some(obstacle) => Blocker::Obstacle(obstacle),
            None => Blocker::Veto(veto(state, owner, spec, &demand, partition)?),
        };
        Some(Blocked { partition, demand, blocker })
    });
    each.collect()
}

/// What it would be given of the first nodes tells of the others only if all are of one size.
fn veto<'a>(
    state: &'a State,
    owner: Uid,
    spec: &'a JobSpec,
    demand: &Demand,
    partition: &'a Partition,
) -> Option<Veto<'a>> {
    let permit = match Permit::alone(state, owner, spec, demand, partition) {
        Ok(permit) => Some(permit).filter(Permit::has_limits)?,
        Err(veto) => return Some(veto),
    };
    let size = |node: NodeIndex| state.layout().capacity(node);
    let on_idle = |demand: &Demand| place(demand, partition, state, |it| Some(size(it).clone()));
    let veto = permit.place(demand, on_idle).err()?;
    let nodes = candidates(demand, partition, state);
    nodes.windows(2).all(|pair| size(pair[0]) == size(pair[1])).then_some(veto)
}
