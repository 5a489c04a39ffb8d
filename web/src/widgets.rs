//! Tables, forms and badges that several pages share.

use maud::{Markup, html};
use muster_audit::{describe, log_time};
use muster_commands::views::job::DisplayedJob;
use muster_proto::v1::{JobState, LoggedEvent};

use crate::request::PageRequest;
pub use crate::request::escaped;
use crate::url::{PageUrl, UrlParam};

pub fn state(state: JobState) -> Markup {
    html! { span.badge.(tone(state)) { (describe::state(state)) } }
}

/// A job's state, with a mark if another scheduler ran the job.
pub fn job_state(job: &DisplayedJob) -> Markup {
    html! { (state(job.state())) (import_mark(job)) }
}

pub fn import_mark(job: &DisplayedJob) -> Markup {
    html! { @if job.view.imported { " " span.badge.calm { "imported" } } }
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
        form role="search" autocomplete="off" {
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

/// Divides a long list into pages.
pub struct Pager {
    /// The parameter that counts the rows of the earlier pages.
    pub param: UrlParam,
    pub per_page: usize,
    /// The id of the element that the links scroll to.
    pub anchor: &'static str,
}

impl Pager {
    /// Returns the rows of the URL's page.
    pub fn page<'a, T>(&self, url: &PageUrl, all: &'a [T]) -> &'a [T] {
        let rest = all.get(url.skipped(self.param)..).unwrap_or_default();
        &rest[..rest.len().min(self.per_page)]
    }

    /// Renders the links to the previous and next rows, or nothing if all rows are on this page.
    pub fn links(&self, url: &PageUrl, all: usize) -> Markup {
        let skip = url.skipped(self.param);
        let end = all.min(skip + self.per_page);
        let link = |skip: usize| format!("{}#{}", url.with(self.param, skip), self.anchor);
        html! {
            @if skip > 0 || all > self.per_page { nav.pager aria-label="More rows" {
                @if skip > 0 { a rel="prev" href=(link(skip.min(all).saturating_sub(self.per_page))) { "← Previous" } }
                span { (end.min(skip + 1)) " to " (end) " of " (all) }
                @if end < all { a rel="next" href=(link(end)) { "Next →" } }
            } }
        }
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
