//! Relays the auditors' calls that take more than one request: paged events, and verification by
//! every controller.

use std::sync::Arc;

use futures_util::stream;
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    EventPage, EventsQuery, Query, RelayedQuery, RelayedVerify, User, Verification, verification,
};
use tonic::Status;

use crate::link::{CallPace, ControllerLink, ControllerStub};

/// Asks whichever controller leads for each page in turn.
pub fn events(
    link: Arc<ControllerLink>,
    user: User,
    query: EventsQuery,
) -> BoxStream<'static, Result<EventPage, Status>> {
    let pages = stream::try_unfold(Some(query), move |query| {
        let link = link.clone();
        let user = user.clone();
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

async fn page(link: &ControllerLink, user: User, query: EventsQuery) -> Result<EventPage, Status> {
    let pace = if query.follow { CallPace::Held } else { CallPace::Prompt };
    let query = Some(Query { subject: Some(Subject::Events(query)), at: None });
    let query = &RelayedQuery { user: Some(user), query };
    let ask = |mut leader: ControllerStub| async move {
        leader.read(query.clone()).await?.into_inner().message().await
    };
    let answer = link.call(pace, ask).await?.1.unwrap_or_default();
    Ok(answer.page.unwrap_or(EventPage {
        refused: answer.refused,
        is_last: true,
        ..<_>::default()
    }))
}

/// Merges the reports of all controllers as they arrive. An unreachable controller yields a report
/// that says so.
pub fn verify(link: &ControllerLink, request: RelayedVerify) -> BoxStream<'static, Verification> {
    let each = link.controllers().into_iter().map(|controller| {
        let name = controller.address.name.clone();
        let mut client = controller.for_users.clone();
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
