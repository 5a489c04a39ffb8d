//! `muster confine`, through which a controller starts a site's program. It leaves the program no way to
//! the CA's key: not the controller's files, its process, or an agent that would obey it.
//!
//! Root becomes another user. Any other user keeps their uid, and goes into a user namespace. From there
//! the kernel denies `ptrace`, and with it `/proc/PID/{mem,fd,root,environ}`, of every process outside.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::ffi::{CStr, CString, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::Args;
use muster_controller::CANNOT_RUN;
use muster_os::nss::Names;
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{self, AccessFlags, Gid, Uid};

/// The uid and gid of `nobody`, which the kernel too uses for an id that it cannot show.
const NOBODY: u32 = 65534;

#[derive(Args)]
pub struct Confine {
    /// SlurmUser
    #[arg(long)]
    user: String,
    /// The uid that founded the cluster
    #[arg(long)]
    operator: u32,
    #[arg(long)]
    hide: Vec<PathBuf>,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

struct Account {
    name: String,
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl Confine {
    /// Returns only if the program cannot be run safely, or at all.
    pub fn run(self) -> ExitCode {
        let Err(error) = self.exec();
        let (status, opening) = CANNOT_RUN;
        // The controller takes the cause from one read.
        let line = format!("{opening}{} {error:#}\n", self.command[0].display());
        let _ = io::stderr().write_all(line.as_bytes());
        ExitCode::from(status)
    }

    fn exec(&self) -> Result<Infallible> {
        keep_only_standard_files().context("without the controller's files")?;
        unistd::setsid().context("in a session of its own")?;
        let how = if can_change_user() {
            let account = self.account()?;
            let how = format!("as {}", account.name);
            assume(&account).context(how.clone())?;
            how
        } else {
            self.enter_namespace()
                .context("in a user namespace; allow those, or run the controllers as root")?;
            "with Muster's folders hidden".to_owned()
        };
        Err(Command::new(&self.command[0]).args(&self.command[1..]).exec()).context(how)
    }

    /// `SlurmUser`, unless that is unknown here or could get the key.
    fn account(&self) -> Result<Account> {
        let owners = self.hide.iter().filter_map(|folder| Some(folder.metadata().ok()?.uid()));
        let privileged = BTreeSet::from_iter(owners.chain([0, self.operator]));
        let named = match &*self.user {
            "" => None,
            name => look_up(name).with_context(|| format!("as {name}, who cannot be looked up"))?,
        };
        let gid = Gid::from_raw(NOBODY);
        let nobody = Account { name: "nobody".into(), uid: NOBODY.into(), gid, groups: vec![gid] };
        let mut candidates = named.into_iter().chain([nobody]);
        candidates.find(|account| !privileged.contains(&account.uid.as_raw())).context(
            "as nobody, who owns Muster's files or founded the cluster; set SlurmUser to another user",
        )
    }

    /// The program has no capability there, since its uid is not 0, so it cannot undo a mount. A namespace
    /// that it makes itself gets them locked.
    fn enter_namespace(&self) -> Result<()> {
        let (uid, gid) = (unistd::geteuid(), unistd::getegid());
        // The user's own service manager listens here, and would run anything outside.
        let session = PathBuf::from(format!("/run/user/{uid}"));
        let hidden = Vec::from_iter(self.hide.iter().chain([&session]));
        // A folder that is mounted on cannot be renamed, which would hide a decoy from the next program.
        let above = hidden.iter().filter(|it| it.exists()).flat_map(|it| it.ancestors().skip(1));
        let pinned = BTreeSet::from_iter(above.filter(|folder| is_movable(folder)));

        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        let inside = if uid.is_root() { NOBODY } else { uid.as_raw() };
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{inside} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
        for folder in pinned {
            mount(folder, folder, c"", libc::MS_BIND | libc::MS_REC)
                .with_context(|| folder.display().to_string())?;
        }
        for folder in hidden {
            match mount(Path::new("muster"), folder, c"tmpfs", libc::MS_RDONLY) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                mounted => mounted.with_context(|| folder.display().to_string())?,
            }
        }
        Ok(())
    }
}

/// The controller opens nothing that a program would inherit, but may have inherited something itself.
fn keep_only_standard_files() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        if let Ok(descriptor @ 3..) = entry?.file_name().to_string_lossy().parse::<RawFd>() {
            // SAFETY: this sets a flag of a descriptor, and touches no memory.
            Errno::result(unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) })?;
        }
    }
    Ok(())
}

/// Root of a container may have no other uid.
fn can_change_user() -> bool {
    let has_nobody = |line: &str| {
        let numbers = Vec::from_iter(line.split_whitespace().flat_map(str::parse::<u64>));
        matches!(numbers[..], [first, _, count] if (first..first + count).contains(&NOBODY.into()))
    };
    unistd::geteuid().is_root()
        && fs::read_to_string("/proc/self/uid_map")
            .ok()
            .is_none_or(|map| map.lines().any(has_nobody))
}

fn look_up(name: &str) -> io::Result<Option<Account>> {
    let Some(user) = muster_os::nss::user_by_name(name)? else { return Ok(None) };
    let groups = Names::of_process().gids(&user)?.into_iter().map(Gid::from_raw).collect();
    Ok(Some(Account { name: user.name, uid: user.uid, gid: user.gid, groups }))
}

fn assume(account: &Account) -> io::Result<()> {
    // A script may open its pipes again, as /dev/stdin and the like.
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        if File::from(stream.try_clone_to_owned()?).metadata()?.file_type().is_fifo() {
            fchown(stream, Some(account.uid.as_raw()), None)?;
        }
    }
    unistd::setgroups(&account.groups)?;
    unistd::setgid(account.gid)?;
    Ok(unistd::setuid(account.uid)?)
}

/// Whether this user could rename it.
fn is_movable(folder: &Path) -> bool {
    folder.parent().is_some_and(|parent| {
        unistd::access(parent, AccessFlags::W_OK).is_ok()
            || parent.metadata().is_ok_and(|it| it.uid() == unistd::geteuid().as_raw())
    })
}

fn mount(source: &Path, target: &Path, kind: &CStr, flags: libc::c_ulong) -> io::Result<()> {
    let source = CString::new(source.as_os_str().as_bytes())?;
    let target = CString::new(target.as_os_str().as_bytes())?;
    // SAFETY: each string ends in a NUL and outlives the call, and no data is passed.
    let status = unsafe {
        libc::mount(source.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, std::ptr::null())
    };
    Ok(Errno::result(status).map(drop)?)
}
