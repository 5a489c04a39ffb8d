//! Programs that each do one unavoidable part of Muster's work and nothing else. What they cost is a
//! floor for the real thing.

mod bare_leader;
mod calls;
mod commit;
mod failover;
mod launch;
mod queue;
mod srun;
mod state;

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Floor {
    /// A new process, and one record that is synced on two of three hosts
    Commit,
    /// Scripts in cgroups of their own, each with a synced exit status. Needs root and cgroup v1
    Launch,
    /// The submissions of `scale`, with only their transport and their log
    Calls,
    /// The sessions of 10,000 nodes, opened with a leader that has no state and ended by its death
    Failover,
    #[command(hide = true)]
    BareLeader { site: PathBuf },
    /// A new process, the commits of a start and an end, and a task in cgroups. Needs root and cgroup v1
    Srun,
    /// 9,000 rows that pass through an agent and are printed
    Queue,
    /// The core alone, on the workload of `scale`
    State {
        #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(20..=65_536))]
        nodes: u32,
        #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1000..=1_500_000))]
        jobs: u32,
    },
}

impl Floor {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Commit => commit::run(),
            Self::Launch => launch::run(),
            Self::Calls => calls::run(),
            Self::Failover => failover::run(),
            Self::BareLeader { site } => failover::lead(&site),
            Self::Srun => srun::run(),
            Self::Queue => queue::run(),
            Self::State { nodes, jobs } => state::run(nodes, jobs as usize),
        }
    }
}
