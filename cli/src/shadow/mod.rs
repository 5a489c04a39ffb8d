//! `muster shadow`: follows a live Slurm through a user's read-only commands, and keeps a log of it.
//!
//! Each *look* first runs Slurm's commands (`slurm`), and then logs how their output differs from the
//! log's state (`site`, `accounts`, `sighting`, `jobs`). The log is all that a shadow keeps, so it goes on
//! from there after any stop.

mod accounts;
mod jobs;
mod log;
mod request;
mod sighting;
mod site;
mod slurm;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use jiff::tz::TimeZone;
use muster_client::console;
use muster_slurm::syntax::moment::{self, Direction};
use muster_slurm::units::Time;

use self::accounts::AccountTables;
use self::jobs::JobFollower;
use self::log::ShadowLog;
use self::sighting::{Sighting, SightingsByJob};
use self::slurm::{AccountingQuery, SlurmCommands};
use crate::output::print;

/// How often the settings, partitions, reservations and accounts are read.
const SITE_PERIOD: Duration = Duration::from_mins(10);
/// The pause after a look is at least this many times as long as the look took, so a slow Slurm is asked
/// less often.
const REST_FACTOR: u32 = 10;
/// The longest pause that slow or failed looks lead to.
const LONGEST_REST: Duration = Duration::from_mins(10);
/// The most of the past that one `sacct` is asked for.
const WINDOW: Duration = Duration::from_hours(24);
/// Each question to `sacct` begins this long before the log's time, for records that came late.
const OVERLAP: Duration = Duration::from_mins(5);
/// A record normally reaches slurmdbd within this time of its job's end.
const USUAL_LAG: Duration = Duration::from_secs(30);
/// How long the log waits for records that are later than that.
const PATIENCE: Duration = Duration::from_mins(15);
const IDS_AT_ONCE: usize = 1000;

const UNKNOWABLE: &str = "\
A shadow cannot know:
  - scripts, environments, refused submissions, and who changed a job
  - a job's steps, until the job has ended
  - holds, updates, suspensions and outages that came and went between two looks
  - which CPUs and GPUs a job has, its licences and other GRES, and the network's topology
  - usage from before the log began, so fair share starts from zero
Pending reasons, priorities and forecasts in its log are Muster's own, and not Slurm's.";

#[derive(Args)]
#[command(after_help = UNKNOWABLE)]
pub struct ShadowArgs {
    /// The folder for the log, which `--from` then names. A log that is there is continued
    folder: PathBuf,
    /// Begin a new log at this time, with the past jobs that sacct has [default: now]
    #[arg(long, short = 'S', value_name = "TIME")]
    since: Option<String>,
    /// The seconds between two looks at Slurm
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86_400))]
    interval: u64,
    /// Look once, and exit
    #[arg(long)]
    once: bool,
    /// The folder with Slurm's commands [default: found by PATH]
    #[arg(long, value_name = "FOLDER")]
    slurm: Option<PathBuf>,
    /// For recorded output: the seconds since 1970 at which it was printed
    #[arg(long, hide = true, requires = "once")]
    recorded_at: Option<u32>,
}

/// Why a look did not bring the log up to date.
enum LookError {
    /// The log is sound, and a later look may succeed.
    Slurm(anyhow::Error),
    Fatal(anyhow::Error),
}

impl From<anyhow::Error> for LookError {
    fn from(error: anyhow::Error) -> Self {
        Self::Fatal(error)
    }
}

/// What Slurm's commands printed of the things that seldom change.
struct SiteTables {
    config: String,
    partitions: String,
    reservations: String,
    accounts: AccountTables,
}

struct Shadow {
    slurm: SlurmCommands,
    log: ShadowLog,
    /// Where a new log begins.
    since: Time,
    site_read: Option<Instant>,
    /// Since when `sacct` has lacked records that are overdue.
    lagging: Option<Instant>,
}

impl ShadowArgs {
    pub fn run(self) -> Result<()> {
        let clock = || match self.recorded_at {
            Some(seconds) => Ok(Time(i64::from(seconds) * 1000)),
            None => SystemTime::UNIX_EPOCH.elapsed().map(|it| Time(it.as_secs() as i64 * 1000)),
        };
        let parse = |text: &str| moment::parse(text, &jiff::ZonedDateTime::now(), Direction::Past);
        let since =
            self.since.as_deref().map(parse).transpose().context("--since is not a time")?;
        let since = since.unwrap_or(clock()?);
        ensure!(since <= clock()?, "--since is in the future");
        let slurm = SlurmCommands { folder: self.slurm.clone() };
        let log = ShadowLog::open(&self.folder)?;
        let mut shadow = Shadow { slurm, log, since, site_read: None, lagging: None };
        let interval = Duration::from_secs(self.interval);
        let mut failures = 0;
        let mut has_spoken = false;
        loop {
            let began = Instant::now();
            let is_new = shadow.log.state.founded().is_none();
            match shadow.look(clock()?) {
                Ok(()) => {
                    if is_new {
                        print(format!("{UNKNOWABLE}\n"))?;
                    }
                    if !has_spoken || failures > 0 {
                        print(shadow.summary())?;
                    }
                    (has_spoken, failures) = (true, 0);
                }
                // A first look that fails is more likely a wrong folder or host than an outage.
                Err(LookError::Slurm(cause)) if !self.once && !is_new => {
                    console::notice("muster", format_args!("warning: {cause:#}; trying again"));
                    failures += 1;
                }
                Err(LookError::Slurm(cause) | LookError::Fatal(cause)) => return Err(cause),
            }
            if self.once {
                return Ok(());
            }
            let rest = (began.elapsed() * REST_FACTOR).max(interval * (1 << failures.min(4)));
            std::thread::sleep(rest.min(LONGEST_REST).max(interval));
        }
    }
}

impl Shadow {
    fn look(&mut self, now: Time) -> Result<(), LookError> {
        // The queue is read first, so that a job which leaves it meanwhile is in `sacct`.
        let queue = self.slurm.queue().map_err(LookError::Slurm)?;
        let nodes = self.slurm.records("node").map_err(LookError::Slurm)?;
        let is_due = self.site_read.is_none_or(|read| read.elapsed() >= SITE_PERIOD);
        let mut site = is_due.then(|| self.read_site()).transpose().map_err(LookError::Slurm)?;
        let queued = sighting::of_queue(&mut self.log, &queue)?;
        let mut from = self.log.state.founded().map_or(self.since, |_| self.log.state.now());
        loop {
            let is_present = now.since(from) <= WINDOW + WINDOW / 24;
            let (seen, until) = match is_present {
                true => self.see_present(from, now, &queued)?,
                false => {
                    let query = AccountingQuery::AliveBetween(from - OVERLAP, from + WINDOW);
                    let accounted = self.accounted(query)?;
                    (SightingsByJob::new(&self.log, &accounted, &queued), from + WINDOW)
                }
            };
            let submissions = seen.0.values().flatten().map(Sighting::submitted);
            self.log.found(submissions.fold(from.min(until), Time::min))?;
            if let Some(site) = site.take() {
                self.follow_site(&site, &nodes)?;
            }
            let outages = site::follow_nodes(&mut self.log, &nodes)?;
            let mut follower = JobFollower::new(&mut self.log, &seen);
            follower.catch_up(until, outages, is_present)?;
            if is_present {
                follower.compare()?;
                return Ok(self.log.commit()?);
            }
            self.log.commit()?;
            from = until;
        }
    }

    fn read_site(&self) -> Result<SiteTables> {
        let slurm = &self.slurm;
        let config = slurm.config()?;
        let associations = slurm.associations(site::setting(&config, "ClusterName"))?;
        Ok(SiteTables {
            config,
            partitions: slurm.records("partition")?,
            reservations: slurm.records("reservation")?,
            accounts: AccountTables { qos: slurm.qos()?, users: slurm.users()?, associations },
        })
    }

    fn follow_site(&mut self, tables: &SiteTables, nodes: &str) -> Result<()> {
        let log = &mut self.log;
        let name = site::setting(&tables.config, "ClusterName");
        let known = &log.state.config().cluster_name;
        ensure!(
            known.is_empty() || known.eq_ignore_ascii_case(name),
            "this log follows the cluster {known}, and Slurm's commands ask {name:?}"
        );
        let private = site::setting(&tables.config, "PrivateData");
        if !["", "none"].contains(&private) {
            log.warn(format!(
                "Slurm has PrivateData={private}, so only an operator sees everything"
            ));
        }
        site::configure(log, &tables.config, nodes, &tables.partitions)?;
        accounts::follow_accounts(log, &tables.accounts)?;
        site::follow_reservations(log, &tables.reservations)?;
        self.site_read = Some(Instant::now());
        Ok(())
    }

    fn accounted(&mut self, query: AccountingQuery) -> Result<Vec<Sighting>, LookError> {
        let table = self.slurm.accounting(query).map_err(LookError::Slurm)?;
        let read = sighting::of_accounting(&mut self.log, &table);
        read.context("sacct printed no table").map_err(LookError::Slurm)
    }

    /// Returns the sightings since `from`, and the time up to which they are complete.
    fn see_present(
        &mut self,
        from: Time,
        now: Time,
        queued: &[Sighting],
    ) -> Result<(SightingsByJob, Time), LookError> {
        const SECOND: Duration = Duration::from_secs(1);
        let see = |log: &ShadowLog, accounted: &[Sighting]| {
            let mut seen = SightingsByJob::new(log, accounted, queued);
            seen.add_unrecorded_ends(log);
            seen
        };
        let mut accounted =
            self.accounted(AccountingQuery::EndedBetween(from.min(now) - OVERLAP, now))?;
        let mut seen = see(&self.log, &accounted);
        // A period leaves out the jobs that never became eligible.
        let missing = Vec::from_iter(seen.unaccounted().into_iter().map(|(id, _)| id));
        for ids in missing.chunks(IDS_AT_ONCE) {
            accounted.extend(self.accounted(AccountingQuery::Named(ids))?);
        }
        if !missing.is_empty() {
            seen = see(&self.log, &accounted);
        }
        let (overdue, recent): (Vec<_>, Vec<_>) =
            seen.unaccounted().into_iter().partition(|(_, end)| now.since(*end) > USUAL_LAG);
        match overdue.first() {
            None => self.lagging = None,
            // After an outage of slurmdbd, the records of jobs that neither command shows are late too.
            Some((id, _)) if self.lagging.get_or_insert_with(Instant::now).elapsed() < PATIENCE => {
                let cause = anyhow!("job {id} has ended, and sacct has no record of that yet");
                return Err(LookError::Slurm(cause));
            }
            Some(_) => {}
        }
        // More may yet happen within the present second.
        let until = recent.into_iter().map(|(_, end)| end).fold(now, Time::min) - SECOND;
        Ok((seen, until))
    }

    fn summary(&self) -> String {
        let state = &self.log.state;
        let running = state.jobs(..).filter(|job| !job.is_pending()).count() as u64;
        format!(
            "The log has {} up to {}. Jobs: {} pending, {running} running, {} ended.\n",
            state.config().cluster_name,
            moment::format(state.now(), &TimeZone::system()),
            state.task_count() - running,
            state.endings(),
        )
    }
}
