//! `muster restore` and `muster rebuild`: the cluster goes on with one controller, from a backup or from
//! one survivor.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use jiff::tz::TimeZone;
use muster_audit::progress::Bar;
use muster_audit::when;
use muster_commands::users;
use muster_controller::audit::Copy;
use muster_controller::data::{Mirror, Survivor};
use muster_core::state::State;
use muster_proto::tls::Authority;
use muster_proto::v1::{Caller, User};
use muster_slurm::units::JobId;

use super::home::{ControllerFolders, Home, Naming};
use super::{backup, init, print};

#[derive(Args)]
struct Ids {
    /// The id of the next job [default: ten million above the last that is known]
    #[arg(long, value_name = "ID")]
    first_job_id: Option<u64>,
}

#[derive(Args)]
pub struct Restore {
    /// What `muster backup` wrote
    backup: PathBuf,
    /// Make a new CA, so that no certificate of the old one is accepted. Every host must join again
    #[arg(long)]
    new_ca: bool,
    #[command(flatten)]
    ids: Ids,
    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    home: Home,
}

impl Restore {
    pub fn run(self) -> Result<()> {
        let (me, home, source) = (self.naming.address()?, self.home, Copy::at(&self.backup));
        init::must_be_vacant(&home)?;
        let kept = backup::kept_head(&self.backup)?;
        let kept =
            kept.with_context(|| format!("{} is not a finished backup", self.backup.display()))?;
        let authority = match self.new_ca {
            true => Authority::generate()?,
            false => Authority::open(&backup::ca(&self.backup))?,
        };
        home.create()?;
        let (mut mirror, mut bar) = (Mirror::open(&home.data(), &me)?, Bar::new("copying"));
        mirror.pull(&source, u64::MAX, u64::MAX, |progress| bar.set(progress))?;
        drop(bar);
        backup::verify(&home.data(), mirror.head().unwrap_or_default().index, vec![kept])?;
        let survivor = mirror.into_survivor()?;
        print(account(&survivor, "The backup"))?;
        let retired = survivor.others();
        let state = fork(survivor, authority.certificate().into(), retired, &self.ids)?;
        let admitted = state.hosts().revoked_through(&me.name).unwrap_or(state.now());
        init::certify(&home, &authority, &me, admitted.0 + 1)?;
        print(sequel(&state, &me.name))
    }
}

#[derive(Args)]
pub struct Rebuild {
    /// Do it. Without this, only say what would be kept and what may be missing
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    ids: Ids,
    #[command(flatten)]
    folders: ControllerFolders,
}

impl Rebuild {
    pub fn run(self) -> Result<()> {
        let survivor = Survivor::open(&self.folders.data())?;
        let (me, mut retired) = (survivor.address()?, survivor.others());
        retired.retain(|name| *name != me.name);
        print(account(&survivor, &me.name))?;
        if !self.yes {
            bail!(
                "nothing was changed. With --yes, {} becomes the only controller, and these are revoked: {}",
                me.name,
                if retired.is_empty() { "none".into() } else { retired.join(", ") }
            );
        }
        let state = fork(survivor, self.folders.credentials().ca()?, retired, &self.ids)?;
        print(sequel(&state, &me.name))
    }
}

fn fork(survivor: Survivor, ca: String, retired: Vec<String>, ids: &Ids) -> Result<State> {
    let uid = users::current_uid();
    let user = User { uid, name: users::user_name(uid).unwrap_or_default(), ..User::default() };
    let caller = Caller { user: Some(user), host: survivor.address()?.name, console: true };
    survivor.fork(caller, ca, retired, ids.first_job_id.map(JobId))
}

fn account(survivor: &Survivor, whose: &str) -> String {
    let (head, state) = (survivor.head(), &survivor.state);
    let (time, running) =
        (when::format(state.now().0, &TimeZone::system()), state.running().count());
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

fn sequel(state: &State, name: &str) -> String {
    format!(
        "{name} is now the only controller, in epoch {}, and job ids go on from {}.\n\
         Start it with `{}`.\n\
         Every partition is down, since a waiting job may have run already. Look at `squeue`, and then\n\
         open them with `muster config apply`.\n",
        state.epoch(),
        state.next_job_id(),
        init::START,
    )
}
