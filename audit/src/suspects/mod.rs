//! `muster suspects`, which lists the nodes and GPUs on which jobs fail more than chance allows, or the jobs
//! that ran on one. The dashboard shows the same tables.

mod table;
mod touched;

use clap::Args;
use jiff::tz::TimeZone;
use muster_client::ClusterConnection;
use muster_client::console::{self, Exit};
use muster_client::visible::{visible, visible_json};
use muster_commands::queries::refusals::granted;
use muster_proto::json::Json;
use muster_proto::v1::SuspectsQuery;
use muster_proto::v1::query::Subject;

pub use self::table::{HEADINGS, cells, name, remarks, summary, xid_line};
use self::touched::Hardware;
use super::source::LogSource;
use super::{PROGRAM_NAME, log_time};

#[derive(Args)]
pub struct SuspectsArgs {
    #[command(flatten)]
    source: LogSource,
    /// From this time [default: 30 days ago]
    #[arg(long, short = 'S', value_name = "TIME", value_parser = log_time::since)]
    since: Option<i64>,
    /// List the jobs that ran on these nodes, or on one GPU such as n1:gpu0. Their results are in doubt
    #[arg(long, value_name = "NODE", value_parser = Hardware::parse)]
    touched: Option<Hardware>,
    /// With --touched, up to this time
    #[arg(long, short = 'E', value_name = "TIME", value_parser = log_time::until, requires = "touched")]
    until: Option<i64>,
    /// One JSON object a line
    #[arg(long)]
    json: bool,
}

impl SuspectsArgs {
    pub async fn run(self) -> Result<(), Exit> {
        if self.since.zip(self.until).is_some_and(|(since, until)| since > until) {
            return Err(Exit::error("--since is after --until"));
        }
        let mut connection = self.source.connect().await?;
        let Some(hardware) = &self.touched else { return self.list(&mut connection).await };
        let jobs = touched::read(&mut connection, hardware, self.since, self.until).await?;
        console::print(if self.json { json_lines(&jobs) } else { touched::text(&jobs) })
    }

    async fn list(&self, connection: &mut ClusterConnection) -> Result<(), Exit> {
        let query = SuspectsQuery { since_ms: self.since };
        let answer = granted(connection.read(Subject::Suspects(query)).await?)?;
        let report = answer.suspects.unwrap_or_default();
        remarks(&report).for_each(|remark| console::notice(PROGRAM_NAME, remark));
        if self.json {
            return console::print(json_lines(&report.suspects));
        }
        let zone = TimeZone::system();
        let mut text = summary(&report, &zone) + "\n";
        if !report.suspects.is_empty() {
            let examples = report.suspects.iter().map(|suspect| {
                let jobs = suspect.examples.iter().map(|it| format!("{} ({})", it.job, it.user));
                Vec::from_iter(jobs).join(", ")
            });
            let rows = report.suspects.iter().zip(examples).map(|(suspect, examples)| {
                Vec::from_iter(cells(suspect, &zone).into_iter().chain([examples]))
            });
            text += "\n";
            text += &aligned(&HEADINGS, rows);
        }
        let errors =
            report.suspects.iter().flat_map(|it| it.xids.iter().map(|xid| xid_line(it, xid)));
        let errors = String::from_iter(errors.map(|line| line + "\n"));
        console::print(if errors.is_empty() { text } else { format!("{text}\n{errors}") })
    }
}

fn json_lines(rows: &[impl Json]) -> String {
    rows.iter().map(|row| visible_json(row.to_json()) + "\n").collect()
}

/// A heading that begins with `>` marks a column of numbers.
fn aligned(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let heading = Vec::from_iter(headings.iter().map(|it| it.trim_start_matches('>').to_owned()));
    let shown =
        |row: Vec<String>| Vec::from_iter(row.iter().map(|it| visible(it.as_bytes()).into()));
    let rows: Vec<Vec<String>> = [heading].into_iter().chain(rows.map(shown)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..headings.len()).filter_map(width));
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).zip(headings).map(|((cell, width), heading)| {
            if heading.starts_with('>') {
                format!("{cell:>width$}")
            } else {
                format!("{cell:width$}")
            }
        });
        Vec::from_iter(cells).join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
