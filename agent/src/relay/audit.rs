//! The calls of auditors that are more than one question to the leader.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    EventPage, EventsQuery, Query, RelayedQuery, RelayedVerify, User, Verification, verification,
};
use tonic::Status;

use crate::link::{Client, Link, Pace};

/// Asks whichever controller leads for each page in turn.
pub fn events(
    link: Arc<Link>,
    user: User,
    query: EventsQuery,
) -> BoxStream<'static, Result<EventPage, Status>> {
    let pages = stream::try_unfold(Some(query), move |query| {
        let (link, user) = (link.clone(), user.clone());
        async move {
            let Some(query) = query else { return Ok(None) };
            let page = page(&link, user, query.clone()).await?;
            let rest = EventsQuery {
                from_index: page.next_index,
                from_ordinal: page.next_ordinal,
                ..query
            };
            let rest = (!page.is_last).then_some(rest);
            Ok(Some((page, rest)))
        }
    });
    pages.boxed()
}

async fn page(link: &Link, user: User, query: EventsQuery) -> Result<EventPage, Status> {
    let pace = if query.follow { Pace::Held } else { Pace::Prompt };
    let query = Some(Query { subject: Some(Subject::Events(query)), at: None });
    let query = &RelayedQuery { user: Some(user), query };
    let ask = |mut leader: Client| async move {
        leader.read(query.clone()).await?.into_inner().message().await
    };
    let answer = link.call(pace, ask).await?.1.unwrap_or_default();
    Ok(answer.page.unwrap_or(EventPage {
        refused: answer.refused,
        is_last: true,
        ..<_>::default()
    }))
}

/// What all controllers report, as it comes. One that cannot be reached has that for its result.
pub fn verify(link: &Link, request: RelayedVerify) -> BoxStream<'static, Verification> {
    let each = link.everyone().into_iter().map(|controller| {
        let (name, mut client) = (controller.address.name.clone(), controller.for_users.clone());
        let request = request.clone();
        let reports =
            stream::once(async move { client.verify(request).await.map(|it| it.into_inner()) });
        let named = move |report: Result<Verification, Status>| {
            let excuse = |status: Status| {
                let excuse = format!("it does not answer ({})", status.message());
                Verification {
                    result: Some(verification::Result::Excuse(excuse)),
                    ..<_>::default()
                }
            };
            Verification { controller: name.clone(), ..report.unwrap_or_else(excuse) }
        };
        reports.try_flatten().map(named).boxed()
    });
    stream::select_all(each).boxed()
}
