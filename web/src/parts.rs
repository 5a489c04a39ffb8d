//! The pieces that several pages are made of.

use maud::{Markup, html};
use muster_audit::{describe, when};
use muster_client::visible::visible;
use muster_commands::table::Value;
use muster_proto::v1::{JobState, LoggedEvent};

use super::address::{Address, Param};
use super::visit::Visit;

/// Users' text, with what would hide or reorder its neighbours written as escapes. The templates escape HTML.
pub fn plain<'a>(value: impl Into<Value<'a>>) -> String {
    visible(value.into().plain().as_bytes()).into()
}

pub fn state(state: JobState) -> Markup {
    html! { span.badge.(tone(state)) { (describe::state(state)) } }
}

pub fn tone(state: JobState) -> &'static str {
    match state {
        JobState::Running | JobState::Completing => "busy",
        JobState::Completed => "good",
        JobState::Pending | JobState::SpecialExit | JobState::Suspended => "wait",
        JobState::Cancelled | JobState::Requeued | JobState::Preempted => "calm",
        _ => "bad",
    }
}

/// A heading that begins with `>` is over numbers.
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
pub fn search(address: &Address, fields: &[(Param, &str)]) -> Markup {
    html! {
        form role="search" {
            (address.hidden_but(&Vec::from_iter(fields.iter().map(|(param, _)| *param))))
            @for (param, label) in fields {
                input type="search" name=(param) value=(address.get(*param)) placeholder=(label) aria-label=(label);
            }
            button { "Search" }
        }
    }
}

/// A link for each value that `param` may have.
pub fn tabs<'a>(
    address: &Address,
    param: Param,
    chosen: &str,
    all: impl IntoIterator<Item = &'a str>,
) -> Markup {
    html! {
        nav.tabs aria-label=(param) { @for name in all {
            a href=(address.choosing(param, name)) aria-current=[(name == chosen).then_some("true")] { (name) }
        } }
    }
}

/// Nothing, if all rows are on this page.
pub fn pager(address: &Address, per_page: usize, all: usize) -> Markup {
    let (skip, end) = (address.skip(), all.min(address.skip() + per_page));
    html! {
        @if skip > 0 || all > per_page { nav.pager aria-label="More rows" {
            @if skip > 0 { a href=(address.with(Param::Skip, skip.saturating_sub(per_page))) { "← Previous" } }
            span { (end.min(skip + 1)) " to " (end) " of " (all) }
            @if end < all { a href=(address.with(Param::Skip, end)) { "Next →" } }
        } }
    }
}

/// Each index leads to the cluster as it was just after that entry.
pub fn events<'a>(visit: &Visit, events: impl IntoIterator<Item = &'a LoggedEvent>) -> Markup {
    let (address, zone) = (visit.address, &visit.zone);
    let rows = html! {
        @for event in events { tr {
            td.number { a href=(address.with(Param::At, format!("#{}", event.index))) { "#" (event.index) } }
            td.brief { (when::format(event.time_ms, zone).replace('T', " ")) }
            td { (plain(describe::who(event))) }
            td { code { (event.kind) } }
            td.number { @if let Some(job) = &event.job { a href=(address.job(job.id)) { (job.id) } } }
            td.words { (plain(describe::told(event, zone))) }
        } }
    };
    table(&[">Entry", "Time", "Who", "Kind", ">Job", "What"], rows)
}
