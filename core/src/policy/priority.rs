//! A waiting job's priority: a weighted sum of factors, less its nice value. It is worked out when it is
//! needed, so neither age nor usage is ever written down for a job.

use std::cell::OnceCell;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use muster_proto::v1;
use muster_proto::v1::{JobSpec, PriorityView};
use muster_slurm::tres::BILLION;
use muster_slurm::units::Time;

use super::accrual;
use super::fair_tree::{FairTree, fair_tree, ratio};
use crate::facts::Job;
use crate::index::{JobDemand, Partition, priority_weights};
use crate::state::State;

/// The priority of every job under `priority/basic`. It is mid-range, so that nice values can move
/// it either way.
const BASIC: i64 = 1 << 31;

/// A fair tree that is worked out when it is first needed. Clones share it.
#[derive(Clone, Default)]
pub struct FairShares(Arc<OnceLock<FairTree>>);

/// Works out priorities for one moment. A costly factor is computed at most once, and only if it
/// has a weight.
pub struct Priorities {
    now: Time,
    shares: FairShares,
    highest_association: OnceCell<u32>,
}

impl Priorities {
    pub fn new(now: Time) -> Self {
        Self::with_shares(now, FairShares::default())
    }

    /// `shares` may come from an earlier moment.
    pub fn with_shares(now: Time, shares: FairShares) -> Self {
        Self { now, shares, highest_association: OnceCell::new() }
    }

    /// The time from which the age of a pending job counts.
    pub fn accruing_since(&self, state: &State, job: &Job, eligible: Time) -> Time {
        accrual::since(state, job, eligible).unwrap_or(self.now)
    }

    /// The priority of a job whose age counts from `since`. The score may be below 1, so that nice
    /// values still order such jobs.
    pub fn score(
        &self,
        state: &State,
        spec: &JobSpec,
        demand: &JobDemand,
        partition: &Partition,
        since: Time,
    ) -> i64 {
        match (spec.priority, priority_weights(state.config())) {
            (Some(fixed), _) => fixed.into(),
            (None, None) => BASIC - i64::from(spec.nice),
            (None, Some(weights)) => {
                sum(&weights, &self.factors(state, spec, demand, partition, since))
                    - i64::from(spec.nice)
            }
        }
    }

    pub fn view(
        &self,
        state: &State,
        spec: &JobSpec,
        demand: &JobDemand,
        partition: &Partition,
        since: Time,
    ) -> PriorityView {
        PriorityView {
            partition: partition.config.name.clone(),
            priority: shown(self.score(state, spec, demand, partition, since)),
            ..self.factors(state, spec, demand, partition, since)
        }
    }

    fn factors(
        &self,
        state: &State,
        spec: &JobSpec,
        demand: &JobDemand,
        partition: &Partition,
        since: Time,
    ) -> PriorityView {
        let weights = priority_weights(state.config())
            .filter(|_| spec.priority.is_none())
            .unwrap_or_default();
        let directory = state.directory();
        let layout = state.layout();
        let weighed =
            |weight: u32, factor: &dyn Fn() -> u64| if weight == 0 { 0 } else { factor() };
        let max_age = Duration::from_mins(weights.max_age_minutes.into());
        let association = || {
            let lineage = directory
                .association(spec.association)
                .into_iter()
                .flat_map(|it| directory.lineage(it));
            let highest =
                || directory.associations().filter_map(|it| it.priority).max().unwrap_or(0);
            ratio(
                lineage.filter_map(|it| it.priority).next().unwrap_or(0),
                *self.highest_association.get_or_init(highest),
            )
        };
        let fair_share = || {
            let entry =
                self.shares.0.get_or_init(|| fair_tree(state, self.now)).get(&spec.association);
            entry.and_then(|entry| entry.factor).unwrap_or(0) as u64
        };
        let size = || {
            let nodes = ratio(demand.min_nodes, state.config().nodes.len() as u64);
            let size = (nodes + ratio(demand.totals().cpus, layout.cpus())) / 2;
            if weights.favor_small { BILLION as u64 - size } else { size }
        };
        let factors = layout.partitions().iter().map(|it| it.config.priority_factor);
        let qos = || {
            let highest = directory.qos.values().map(|qos| qos.priority).max().unwrap_or(0);
            ratio(directory.qos.get(&spec.qos).map_or(0, |qos| qos.priority), highest)
        };
        PriorityView {
            age: weighed(weights.age, &|| {
                ratio(self.now.since(since).as_millis(), max_age.as_millis())
            }),
            association: weighed(weights.association, &association),
            fair_share: weighed(weights.fair_share, &fair_share),
            size: weighed(weights.size, &size),
            partition_factor: weighed(weights.partition, &|| {
                ratio(partition.config.priority_factor, factors.clone().max().unwrap_or(0))
            }),
            qos: weighed(weights.qos, &qos),
            ..PriorityView::default()
        }
    }
}

/// The priority as users see it. It is never 0, which means held.
pub fn shown(score: i64) -> u32 {
    score.clamp(1, u32::MAX.into()) as u32
}

fn sum(weights: &v1::Priorities, factors: &PriorityView) -> i64 {
    let terms = [
        (weights.age, factors.age),
        (weights.association, factors.association),
        (weights.fair_share, factors.fair_share),
        (weights.size, factors.size),
        (weights.partition, factors.partition_factor),
        (weights.qos, factors.qos),
    ];
    let sum: u128 =
        terms.iter().map(|(weight, factor)| u128::from(*weight) * u128::from(*factor)).sum();
    (sum / BILLION) as i64
}
