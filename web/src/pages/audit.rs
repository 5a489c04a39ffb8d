//! The audit page: the result of verifying the log, and its events, newest first.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use maud::{Markup, html};
use muster_audit::{events_of_jobs, read_events};
use muster_commands::queries;
use muster_proto::v1::{EventsQuery, LoggedEvent};

use super::verification;
use crate::dashboard::Dashboard;
use crate::request::{PageError, PageRequest};
use crate::url::UrlParam;
use crate::widgets;

const ROWS: usize = 100;
/// A search stops after this long, and the page offers a link that continues it.
const PATIENCE: Duration = Duration::from_secs(1);
/// The log can only be read forwards, so a search goes back in ranges of entries. The first range has
/// this size, and each is four times the last.
const FIRST_STRETCH: u64 = 4;

/// The index of an event's log entry, and the event's ordinal within that entry.
type EventPosition = (u64, u32);

/// Renders the events that the URL's filters pick.
async fn events(request: &mut PageRequest<'_>) -> Result<Markup, PageError> {
    let url = request.url;
    let last = request.read(queries::name_query()).await?.index;
    let words = |param| {
        url.get(param).split([',', ' ']).filter(|word| !word.is_empty()).map(String::from).collect()
    };
    let query = EventsQuery {
        users: words(UrlParam::User),
        kinds: words(UrlParam::Kind),
        nodes: url.get(UrlParam::Nodes).into(),
        qos: words(UrlParam::Qos),
        accounts: words(UrlParam::Account),
        partitions: words(UrlParam::Partition),
        reservations: words(UrlParam::Reservation),
        ..events_of_jobs(url.get(UrlParam::Job))?
    };
    let asked = url.get(UrlParam::Before).split_once('.');
    let asked = asked.and_then(|(index, ordinal)| index.parse().ok().zip(ordinal.parse().ok()));
    let (events, (index, ordinal)) =
        before(request, query, asked.unwrap_or((u64::MAX, 0)).min((last + 1, 0))).await?;
    Ok(list(request, &events, (index, ordinal)))
}

pub async fn render(
    request: &mut PageRequest<'_>,
    dashboard: &Arc<Dashboard>,
) -> Result<Markup, PageError> {
    let url = request.url;
    let events = events(request).await;
    let fields = [
        (UrlParam::Job, "Jobs"),
        (UrlParam::User, "Users"),
        (UrlParam::Nodes, "Nodes"),
        (UrlParam::Account, "Accounts"),
        (UrlParam::Qos, "QOS"),
        (UrlParam::Partition, "Partitions"),
        (UrlParam::Reservation, "Reservations"),
        (UrlParam::Kind, "Kinds, such as job_ended"),
    ];
    Ok(html! {
        (verification::report(request, &dashboard.verification_state()))
        section {
            div.bar { h2 { "Events" } (widgets::search(url, &fields)) }
            div #events data-live { (request.or_refusal(events)?) }
        }
    })
}

/// The position is the one back to which the log was searched.
fn list(
    request: &PageRequest,
    events: &VecDeque<LoggedEvent>,
    (index, ordinal): EventPosition,
) -> Markup {
    let url = request.url;
    html! {
        (widgets::events(request, events.iter().rev()))
        nav.pager aria-label="More events" {
            @if !url.get(UrlParam::Before).is_empty() { a href=(url.with(UrlParam::Before, "")) { "← Newest" } }
            @if events.len() < ROWS && index > 0 { span { "Searched back to #" (index) } }
            @if index > 0 { a href=(url.with(UrlParam::Before, format!("{index}.{ordinal}"))) { "Earlier →" } }
        }
    }
}

/// Returns the last matching events before `end`, and the position back to which the log was searched.
async fn before(
    request: &PageRequest<'_>,
    query: EventsQuery,
    mut end: EventPosition,
) -> Result<(VecDeque<LoggedEvent>, EventPosition), PageError> {
    let began = Instant::now();
    let mut stretch = FIRST_STRETCH;
    let mut found = VecDeque::new();
    while found.len() < ROWS && end.0 > 0 && began.elapsed() < PATIENCE {
        let from_index = end.0.saturating_sub(stretch);
        let room = ROWS - found.len();
        let mut earlier = VecDeque::new();
        let take = |events: Vec<LoggedEvent>| {
            earlier.extend(events.into_iter().filter(|event| (event.index, event.ordinal) < end));
            earlier.drain(..earlier.len().saturating_sub(room));
            ControlFlow::Continue(())
        };
        read_events(&request.connection, EventsQuery { from_index, ..query.clone() }, end.0, take)
            .await?;
        end = earlier
            .front()
            .filter(|_| earlier.len() == room)
            .map_or((from_index, 0), |it| (it.index, it.ordinal));
        earlier.append(&mut found);
        found = earlier;
        stretch *= 4;
    }
    Ok((found, end))
}
