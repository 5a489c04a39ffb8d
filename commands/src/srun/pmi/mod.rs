//! The interfaces through which an MPI program's ranks find each other. `srun` joins them across nodes.
//!
//! Nothing here does I/O: bytes from a node go in, and bytes for nodes come out.

mod pmix;
mod server;
mod store;
#[cfg(test)]
mod tests;

use muster_proto::v1::Chunk;
use muster_slurm::limits::FENCE_BYTES;
use muster_slurm::pmi::{PmiFramingError, VALUES_RANK};

use self::pmix::PmixHub;
use self::server::PmiServer;
use crate::step_io::TaskLayout;

/// The values of `--mpi`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MpiType {
    #[default]
    None,
    Pmi2,
    Pmix,
}

impl MpiType {
    pub const ALL: [Self; 3] = [Self::None, Self::Pmi2, Self::Pmix];

    /// Any version of PMIx is served by the library that a node has.
    pub fn parse(text: &str) -> Option<Self> {
        match text {
            "" | "none" | "openmpi" => Some(Self::None),
            "pmi2" => Some(Self::Pmi2),
            _ => (text == "pmix" || text.starts_with("pmix_v")).then_some(Self::Pmix),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Pmi2 => "pmi2",
            Self::Pmix => "pmix",
        }
    }
}

/// Why the step cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PmiFailure {
    #[error("task {rank} aborted the MPI program with code {code}{}{message}", if message.is_empty() { "" } else { ": " })]
    Aborted { rank: u32, code: u8, message: String },
    #[error("task {0} broke the PMI protocol: {1}")]
    Malformed(u32, PmiFramingError),
    #[error("task {0} sent a PMI command that is not supported: {1}")]
    Unsupported(u32, String),
    #[error("task {0} ended without MPI_Finalize, so the others would wait for it for ever")]
    ExitedEarly(u32),
    #[error("the PMIx server of task {0} has failed")]
    ServerFailed(u32),
    #[error("the tasks exchange more than {} MiB at once through PMIx", FENCE_BYTES >> 20)]
    TooMuchData,
}

/// Serves one step. Call [`Self::receive`] with what a node sent and [`Self::end`] when a rank exits.
/// At the start and after each call, send the [`Self::answers`].
pub enum ProcessManager {
    Pmi(PmiServer),
    Pmix(PmixHub),
}

impl ProcessManager {
    pub fn new(mpi: MpiType, layout: &TaskLayout) -> Option<Self> {
        match mpi {
            MpiType::None => None,
            MpiType::Pmi2 => Some(Self::Pmi(PmiServer::new(layout.id(), layout.node_of_rank()))),
            MpiType::Pmix => Some(Self::Pmix(PmixHub::new(layout, fastrand::u128(..)))),
        }
    }

    pub fn receive(&mut self, Chunk { rank, data }: &Chunk) -> Result<(), PmiFailure> {
        match self {
            Self::Pmi(server) => server.receive(*rank, data),
            Self::Pmix(hub) => hub.receive(*rank, data),
        }
    }

    pub fn end(&mut self, rank: u32, failed: bool) -> Result<(), PmiFailure> {
        match self {
            Self::Pmi(server) => server.end(rank, failed),
            Self::Pmix(hub) => hub.end(rank, failed),
        }
    }

    /// Takes what is to be sent, in order. A chunk for [`VALUES_RANK`] goes to every node.
    pub fn answers(&mut self) -> Vec<Chunk> {
        match self {
            Self::Pmi(server) => {
                let values = server.values_for_nodes().into_iter().map(|data| (VALUES_RANK, data));
                let all = values.chain(server.answers());
                all.map(|(rank, data)| Chunk { rank, data: data.into() }).collect()
            }
            Self::Pmix(hub) => hub.answers(),
        }
    }
}
