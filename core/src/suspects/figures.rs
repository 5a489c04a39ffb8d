//! Counts what ran on each suspect and what failed there, beside what would have failed elsewhere.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use muster_slurm::units::{Attempt, Uid};

use super::groups;
use super::likelihood::Tally;
use super::sample::{PlaceId, Run, Sample};
use super::search::Finding;

#[derive(Default)]
pub struct Figures<'a> {
    pub jobs: u64,
    pub expected_failures: f64,
    /// Each user's failures, with the rate at which their like failed elsewhere.
    failures: BTreeMap<Uid, Vec<(f64, &'a Run)>>,
}

impl Figures<'_> {
    pub fn failures(&self) -> u64 {
        self.failures.values().map(|failures| failures.len() as u64).sum()
    }

    pub fn users(&self) -> u32 {
        self.failures.len() as u32
    }

    /// The failures, the most surprising first, with each user's first before anyone's second.
    pub fn examples(mut self) -> impl Iterator<Item = Attempt> {
        // Rates are not negative, so their bits sort as they do.
        let order = |(rate, run): &(f64, &Run)| (rate.to_bits(), Reverse((run.ended, run.attempt)));
        self.failures.values_mut().for_each(|failures| failures.sort_by_key(order));
        let mut all = Vec::from_iter(self.failures.values().flat_map(|its| its.iter().enumerate()));
        all.sort_by_key(|(rank, failure)| (*rank, order(failure)));
        Vec::from_iter(all.into_iter().map(|(_, (_, run))| run.attempt)).into_iter()
    }
}

/// `sample` is the one in which the search found these suspects.
pub fn figures<'a>(sample: &'a Sample, suspects: &[Finding]) -> BTreeMap<PlaceId, Figures<'a>> {
    let starts = BTreeMap::from_iter(suspects.iter().map(|it| (it.place, it.since)));
    let mut all = BTreeMap::<_, Figures>::new();
    for since in BTreeSet::from_iter(starts.values()) {
        let members = groups::members(&sample.since(*since));
        for group in members.chunk_by(|one, next| one.group == next.group) {
            let runs = || group.iter().map(|member| member.run);
            let is_clear = |run: &&Run| !run.places.iter().any(|place| starts.contains_key(place));
            let mut elsewhere = Tally::default();
            runs().filter(is_clear).for_each(|run| elsewhere.add(run.failure.is_some()));
            for run in runs() {
                // With nothing to compare it to, an attempt is expected to end as it did.
                let rate = match elsewhere.trials {
                    0 => f64::from(run.failure.is_some()),
                    trials => f64::from(elsewhere.failures) / f64::from(trials),
                };
                for place in run.counted_places().iter().filter(|it| starts.get(it) == Some(since))
                {
                    let figures = all.entry(*place).or_default();
                    figures.jobs += 1;
                    figures.expected_failures += rate;
                    if run.failure.is_some() {
                        figures.failures.entry(run.class.user).or_default().push((rate, run));
                    }
                }
            }
        }
    }
    all
}
