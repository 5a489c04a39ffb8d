//! The page of one job or array: its state, timeline, attempts and steps, and what it used and cost.

use std::time::Duration;

use maud::{Markup, html};
use muster_audit::{WhyReport, attempts_query, parse_job_id};
use muster_commands::accounting::row::{AccountingRow, count_by_state, state_of};
use muster_commands::table::MemoryUnits;
use muster_commands::views::job::DisplayedJob;
use muster_commands::views::states;
use muster_commands::views::step::DisplayedStep;

use super::{job_chart, sacct_table};
use crate::request::{PageError, PageRequest};
use crate::url::{PageUrl, UrlParam};
use crate::widgets::{Pager, escaped};
use crate::{use_curves, widgets};

/// Only this many of the last events are shown.
const EVENTS: usize = 100;
const ATTEMPTS: Pager = Pager { param: UrlParam::Skip, per_page: 100, anchor: "attempts" };
const STEPS: Pager = Pager { param: UrlParam::Steps, per_page: 100, anchor: "steps" };
/// Explaining a job needs backfill plans and a search of the log, which on a large cluster take longer
/// than other reads.
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn render(request: &mut PageRequest<'_>) -> Result<Markup, PageError> {
    let url = request.url;
    let target = parse_job_id(url.get(UrlParam::Job))?;
    let answer = request.read(attempts_query(&target, true)).await?;
    let mut attempts = Vec::from_iter(
        DisplayedJob::all(&answer, MemoryUnits::default()).map(DisplayedJob::with_task_listed),
    );
    let (figures, curves) = use_curves::rate(&request.connection, &attempts).await;
    attempts.sort_by_key(|job| (job.rank(), job.view.id));
    // The last attempt of the job, or of each of its tasks or components.
    let of_one_part = attempts.chunk_by(|one, other| one.view.id == other.view.id);
    let parts = Vec::from_iter(of_one_part.filter_map(<[_]>::last).copied());
    let Some(first) = parts.first() else {
        let time = request.time(answer.now_ms);
        let words = format!("Invalid job id: as of {time}, you can see no job {target}.");
        return Err(PageError::Refused(words));
    };
    let has_parts = parts.len() > 1 || first.array().is_some() && first.index().is_none();
    let patient = request.connection.clone().with_retry_timeout(PATIENCE);
    let why = WhyReport::of_job(patient, &target, &answer.jobs).await?;

    let chosen = match url.get(UrlParam::State) {
        "" => attempts.clone(),
        state => parts.iter().filter(|job| state_of(job).long == state).copied().collect(),
    };
    let steps = Vec::from_iter(chosen.iter().copied().flat_map(DisplayedStep::all));
    let (some_attempts, some_steps) = (ATTEMPTS.page(url, &chosen), STEPS.page(url, &steps));
    let drawn_steps = if has_parts { &[] } else { some_steps };
    let chart = job_chart::draw(request, some_attempts, drawn_steps, answer.now_ms).await?;
    let attempt_rows = some_attempts.iter().copied().map(AccountingRow::of_job);
    let step_rows = some_steps.iter().copied().map(AccountingRow::of_step);
    let events = &why.events[why.events.len().saturating_sub(EVENTS)..];
    Ok(html! {
        div #job data-live {
            section {
                h1 {
                    "Job " (target) " " span.name { (escaped(&first.spec.name)) } " "
                    @if has_parts { (summary(url, &parts)) } @else { (widgets::job_state(first)) }
                }
                div.why { @for line in &why.lines {
                    p.quoted[line.trim_start().starts_with('|')] { (escaped(line)) }
                } }
                div.columns {
                    div {
                        h2 { "Request" @if parts.len() > 1 { " " small { "of " (first.name()) } } }
                        (resources_requested(request, first, has_parts))
                    }
                    div {
                        h2 { "Efficiency and cost" }
                        dl { @for line in &figures {
                            @let (name, value) = line.split_once(": ").unwrap_or(("", line));
                            dt { (name) } dd { (escaped(value)) }
                        } }
                    }
                }
            }
            (curves)
            section #timeline {
                h2 { "Timeline" @if why.events.len() > EVENTS { " " small { "the last " (EVENTS) " of " (why.events.len()) " events" } } }
                (chart)
                (widgets::events(request, events))
            }
            section #attempts {
                div.bar { h2 { "Attempts" } @if has_parts { (state_tabs(url, &parts)) } }
                (sacct_table::table(request, sacct_table::ATTEMPTS, attempt_rows, has_parts))
                (ATTEMPTS.links(url, chosen.len()))
            }
            @if !steps.is_empty() { section #steps {
                h2 { "Steps" }
                (sacct_table::table(request, sacct_table::STEPS, step_rows, false))
                (STEPS.links(url, steps.len()))
            } }
        }
    })
}

/// Links to the attempts of the tasks that are in `state`, or with the empty string to all attempts.
fn in_state(url: &PageUrl, state: &str) -> String {
    format!("{}#{}", url.choosing(UrlParam::State, state), ATTEMPTS.anchor)
}

fn summary(url: &PageUrl, parts: &[DisplayedJob]) -> Markup {
    html! { @for (name, count) in count_by_state(parts) {
        @let state = states::parse(name).and_then(|it| it.state).unwrap_or_default();
        a href=(in_state(url, name)) { span.badge.(widgets::tone(state)) { (count) " " (name) } } " "
    } }
}

fn state_tabs(url: &PageUrl, parts: &[DisplayedJob]) -> Markup {
    let states = count_by_state(parts).into_keys().map(|name| (name, name));
    html! { nav.tabs aria-label="State" { @for (label, state) in [("all", "")].into_iter().chain(states) {
        a href=(in_state(url, state)) aria-current=[(state == url.get(UrlParam::State)).then_some("true")] { (label) }
    } } }
}

fn resources_requested(request: &PageRequest, job: &DisplayedJob, has_parts: bool) -> Markup {
    let field = |name| sacct_table::value(request, &AccountingRow::of_job(*job), name);
    // Each task has files of its own, so an array's page shows their patterns.
    let is_array = has_parts && job.array().is_some();
    let [_, output, errors] = if is_array { job.file_patterns() } else { job.expanded_files() };
    let errors = if errors == output { Vec::new() } else { errors };
    let facts = [
        ("Partition", field("Partition")),
        ("Account", field("Account")),
        ("QOS", field("QOS")),
        ("Resources", field("ReqTRES")),
        ("Time limit", field("Timelimit")),
        ("Script", escaped(&job.spec.command)),
        ("Directory", field("WorkDir")),
        ("Output", escaped(output)),
        ("Errors", escaped(errors)),
        ("Comment", field("Comment")),
    ];
    html! { dl { @for (name, value) in facts.iter().filter(|fact| !fact.1.is_empty()) { dt { (name) } dd { (value) } } } }
}
