//! The page of one job or array: its state, timeline, attempts and steps, and what it used and cost.

use std::time::Duration;

use maud::{Markup, html};
use muster_audit::{WhyReport, attempts_query, parse_job_id};
use muster_commands::accounting::memory::ResidentMemory;
use muster_commands::seff;
use muster_commands::table::{CellValue, MemoryUnits};
use muster_commands::views::job::DisplayedJob;
use muster_commands::views::step::DisplayedStep;
use muster_slurm::syntax::duration::padded;

use crate::chart::{ChartAxis, ChartBar, SwimlaneChart};
use crate::request::{PageError, PageRequest};
use crate::url::UrlParam;
use crate::widgets;
use crate::widgets::escaped;

/// Only this many of the last attempts, steps and events are shown.
const ROWS: usize = 100;
const LANES: usize = 20;
/// Explaining a job needs backfill plans and a search of the log, which on a large cluster take longer
/// than other reads.
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn render(request: &mut PageRequest<'_>) -> Result<Markup, PageError> {
    let target = parse_job_id(request.url.get(UrlParam::Job))?;
    let answer = request.read(attempts_query(&target, true)).await?;
    let patient = request.connection.clone().with_retry_timeout(PATIENCE);
    let why = WhyReport::of_job(patient, &target, &answer.jobs).await?;
    let attempts = Vec::from_iter(
        DisplayedJob::all(&answer, MemoryUnits::default()).map(DisplayedJob::with_task_listed),
    );
    let steps = Vec::from_iter(attempts.iter().copied().flat_map(DisplayedStep::all));
    let (figures, curves) = crate::use_curves::rate(&request.connection, &attempts).await;
    Ok(html! {
        div #job data-live {
            section {
                @if let Some(job) = attempts.last() {
                    h1 { "Job " (target) " " span.name { (escaped(&job.spec.name)) } " " (widgets::job_state(job)) }
                    @for line in &why.lines { p { (escaped(line)) } }
                    div.columns {
                        div { h2 { "Request" } (resources_requested(job)) }
                        div {
                            h2 { "Efficiency and cost" }
                            dl { @for line in &figures {
                                @let (name, value) = line.split_once(": ").unwrap_or(("", line));
                                dt { (name) } dd { (escaped(value)) }
                            } }
                        }
                    }
                }
            }
            (curves)
            section {
                (heading("Timeline", why.events.len()))
                (chart(request, last(&attempts, LANES), last(&steps, LANES), answer.now_ms).draw())
                (widgets::events(request, last(&why.events, ROWS)))
            }
            section { (heading("Attempts", attempts.len())) (attempt_table(request, last(&attempts, ROWS))) }
            @if !steps.is_empty() { section { (heading("Steps", steps.len())) (step_table(request, last(&steps, ROWS))) } }
        }
    })
}

fn last<T>(all: &[T], count: usize) -> &[T] {
    &all[all.len().saturating_sub(count)..]
}

fn heading(title: &str, count: usize) -> Markup {
    html! { h2 { (title) @if count > ROWS { " " small { "the last " (ROWS) " of " (count) } } } }
}

fn resources_requested(job: &DisplayedJob) -> Markup {
    let facts: [(&str, CellValue); 9] = [
        ("Partition", job.partition()),
        ("Account", (&job.spec.account).into()),
        ("QOS", (&job.spec.qos).into()),
        ("Resources", job.requested().list(job.units).into()),
        ("Time limit", job.limit_s().map_or("UNLIMITED".into(), padded).into()),
        ("Script", (&job.spec.command).into()),
        ("Directory", (&job.spec.work_dir).into()),
        ("Output", job.expanded_files()[1].clone().into()),
        ("Comment", (&job.spec.comment).into()),
    ];
    let facts = facts.into_iter().map(|(name, value)| (name, escaped(value)));
    html! { dl { @for (name, value) in facts.filter(|fact| !fact.1.is_empty()) { dt { (name) } dd { (value) } } } }
}

fn chart(
    request: &PageRequest,
    attempts: &[DisplayedJob],
    steps: &[DisplayedStep],
    now_ms: i64,
) -> SwimlaneChart {
    let mut lanes = Vec::new();
    let mut bars = Vec::new();
    let mut add = |lane, classes: &str, what: &str, start: Option<i64>, end: Option<i64>| {
        let Some(span) = start.map(|start| start..end.unwrap_or(now_ms)) else { return };
        let label =
            format!("{what} {}", padded((span.end - span.start).max(0).unsigned_abs() / 1000));
        bars.push(ChartBar {
            lane,
            band: 0.0..1.0,
            span,
            classes: classes.into(),
            tip: label.clone(),
            label,
            link: None,
        });
    };
    for job in attempts {
        add(lanes.len(), "c1 planned", "waits", Some(job.view.submit_ms), job.start_ms());
        add(lanes.len(), "c0", "runs", job.view.start_ms, job.view.end_ms);
        lanes.push(format!("{} attempt {}", job.name(), job.view.attempt + 1));
    }
    for step in steps {
        add(lanes.len(), "c2", &step.name().plain(), step.start_ms(), step.end_ms());
        lanes.push(step.full_id().plain());
    }
    let start = bars.iter().map(|bar| bar.span.start).min().unwrap_or(now_ms);
    let end = bars.iter().map(|bar| bar.span.end).fold(start + 1000, i64::max);
    SwimlaneChart {
        title: "Attempts and steps over time",
        lanes,
        lane_height: 24,
        axis: ChartAxis::of_time(request, start..end, now_ms),
        bars,
    }
}

fn attempt_table(request: &PageRequest, attempts: &[DisplayedJob]) -> Markup {
    let rows = html! {
        @for job in attempts { tr {
            td.brief { a href=[job.index().map(|_| request.url.job(job.name()))] { (job.name()) } }
            td.number { (job.view.attempt + 1) }
            td { (widgets::job_state(job)) }
            td.brief { (job.view.start_ms.map(|it| request.time(it)).unwrap_or_default()) }
            td.number { (padded(job.elapsed_s())) }
            td.words { (escaped(job.nodes())) }
            td.words { (job.allocated().list(job.units)) }
            td.number { (escaped(job.exit_code())) }
        } }
    };
    widgets::table(&["Job", ">Attempt", "State", "Start", ">Time", "Nodes", "Given", ">Exit"], rows)
}

fn step_table(request: &PageRequest, steps: &[DisplayedStep]) -> Markup {
    let rows = html! {
        @for step in steps { tr {
            td.brief { (escaped(step.full_id())) }
            td.name { (escaped(step.name())) }
            td { (widgets::state(step.shown_state())) }
            td.brief { (step.start_ms().map(|it| request.time(it)).unwrap_or_default()) }
            td.number { (padded(step.elapsed_s())) }
            td.words { (escaped(step.nodes())) }
            td.number { (step.tasks()) }
            td.number { @if let Some(used) = step.usage() { (padded(used.user_us.saturating_add(used.system_us) / 1_000_000)) } }
            td.number { @if let Some(rss) = ResidentMemory::of_step(*step) { (seff::size(rss.max_bytes)) } }
            td.number { @if step.end_ms().is_some() { (escaped(step.exit_code())) } }
        } }
    };
    widgets::table(
        &[
            "Step",
            "Name",
            "State",
            "Start",
            ">Time",
            "Nodes",
            ">Tasks",
            ">CPU time",
            ">Peak memory",
            ">Exit",
        ],
        rows,
    )
}
