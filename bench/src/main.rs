//! The `muster-bench` command.

mod history;
mod replay;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

/// Measures Muster. Build it with `--release`, along with `muster`.
#[derive(Parser)]
enum Command {
    /// Times `muster log verify` and `muster at` on a long log, and on one a tenth as long.
    Replay {
        #[arg(long, default_value_t = 1_000_000)]
        jobs: u32,
        /// How many jobs are submitted in each entry of the log.
        #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=256))]
        batch: u32,
        /// Where the logs are kept for the next run [default: a temporary folder]
        #[arg(long)]
        folder: Option<PathBuf>,
    },
}

fn main() -> Result<()> {
    let Command::Replay { jobs, batch, folder } = Command::parse();
    let temporary = tempfile::tempdir()?;
    replay::run(folder.as_deref().unwrap_or(temporary.path()), jobs, batch)
}
