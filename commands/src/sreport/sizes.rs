//! The job-size reports: usage by account or wckey, in a column for each range of CPUs.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use muster_proto::v1::UserUsage;
use muster_slurm::associations::Associations;
use muster_slurm::syntax::number;
use muster_slurm::usage::JOBS;

use super::report::UsageReport;
use super::request::{SizeRows, SreportRequest};
use super::rows;
use crate::table::{MOST_COLUMNS, TableWriter, TimeStyle};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SizeGrouping {
    /// Each number begins a range, and the first range begins at 0.
    Bounds(BTreeSet<u64>),
    Individual,
}

impl Default for SizeGrouping {
    fn default() -> Self {
        Self::Bounds([50, 250, 500, 1000].into())
    }
}

impl SizeGrouping {
    pub fn parse(list: &str) -> Option<Self> {
        if list.eq_ignore_ascii_case("individual") {
            return Some(Self::Individual);
        }
        let bounds: BTreeSet<u64> = list.split(',').map(number).collect::<Option<_>>()?;
        (bounds.len() < MOST_COLUMNS).then_some(Self::Bounds(bounds))
    }

    /// The least size in each column, and the column's heading.
    fn columns(&self, sizes: BTreeSet<u64>) -> Vec<(u64, String)> {
        let Self::Bounds(bounds) = self else {
            return sizes.into_iter().map(|size| (size, format!("{size} CPUs"))).collect();
        };
        let starts = Vec::from_iter(bounds | &[0].into());
        let heading = |(index, &start): (usize, &u64)| match starts.get(index + 1) {
            Some(next) => (start, format!("{start}-{} CPUs", next - 1)),
            None => (start, format!(">= {start} CPUs")),
        };
        starts.iter().enumerate().map(heading).collect()
    }
}

/// The account under which usage is shown: one that was asked for, or else a child of the root.
fn shown_account<'a>(request: &SreportRequest, path: &[&'a str]) -> &'a str {
    let asked = path.iter().rposition(|account| request.accounts.iter().any(|it| it == account));
    let depth = match asked {
        _ if request.is_flat => path.len(),
        Some(depth) => depth + usize::from(request.accounts_as_parents),
        None => 1,
    };
    path[depth.min(path.len() - 1)]
}

pub fn print(
    report: &UsageReport,
    kind: SizeRows,
    directory: &Associations,
    tres: &str,
    style: &TimeStyle,
    page: &mut TableWriter,
) -> io::Result<()> {
    let request = report.request;
    // What a reservation left unused belongs to no job.
    let uses =
        Vec::from_iter(rows::wanted(request, report.usage, directory).filter(|it| it.cpus > 0));
    let columns = request.grouping.columns(uses.iter().map(|it| it.cpus).collect());
    let amount = |it: &UserUsage| {
        it.used.get(if request.counts_jobs { JOBS } else { tres }).copied().unwrap_or(0)
    };
    let mut sums = BTreeMap::new();
    for usage in &uses {
        let account = shown_account(request, &rows::path(directory, usage));
        let name = match kind {
            SizeRows::Accounts => account.into(),
            SizeRows::Wckeys => usage.wckey.clone(),
            SizeRows::Both => format!("{account}:{}", usage.wckey),
        };
        let column = columns.partition_point(|(least, _)| *least <= usage.cpus) - 1;
        let sum: &mut u64 = &mut sums.entry(name).or_insert_with(|| vec![0; columns.len()])[column];
        *sum = sum.saturating_add(amount(usage));
    }
    let whole = uses.iter().map(|it| amount(it) as f64).sum::<f64>();
    let figure = |amount: u64| match request.counts_jobs {
        true => amount.to_string(),
        false => report.figure(amount, whole, tres),
    };
    let lines = sums.into_iter().map(|(name, amounts)| {
        let total = amounts.iter().copied().fold(0, u64::saturating_add);
        let percent = format!("{:.2}%", 100.0 * total as f64 / whole.max(1.0));
        let figures = amounts.into_iter().chain([total]).map(figure);
        [report.cluster.into(), name].into_iter().chain(figures).chain([percent]).collect()
    });
    let (heading, width) = match kind {
        SizeRows::Accounts => ("Account", 9),
        SizeRows::Wckeys => ("Wckey", 9),
        SizeRows::Both => ("Account", -20),
    };
    let sizes = columns.iter().map(|(_, heading)| (&**heading, 13));
    let all = [("Cluster", 9), (heading, width)]
        .into_iter()
        .chain(sizes)
        .chain([("Total Count", 11), ("% of cluster", 12)]);
    report.table(&Vec::from_iter(all), lines.collect(), style, page)
}
