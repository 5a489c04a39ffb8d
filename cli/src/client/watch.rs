//! Follows one job through any outage. From its owner, that also keeps an allocation alive.

use std::time::Duration;

use muster_core::refusal::{self, Code};
use muster_core::units::JobId;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{JobView, StepDefaults, WatchQuery};

use super::{Connection, Error, PATIENCE};
use crate::console::{self, Exit};
use crate::keeper::Keeper;

const PAUSE: Duration = Duration::from_millis(200);

pub struct Watch {
    connection: Connection,
    query: WatchQuery,
    /// The command that says when the cluster is away, if one does.
    speaker: Option<&'static str>,
    in_outage: bool,
    _keeper: Option<Keeper>,
    pub cluster: String,
    pub step_defaults: StepDefaults,
}

#[derive(Debug, thiserror::Error)]
pub enum Lost {
    #[error("{}", refusal::message(*.0))]
    Refused(Code),
    #[error(transparent)]
    Client(Error),
}

impl Watch {
    pub fn new(connection: &Connection, job: JobId, speaker: Option<&'static str>) -> Self {
        Self {
            // Less patience would take a long poll for silence.
            connection: connection.clone().with_patience(PATIENCE),
            query: WatchQuery { job: job.0, revision: 0, step: None },
            speaker,
            in_outage: false,
            _keeper: None,
            cluster: String::new(),
            step_defaults: StepDefaults::default(),
        }
    }

    /// The keeper lives for as long as this does.
    pub(crate) fn with_keeper(self, keeper: Option<Keeper>) -> Self {
        Self { _keeper: keeper, ..self }
    }

    pub fn with_step(self, step: u32) -> Self {
        Self { query: WatchQuery { step: Some(step), ..self.query }, ..self }
    }

    /// From now on the job comes with this step, and outages are not spoken of.
    pub fn focus(&mut self, step: u32) {
        (self.query.step, self.query.revision, self.speaker) = (Some(step), 0, None);
    }

    /// The job at once, and later whenever it changes or a few seconds have passed. Safe to drop.
    pub async fn next(&mut self) -> Result<JobView, Lost> {
        loop {
            match self.connection.read(Subject::Watch(self.query)).await {
                Ok(mut answer) => match answer.refused.map(|refused| refused.code()) {
                    Some(Code::Busy) => {}
                    Some(code) => return Err(Lost::Refused(code)),
                    None => {
                        let job = answer.jobs.pop().ok_or(Lost::Refused(Code::InvalidJobId))?;
                        (self.query.revision, self.in_outage) = (job.revision, false);
                        self.cluster = answer.cluster_name;
                        self.step_defaults = answer.step_defaults.unwrap_or_default();
                        return Ok(job);
                    }
                },
                Err(Error::Unavailable { .. }) => self.note_outage(),
                // What has answered before will again.
                Err(_) if !self.cluster.is_empty() => self.note_outage(),
                Err(error) => return Err(Lost::Client(error)),
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// As `next`, for a caller that can do nothing about a job that is lost.
    pub async fn follow(&mut self) -> Result<JobView, Exit> {
        let job = self.query.job;
        self.next()
            .await
            .map_err(|lost| Exit::error(format_args!("cannot follow job {job}: {lost}")))
    }

    fn note_outage(&mut self) {
        if let (false, Some(speaker)) = (std::mem::replace(&mut self.in_outage, true), self.speaker)
        {
            let job = self.query.job;
            console::notice(
                speaker,
                format!("the cluster does not answer; still waiting for job {job}"),
            );
        }
    }
}
