//! Reads the stream of events, and takes it up again where it broke off.

use std::time::Duration;

use muster_proto::v1::{EventPage, EventsQuery};
use muster_slurm::refusal::Code;
use tonic::Streaming;

use super::{Connection, Error, LONGEST_TRY, PATIENCE, Stub, within};
use crate::console;

pub const STILL_WAITING: &str = "the cluster does not answer; still waiting";
const PAUSE: Duration = Duration::from_millis(200);

pub struct EventStream {
    connection: Connection,
    /// What is left of it.
    query: EventsQuery,
    pages: Option<Streaming<EventPage>>,
    /// The command that says when the cluster is away.
    speaker: &'static str,
    has_answered: bool,
    in_outage: bool,
}

impl EventStream {
    pub fn new(connection: &Connection, query: EventsQuery, speaker: &'static str) -> Self {
        // Less patience would take a quiet cluster for one that is away.
        let patience = if query.follow { PATIENCE } else { connection.patience };
        let connection = connection.clone().with_patience(patience);
        Self { connection, query, pages: None, speaker, has_answered: false, in_outage: false }
    }

    /// For a caller that has just heard from the cluster.
    pub fn outlasting(self) -> Self {
        Self { has_answered: true, ..self }
    }

    /// One that follows outlasts any outage, once it has had an answer.
    pub async fn next(&mut self) -> Result<EventPage, Error> {
        loop {
            match self.page().await {
                Ok(page) if page.refused.as_ref().is_some_and(|it| it.code() == Code::Busy) => {
                    self.pages = None
                }
                Ok(page) => {
                    (self.query.from_index, self.query.from_ordinal) =
                        (page.next_index, page.next_ordinal);
                    (self.has_answered, self.in_outage) = (true, false);
                    return Ok(page);
                }
                Err(_) if self.query.follow && self.has_answered => {
                    if !std::mem::replace(&mut self.in_outage, true) {
                        console::notice(self.speaker, STILL_WAITING);
                    }
                }
                Err(error) => return Err(error),
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn page(&mut self) -> Result<EventPage, Error> {
        if let Some(mut pages) = self.pages.take()
            && let Ok(Some(page)) = within(LONGEST_TRY, pages.message()).await
        {
            self.pages = Some(pages);
            return Ok(page);
        }
        let begin = async |stub: &mut Stub, limit| {
            let mut pages = within(limit, stub.events(self.query.clone())).await?.into_inner();
            Ok((within(limit, pages.message()).await?, pages))
        };
        let (page, pages) = self.connection.retry(false, begin).await?;
        self.pages = Some(pages);
        page.ok_or(Error::UnexpectedReply)
    }
}
