//! `muster confine`, through which a controller starts a site's program. The program must not reach the
//! CA's key through the controller's files, the controller's process, or an agent's socket.
//!
//! Root switches to another user. Any other user keeps their uid and enters a user namespace. From there
//! the kernel denies `ptrace`, and so `/proc/PID/{mem,fd,root,environ}`, of every process outside.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::ffi::{CStr, CString, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::Args;
use muster_controller::CANNOT_RUN;
use muster_os::nss::NameService;
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{self, AccessFlags, Gid, Uid};

/// The uid and gid of `nobody`, which the kernel too uses for an id that it cannot show.
const NOBODY: u32 = 65534;

#[derive(Args)]
pub struct ConfineArgs {
    /// SlurmUser
    #[arg(long)]
    user: String,
    /// The uid that founded the cluster
    #[arg(long)]
    operator: u32,
    #[arg(long)]
    hide: Vec<PathBuf>,
    /// Put Slurm's commands in PATH, and keep the caller's rights unless --user is another user than root
    #[arg(long)]
    administrative: bool,
    /// Copy standard input to a file, which this variable names
    #[arg(long)]
    input_variable: Option<String>,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

struct UnixAccount {
    name: String,
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl ConfineArgs {
    /// Returns only if the program cannot be run safely, or at all.
    pub fn run(self) -> ExitCode {
        let Err(error) = self.exec();
        let (status, opening) = CANNOT_RUN;
        // The controller reads the cause with a single `read`, so the line is written at once.
        let line = format!("{opening}{} {error:#}\n", self.command[0].display());
        let _ = io::stderr().write_all(line.as_bytes());
        ExitCode::from(status)
    }

    fn exec(&self) -> Result<Infallible> {
        keep_only_standard_files().context("without the controller's files")?;
        unistd::setsid().context("in a session of its own")?;
        let mut command = Command::new(&self.command[0]);
        if self.administrative {
            command.env("PATH", path_with_commands()?);
        }
        let how =
            if self.administrative && (["", "root"].contains(&&*self.user) || !can_change_user()) {
                "with the controller's rights".to_owned()
            } else if can_change_user() {
                let account = self.account()?;
                let how = format!("as {}", account.name);
                switch_user(&account).context(how.clone())?;
                how
            } else {
                self.enter_namespace()
                    .context("in a user namespace; allow those, or run the controllers as root")?;
                "with Muster's folders hidden".to_owned()
            };
        if let Some(name) = &self.input_variable {
            command.env(name, input_as_file().context("with its input in a file")?);
        }
        Err(command.args(&self.command[1..]).exec()).context(how)
    }

    /// Chooses `SlurmUser`, or `nobody` if that user is unknown on this host or could get the key.
    fn account(&self) -> Result<UnixAccount> {
        let owners = self.hide.iter().filter_map(|folder| Some(folder.metadata().ok()?.uid()));
        let privileged = BTreeSet::from_iter(owners.chain([0, self.operator]));
        let named = match &*self.user {
            "" => None,
            name => look_up(name).with_context(|| format!("as {name}, who cannot be looked up"))?,
        };
        let gid = Gid::from_raw(NOBODY);
        let nobody =
            UnixAccount { name: "nobody".into(), uid: NOBODY.into(), gid, groups: vec![gid] };
        let mut candidates = named.into_iter().chain([nobody]);
        candidates.find(|account| !privileged.contains(&account.uid.as_raw())).context(
            "as nobody, who owns Muster's files or founded the cluster; set SlurmUser to another user",
        )
    }

    /// Enters user and mount namespaces in which Muster's folders are hidden. The program's uid there is
    /// not 0, so it has no capability to undo a mount. If it makes another namespace, the kernel locks
    /// the mounts in that one.
    fn enter_namespace(&self) -> Result<()> {
        let uid = unistd::geteuid();
        let gid = unistd::getegid();
        // The user's service manager listens in this folder, and would run any command outside the
        // namespace.
        let session = PathBuf::from(format!("/run/user/{uid}"));
        let hidden = Vec::from_iter(self.hide.iter().chain([&session]));
        // If the program renamed a parent folder, the next program would have a decoy hidden in place of
        // the real folder. A mount point cannot be renamed, so each movable parent is mounted on itself.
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

/// Slurm's commands are links beside this program.
fn path_with_commands() -> Result<OsString> {
    let beside = std::env::current_exe()?.parent().map(PathBuf::from);
    let usual = std::env::var_os("PATH").unwrap_or_default();
    Ok(std::env::join_paths(beside.into_iter().chain(std::env::split_paths(&usual)))?)
}

/// Copies standard input to a file in memory, which lasts as long as this process, and returns its path.
fn input_as_file() -> io::Result<String> {
    let mut file = File::from(memfd_create("input", MFdFlags::empty())?);
    io::copy(&mut io::stdin(), &mut file)?;
    Ok(format!("/proc/{}/fd/{}", std::process::id(), file.into_raw_fd()))
}

/// Marks every descriptor above 2 close-on-exec. The controller's own are marked already, but it may
/// have inherited others.
fn keep_only_standard_files() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        if let Ok(descriptor @ 3..) = entry?.file_name().to_string_lossy().parse::<RawFd>() {
            // SAFETY: this sets a flag of a descriptor, and touches no memory.
            Errno::result(unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) })?;
        }
    }
    Ok(())
}

/// Root in a container may have no other uid to switch to.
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

fn look_up(name: &str) -> io::Result<Option<UnixAccount>> {
    let Some(user) = muster_os::nss::user_by_name(name)? else { return Ok(None) };
    let groups = NameService::of_process().gids(&user)?.into_iter().map(Gid::from_raw).collect();
    Ok(Some(UnixAccount { name: user.name, uid: user.uid, gid: user.gid, groups }))
}

fn switch_user(account: &UnixAccount) -> io::Result<()> {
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

/// Whether this user could rename the folder.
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
