//! The layout around every page: the navigation links, the time slider, and any error message.

use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use maud::{DOCTYPE, Markup, html};
use muster_audit::log_time;

use crate::dashboard::Dashboard;
use crate::pages;
use crate::request::{AnswerStamp, PageError, PageRequest};
use crate::url::{DashboardPage, PageUrl, UrlParam};
use crate::widgets::escaped;

#[derive(Default)]
struct PageContent {
    stamp: AnswerStamp,
    timeline: Markup,
    body: Markup,
}

pub async fn render(dashboard: &Arc<Dashboard>, url: &PageUrl) -> (Option<PageError>, Markup) {
    let is_live = dashboard.end_ms().is_none() && url.get(UrlParam::At).is_empty();
    let (content, error) = match content(dashboard, url).await {
        Ok(content) => (content, None),
        Err(error) => (PageContent::default(), Some(error)),
    };
    let PageContent { stamp, timeline, body } = content;
    // The controllers report their status without a quorum, so it is shown even when the page has
    // failed.
    let controllers = match url.page {
        DashboardPage::Overview => pages::controllers(dashboard.controllers().await, is_live),
        _ => Markup::default(),
    };
    let follows = is_live && !matches!(error, Some(PageError::Refused(_)));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (url.page.title()) " " (escaped(url.get(UrlParam::Job))) " · Muster" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="style.css";
                script type="module" src="live.js" {}
            }
            body data-index=[follows.then_some(stamp.index)] {
                a.skip href="#main" { "Skip to the content" }
                header {
                    strong { "Muster" } span.cluster { (escaped(&stamp.cluster)) }
                    (navigation(url))
                    (timeline)
                }
                main #main tabindex="-1" {
                    div #notice data-live role="alert" {
                        @if let Some(PageError::Refused(words) | PageError::Unavailable(words)) = &error {
                            (escaped(words))
                            @if !url.get(UrlParam::At).is_empty() {
                                " " a href=(url.with(UrlParam::At, "")) { "Go to the latest moment" }
                            }
                        }
                    }
                    (controllers)
                    (body)
                }
            }
        }
    };
    (error, page)
}

async fn content(dashboard: &Arc<Dashboard>, url: &PageUrl) -> Result<PageContent, PageError> {
    let moment = Some(url.get(UrlParam::At)).filter(|it| !it.is_empty()).map(log_time::moment);
    let moment = moment
        .transpose()
        .map_err(|cause| PageError::Refused(format!("That is no moment: {cause}.")))?;
    let connection = dashboard.connect(moment).await?;
    let mut request = PageRequest { url, connection, zone: TimeZone::system(), stamp: None };
    let body = pages::render(&mut request, dashboard).await?;
    let stamp = request.stamp.take().unwrap_or_default();
    let timeline = timeline(&request, &stamp, dashboard.founded_ms().await?, dashboard.end_ms());
    Ok(PageContent { stamp, timeline, body })
}

fn navigation(url: &PageUrl) -> Markup {
    html! {
        nav aria-label="Pages" {
            @for page in DashboardPage::ALL.into_iter().filter(|page| *page != DashboardPage::Job) {
                a href=(url.to(page)) aria-current=[(page == url.page).then_some("page")] { (page.title()) }
            }
        }
    }
}

/// Renders the time slider. `end_ms` is the end of a copied log, or `None` for a live cluster.
fn timeline(
    request: &PageRequest,
    stamp: &AnswerStamp,
    founded_ms: i64,
    end_ms: Option<i64>,
) -> Markup {
    let url = request.url;
    let at = request.url.get(UrlParam::At);
    let (latest, last_ms) = match end_ms {
        Some(end_ms) => ("End of the copy", end_ms),
        None if at.is_empty() => ("Live", stamp.now_ms),
        None => ("Live", Timestamp::now().as_millisecond().max(stamp.now_ms)),
    };
    html! {
        form.timeline.past[!at.is_empty()] {
            (url.hidden_but(&[UrlParam::At]))
            input #slider type="range" step="any" min=(founded_ms) max=(last_ms) value=(stamp.now_ms)
                aria-label="Moment" aria-valuetext=(request.time(stamp.now_ms));
            output #moment data-live for="slider" aria-live="off" { (request.time(stamp.now_ms)) " · #" (stamp.index) }
            input name=(UrlParam::At) size="16" placeholder="14:30, #120" aria-label="Go to a time or an index";
            @if at.is_empty() { span.latest { (latest) } }
            @else { a.latest href=(url.with(UrlParam::At, "")) { (latest) " →" } }
        }
    }
}
