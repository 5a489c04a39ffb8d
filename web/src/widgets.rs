//! Tables, forms and badges that several pages share.

use maud::{Markup, html};
use muster_audit::{describe, log_time};
use muster_client::visible::visible;
use muster_commands::table::CellValue;
use muster_commands::views::job::DisplayedJob;
use muster_proto::v1::{JobState, LoggedEvent};

use crate::request::PageRequest;
use crate::url::{PageUrl, UrlParam};

/// Escapes the characters of a user's text that would hide or reorder their neighbours. The templates
/// escape HTML.
pub fn escaped<'a>(value: impl Into<CellValue<'a>>) -> String {
    visible(value.into().plain().as_bytes()).into()
}

pub fn state(state: JobState) -> Markup {
    html! { span.badge.(tone(state)) { (describe::state(state)) } }
}

/// A job's state, with a mark if another scheduler ran the job.
pub fn job_state(job: &DisplayedJob) -> Markup {
    html! { (state(job.state())) @if job.view.imported { " " span.badge.calm { "imported" } } }
}

/// Returns the style sheet's class for a job state.
pub fn tone(state: JobState) -> &'static str {
    match state {
        JobState::Configuring | JobState::Running | JobState::Completing => "busy",
        JobState::Completed => "good",
        JobState::Pending | JobState::SpecialExit | JobState::Suspended => "wait",
        JobState::Cancelled | JobState::Requeued | JobState::Preempted => "calm",
        _ => "bad",
    }
}

/// A heading that begins with `>` marks a column of numbers.
pub fn table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.scroll { table {
            thead { tr { @for heading in headings {
                th.number[heading.starts_with('>')] scope="col" { (heading.trim_start_matches('>')) }
            } } }
            tbody { (rows) }
        } }
    }
}

/// A form of text fields, each with its label.
pub fn search(url: &PageUrl, fields: &[(UrlParam, &str)]) -> Markup {
    html! {
        form role="search" {
            (url.hidden_but(&Vec::from_iter(fields.iter().map(|(param, _)| *param))))
            @for (param, label) in fields {
                input type="search" name=(param) value=(url.get(*param)) placeholder=(label) aria-label=(label);
            }
            button { "Search" }
        }
    }
}

/// Renders a link for each value that `param` may have.
pub fn tabs<'a>(
    url: &PageUrl,
    param: UrlParam,
    chosen: &str,
    all: impl IntoIterator<Item = &'a str>,
) -> Markup {
    html! {
        nav.tabs aria-label=(param) { @for name in all {
            a href=(url.choosing(param, name)) aria-current=[(name == chosen).then_some("true")] { (name) }
        } }
    }
}

/// Renders the links to the previous and next rows, or nothing if all rows are on this page.
pub fn pager(url: &PageUrl, per_page: usize, all: usize) -> Markup {
    let skip = url.skip();
    let end = all.min(url.skip() + per_page);
    html! {
        @if skip > 0 || all > per_page { nav.pager aria-label="More rows" {
            @if skip > 0 { a href=(url.with(UrlParam::Skip, skip.saturating_sub(per_page))) { "← Previous" } }
            span { (end.min(skip + 1)) " to " (end) " of " (all) }
            @if end < all { a href=(url.with(UrlParam::Skip, end)) { "Next →" } }
        } }
    }
}

/// Renders a table of events. Each index links to the cluster as it was just after that entry.
pub fn events<'a>(
    request: &PageRequest,
    events: impl IntoIterator<Item = &'a LoggedEvent>,
) -> Markup {
    let url = request.url;
    let zone = &request.zone;
    let rows = html! {
        @for event in events { tr {
            td.number { a href=(url.with(UrlParam::At, format!("#{}", event.index))) { "#" (event.index) } }
            td.brief { (log_time::format(event.time_ms, zone).replace('T', " ")) }
            td { (escaped(describe::who(event))) }
            td { code { (event.kind) } }
            td.number { @if let Some(job) = &event.job { a href=(url.job(job.id)) { (job.id) } } }
            td.words { (escaped(describe::sentence(event, zone))) }
        } }
    };
    table(&[">Entry", "Time", "Who", "Kind", ">Job", "What"], rows)
}
