//! What each association and QOS has used. A meter runs at the rate of its running jobs, so it is exact
//! at any moment, and only a start, a suspension, an end or a decay touches it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use imbl::OrdMap;
use muster_proto::v1;
use muster_proto::v1::qos::Flag;
use muster_proto::v1::{
    Allocation, Charge, CreditedPayer, FairShareSample, ImportedJob, JobCredited, JobSpec,
    OwnBalance,
};
use muster_slurm::associations::{Associations, has_flag};
use muster_slurm::tres::{BILLION, METERED_SECOND, MILLION, Tres};
use muster_slurm::units::Time;
use serde::{Deserialize, Serialize};

use super::records::job::Job;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Payer {
    /// Counts only the charges to this association. An account's total also includes the
    /// associations below it.
    Association(u32),
    Qos(String),
}

impl Payer {
    /// The payers that a job is charged to. The association comes last.
    pub fn all<'a>(spec: &'a JobSpec, charge: Option<&'a Charge>) -> impl Iterator<Item = Self> {
        let partition =
            charge.map(|it| &it.partition_qos).filter(|it| !it.is_empty() && **it != spec.qos);
        let association = Some(spec.association).filter(|id| *id != 0).map(Self::Association);
        [&spec.qos].into_iter().chain(partition).cloned().map(Self::Qos).chain(association)
    }

    pub fn decays(&self, directory: &Associations) -> bool {
        match self {
            Self::Association(_) => true,
            Self::Qos(name) => {
                !directory.qos.get(name).is_some_and(|qos| has_flag(qos, Flag::NoDecay))
            }
        }
    }
}

impl From<Payer> for v1::PayerId {
    fn from(payer: Payer) -> Self {
        match payer {
            Payer::Association(association) => Self { association, qos: String::new() },
            Payer::Qos(qos) => Self { association: 0, qos },
        }
    }
}

impl From<v1::PayerId> for Payer {
    fn from(id: v1::PayerId) -> Self {
        if id.qos.is_empty() { Self::Association(id.association) } else { Self::Qos(id.qos) }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UsageMeters {
    /// Each meter has its own `Arc`, or a change to one would copy its neighbours.
    by_payer: OrdMap<Payer, Arc<UsageMeter>>,
    decayed: Time,
    /// When a decay last left nothing.
    cleared: Time,
    cutoffs: OrdMap<Payer, ImportCutoffs>,
    /// The latest end of an imported job that ran.
    last_imported_end: Time,
    /// By association, oldest first.
    peaks: OrdMap<u32, Arc<Vec<FairSharePeak>>>,
}

/// The most peaks that are kept of one association.
const PEAKS: usize = 64;

/// For `PriorityFlags=INCR_ONLY`: a fair-share factor that no later sample has reached.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FairSharePeak {
    pub at: Time,
    pub factor_billionths: u64,
}

/// An imported job is not charged for usage before these times.
#[derive(Clone, Default, Serialize, Deserialize)]
struct ImportCutoffs {
    /// The time of the last `RawUsage=0`.
    reset: Time,
    /// For each TRES, when its last balance was taken.
    balances: BTreeMap<String, Time>,
}

/// One payer's usage. Amounts are in millionths.
#[derive(Clone, Default, Serialize, Deserialize)]
struct UsageMeter {
    /// Amounts times milliseconds, up to the time `read`.
    used: Tres,
    /// The part of `used` that came from another scheduler.
    imported: Tres,
    rate: Tres,
    read: Time,
}

impl UsageMeter {
    fn at(&self, now: Time) -> Tres {
        let mut used = self.rate.scaled(now.since(self.read).as_millis(), 1);
        used.add(&self.used);
        used
    }
}

impl UsageMeters {
    /// The payer's usage, in millionths of a unit times milliseconds.
    pub fn used(&self, payer: &Payer, now: Time) -> Tres {
        self.by_payer.get(payer).map(|meter| meter.at(now)).unwrap_or_default()
    }

    pub fn imported(&self, payer: &Payer) -> Tres {
        self.by_payer.get(payer).map(|meter| meter.imported.clone()).unwrap_or_default()
    }

    pub fn last_imported_end(&self) -> Time {
        self.last_imported_end
    }

    pub fn fair_share_peaks(&self, association: u32) -> &[FairSharePeak] {
        self.peaks.get(&association).map_or(&[], |peaks| peaks)
    }

    /// Adds one period's samples, and forgets the associations that have none.
    pub(super) fn note_fair_shares(&mut self, samples: &[FairShareSample], now: Time) {
        let with = |&FairShareSample { association, factor_billionths, oldest_ms }| {
            let mut peaks = self.fair_share_peaks(association).to_vec();
            peaks.retain(|peak| {
                peak.at.0 >= oldest_ms && peak.factor_billionths > factor_billionths
            });
            peaks.push(FairSharePeak { at: now, factor_billionths });
            if peaks.len() > PEAKS {
                // The peak that is nearest to the next one is missed least.
                let fall =
                    |at: &usize| peaks[*at].factor_billionths - peaks[at + 1].factor_billionths;
                let least = (0..PEAKS).min_by_key(fall).unwrap_or(0);
                peaks.remove(least);
            }
            (association, Arc::new(peaks))
        };
        self.peaks = samples.iter().map(with).collect();
    }

    /// The time of the payer's own last reset, or of its last balance of this TRES.
    pub(super) fn cutoff(&self, payer: &Payer, tres: &str) -> Time {
        let Some(ImportCutoffs { reset, balances }) = self.cutoffs.get(payer) else {
            return Time(0);
        };
        balances.get(tres).map_or(*reset, |taken| *taken.max(reset))
    }

    /// When the payer's usage was last set to 0, by itself or with everyone's.
    pub fn last_reset(&self, payer: &Payer, directory: &Associations) -> Time {
        let own = self.cutoffs.get(payer).map_or(Time(0), |cutoffs| cutoffs.reset);
        if payer.decays(directory) { own.max(self.cleared) } else { own }
    }

    /// `None` while nothing has been used that could decay.
    pub fn last_decay(&self) -> Option<Time> {
        (!self.by_payer.is_empty()).then_some(self.decayed)
    }

    /// Starts charging for a job that has started or been resumed.
    pub(super) fn run(&mut self, job: &Job, now: Time) {
        let rate = rate(job);
        payers(job).for_each(|payer| self.change(payer, now, |meter| meter.rate.add(&rate)));
    }

    /// Stops charging for a job as of `at`, which is before `now` if the node reported late.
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

    /// Charges for a job that ran elsewhere for `ran`. The event gives the fraction that still
    /// counts.
    pub(super) fn charge(&mut self, job: &Job, ran: Duration, imported: &ImportedJob, now: Time) {
        let whole = rate(job).scaled(ran.as_millis(), 1);
        for payer in payers(job) {
            let id = Some(payer.clone().into());
            let debit = imported.debits.iter().find(|debit| debit.payer == id);
            let weight = debit.map_or(imported.weight_billionths, |it| it.weight_billionths);
            let mut used = whole.scaled(weight.into(), BILLION);
            for (tres, weight) in debit.iter().flat_map(|debit| &debit.tres_weights) {
                used.set(tres, whole.scaled((*weight).into(), BILLION).get(tres));
            }
            self.change(payer, now, |meter| {
                meter.used.add(&used);
                meter.imported.add(&used);
            });
        }
        self.last_imported_end = self.last_imported_end.max(Time(imported.end_ms));
    }

    /// Takes back an ended attempt's charge. What was imported stays.
    pub(super) fn credit(&mut self, credited: &JobCredited, now: Time) {
        for CreditedPayer { payer, usage } in &credited.payers {
            let mut less = Tres::default();
            usage.iter().for_each(|(tres, amount)| less.set(tres, u128::from(*amount) * MILLION));
            self.change(payer.clone().unwrap_or_default().into(), now, |meter| {
                meter.used.subtract(&less);
                meter.used.raise(&meter.imported);
            });
        }
    }

    /// Replaces the imported usage of the balance's TRES with the balance.
    pub(super) fn take_balance(&mut self, balance: &OwnBalance, taken: Time, now: Time) {
        let payer = Payer::from(balance.payer.clone().unwrap_or_default());
        let cutoffs = &mut self.cutoffs.entry(payer.clone()).or_default().balances;
        cutoffs.extend(balance.seconds.keys().map(|tres| (tres.clone(), taken)));
        self.change(payer, now, |meter| {
            meter.used.subtract(&meter.imported);
            for (tres, seconds) in &balance.seconds {
                meter.imported.set(tres, u128::from(*seconds) * METERED_SECOND);
            }
            meter.used.add(&meter.imported);
        });
    }

    pub(super) fn decay(&mut self, factor_billionths: u64, directory: &Associations, now: Time) {
        for payer in self.by_payer.clone().keys().filter(|payer| payer.decays(directory)) {
            self.change(payer.clone(), now, |meter| {
                meter.used = meter.used.scaled(factor_billionths.into(), BILLION);
                meter.imported = meter.imported.scaled(factor_billionths.into(), BILLION);
            });
        }
        self.decayed = now;
        if factor_billionths == 0 {
            self.cleared = now;
        }
    }

    /// Forgets what a payer has used.
    pub(super) fn reset(&mut self, payer: Payer, now: Time) {
        self.remove(payer.clone(), None, now);
        self.cutoffs.insert(payer, ImportCutoffs { reset: now, ..ImportCutoffs::default() });
    }

    /// Removes a payer, and adds its usage to that of `successor`.
    pub(super) fn remove(&mut self, payer: Payer, successor: Option<Payer>, now: Time) {
        let used = self.used(&payer, now);
        let imported = self.imported(&payer);
        self.cutoffs.remove(&payer);
        self.change(payer, now, |meter| {
            meter.used = Tres::default();
            meter.imported = Tres::default();
        });
        if let Some(successor) = successor {
            self.change(successor, now, |meter| {
                meter.used.add(&used);
                meter.imported.add(&imported);
            });
        }
    }

    /// Reverses [`remove`](Self::remove) for this much usage.
    pub(super) fn give_back(
        &mut self,
        payer: Payer,
        successor: Option<Payer>,
        used: &Tres,
        imported: &Tres,
        now: Time,
    ) {
        self.change(payer, now, |meter| {
            meter.used.add(used);
            meter.imported.add(imported);
        });
        if let Some(successor) = successor {
            self.change(successor, now, |meter| {
                meter.used.subtract(used);
                meter.imported.subtract(imported);
            });
        }
    }

    fn change(&mut self, payer: Payer, now: Time, change: impl FnOnce(&mut UsageMeter)) {
        if self.by_payer.is_empty() {
            self.decayed = now;
        }
        if !self.by_payer.contains_key(&payer) {
            self.by_payer.insert(payer.clone(), Arc::default());
        }
        let meter = Arc::make_mut(&mut self.by_payer[&payer]);
        meter.used = meter.at(now);
        meter.read = now;
        change(meter);
        if meter.used.is_nothing() && meter.rate.is_nothing() {
            self.by_payer.remove(&payer);
        }
    }
}

/// What a running job is charged each millisecond, in millionths.
pub fn rate(job: &Job) -> Tres {
    job.run().map(|run| rate_of(&run.allocation)).unwrap_or_default()
}

pub fn rate_of(allocation: &Allocation) -> Tres {
    let Some(charge) = &allocation.charge else { return Tres::default() };
    let mut exact = Tres::of_allocation(allocation).scaled(MILLION, 1);
    exact.set("billing", charge.billing_millionths.into());
    match u128::from(charge.usage_factor_millionths) {
        MILLION => exact,
        factor => exact.scaled(factor, MILLION),
    }
}

fn payers(job: &Job) -> impl Iterator<Item = Payer> {
    Payer::all(&job.spec, job.run().and_then(|run| run.allocation.charge.as_ref()))
}
