//! What each association and QOS has used. A meter runs at the rate of its running jobs, so it is exact
//! at any moment, and only a start, a suspension, an end or a decay touches it.

use std::time::Duration;

use imbl::OrdMap;
use muster_proto::v1::qos::Flag;
use serde::{Deserialize, Serialize};

use super::Job;
use crate::directory::{Directory, has_flag};
use crate::tres::{BILLION, MILLION, Tres};
use crate::units::Time;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Payer {
    /// Only what was charged to it. An account has also used all that those below it have.
    Association(u32),
    Qos(String),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Meters {
    by_payer: OrdMap<Payer, Meter>,
    decayed: Time,
}

/// Amounts are in millionths.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Meter {
    /// Times milliseconds, up to `read`.
    used: Tres,
    rate: Tres,
    read: Time,
}

impl Meter {
    fn at(&self, now: Time) -> Tres {
        let mut used = self.rate.scaled(now.since(self.read).as_millis(), 1);
        used.add(&self.used);
        used
    }
}

impl Meters {
    /// In millionths of a unit, times milliseconds.
    pub fn used(&self, payer: &Payer, now: Time) -> Tres {
        self.by_payer.get(payer).map(|meter| meter.at(now)).unwrap_or_default()
    }

    /// `None` while nothing has been used that could decay.
    pub fn last_decay(&self) -> Option<Time> {
        (!self.by_payer.is_empty()).then_some(self.decayed)
    }

    /// A job begins to run, or goes on after a suspension.
    pub(super) fn run(&mut self, job: &Job, now: Time) {
        let rate = rate(job);
        payers(job).for_each(|payer| self.change(payer, now, |meter| meter.rate.add(&rate)));
    }

    /// A job stopped running at `at`, which its node may report late.
    pub(super) fn halt(&mut self, job: &Job, at: Time, now: Time) {
        let rate = rate(job);
        let overcharged = rate.scaled(now.since(at).as_millis(), 1);
        for payer in payers(job) {
            self.change(payer, now, |meter| {
                meter.rate.subtract(&rate);
                meter.used.subtract(&overcharged);
            });
        }
    }

    /// A job ran for so long elsewhere, and this much of that still counts.
    pub(super) fn charge(&mut self, job: &Job, ran: Duration, billionths: u64, now: Time) {
        let used = rate(job).scaled(ran.as_millis(), 1).scaled(billionths.into(), BILLION);
        payers(job).for_each(|payer| self.change(payer, now, |meter| meter.used.add(&used)));
    }

    pub(super) fn decay(&mut self, factor_billionths: u64, directory: &Directory, now: Time) {
        let decays = |payer: &Payer| match payer {
            Payer::Association(_) => true,
            Payer::Qos(name) => {
                !directory.qos.get(name).is_some_and(|qos| has_flag(qos, Flag::NoDecay))
            }
        };
        for payer in self.by_payer.clone().keys().filter(|payer| decays(payer)) {
            let decay = |meter: &mut Meter| {
                meter.used = meter.used.scaled(factor_billionths.into(), BILLION)
            };
            self.change(payer.clone(), now, decay);
        }
        self.decayed = now;
    }

    /// Forgets what a payer has used, or with an `heir` passes it on.
    pub(super) fn reset(&mut self, payer: Payer, heir: Option<Payer>, now: Time) {
        let used = self.used(&payer, now);
        self.change(payer, now, |meter| meter.used = Tres::default());
        heir.into_iter().for_each(|heir| self.change(heir, now, |meter| meter.used.add(&used)));
    }

    fn change(&mut self, payer: Payer, now: Time, change: impl FnOnce(&mut Meter)) {
        if self.by_payer.is_empty() {
            self.decayed = now;
        }
        let old = self.by_payer.remove(&payer).unwrap_or_default();
        let mut meter = Meter { used: old.at(now), read: now, ..old };
        change(&mut meter);
        if !(meter.used.is_nothing() && meter.rate.is_nothing()) {
            self.by_payer.insert(payer, meter);
        }
    }
}

/// What a running job is charged each millisecond, in millionths.
pub fn rate(job: &Job) -> Tres {
    let allocation = job.run().map(|run| &*run.allocation);
    let Some((allocation, charge)) = allocation.and_then(|it| Some((it, it.charge.as_ref()?)))
    else {
        return Tres::default();
    };
    let mut exact = Tres::of_allocation(allocation).scaled(MILLION, 1);
    exact.set("billing", charge.billing_millionths.into());
    exact.scaled(charge.usage_factor_millionths.into(), MILLION)
}

fn payers(job: &Job) -> impl Iterator<Item = Payer> {
    let charge = job.run().and_then(|run| run.allocation.charge.as_ref());
    let partition =
        charge.map(|it| &it.partition_qos).filter(|it| !it.is_empty() && **it != job.spec.qos);
    let association = Some(job.spec.association).filter(|id| *id != 0).map(Payer::Association);
    [&job.spec.qos].into_iter().chain(partition).cloned().map(Payer::Qos).chain(association)
}
