//! What every page has around it: the links to the others, the time slider, and any trouble.

use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use maud::{DOCTYPE, Markup, html};
use muster_audit::when;

use super::address::{Address, Page, Param};
use super::pages;
use super::parts::plain;
use super::site::Site;
use super::visit::{Heading, Trouble, Visit};

#[derive(Default)]
struct Content {
    heading: Heading,
    timeline: Markup,
    body: Markup,
}

pub async fn render(site: &Arc<Site>, address: &Address) -> (Option<Trouble>, Markup) {
    let is_live = site.end_ms().is_none() && address.get(Param::At).is_empty();
    let (content, trouble) = match content(site, address).await {
        Ok(content) => (content, None),
        Err(trouble) => (Content::default(), Some(trouble)),
    };
    let Content { heading, timeline, body } = content;
    // These answer without a quorum, which is when they matter most.
    let controllers = match address.page {
        Page::Overview => pages::controllers(site.controllers().await, is_live),
        _ => Markup::default(),
    };
    let follows = is_live && !matches!(trouble, Some(Trouble::Refused(_)));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (address.page.title()) " " (plain(address.get(Param::Job))) " · Muster" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="style.css";
                script type="module" src="live.js" {}
            }
            body data-index=[follows.then_some(heading.index)] {
                a.skip href="#main" { "Skip to the content" }
                header {
                    strong { "Muster" } span.cluster { (plain(&heading.cluster)) }
                    (navigation(address))
                    (timeline)
                }
                main #main tabindex="-1" {
                    div #notice data-live role="alert" {
                        @if let Some(Trouble::Refused(words) | Trouble::Away(words)) = &trouble {
                            (plain(words))
                            @if !address.get(Param::At).is_empty() {
                                " " a href=(address.with(Param::At, "")) { "Go to the latest moment" }
                            }
                        }
                    }
                    (controllers)
                    (body)
                }
            }
        }
    };
    (trouble, page)
}

async fn content(site: &Arc<Site>, address: &Address) -> Result<Content, Trouble> {
    let moment = Some(address.get(Param::At)).filter(|it| !it.is_empty()).map(when::moment);
    let moment = moment
        .transpose()
        .map_err(|cause| Trouble::Refused(format!("That is no moment: {cause}.")))?;
    let connection = site.connect(moment).await?;
    let mut visit = Visit { address, connection, zone: TimeZone::system(), heading: None };
    let body = pages::render(&mut visit, site).await?;
    let heading = visit.heading.take().unwrap_or_default();
    let timeline = timeline(&visit, &heading, site.founded_ms().await?, site.end_ms());
    Ok(Content { heading, timeline, body })
}

fn navigation(address: &Address) -> Markup {
    html! {
        nav aria-label="Pages" {
            @for page in Page::ALL.into_iter().filter(|page| *page != Page::Job) {
                a href=(address.to(page)) aria-current=[(page == address.page).then_some("page")] { (page.title()) }
            }
        }
    }
}

/// `end_ms` is that of a copy.
fn timeline(visit: &Visit, heading: &Heading, founded_ms: i64, end_ms: Option<i64>) -> Markup {
    let (address, at) = (visit.address, visit.address.get(Param::At));
    let (latest, last_ms) = match end_ms {
        Some(end_ms) => ("End of the copy", end_ms),
        None if at.is_empty() => ("Live", heading.now_ms),
        None => ("Live", Timestamp::now().as_millisecond().max(heading.now_ms)),
    };
    html! {
        form.timeline.past[!at.is_empty()] {
            (address.hidden_but(&[Param::At]))
            input #slider type="range" step="any" min=(founded_ms) max=(last_ms) value=(heading.now_ms)
                aria-label="Moment" aria-valuetext=(visit.time(heading.now_ms));
            output #moment data-live for="slider" aria-live="off" { (visit.time(heading.now_ms)) " · #" (heading.index) }
            input name=(Param::At) size="16" placeholder="14:30, #120" aria-label="Go to a time or an index";
            @if at.is_empty() { span.latest { (latest) } }
            @else { a.latest href=(address.with(Param::At, "")) { (latest) " →" } }
        }
    }
}
