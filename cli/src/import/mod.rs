//! `muster import`: the jobs that Slurm ran, from what its `sacct` prints.
//!
//! The file is read twice. The first time the cluster only checks it, so that a bad row imports nothing.

mod job;
mod rows;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{BufReader, Seek};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use jiff::tz::TimeZone;
use muster_core::syntax::counted;
use muster_proto::v1::command::Action;
use muster_proto::v1::{self, Imported, ImportedJob, reply};
use prost::Message;

use self::job::Jobs;
use crate::admin::{execute, print};
use crate::audit::progress::Bar;
use crate::client::Client;

/// What one command carries, unless a single job is larger.
const BYTES_AT_ONCE: usize = 1 << 20;
const JOBS_AT_ONCE: usize = 4096;

const HOW: &str = "Make the file with Slurm's sacct, after its accounts have been loaded here:

  SLURM_TIME_FORMAT=%s sacct -aDP -S 2000-01-01 -o JobID,JobIDRaw,User,UID,Group,GID,Account,\\
Partition,QOS,State,ExitCode,Submit,Eligible,Start,End,Suspended,Timelimit,NodeList,AllocTRES,\\
ReqTRES,NTasks,UserCPU,SystemCPU,MaxRSS,WorkDir,JobName";

#[derive(Args)]
#[command(after_help = HOW)]
pub struct Import {
    /// What `sacct --parsable2` printed, with its heading
    file: PathBuf,
    /// Only check it, and say what would be imported
    #[arg(long)]
    dry_run: bool,
}

impl Import {
    pub fn run(self) -> Result<()> {
        let name = self.file.display();
        let mut file = File::open(&self.file).with_context(|| format!("cannot read {name}"))?;
        file.rewind()
            .with_context(|| format!("{name} is read twice, so it must be a plain file"))?;
        let mut client = Client::connect()?;
        let checked = pass(&mut client, &file, true);
        let mut done = checked.with_context(|| format!("nothing was imported from {name}"))?;
        if !self.dry_run {
            file.rewind()?;
            done = pass(&mut client, &file, false).context("it broke off; import it again")?;
        }
        let (Imported { added, known, without_association }, unended) = done;
        let verb = if self.dry_run { "Would import" } else { "Imported" };
        let mut report =
            format!("{verb} {}, and found {known} here already.\n", counted(added.into(), "job"));
        if unended > 0 {
            report += &format!(
                "Left out {} that had not ended. Import again later.\n",
                counted(unended, "job")
            );
        }
        if without_association > 0 {
            report += &format!(
                "No fair share counts {}, for want of an association here.\n",
                counted(without_association.into(), "job")
            );
        }
        print(report)
    }
}

/// Returns how many jobs have not ended, too.
fn pass(client: &mut Client, file: &File, only_check: bool) -> Result<(Imported, u64)> {
    let mut jobs = Jobs::new(BufReader::new(file), TimeZone::system())?;
    let (mut total, size) = (Imported::default(), file.metadata()?.len());
    let mut bar = Bar::new(if only_check { "checking" } else { "importing" });
    loop {
        let (mut some, mut bytes) = (Vec::<(u64, ImportedJob)>::new(), 0);
        while bytes < BYTES_AT_ONCE
            && some.len() < JOBS_AT_ONCE
            && let Some((line, job)) = jobs.next()?
        {
            bytes += job.encoded_len();
            some.push((line, job));
        }
        let (lines, some): (Vec<_>, Vec<_>) = some.into_iter().unzip();
        let ids = Vec::from_iter(some.iter().map(|job| job.attempt.unwrap_or_default().job));
        let request = v1::Import { jobs: some, last_job: jobs.last_id, only_check };
        let counts = match execute(client, Action::Import(request)) {
            Ok(reply::Result::Imported(counts)) => counts,
            Ok(_) => bail!(crate::client::Error::UnexpectedReply),
            Err(error) => {
                let words = error.to_string();
                match ids.iter().position(|id| words.contains(&format!("job {id} "))) {
                    Some(nth) => bail!("line {}: {words}", lines[nth]),
                    None => return Err(error),
                }
            }
        };
        total.added += counts.added;
        total.known += counts.known;
        total.without_association += counts.without_association;
        bar.set((jobs.bytes_read(), size));
        if ids.is_empty() {
            return Ok((total, jobs.unended));
        }
    }
}
