//! `muster log erase`: removes the stored scripts and environments of jobs that have ended.

use std::time::{Duration, Instant};

use clap::Args;
use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_commands::host::users;
use muster_commands::queries;
use muster_commands::queries::refusals::{granted, refusal_text};
use muster_proto::v1::command::Action;
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::erase::Whose;
use muster_proto::v1::{self, ControllerStatus, Erasure, Refusal, User, reply};
use muster_slurm::syntax::counted;

use super::PROGRAM_NAME;

/// How long to wait for the reachable controllers to remove their copies.
const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(20);

#[derive(Args)]
#[group(required = true)]
pub struct LogEraseArgs {
    /// Those of these jobs or arrays
    #[arg(long, short, value_name = "ID,...", value_delimiter = ',')]
    job: Vec<u64>,
    /// All of these users'
    #[arg(long, short, value_name = "USER,...", value_delimiter = ',')]
    user: Vec<String>,
    /// The environments of all jobs that have ended, and not their scripts
    #[arg(long)]
    environments: bool,
}

impl LogEraseArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let mut targets =
            Vec::from_iter(self.job.iter().map(|job| (format!("job {job}"), Whose::Job(*job))));
        for name in self.user {
            let unknown =
                || Exit::error(format_args!("this host knows no user {name}; give the uid"));
            let uid = users::uid(&name).ok_or_else(unknown)?;
            let user =
                User { uid, name: users::user_name(uid).unwrap_or_default(), ..User::default() };
            targets.push((format!("user {name}"), Whose::User(user)));
        }
        if self.environments {
            targets.push(("environments".into(), Whose::Environments(v1::Done {})));
        }
        let mut connection = ClusterConnection::find()?;
        let mut exit = Exit::default();
        let mut any = false;
        for (target, whose) in targets {
            match erase(&mut connection, whose).await? {
                Err(refusal) => {
                    exit = exit
                        .and_error(format_args!("{target}: {}", refusal_text(&refusal)))
                        .with_status(1)
                }
                Ok(Erasure { erased, kept_for, .. }) => {
                    any = true;
                    console::print(format!(
                        "{target}: erased {}\n",
                        counted(erased.into(), "attachment")
                    ))?;
                    if !kept_for.is_empty() {
                        let jobs = Vec::from_iter(kept_for.iter().map(u64::to_string)).join(", ");
                        let kept = format!(
                            "{target}: kept what live jobs also have ({jobs}); erase again once they end"
                        );
                        exit = exit.and_error(kept).with_status(1);
                    }
                }
            }
        }
        if any {
            await_disks(&mut connection).await?;
        }
        Err(exit)
    }
}

/// Repeats the command until the leader has nothing more to erase, and adds up the counts.
async fn erase(
    connection: &mut ClusterConnection,
    whose: Whose,
) -> Result<Result<Erasure, Refusal>, muster_client::Error> {
    let mut erased = 0;
    loop {
        match connection.execute(Action::Erase(v1::Erase { whose: Some(whose.clone()) })).await? {
            reply::Result::Erasure(some) if some.more => erased += some.erased,
            reply::Result::Erasure(last) => {
                return Ok(Ok(Erasure { erased: erased + last.erased, ..last }));
            }
            reply::Result::Refused(refusal) => return Ok(Err(refusal)),
            _ => return Err(muster_client::Error::UnexpectedReply),
        }
    }
}

/// Waits for the controllers to remove the erased attachments, and names each controller that has not.
async fn await_disks(connection: &mut ClusterConnection) -> Result<(), Exit> {
    let index = granted(connection.read(queries::name_query()).await?)?.index;
    let deadline = Instant::now() + PATIENCE;
    loop {
        let mut behind = connection.controllers().await?;
        behind.retain(|status| status.erased_through < index);
        let is_away = |status: &ControllerStatus| status.role() == Role::Unreachable;
        if behind.iter().all(is_away) || Instant::now() >= deadline {
            for status in behind {
                let when = if is_away(&status) { "when it is back" } else { "as soon as it can" };
                console::notice(
                    PROGRAM_NAME,
                    format_args!("{} still has its copies, and removes them {when}", status.name),
                );
            }
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
    }
}
