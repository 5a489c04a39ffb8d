//! The nodes and GPUs on which jobs fail more than chance allows, as `muster suspects` lists them.

use maud::{Markup, html};
use muster_audit::suspects::{HEADINGS, cells, remarks, summary, xid_line};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Suspect, SuspectsQuery};

use crate::request::{PageError, PageRequest};
use crate::url::{DashboardPage, UrlParam};
use crate::widgets::{self, escaped};

pub async fn render(request: &mut PageRequest<'_>) -> Result<Markup, PageError> {
    let answer = request.read(Subject::Suspects(SuspectsQuery::default())).await?;
    let report = answer.suspects.unwrap_or_default();
    let rows = html! { @for suspect in &report.suspects { (row(request, suspect)) } };
    Ok(html! {
        section #suspects data-live {
            h2 { "Suspects " small { "Nodes and GPUs on which jobs fail more than chance allows" } }
            p { (summary(&report, &request.zone)) }
            @for remark in remarks(&report) { p.remark { "Note: " (escaped(remark)) "." } }
            @if !report.suspects.is_empty() { (widgets::table(&HEADINGS, rows)) }
            @for suspect in &report.suspects {
                @for xid in &suspect.xids { p { (escaped(xid_line(suspect, xid))) } }
            }
        }
    })
}

fn row(request: &PageRequest, suspect: &Suspect) -> Markup {
    let url = request.url;
    let [name, figures @ ..] = cells(suspect, &request.zone);
    html! {
        tr {
            td { a href=(url.to(DashboardPage::Schedule).with(UrlParam::Nodes, &suspect.node)) { (escaped(name)) } }
            @for (cell, heading) in figures.iter().zip(&HEADINGS[1..]) {
                td.number[heading.starts_with('>')] { (cell) }
            }
            td.words { @for (index, example) in suspect.examples.iter().enumerate() {
                @if index > 0 { ", " }
                a href=(url.job(&example.job)) { (example.job) } " (" (escaped(&example.user)) ")"
            } }
        }
    }
}
