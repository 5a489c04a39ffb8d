//! `scancel`: ends jobs, or signals them.

mod dry_run;
mod options;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::command::Action;
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::{Cancel, JobFilter, JobRefusal, JobView, QueueQuery, Refusal, Signal};
use muster_slurm::limits::JOBS_PER_COMMAND;
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::syntax::signal::KILL;

pub use self::options::command;
use crate::queries;
use crate::views::states::LIVE;
use crate::views::step::SlurmStepId;
use crate::views::target;
use crate::views::target::JobSelector;

const NAME: &str = "scancel";
/// Slurm exits with the low byte of its error number.
const ACCESS_DENIED: u8 = 210;
const NO_SUCH_STEP: u8 = 225;

#[derive(Debug, Default)]
pub struct ScancelSettings {
    /// The filter from the options, without job ids.
    filter: JobFilter,
    jobs: Vec<JobSelector>,
    steps: Vec<JobSelector>,
    clusters: Vec<String>,
    signal: Option<u32>,
    batch: bool,
    cron: bool,
    dry_run: bool,
    full: bool,
    interactive: bool,
    quiet: bool,
    verbose: bool,
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, ScancelSettings::parse(&args).and_then(|settings| settings.run()))
}

impl ScancelSettings {
    fn parse(args: &[OsString]) -> Result<Self, Exit> {
        let mut settings = Self::default();
        let targets = options::targets(&command().parse(&mut settings, args)?)?;
        (settings.steps, settings.jobs) = targets.into_iter().partition(|it| it.step.is_some());
        if settings.jobs.is_empty() && settings.steps.is_empty() && !settings.has_filter() {
            return Err(Exit::error("No job identification provided"));
        }
        Ok(settings)
    }

    fn has_filter(&self) -> bool {
        self.filter != JobFilter::default()
    }

    fn names_only_steps(&self) -> bool {
        self.jobs.is_empty() && !self.steps.is_empty()
    }

    /// The signal to send, or `None` to cancel the jobs. SIGKILL also cancels, unless it is for the
    /// script alone.
    fn signal(&self) -> Option<Signal> {
        let scope = match self {
            Self { full: true, .. } => Scope::Everything,
            Self { batch: true, .. } => Scope::Script,
            _ => Scope::Steps,
        };
        let number = self.signal.filter(|&number| number != KILL || scope == Scope::Script)?;
        Some(Signal { number, scope: scope.into() })
    }

    /// Gives a filter for each batch of ids, or the options' filter alone if no id was given.
    fn filters(&self) -> Vec<JobFilter> {
        if self.jobs.is_empty() { vec![self.filter.clone()] } else { self.filters_for(&self.jobs) }
    }

    fn filters_for(&self, jobs: &[JobSelector]) -> Vec<JobFilter> {
        jobs.chunks(JOBS_PER_COMMAND)
            .map(|jobs| target::narrow(self.filter.clone(), jobs))
            .collect()
    }

    fn run(&self) -> Result<(), Exit> {
        let mut client = BlockingClient::connect()?;
        if !self.clusters.is_empty() {
            queries::check_clusters(
                &self.clusters,
                &client.read(queries::name_query())?.cluster_name,
            )?;
        }
        if self.dry_run {
            return self.rehearse(&mut client);
        }
        let mut exit = Exit::silent(0);
        client.begin_command()?;
        for step in &self.steps {
            exit = self.cancel_step(&mut client, step, exit)?;
        }
        let refusals = if self.names_only_steps() {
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
        client: &mut BlockingClient,
        filters: Vec<JobFilter>,
    ) -> Result<Vec<JobRefusal>, Exit> {
        let mut refusals = Vec::new();
        for filter in filters {
            refusals.extend(send(client, self.request(filter))?);
        }
        Ok(refusals)
    }

    fn request(&self, filter: JobFilter) -> Cancel {
        Cancel { filter: Some(filter), signal: self.signal(), cron: self.cron, ..Cancel::default() }
    }

    /// Cancels or signals one step, and adds any error to `exit`.
    fn cancel_step(
        &self,
        client: &mut BlockingClient,
        step: &JobSelector,
        exit: Exit,
    ) -> Result<Exit, Exit> {
        let verb = if self.signal.is_some() { "Signal" } else { "Cancel" };
        if self.interactive && !ask(&format!("{verb} step_id={step}"))? {
            return Ok(exit);
        } else if self.verbose {
            let action =
                self.signal.map_or("Terminating".into(), |number| format!("Signal {number} to"));
            console::notice(NAME, format_args!("{action} step {step}"));
        }
        let refusal = match self.step_request(client, step)? {
            Some(cancel) => send(client, cancel)?.pop().map(|it| it.code()),
            None => Some(Code::InvalidJobId),
        };
        Ok(self.report_step(exit, step, refusal))
    }

    /// Ending a job's script ends the job. Gives `None` for the script of a job that has none.
    fn step_request(
        &self,
        client: &mut BlockingClient,
        step: &JobSelector,
    ) -> Result<Option<Cancel>, Exit> {
        let (scope, number) = match step.step {
            Some(SlurmStepId::Numbered(number)) => (Scope::Steps, Some(number)),
            _ => (Scope::Script, None),
        };
        let signal = self.signal.map(|number| Signal { number, scope: scope.into() });
        let filter = target::narrow(self.filter.clone(), [step]);
        let is_allocation =
            |job: &JobView| job.spec.as_ref().is_some_and(|it| it.kind() != Kind::Batch);
        if number.is_none() && live_jobs(client, vec![filter.clone()])?.iter().any(is_allocation) {
            return Ok(None);
        }
        Ok(Some(Cancel { filter: Some(filter), signal, step: number, ..Cancel::default() }))
    }

    /// Adds the refusal of a step, if there is one, to `exit`.
    fn report_step(&self, exit: Exit, step: &JobSelector, refusal: Option<Code>) -> Exit {
        let (code, status) = match refusal {
            None | Some(Code::AlreadyEnded) => return exit,
            Some(Code::InvalidJobId) if self.quiet => return exit,
            Some(code @ Code::InvalidJobId) => (code, NO_SUCH_STEP),
            Some(code @ Code::AccessDenied) => (code, ACCESS_DENIED),
            Some(code) => (code, 1),
        };
        let status = status.max(exit.status);
        let cause = refusal::message(code);
        exit.and_error(format_args!("Kill job error on job step id {step}: {cause}"))
            .with_status(status)
    }

    /// Lists the jobs before cancelling them, so that each can be confirmed or reported.
    fn cancel_one_by_one(&self, client: &mut BlockingClient) -> Result<Vec<JobRefusal>, Exit> {
        let jobs = live_jobs(client, self.filters())?;
        if jobs.is_empty() && self.verbose && self.has_filter() {
            console::notice(NAME, "error: No active jobs match ALL job filters");
        }
        // Jobs that were named but not listed are sent too, so that the cluster says why they
        // cannot be cancelled.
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
                sent.push(JobSelector::of(job));
            }
        }
        let mut refusals = self.cancel(client, self.filters_for(&sent))?;
        let refused = BTreeSet::from_iter(
            refusals.iter().map(|refusal| JobSelector::refused(refusal).to_string()),
        );
        let action = self
            .signal()
            .map_or("Terminating".into(), |signal| format!("Signal {} to", signal.number));
        for job in sent[unlisted..].iter().filter(|_| self.verbose).map(JobSelector::to_string) {
            if !refused.contains(&job) {
                console::notice(NAME, format_args!("{action} job {job}"));
            }
        }
        // A refusal for a job that only matched a filter is not reported, just as without
        // `--interactive` or `--verbose`.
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
            JobSelector::of(job),
            spec.name.escape_debug()
        ))
    }

    /// Adds a refusal to `exit`. A job that is already gone is a failure only where Slurm makes it
    /// one.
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
            JobSelector::refused(refusal)
        ))
        .with_status(status)
    }
}

fn live_jobs(client: &mut BlockingClient, filters: Vec<JobFilter>) -> Result<Vec<JobView>, Exit> {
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

fn send(client: &mut BlockingClient, cancel: Cancel) -> Result<Vec<JobRefusal>, Exit> {
    let changed = client.change_jobs(|after| Action::Cancel(Cancel { after, ..cancel.clone() }))?;
    Ok(changed.map_err(|refusal| refused(&refusal))?.refusals)
}

/// Asks a question until it is answered. The end of the input counts as no.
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
