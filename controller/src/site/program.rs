//! Runs a site's program as a real process, through `muster confine`. That command is a new process
//! with none of the controller's memory, and gives up the controller's rights before it executes
//! the program.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use muster_os::Pidfd;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getsid};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::RecvError;

use crate::controller::Controller;
use crate::platform::{Platform, ProgramCall, WarmProgram};

/// The exit status, and the start of the message, with which `muster confine` reports that it did
/// not run the program.
pub const CANNOT_RUN: (u8, &str) = (126, "cannot run ");

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAILERS: [&str; 2] = ["/bin/mail", "/usr/bin/mail"];

impl<P: Platform> Controller<P> {
    /// Runs a site's program, after filling in the call's `user` and `operator_uid`.
    pub(crate) async fn run_program(&self, call: ProgramCall) -> io::Result<Vec<u8>> {
        self.platform.run(self.for_site_user(call)).await
    }

    pub(super) fn for_site_user(&self, call: ProgramCall) -> ProgramCall {
        let state = self.replica.state();
        let operator_uid = state.founded().unwrap_or(&self.founded).operator_uid;
        ProgramCall { user: state.config().slurm_user.clone(), operator_uid, ..call }
    }
}

pub fn system_mailer() -> Option<&'static str> {
    MAILERS.into_iter().find(|path| Path::new(path).is_file())
}

/// Runs a program, and returns its output if it exited with 0. The program cannot reach the
/// `hidden` folders. If the future is dropped, the program is killed with whatever it started.
pub async fn run(call: ProgramCall, hidden: &[PathBuf]) -> io::Result<Vec<u8>> {
    let stdout = call.output_bytes.map_or_else(Stdio::null, |_| Stdio::piped());
    let (mut child, complaint) = spawn(&call, hidden, stdout)?;
    let mut kill_on_drop = KillOnDrop::of(&child);
    let stdin = child.stdin.take();
    let stdout = child.stdout.take();
    let feed = async {
        // The program need not read all of its input.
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
    // A mailer may leave a child running to deliver the mail.
    kill_on_drop.0 = None;
    match status? {
        status if status.success() => Ok(output),
        status => Err(exit_error(status, complaint).await),
    }
}

/// Starts a program. The receiver gets the first words on its standard error.
fn spawn(
    call: &ProgramCall,
    hidden: &[PathBuf],
    stdout: Stdio,
) -> io::Result<(Child, oneshot::Receiver<String>)> {
    let mut child = Command::new("/proc/self/exe")
        .arg0("muster")
        .arg("confine")
        .arg(format!("--user={}", call.user))
        .arg(format!("--operator={}", call.operator_uid))
        .args(call.is_administrative.then_some("--administrative"))
        .args(call.input_variable.map(|name| format!("--input-variable={name}")))
        .args(hidden.iter().flat_map(|folder| [Path::new("--hide"), folder]))
        .args(["--", &call.program])
        .args(&call.arguments)
        .env_clear()
        .env("PATH", PATH)
        .envs(call.variables.iter().cloned())
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(stdout)
        .stderr(Stdio::piped())
        .spawn()?;
    let (first_words, complaint) = oneshot::channel();
    tokio::spawn(forward_stderr(
        child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?,
        first_words,
    ));
    Ok((child, complaint))
}

/// Says how a program ended, or why `muster confine` did not run it.
async fn exit_error(
    status: ExitStatus,
    complaint: impl Future<Output = Result<String, RecvError>>,
) -> io::Error {
    if status.code() == Some(CANNOT_RUN.0.into())
        && let Ok(complaint) = complaint.await
        && complaint.starts_with(CANNOT_RUN.1)
    {
        return io::Error::other(complaint.trim_end());
    }
    io::Error::other(status.to_string())
}

/// A program whose messages pass through its standard input and output, each after its length.
pub struct PipedProgram {
    /// This is dropped before `child`, which may reap the program.
    kill_on_drop: KillOnDrop,
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    complaint: oneshot::Receiver<String>,
}

impl PipedProgram {
    /// The call's `input` and `output_bytes` are not used.
    pub fn start(call: &ProgramCall, hidden: &[PathBuf]) -> io::Result<Self> {
        let (mut child, complaint) = spawn(call, hidden, Stdio::piped())?;
        let kill_on_drop = KillOnDrop::of(&child);
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (input, output) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { kill_on_drop, child, input, output: BufReader::new(output), complaint })
    }

    /// Ends a program that has closed its pipes, and says how it ended.
    async fn end(&mut self) -> io::Error {
        drop(KillOnDrop(self.kill_on_drop.0.take()));
        match self.child.wait().await {
            Ok(status) => exit_error(status, &mut self.complaint).await,
            Err(error) => error,
        }
    }
}

impl WarmProgram for PipedProgram {
    fn is_alive(&mut self) -> bool {
        let is_alive = matches!(self.child.try_wait(), Ok(None));
        // The pid of a program that has been reaped may be used again.
        self.kill_on_drop.0.take_if(|_| !is_alive);
        is_alive
    }

    fn send(&mut self, message: Vec<u8>) -> BoxFuture<'_, io::Result<()>> {
        let frame = [&(message.len() as u32).to_le_bytes()[..], &message].concat();
        Box::pin(async move {
            match self.input.write_all(&frame).await {
                Ok(()) => Ok(()),
                Err(_) => Err(self.end().await),
            }
        })
    }

    fn receive(&mut self, most_bytes: usize) -> BoxFuture<'_, io::Result<Bytes>> {
        Box::pin(async move {
            let Ok(length) = self.output.read_u32_le().await else { return Err(self.end().await) };
            if length as usize > most_bytes {
                return Err(io::Error::other(format!("its answer is over {most_bytes} bytes")));
            }
            let mut message = vec![0; length as usize];
            self.output.read_exact(&mut message).await?;
            Ok(message.into())
        })
    }
}

/// Copies a program's standard error to the controller's. The program does not inherit the
/// descriptor, which may be root's terminal.
async fn forward_stderr(mut stderr: ChildStderr, first_words: oneshot::Sender<String>) {
    let mut first_words = Some(first_words);
    let mut chunk = [0; 4096];
    while let Ok(length @ 1..) = stderr.read(&mut chunk).await {
        let _ = io::stderr().write_all(&chunk[..length]);
        if let Some(first_words) = first_words.take() {
            let _ = first_words.send(String::from_utf8_lossy(&chunk[..length]).into());
        }
    }
}

/// When dropped, kills a program and the session that the program leads. The program has not been
/// reaped, so its pid cannot have been reused.
struct KillOnDrop(Option<Pid>);

impl KillOnDrop {
    fn of(child: &Child) -> Self {
        Self(child.id().and_then(|id| id.try_into().ok().map(Pid::from_raw)))
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let Some(program) = self.0 else { return };
        let is_in_session = |pid| pid == program || getsid(Some(pid)) == Ok(program);
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = processes
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw));
        for pid in [program].into_iter().chain(pids).filter(|&pid| is_in_session(pid)) {
            // A pid may be reused before its pidfd is open, so the session is checked again.
            if let Ok(pidfd) = Pidfd::open(pid)
                && is_in_session(pid)
            {
                let _ = pidfd.signal(Signal::SIGKILL);
            }
        }
    }
}
