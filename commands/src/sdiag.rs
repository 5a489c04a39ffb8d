//! `sdiag`: what the leader has done since it began to lead. Slurm's headings are kept where they
//! apply.

use std::cmp::Reverse;
use std::ffi::OsString;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_client::{BlockingClient, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Diagnostics, DiagnosticsQuery, Timing};

use crate::host::users;
use crate::options::{CommandSyntax, OperandOrder, Opt, set};
use crate::table::TimeStyle;
use crate::views::diagnostics::{EndedCounts, mean_us, passes_per_minute};
use crate::{json, output, queries};

const NAME: &str = "sdiag";
const RULE: &str = "*******************************************************";

pub(crate) struct SdiagSettings {
    reset: bool,
    json: bool,
    clusters: Vec<String>,
    /// The sort key. Calls are listed in descending order of it, and then by name or uid.
    weight: fn(&Timing) -> u64,
}

pub(crate) fn command() -> CommandSyntax<SdiagSettings> {
    type O = Opt<SdiagSettings>;
    let options = vec![
        O::flag("all").short('a').does("Show the figures", |s, _| set(&mut s.reset, false)),
        O::flag("reset").short('r').does("Start the counts afresh", |s, _| set(&mut s.reset, true)),
        O::value("cluster", "NAME")
            .short('M')
            .does("This cluster, which is the only one", |s, v| set(&mut s.clusters, v.list())),
        O::flag("sort-by-id")
            .short('i')
            .does("Calls by name, and users by id", |s, _| set(&mut s.weight, |_| 0)),
        O::flag("sort-by-time")
            .short('t')
            .does("Calls by their total time", |s, _| set(&mut s.weight, |it| it.total_us)),
        O::flag("sort-by-time2")
            .short('T')
            .does("Calls by their mean time", |s, _| set(&mut s.weight, mean_us)),
        json::option(|s: &mut SdiagSettings, v| json::choose(&mut s.json, v)),
        json::yaml(),
        O::help().short('h'),
        O::usage(),
        O::version(),
    ];
    CommandSyntax {
        name: NAME,
        operands: "",
        summary: "Show the jobs, scheduling and calls that the leader has seen to.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings =
        SdiagSettings { reset: false, json: false, clusters: Vec::new(), weight: |it| it.count };
    if let Some(word) = command().parse(&mut settings, args)?.first() {
        return Err(Exit::error(format_args!("Unrecognized option: {}", word.display())));
    }
    let mut client = BlockingClient::connect()?;
    let mut ask = |reset| {
        queries::load(
            &mut client,
            "slurm_get_statistics",
            Subject::Diagnostics(DiagnosticsQuery { reset }),
        )
    };
    let answer = ask(false)?;
    queries::check_clusters(&settings.clusters, &answer.cluster_name)?;
    if settings.reset {
        return ask(true).and_then(|_| console::print("Reset scheduling statistics\n"));
    }
    let figures = answer.diagnostics.clone().unwrap_or_default();
    if settings.json {
        return json::print(&answer, json::statistics::statistics(&figures, answer.now_ms));
    }
    let style = output::style(NAME);
    console::print(work(&figures, &style, answer.now_ms) + &calls(&figures, settings.weight))
}

fn work(figures: &Diagnostics, style: &TimeStyle, now_ms: i64) -> String {
    let Diagnostics { submitted, started, backfilled, pending, running, mails_waiting, .. } =
        figures;
    let date = |ms: i64| format!("{} ({})", style.date(ms), ms / 1000);
    let now = date(now_ms);
    let since = date(figures.since_ms);
    let leader = visible(figures.leader.as_bytes());
    let EndedCounts { completed, cancelled, preempted, requeued, failed } =
        EndedCounts::of(figures);
    let per_minute = passes_per_minute(figures, now_ms);
    let passes = cycles(figures.passes);
    let plans = cycles(figures.plans);
    format!(
        "{RULE}\nsdiag output at {now}\nData since      {since}\n{RULE}\n\
         Server thread count:  1\nRPC queue enabled:    0\nAgent queue size:     0\n\
         Agent count:          0\nAgent thread count:   0\nDBD Agent queue size: 0\n\
         Leader:          {leader}\nMail queue size: {mails_waiting}\n\n\
         Jobs submitted: {submitted}\nJobs started:   {started}\nJobs completed: {completed}\n\
         Jobs canceled:  {cancelled}\nJobs failed:    {failed}\nJobs preempted: {preempted}\n\
         Jobs requeued:  {requeued}\n\n\
         Job states ts:  {now}\nJobs pending:   {pending}\nJobs running:   {running}\n\n\
         Main schedule statistics (microseconds):\n{passes}\
         \tCycles per minute: {per_minute}\n\tLast queue length: {pending}\n\n\
         Backfilling stats\n\
         \tTotal backfilled jobs (since last slurm start): {backfilled}\n\
         \tTotal backfilled jobs (since last stats cycle start): {backfilled}\n\
         \tTotal backfilled heterogeneous job components: 0\n{plans}\
         \tLast queue length: {pending}\n\n"
    )
}

fn cycles(timing: Option<Timing>) -> String {
    let timing @ Timing { count, last_us, longest_us, .. } = timing.unwrap_or_default();
    format!(
        "\tLast cycle:   {last_us}\n\tMax cycle:    {longest_us}\n\tTotal cycles: {count}\n\
         \tMean cycle:   {}\n",
        mean_us(&timing)
    )
}

fn calls(figures: &Diagnostics, weight: fn(&Timing) -> u64) -> String {
    let list = |mut rows: Vec<(String, &Timing)>| {
        rows.sort_by_key(|(_, timing)| Reverse(weight(timing)));
        let line = |(label, timing): &(String, &Timing)| {
            let count = timing.count;
            let mean = mean_us(timing);
            let total = timing.total_us;
            let label = visible(label.as_bytes());
            format!("\t{label} count:{count:<6} ave_time:{mean:<6} total_time:{total}\n")
        };
        rows.iter().map(line).collect::<String>()
    };
    let user = |uid: u32| {
        format!("{:<16}({uid:>8})", users::user_name(uid).unwrap_or_else(|| uid.to_string()))
    };
    format!(
        "Remote Procedure Call statistics by message type\n{}\n\
         Remote Procedure Call statistics by user\n{}",
        list(figures.calls.iter().map(|(name, timing)| (format!("{name:<40}"), timing)).collect()),
        list(figures.callers.iter().map(|(uid, timing)| (user(*uid), timing)).collect()),
    )
}
