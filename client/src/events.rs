//! Reads the stream of logged events, and resumes it after a break.

use std::time::Duration;

use muster_proto::v1::{EventPage, EventsQuery};
use muster_slurm::refusal::Code;
use tonic::Streaming;

use crate::connection::{AgentStub, ClusterConnection, within};
use crate::console;
use crate::defaults::{DEFAULT_RETRY_TIMEOUT, LONGEST_TRY};
use crate::error::Error;

pub const STILL_WAITING: &str = "the cluster does not answer; still waiting";
const PAUSE: Duration = Duration::from_millis(200);

/// Gives the pages of an `EventsQuery` in order. Call [`Self::next`] for each page; it reconnects
/// as needed.
pub struct EventStream {
    connection: ClusterConnection,
    /// The query, advanced past the pages that have been read.
    query: EventsQuery,
    pages: Option<Streaming<EventPage>>,
    /// The name under which an outage is reported.
    command_name: &'static str,
    has_answered: bool,
    in_outage: bool,
}

impl EventStream {
    pub fn new(
        connection: &ClusterConnection,
        query: EventsQuery,
        command_name: &'static str,
    ) -> Self {
        // A shorter timeout would mistake a quiet cluster for an outage.
        let retry_timeout =
            if query.follow { DEFAULT_RETRY_TIMEOUT } else { connection.retry_timeout };
        let connection = connection.clone().with_retry_timeout(retry_timeout);
        Self { connection, query, pages: None, command_name, has_answered: false, in_outage: false }
    }

    /// Counts the cluster as having answered, so that a stream that follows the log waits out an
    /// outage from the start.
    pub fn already_answered(self) -> Self {
        Self { has_answered: true, ..self }
    }

    /// Gives the next page. A stream that follows the log waits out any outage, once it has had an
    /// answer.
    pub async fn next(&mut self) -> Result<EventPage, Error> {
        loop {
            match self.page().await {
                Ok(page) if page.refused.as_ref().is_some_and(|it| it.code() == Code::Busy) => {
                    self.pages = None
                }
                Ok(page) => {
                    self.query.from_index = page.next_index;
                    self.query.from_ordinal = page.next_ordinal;
                    self.has_answered = true;
                    self.in_outage = false;
                    return Ok(page);
                }
                Err(_) if self.query.follow && self.has_answered => {
                    if !std::mem::replace(&mut self.in_outage, true) {
                        console::notice(self.command_name, STILL_WAITING);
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
        let begin = async |stub: &mut AgentStub, limit| {
            let mut pages = within(limit, stub.events(self.query.clone())).await?.into_inner();
            Ok((within(limit, pages.message()).await?, pages))
        };
        let (page, pages) = self.connection.retry(false, begin).await?;
        self.pages = Some(pages);
        page.ok_or(Error::UnexpectedReply)
    }
}
