//! The `muster-chaos` command, which `cargo chaos` runs.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use muster_chaos::check;
use muster_chaos::real::{Failover, Run, Sandbox, Saturate};
use muster_raft::Reader;

/// Puts Muster under faults, and checks its promises.
#[derive(Parser)]
enum Command {
    /// Checks a controller's log against the rules of the cluster.
    Audit {
        /// A folder of segments: a controller's `log`, or a copy of it.
        folder: PathBuf,
    },
    /// Has users work on real processes under faults, and checks that nothing is lost. Needs root.
    Run(Run),
    /// Measures how long commands stall when the leader is killed or frozen. Needs root.
    Failover(Failover),
    /// Keeps every core busy, and checks that no election is held. Needs root.
    Saturate(Saturate),
}

fn main() -> anyhow::Result<ExitCode> {
    match Command::parse() {
        Command::Audit { folder } => {
            let audit = check::log::audit(Reader::folder(folder)?)?;
            println!("{} jobs, and no rule broken", audit.jobs.len());
            Ok(ExitCode::SUCCESS)
        }
        Command::Run(it) => Sandbox::hold(|sandbox| it.run(sandbox)),
        Command::Failover(it) => Sandbox::hold(|sandbox| it.run(sandbox)),
        Command::Saturate(it) => Sandbox::hold(|sandbox| it.run(sandbox)),
    }
}
