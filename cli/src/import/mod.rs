//! `muster import`: reads Slurm's past jobs from the output of `sacct`, and its accounts' usage from
//! `sshare` and `scontrol`.
//!
//! A file of jobs is sent twice. The first time the cluster only checks it, so a file with a bad row
//! imports nothing.

pub mod balances;
mod heading;
mod job;
mod lines;
mod rows;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{BufReader, Seek};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use muster_audit::TerminalProgress;
use muster_client::BlockingClient;
use muster_proto::v1::command::Action;
use muster_proto::v1::{self, Imported, ImportedJob, reply};
use muster_slurm::syntax::moment::Direction;
use muster_slurm::syntax::{counted, moment};
use muster_slurm::units::Time;
use prost::Message;

pub use self::job::SacctJobs;
pub(crate) use self::job::{UidsByName, ending, without_end};
use self::lines::LineReader;
pub(crate) use self::rows::SacctRow;
pub use self::rows::{KnownWorkDirs, SacctRows};
use crate::output::print;
use crate::request::execute;

/// The most that one command carries, unless a single job is larger.
const BYTES_AT_ONCE: usize = 1 << 20;
const JOBS_AT_ONCE: usize = 1024;

const HOW: &str = "Load the accounts and add the QOS here first. Then make two files with Slurm's commands, \
in this order, and import both:

  SLURM_TIME_FORMAT=%s sacct -aDp --noconvert --delimiter=\"<$$>\" -S 2000-01-01 -o JobID,JobIDRaw,\\
User,UID,Group,GID,Account,Partition,QOS,Priority,State,ExitCode,Submit,Eligible,Start,End,\\
Suspended,Timelimit,NodeList,AllocTRES,ReqTRES,NTasks,UserCPU,SystemCPU,MaxRSS,MaxRSSNode,\\
MaxRSSTask,AveRSS,Reservation,WCKey,Constraints,Comment,WorkDir,JobName >jobs

  (date +%s; sshare -aP -o Account,User,Partition,RawUsage,GrpTRESRaw
   scontrol -o show assoc_mgr flags=assoc,qos) >balances

The balances take the place of what the jobs add up to, so nothing is counted twice.";

#[derive(Args)]
#[command(after_help = HOW)]
pub struct ImportArgs {
    /// Jobs, as `sacct --parsable` printed them with their heading, or balances
    file: PathBuf,
    /// Only check it, and say what would be imported
    #[arg(long)]
    dry_run: bool,
    /// When Slurm last reset its usage. What jobs used before is in reports, and not in fair share or budgets
    #[arg(long, value_name = "TIME")]
    usage_since: Option<String>,
}

/// The counts that are reported after a file of jobs.
#[derive(Default)]
struct ImportSummary {
    counts: Imported,
    unended: u64,
    without_all_steps: u64,
}

impl ImportArgs {
    pub fn run(self) -> Result<()> {
        let name = self.file.display();
        let file = File::open(&self.file).with_context(|| format!("cannot read {name}"))?;
        let input = start(&file)
            .with_context(|| format!("{name} is read twice, so it must be a plain file"))?;
        let first = LineReader::new(input).next().with_context(|| self.nothing())?;
        match first.is_some_and(|line| balances::begins(&line.text)) {
            true => print(self.balances(&file).with_context(|| self.nothing())?),
            false => print(self.jobs(&file)?),
        }
    }

    fn nothing(&self) -> String {
        format!("nothing was imported from {}", self.file.display())
    }

    fn verb(&self) -> &'static str {
        if self.dry_run { "Would import" } else { "Imported" }
    }

    fn balances(&self, file: &File) -> Result<String> {
        ensure!(self.usage_since.is_none(), "--usage-since is for jobs, and it has balances");
        let written = Timestamp::try_from(file.metadata()?.modified()?)?;
        let balances = balances::read(start(file)?, written.as_millisecond())?;
        let taken = moment::format(Time(balances.taken_ms), &TimeZone::system());
        let request =
            v1::Import { balances: Some(balances), only_check: self.dry_run, ..Default::default() };
        let counts = send(&mut BlockingClient::connect()?, request)?;
        ensure!(counts != Imported::default(), "the leader's release cannot import balances");
        let Imported { added, known, without_association, without_qos, .. } = counts;
        let mut report = format!(
            "{} {} as of {taken}, and found {known} here that are as new.\n",
            self.verb(),
            counted(added.into(), "balance"),
        );
        if without_association > 0 {
            let what = counted(without_association.into(), "association");
            report +=
                &format!("The usage of {what} not found here stays with the account above.\n");
        }
        if without_qos > 0 {
            report += &format!("Left out {without_qos} QOS not found here.\n");
        }
        Ok(report)
    }

    fn jobs(&self, file: &File) -> Result<String> {
        let now = jiff::ZonedDateTime::now();
        let since =
            self.usage_since.as_deref().map(|text| moment::parse(text, &now, Direction::Past));
        let since = since.transpose().context("--usage-since is not a time")?;
        let request =
            v1::Import { usage_since_ms: since.map_or(0, |time| time.0), ..Default::default() };
        let mut client = BlockingClient::connect()?;
        let directories = KnownWorkDirs::of(|| start(file)).with_context(|| self.nothing())?;
        let mut pass = |only_check| {
            let rows = SacctRows::new(start(file)?, TimeZone::system(), &directories)?;
            let request = v1::Import { only_check, ..request.clone() };
            pass(&mut client, SacctJobs::new(rows)?, file.metadata()?.len(), &request)
        };
        let mut summary = pass(true).with_context(|| self.nothing())?;
        if !self.dry_run {
            summary = pass(false).context("it broke off; import it again")?;
        }
        Ok(summary.report(self.verb()))
    }
}

impl ImportSummary {
    fn add(&mut self, more: Imported) {
        self.counts.added += more.added;
        self.counts.known += more.known;
        self.counts.without_association += more.without_association;
        self.counts.without_qos += more.without_qos;
        self.counts.roughly_billed += more.roughly_billed;
        self.counts.counted_already += more.counted_already;
        self.counts.in_closed_period += more.in_closed_period;
    }

    fn report(&self, verb: &str) -> String {
        let Imported { added, known, .. } = self.counts;
        let mut report =
            format!("{verb} {}, and found {known} here already.\n", counted(added.into(), "job"));
        #[rustfmt::skip]
        let notes = [
            (self.unended, "Left out", " that had not ended. Import again later."),
            (self.without_all_steps, "Left out the last steps of", " that had too many."),
            (self.counts.without_association.into(), "No fair share counts", ", for want of an account here."),
            (self.counts.without_qos.into(), "No UsageFactor applies to", ", for want of the QOS here."),
            (self.counts.roughly_billed.into(), "Only the whole part of the bill is known for", ", since TRESBillingWeights here give another."),
            (self.counts.counted_already.into(), "A reset or a balance covers all or part of the usage of", "."),
            (self.counts.in_closed_period.into(), "Closed periods stay as they are. The open period has a correction for", "."),
        ];
        for (count, before, after) in notes.into_iter().filter(|(count, ..)| *count > 0) {
            report += &format!("{before} {}{after}\n", counted(count, "job"));
        }
        report
    }
}

fn start(mut file: &File) -> Result<BufReader<&File>> {
    file.rewind()?;
    Ok(BufReader::new(file))
}

fn send(client: &mut BlockingClient, request: v1::Import) -> Result<Imported> {
    match execute(client, Action::Import(request))? {
        reply::Result::Imported(counts) => Ok(counts),
        _ => bail!(muster_client::Error::UnexpectedReply),
    }
}

/// Sends all the jobs of a file of `size` bytes, in commands like `request`.
fn pass(
    client: &mut BlockingClient,
    mut jobs: SacctJobs<'_, BufReader<&File>>,
    size: u64,
    request: &v1::Import,
) -> Result<ImportSummary> {
    let mut summary = ImportSummary::default();
    let mut bar = TerminalProgress::new(if request.only_check { "checking" } else { "importing" });
    loop {
        let mut some = Vec::<(u64, ImportedJob)>::new();
        let mut bytes = 0;
        while bytes < BYTES_AT_ONCE
            && some.len() < JOBS_AT_ONCE
            && let Some((line, job)) = jobs.read_next()?
        {
            bytes += job.encoded_len();
            some.push((line, job));
        }
        let (lines, some): (Vec<_>, Vec<_>) = some.into_iter().unzip();
        let ids = Vec::from_iter(some.iter().map(|job| job.attempt.unwrap_or_default().job));
        match send(client, v1::Import { jobs: some, last_job: jobs.last_id, ..request.clone() }) {
            Ok(counts) => summary.add(counts),
            Err(error) => {
                let words = error.to_string();
                match ids.iter().position(|id| words.contains(&format!("job {id} "))) {
                    Some(nth) => bail!("line {}: {words}", lines[nth]),
                    None => return Err(error),
                }
            }
        }
        bar.set((jobs.bytes_read(), size));
        if ids.is_empty() {
            summary.unended = jobs.unended;
            summary.without_all_steps = jobs.without_all_steps;
            return Ok(summary);
        }
    }
}
