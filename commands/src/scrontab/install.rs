//! Installs a crontab. Each entry is submitted as `sbatch` would, so that the site's filter and limits
//! hold for it. One last command then makes those jobs the caller's crontab.

use std::path::Path;

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::command::Action;
use muster_proto::v1::{
    Cancel, CronEntry, Crontab, JobFilter, SetCrontab, Submit, UtcOffset, reply,
};
use muster_slurm::refusal;
use muster_slurm::units::Time;

use super::NAME;
use super::table::{self, TableEntry};
use crate::host::zone;
use crate::{job, queries, sbatch};

/// If this fails, the caller's earlier crontab stays as it was.
pub(super) fn install(client: &mut BlockingClient, text: &str, home: &Path) -> Result<(), Exit> {
    let has_errors = |exit: Exit| exit.with_status(1).and_bare("There are errors in your crontab.");
    let entries = table::read(text)
        .map_err(|(line, cause)| has_errors(Exit::error(format_args!("line {line}: {cause}"))))?;
    let mut crontab = Crontab { entries: Vec::new(), offsets: zone::offsets() };
    let requests = entries.iter().map(|entry| {
        let at = |exit: Exit| has_errors(exit.and_error(format_args!("see {}", lines(entry))));
        request(entry, home, &crontab.offsets).map_err(at)
    });
    let requests = requests.collect::<Result<Vec<_>, _>>()?;
    let mut submit = |(entry, request): (&TableEntry, Submit)| {
        let reply = client.execute(Action::Submit(request));
        job::warn_if_blocked(NAME, &reply, false);
        let job = match reply? {
            reply::Result::Submitted(submitted) => submitted.job,
            reply::Result::Refused(refused) => {
                return Err(Exit::refusing(&refused)
                    .and_bare(format_args!(
                        "There was an issue with the job submission on {}",
                        lines(entry)
                    ))
                    .and_bare(format_args!(
                        "The error code return was: {}",
                        refusal::message(refused.code())
                    )));
            }
            _ => return Err(muster_client::Error::UnexpectedReply.into()),
        };
        let (first_line, last_line) = entry.lines.clone().into_inner();
        crontab.entries.push(CronEntry {
            job,
            schedule: entry.times.clone(),
            first_line,
            last_line,
        });
        Ok(())
    };
    let submitted = entries.iter().zip(requests).try_for_each(&mut submit);
    let ids = Vec::from_iter(crontab.entries.iter().map(|entry| entry.job));
    let result = submitted.and_then(|()| set(client, Some(crontab), text));
    if result.is_err() && !ids.is_empty() {
        let filter = Some(JobFilter { ids, ..JobFilter::default() });
        let cancel = Cancel { filter, cron: true, ..Cancel::default() };
        let _ = client.change_jobs(|after| Action::Cancel(Cancel { after, ..cancel.clone() }))?;
    }
    result
}

/// An empty text removes the crontab.
pub(super) fn set(
    client: &mut BlockingClient,
    crontab: Option<Crontab>,
    text: &str,
) -> Result<(), Exit> {
    match client
        .execute(Action::SetCrontab(SetCrontab { crontab, text: text.to_owned().into() }))?
    {
        reply::Result::Refused(refused) => Err(queries::refusals::refused(refused)),
        _ => Ok(()),
    }
}

fn request(entry: &TableEntry, home: &Path, offsets: &[UtcOffset]) -> Result<Submit, Exit> {
    let program = entry.command.split_whitespace().next().unwrap_or_default();
    let script = format!("#!/bin/sh\n# From scrontab, at {}\n{}\n", entry.times, entry.command);
    let mut request =
        sbatch::recurring(&entry.options, program, home, script, |it| console::notice(NAME, it))?;
    let first_run = entry.schedule.next_after(Time(muster_client::now().as_millisecond()), offsets);
    request.spec.get_or_insert_default().begin_ms = first_run.map(|time| time.0);
    Ok(request)
}

fn lines(entry: &TableEntry) -> String {
    format!("lines {}-{}", entry.lines.start() + 1, entry.lines.end() + 1)
}
