//! The chart of a job's attempts and steps over time, each in the colour of its state.

use std::ops::Range;

use maud::{Markup, html};
use muster_commands::accounting::row::AccountingRow;
use muster_commands::views::job::{DisplayedJob, seconds_between};
use muster_commands::views::step::DisplayedStep;
use muster_slurm::syntax::duration::padded;

use super::sacct_table;
use super::suspensions::Suspensions;
use crate::chart::{ChartAxis, ChartBar, ChartLane, SwimlaneChart};
use crate::request::{PageError, PageRequest};

/// The limit applies to attempts and to steps separately.
const LANES: usize = 20;

pub async fn draw(
    request: &PageRequest<'_>,
    attempts: &[DisplayedJob<'_>],
    steps: &[DisplayedStep<'_>],
    now_ms: i64,
) -> Result<Markup, PageError> {
    let is_cut = attempts.len().max(steps.len()) > LANES;
    let suspensions = Suspensions::read(request, attempts, i64::MIN).await?;
    let attempts = attempts.iter().take(LANES).copied().map(AccountingRow::of_job);
    let steps = steps.iter().take(LANES).copied().map(AccountingRow::of_step);
    let mut lanes = Vec::new();
    let mut bars = Vec::new();
    for (lane, row) in attempts.chain(steps).enumerate() {
        let view = row.job.view;
        let id = sacct_table::value(request, &row, "JobID");
        if row.step.is_none() {
            let waited = view.submit_ms..row.start_ms.unwrap_or(now_ms);
            bars.push(bar(lane, "wait planned", "waits", waited));
        }
        let state = sacct_table::value(request, &row, "State");
        let ran = view.start_ms.and(row.start_ms).map(|start| start..row.end_ms.unwrap_or(now_ms));
        for stretch in ran.into_iter().flat_map(|ran| suspensions.divide(&row.job, ran)) {
            let (classes, what) = match stretch.is_suspended {
                true => ("wait closed", "suspended"),
                false if row.end_ms.is_none() => ("busy", "runs"),
                false => (sacct_table::tone(&row), &*state),
            };
            bars.push(bar(lane, classes, what, stretch.span));
        }
        let is_repeated = row.step.is_none() && (view.attempt > 0 || view.requeued);
        let name = if is_repeated { format!("{id} attempt {}", view.attempt + 1) } else { id };
        lanes.push(ChartLane::from(name));
    }
    let start = bars.iter().map(|bar| bar.span.start).min().unwrap_or(now_ms);
    let end = bars.iter().map(|bar| bar.span.end).fold(start + 1000, i64::max);
    let axis = ChartAxis::of_time(request, start..end, now_ms);
    let chart =
        SwimlaneChart { title: "Attempts and steps over time", lanes, lane_height: 24, axis, bars };
    Ok(html! {
        (chart.draw())
        p.legend {
            @if is_cut { "Only the first " (LANES) " rows of each table below are drawn. " }
            (suspensions.caveat())
        }
    })
}

fn bar(lane: usize, classes: &str, what: &str, span: Range<i64>) -> ChartBar {
    let label = format!("{what} {}", padded(seconds_between(span.start, span.end)));
    let classes = classes.into();
    ChartBar { lane, band: 0.0..1.0, span, classes, tip: label.clone(), label, link: None }
}
