//! `muster-chaos saturate`: checks that a cluster holds no election on a machine with no idle time.

use std::process::{Child, Command};
use std::thread::{available_parallelism, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::users::UIDS;
use super::{BinaryUnderTest, ControllerStorage, LabCluster, Sandbox, minutes, tool};

const BUSY_LOOPS_PER_CORE: usize = 4;
const PAUSE: Duration = Duration::from_millis(250);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct SaturateArgs {
    #[arg(long = "minutes", value_name = "N", default_value = "10", value_parser = minutes)]
    pub span: Duration,
    #[command(flatten)]
    pub binary: BinaryUnderTest,
}

impl SaturateArgs {
    pub fn run(&self, sandbox: &Sandbox) -> Result<()> {
        let lab =
            LabCluster::up(sandbox, "saturate", &self.binary.path()?, ControllerStorage::Shared)?;
        let (leader, term) = lab.whole()?;
        let count = BUSY_LOOPS_PER_CORE * available_parallelism()?.get();
        let _busy_loops = (0..count).map(|_| BusyLoop::start()).collect::<Result<Vec<_>>>()?;
        let began = Instant::now();
        let before = cpu_ticks()?;
        let mut jobs = 0;
        let mut shown = began;
        while began.elapsed() < self.span {
            for line in ["sbatch -o /dev/null --wrap true", "squeue"] {
                tool(&mut lab.command(UIDS.start, line))?;
            }
            jobs += 1;
            let latest = lab.statuses()?.iter().map(|status| status.term).max();
            ensure!(latest <= Some(term), "an election was held after {:.0?}", began.elapsed());
            if shown.elapsed() > PROGRESS_INTERVAL {
                shown = Instant::now();
                eprintln!("{:>5} s: {jobs} jobs, still term {term}", began.elapsed().as_secs());
            }
            sleep(PAUSE);
        }
        let after = cpu_ticks()?;
        ensure!(lab.whole()? == (leader, term), "an election was held at the end");
        println!(
            "no election in {:.0?} with {count} busy loops, {:.1}% idle time and {jobs} jobs",
            self.span,
            100.0 * (after.0 - before.0) as f64 / (after.1 - before.1) as f64
        );
        Ok(())
    }
}

/// The machine's idle time, and all of its time.
fn cpu_ticks() -> Result<(u64, u64)> {
    let text = std::fs::read_to_string("/proc/stat")?;
    let ticks = text.split_whitespace().skip(1).take(8).map(str::parse);
    let ticks = ticks.collect::<Result<Vec<u64>, _>>()?;
    Ok((*ticks.get(3).context("/proc/stat has no idle time")?, ticks.iter().sum()))
}

struct BusyLoop(Child);

impl BusyLoop {
    /// Starts the loop in a session of its own, as each daemon is, since the kernel may divide CPU time
    /// by session.
    fn start() -> Result<Self> {
        Ok(Self(Command::new("setsid").args(["sh", "-c", "while :; do :; done"]).spawn()?))
    }
}

impl Drop for BusyLoop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
