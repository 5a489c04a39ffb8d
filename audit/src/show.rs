//! `muster log show`: events as lines, or as JSON.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::ops::ControlFlow;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_client::visible::visible_json;
use muster_proto::json::Json;
use muster_proto::v1::EventsQuery;

use super::job_id::events_of_jobs;
use super::progress::TerminalProgress;
use super::source::LogSource;
use super::{describe, log_time};

#[derive(Args)]
pub struct LogShowArgs {
    #[command(flatten)]
    source: LogSource,
    /// One JSON object a line
    #[arg(long)]
    json: bool,
    /// Only these jobs, arrays or tasks, such as 12 or 13_4
    #[arg(long, short, value_name = "ID,...", value_parser = NonEmptyStringValueParser::new())]
    job: Vec<String>,
    /// Only what these users asked for, and what befell them and their jobs
    #[arg(long, short, value_name = "USER,...", value_delimiter = ',')]
    user: Vec<String>,
    /// Only what befell these nodes, and what ran on them
    #[arg(long, short = 'w', value_name = "HOSTLIST")]
    node: Vec<String>,
    /// Only the changes of these QOS, and their jobs
    #[arg(long, short, value_name = "QOS,...", value_delimiter = ',')]
    qos: Vec<String>,
    /// Only the changes of these accounts, and their jobs
    #[arg(long, short = 'A', value_name = "ACCOUNT,...", value_delimiter = ',')]
    account: Vec<String>,
    /// Only the changes of these partitions, and their jobs
    #[arg(long, short, value_name = "PARTITION,...", value_delimiter = ',')]
    partition: Vec<String>,
    /// Only the changes of these reservations, and their jobs
    #[arg(long, short = 'R', value_name = "RESERVATION,...", value_delimiter = ',')]
    reservation: Vec<String>,
    /// Only these kinds, such as job_ended
    #[arg(long, short, value_name = "KIND,...", value_delimiter = ',')]
    kind: Vec<String>,
    /// From this time
    #[arg(long, short = 'S', value_name = "TIME", value_parser = log_time::since)]
    since: Option<i64>,
    /// Up to this time
    #[arg(long, short = 'E', value_name = "TIME", value_parser = log_time::until)]
    until: Option<i64>,
    /// From the entry with this index
    #[arg(long, value_name = "INDEX", value_parser = log_time::index, default_value = "0")]
    from_index: u64,
    /// Go on with new events as they are committed
    #[arg(long, short, conflicts_with = "from")]
    follow: bool,
}

impl LogShowArgs {
    pub async fn run(self) -> Result<(), Exit> {
        if self.since.zip(self.until).is_some_and(|(since, until)| since > until) {
            return Err(Exit::error("--since is after --until"));
        }
        let query = EventsQuery {
            from_index: self.from_index,
            since_ms: self.since,
            until_ms: self.until,
            users: self.user,
            nodes: self.node.join(","),
            qos: self.qos,
            accounts: self.account,
            partitions: self.partition,
            reservations: self.reservation,
            kinds: self
                .kind
                .iter()
                .map(|kind| kind.to_ascii_lowercase().replace('-', "_"))
                .collect(),
            follow: self.follow,
            ..events_of_jobs(&self.job.join(","))?
        };
        let zone = TimeZone::system();
        let is_watched = io::stdout().is_terminal();
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        let print = |events: Vec<_>, bar: &mut TerminalProgress| {
            if self.follow || is_watched && !events.is_empty() {
                bar.clear();
            }
            for event in &events {
                let line = if self.json {
                    visible_json(Json::to_json(event))
                } else {
                    describe::line(event, &zone)
                };
                writeln!(out, "{line}")?;
            }
            if self.follow || is_watched {
                out.flush()?;
            }
            Ok(ControlFlow::Continue(()))
        };
        let read = self.source.events(query, &mut TerminalProgress::new("reading"), print).await;
        out.flush()?;
        read
    }
}
