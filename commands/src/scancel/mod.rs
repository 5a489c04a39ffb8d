//! `scancel`: ends jobs, or signals them.

mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{Client, console};
use muster_proto::v1::command::Action;
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::{Cancel, JobFilter, JobRefusal, JobView, QueueQuery, Refusal, Signal};
use muster_slurm::limits::JOBS_PER_COMMAND;
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::syntax::signal::KILL;

pub use self::table::command;
use crate::views;
use crate::views::states::LIVE;
use crate::views::step::StepKey;
use crate::views::target::{self, Target};

const NAME: &str = "scancel";
/// Slurm exits with the low byte of its error number.
const ACCESS_DENIED: u8 = 210;
const NO_SUCH_STEP: u8 = 225;

#[derive(Debug, Default)]
pub struct Settings {
    /// Without ids.
    filter: JobFilter,
    jobs: Vec<Target>,
    steps: Vec<Target>,
    clusters: Vec<String>,
    signal: Option<u32>,
    batch: bool,
    full: bool,
    interactive: bool,
    quiet: bool,
    verbose: bool,
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, Settings::parse(&args).and_then(|settings| settings.run()))
}

impl Settings {
    fn parse(args: &[OsString]) -> Result<Self, Exit> {
        let mut settings = Self::default();
        let targets = table::targets(&command().parse(&mut settings, args)?)?;
        (settings.steps, settings.jobs) = targets.into_iter().partition(|it| it.step.is_some());
        if settings.jobs.is_empty() && settings.steps.is_empty() && !settings.has_filter() {
            return Err(Exit::error("No job identification provided"));
        }
        Ok(settings)
    }

    fn has_filter(&self) -> bool {
        self.filter != JobFilter::default()
    }

    /// `None` ends the jobs, which is also what SIGKILL does unless it is for the script alone.
    fn signal(&self) -> Option<Signal> {
        let scope = match self {
            Self { full: true, .. } => Scope::Everything,
            Self { batch: true, .. } => Scope::Script,
            _ => Scope::Steps,
        };
        let number = self.signal.filter(|&number| number != KILL || scope == Scope::Script)?;
        Some(Signal { number, scope: scope.into() })
    }

    /// A filter for each batch of ids, or the one without ids.
    fn filters(&self) -> Vec<JobFilter> {
        if self.jobs.is_empty() { vec![self.filter.clone()] } else { self.filters_for(&self.jobs) }
    }

    fn filters_for(&self, jobs: &[Target]) -> Vec<JobFilter> {
        jobs.chunks(JOBS_PER_COMMAND)
            .map(|jobs| target::narrow(self.filter.clone(), jobs))
            .collect()
    }

    fn run(&self) -> Result<(), Exit> {
        let mut client = Client::connect()?;
        if !self.clusters.is_empty() {
            views::check_clusters(&self.clusters, &client.read(views::name_query())?.cluster_name)?;
        }
        let mut exit = Exit::silent(0);
        for step in &self.steps {
            exit = self.cancel_step(&mut client, step, exit)?;
        }
        let refusals = if self.jobs.is_empty() && !self.steps.is_empty() {
            Vec::new()
        } else if self.interactive || self.verbose {
            self.cancel_one_by_one(&mut client)?
        } else {
            self.cancel(&mut client, self.filters())?
        };
        Err(refusals.iter().fold(exit, |exit, refusal| self.report(exit, refusal)))
    }

    fn cancel(
        &self,
        client: &mut Client,
        filters: Vec<JobFilter>,
    ) -> Result<Vec<JobRefusal>, Exit> {
        let mut refusals = Vec::new();
        for filter in filters {
            let cancel =
                Cancel { filter: Some(filter), signal: self.signal(), ..Cancel::default() };
            refusals.extend(send(client, cancel)?);
        }
        Ok(refusals)
    }

    /// Adds to `exit` what went wrong. Ending a job's script ends the job.
    fn cancel_step(&self, client: &mut Client, step: &Target, exit: Exit) -> Result<Exit, Exit> {
        let (scope, number) = match step.step {
            Some(StepKey::Numbered(number)) => (Scope::Steps, Some(number)),
            _ => (Scope::Script, None),
        };
        let signal = self.signal.map(|number| Signal { number, scope: scope.into() });
        let verb = if signal.is_some() { "Signal" } else { "Cancel" };
        if self.interactive && !ask(&format!("{verb} step_id={step}"))? {
            return Ok(exit);
        } else if self.verbose {
            let deed = signal.map_or("Terminating".into(), |it| format!("Signal {} to", it.number));
            console::notice(NAME, format_args!("{deed} step {step}"));
        }
        let filter = target::narrow(self.filter.clone(), [step]);
        let is_allocation =
            |job: &JobView| job.spec.as_ref().is_some_and(|it| it.kind() != Kind::Batch);
        let refusal = if number.is_none()
            && live_jobs(client, vec![filter.clone()])?.iter().any(is_allocation)
        {
            Some(Code::InvalidJobId)
        } else {
            send(client, Cancel { filter: Some(filter), signal, after: 0, step: number })?
                .pop()
                .map(|it| it.code())
        };
        let (code, status) = match refusal {
            None | Some(Code::AlreadyEnded) => return Ok(exit),
            Some(Code::InvalidJobId) if self.quiet => return Ok(exit),
            Some(code @ Code::InvalidJobId) => (code, NO_SUCH_STEP),
            Some(code @ Code::AccessDenied) => (code, ACCESS_DENIED),
            Some(code) => (code, 1),
        };
        let (status, cause) = (status.max(exit.status), refusal::message(code));
        Ok(exit
            .and_error(format_args!("Kill job error on job step id {step}: {cause}"))
            .with_status(status))
    }

    /// Lists the jobs first, so as to ask about each or to name it.
    fn cancel_one_by_one(&self, client: &mut Client) -> Result<Vec<JobRefusal>, Exit> {
        let jobs = live_jobs(client, self.filters())?;
        if jobs.is_empty() && self.verbose && self.has_filter() {
            console::notice(NAME, "error: No active jobs match ALL job filters");
        }
        // Those that were named and not listed are sent too, to learn what is wrong with them.
        let by_id = |job: &JobView| job.tasks.as_ref().map_or(job.id, |tasks| tasks.array);
        let listed = BTreeSet::from_iter(jobs.iter().flat_map(|job| [job.id, by_id(job)]));
        let mut sent = self.jobs.clone();
        sent.retain(|named| match named.tasks {
            None => !listed.contains(&named.job),
            Some(_) => !jobs.iter().any(|job| named.names(job)),
        });
        let unlisted = sent.len();
        for job in &jobs {
            if !self.interactive || self.confirm(job)? {
                sent.push(Target::of(job));
            }
        }
        let mut refusals = self.cancel(client, self.filters_for(&sent))?;
        let refused =
            BTreeSet::from_iter(refusals.iter().map(|it| Target::refused(it).to_string()));
        let deed =
            self.signal().map_or("Terminating".into(), |it| format!("Signal {} to", it.number));
        for job in sent[unlisted..].iter().filter(|_| self.verbose).map(Target::to_string) {
            if !refused.contains(&job) {
                console::notice(NAME, format_args!("{deed} job {job}"));
            }
        }
        // A job that merely matched a filter is left alone in silence, as it is without the listing.
        refusals.retain(|_| !self.jobs.is_empty());
        Ok(refusals)
    }

    fn confirm(&self, job: &JobView) -> Result<bool, Exit> {
        let verb = if self.signal().is_some() { "Signal" } else { "Cancel" };
        let spec = job.spec.clone().unwrap_or_default();
        let partition = job
            .allocation
            .as_ref()
            .map_or(spec.partitions.join(","), |given| given.partition.clone());
        ask(&format!(
            "{verb} job_id={} name={} partition={partition}",
            Target::of(job),
            spec.name.escape_debug()
        ))
    }

    /// A job that is gone needs no cancelling, so that is a failure only where Slurm makes it one.
    fn report(&self, exit: Exit, refusal: &JobRefusal) -> Exit {
        let (code, status) = match refusal.code() {
            Code::InvalidJobId | Code::AlreadyEnded if self.quiet => return exit,
            Code::InvalidJobId | Code::AlreadyEnded if self.signal.is_some() => {
                (Code::InvalidJobId, 1)
            }
            Code::InvalidJobId if self.has_filter() => (Code::InvalidJobId, 1),
            Code::InvalidJobId | Code::AlreadyEnded if !self.verbose => return exit,
            code @ (Code::InvalidJobId | Code::AlreadyEnded) => (code, 0),
            Code::AccessDenied => (Code::AccessDenied, ACCESS_DENIED),
            code => (code, 1),
        };
        let status = status.max(exit.status);
        let message = refusal::message(code);
        exit.and_error(format_args!(
            "Kill job error on job id {}: {message}",
            Target::refused(refusal)
        ))
        .with_status(status)
    }
}

fn live_jobs(client: &mut Client, filters: Vec<JobFilter>) -> Result<Vec<JobView>, Exit> {
    let mut jobs = Vec::new();
    for filter in filters {
        let answer = client
            .read(Subject::Queue(QueueQuery { filter: Some(filter), ..QueueQuery::default() }))?;
        if let Some(refusal) = answer.refused.filter(|refusal| refusal.code() != Code::InvalidJobId)
        {
            return Err(refused(&refusal));
        }
        jobs.extend(answer.jobs);
    }
    jobs.retain(|job| LIVE.contains(&job.state()));
    Ok(jobs)
}

fn send(client: &mut Client, cancel: Cancel) -> Result<Vec<JobRefusal>, Exit> {
    let changed = client.change_jobs(|after| Action::Cancel(Cancel { after, ..cancel.clone() }))?;
    Ok(changed.map_err(|refusal| refused(&refusal))?.refusals)
}

/// The end of the input is a no.
fn ask(question: &str) -> Result<bool, Exit> {
    loop {
        console::print(format!("{question} [y/n]? "))?;
        let mut line = String::new();
        io::stdin()
            .read_line(&mut line)
            .map_err(|error| Exit::error(format_args!("cannot read the answer: {error}")))?;
        match line.as_bytes() {
            [b'y' | b'Y', ..] => return Ok(true),
            [b'n' | b'N', ..] | [] => return Ok(false),
            _ => {}
        }
    }
}

fn refused(refusal: &Refusal) -> Exit {
    refusal
        .detail
        .lines()
        .fold(Exit::silent(1), Exit::and_error)
        .and_error(refusal::message(refusal.code()))
}
