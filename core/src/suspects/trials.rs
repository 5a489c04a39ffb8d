//! The trials of each place, and how strongly they speak against it.
//!
//! A trial is an attempt in its group. A wide attempt whose failure is blamed on a place also gives a group of
//! its own, with a trial for each of its nodes or GPUs: any of them might have been the one.

use std::collections::BTreeMap;

use muster_slurm::units::Uid;

use super::groups::Member;
use super::likelihood::{FAULTS, LogRatios, Tally, log_ratios, tempered, without_strongest};
use super::sample::{PlaceId, Run, Sample};

/// How many of a place's failures are read to find the places that shared them.
const FAILURES_READ: usize = 32;

struct Trial<'a> {
    group: u32,
    has_failed: bool,
    /// For how many of its places the trial is set aside.
    set_aside: u16,
    /// The places of a whole attempt. Empty for a trial of one node or GPU.
    places: &'a [PlaceId],
}

pub struct Trials<'a> {
    trials: Vec<Trial<'a>>,
    /// Each group's user, and the tally of its trials that are not set aside.
    groups: Vec<(Uid, Tally)>,
    /// Indexed by place: its trials, in the order of their groups, and so of their users.
    on_place: Vec<Vec<u32>>,
}

/// How strongly the trials speak against a place.
pub struct Weight {
    /// The logarithm of the likelihood ratio, without the user who adds most to it.
    pub score: f64,
    /// What each user adds, under the likeliest fault.
    by_user: Vec<(Uid, f64)>,
}

impl Weight {
    /// As `score`, for the ratio of this place's likelihood to the other's.
    pub fn lead_over(&self, other: &Self) -> f64 {
        let mut leads = BTreeMap::from_iter(self.by_user.iter().copied());
        other.by_user.iter().for_each(|(user, its)| *leads.entry(*user).or_default() -= its);
        without_strongest(leads.into_values())
    }
}

impl<'a> Trials<'a> {
    pub fn new(sample: &Sample, members: &[Member<'a>]) -> Self {
        let on_place = vec![Vec::new(); sample.places.len()];
        let mut all = Self { trials: Vec::new(), groups: Vec::new(), on_place };
        for group in members.chunk_by(|one, next| one.group == next.group) {
            let distinct = || group.iter().filter(|member| !member.shares_loss);
            let runs = || distinct().filter(|member| !member.is_repeat).map(|member| member.run);
            let mut tally = Tally::default();
            runs().for_each(|run| tally.add(run.failure.is_some()));
            if tally.is_mixed() {
                all.groups.push((group[0].run.class.user, Tally::default()));
                for run in runs() {
                    all.add(run.failure.is_some(), run.counted_places(), run.counted_places());
                }
            }
            distinct().for_each(|member| all.add_parts(sample, member.run));
        }
        all
    }

    /// Adds the group of an attempt's own nodes, or of its GPUs if one of those is blamed.
    fn add_parts(&mut self, sample: &Sample, run: &Run) {
        let Some(failure) = run.failure.as_ref().filter(|it| !it.blamed.is_empty()) else { return };
        let is_gpu = |id: &PlaceId| sample.place(*id).gpu.is_some();
        let by_gpu = failure.blamed.iter().any(is_gpu);
        self.groups.push((run.class.user, Tally::default()));
        for part in run.places.iter().filter(|id| is_gpu(id) == by_gpu) {
            let with_node = [*part, sample.place(*part).whole];
            let has_failed = failure.blamed.binary_search(part).is_ok();
            self.add(has_failed, &with_node[..=usize::from(by_gpu)], &[]);
        }
    }

    /// Adds a trial to the last group.
    fn add(&mut self, has_failed: bool, on: &[PlaceId], places: &'a [PlaceId]) {
        let group = self.groups.len() - 1;
        self.groups[group].1.add(has_failed);
        on.iter().for_each(|place| self.on_place[place.index()].push(self.trials.len() as u32));
        self.trials.push(Trial { group: group as u32, has_failed, set_aside: 0, places });
    }

    /// Leaves out the trials on a place, so that its failures count against no other.
    pub fn set_aside(&mut self, place: PlaceId) {
        for index in &self.on_place[place.index()] {
            let trial = &mut self.trials[*index as usize];
            if trial.set_aside == 0 {
                self.groups[trial.group as usize].1.remove(trial.has_failed);
            }
            trial.set_aside += 1;
        }
    }

    /// Undoes [`set_aside`](Self::set_aside).
    pub fn restore(&mut self, place: PlaceId) {
        for index in &self.on_place[place.index()] {
            let trial = &mut self.trials[*index as usize];
            trial.set_aside -= 1;
            if trial.set_aside == 0 {
                self.groups[trial.group as usize].1.add(trial.has_failed);
            }
        }
    }

    pub fn weigh(&self, place: PlaceId) -> Weight {
        let mut tallies = Vec::<(u32, Tally)>::new();
        for trial in self.on(place) {
            if tallies.last().is_none_or(|(group, _)| *group != trial.group) {
                tallies.push((trial.group, Tally::default()));
            }
            tallies.last_mut().expect("one was just added").1.add(trial.has_failed);
        }
        let user_of = |(group, _): &(u32, Tally)| self.groups[*group as usize].0;
        let of_user = |tallies: &[(u32, Tally)]| {
            let mut sums = LogRatios::default();
            for (group, here) in tallies {
                let ratios = log_ratios(*here, self.groups[*group as usize].1);
                sums.iter_mut().zip(ratios).for_each(|(sum, ratio)| *sum += ratio);
            }
            (user_of(&tallies[0]), sums.map(tempered))
        };
        let users = tallies.chunk_by(|one, next| user_of(one) == user_of(next));
        let users = Vec::from_iter(users.map(of_user));
        let scores: LogRatios =
            std::array::from_fn(|fault| without_strongest(users.iter().map(|(_, its)| its[fault])));
        let likeliest = (0..FAULTS.len()).max_by(|a, b| scores[*a].total_cmp(&scores[*b]));
        let likeliest = likeliest.unwrap_or_default();
        let relative: f64 = scores.iter().map(|score| (score - scores[likeliest]).exp()).sum();
        Weight {
            score: scores[likeliest] + (relative / FAULTS.len() as f64).ln(),
            by_user: users.into_iter().map(|(user, its)| (user, its[likeliest])).collect(),
        }
    }

    /// The places of an even sample of this place's failures, each with how many of those it had.
    pub fn sharing_failures(&self, place: PlaceId) -> BTreeMap<PlaceId, u32> {
        let failed = || self.on(place).filter(|trial| trial.has_failed);
        let stride = failed().count().div_ceil(FAILURES_READ).max(1);
        let mut shared = BTreeMap::new();
        for other in failed().step_by(stride).flat_map(|trial| trial.places) {
            *shared.entry(*other).or_default() += 1;
        }
        shared
    }

    fn on(&self, place: PlaceId) -> impl Iterator<Item = &Trial<'a>> {
        let trials = self.on_place[place.index()].iter().map(|index| &self.trials[*index as usize]);
        trials.filter(|trial| trial.set_aside == 0)
    }
}
