//! `muster log overrides`, which lists what people did beside the policy, and the check that
//! `muster log verify --policy` adds. Both replay the whole log where they run, so neither takes the
//! controllers' word for anything.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use clap::Args;
use jiff::tz::TimeZone;
use muster_client::console::{self, Exit};
use muster_client::visible::{visible, visible_json};
use muster_core::fairness::{
    AFTERMATH, AuditScope, Exception, FairnessAudit, Finding, PLACES_COMPARED, Verdict,
};
use muster_proto::json::Json;
use muster_proto::v1::{Affected, EventsQuery, LoggedEvent, MovedJob, Override};
use muster_slurm::syntax::{array, counted, duration};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};

use super::progress::TerminalProgress;
use super::source::LogSource;
use super::{PROGRAM_NAME, describe, log_time};

/// How many exceptions of each cause are named, unless all are asked for.
const NAMED_PER_CAUSE: u64 = 20;
const MOST_JOBS: usize = 1000;

#[derive(Args)]
struct ScopeArgs {
    /// Only what concerns these jobs, arrays or tasks
    #[arg(long, short, value_name = "ID,...", value_delimiter = ',', value_parser = job_id)]
    job: Vec<(JobId, Option<TaskSet>)>,
    /// From this time
    #[arg(long, short = 'S', value_name = "TIME", value_parser = log_time::since)]
    since: Option<i64>,
    /// Up to this time
    #[arg(long, short = 'E', value_name = "TIME", value_parser = log_time::until)]
    until: Option<i64>,
}

fn job_id(text: &str) -> Result<(JobId, Option<TaskSet>), String> {
    array::parse_id(text).map_err(|expected| expected.to_string())
}

impl ScopeArgs {
    fn scope(self) -> Result<AuditScope, Exit> {
        let period = Time(self.since.unwrap_or(0))..=self.until.map_or(Time::FOR_EVER, Time);
        if period.is_empty() {
            return Err(Exit::error("--since is after --until"));
        } else if self.job.len() > MOST_JOBS {
            return Err(Exit::error(format_args!("--job takes at most {MOST_JOBS} jobs")));
        }
        Ok(AuditScope { period, jobs: self.job, ..AuditScope::default() })
    }
}

#[derive(Args)]
pub struct LogOverridesArgs {
    #[command(flatten)]
    source: LogSource,
    #[command(flatten)]
    scope: ScopeArgs,
    /// Only what these users did, gained by or waited for
    #[arg(long, short, value_name = "USER,...", value_delimiter = ',')]
    user: Vec<String>,
    /// One JSON object a line
    #[arg(long)]
    json: bool,
}

impl LogOverridesArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let scope = AuditScope { users: self.user, judges_starts: false, ..self.scope.scope()? };
        let zone = TimeZone::system();
        let mut count = 0;
        let audit = replay(&self.source, scope, |finding| {
            let Finding::Override(found) = finding else { return None };
            count += 1;
            Some(match self.json {
                true => visible_json(found.to_json()) + "\n",
                false => override_lines(&found, &zone),
            })
        });
        if audit.await?.is_shadow() {
            console::notice(
                PROGRAM_NAME,
                "this log shadows Slurm, and does not say who changed a job",
            );
        } else if count == 0 && !self.json {
            console::print("There were no overrides.\n")?;
        }
        Ok(())
    }
}

#[derive(Args)]
#[group(skip)]
#[command(group(
    clap::ArgGroup::new("of_policy").args(["job", "since", "until", "all"]).multiple(true).requires("policy")
))]
pub(crate) struct PolicyArgs {
    /// Also check that each start respected the order, limits and access rules in force
    #[arg(long)]
    policy: bool,
    #[command(flatten)]
    scope: ScopeArgs,
    /// Name every exception, and not only the first 20 of each cause
    #[arg(long)]
    all: bool,
}

/// The check that `--policy` asks for.
pub(crate) struct PolicyCheck {
    scope: AuditScope,
    names_all: bool,
}

impl PolicyArgs {
    pub(crate) fn check(self) -> Result<Option<PolicyCheck>, Exit> {
        let scope = self.scope.scope()?;
        let has_jobs = !scope.jobs.is_empty();
        let scope = AuditScope { lists_overrides: has_jobs, ..scope };
        Ok(self.policy.then_some(PolicyCheck { scope, names_all: self.all || has_jobs }))
    }
}

impl PolicyCheck {
    pub(crate) async fn run(self, source: &LogSource) -> Result<(), Exit> {
        let zone = TimeZone::system();
        let mut counts = BTreeMap::<(Verdict, &str), u64>::new();
        let mut overrides = Vec::new();
        console::print("\n")?;
        let audit = replay(source, self.scope, |finding| match finding {
            Finding::Override(found) => {
                overrides.push(override_lines(&found, &zone));
                None
            }
            Finding::Exception(it) => {
                let count = counts.entry((it.cause.verdict(), it.cause.name())).or_default();
                *count += 1;
                (self.names_all || *count <= NAMED_PER_CAUSE).then(|| exception_line(&it, &zone))
            }
        });
        let audit = audit.await?;
        if audit.is_shadow() {
            return console::print("This log shadows Slurm, so its starts are not judged.\n");
        }
        let mut text = String::from(if counts.is_empty() { "" } else { "\n" });
        if !overrides.is_empty() {
            text += &format!("Overrides:\n{}\n", overrides.concat());
        }
        text += &format!("{:12} {}\n", "starts", audit.starts());
        for ((_, name), count) in &counts {
            let is_cut = !self.names_all && *count > NAMED_PER_CAUSE;
            let rest = if is_cut { ", and --all names them all" } else { "" };
            text += &format!("{name:12} {count}{rest}\n");
        }
        console::print(text)?;
        let total =
            |verdict| counts.iter().filter(|it| it.0.0 == verdict).map(|it| it.1).sum::<u64>();
        match (total(Verdict::Unexplained), total(Verdict::Undecided)) {
            (0, 0) => console::print("The policy was followed.\n"),
            (0, undecided) => console::print(format!(
                "No breach of the policy is shown. The log cannot decide {}.\n",
                counted(undecided, "exception")
            )),
            (unexplained, _) => Err(Exit::error(format_args!(
                "the policy does not explain {}",
                counted(unexplained, "exception")
            ))),
        }
    }
}

/// Replays the log, and prints what `show` makes of each finding.
async fn replay(
    source: &LogSource,
    scope: AuditScope,
    mut show: impl FnMut(Finding) -> Option<String>,
) -> Result<FairnessAudit, Exit> {
    let until = Some(*scope.period.end()).filter(|until| *until < Time::FOR_EVER);
    let until_ms = until.map(|until| (until + AFTERMATH).0);
    let query = EventsQuery { until_ms, whole: true, ..EventsQuery::default() };
    let mut audit = FairnessAudit::new(scope);
    let mut print = |findings: Vec<Finding>, bar: &mut TerminalProgress| {
        let text = String::from_iter(findings.into_iter().filter_map(&mut show));
        if text.is_empty() {
            return Ok(());
        }
        bar.clear();
        console::print(text)
    };
    let mut bar = TerminalProgress::new("replaying");
    let take = |events: Vec<LoggedEvent>, bar: &mut TerminalProgress| {
        for event in events {
            print(audit.follow(event).map_err(Exit::error)?, bar)?;
        }
        Ok(ControlFlow::Continue(()))
    };
    source.events(query, &mut bar, take).await?;
    print(audit.finish(), &mut bar)?;
    match audit.unknown_job() {
        Some(job) if until.is_some() => {
            Err(Exit::error(format_args!("there was no job {job} by then")))
        }
        Some(job) => Err(Exit::error(format_args!("there is no job {job}"))),
        None => Ok(audit),
    }
}

fn line(text: String) -> String {
    format!("{}\n", visible(text.as_bytes()))
}

fn exception_line(it: &Exception, zone: &TimeZone) -> String {
    let time = log_time::format(it.time.0, zone);
    line(format!("#{:<5} {time} {:11} {it}", it.index, it.cause.name()))
}

fn override_lines(found: &Override, zone: &TimeZone) -> String {
    let Some(event) = &found.event else { return String::new() };
    let more = match found.more_events {
        0 => String::new(),
        more => format!(" (and {})", counted(more, "more event")),
    };
    let heading = format!(
        "#{:<5} {} {:16} {:11} {}{more}",
        event.index,
        log_time::format(event.time_ms, zone),
        describe::who(event),
        found.kind().as_str_name().to_ascii_lowercase(),
        describe::sentence(event, zone),
    );
    let next = found.started_next.iter().map(|it| {
        let wait = Time(it.time_ms).since(Time(event.time_ms));
        format!("job {} of {} after {}", it.id, it.user, duration::padded(wait.as_secs()))
    });
    let next = Some(Vec::from_iter(next).join(", ")).filter(|next| !next.is_empty());
    let details = [
        ("gained", found.gained.as_ref().map(affected)),
        ("waited", found.waited.as_ref().map(affected)),
        ("started", next),
    ];
    let details =
        details.into_iter().filter_map(|(name, text)| Some(format!("{:7}{name:8}{}", "", text?)));
    [heading].into_iter().chain(details).map(line).collect()
}

/// Such as `alice, bob: job 7 (3 to 1), job 9 (out to 2)`.
fn affected(side: &Affected) -> String {
    let list = |names: Vec<String>, more: u64| match more {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    };
    let place = |place: Option<u32>| match place {
        None => "no place".to_owned(),
        Some(place) if place as usize > PLACES_COMPARED => format!("beyond {PLACES_COMPARED}"),
        Some(place) => place.to_string(),
    };
    let job = |MovedJob { id, place_before, place_after, .. }: &MovedJob| match place_before
        == place_after
    {
        true => format!("job {id}"),
        false => format!("job {id} ({} to {})", place(*place_before), place(*place_after)),
    };
    let accounts = side.accounts.iter().map(|account| format!("the account {account}"));
    let who = list(accounts.chain(side.users.iter().cloned()).collect(), side.more_users);
    match (who.is_empty(), side.jobs.is_empty()) {
        (true, _) => "(none)".into(),
        (false, true) => who,
        (false, false) => {
            format!("{who}: {}", list(side.jobs.iter().map(job).collect(), side.more_jobs))
        }
    }
}
