//! Whether the log is sound: the whole report on the audit page, and a copy's verdict on every page.

use maud::{Markup, html};

use crate::dashboard::VerificationState;
use crate::request::PageRequest;
use crate::url::{DashboardPage, PageUrl};
use crate::widgets::escaped;

pub fn report(request: &PageRequest, state: &VerificationState) -> Markup {
    html! {
        section #verification data-live data-unsettled[is_unsettled(state)] {
            div.bar {
                h2 {
                    "Verification " (badge(state))
                    @if let VerificationState::Done { time_ms, .. } = state { " " small { "at " (request.time(*time_ms)) } }
                }
                @if !is_unsettled(state) {
                    form method="post" action={ "verify" (request.url.query()) } { button { "Check again" } }
                }
            }
            @match state {
                VerificationState::NotBegun | VerificationState::Running => {}
                VerificationState::NotAllowed => p {
                    "Only auditors and administrators may verify a live cluster's log. "
                    "Anyone who has a copy of it can: " code { "muster log verify --from DIR" }
                },
                VerificationState::Done { report: Err(cause), .. } => p { (escaped(cause)) },
                VerificationState::Done { report: Ok(report), .. } => {
                    @for fault in &report.faults { p.fault { (escaped(fault)) } }
                    dl { @for (name, value) in &report.facts { dt { (name) } dd { (escaped(value)) } } }
                }
            }
        }
    }
}

/// Renders the line that heads every page of a copy.
pub fn verdict(url: &PageUrl, state: &VerificationState) -> Markup {
    let faults = match state {
        VerificationState::Done { report: Ok(report), .. } => &report.faults[..],
        _ => &[],
    };
    html! {
        p #verdict.fault[!faults.is_empty()] data-live data-unsettled[is_unsettled(state)] role="status" {
            "This is a copy. " a href=(url.to(DashboardPage::Audit)) { (badge(state)) }
            @for fault in faults { " It is " (escaped(fault)) "." }
            @if !faults.is_empty() { " The pages show only the entries that could be checked." }
        }
    }
}

/// Whether the browser should keep asking for the result.
fn is_unsettled(state: &VerificationState) -> bool {
    matches!(state, VerificationState::NotBegun | VerificationState::Running)
}

fn badge(state: &VerificationState) -> Markup {
    let (tone, words) = match state {
        VerificationState::NotBegun | VerificationState::Running => ("wait", "Checking the log…"),
        VerificationState::NotAllowed | VerificationState::Done { report: Err(_), .. } => {
            ("idle", "Not checked")
        }
        VerificationState::Done { report: Ok(report), .. } if report.faults.is_empty() => {
            ("good", "The log is sound")
        }
        VerificationState::Done { .. } => ("bad", "The log is not shown to be sound"),
    };
    html! { span.badge.(tone) { (words) } }
}
