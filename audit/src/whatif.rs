//! `muster whatif`: what happened, beside what the scheduler would have done under another configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use muster_client::console;
use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_commands::reconfigure::read_for_trial;
use muster_core::facts::Facts;
use muster_core::whatif::{
    MOST_JOBS, RerunResult, ScheduleMetrics, SwfTrace, WaitTimes, Workload, WorkloadRecorder, rerun,
};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Config, EventsQuery, LoggedEvent};
use muster_slurm::refusal;
use muster_slurm::syntax::{counted, duration};
use muster_slurm::units::Time;

use super::progress::TerminalProgress;
use super::source::LogSource;
use super::{PROGRAM_NAME, log_time};

const LINE_BYTES: u64 = 64 << 10;
const OF_A_SHADOW: &str = "this log shadows Slurm, so what happened is Slurm's schedule. The other column \
    is Muster's for the same sizes and run times, with no licences, topology or earlier usage";

#[derive(Args)]
pub struct WhatifArgs {
    #[command(flatten)]
    source: LogSource,
    /// The slurm.conf to try [default: those that were in force]
    #[arg(long, value_name = "FILE")]
    conf: Option<PathBuf>,
    /// Take the jobs from a trace in the Standard Workload Format, and not from the log
    #[arg(long, value_name = "FILE", requires = "conf", conflicts_with_all = ["from", "since", "until"])]
    swf: Option<PathBuf>,
    /// Only the jobs that were submitted from this time on
    #[arg(long, short = 'S', value_name = "TIME", value_parser = log_time::since)]
    since: Option<i64>,
    /// Read the log up to this time
    #[arg(long, short = 'E', value_name = "TIME", value_parser = log_time::until)]
    until: Option<i64>,
}

impl WhatifArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let config = self.conf.as_deref().map(read_for_trial).transpose();
        let config = config.map_err(|error| Exit::error(format_args!("{error:#}")))?;
        let workload = match self.swf.as_deref().zip(config.as_ref()) {
            Some((path, config)) => read_trace(path, config)
                .map_err(|cause| Exit::error(format_args!("{}: {cause}", path.display())))?,
            None => self.record().await?,
        };
        let span = workload.span.ok_or_else(|| Exit::error("there are no jobs to replay"))?;
        let mut bar = TerminalProgress::new("scheduling");
        let mut done = 0;
        let progress = || {
            done += 1;
            bar.set((done, workload.submissions as u64));
        };
        let rerun = rerun(&workload, config, progress).map_err(Exit::error)?;
        drop(bar);
        console::print(report(&workload, &rerun, span))
    }

    async fn record(&self) -> Result<Workload, Exit> {
        let mut recorder = WorkloadRecorder::new(Time(self.since.unwrap_or(0)));
        let query = EventsQuery { until_ms: self.until, whole: true, ..EventsQuery::default() };
        let take = |events: Vec<LoggedEvent>, _: &mut TerminalProgress| {
            if events.first().is_some_and(founds_a_shadow) {
                console::notice(PROGRAM_NAME, OF_A_SHADOW);
            }
            events.into_iter().try_for_each(|event| recorder.follow(event)).map_err(Exit::error)?;
            match recorder.workload.submissions > MOST_JOBS {
                true => Err(Exit::error(format_args!(
                    "at most {MOST_JOBS} jobs are replayed; use --since"
                ))),
                false => Ok(ControlFlow::Continue(())),
            }
        };
        self.source.events(query, &mut TerminalProgress::new("reading"), take).await?;
        Ok(recorder.finish())
    }
}

fn founds_a_shadow(logged: &LoggedEvent) -> bool {
    let kind = logged.event.as_ref().and_then(|event| event.kind.as_ref());
    matches!(kind, Some(Kind::Founded(it)) if it.operator_uid == Facts::SHADOW_OPERATOR)
}

fn read_trace(path: &Path, config: &Config) -> Result<Workload, Box<dyn std::error::Error>> {
    let mut file = BufReader::new(File::open(path)?);
    let mut trace = SwfTrace::default();
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        let added = match file.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line)? as u64 {
            0 => break,
            LINE_BYTES => Err(format!("a line must be under {LINE_BYTES} bytes")),
            _ if trace.workload.submissions > MOST_JOBS => {
                Err(format!("a trace may have {MOST_JOBS} jobs"))
            }
            _ => String::from_utf8_lossy(&line)
                .trim_start_matches('\u{feff}')
                .split('\r')
                .try_for_each(|line| trace.add_line(line)),
        };
        added.map_err(|cause| format!("line {number}: {cause}"))?;
    }
    if trace.skipped > 0 {
        let skipped = counted(trace.skipped as u64, "job");
        console::notice(
            PROGRAM_NAME,
            format_args!("left out {skipped} with no run time or no processors"),
        );
    }
    Ok(trace.finish(config))
}

fn report(
    workload: &Workload,
    RerunResult { schedule, refused }: &RerunResult,
    span: (Time, Time),
) -> String {
    let happened = &workload.happened;
    // A trace may not say when its jobs started, and then there is nothing to compare with.
    let other = if happened.is_empty() { schedule } else { happened };
    let both =
        [happened.figures(schedule, happened, span), schedule.figures(other, happened, span)];
    let mut lines = vec![format!("{:32} {:>12} {:>12}", "", "happened", "what if")];
    let mut row = |name: &str, value: &dyn Fn(&ScheduleMetrics) -> Option<String>| {
        let values = both.each_ref().map(|it| value(it).filter(|_| it.started > 0));
        if values != [None, None] {
            let [before, after] = values.map(|value| value.unwrap_or("-".into()));
            lines.push(format!("{:32} {before:>12} {after:>12}", visible(name.as_bytes())));
        }
    };
    let time = |time: Option<Duration>| time.map(|time| duration::padded(time.as_secs()));
    let percent =
        |thousandths: Option<u64>| thousandths.map(|it| format!("{}.{}%", it / 10, it % 10));
    row("Jobs started", &|it| Some(it.started.to_string()));
    row("Mean wait", &|it| time(it.waits.mean()));
    for (name, rank) in [("Median wait", 50), ("95th percentile", 95), ("Longest wait", 100)] {
        row(name, &|it| time(it.waits.percentile(rank)));
    }
    row("CPUs busy", &|it| percent(it.utilisation[0]));
    row("GPUs busy", &|it| percent(it.utilisation[1]));
    row("Last job ends after", &|it| time(Some(it.length)));
    let names = |of: fn(&ScheduleMetrics) -> &BTreeMap<String, WaitTimes>| {
        BTreeSet::from_iter(
            both.iter().flat_map(|it| of(it).keys()).filter(|name| !name.is_empty()),
        )
    };
    for name in names(|it| &it.by_partition) {
        row(&format!("Partition {name}: mean wait"), &|it| time(it.by_partition.get(name)?.mean()));
    }
    for name in names(|it| &it.by_account) {
        row(&format!("Account {name}: mean wait"), &|it| time(it.by_account.get(name)?.mean()));
        row(&format!("Account {name}: share"), &|it| percent(it.shares.get(name).copied()));
    }
    lines.push(String::new());
    if !happened.is_empty() {
        let same = happened.agreement(schedule);
        let all = both[0].started;
        lines.push(format!("{same} of {all} jobs would have started where and when they did."));
    }
    for (code, count) in refused {
        let count = counted(*count as u64, "submission");
        lines.push(format!("{count} would have been refused: {}.", refusal::message(*code)));
    }
    lines.join("\n").trim_end().to_owned() + "\n"
}
