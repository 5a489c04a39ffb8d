//! Where a job's X clients find their display's cookie. A process of the job's owner writes it there,
//! and another removes it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Stdio;
use std::time::Duration;

use muster_proto::v1::{Payload, User};
use muster_proto::x11::authority::{AuthorityEntry, LOCAL};
use muster_proto::x11::setup::COOKIE_SCHEME;
use nix::unistd::{self, gethostname};
use prost::Message;

use crate::machine::process::DEFAULT_PATH;
use crate::machine::random_tag;
use crate::supervisor::environment::Variables;
use crate::supervisor::fault::{OrFault, StartFault};
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::process::account;
use crate::supervisor::process::start::TaskProcess;
use crate::supervisor::{hooks, sys};

const REMOVAL_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Message)]
pub struct CookieFile {
    #[prost(message, required, tag = "1")]
    owner: User,
    /// A file of its own, or empty for an entry in `~/.Xauthority`.
    #[prost(string, tag = "2")]
    pub path: String,
    #[prost(uint32, tag = "3")]
    display: u32,
}

impl CookieFile {
    pub fn name(job: &LaunchedJob, display: u16) -> io::Result<Self> {
        let random = random_tag()?;
        let own = (!job.site.x11_uses_home).then(|| format!("/tmp/.Xauthority-{random}"));
        Ok(Self {
            owner: job.owner.clone(),
            path: own.unwrap_or_default(),
            display: display.into(),
        })
    }

    /// The process's progress is `Kind::Ran` once the cookie is written.
    pub fn start_writing(&self, job: &LaunchedJob, cookie: &[u8]) -> io::Result<TaskProcess> {
        TaskProcess::start(job, None, &[], |setup| {
            setup.become_owner(&Payload::default(), || Ok(()))?;
            let place = if self.path.is_empty() { "~/.Xauthority with xauth" } else { &self.path };
            let written = self.write(cookie).and_then(|()| setup.report_ready());
            written.or_fault(StartFault::job, format!("cannot write {place}"))?;
            sys::exit(0)
        })
    }

    fn write(&self, cookie: &[u8]) -> io::Result<()> {
        let number = self.display.to_string();
        if self.path.is_empty() {
            let digits = hex::encode(cookie);
            return self.edit_home(&format!("add unix:{number} {COOKIE_SCHEME} {digits}\n"));
        }
        let host = gethostname()?;
        let entry = AuthorityEntry {
            family: LOCAL,
            address: host.as_bytes(),
            number: number.as_bytes(),
            scheme: COOKIE_SCHEME.as_bytes(),
            cookie,
        };
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&self.path)?;
        file.write_all(&entry.encode())
    }

    /// Other hosts write to the same file, and `xauth` takes the locks that they do. It reads the
    /// command from its input, where no other user can see it.
    fn edit_home(&self, line: &str) -> io::Result<()> {
        let account = unistd::User::from_uid(self.owner.uid.into())?;
        let home = account.ok_or_else(|| io::Error::other("the user has no home here"))?.dir;
        let variables = Variables::from([("PATH".into(), DEFAULT_PATH.into())]);
        let mut command = hooks::command("xauth".as_ref(), &variables);
        command.env("HOME", home).args(["-q", "source", "-"]).stdin(Stdio::piped());
        let mut xauth = command.spawn()?;
        let sent = xauth.stdin.take().map_or(Ok(()), |mut input| input.write_all(line.as_bytes()));
        match xauth.wait()? {
            status if status.success() => sent,
            status => Err(io::Error::other(format!("it failed with {status}"))),
        }
    }

    /// A cookie that stays is worth nothing once its display has closed.
    pub fn remove(&self) {
        account::run_as(&self.owner, REMOVAL_LIMIT, || match self.path.is_empty() {
            true => self.edit_home(&format!("remove unix:{}\n", self.display)),
            false => fs::remove_file(&self.path),
        });
    }
}
