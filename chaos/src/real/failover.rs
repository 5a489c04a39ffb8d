//! `muster-chaos failover`: how long commands stall when the leader is killed, frozen or asked to stop.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use rustix::process::Signal;

use super::users::UIDS;
use super::{Binary, Lab, Sandbox, Storage, tool, until};

const LIMIT: Duration = Duration::from_secs(1);
const LINES: [&str; 3] =
    ["sbatch -o /dev/null --wrap true", "squeue", "sacct -S now-2seconds -o jobid,state"];
/// Between one loop's commands: short beside a stall, and enough to leave the cluster some CPU.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, ValueEnum)]
pub enum Blow {
    /// SIGKILL, and a restart
    Kill,
    /// SIGSTOP, and SIGCONT
    Stop,
    /// SIGTERM, on which the leader hands over, and a restart
    Term,
}

#[derive(Args)]
pub struct Failover {
    #[arg(long, value_enum, default_value = "kill")]
    pub signal: Blow,
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub times: u32,
    #[command(flatten)]
    pub binary: Binary,
}

#[derive(Default)]
struct Tally {
    /// For each of `LINES`, when the last one to finish began.
    began: [Option<Instant>; LINES.len()],
    longest: Duration,
    commands: u64,
    failures: Vec<String>,
}

impl Failover {
    pub fn run(&self, sandbox: &Sandbox) -> Result<()> {
        let lab = Lab::up(sandbox, "failover", &self.binary.path()?, Storage::Shared)?;
        let (tally, done) = (Mutex::default(), AtomicBool::new(false));
        let mut stalls = scope(|scope| {
            for which in 0..LINES.len() {
                let (lab, tally, done) = (&lab, &tally, &done);
                scope.spawn(move || repeat(lab, which, tally, done));
            }
            let stalls: Result<Vec<_>> =
                (1..=self.times).map(|round| self.strike(&lab, &tally, round)).collect();
            done.store(true, Ordering::Relaxed);
            stalls
        })?;
        stalls.sort();
        let (median, worst) = (stalls[stalls.len() / 2], stalls[stalls.len() - 1]);
        let Tally { commands, failures, .. } = tally.into_inner()?;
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

    /// The longest that any command took, from its start to its exit, until the old leader was back.
    fn strike(&self, lab: &Lab, tally: &Mutex<Tally>, round: u32) -> Result<Duration> {
        let all_served = || {
            let since = Some(Instant::now());
            until("every command to be served", || {
                Ok(tally.lock().unwrap().began.iter().all(|began| *began > since).then_some(()))
            })
        };
        all_served()?;
        let (leader, _) = lab.whole()?;
        match self.signal {
            Blow::Kill => {
                lab.kill(leader)?;
                all_served()?;
                lab.start(leader)?;
            }
            Blow::Term => {
                lab.end(leader, Signal::TERM)?;
                all_served()?;
                lab.start(leader)?;
            }
            Blow::Stop => {
                lab.signal(leader, Signal::STOP)?;
                all_served()?;
                lab.signal(leader, Signal::CONT)?;
            }
        }
        lab.whole()?;
        all_served()?;
        let stall = std::mem::take(&mut tally.lock().unwrap().longest);
        eprintln!("{round:>4}/{}: {leader}, {} ms", self.times, stall.as_millis());
        Ok(stall)
    }
}

fn repeat(lab: &Lab, which: usize, tally: &Mutex<Tally>, done: &AtomicBool) {
    while !done.load(Ordering::Relaxed) {
        let began = Instant::now();
        let failure = tool(&mut lab.command(UIDS.start, LINES[which])).err();
        let mut tally = tally.lock().unwrap();
        tally.began[which] = Some(began);
        tally.longest = tally.longest.max(began.elapsed());
        tally.commands += 1;
        tally.failures.extend(failure.map(|error| error.to_string()));
        drop(tally);
        sleep(PAUSE);
    }
}
