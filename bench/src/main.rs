//! The `muster-bench` command.

mod accounting;
mod cluster;
mod decisions;
mod floors;
mod history;
mod hostile;
mod idle;
mod limits;
mod lua;
mod measure;
mod offline_leader;
mod quality;
mod readings;
mod receipts;
mod replay;
mod sampling;
mod scale;
mod starts;
mod suspects;
mod workload;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

/// The same allocator as in `muster`.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures Muster. Build it with `--release`, along with `muster`.
#[derive(Parser)]
enum Command {
    /// Drives three controllers with many light agents and a long queue
    Scale(scale::ScaleArgs),
    #[command(hide = true)]
    Fleet(scale::FleetArgs),
    /// Times one unavoidable part of the work by itself
    #[command(subcommand)]
    Floor(floors::Floor),
    /// Times the scheduler alone, as the queue and the cluster grow
    Decisions,
    /// Times a plan, `squeue` and `why` in a full cluster, without the network
    Readings,
    /// Times `sacct` on a long history, and on one a tenth as long
    Accounting {
        #[arg(long, default_value_t = 5_000_000)]
        jobs: u32,
    },
    /// Times `muster receipt` in a long log, and measures the receipts
    Receipts {
        #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
        jobs: u32,
    },
    /// Times one user's `sbatch` while another sends the most costly requests there are. Needs root
    Hostile {
        #[arg(long, default_value_t = 4)]
        minutes: u64,
    },
    /// Measures the manual's limits, each at a tenth and in full. Needs root
    Limits {
        /// Only those whose names hold any of these
        only: Vec<String>,
    },
    /// Times `sbatch` with and without a job_submit.lua
    Lua,
    /// Times `srun true` and `sbatch --wait` under this build and under another, in turns
    Starts {
        /// The other build's `muster`
        other: PathBuf,
    },
    /// What the daemons of four nodes cost while they wait
    Idle,
    /// What sampling costs a node with 64 running jobs. Takes 80 s, and needs `cc`
    Sampling,
    /// Compares schedules of one generated month: first in first out, Muster's backfill, and EASY
    Quality {
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// How well `muster suspects` finds bad nodes in generated months, and what avoiding them saves
    Suspects(suspects::SuspectsArgs),
    /// Times `muster log verify` and `muster at` on a long log, and on one a tenth as long
    Replay {
        #[arg(long, default_value_t = 1_000_000)]
        jobs: u32,
        /// How many jobs are submitted in each entry of the log
        #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=256))]
        batch: u32,
        /// Where the logs are kept for the next run [default: a temporary folder]
        #[arg(long)]
        folder: Option<PathBuf>,
    },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Scale(scale) => scale.run(),
        Command::Fleet(fleet) => fleet.run(),
        Command::Floor(floor) => floor.run(),
        Command::Decisions => decisions::run(),
        Command::Readings => readings::run(),
        Command::Accounting { jobs } => accounting::run(jobs),
        Command::Receipts { jobs } => receipts::run(jobs),
        Command::Hostile { minutes } => hostile::run(minutes),
        Command::Limits { only } => limits::run(&only),
        Command::Lua => lua::run(),
        Command::Starts { other } => starts::run(&other),
        Command::Idle => idle::run(),
        Command::Sampling => sampling::run(),
        Command::Quality { seed } => quality::run(seed),
        Command::Suspects(suspects) => suspects.run(),
        Command::Replay { jobs, batch, folder } => {
            let temporary = tempfile::tempdir()?;
            replay::run(folder.as_deref().unwrap_or(temporary.path()), jobs, batch)
        }
    }
}
