//! `muster credit`, which gives a job's time back to those who paid for it.

use clap::Args;
use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_commands::queries::refusals::{granted, refused};
use muster_commands::table::MemoryUnits;
use muster_commands::views::job::DisplayedJob;
use muster_proto::v1::command::Action;
use muster_proto::v1::{AttemptId, CreditAttempts, JobState, reply};
use muster_slurm::failure::follows_lost_component;
use muster_slurm::limits::CREDITS_PER_COMMAND;
use muster_slurm::syntax::duration::padded;

use super::attempts::attempts_query;
use super::describe;
use super::job_id::parse_job_id;

#[derive(Args)]
pub struct CreditArgs {
    /// A job, an array or some of its tasks, such as 12 or 12_3
    job: String,
    /// Credit every attempt that has ended, and not only those that ended as NODE_FAIL
    #[arg(long)]
    all: bool,
    /// Credit this attempt, however it ended. Attempts count from 0
    #[arg(long, value_name = "NUMBER", conflicts_with = "all")]
    attempt: Option<u32>,
    /// Why the time is given back, for the audit trail
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    reason: String,
}

impl CreditArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let mut connection = ClusterConnection::find()?;
        let query = attempts_query(&parse_job_id(&self.job)?, false);
        let answer = granted(connection.read(query).await?)?;
        let chosen = self.choose(DisplayedJob::all(&answer, MemoryUnits::default()).collect())?;
        for page in chosen.chunks(CREDITS_PER_COMMAND) {
            let id = |job: &DisplayedJob| AttemptId { job: job.view.id, attempt: job.view.attempt };
            let attempts = page.iter().map(id).collect();
            let credit = CreditAttempts { attempts, reason: self.reason.clone() };
            match connection.execute(Action::Credit(credit)).await? {
                reply::Result::Done(_) => console::print(String::from_iter(page.iter().map(line)))?,
                reply::Result::Refused(refusal) => return Err(refused(refusal)),
                _ => return Err(muster_client::Error::UnexpectedReply.into()),
            }
        }
        Ok(())
    }

    /// Narrows the job's attempts down, and names the first step that leaves none.
    fn choose<'a>(&self, mut all: Vec<DisplayedJob<'a>>) -> Result<Vec<DisplayedJob<'a>>, Exit> {
        let mut keep = |cause: &str, is_kept: &dyn Fn(&DisplayedJob) -> bool| {
            all.retain(is_kept);
            match all.is_empty() {
                true => Err(Exit::error(format_args!("cannot credit job {}: {cause}", self.job))),
                false => Ok(()),
            }
        };
        keep("there is no such job", &|_| true)?;
        keep("it has no such attempt", &|job| {
            self.attempt.is_none_or(|it| it == job.view.attempt)
        })?;
        keep("another scheduler ran it", &|job| !job.view.imported)?;
        keep("it has not run and ended", &|job| {
            job.view.start_ms.is_some() && job.view.end_ms.is_some()
        })?;
        keep("no attempt ended as NODE_FAIL; give --attempt or --all", &|job| {
            let is_lost = job.state() == JobState::NodeFail
                || job.view.stop.as_ref().is_some_and(follows_lost_component);
            self.all || self.attempt.is_some() || is_lost
        })?;
        keep("it is credited already", &|job| !job.view.credited)?;
        Ok(all)
    }
}

fn line(job: &DisplayedJob) -> String {
    format!(
        "Credited attempt {} of job {}, which ran for {} and ended as {}.\n",
        job.view.attempt,
        job.name(),
        padded(job.elapsed_s()),
        describe::state(job.state())
    )
}
