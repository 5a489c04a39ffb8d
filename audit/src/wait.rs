//! `muster wait`: blocks until jobs have ended, and fails if any did.

use clap::Args;
use muster_client::console::Exit;
use muster_commands::refusals::granted;
use muster_commands::views::target;
use muster_commands::views::target::Target;
use muster_commands::wait::{until_ended, worst};
use muster_proto::v1::JobState;

use super::source::Source;
use super::{NAME, describe};

const FAILURES_NAMED: usize = 20;

#[derive(Args)]
pub struct Wait {
    #[command(flatten)]
    source: Source,
    /// Jobs, arrays or tasks, such as 12, 13_4 or 13_[1-3]
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

impl Wait {
    pub async fn run(self) -> Result<(), Exit> {
        let ids = self.jobs.iter().flat_map(|list| target::split(list)).filter(|id| !id.is_empty());
        let targets = ids.map(parse).collect::<Result<Vec<_>, _>>()?;
        if targets.is_empty() {
            return Err(Exit::error("no job is named"));
        }
        let mut connection = self.source.connect().await?;
        // Only a cluster that has answered once is waited for.
        granted(connection.read(muster_commands::views::name_query()).await?)?;
        let jobs = until_ended(&connection, &targets, NAME).await?;
        let failed =
            jobs.iter().filter(|job| job.state() != JobState::Completed).take(FAILURES_NAMED);
        Err(failed.fold(Exit::silent(worst(&jobs)), |exit, job| {
            exit.and_named(format_args!(
                "job {} is {}",
                Target::of(job),
                describe::state(job.state())
            ))
        }))
    }
}

/// The id of a job, an array or some of its tasks.
pub fn parse(id: &str) -> Result<Target, Exit> {
    let target = Target::parse(id).filter(|it| it.step.is_none() && !it.is_component());
    target.ok_or_else(|| Exit::error(format_args!("{id} is not a job's id")))
}
