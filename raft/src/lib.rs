//! A durable, hash-chained log of opaque records, replicated by Raft.
//!
//! A [`Store`] is one member's copy on a [`Disk`]. Call [`Store::create`] once, and [`Store::open`]
//! at each start. [`Log::start`] joins the store to its peers over a [`Network`], and feeds each
//! committed entry to a [`StateMachine`]. The leader adds records with [`Log::propose`]. A
//! [`LogReader`] reads a copy of the files without a cluster.
//!
//! Threads and randomness come only from the [`Runtime`] and the disk, and time only from tokio's
//! clock, so the same code runs from a seed in a simulator.

mod disk;
mod entry;
mod error;
mod log;
mod peer;
mod runtime;
#[cfg(any(test, feature = "simulation"))]
pub mod simulation;
mod store;
#[cfg(test)]
mod tests;
mod timing;
mod watch;

pub use disk::{Access, Disk, File, LocalDisk, RESERVE};
pub use entry::{
    Attachment, Committed, MAX_ATTACHED_BYTES, MAX_ATTACHMENTS, MAX_BODY_BYTES, Position, Record,
};
pub use error::{ChangeError, Error, NotLeader, ProposeError, StoreError};
pub use log::{Entries, Log, MemberRole, MemberStatus, StateMachine, service};
pub use muster_proto::raft::{Member, PeerReply, PeerRequest};
pub use peer::{Grpc, MAX_MESSAGE_BYTES, Network};
pub use runtime::{ProductionRuntime, Runtime};
#[cfg(any(test, feature = "simulation"))]
pub use simulation::{MemoryDisk, SimulatedProcess, SimulatedRuntime};
pub use store::{AttachmentPacks, Erasure, FrameAddress, LogReader, Store, SyncStats, TornTail};

/// Locks a mutex. A panic elsewhere has already been reported, so it is not raised again here.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
