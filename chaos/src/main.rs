//! The `muster-chaos` command, which `cargo chaos` runs.

use std::path::PathBuf;

use clap::Parser;
use muster_chaos::check;
use muster_raft::Reader;

/// Puts Muster under faults, and checks its promises.
#[derive(Parser)]
enum Command {
    /// Checks a controller's log against the rules of the cluster.
    Audit {
        /// A folder of segments: a controller's `log`, or a copy of it.
        folder: PathBuf,
    },
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Audit { folder } => {
            let audit = check::log::audit(Reader::folder(folder)?)?;
            println!("{} jobs, and no rule broken", audit.jobs.len());
            Ok(())
        }
    }
}
