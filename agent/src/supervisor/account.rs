//! Becoming a job's owner, and the environment that a login would give them.

use std::ffi::CString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use muster_core::limits::ENVIRONMENT_BYTES;
use muster_proto::v1::User;
use nix::errno::Errno;
use nix::sys::signal::SigSet;
use nix::unistd::{self, Gid, Uid};

use super::environment::{self, Variables};
use super::job::{Blame, Fault};
use super::notice::complain;
use super::sys::wait_for;
use crate::process::DEFAULT_PATH;

const LOGIN_LIMIT: Duration = Duration::from_secs(60);
/// Marks set the variables apart from whatever a profile prints. Every common shell reads this alike.
const LIST_VARIABLES: &str =
    r"/usr/bin/printf '\0MUSTER_BEGIN\0'; exec /usr/bin/env -0 MUSTER_END=1";
const BEGIN: &[u8] = b"MUSTER_BEGIN";
const END: &[u8] = b"\0MUSTER_END=1\0";

/// Gives up root for good. Returns the owner's account on this node, if they have one.
pub fn assume(owner: &User) -> Result<Option<unistd::User>, Fault> {
    let (uid, gid) = (Uid::from_raw(owner.uid), Gid::from_raw(owner.gid));
    let account = match unistd::User::from_uid(uid) {
        // Some directory services say "not found" with these.
        Err(Errno::ENOENT | Errno::ESRCH) => None,
        found => found.blame(Fault::node, format!("cannot look up uid {uid}"))?,
    };
    if !unistd::geteuid().is_root() {
        return Ok(account);
    }
    let change = || {
        match account.as_ref().and_then(|account| CString::new(account.name.as_str()).ok()) {
            Some(name) => unistd::initgroups(&name, gid)?,
            None => unistd::setgroups(&[gid])?,
        }
        unistd::setgid(gid)?;
        unistd::setuid(uid)
    };
    change().blame(Fault::job, format!("cannot become uid {uid} and gid {gid}"))?;
    Ok(account)
}

/// Runs the owner's login shell, as the owner, and asks it for its variables.
pub fn login_environment(owner: &User, account: Option<unistd::User>) -> Result<Variables, Fault> {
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
    let output = read_listing(command).blame(Fault::job, doing)?;
    Ok(parse_listing(&output).unwrap_or_else(|| {
        complain(&format!(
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
    let (mut output, mut chunk) = (Vec::new(), [0; 16_384]);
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
