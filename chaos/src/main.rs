//! The `muster-chaos` command, which `cargo chaos` runs.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use muster_chaos::real::{ChaosRunArgs, FailoverArgs, Sandbox, SaturateArgs};
use muster_chaos::{check, planted, sim};
use muster_raft::LogReader;

/// Puts Muster under faults, and checks its promises.
#[derive(Parser)]
enum Command {
    /// Runs the simulator on many seeds, and counts what happened.
    Seeds {
        count: u32,
        #[arg(long, default_value_t = 0)]
        first: u32,
        /// Stop after this many seeds have failed.
        #[arg(long, default_value_t = 1)]
        failures: usize,
    },
    /// Runs the simulator on one seed, and prints its timeline.
    Seed { seed: u64 },
    /// Plants bugs in a copy of the source, and shows which checker catches each.
    Planted {
        /// The most seeds to try on one bug.
        #[arg(long, default_value_t = 1000)]
        seeds: u32,
        /// The bugs to try [default: all]
        names: Vec<String>,
    },
    /// Checks a controller's log against the rules of the cluster.
    LogAudit {
        /// A folder of segments: a controller's `log`, or a copy of it.
        folder: PathBuf,
    },
    /// Has users work on real processes under faults, and checks that nothing is lost. Needs root.
    Run(ChaosRunArgs),
    /// Measures how long commands stall when the leader is killed or frozen. Needs root.
    Failover(FailoverArgs),
    /// Keeps every core busy, and checks that no election is held. Needs root.
    Saturate(SaturateArgs),
}

fn main() -> anyhow::Result<ExitCode> {
    let passed = match Command::parse() {
        Command::Seeds { count, first, failures } => {
            let seeds = u64::from(first)..u64::from(first) + u64::from(count);
            let campaign = sim::campaign(seeds, failures.max(1), |done| {
                if done.is_multiple_of(500) {
                    eprintln!("{done} of {count} seeds");
                }
            });
            print!("{campaign}");
            campaign.failures.is_empty()
        }
        Command::Seed { seed } => {
            let report = sim::run(seed);
            println!("{}{report}", report.timeline);
            report.violation.is_none()
        }
        Command::Planted { seeds, names } => planted::hunt(seeds, &names)?,
        Command::LogAudit { folder } => {
            let audit = check::log::audit(LogReader::folder(folder)?)?;
            println!("{} jobs, and no rule broken", audit.jobs.len());
            true
        }
        Command::Run(args) => return Sandbox::hold(|sandbox| args.run(sandbox)),
        Command::Failover(args) => return Sandbox::hold(|sandbox| args.run(sandbox)),
        Command::Saturate(args) => return Sandbox::hold(|sandbox| args.run(sandbox)),
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
