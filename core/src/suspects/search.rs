//! Picks the suspects from a sample, the likeliest first. Each one's jobs are then set aside, which clears the
//! places that only shared them.

use std::time::Duration;

use muster_slurm::units::Time;

use super::groups;
use super::sample::{PlaceId, Sample};
use super::trials::{Trials, Weight};

/// The chance that one search names any sound place is at most this.
const FALSE_ALARMS: f64 = 0.05;
/// The last parts of the sample that are also searched by themselves, where a long good record would hide a
/// new fault.
const RECENT: [Duration; 2] = [Duration::from_hours(7 * 24), Duration::from_hours(24)];
/// The share of [`FALSE_ALARMS`] that each of those gets.
const RECENT_SHARE: f64 = 0.1;
/// The likelihood ratio by which a place must beat another that shared its failures.
const CLEAR_LEAD: f64 = 100.0;
/// How many of those other places are tried.
const RIVALS: usize = 8;
const MOST_SUSPECTS: usize = 256;
const MOST_ROUNDS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Finding {
    pub place: PlaceId,
    /// The start of the span that shows it.
    pub since: Time,
    /// At most how often a sound cluster would have any place that looks as bad.
    pub chance: f64,
}

#[derive(Default)]
pub struct Findings {
    pub suspects: Vec<Finding>,
    /// Nodes on which jobs fail more than chance allows, and which the jobs do not tell apart.
    pub entangled: Vec<PlaceId>,
}

struct Search<'a> {
    sample: &'a Sample,
    trials: Trials<'a>,
    /// The logarithm of the number of tests that share [`FALSE_ALARMS`], for a node and for a GPU.
    log_tests: [f64; 2],
}

/// `pause` is called often, so that a long search can let other work run.
pub fn search(sample: &mut Sample, pause: impl Fn()) -> Findings {
    groups::sort(&mut sample.runs);
    let sample = &*sample;
    let oldest = sample.runs.iter().map(|run| run.ended).min().unwrap_or(sample.until);
    let recent = RECENT.map(|span| sample.until - span).into_iter().filter(|it| *it > oldest);
    let starts = Vec::from_iter([sample.since].into_iter().chain(recent));
    let gpus = sample.places.iter().filter(|place| place.gpu.is_some()).count();
    let kinds = if gpus > 0 { 2 } else { 1 };
    let tests = [sample.places.len() - gpus, gpus].map(|count| (count * kinds) as f64);
    let whole_share = 1.0 - RECENT_SHARE * (starts.len() - 1) as f64;

    let mut findings = Findings::default();
    for since in starts {
        let share = if since == sample.since { whole_share } else { RECENT_SHARE };
        let log_tests = tests.map(|count| (count / share).ln());
        let trials = Trials::new(sample, &groups::members(&sample.since(since)));
        let mut search = Search { sample, trials, log_tests };
        findings.suspects.iter().for_each(|known| search.trials.set_aside(known.place));
        let (found, entangled) = search.pick(MOST_SUSPECTS - findings.suspects.len(), &pause);
        let confirmed = found.into_iter().filter_map(|it| search.confirm(it, since));
        findings.suspects.extend(confirmed);
        findings.entangled.extend(entangled);
    }
    findings.entangled.sort();
    findings.entangled.dedup();
    findings.entangled.retain(|place| findings.suspects.iter().all(|it| it.place != *place));
    findings
}

impl Search<'_> {
    /// Sets aside up to `most` suspects. Returns them with their scores, and the entangled nodes.
    fn pick(&mut self, most: usize, pause: &dyn Fn()) -> (Vec<(PlaceId, f64)>, Vec<PlaceId>) {
        let mut found = Vec::new();
        for _ in 0..MOST_ROUNDS {
            let places = self.sample.place_ids().inspect(|_| pause());
            let scores = Vec::from_iter(places.map(|place| self.trials.weigh(place).score));
            let before = found.len();
            let mut entangled = Vec::new();
            for place in self.candidates(&scores) {
                pause();
                let weight = self.trials.weigh(place);
                if self.chance(place, weight.score) > FALSE_ALARMS {
                    continue;
                }
                let rivals = self.rivals(place, &weight, &scores);
                if rivals.is_empty() && found.len() < most {
                    self.trials.set_aside(place);
                    found.push((place, weight.score));
                } else if !rivals.is_empty() && !self.is_gpu(place) {
                    entangled.extend(rivals.into_iter().chain([place]));
                }
            }
            if found.len() == before {
                return (found, entangled);
            }
        }
        (found, Vec::new())
    }

    /// The places that chance does not explain, worst first. GPUs come before nodes, so that a node is not
    /// named for one of its GPUs.
    fn candidates(&self, scores: &[f64]) -> Vec<PlaceId> {
        let is_bad = |place: &PlaceId| self.chance(*place, scores[place.index()]) <= FALSE_ALARMS;
        let mut bad = Vec::from_iter(self.sample.place_ids().filter(is_bad));
        bad.sort_by(|a, b| scores[b.index()].total_cmp(&scores[a.index()]));
        let of_kind = |is_gpu| bad.iter().filter(move |place| self.is_gpu(**place) == is_gpu);
        [true, false].into_iter().flat_map(|it| of_kind(it).take(MOST_SUSPECTS)).copied().collect()
    }

    /// The places that shared this one's failures, and may as well be their cause. Those of a node are
    /// other nodes. Those of a GPU are any node, its own too, and that node's other GPUs.
    fn rivals(&mut self, place: PlaceId, weight: &Weight, scores: &[f64]) -> Vec<PlaceId> {
        let sample = self.sample;
        let whole = sample.place(place).whole;
        let is_rival = |other: &PlaceId| {
            *other != whole
                && *other != place
                && (!self.is_gpu(*other) || whole != place && sample.place(*other).whole == whole)
        };
        let shared = self.trials.sharing_failures(place);
        let mut rivals = Vec::from_iter(shared.into_keys().filter(is_rival));
        rivals.sort_by(|a, b| scores[b.index()].total_cmp(&scores[a.index()]));
        rivals.truncate(RIVALS);
        rivals.extend((whole != place).then_some(whole));
        rivals.retain(|rival| {
            weight.lead_over(&self.trials.weigh(*rival)) < CLEAR_LEAD.ln() && {
                self.trials.set_aside(*rival);
                let by_itself = self.trials.weigh(place).score;
                self.trials.restore(*rival);
                by_itself < CLEAR_LEAD.ln()
            }
        });
        rivals
    }

    /// Drops a suspect if those that were found after it explain its failures.
    fn confirm(&mut self, (place, score): (PlaceId, f64), since: Time) -> Option<Finding> {
        self.trials.restore(place);
        (self.trials.weigh(place).score >= CLEAR_LEAD.ln()).then(|| {
            self.trials.set_aside(place);
            Finding { place, since, chance: self.chance(place, score) }
        })
    }

    fn chance(&self, place: PlaceId, score: f64) -> f64 {
        (self.log_tests[usize::from(self.is_gpu(place))] - score).exp()
    }

    fn is_gpu(&self, place: PlaceId) -> bool {
        self.sample.place(place).gpu.is_some()
    }
}
