//! `muster restore` and `muster rebuild`: the cluster goes on with one controller, from a backup or from
//! one survivor.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use jiff::tz::TimeZone;
use muster_audit::{TerminalProgress, log_time};
use muster_commands::host::users;
use muster_commands::reconfigure::{ExportedConfig, export};
use muster_controller::audit::CopiedLog;
use muster_controller::data::{LogMirror, SurvivingLog};
use muster_core::state::State;
use muster_proto::tls::Authority;
use muster_proto::v1::{Caller, Config, User};
use muster_slurm::units::JobId;

use super::backup;
use crate::host::{ControllerFolders, HostNameArgs, StateFolder};
use crate::membership::init;
use crate::output::print;

#[derive(Args)]
struct FirstJobIdArgs {
    /// The id of the next job [default: ten million above the last that is known]
    #[arg(long, value_name = "ID")]
    first_job_id: Option<u64>,
}

#[derive(Args)]
pub struct RestoreArgs {
    /// What `muster backup` wrote
    backup: PathBuf,
    /// Make a new CA, so that no certificate of the old one is accepted. Every host must join again
    #[arg(long)]
    new_ca: bool,
    #[command(flatten)]
    ids: FirstJobIdArgs,
    #[command(flatten)]
    naming: HostNameArgs,
    #[command(flatten)]
    home: StateFolder,
}

impl RestoreArgs {
    pub fn run(self) -> Result<()> {
        let me = self.naming.address()?;
        let home = self.home;
        let source = CopiedLog::at(&self.backup);
        init::ensure_not_a_member(&home)?;
        let kept = backup::kept_head(&self.backup)?;
        let kept =
            kept.with_context(|| format!("{} is not a finished backup", self.backup.display()))?;
        let authority = match self.new_ca {
            true => Authority::generate()?,
            false => Authority::open(&backup::ca(&self.backup))?,
        };
        home.create()?;
        let mut mirror = LogMirror::open(&home.data(), &me)?;
        let mut bar = TerminalProgress::new("copying");
        mirror.pull(&source, u64::MAX, u64::MAX, |progress| bar.set(progress))?;
        drop(bar);
        backup::verify(&home.data(), mirror.head().unwrap_or_default().index, vec![kept])?;
        let survivor = mirror.into_survivor()?;
        print(describe_survivor(&survivor, "The backup"))?;
        let retired = survivor.others();
        let config = survivor.state.config().clone();
        let state = fork(survivor, authority.certificate().into(), retired, &self.ids)?;
        let admitted = state.hosts().revoked_through(&me.name).unwrap_or(state.now());
        init::certify(&home, &authority, &me, admitted.0 + 1)?;
        print(next_steps(&state, &me.name, &config, &home.data()))
    }
}

#[derive(Args)]
pub struct RebuildArgs {
    /// Do it. Without this, only say what would be kept and what may be missing
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    ids: FirstJobIdArgs,
    #[command(flatten)]
    folders: ControllerFolders,
}

impl RebuildArgs {
    pub fn run(self) -> Result<()> {
        let survivor = SurvivingLog::open(&self.folders.data())?;
        let me = survivor.address()?;
        let mut retired = survivor.others();
        retired.retain(|name| *name != me.name);
        print(describe_survivor(&survivor, &me.name))?;
        if !self.yes {
            bail!(
                "nothing was changed. With --yes, {} becomes the only controller, and these are revoked: {}",
                me.name,
                if retired.is_empty() { "none".into() } else { retired.join(", ") }
            );
        }
        let config = survivor.state.config().clone();
        let state = fork(survivor, self.folders.credentials().ca()?, retired, &self.ids)?;
        print(next_steps(&state, &me.name, &config, &self.folders.data()))
    }
}

fn fork(
    survivor: SurvivingLog,
    ca: String,
    retired: Vec<String>,
    ids: &FirstJobIdArgs,
) -> Result<State> {
    let uid = users::current_uid();
    let user = User { uid, name: users::user_name(uid).unwrap_or_default(), ..User::default() };
    let caller = Caller { user: Some(user), host: survivor.address()?.name, console: true };
    survivor.fork(caller, ca, retired, ids.first_job_id.map(JobId))
}

fn describe_survivor(survivor: &SurvivingLog, whose: &str) -> String {
    let head = survivor.head();
    let state = &survivor.state;
    let time = log_time::format(state.now().0, &TimeZone::system());
    let running = state.running().count();
    let doubtful = match survivor.doubtful() {
        0 => String::new(),
        count => format!("Its last {count} entries may never have been committed, and are kept.\n"),
    };
    format!(
        "{whose} has the log up to #{} {}\n\
         That is as of {time}, with {running} jobs running and {} waiting.\n{doubtful}\
         Whatever was done after that is missing: jobs from id {} on, the starts and ends of earlier\n\
         ones, and changes to accounts, hosts and the configuration. Revoke again any host that was revoked.\n",
        head.index,
        hex::encode(head.hash),
        state.task_count() - running as u64,
        state.next_job_id(),
    )
}

/// Writes the configuration from before the fork, in which the partitions are open, into the folder `data`.
/// Returns its `slurm.conf`. The fork is done, so a failure here is only a warning.
fn save_config(state: &State, config: &Config, data: &Path) -> Option<PathBuf> {
    state.is_configured().then_some(())?;
    let folder = std::path::absolute(data).ok()?.join(format!("config-{}", state.epoch()));
    let warn = |cause: &anyhow::Error| eprintln!("muster: warning: {cause:#}");
    let ExportedConfig { mut files, faults } = export(config, &folder).inspect_err(warn).ok()?;
    for fault in faults {
        eprintln!("muster: warning: the files in {} differ: {fault}", folder.display());
    }
    Some(files.swap_remove(0))
}

fn next_steps(state: &State, name: &str, config: &Config, data: &Path) -> String {
    let file = save_config(state, config, data).unwrap_or("FILE".into());
    format!(
        "{name} is now the only controller, in epoch {}, and job ids go on from {}.\n\
         Start it with `{}`.\n\
         Every partition is down, since a waiting job may have run already. Look at `squeue`, and then\n\
         open them with `muster config apply {}`.\n",
        state.epoch(),
        state.next_job_id(),
        init::START_COMMAND,
        file.display(),
    )
}
