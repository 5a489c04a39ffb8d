//! Switches to a job's owner, and gets the environment of their login shell.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, thread};

use muster_os::nss::{NameService, UidsBySource};
use muster_proto::v1::{Launch, User};
use muster_slurm::limits::ENVIRONMENT_BYTES;
use nix::sys::signal::SigSet;
use nix::unistd;
use nix::unistd::{Gid, Uid};

use crate::machine::process::DEFAULT_PATH;
use crate::machine::uptime;
use crate::supervisor::environment;
use crate::supervisor::environment::Variables;
use crate::supervisor::error_line::print_error;
use crate::supervisor::fault::{OrFault, StartFault};
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::protocol::orders::OwnerGroups;
use crate::supervisor::sys::{self, wait_for};

/// This is under a minute, which is the shortest time limit of a job.
const LOOKUP_LIMIT_S: u32 = 50;
/// A process that starts later than this after the agent's look-up makes its own.
const GROUPS_FRESH_FOR: Duration = Duration::from_secs(1);
/// The spool file that keeps the `UidsBySource` between jobs.
const SOURCE_HISTORY_FILE: &str = "name-sources";
const LOGIN_LIMIT: Duration = Duration::from_secs(60);
/// Markers separate the variables from whatever a profile prints. All common shells read this line
/// the same way.
const LIST_VARIABLES: &str =
    r"/usr/bin/printf '\0MUSTER_BEGIN\0'; exec /usr/bin/env -0 MUSTER_END=1";
const BEGIN: &[u8] = b"MUSTER_BEGIN";
const END: &[u8] = b"\0MUSTER_END=1\0";

impl OwnerGroups {
    /// Whether the unit's processes can do without a look-up of their own. A Prolog may change the
    /// owner's account, and a login environment needs more of it than the groups.
    pub fn suffice_for(launch: &Launch) -> bool {
        let Some(payload) = &launch.payload else { return false };
        let hooks = launch.site.as_ref().and_then(|site| site.hooks.as_ref());
        hooks.is_none_or(|hooks| hooks.prolog.is_empty())
            && payload.environment.as_ref().is_none_or(|environment| !environment.login)
    }

    /// This blocks for as long as a source does.
    pub fn look_up(spool: &Path, owner: &User, attempt: u32) -> Option<Self> {
        let asked_ms = uptime().as_millis() as u64;
        let OwnerIdentity { gid, gids, .. } = OwnerIdentity::for_job(spool, owner, attempt).ok()?;
        Some(Self { gid: gid.as_raw(), gids: gids.into_iter().collect(), asked_ms })
    }

    fn are_fresh(&self) -> bool {
        uptime() < Duration::from_millis(self.asked_ms) + GROUPS_FRESH_FOR
    }
}

/// Drops root permanently, to run the job. Returns the owner's account on this node, if they have
/// one and the agent's look-up does not suffice.
pub fn assume_for(job: &LaunchedJob) -> Result<Option<unistd::User>, StartFault> {
    if let Some(groups) = job.owner_groups.as_ref().filter(|groups| groups.are_fresh()) {
        let gids = groups.gids.iter().copied().collect();
        let uid = job.owner.uid.into();
        return OwnerIdentity { uid, gid: groups.gid.into(), account: None, gids }.assume();
    }
    let owner = job.owner.clone();
    let spool = job.spool.clone();
    let attempt = job.attempt.number;
    let (sender, answer) = mpsc::channel();
    let doing = format!("cannot look up uid {}", owner.uid);
    let look_up = move || sender.send(OwnerIdentity::for_job(&spool, &owner, attempt)).is_ok();
    let thread = thread::Builder::new().spawn(look_up).or_fault(StartFault::job, &doing)?;
    // The wait is counted one second at a time, so that time spent frozen does not count.
    let found = (0..LOOKUP_LIMIT_S).find_map(|_| answer.recv_timeout(Duration::from_secs(1)).ok());
    let silent = || StartFault::node(format!("{doing}: no answer in {LOOKUP_LIMIT_S} s"));
    let identity = found.ok_or_else(silent)??;
    let _ = thread.join();
    identity.assume()
}

/// Runs `work` in a child process, which has only the owner's rights and is killed after `limit`.
/// A failure is not reported.
pub fn run_as(owner: &User, limit: Duration, work: impl FnOnce() -> io::Result<()>) {
    let body = |_| {
        // SAFETY: this process ends in `_exit`, and touches none of its parent's descriptors.
        let is_detached =
            unsafe { sys::close_others(&[]) }.and(sys::redirect_to_null(true)).is_ok();
        let assume = || OwnerIdentity::look_up(NameService::of_process(), owner)?.assume();
        if is_detached && assume().is_ok() {
            let _ = work();
        }
    };
    if let Ok(child) = sys::fork(None, body) {
        child.pidfd.wait(limit);
        child.signal(libc::SIGKILL);
    }
}

/// Who a job's owner is on this node.
struct OwnerIdentity {
    uid: Uid,
    gid: Gid,
    account: Option<unistd::User>,
    /// The groups that the account has now, which need not include `gid`.
    gids: BTreeSet<u32>,
}

impl OwnerIdentity {
    fn for_job(spool: &Path, owner: &User, attempt: u32) -> Result<Self, StartFault> {
        let file = spool.join(SOURCE_HISTORY_FILE);
        let earlier = UidsBySource::load(&file);
        let names = NameService::remembering(earlier.clone());
        let found = Self::look_up(&names, owner);
        let now = names.history().clone();
        if now != earlier {
            // If the save fails, the next job records the same sources again.
            let _ = now.save(&file);
        }
        let mut identity = found?;
        if attempt > 0 {
            identity.leave_former_group();
        }
        Ok(identity)
    }

    /// Under root, fails if the owner had a name on the submit host and has no account here.
    fn look_up(names: &NameService, owner: &User) -> Result<Self, StartFault> {
        let uid = owner.uid;
        let name = &owner.name;
        let doing = format!("cannot look up uid {uid}");
        let account = names.account(uid).or_fault(StartFault::node, &doing)?;
        if account.is_none() && *name != uid.to_string() && unistd::geteuid().is_root() {
            // The jobs of a user who was removed must not drain one node after another.
            let is_removed = names.has_other_users().or_fault(StartFault::node, &doing)?;
            let fault = if is_removed { StartFault::job } else { StartFault::node };
            return Err(fault(format!("user {name} (uid {uid}) is not known on this node")));
        }
        let gids = account.as_ref().map(|account| names.gids(account)).transpose();
        let gids =
            gids.or_fault(StartFault::node, format!("cannot look up the groups of uid {uid}"))?;
        Ok(Self { uid: uid.into(), gid: owner.gid.into(), account, gids: gids.unwrap_or_default() })
    }

    /// Falls back to the account's group if the owner has left the job's group, so that a requeue
    /// does not restore access.
    fn leave_former_group(&mut self) {
        if let Some(account) = self.account.as_ref().filter(|account| !account.uid.is_root())
            && !self.gids.contains(&self.gid.as_raw())
        {
            self.gid = account.gid;
        }
    }

    fn assume(self) -> Result<Option<unistd::User>, StartFault> {
        let Self { uid, gid, account, mut gids } = self;
        if !unistd::geteuid().is_root() {
            return Ok(account);
        }
        gids.insert(gid.as_raw());
        let change = || {
            unistd::setgroups(&Vec::from_iter(gids.into_iter().map(Gid::from)))?;
            unistd::setgid(gid)?;
            unistd::setuid(uid)
        };
        change().or_fault(StartFault::job, format!("cannot become uid {uid} and gid {gid}"))?;
        Ok(account)
    }
}

/// Runs the owner's login shell, as the owner, and asks it for its variables.
pub fn login_environment(
    owner: &User,
    account: Option<unistd::User>,
) -> Result<Variables, StartFault> {
    let (name, home, shell) = match &account {
        Some(account) => (&account.name, account.dir.as_path(), account.shell.as_path()),
        None => (&owner.name, Path::new("/"), Path::new("")),
    };
    let shell = if shell.as_os_str().is_empty() { Path::new("/bin/sh") } else { shell };
    let basics = [
        ("HOME", home.as_os_str()),
        ("LOGNAME", name.as_ref()),
        ("PATH", DEFAULT_PATH.as_ref()),
        ("SHELL", shell.as_os_str()),
        ("USER", name.as_ref()),
    ];
    let mut command = Command::new(shell);
    command.arg0(format!("-{}", shell.file_name().unwrap_or_default().display()));
    command.args(["-c", LIST_VARIABLES]).env_clear().envs(basics);
    command.current_dir(if home.is_dir() { home } else { Path::new("/") });
    let doing = format!("cannot get the login environment from {}", shell.display());
    let output = read_listing(command).or_fault(StartFault::job, doing)?;
    Ok(parse_listing(&output).unwrap_or_else(|| {
        print_error(&format!(
            "{} gave no login environment, so the job has a basic one",
            shell.display()
        ));
        basics.into_iter().map(|(name, value)| (name.into(), value.as_bytes().into())).collect()
    }))
}

/// Reads up to the end mark, since a daemon that a profile starts may keep the pipe open.
fn read_listing(mut command: Command) -> io::Result<Vec<u8>> {
    // SAFETY: setting the signal mask is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut shell = command.spawn()?;
    let mut pipe = shell.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let deadline = Instant::now() + LOGIN_LIMIT;
    let mut output = Vec::new();
    let mut chunk = [0; 16_384];
    while !output.ends_with(END) {
        if Instant::now() > deadline {
            return Err(io::Error::other(format!("it took over {} s", LOGIN_LIMIT.as_secs())));
        } else if output.len() > ENVIRONMENT_BYTES {
            return Err(io::Error::other(format!("it is over {ENVIRONMENT_BYTES} bytes")));
        } else if wait_for(&[&pipe], Some(deadline)) {
            match pipe.read(&mut chunk)? {
                0 => return Ok(output),
                length => output.extend(&chunk[..length]),
            }
        }
    }
    shell.wait()?;
    Ok(output)
}

fn parse_listing(output: &[u8]) -> Option<Variables> {
    let mut entries = output.strip_suffix(END)?.split(|&byte| byte == 0);
    entries.find(|&entry| entry == BEGIN)?;
    let mut variables = environment::parse(entries);
    // These describe the shell that was asked, and not the job.
    variables.retain(|name, _| !matches!(name.as_slice(), b"PWD" | b"OLDPWD" | b"_"));
    Some(variables)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn what_a_profile_prints_is_not_taken_for_variables() {
        let output = b"quota=full\n\0MUSTER_BEGIN\0A=1\n2\0PWD=/home\0MUSTER_END=1\0";
        assert_eq!(parse_listing(output), Some([("A".into(), "1\n2".into())].into()));
        assert_eq!(parse_listing(b"This account is currently not available.\n"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_listing_reads_back_after_any_noise_unless_it_is_cut(
            noise: Vec<u8>,
            variables in prop::collection::btree_map("V[A-Z%]{0,3}", "[a=\né]{0,6}", 0..5),
            cut: prop::sample::Index,
        ) {
            let entries = String::from_iter(variables.iter().map(|(name, value)| format!("\0{name}={value}")));
            let output = [&noise[..], b"\0", BEGIN, entries.as_bytes(), END].concat();
            let expected = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
            prop_assert_eq!(parse_listing(&output), Some(expected.collect()));
            prop_assert_eq!(parse_listing(&output[..cut.index(output.len())]), None);
        }
    }
}
