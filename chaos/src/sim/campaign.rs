//! Runs many seeds, on every core, and sums up the results.

use std::ops::Range;
use std::sync::Mutex;
use std::{fmt, thread};

use super::{SimCounts, SimReport, lock, run};

/// How much of the end of a failed run's timeline is shown.
const LAST_LINES: usize = 60;

#[derive(Default)]
pub struct SeedCampaign {
    pub passed: u64,
    /// Summed over the runs that passed.
    pub counts: SimCounts,
    /// In order of seed.
    pub failures: Vec<SimReport>,
}

/// Runs the seeds in order, until they run out or `most_failures` have failed.
pub fn campaign(
    seeds: Range<u64>,
    most_failures: usize,
    progress: impl Fn(u64) + Sync,
) -> SeedCampaign {
    let seeds = Mutex::new(seeds);
    let campaign = Mutex::new(SeedCampaign::default());
    let next = || lock(&seeds).next().filter(|_| lock(&campaign).failures.len() < most_failures);
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(report) = next().map(run) {
                    let mut campaign = lock(&campaign);
                    campaign.add(report);
                    progress(campaign.passed + campaign.failures.len() as u64);
                }
            });
        }
    });
    std::mem::take(&mut lock(&campaign))
}

impl SeedCampaign {
    fn add(&mut self, report: SimReport) {
        if report.violation.is_some() {
            let place = self.failures.partition_point(|other| other.seed < report.seed);
            return self.failures.insert(place, report);
        }
        self.passed += 1;
        for (what, count) in report.counts {
            *self.counts.entry(what).or_default() += count;
        }
    }
}

impl fmt::Display for SeedCampaign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(first) = self.failures.first() {
            write!(f, "{}", first.timeline.abridged(LAST_LINES))?;
            self.failures.iter().try_for_each(|failure| writeln!(f, "{failure}"))?;
            writeln!(f, "For the whole timeline: cargo chaos seed {}", first.seed)?;
        } else {
            self.counts.iter().try_for_each(|(what, count)| writeln!(f, "{count:10}  {what}"))?;
        }
        writeln!(f, "{} seeds passed, {} failed", self.passed, self.failures.len())
    }
}

impl fmt::Display for SimReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.violation {
            Some(violation) => write!(f, "seed {} breaks {violation}", self.seed),
            None => write!(f, "seed {} passes, and its disks hash to {}", self.seed, self.disks),
        }
    }
}
