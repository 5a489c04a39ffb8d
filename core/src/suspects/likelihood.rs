//! Compares a faulty place with a sound one, as explanations of where a group's failures fell.
//!
//! Given how many of a group's trials failed, the failures on a sound place follow the hypergeometric
//! distribution. A fault raises the odds of each, which gives Fisher's noncentral one. For a sound place the
//! ratio of the two likelihoods has a mean of 1, and so has any product or average of such ratios. By Markov's
//! inequality it then reaches `x` with a chance of at most `1 / x`.

/// The faults that are tried: each is the share of otherwise sound jobs that the place fails.
pub const FAULTS: [f64; 4] = [0.1, 0.25, 0.5, 0.99];
/// The chance that a user's jobs do not meet a fault. It bounds what one user can do to clear a place.
const UNAFFECTED: f64 = 0.1;
/// A sum is scaled down when it passes this.
const LARGE: f64 = 1e200;

/// The logarithm of the likelihood ratio, for each of [`FAULTS`].
pub type LogRatios = [f64; FAULTS.len()];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub trials: u32,
    pub failures: u32,
}

impl Tally {
    pub fn add(&mut self, has_failed: bool) {
        self.trials += 1;
        self.failures += u32::from(has_failed);
    }

    pub fn remove(&mut self, has_failed: bool) {
        self.trials -= 1;
        self.failures -= u32::from(has_failed);
    }

    pub fn is_mixed(self) -> bool {
        0 < self.failures && self.failures < self.trials
    }
}

/// `here` is the part of `group` that ran on the place.
pub fn log_ratios(here: Tally, group: Tally) -> LogRatios {
    if !group.is_mixed() || here.trials == group.trials {
        return LogRatios::default();
    }
    let rate = f64::from(group.failures) / f64::from(group.trials);
    let fewest = (here.trials + group.failures).saturating_sub(group.trials);
    // The logarithm of the sum, over each possible count of failures here, of its weight under these odds.
    // The weights are relative to that of the fewest.
    let log_total = |odds: f64| {
        let (mut weight, mut total, mut scaled_by) = (1.0, 1.0, 0.0);
        for count in fewest..here.trials.min(group.failures) {
            let passed_elsewhere = group.trials + count - here.trials - group.failures;
            weight *= odds * f64::from(here.trials - count) * f64::from(group.failures - count)
                / (f64::from(count + 1) * f64::from(passed_elsewhere + 1));
            total += weight;
            if total > LARGE {
                scaled_by += f64::ln(total);
                (weight, total) = (weight / total, 1.0);
            }
        }
        scaled_by + f64::ln(total)
    };
    let if_sound = log_total(1.0);
    FAULTS.map(|fault| {
        let odds = 1.0 + fault / ((1.0 - fault) * rate);
        f64::from(here.failures - fewest) * odds.ln() - log_total(odds) + if_sound
    })
}

/// The logarithm of one user's ratio, once it allows that the user's jobs do not meet the fault.
pub fn tempered(log_ratio: f64) -> f64 {
    let top = log_ratio.max(0.0);
    top + ((1.0 - UNAFFECTED) * (log_ratio - top).exp() + UNAFFECTED * (-top).exp()).ln()
}

/// The sum of the users' evidence without the strongest. Whatever any one user does, this is no more than
/// the sum of the others.
pub fn without_strongest(of_users: impl Iterator<Item = f64>) -> f64 {
    let (sum, strongest) = of_users.fold((0.0, 0.0), |(sum, most), it| (sum + it, it.max(most)));
    sum - strongest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(all: u32, some: u32) -> f64 {
        (0..some).map(|index| f64::from(all.saturating_sub(index)) / f64::from(index + 1)).product()
    }

    #[test]
    fn the_ratio_of_a_sound_place_has_a_mean_of_one() {
        for (all, failed, on_place) in [(40, 10, 10), (9, 7, 5), (200, 3, 60), (6, 1, 1)] {
            let group = Tally { trials: all, failures: failed };
            let mut means = LogRatios::default();
            for failures in (on_place + failed).saturating_sub(all)..=failed.min(on_place) {
                let ways = choose(failed, failures) * choose(all - failed, on_place - failures);
                let ratios = log_ratios(Tally { trials: on_place, failures }, group);
                for (mean, ratio) in means.iter_mut().zip(ratios) {
                    *mean += ways / choose(all, on_place) * tempered(ratio).exp();
                }
            }
            assert!(means.iter().all(|mean| (mean - 1.0).abs() < 1e-9), "{means:?}");
        }
    }

    #[test]
    fn a_million_trials_do_not_overflow() {
        let group = Tally { trials: 1_000_000, failures: 300_000 };
        let ratio = |failures| log_ratios(Tally { trials: 400_000, failures }, group)[0];
        assert!((-1e6..0.0).contains(&ratio(120_000)) && (1e3..1e6).contains(&ratio(160_000)));
    }
}
