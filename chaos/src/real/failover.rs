//! `muster-chaos failover`: how long commands stall when the leader is killed, frozen or asked to stop.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use nix::sys::signal::Signal;

use super::users::UIDS;
use super::{BinaryUnderTest, ControllerStorage, LabCluster, Sandbox, tool, until};

const LIMIT: Duration = Duration::from_secs(1);
const LINES: [&str; 3] =
    ["sbatch -o /dev/null --wrap true", "squeue", "sacct -S now-2seconds -o jobid,state"];
/// The pause between one loop's commands. It is short beside a stall, and leaves the cluster some CPU.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, ValueEnum)]
pub enum LeaderSignal {
    /// SIGKILL, and a restart
    Kill,
    /// SIGSTOP, and SIGCONT
    Stop,
    /// SIGTERM, on which the leader hands over, and a restart
    Term,
}

#[derive(Args)]
pub struct FailoverArgs {
    #[arg(long, value_enum, default_value = "kill")]
    pub signal: LeaderSignal,
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub times: u32,
    #[command(flatten)]
    pub binary: BinaryUnderTest,
}

#[derive(Default)]
struct CommandTimings {
    /// For each of `LINES`, when its last finished run began.
    began: [Option<Instant>; LINES.len()],
    longest: Duration,
    commands: u64,
    failures: Vec<String>,
}

impl FailoverArgs {
    pub fn run(&self, sandbox: &Sandbox) -> Result<()> {
        let lab =
            LabCluster::up(sandbox, "failover", &self.binary.path()?, ControllerStorage::Shared)?;
        let timings = Mutex::default();
        let done = AtomicBool::new(false);
        let mut stalls = scope(|scope| {
            for which in 0..LINES.len() {
                let lab = &lab;
                let timings = &timings;
                let done = &done;
                scope.spawn(move || repeat(lab, which, timings, done));
            }
            let stalls: Result<Vec<_>> =
                (1..=self.times).map(|round| self.strike(&lab, &timings, round)).collect();
            done.store(true, Ordering::Relaxed);
            stalls
        })?;
        stalls.sort();
        let median = stalls[stalls.len() / 2];
        let worst = stalls[stalls.len() - 1];
        let CommandTimings { commands, failures, .. } = timings.into_inner()?;
        println!(
            "{} leaders lost: median stall {} ms, worst {} ms; {} of {commands} commands failed",
            self.times,
            median.as_millis(),
            worst.as_millis(),
            failures.len()
        );
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        ensure!(worst < LIMIT, "a command stalled for {LIMIT:?} or more");
        Ok(())
    }

    /// Takes the leader away and brings it back. Returns the longest time that any command took
    /// meanwhile.
    fn strike(
        &self,
        lab: &LabCluster,
        timings: &Mutex<CommandTimings>,
        round: u32,
    ) -> Result<Duration> {
        let all_served = || {
            let since = Some(Instant::now());
            until("every command to be served", || {
                Ok(timings.lock().unwrap().began.iter().all(|began| *began > since).then_some(()))
            })
        };
        all_served()?;
        let (leader, _) = lab.whole()?;
        match self.signal {
            LeaderSignal::Kill => {
                lab.kill(leader)?;
                all_served()?;
                lab.start(leader)?;
            }
            LeaderSignal::Term => {
                lab.end(leader, Signal::SIGTERM)?;
                all_served()?;
                lab.start(leader)?;
            }
            LeaderSignal::Stop => {
                lab.signal(leader, Signal::SIGSTOP)?;
                all_served()?;
                lab.signal(leader, Signal::SIGCONT)?;
            }
        }
        lab.whole()?;
        all_served()?;
        let stall = std::mem::take(&mut timings.lock().unwrap().longest);
        eprintln!("{round:>4}/{}: {leader}, {} ms", self.times, stall.as_millis());
        Ok(stall)
    }
}

fn repeat(lab: &LabCluster, which: usize, timings: &Mutex<CommandTimings>, done: &AtomicBool) {
    while !done.load(Ordering::Relaxed) {
        let began = Instant::now();
        let failure = tool(&mut lab.command(UIDS.start, LINES[which])).err();
        let mut timings = timings.lock().unwrap();
        timings.began[which] = Some(began);
        timings.longest = timings.longest.max(began.elapsed());
        timings.commands += 1;
        timings.failures.extend(failure.map(|error| error.to_string()));
        drop(timings);
        sleep(PAUSE);
    }
}
