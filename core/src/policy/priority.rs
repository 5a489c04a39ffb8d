//! A waiting job's priority: a weighted sum of factors, less its nice value. It is worked out when it is
//! needed, so neither age nor usage is ever written down for a job.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use muster_proto::v1;
use muster_proto::v1::{JobSpec, PriorityView};
use muster_slurm::tres::BILLION;
use muster_slurm::units::Time;

use super::accrual;
use super::billing::JobBill;
use super::classic_share::{classic_shares, sharing_account};
use super::fair_tree::{FairTree, fair_tree, ratio};
use crate::facts::Job;
use crate::index::{JobDemand, MemoryDemand, Partition, priority_flags, priority_weights};
use crate::state::State;

/// The priority of every job under `priority/basic`. It is mid-range, so that nice values can move
/// it either way.
const BASIC: i64 = 1 << 31;
/// Factors that are not normalised can come to any sum. This bound leaves room to subtract two scores.
const MOST_POINTS: i128 = 1 << 60;

/// Each association's fair share, by the algorithm that `PriorityFlags` chooses.
pub fn fair_shares(state: &State, now: Time) -> FairTree {
    match priority_flags(state.config()).no_fair_tree {
        true => classic_shares(state, now),
        false => fair_tree(state, now),
    }
}

/// Fair shares that are worked out when they are first needed. Clones share them.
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
                let factors = self.factors(state, spec, demand, partition, since);
                let mut points = sum(&weights, &factors, partition);
                if weights.flags.is_some_and(|flags| flags.incr_only) {
                    points += lost_points(state, &weights, &factors, spec.association, since);
                }
                let whole = (points / BILLION.cast_signed()).clamp(-MOST_POINTS, MOST_POINTS);
                whole as i64 - i64::from(spec.nice)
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

    /// The fair-share factor of an association's jobs.
    pub fn fair_share(&self, state: &State, association: u32) -> u64 {
        let directory = state.directory();
        let is_classic = priority_flags(state.config()).no_fair_tree;
        let follower = is_classic.then(|| directory.association(association)).flatten();
        let follower = follower.filter(|it| it.shares.is_none());
        let id = follower.map_or(association, |it| sharing_account(directory, it));
        let entry = self.shares.0.get_or_init(|| fair_shares(state, self.now)).get(&id);
        entry.and_then(|entry| entry.factor).unwrap_or(0) as u64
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
        let flags = weights.flags.unwrap_or_default();
        let scaled = |is_raw: bool, own: u32, highest: &dyn Fn() -> u32| match is_raw {
            true => u64::from(own) * BILLION as u64,
            false => ratio(own, highest()),
        };
        let association = || {
            let lineage = directory
                .association(spec.association)
                .into_iter()
                .flat_map(|it| directory.lineage(it));
            let own = lineage.filter_map(|it| it.priority).next().unwrap_or(0);
            let highest =
                || directory.associations().filter_map(|it| it.priority).max().unwrap_or(0);
            scaled(flags.no_normal_assoc, own, &|| *self.highest_association.get_or_init(highest))
        };
        let size = || {
            let nodes = ratio(demand.min_nodes, state.config().nodes.len() as u64);
            let cpus = ratio(demand.totals().cpus, layout.cpus());
            let minutes = demand.stretches_to.unwrap_or(demand.time_limit).0.max(1);
            let size = match flags.small_relative_to_time {
                true => nodes.max(cpus) / u64::from(minutes),
                false => (nodes + cpus) / 2,
            };
            if weights.favor_small { BILLION as u64 - size } else { size }
        };
        let partition_factor = || {
            let factors = || layout.partitions().iter().map(|it| it.config.priority_factor);
            let highest = || factors().max().unwrap_or(0);
            scaled(flags.no_normal_part, partition.config.priority_factor, &highest)
        };
        let qos = || {
            let own = directory.qos.get(&spec.qos).map_or(0, |qos| qos.priority);
            let highest = || directory.qos.values().map(|qos| qos.priority).max().unwrap_or(0);
            scaled(flags.no_normal_qos, own, &highest)
        };
        PriorityView {
            age: weighed(weights.age, &|| age(&weights, self.now.since(since))),
            association: weighed(weights.association, &association),
            fair_share: weighed(weights.fair_share, &|| self.fair_share(state, spec.association)),
            size: weighed(weights.size, &size),
            partition_factor: weighed(weights.partition, &partition_factor),
            qos: weighed(weights.qos, &qos),
            tres: match weights.multifactor && !partition.weighted_tres.is_empty() {
                true => tres_factors(state, spec, demand, partition),
                false => BTreeMap::new(),
            },
            ..PriorityView::default()
        }
    }
}

fn age(weights: &v1::Priorities, waited: Duration) -> u64 {
    ratio(waited.as_millis(), Duration::from_mins(weights.max_age_minutes.into()).as_millis())
}

/// The job's part of each of the partition's TRES that has a weight, or with `NO_NORMAL_TRES` its
/// amount.
fn tres_factors(
    state: &State,
    spec: &JobSpec,
    demand: &JobDemand,
    partition: &Partition,
) -> BTreeMap<String, u64> {
    let mut asked = JobBill::least(state, spec, demand, Some(partition)).tres;
    if demand.memory == MemoryDemand::All {
        let first = partition.nodes.first().map_or(0, |it| state.layout().capacity(*it).memory.0);
        asked.set("mem", u128::from(first) * u128::from(demand.min_nodes));
    }
    let is_raw = priority_flags(state.config()).no_normal_tres;
    let factors = partition.weighted_tres.iter().filter_map(|it| {
        let name = &it.weight.weight.tres;
        let whole = Some(if is_raw { 1 } else { it.in_partition }).filter(|whole| *whole > 0)?;
        let factor = asked.get(name).saturating_mul(BILLION).div_ceil(whole);
        (factor > 0).then(|| (name.clone(), factor.try_into().unwrap_or(u64::MAX)))
    });
    factors.collect()
}

/// For `INCR_ONLY`: how many billionths of a point more the job has had, when its fair share was
/// better.
fn lost_points(
    state: &State,
    weights: &v1::Priorities,
    present: &PriorityView,
    association: u32,
    since: Time,
) -> i128 {
    let points = |age: u64, fair_share: u64| {
        i128::from(weights.age) * i128::from(age)
            + i128::from(weights.fair_share) * i128::from(fair_share)
    };
    let peaks = state.meters().fair_share_peaks(association).iter().filter(|peak| peak.at >= since);
    let best =
        peaks.map(|peak| points(age(weights, peak.at.since(since)), peak.factor_billionths)).max();
    (best.unwrap_or(0) - points(present.age, present.fair_share)).max(0)
}

/// The priority as users see it. It is never 0, which means held.
pub fn shown(score: i64) -> u32 {
    score.clamp(1, u32::MAX.into()) as u32
}

/// The weighted factors, in billionths of a point.
fn sum(weights: &v1::Priorities, factors: &PriorityView, partition: &Partition) -> i128 {
    let terms = [
        (weights.age, factors.age),
        (weights.association, factors.association),
        (weights.fair_share, factors.fair_share),
        (weights.size, factors.size),
        (weights.partition, factors.partition_factor),
        (weights.qos, factors.qos),
    ];
    let of_tres = partition
        .weighted_tres
        .iter()
        .filter_map(|it| Some(it.weight.points(*factors.tres.get(&it.weight.weight.tres)?)));
    let others = terms.iter().map(|(weight, factor)| i128::from(*weight) * i128::from(*factor));
    others.chain(of_tres).sum()
}
