//! `muster adopt`, which the PAM module runs: admits a login only to a node where its user has a job,
//! and moves the login into that job.
//!
//! Only the login's own process can take on the job's mounts and variables. So they are printed for the
//! module, one to a line: `namespace INODE PATH`, and `variable NAME=VALUE`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use muster_client::BlockingClient;
use muster_commands::reconfigure::print_lines;
use muster_proto::v1::{AdoptRequest, X11Display};
use nix::unistd::User;

/// Long enough to outlast a restart of the agent.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct AdoptArgs {
    /// The user who is logging in
    #[arg(long, env = "PAM_USER")]
    user: String,
    /// PAM's phase. In open_session the login is moved; in the others it is only checked
    #[arg(long, env = "PAM_TYPE", default_value = "account")]
    phase: String,
    /// The socket of this node's agent [default: as for Slurm's commands]
    #[arg(long, value_name = "FILE")]
    socket: Option<PathBuf>,
}

impl AdoptArgs {
    pub fn run(self) -> Result<()> {
        let Self { user, phase, socket } = self;
        let uid =
            User::from_name(&user)?.with_context(|| format!("there is no user {user:?}"))?.uid;
        // Root must be able to log in when the agent is broken, so the agent is not asked.
        if uid.is_root() || phase == "close_session" {
            return Ok(());
        }
        // The PAM module runs this command as a child of the process that will start the user's shell.
        let pid = (phase == "open_session").then(std::os::unix::process::parent_id);
        let client = socket.map_or_else(BlockingClient::connect, BlockingClient::at)?;
        let reply =
            client.with_retry_timeout(PATIENCE).adopt(AdoptRequest { uid: uid.as_raw(), pid })?;
        if reply.job.is_none() {
            bail!("Access denied: user {user} (uid={uid}) has no active jobs on this node.");
        }
        if pid.is_none() {
            return Ok(());
        }
        let mut lines =
            Vec::from_iter(reply.namespace.map(|it| format!("namespace {} {}", it.inode, it.path)));
        if let Some(X11Display { name, authority, .. }) = reply.display {
            lines.push(format!("variable DISPLAY={name}"));
            lines.extend(
                (!authority.is_empty()).then(|| format!("variable XAUTHORITY={authority}")),
            );
        }
        print_lines(&lines)
    }
}
