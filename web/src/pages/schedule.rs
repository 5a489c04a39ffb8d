//! The schedule page: what each node has run and is running, and what the backfill plan gives it next.

use std::collections::BTreeMap;
use std::ops::Range;

use maud::{Markup, html};
use muster_commands::table::MemoryUnits;
use muster_commands::views::job::DisplayedJob;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{ClusterQuery, Excerpt, HistoryQuery, JobFilter, JobState, QueueQuery};
use muster_slurm::syntax::{counted, hostlist};

use crate::chart::{ChartAxis, ChartBar, SwimlaneChart};
use crate::request::{PageError, PageRequest};
use crate::url::UrlParam;
use crate::widgets;
use crate::widgets::escaped;

const LANES: usize = 24;
/// The limit applies to started jobs and to planned jobs separately.
const MOST_JOBS: u32 = 2000;
/// How many minutes the chart may cover on each side of the present.
const SPANS: [(&str, i64); 5] =
    [("5 min", 5), ("1 hour", 60), ("6 hours", 360), ("1 day", 1440), ("1 week", 10_080)];
const COLOURS: u64 = 6;

struct ScheduleBars<'a> {
    request: &'a PageRequest<'a>,
    /// The lane and the CPU count of each node.
    lanes: BTreeMap<&'a str, (usize, f64)>,
    bars: Vec<ChartBar>,
}

pub async fn render(request: &mut PageRequest<'_>) -> Result<Markup, PageError> {
    let url = request.url;
    let (span, minutes) =
        SPANS.into_iter().find(|span| span.0 == url.get(UrlParam::Span)).unwrap_or(SPANS[1]);
    let cluster = request.read(Subject::Cluster(ClusterQuery::default())).await?;
    let all = request.nodes(&cluster)?;
    let now_ms = cluster.now_ms;
    let nodes = Vec::from_iter(all.iter().skip(url.skip()).take(LANES).map(|node| node.config));
    let range = now_ms - minutes * 60_000..now_ms + minutes * 60_000;

    let excerpt = Some(Excerpt { count: MOST_JOBS, ..Excerpt::default() });
    let filter = match hostlist::fold(nodes.iter().map(|node| &node.name)) {
        none if none.is_empty() => muster_commands::views::no_job(),
        nodes => JobFilter { nodes, states: vec![JobState::Running.into()], ..<_>::default() },
    };
    let filter = Some(filter);
    let since_ms = Some(range.start);
    let query = HistoryQuery {
        filter,
        since_ms,
        every_attempt: true,
        excerpt: excerpt.clone(),
        ..<_>::default()
    };
    let started = request.read(Subject::History(query)).await?;
    let planned = request
        .read(Subject::Queue(QueueQuery { planned: true, excerpt, ..<_>::default() }))
        .await?;

    let lanes =
        nodes.iter().enumerate().map(|(lane, node)| (&*node.name, (lane, node.cpus.into())));
    let mut drawn = ScheduleBars { request, lanes: lanes.collect(), bars: Vec::new() };
    DisplayedJob::all(&started, MemoryUnits::default()).for_each(|job| drawn.add_started(&job));
    let mut waiting = Vec::from_iter(DisplayedJob::all(&planned, MemoryUnits::default()));
    waiting.sort_by_key(DisplayedJob::expected_start_ms);
    waiting.iter().for_each(|job| drawn.add_planned(job));
    let chart = SwimlaneChart {
        title: "Allocations by node over time",
        lanes: nodes.iter().map(|node| node.name.clone()).collect(),
        lane_height: (720 / nodes.len().max(1) as u32).clamp(30, 110),
        axis: ChartAxis::of_time(request, range, now_ms),
        bars: drawn.bars,
    };
    let is_cut =
        [&started, &planned].iter().any(|it| it.found.values().sum::<u64>() > MOST_JOBS.into());
    Ok(html! {
        section {
            div.bar {
                h2 { "Schedule" }
                (widgets::tabs(url, UrlParam::Span, span, SPANS.map(|span| span.0)))
                (widgets::search(url, &[(UrlParam::Nodes, "Nodes, such as n[1-8]")]))
            }
            div #schedule data-live {
                p.legend {
                    span.key.c0 {} "has run " span.key.c0.ahead {} "may run until its limit "
                    span.key.c0.planned {} "planned, if every job runs to its limit. A bar's height is its part of the node's CPUs."
                }
                @if nodes.is_empty() { p { "No such nodes." } }
                @if is_cut { p { "Only the newest " (MOST_JOBS) " jobs are drawn. Choose fewer nodes or a shorter time." } }
                (chart.draw())
                (widgets::pager(url, LANES, all.len()))
            }
        }
    })
}

impl ScheduleBars<'_> {
    fn add_started(&mut self, job: &DisplayedJob) {
        let Some(start) = job.view.start_ms else { return };
        let end = job.expected_end_ms().unwrap_or(i64::MAX);
        let so_far = job.view.end_ms.unwrap_or(job.now_ms);
        for share in job.shares() {
            let Some(&(lane, cpus)) = self.lanes.get(&*share.node) else { continue };
            for run in share.cpus.chunk_by(|low, high| low + 1 == *high) {
                let band = f64::from(run[0]) / cpus..(f64::from(run[0]) + run.len() as f64) / cpus;
                self.bars.push(self.bar(job, lane, band.clone(), start..so_far, ""));
                self.bars.extend(
                    (so_far < end).then(|| self.bar(job, lane, band, so_far..end, "ahead")),
                );
            }
        }
    }

    /// A plan has a number of CPUs but not their ids, so the bar goes wherever the lane has room.
    fn add_planned(&mut self, job: &DisplayedJob) {
        let Some(forecast) = &job.view.forecast else { return };
        let span = forecast.start_ms..job.expected_end_ms().unwrap_or(i64::MAX);
        let nodes = hostlist::expand(&forecast.nodes).unwrap_or_default();
        for &(lane, cpus) in nodes.iter().filter_map(|node| self.lanes.get(&**node)) {
            let height = (f64::from(forecast.cpus) / nodes.len() as f64 / cpus).min(1.0);
            let overlaps = |bar: &&ChartBar| {
                bar.lane == lane && bar.span.start < span.end && span.start < bar.span.end
            };
            let mut taken = Vec::from_iter(self.bars.iter().filter(overlaps).map(|bar| &bar.band));
            taken.sort_by(|one, other| one.start.total_cmp(&other.start));
            let below = |top: f64, band: &&Range<f64>| {
                if band.start < top + height - 1e-6 { top.max(band.end) } else { top }
            };
            let top = taken.iter().fold(0.0, below).min(1.0 - height);
            self.bars.push(self.bar(job, lane, top..top + height, span.clone(), "planned"));
        }
    }

    fn bar(
        &self,
        job: &DisplayedJob,
        lane: usize,
        band: Range<f64>,
        span: Range<i64>,
        classes: &str,
    ) -> ChartBar {
        let id = job.view.id;
        let start = self.request.time(job.expected_start_ms().unwrap_or(span.start));
        let label = format!("{} {}", job.name(), job.spec.name);
        let tip = format!(
            "{label}, of {}: {} from {start}",
            escaped(job.user()),
            counted(job.tres().cpus, "CPU")
        );
        let classes = format!("c{} {classes}", id % COLOURS);
        let link = Some(self.request.url.job(id));
        ChartBar { lane, band, span, classes, label, tip, link }
    }
}
