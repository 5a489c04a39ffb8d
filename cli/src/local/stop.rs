//! Ends a local cluster and its running jobs. The log stays, and with it the queue and the history.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use muster_proto::v1::command::Action;
use muster_proto::v1::{Cancel, JobFilter, JobState};
use nix::sys::signal::Signal;

use super::{CONTROLLERS, DaemonProcess, LOGIN, LocalCluster};

/// How long a daemon has to end after each signal.
const STOP_LIMIT: Duration = Duration::from_secs(5);
/// How long to try to cancel the running jobs. This is longer than an election.
const CANCEL_LIMIT: Duration = Duration::from_secs(1);

impl LocalCluster {
    pub fn down(&self) -> Result<()> {
        self.addresses()?;
        let _lock = self.lock()?;
        let mut nodes = Vec::new();
        for entry in fs::read_dir(self.spool(""))? {
            nodes.push(entry?.file_name().to_string_lossy().into_owned());
        }
        // The nodes stop first, so that no pending job starts in place of a cancelled one.
        self.stop(&nodes)?;
        self.record_cancellations()?;
        for node in &nodes {
            muster_agent::end_all(&self.spool(node))
                .with_context(|| format!("cannot end the jobs on {node}"))?;
        }
        self.stop(&[LOGIN])?;
        self.stop(&CONTROLLERS)
    }

    /// Cancels the running jobs. Without a quorum that fails, and the jobs are later recorded as killed.
    fn record_cancellations(&self) -> Result<()> {
        if DaemonProcess::find(&self.pid_file(LOGIN))?.is_some() {
            let states = [JobState::Configuring, JobState::Running, JobState::Suspended]
                .map(i32::from)
                .to_vec();
            let running = JobFilter { states, ..JobFilter::default() };
            let _ = self
                .client(CANCEL_LIMIT)?
                .execute(Action::Cancel(Cancel { filter: Some(running), ..Cancel::default() }));
        }
        Ok(())
    }

    fn stop(&self, names: &[impl AsRef<str>]) -> Result<()> {
        let mut running = Vec::new();
        for name in names.iter().map(AsRef::as_ref) {
            running
                .extend(DaemonProcess::find(&self.pid_file(name))?.map(|process| (name, process)));
        }
        for (name, process) in &running {
            let asked =
                process.signal(Signal::SIGTERM).and_then(|()| process.signal(Signal::SIGCONT));
            asked.with_context(|| format!("cannot stop {name}"))?;
        }
        for (name, process) in running {
            if !process.wait(STOP_LIMIT) {
                process.signal(Signal::SIGKILL)?;
                ensure!(process.wait(STOP_LIMIT), "{name} does not end");
            }
        }
        let stale =
            names.iter().map(|name| self.pid_file(name.as_ref())).filter(|path| path.exists());
        Ok(stale.into_iter().try_for_each(fs::remove_file)?)
    }
}
