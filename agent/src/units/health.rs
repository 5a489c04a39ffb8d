//! Runs `HealthCheckProgram`. The program drains the node itself when necessary, so its exit status
//! is only logged.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use muster_proto::v1::Site;
use tokio::process::Command;
use tokio::select;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::warn;

use super::stages::UnitStages;
use crate::blocking::blocking;
use crate::hardware::node_name;
use crate::machine::process::{descendants_of, signal_each};
use crate::spool::CommandSymlinks;

const LIMIT: Duration = Duration::from_secs(60);

pub struct HealthCheck {
    pub node: String,
    pub slurm_conf: Option<PathBuf>,
    pub stages: UnitStages,
}

impl HealthCheck {
    /// Runs the first check as soon as a leader has named the program, sets `is_checked` when it
    /// ends, and then repeats the check at the configured interval.
    pub async fn repeat(
        mut self,
        mut site: watch::Receiver<Site>,
        is_checked: watch::Sender<bool>,
    ) {
        let mut last: Option<Instant> = None;
        loop {
            let hooks = site.borrow_and_update().hooks.clone().unwrap_or_default();
            let interval = Duration::from_secs(hooks.health_check_interval_s.into());
            let is_wanted =
                !hooks.health_check.is_empty() && (last.is_none() || !interval.is_zero());
            select! {
                changed = site.changed() => if changed.is_ok() { continue } else { return },
                () = sleep_until(last.map_or_else(Instant::now, |at| at + interval)), if is_wanted => {}
            }
            let is_skipped = match self.stages.jobs().is_empty() {
                true => hooks.health_check_skips_idle,
                false => hooks.health_check_skips_busy,
            };
            self.node = node_name(Some(&site.borrow()), &self.node).to_owned();
            let is_first = last.replace(Instant::now()).is_none();
            if (is_first || !is_skipped)
                && let Err(error) = self.run(&hooks.health_check, LIMIT).await
            {
                warn!("HealthCheckProgram {}: {error}", hooks.health_check);
            }
            if is_first {
                is_checked.send_replace(true);
            }
        }
    }

    async fn run(&self, program: &str, limit: Duration) -> io::Result<()> {
        let mut command = Command::new(program);
        command.env_clear().env("SLURMD_NODENAME", &self.node);
        for (name, value) in CommandSymlinks::in_spool(self.stages.spool()).hook_variables() {
            command.env(OsStr::from_bytes(&name), OsStr::from_bytes(&value));
        }
        command.envs(self.slurm_conf.iter().map(|path| ("SLURM_CONF", path)));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command.current_dir("/").process_group(0).kill_on_drop(true);
        // The program may be on a file server that hangs.
        let mut child = blocking(move || command.spawn()).await?;
        match timeout(limit, child.wait()).await {
            Ok(Ok(status)) if status.success() => Ok(()),
            Ok(status) => Err(io::Error::other(status?.to_string())),
            Err(_) => {
                // The pid is not reused until the child is reaped. All processes are stopped first,
                // so that none forks during the kill.
                let pid = child.id().ok_or(io::ErrorKind::NotFound)? as i32;
                let processes = || descendants_of(pid).into_iter().chain([pid]).collect();
                signal_each(processes, &[libc::SIGSTOP]);
                signal_each(processes, &[libc::SIGKILL]);
                Err(io::Error::other(format!("killed after {} s", limit.as_secs())))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[tokio::test]
    async fn a_check_that_hangs_is_killed_with_its_children() {
        let folder = tempfile::tempdir().unwrap();
        let [program, lock] = ["check", "lock"].map(|name| folder.path().join(name));
        fs::write(&program, format!("#!/bin/sh\nflock {lock:?} sleep 600 & wait")).unwrap();
        fs::set_permissions(&program, Permissions::from_mode(0o755)).unwrap();
        let stages = UnitStages::new(folder.path());
        let check = HealthCheck { node: "n1".into(), slurm_conf: None, stages };
        let error = check.run(program.to_str().unwrap(), Duration::from_secs(1)).await.unwrap_err();
        assert_eq!(error.to_string(), "killed after 1 s");
        File::create(lock).unwrap().lock().unwrap();
    }
}
