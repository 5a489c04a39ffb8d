//! The shell that a runtime starts in a container. It stays until Muster has opened its namespaces,
//! and read the variables and the directory that the image, the hooks and the entrypoint gave it.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use muster_os::Pidfd;
use nix::unistd::Pid;

use super::tools::{check_interrupted, contents, memory_file, say};
use crate::machine::process::pids;

/// Standard input is a socket, since a runtime passes on no other descriptors than the standard ones.
pub const WORDS: [&str; 3] = ["/bin/sh", "-c", "echo $$ >&0; read -r _"];
const EXIT_LIMIT: Duration = Duration::from_secs(1);

pub struct Holder {
    pub pid: i32,
    socket: UnixStream,
    runtime: Child,
}

impl Holder {
    /// Runs a command from `Runtime::start`. Its output is shown if it fails, or if `shows_output`.
    pub fn start(mut command: Command, rootfs: &Path, shows_output: bool) -> Result<Self, String> {
        check_interrupted()?;
        let log = memory_file()?;
        let spawn = || {
            let (ours, theirs) = UnixStream::pair()?;
            command.stdin(OwnedFd::from(theirs)).stdout(log.try_clone()?).stderr(log.try_clone()?);
            let runtime = command.spawn()?;
            drop(command);
            io::Result::Ok((ours, runtime))
        };
        let (socket, runtime) = spawn().map_err(|it| format!("cannot run the runtime: {it}"))?;
        let mut line = String::new();
        let _ = BufReader::new((&socket).take(32)).read_line(&mut line);
        check_interrupted()?;
        match line.trim().parse().ok().filter(|&pid| is_inside(pid, rootfs)) {
            Some(pid) => {
                if shows_output {
                    let _ = io::stderr().write_all(&contents(&log));
                }
                Ok(Self { pid, socket, runtime })
            }
            None => {
                String::from_utf8_lossy(&contents(&log)).lines().for_each(say);
                Err("it ended before it had run /bin/sh".into())
            }
        }
    }

    /// The variables, each ended by a NUL byte, and the working directory.
    pub fn surroundings(&self) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let work_dir = fs::read_link(format!("/proc/{}/cwd", self.pid))?;
        Ok((fs::read(format!("/proc/{}/environ", self.pid))?, work_dir.into_os_string().into_vec()))
    }

    /// Lets the shell end. An entrypoint that goes on after that is left to the end of the unit.
    pub fn release(mut self) {
        drop(self.socket);
        let runtime = Pidfd::open(Pid::from_raw(self.runtime.id().cast_signed()));
        if runtime.is_ok_and(|runtime| runtime.wait(EXIT_LIMIT)) {
            let _ = self.runtime.wait();
        }
    }
}

/// The user's processes that run in this container, by ascending pid.
pub fn processes_inside(rootfs: &Path) -> Vec<i32> {
    pids().filter(|&pid| is_inside(pid, rootfs)).collect()
}

fn is_inside(pid: i32, rootfs: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    let root = identity(Path::new(&format!("/proc/{pid}/root")));
    root.is_some() && root == identity(rootfs)
}
