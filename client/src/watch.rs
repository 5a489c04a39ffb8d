//! Follows one job through any outage. From its owner, that also keeps an allocation alive.

use std::time::Duration;

use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, JobView, StepDefaults, StepResources, WatchQuery};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::units::JobId;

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
            query: WatchQuery { job: job.0, ..WatchQuery::default() },
            speaker,
            in_outage: false,
            _keeper: None,
            cluster: String::new(),
            step_defaults: StepDefaults::default(),
        }
    }

    /// The keeper lives for as long as this does.
    pub fn with_keeper(self, keeper: Option<Keeper>) -> Self {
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
        let mut answer = self.ask(self.query.clone()).await?;
        let job = answer.jobs.pop().ok_or(Lost::Refused(Code::InvalidJobId))?;
        self.query.revision = job.revision;
        self.cluster = answer.cluster_name;
        self.step_defaults = answer.step_defaults.unwrap_or_default();
        Ok(job)
    }

    /// Returns when a step that asks for this should be tried again. Safe to drop.
    pub async fn await_room(&mut self, asked: Option<&StepResources>) -> Result<(), Exit> {
        loop {
            let query = WatchQuery { room_for: asked.cloned(), ..self.query.clone() };
            let answer = self.ask(query).await.map_err(|lost| self.cannot_follow(lost))?;
            if !answer.is_still_busy {
                answer.jobs.iter().for_each(|job| self.query.revision = job.revision);
                return Ok(());
            }
        }
    }

    async fn ask(&mut self, query: WatchQuery) -> Result<Answer, Lost> {
        loop {
            match self.connection.read(Subject::Watch(query.clone())).await {
                Ok(answer) => match answer.refused.as_ref().map(|refused| refused.code()) {
                    Some(Code::Busy) => {}
                    Some(code) => return Err(Lost::Refused(code)),
                    None => {
                        self.in_outage = false;
                        return Ok(answer);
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
        self.next().await.map_err(|lost| self.cannot_follow(lost))
    }

    fn cannot_follow(&self, lost: Lost) -> Exit {
        Exit::error(format_args!("cannot follow job {}: {lost}", self.query.job))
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
