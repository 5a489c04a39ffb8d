//! `muster-chaos saturate`: a machine with no idle time must hold no election.

use std::process::{Child, Command};
use std::thread::{available_parallelism, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::users::UIDS;
use super::{Binary, Lab, Sandbox, Storage, minutes, tool};

const SPINNERS_PER_CORE: usize = 4;
const PAUSE: Duration = Duration::from_millis(250);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Saturate {
    #[arg(long = "minutes", value_name = "N", default_value = "10", value_parser = minutes)]
    pub span: Duration,
    #[command(flatten)]
    pub binary: Binary,
}

impl Saturate {
    pub fn run(&self, sandbox: &Sandbox) -> Result<()> {
        let lab = Lab::up(sandbox, "saturate", &self.binary.path()?, Storage::Shared)?;
        let (leader, term) = lab.whole()?;
        let count = SPINNERS_PER_CORE * available_parallelism()?.get();
        let _spinners = (0..count).map(|_| Spinner::start()).collect::<Result<Vec<_>>>()?;
        let (began, before) = (Instant::now(), cpu_ticks()?);
        let (mut jobs, mut shown) = (0, began);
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

struct Spinner(Child);

impl Spinner {
    /// In a session of its own, as each daemon is, since the kernel may share CPU time out by session.
    fn start() -> Result<Self> {
        Ok(Self(Command::new("setsid").args(["sh", "-c", "while :; do :; done"]).spawn()?))
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
