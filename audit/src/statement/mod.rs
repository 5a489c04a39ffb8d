//! `muster statement`: prints an account's use and cost in a period, or checks such a statement.

mod check;
mod document;

use std::path::PathBuf;

use clap::Args;
use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_commands::queries::refusals::granted;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Statement, StatementQuery};

use self::document::Format;
use super::log_time;
use super::source::LogSource;

#[derive(Args)]
pub struct StatementArgs {
    #[command(flatten)]
    source: LogSource,
    /// This account, with all the accounts below it
    #[arg(long, short = 'A', required_unless_present = "check")]
    account: Option<String>,
    /// Only this user's lines
    #[arg(long, short)]
    user: Option<String>,
    /// The period's first second [default: the start of the closed or open period that --end is in]
    #[arg(long, short = 'S', value_name = "TIME", value_parser = log_time::since)]
    start: Option<i64>,
    /// The first second after the period [default: the next second]
    #[arg(long, short = 'E', value_name = "TIME", value_parser = log_time::since)]
    end: Option<i64>,
    /// Sum each user's corrections, and name no job
    #[arg(long)]
    summed: bool,
    /// How to print the statement
    #[arg(long, value_enum, default_value_t, group = "form")]
    format: Format,
    /// The same as --format csv
    #[arg(long, group = "form")]
    csv: bool,
    /// The same as --format json
    #[arg(long, group = "form")]
    json: bool,
    /// Make the statement in this file again at the head that it cites, and fail if anything differs
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["account", "user", "start", "end", "summed", "form"])]
    check: Option<PathBuf>,
}

impl StatementArgs {
    pub async fn run(self) -> Result<(), Exit> {
        if let Some(path) = &self.check {
            return check::check(path, &self.source).await;
        }
        let query = StatementQuery {
            account: self.account.unwrap_or_default(),
            user: self.user.unwrap_or_default(),
            start_ms: self.start,
            end_ms: self.end,
            summed: self.summed,
        };
        let statement = read(&mut self.source.connect().await?, query).await?;
        let format = match (self.csv, self.json) {
            (true, _) => Format::Csv,
            (_, true) => Format::Json,
            _ => self.format,
        };
        console::print(format.write(&statement, &TimeZone::system()))
    }
}

async fn read(
    connection: &mut ClusterConnection,
    query: StatementQuery,
) -> Result<Statement, Exit> {
    let answer = granted(connection.read(Subject::Statement(query)).await?)?;
    Ok(answer.statement.ok_or(muster_client::Error::UnexpectedReply)?)
}
