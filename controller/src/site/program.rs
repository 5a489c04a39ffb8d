//! Runs a site's program as a real process, by way of `muster confine`. That is a new process with none
//! of the controller's memory, and gives up the controller's rights before it becomes the program.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{ChildStderr, Command};
use tokio::sync::oneshot;

use crate::service::{Controller, World};

/// The status and the first words with which `muster confine` says why it did not run the program.
pub const CANNOT_RUN: (u8, &str) = (126, "cannot run ");

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAILERS: [&str; 2] = ["/bin/mail", "/usr/bin/mail"];

/// One run of a program. No shell reads any part of it.
#[derive(Clone, Debug, Default)]
pub struct Call {
    pub program: String,
    pub arguments: Vec<String>,
    /// With a `PATH`, these are its whole environment.
    pub variables: Vec<(&'static str, String)>,
    pub input: Vec<u8>,
    /// The most that it may print. Without this, what it prints is thrown away.
    pub output_bytes: Option<u64>,
    /// `SlurmUser`, which may be empty.
    pub user: String,
    /// The user that founded the cluster, who may do anything and so is never used.
    pub operator_uid: u32,
}

impl<W: World> Controller<W> {
    /// Fills in whom it is to run as.
    pub(crate) async fn run_program(&self, call: Call) -> io::Result<Vec<u8>> {
        let call = {
            let state = self.replica.state();
            let operator_uid = state.founded().unwrap_or(&self.founded).operator_uid;
            Call { user: state.config().slurm_user.clone(), operator_uid, ..call }
        };
        self.world.run(call).await
    }
}

pub fn system_mailer() -> Option<&'static str> {
    MAILERS.into_iter().find(|path| Path::new(path).is_file())
}

/// Gives what it printed, if it exited with 0. It cannot reach into the `hidden` folders.
/// If this future is dropped, the program is killed with what it started.
pub async fn run(call: Call, hidden: &[PathBuf]) -> io::Result<Vec<u8>> {
    let mut child = Command::new("/proc/self/exe")
        .arg0("muster")
        .arg("confine")
        .arg(format!("--user={}", call.user))
        .arg(format!("--operator={}", call.operator_uid))
        .args(hidden.iter().flat_map(|folder| [Path::new("--hide"), folder]))
        .args(["--", &call.program])
        .args(call.arguments)
        .env_clear()
        .env("PATH", PATH)
        .envs(call.variables)
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(call.output_bytes.map_or_else(Stdio::null, |_| Stdio::piped()))
        .stderr(Stdio::piped())
        .spawn()?;
    let mut leash = Leash(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
    let (first_words, complaint) = oneshot::channel();
    tokio::spawn(pass_on(child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?, first_words));
    let (stdin, stdout) = (child.stdin.take(), child.stdout.take());
    let feed = async {
        // It need not read all that it is given.
        if let Some(mut stdin) = stdin {
            let _ = stdin.write_all(&call.input).await;
        }
        Ok(())
    };
    let listen = async {
        let mut output = Vec::new();
        if let Some((stdout, most)) = stdout.zip(call.output_bytes)
            && stdout.take(most + 1).read_to_end(&mut output).await? as u64 > most
        {
            return Err(io::Error::other(format!("it printed more than {most} bytes")));
        }
        Ok(output)
    };
    let ((), output) = tokio::try_join!(feed, listen)?;
    let status = child.wait().await;
    // A mailer may leave a child to deliver.
    leash.0 = None;
    let status = status?;
    if status.code() == Some(CANNOT_RUN.0.into())
        && let Ok(complaint) = complaint.await
        && complaint.starts_with(CANNOT_RUN.1)
    {
        return Err(io::Error::other(complaint.trim_end()));
    }
    status.success().then_some(output).ok_or_else(|| io::Error::other(status.to_string()))
}

/// Copies a program's standard error to the controller's, which may be root's terminal and so is not
/// handed down.
async fn pass_on(mut stderr: ChildStderr, first_words: oneshot::Sender<String>) {
    let (mut first_words, mut chunk) = (Some(first_words), [0; 4096]);
    while let Ok(length @ 1..) = stderr.read(&mut chunk).await {
        let _ = io::stderr().write_all(&chunk[..length]);
        if let Some(first_words) = first_words.take() {
            let _ = first_words.send(String::from_utf8_lossy(&chunk[..length]).into());
        }
    }
}

/// When it is dropped, kills a program and the session that it leads. The program has not been reaped,
/// so its pid names nobody else.
struct Leash(Option<Pid>);

impl Drop for Leash {
    fn drop(&mut self) {
        let Some(program) = self.0 else { return };
        let is_its = |pid| pid == program || session_of(pid) == Some(program);
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = processes.filter_map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?));
        for pid in [program].into_iter().chain(pids).filter(|&pid| is_its(pid)) {
            // A pid may change hands before its pidfd is open.
            if let Ok(pidfd) = pidfd_open(pid, PidfdFlags::empty())
                && is_its(pid)
            {
                let _ = pidfd_send_signal(pidfd, Signal::KILL);
            }
        }
    }
}

/// rustix's `getsid` must not be asked about a kernel thread, whose session is 0.
fn session_of(pid: Pid) -> Option<Pid> {
    let session = nix::unistd::getsid(Some(nix::unistd::Pid::from_raw(pid.as_raw_pid())));
    Pid::from_raw(session.ok()?.as_raw())
}
