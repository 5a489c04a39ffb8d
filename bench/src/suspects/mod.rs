//! How often `muster suspects` finds a bad node and names a good one, and what avoiding suspects saves.

mod avoidance;
mod detection;
mod month;

use anyhow::Result;
use clap::Args;

use self::avoidance::{Outcomes, WIDE};
use self::detection::Detection;
use self::month::{BAD_NODES, MONTH_S, Month};

#[derive(Args)]
pub struct SuspectsArgs {
    /// The seed of the first month. Each later month has the next
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// How many months are searched
    #[arg(long, default_value_t = 200)]
    months: u32,
    /// How many months also go through the real scheduler, with and without avoiding suspects
    #[arg(long, default_value_t = 1)]
    scheduled_months: u32,
}

impl SuspectsArgs {
    pub fn run(self) -> Result<()> {
        let months = |count: u32| (u64::from(self.seed)..).take(count as usize).map(Month::new);
        let percent = |part: usize, whole: usize| 100.0 * part as f64 / whole.max(1) as f64;
        let mut found = Detection::default();
        months(self.months).for_each(|month| found.add(&month));
        let (count, bad_nodes) = (self.months as usize, self.months as usize * BAD_NODES);
        let Detection { jobs, failures, bad_nodes_found, months_with_false_alarm: alarms } = found;
        println!("{count} months, {jobs} jobs, {:.1}% of them failed", percent(failures, jobs));
        println!(
            "bad nodes found:              {bad_nodes_found} of {bad_nodes} ({:.1}%)",
            percent(bad_nodes_found, bad_nodes)
        );
        println!(
            "months that name a good node: {alarms} of {count} ({:.1}%)",
            percent(alarms, count)
        );

        println!(
            "\n{} months under the scheduler, jobs of {WIDE} nodes or more",
            self.scheduled_months
        );
        println!(
            "{:12} {:>8} {:>20} {:>15}",
            "", "ended", "failed by a bad node", "mean wait (min)"
        );
        let mut victims = Vec::new();
        for (name, avoids) in [("not avoided", false), ("avoided", true)] {
            let mut all = Outcomes::default();
            months(self.scheduled_months).try_for_each(|month| all.add(&month, MONTH_S, avoids))?;
            let wait = all.waited_s / 60 / all.ended.max(1) as u64;
            println!("{name:12} {:>8} {:>20} {wait:>15}", all.ended, all.victims);
            victims.push(all.victims);
        }
        let saved = victims[0].saturating_sub(victims[1]);
        println!("wide jobs saved: {saved} ({:.0}%)", percent(saved, victims[0]));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bad_nodes_of_a_few_months_are_found_and_no_good_one_is_named() {
        let mut found = Detection::default();
        (1..=5).for_each(|seed| found.add(&Month::new(seed)));
        assert!(found.bad_nodes_found >= 9 && found.months_with_false_alarm == 0, "{found:?}");
    }
}
