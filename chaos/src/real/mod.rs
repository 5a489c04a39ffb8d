//! Faults on real processes. A [`LabCluster`] runs inside a [`Sandbox`]. The `run`, `failover` and
//! `saturate` commands use it through Muster's own commands while they inject faults.

mod damage;
mod disk;
mod evidence;
mod failover;
mod faults;
mod findings;
mod lab;
mod moments;
mod network;
mod run;
mod sandbox;
mod saturate;
mod timer;
mod users;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
pub use damage::FileDamage;
pub use disk::FillableDisk;
pub use failover::{FailoverArgs, LeaderSignal};
pub use lab::{ControllerStorage, LabCluster, NODE_TIMEOUT, NODES};
pub use network::NetworkCut;
pub use run::ChaosRunArgs;
pub use sandbox::Sandbox;
pub use saturate::SaturateArgs;

const POLL: Duration = Duration::from_millis(25);
const MOST_MINUTES: f64 = 240.0;

#[derive(clap::Args)]
pub struct BinaryUnderTest {
    /// The binary to test [default: the one beside this program]
    #[arg(long, value_name = "PATH")]
    pub muster: Option<PathBuf>,
}

impl BinaryUnderTest {
    fn path(&self) -> Result<PathBuf> {
        let beside = std::env::current_exe()?.with_file_name("muster");
        let path = self.muster.clone().unwrap_or(beside);
        ensure!(path.is_file(), "there is no {}: build it, or give --muster", path.display());
        Ok(path)
    }
}

fn minutes(text: &str) -> Result<Duration, String> {
    let number = text.parse().ok().filter(|&number| 0.0 < number && number <= MOST_MINUTES);
    let number: f64 = number.ok_or(format!("expected more than 0 and at most {MOST_MINUTES}"))?;
    Ok(Duration::from_secs_f64(60.0 * number))
}

/// Runs a command that must succeed, and returns what it printed.
pub fn tool(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} {:?} failed ({}): {}",
        command.get_args().collect::<Vec<_>>(),
        output.status,
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
}

/// Polls `look` until it returns a value.
pub fn until<T>(what: &str, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + lab::PATIENCE;
    loop {
        if let Some(seen) = look()? {
            return Ok(seen);
        }
        ensure!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(POLL);
    }
}
