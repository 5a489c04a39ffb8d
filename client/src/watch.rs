//! Follows one job through any outage. A watch by the job's owner also keeps an allocation alive.

use std::time::Duration;

use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, JobView, StepDefaults, StepResources, WatchQuery};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::units::JobId;

use crate::connection::ClusterConnection;
use crate::console::{self, Exit};
use crate::defaults::DEFAULT_RETRY_TIMEOUT;
use crate::error::Error;
use crate::keep_alive_process::KeepAliveProcess;

const PAUSE: Duration = Duration::from_millis(200);

/// Long-polls one job. Call [`Self::next`] or [`Self::follow`] in a loop; each answer also
/// refreshes `cluster` and `step_defaults`.
pub struct JobWatch {
    connection: ClusterConnection,
    query: WatchQuery,
    /// The name under which an outage is reported. With `None`, outages are not reported.
    command_name: Option<&'static str>,
    in_outage: bool,
    /// The name under which the job's messages are shown, if they are.
    holder_name: Option<&'static str>,
    /// How many of the job's messages have been shown.
    messages_shown: usize,
    _keep_alive: Option<KeepAliveProcess>,
    pub cluster: String,
    pub step_defaults: StepDefaults,
}

/// Why a job cannot be watched.
#[derive(Debug, thiserror::Error)]
pub enum JobWatchError {
    #[error("{}", refusal::message(*.0))]
    Refused(Code),
    #[error(transparent)]
    Client(Error),
}

impl JobWatch {
    pub fn new(
        connection: &ClusterConnection,
        job: JobId,
        command_name: Option<&'static str>,
    ) -> Self {
        Self {
            // A shorter timeout would mistake a long poll for a silent agent.
            connection: connection.clone().with_retry_timeout(DEFAULT_RETRY_TIMEOUT),
            query: WatchQuery { job: job.0, ..WatchQuery::default() },
            command_name,
            in_outage: false,
            messages_shown: 0,
            holder_name: None,
            _keep_alive: None,
            cluster: String::new(),
            step_defaults: StepDefaults::default(),
        }
    }

    /// Keeps the `muster keep` process running until the watch is dropped.
    pub fn with_keep_alive(self, keep_alive: Option<KeepAliveProcess>) -> Self {
        Self { _keep_alive: keep_alive, ..self }
    }

    pub fn with_step(self, step: u32) -> Self {
        Self { query: WatchQuery { step: Some(step), ..self.query }, ..self }
    }

    /// Makes later answers include this step, and stops the reports of outages.
    pub fn focus_on_step(&mut self, step: u32) {
        self.query.step = Some(step);
        self.query.revision = 0;
        self.command_name = None;
    }

    /// Gives the job at once on the first call, and later when it changes or a few seconds have
    /// passed. The future is safe to cancel.
    pub async fn next(&mut self) -> Result<JobView, JobWatchError> {
        let mut answer = self.ask(self.query.clone()).await?;
        let job = answer.jobs.pop().ok_or(JobWatchError::Refused(Code::InvalidJobId))?;
        self.query.revision = job.revision;
        self.show_messages(&job);
        self.cluster = answer.cluster_name;
        self.step_defaults = answer.step_defaults.unwrap_or_default();
        Ok(job)
    }

    /// Returns when a step that asks for these resources should be tried again. The future is safe
    /// to cancel.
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

    async fn ask(&mut self, query: WatchQuery) -> Result<Answer, JobWatchError> {
        loop {
            match self.connection.read(Subject::Watch(query.clone())).await {
                Ok(answer) => match answer.refused.as_ref().map(|refused| refused.code()) {
                    Some(Code::Busy) => {}
                    Some(code) => return Err(JobWatchError::Refused(code)),
                    None => {
                        self.in_outage = false;
                        return Ok(answer);
                    }
                },
                Err(Error::Unavailable { .. }) => self.note_outage(),
                // Once the cluster has answered, any error counts as an outage that will pass.
                Err(_) if !self.cluster.is_empty() => self.note_outage(),
                Err(error) => return Err(JobWatchError::Client(error)),
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Does what `next` does, and turns its error into the command's exit.
    pub async fn follow(&mut self) -> Result<JobView, Exit> {
        self.next().await.map_err(|lost| self.cannot_follow(lost))
    }

    fn cannot_follow(&self, lost: JobWatchError) -> Exit {
        Exit::error(format_args!("cannot follow job {}: {lost}", self.query.job))
    }

    /// Shows what `scontrol notify` has sent. The node writes that into a batch job's output, and the
    /// command that holds any other job shows it.
    fn show_messages(&mut self, job: &JobView) {
        let Some(command) = self.holder_name else { return };
        for message in job.messages.iter().skip(self.messages_shown) {
            console::notice(command, message);
        }
        self.messages_shown = job.messages.len();
    }

    /// For the command that made the job.
    pub fn holding_job(self) -> Self {
        Self { holder_name: self.command_name, ..self }
    }

    fn note_outage(&mut self) {
        if let (false, Some(command_name)) =
            (std::mem::replace(&mut self.in_outage, true), self.command_name)
        {
            let job = self.query.job;
            console::notice(
                command_name,
                format!("the cluster does not answer; still waiting for job {job}"),
            );
        }
    }
}
