//! `muster wait`: blocks until the named jobs have ended, and fails if any of them failed.

use clap::Args;
use muster_client::console::Exit;
use muster_commands::queries::refusals::granted;
use muster_commands::queries::wait::{highest_exit_status, until_ended};
use muster_commands::views::target;
use muster_commands::views::target::JobSelector;
use muster_proto::v1::JobState;

use super::job_id::parse_job_id;
use super::source::LogSource;
use super::{PROGRAM_NAME, describe};

const FAILURES_NAMED: usize = 20;

#[derive(Args)]
pub struct WaitArgs {
    #[command(flatten)]
    source: LogSource,
    /// Jobs, arrays or tasks, such as 12, 13_4 or 13_[1-3]
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

impl WaitArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let ids = self.jobs.iter().flat_map(|list| target::split(list)).filter(|id| !id.is_empty());
        let targets = ids.map(parse_job_id).collect::<Result<Vec<_>, _>>()?;
        if targets.is_empty() {
            return Err(Exit::error("no job is named"));
        }
        let mut connection = self.source.connect().await?;
        // Fail now if the cluster cannot be reached. Later outages are waited out.
        granted(connection.read(muster_commands::queries::name_query()).await?)?;
        let jobs = until_ended(&connection, &targets, PROGRAM_NAME).await?;
        let failed =
            jobs.iter().filter(|job| job.state() != JobState::Completed).take(FAILURES_NAMED);
        Err(failed.fold(Exit::silent(highest_exit_status(&jobs)), |exit, job| {
            exit.and_named(format_args!(
                "job {} is {}",
                JobSelector::of(job),
                describe::state(job.state())
            ))
        }))
    }
}
