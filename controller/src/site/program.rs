//! Runs a site's program as a real process.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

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
}

pub fn system_mailer() -> Option<&'static str> {
    MAILERS.into_iter().find(|path| Path::new(path).is_file())
}

/// Gives what it printed, if it exited with 0. Its standard error is the controller's.
/// If this future is dropped, the program is killed.
pub async fn run(call: Call) -> io::Result<Vec<u8>> {
    let mut child = Command::new(&call.program)
        .args(call.arguments)
        .env_clear()
        .env("PATH", PATH)
        .envs(call.variables)
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(call.output_bytes.map_or_else(Stdio::null, |_| Stdio::piped()))
        .spawn()?;
    let _leash = Leash::on(&child)?;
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
    let ((), output, status) = tokio::try_join!(feed, listen, child.wait())?;
    status.success().then_some(output).ok_or_else(|| io::Error::other(status.to_string()))
}

/// Kills its process when it is dropped.
struct Leash(OwnedFd);

impl Leash {
    fn on(child: &Child) -> io::Result<Self> {
        let pid = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(Self(pidfd_open(pid.ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?))
    }
}

impl Drop for Leash {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
    }
}
