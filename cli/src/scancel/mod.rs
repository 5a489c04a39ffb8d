//! `scancel`: ends jobs, or signals them.

mod table;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use muster_core::limits::JOBS_PER_COMMAND;
use muster_core::refusal::{self, Code};
use muster_core::syntax::signal::KILL;
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::{
    Cancel, JobFilter, JobRefusal, JobState, JobView, QueueQuery, Refusal, Signal, command, reply,
};

pub use self::table::command;
use crate::client::{self, Client};
use crate::console::{self, Exit};
use crate::views::step::{StepKey, Target};

const NAME: &str = "scancel";
/// Slurm exits with the low byte of its error number.
const ACCESS_DENIED: u8 = 210;
const NO_SUCH_STEP: u8 = 225;

#[derive(Debug, Default)]
pub struct Settings {
    /// Without ids.
    filter: JobFilter,
    ids: Vec<u64>,
    steps: Vec<(u64, StepKey)>,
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
        for Target { job, step, .. } in table::targets(&command().parse(&mut settings, args)?)? {
            match step {
                Some(step) => settings.steps.push((job, step)),
                None => settings.ids.push(job),
            }
        }
        if settings.ids.is_empty() && settings.steps.is_empty() && !settings.has_filter() {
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
        if self.ids.is_empty() { vec![self.filter.clone()] } else { self.filters_for(&self.ids) }
    }

    fn filters_for(&self, ids: &[u64]) -> Vec<JobFilter> {
        ids.chunks(JOBS_PER_COMMAND)
            .map(|ids| JobFilter { ids: ids.into(), ..self.filter.clone() })
            .collect()
    }

    fn run(&self) -> Result<(), Exit> {
        let mut client = Client::connect()?;
        let mut exit = Exit::silent(0);
        for &(job, step) in &self.steps {
            exit = self.cancel_step(&mut client, job, step, exit)?;
        }
        let refusals = if self.ids.is_empty() && !self.steps.is_empty() {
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
    fn cancel_step(
        &self,
        client: &mut Client,
        job: u64,
        step: StepKey,
        exit: Exit,
    ) -> Result<Exit, Exit> {
        let (scope, number) = match step {
            StepKey::Numbered(number) => (Scope::Steps, Some(number)),
            _ => (Scope::Script, None),
        };
        let signal = self.signal.map(|number| Signal { number, scope: scope.into() });
        let verb = if signal.is_some() { "Signal" } else { "Cancel" };
        if self.interactive && !ask(&format!("{verb} step_id={job}.{step}"))? {
            return Ok(exit);
        } else if self.verbose {
            let deed = signal.map_or("Terminating".into(), |it| format!("Signal {} to", it.number));
            console::notice(NAME, format_args!("{deed} step {job}.{step}"));
        }
        let filter = self.filters_for(&[job]).pop();
        let is_allocation =
            |job: &JobView| job.spec.as_ref().is_some_and(|it| it.kind() != Kind::Batch);
        let refusal = if number.is_none()
            && live_jobs(client, self.filters_for(&[job]))?.iter().any(is_allocation)
        {
            Some(Code::InvalidJobId)
        } else {
            send(client, Cancel { filter, signal, after: 0, step: number })?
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
            .and_error(format_args!("Kill job error on job step id {job}.{step}: {cause}"))
            .with_status(status))
    }

    /// Lists the jobs first, so as to ask about each or to name it.
    fn cancel_one_by_one(&self, client: &mut Client) -> Result<Vec<JobRefusal>, Exit> {
        let jobs = live_jobs(client, self.filters())?;
        if jobs.is_empty() && self.verbose && self.has_filter() {
            console::notice(NAME, "error: No active jobs match ALL job filters");
        }
        // Those that were named and not listed are sent too, to learn what is wrong with them.
        let mut ids = self.ids.clone();
        ids.retain(|id| jobs.binary_search_by_key(id, |job| job.id).is_err());
        let mut chosen = Vec::new();
        for job in &jobs {
            if !self.interactive || self.confirm(job)? {
                chosen.push(job.id);
            }
        }
        ids.extend(&chosen);
        ids.sort_unstable();
        let mut refusals = self.cancel(client, self.filters_for(&ids))?;
        refusals.sort_by_key(|refusal| refusal.job);
        chosen.retain(|id| {
            self.verbose && refusals.binary_search_by_key(id, |refusal| refusal.job).is_err()
        });
        for id in chosen {
            match self.signal() {
                Some(signal) => {
                    console::notice(NAME, format_args!("Signal {} to job {id}", signal.number))
                }
                None => console::notice(NAME, format_args!("Terminating job {id}")),
            }
        }
        // A job that merely matched a filter is left alone in silence, as it is without the listing.
        refusals.retain(|refusal| self.ids.binary_search(&refusal.job).is_ok());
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
            job.id,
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
        exit.and_error(format_args!("Kill job error on job id {}: {message}", refusal.job))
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
    jobs.retain(|job| {
        matches!(job.state(), JobState::Pending | JobState::Running | JobState::Completing)
    });
    Ok(jobs)
}

/// Repeats the command until every job that it selects has been seen to.
fn send(client: &mut Client, mut cancel: Cancel) -> Result<Vec<JobRefusal>, Exit> {
    let mut refusals = Vec::new();
    loop {
        let changed = match client.execute(command::Action::Cancel(cancel.clone()))? {
            reply::Result::JobsChanged(changed) => changed,
            reply::Result::Refused(refusal) => return Err(refused(&refusal)),
            _ => return Err(client::Error::UnexpectedReply.into()),
        };
        refusals.extend(changed.refusals);
        let Some(after) = changed.resume_after else { return Ok(refusals) };
        cancel.after = after;
    }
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
