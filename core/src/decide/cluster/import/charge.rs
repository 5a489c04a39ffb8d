//! Works out the charge for a job that another scheduler ran, and how much of the charge remains
//! after decay.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::{Debit, ImportedJob};
use muster_slurm::tres::{BILLION, MILLION, Tres};
use muster_slurm::units::{Minutes, Time};

use crate::facts::Payer;
use crate::policy::billing::billing;
use crate::policy::decay::remainder;
use crate::state::State;

/// The ways in which an imported job's charge is inexact or does not count in full.
#[derive(Default)]
pub struct ChargeCaveats {
    pub lacks_qos: bool,
    pub is_roughly_billed: bool,
    pub is_counted_already: bool,
}

/// Fills in the job's charge and weights. Usage before `since` does not count.
pub fn charge(state: &State, job: &mut ImportedJob, since: Time) -> ChargeCaveats {
    job.weight_billionths = BILLION as u64;
    job.debits.clear();
    let (Some(spec), Some(allocation), Some(start)) =
        (&job.spec, &mut job.allocation, job.start_ms.map(Time))
    else {
        return ChargeCaveats::default();
    };
    let tres = Tres::of_allocation(allocation);
    let partition = state.layout().find_partition(&allocation.partition);
    let Some(charge) = &mut allocation.charge else { return ChargeCaveats::default() };
    // Slurm's accounting has only the integer part of the bill. If the weights here give the same
    // integer, they supply the fraction.
    let exact = billing(state, partition, &tres);
    let is_exact = exact / MILLION == tres.get("billing");
    if is_exact {
        charge.billing_millionths = exact.try_into().unwrap_or(u64::MAX);
    }
    let qos = state.directory().qos.get(&spec.qos);
    charge.usage_factor_millionths =
        qos.and_then(|qos| qos.usage_factor_millionths).unwrap_or(MILLION as u64);
    charge.partition_qos = partition.map(|it| it.config.qos.clone()).unwrap_or_default();

    let end = Time(job.end_ms);
    let mut weights = BTreeMap::new();
    let mut is_counted_already = false;
    let mut weight = |payer: &Payer, counted_until: Time| {
        let from = start.max(since).max(counted_until).max(last_reset(state, payer));
        let half_life = half_life(state, payer);
        is_counted_already |= start < from;
        *weights.entry((from, half_life)).or_insert_with(|| {
            let left = mean_remainder(state.now(), from, end, half_life);
            let part = u128::from(left) * end.since(from).as_millis();
            part.checked_div(end.since(start).as_millis()).unwrap_or(0) as u64
        })
    };
    // The association is the last payer. A log of format 1 applies its weight to all payers.
    let mut debits = Vec::new();
    for payer in Payer::all(spec, Some(charge)) {
        let usual = weight(&payer, state.counted_until(&payer, "billing"));
        let by_tres = tres
            .iter()
            .map(|(name, _)| (name.to_owned(), weight(&payer, state.counted_until(&payer, name))));
        let tres_weights = by_tres.filter(|(_, weight)| *weight != usual).collect();
        job.weight_billionths = usual;
        debits.push(Debit { payer: Some(payer.into()), weight_billionths: usual, tres_weights });
    }
    debits.retain(|debit| {
        debit.weight_billionths != job.weight_billionths || !debit.tres_weights.is_empty()
    });
    job.debits = debits;
    ChargeCaveats { lacks_qos: qos.is_none(), is_roughly_billed: !is_exact, is_counted_already }
}

/// The time before which `PriorityUsageResetPeriod` lets none of the payer's usage count.
pub fn last_reset(state: &State, payer: &Payer) -> Time {
    let start = muster_slurm::usage_period::start(state.config(), state.now());
    start.filter(|_| payer.decays(state.directory())).unwrap_or_default()
}

/// `None` if the payer's usage does not decay.
pub fn half_life(state: &State, payer: &Payer) -> Option<Duration> {
    let minutes = state.config().priorities.unwrap_or_default().half_life_minutes;
    (minutes > 0 && payer.decays(state.directory())).then(|| Minutes(minutes).horizon())
}

/// The mean fraction that decay has left of the usage between `from` and `to`, in billionths.
pub fn mean_remainder(now: Time, from: Time, to: Time, half_life: Option<Duration>) -> u64 {
    const SAMPLES: u32 = 16;
    let Some(half_life) = half_life else { return BILLION as u64 };
    let moments = (0..SAMPLES).map(|nth| from + to.since(from) * (2 * nth + 1) / (2 * SAMPLES));
    moments.map(|then| remainder(now.since(then), half_life)).sum::<u64>() / u64::from(SAMPLES)
}
