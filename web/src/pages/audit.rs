//! Whether the log is sound, and its events, the newest first.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use maud::{Markup, html};
use muster_audit::{source, wait};
use muster_commands::views;
use muster_proto::v1::{EventsQuery, LoggedEvent};

use crate::address::Param;
use crate::parts::{self, plain};
use crate::site::{Check, Site};
use crate::visit::{Trouble, Visit};

const ROWS: usize = 100;
/// A search that has found too few by then offers to go on.
const PATIENCE: Duration = Duration::from_secs(1);
/// The log is read forwards, in stretches of entries that grow from this size as they go back.
const FIRST_STRETCH: u64 = 4;

/// An event's entry, and its place in that.
type Place = (u64, u32);

pub async fn render(visit: &mut Visit<'_>, site: &Arc<Site>) -> Result<Markup, Trouble> {
    let (address, last) = (visit.address, visit.read(views::name_query()).await?.index);
    let words = |param| address.get(param).split([',', ' ']).filter(|word| !word.is_empty());
    let jobs = words(Param::Job).map(|id| wait::parse(id).map(|target| target.job));
    let query = EventsQuery {
        jobs: jobs.collect::<Result<_, _>>()?,
        users: words(Param::User).map(String::from).collect(),
        kinds: words(Param::Kind).map(String::from).collect(),
        nodes: address.get(Param::Nodes).into(),
        ..EventsQuery::default()
    };
    let asked = address.get(Param::Before).split_once('.');
    let asked = asked.and_then(|(index, ordinal)| index.parse().ok().zip(ordinal.parse().ok()));
    let (events, (index, ordinal)) =
        before(visit, query, asked.unwrap_or((u64::MAX, 0)).min((last + 1, 0))).await?;
    let fields = [
        (Param::Job, "Jobs"),
        (Param::User, "Users"),
        (Param::Nodes, "Nodes"),
        (Param::Kind, "Kinds, such as job_ended"),
    ];
    Ok(html! {
        (verification(visit, site.check()))
        section {
            div.bar { h2 { "Events" } (parts::search(address, &fields)) }
            div #events data-live {
                (parts::events(visit, events.iter().rev()))
                nav.pager aria-label="More events" {
                    @if asked.is_some() { a href=(address.with(Param::Before, "")) { "← Newest" } }
                    @if events.len() < ROWS && index > 0 { span { "Searched back to #" (index) } }
                    @if index > 0 { a href=(address.with(Param::Before, format!("{index}.{ordinal}"))) { "Earlier →" } }
                }
            }
        }
    })
}

/// The last events before `end`, and the place back to which they are all that there are.
async fn before(
    visit: &Visit<'_>,
    query: EventsQuery,
    mut end: Place,
) -> Result<(VecDeque<LoggedEvent>, Place), Trouble> {
    let (began, mut stretch, mut found) = (Instant::now(), FIRST_STRETCH, VecDeque::new());
    while found.len() < ROWS && end.0 > 0 && began.elapsed() < PATIENCE {
        let (from_index, room, mut earlier) =
            (end.0.saturating_sub(stretch), ROWS - found.len(), VecDeque::new());
        let take = |events: Vec<LoggedEvent>| {
            earlier.extend(events.into_iter().filter(|event| (event.index, event.ordinal) < end));
            earlier.drain(..earlier.len().saturating_sub(room));
            ControlFlow::Continue(())
        };
        source::events(&visit.connection, EventsQuery { from_index, ..query.clone() }, end.0, take)
            .await?;
        end = earlier
            .front()
            .filter(|_| earlier.len() == room)
            .map_or((from_index, 0), |it| (it.index, it.ordinal));
        earlier.append(&mut found);
        (found, stretch) = (earlier, stretch * 4);
    }
    Ok((found, end))
}

fn verification(visit: &Visit, check: Check) -> Markup {
    let Check::Done { time_ms, verdict } = check else {
        return html! {
            section #verification data-live data-unsettled { h2 { "Verification " span.badge.wait { "Checking the log…" } } }
        };
    };
    html! {
        section #verification data-live {
            div.bar {
                h2 {
                    "Verification "
                    @match &verdict {
                        Ok(verdict) if verdict.faults.is_empty() => span.badge.good { "The log is sound" },
                        Ok(_) => span.badge.bad { "The log is not shown to be sound" },
                        Err(_) => span.badge.calm { "Not checked" },
                    }
                    " " small { "at " (visit.time(time_ms)) }
                }
                form method="post" action="verify" { button { "Check again" } }
            }
            @match &verdict {
                Err(cause) => p { (plain(cause)) },
                Ok(verdict) => {
                    @for fault in &verdict.faults { p.fault { (plain(fault)) } }
                    dl { @for (name, value) in &verdict.facts { dt { (name) } dd { (plain(value)) } } }
                }
            }
        }
    }
}
