//! What the commands that read the cluster share: jobs and nodes as Slurm shows them, and the way
//! from a query to standard output.

pub mod array;
#[cfg(test)]
pub mod builders;
pub mod job;
pub mod listing;
pub mod node;
pub mod reservation;
pub mod states;
pub mod step;
pub mod target;
pub mod tres;

use std::io::{self, BufWriter, IsTerminal, Write};

use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_client::{Client, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, JobFilter, PartitionConfig, PreemptMode, PreemptType, QueueQuery, Refusal,
};
use muster_slurm::refusal;

use crate::table::{Page, Style};

/// Asks the cluster. Scripts tell a cluster that is away from a job that is gone by the start of
/// the message, so it names `call`, the function that fails in Slurm.
pub fn load(client: &mut Client, call: &str, subject: Subject) -> Result<Answer, Exit> {
    loaded(call, client.read(subject))
}

pub fn loaded(call: &str, answer: Result<Answer, muster_client::Error>) -> Result<Answer, Exit> {
    match answer {
        Ok(Answer { refused: Some(refused), .. }) => Err(refused_by(call, &refused)),
        Ok(answer) => Ok(answer),
        Err(error @ muster_client::Error::Unavailable { .. }) => {
            Err(failed(call, &error.to_string()))
        }
        Err(error) => Err(error.into()),
    }
}

pub fn refused_by(call: &str, refused: &Refusal) -> Exit {
    let message = refusal::message(refused.code());
    match refused.detail.as_str() {
        "" => failed(call, message),
        detail => failed(call, &format!("{message} ({detail})")),
    }
}

pub fn failed(call: &str, message: &str) -> Exit {
    Exit::silent(1).and_bare(format_args!("{call} error: {message}"))
}

/// Whether hidden partitions are shown without `--all`, as they are to root.
pub fn sees_hidden() -> bool {
    crate::users::current_uid() == 0
}

/// An empty filter matches every job, and no job has the id 0.
pub fn no_job() -> JobFilter {
    JobFilter { ids: vec![0], ..JobFilter::default() }
}

/// A query whose answer has little but the cluster's name.
pub fn name_query() -> Subject {
    Subject::Queue(QueueQuery { filter: Some(no_job()), ..QueueQuery::default() })
}

/// Checks the list of `--clusters` against the one cluster that there is.
pub fn check_clusters(asked: &[String], cluster: &str) -> Result<(), Exit> {
    match asked.iter().find(|name| !names_cluster(name, cluster)) {
        Some(name) => Err(Exit::error(format_args!("No cluster '{name}' known by database."))),
        None => Ok(()),
    }
}

pub fn names_cluster(name: &str, cluster: &str) -> bool {
    name.eq_ignore_ascii_case("all") || name.eq_ignore_ascii_case(cluster)
}

/// The style that `TZ` and `SLURM_TIME_FORMAT` ask for.
pub fn style(command: &str) -> Style {
    let mut style = Style::new(TimeZone::system());
    let format = std::env::var("SLURM_TIME_FORMAT").unwrap_or_default();
    if !style.set_time_format(&format) {
        console::complain(command, &Exit::error(format!("invalid SLURM_TIME_FORMAT = '{format}'")));
    }
    style
}

/// Renders to standard output, through a buffer.
pub fn print<T>(
    style: &Style,
    now_ms: i64,
    render: impl FnOnce(&mut Page) -> io::Result<T>,
) -> Result<T, Exit> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let result = render(&mut Page::new(&mut out, style, now_ms))?;
    out.flush()?;
    Ok(result)
}

/// Gives each partition the `PreemptMode` and `DisableRootJobs` that are in force for it, wherever they are set.
pub fn with_inherited_settings(mut answer: Answer) -> Answer {
    let Some(config) = &mut answer.config else { return answer };
    let (kind, inherited) = (config.preempt_type(), config.preempt_mode());
    for partition in &mut config.partitions {
        partition.disables_root_jobs.get_or_insert(config.disables_root_jobs);
        partition.set_preempt_mode(match (kind, partition.preempt_mode(), inherited) {
            (PreemptType::None, ..) => PreemptMode::Off,
            (_, PreemptMode::Cluster, PreemptMode::Cluster) => PreemptMode::Requeue,
            (_, PreemptMode::Cluster, mode) | (_, mode, _) => mode,
        });
    }
    answer
}

pub fn preempt_mode(partition: &PartitionConfig) -> &'static str {
    partition.preempt_mode().as_str_name().trim_start_matches("PREEMPT_MODE_")
}

/// Ascending indexes, as `0-5,7`.
pub fn ranges(indexes: &[u32]) -> String {
    let runs = indexes.chunk_by(|&low, &high| low.checked_add(1) == Some(high));
    let written = runs.map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    written.collect::<Vec<_>>().join(",")
}

/// The whole action of most options.
pub fn set<T>(setting: &mut T, value: T) -> Result<(), Exit> {
    *setting = value;
    Ok(())
}

/// Prints a script or the like: byte for byte, except that it cannot drive a terminal.
pub fn print_file(text: &[u8]) -> Result<(), Exit> {
    if !io::stdout().is_terminal() {
        return console::print(text);
    }
    let pieces = text.split_inclusive(|byte| b"\n\t".contains(byte)).map(|piece| match piece {
        [line @ .., end @ (b'\n' | b'\t')] => format!("{}{}", visible(line), char::from(*end)),
        line => visible(line).into(),
    });
    console::print(pieces.collect::<String>())
}
