//! The layout around every page: the navigation links, the time slider, a copy's verdict, and any notice.

use std::sync::Arc;

use maud::{DOCTYPE, Markup, html};
use muster_audit::{log_time, past_the_end};
use muster_client::ClusterConnection;

use crate::dashboard::Dashboard;
use crate::request::{AnswerStamp, PageError, PageRequest};
use crate::url::{DashboardPage, PageUrl, UrlParam};
use crate::widgets::escaped;
use crate::{pages, timeline};

#[derive(Default)]
struct PageContent {
    stamp: AnswerStamp,
    timeline: Markup,
    /// Says that the page is not of the time that was asked for.
    other_time: Option<String>,
    body: Markup,
    /// Why there is no body.
    error: Option<PageError>,
    /// The error that a part of the body shows.
    refusal: Option<PageError>,
}

pub async fn render(dashboard: &Arc<Dashboard>, url: &PageUrl) -> (Option<PageError>, Markup) {
    let has_moment = !url.get(UrlParam::At).is_empty();
    let is_live = !dashboard.is_copy() && !has_moment;
    // A verdict may move the end of a copy, so it is taken before the content that it speaks of.
    let verdict = dashboard.is_copy().then(|| pages::verdict(url, &dashboard.verification_state()));
    let content = content(dashboard, url).await;
    let PageContent { stamp, timeline, other_time, body, error, refusal } =
        content.unwrap_or_else(|error| PageContent { error: Some(error), ..<_>::default() });
    // The controllers report their status without a quorum, so it is shown even when the page has
    // failed.
    let controllers = match url.page == DashboardPage::Overview && !dashboard.is_copy() {
        true => pages::controllers(dashboard.controllers().await, is_live),
        false => Markup::default(),
    };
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
            body data-index=[is_live.then_some(stamp.index)] {
                a.skip href="#main" { "Skip to the content" }
                header {
                    strong { "Muster" } span.cluster { (escaped(&stamp.cluster)) }
                    (navigation(url))
                    (timeline)
                }
                div #paused role="status" hidden { "Paused while text is selected" }
                main #main tabindex="-1" {
                    (verdict.unwrap_or_default())
                    div #notice data-live role="alert" {
                        @if let Some(words) = &other_time { p.remark { "Note: " (words) "." } }
                        @if let Some(PageError::Refused(words) | PageError::Unavailable(words)) = &error {
                            p.fault {
                                (escaped(words))
                                @if has_moment { " " a href=(url.with(UrlParam::At, "")) { "Go to the latest moment" } }
                            }
                        }
                    }
                    (controllers)
                    (body)
                }
            }
        }
    };
    (error.or(refusal), page)
}

/// A page or a moment that is refused keeps its slider, by which the reader can go to another moment.
async fn content(dashboard: &Arc<Dashboard>, url: &PageUrl) -> Result<PageContent, PageError> {
    let (connection, other_time, wrong_moment) = match connect(dashboard, url).await {
        Ok((connection, other_time)) => (connection, other_time, None),
        Err(error @ PageError::Refused(_)) => (dashboard.connect(None).await?, None, Some(error)),
        Err(error) => return Err(error),
    };
    let is_wrong_moment = wrong_moment.is_some();
    let mut request = PageRequest::new(url, connection);
    let body = match wrong_moment {
        Some(error) => Err(error),
        None => pages::render(&mut request, dashboard).await,
    };
    let (body, error) = match body {
        Ok(body) => (body, None),
        Err(error @ PageError::Refused(_)) => (Markup::default(), Some(error)),
        Err(error) => return Err(error),
    };
    let stamp = request.stamp().await?;
    let timeline = timeline::render(&request, dashboard, &stamp, is_wrong_moment).await?;
    Ok(PageContent { stamp, timeline, other_time, body, error, refusal: request.refusal })
}

/// Connects as of the URL's moment. If the log ends before that time, the words that say so come too.
async fn connect(
    dashboard: &Dashboard,
    url: &PageUrl,
) -> Result<(ClusterConnection, Option<String>), PageError> {
    let moment = Some(url.get(UrlParam::At)).filter(|it| !it.is_empty()).map(log_time::moment);
    let moment = moment
        .transpose()
        .map_err(|cause| PageError::Refused(format!("That is no moment: {cause}.")))?;
    let connection = dashboard.connect(moment).await?;
    let asked_and_found = moment.zip(connection.historical_source());
    let other_time = asked_and_found.and_then(|(asked, found)| past_the_end(asked, found));
    Ok((connection, other_time))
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
