//! Adds up the lines of one statement.

use std::collections::BTreeMap;

use muster_proto::v1::statement_line::Kind;
use muster_proto::v1::{BilledRun, BilledSize, Statement, StatementLine};
use muster_slurm::limits::ITEMISED_CORRECTIONS;
use muster_slurm::tres::decimal_of_millionths;
use muster_slurm::units::{Time, Uid};
use muster_slurm::usage::Period;

use super::books::Books;
use crate::policy::privacy::PrivacyFilter;
use crate::view::report::{seconds_within, user_name};

/// Starts, and then CPUs, GPUs, mebibytes, nodes and millionths of billing, each times seconds.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Figures([i128; 6]);

impl Figures {
    /// What a run used within a period, at each of its sizes. The start is not counted.
    fn used(run: &BilledRun, period: Period) -> Self {
        let &BilledRun {
            end_ms,
            suspended_ms,
            cpus,
            gpus,
            memory_mib,
            nodes,
            billing_millionths,
            ..
        } = run;
        let last =
            BilledSize { end_ms, suspended_ms, cpus, gpus, memory_mib, nodes, billing_millionths };
        let mut sum = Self::default();
        let (mut start, mut suspended_before_ms) = (Time(run.start_ms), 0);
        for size in run.earlier_sizes.iter().chain([&last]) {
            let suspended_ms = size.suspended_ms.saturating_sub(suspended_before_ms);
            let seconds = seconds_within(start, Time(size.end_ms), suspended_ms, period);
            let held =
                [0, size.cpus, size.gpus, size.memory_mib, size.nodes, size.billing_millionths];
            sum.add(Self(held.map(i128::from)), seconds.into());
            (start, suspended_before_ms) = (Time(size.end_ms), size.suspended_ms);
        }
        sum
    }

    fn add(&mut self, more: Self, times: i128) {
        self.0.iter_mut().zip(more.0).for_each(|(sum, more)| *sum += times * more);
    }

    fn into_line(self, kind: Kind) -> StatementLine {
        let [starts, cpu_seconds, gpu_seconds, mib_seconds, node_seconds, _] =
            self.0.map(|sum| sum.clamp(i64::MIN.into(), i64::MAX.into()) as i64);
        StatementLine {
            kind: kind.into(),
            starts,
            cpu_seconds,
            gpu_seconds,
            mib_seconds,
            node_seconds,
            cost: decimal_of_millionths(self.0[5]),
            ..StatementLine::default()
        }
    }
}

/// Whose line a job's figures go to.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Spender {
    account: String,
    user: String,
    imported: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Correction {
    period: Period,
    kind: Kind,
    spender: Spender,
    /// The id and the index in its array, unless the line stands for several jobs.
    job: Option<(u64, Option<u32>)>,
}

/// A run, as some books have it.
pub(super) type BookedRun<'a> = (&'a BilledRun, &'a Books);

/// Call `count` and `correct` in any order, and then `finish`.
pub(super) struct Ledger<'a> {
    /// The statement so far, which has no lines.
    pub statement: Statement,
    privacy: &'a PrivacyFilter<'a>,
    usage: BTreeMap<Spender, Figures>,
    corrections: BTreeMap<Correction, Figures>,
}

impl<'a> Ledger<'a> {
    pub fn new(statement: Statement, privacy: &'a PrivacyFilter<'a>) -> Self {
        Self { statement, privacy, usage: BTreeMap::new(), corrections: BTreeMap::new() }
    }

    pub fn count(&mut self, run: BookedRun, period: Period) {
        if let Some((spender, figures)) = self.part(run, period) {
            self.usage.entry(spender).or_default().add(figures, 1);
        }
    }

    /// Takes back what `old` counted in a closed period, and adds what `new` counts there.
    pub fn correct(&mut self, period: Period, old: Option<BookedRun>, new: BookedRun, kind: Kind) {
        let parts = [old.and_then(|old| self.part(old, period)), self.part(new, period)];
        if parts[0] == parts[1] {
            return;
        }
        let (run, _) = new;
        let is_of_one_job = !matches!(kind, Kind::Move | Kind::Rename);
        let is_hidden = is_of_one_job && !self.privacy.sees_job_of(Uid(run.uid), &run.account);
        if is_hidden {
            self.sum_jobs();
        }
        let job = (is_of_one_job && !self.statement.summed).then_some((run.job, run.task));
        for (part, sign) in parts.into_iter().zip([-1, 1]) {
            if let Some((spender, figures)) = part {
                let correction = Correction { period, kind, spender, job };
                self.corrections.entry(correction).or_default().add(figures, sign);
            }
        }
        if self.corrections.len() > ITEMISED_CORRECTIONS {
            self.sum_jobs();
        }
    }

    fn sum_jobs(&mut self) {
        if !std::mem::replace(&mut self.statement.summed, true) {
            for (correction, figures) in std::mem::take(&mut self.corrections) {
                let correction = Correction { job: None, ..correction };
                self.corrections.entry(correction).or_default().add(figures, 1);
            }
        }
    }

    /// What a run adds to this statement within a period, if anything.
    fn part(&self, (run, books): BookedRun, period: Period) -> Option<(Spender, Figures)> {
        let so_far = Period { until: period.until.min(books.now()), ..period };
        let mut figures = Figures::used(run, so_far);
        figures.0[0] = (period.since..period.until).contains(&Time(run.start_ms)).into();
        if figures == Figures::default() {
            return None;
        }
        let user = user_name(&books.directory, run.association, &run.owner, Uid(run.uid));
        let Statement { account: top, user: only, .. } = &self.statement;
        let belongs = (only.is_empty() || *only == user) && books.has_below(top, run);
        belongs.then_some((
            Spender { account: run.account.clone(), user, imported: run.imported },
            figures,
        ))
    }

    pub fn finish(self) -> Statement {
        let mut total = Figures::default();
        let mut line = |kind, Spender { account, user, imported }, figures: Figures| {
            total.add(figures, 1);
            StatementLine { account, user, imported, ..figures.into_line(kind) }
        };
        let usage = self.usage.into_iter();
        let usage = usage.map(|(spender, figures)| line(Kind::Usage, spender, figures)).collect();
        let changes = self.corrections.into_iter().filter(|(_, sum)| *sum != Figures::default());
        let corrections = changes.map(|(Correction { period, kind, spender, job }, figures)| {
            let job = match job {
                Some((array, Some(task))) => format!("{array}_{task}"),
                Some((id, None)) => id.to_string(),
                None => String::new(),
            };
            StatementLine { job, corrects: Some(period.into()), ..line(kind, spender, figures) }
        });
        let corrections = corrections.collect();
        Statement {
            usage,
            corrections,
            total: Some(total.into_line(Kind::Total)),
            ..self.statement
        }
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{Head, User};

    use super::*;
    use crate::state::State;

    /// The statement after `count` jobs of 1,000 seconds have been imported at this billing.
    fn corrected(count: usize, billing_millionths: u64) -> Statement {
        let (state, root) = (State::default(), User::default());
        let privacy = PrivacyFilter::new(&state, &state, &root);
        let period = Period { since: Time(0), until: Time(1_000_000) };
        let books = Books::new(&state, Head { time_ms: period.until.0, ..Head::default() });
        let heading = Statement { account: "root".into(), ..Statement::default() };
        let mut ledger = Ledger::new(heading, &privacy);
        for job in 0..count as u64 {
            let run =
                BilledRun { job, end_ms: period.until.0, billing_millionths, ..<_>::default() };
            ledger.correct(period, None, (&run, &books), Kind::Import);
        }
        ledger.finish()
    }

    #[test]
    fn too_many_corrections_are_summed_and_none_is_lost() {
        let most = corrected(ITEMISED_CORRECTIONS, 1);
        assert_eq!((most.summed, most.corrections.len()), (false, ITEMISED_CORRECTIONS));
        let more = corrected(ITEMISED_CORRECTIONS + 2, 1);
        let [line] = &more.corrections[..] else { panic!("{} lines", more.corrections.len()) };
        assert_eq!(
            (more.summed, &*line.job, line.starts, &*line.cost),
            (true, "", 10_002, "10.002")
        );
    }

    #[test]
    fn a_cost_beyond_64_bits_is_exact() {
        assert_eq!(corrected(2, u64::MAX).total.unwrap().cost, "36893488147419103.23");
    }
}
