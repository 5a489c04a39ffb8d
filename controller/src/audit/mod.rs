//! Reading the log as an auditor does, from a running controller or from a copy of its files, and what a
//! controller does for auditors unasked.

mod archive;
mod chores;
mod copy;
mod events;
mod inspection;
mod secrets;
mod verify;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

pub use archive::{Archive, Past};
pub use copy::{Copy, Events, Progress};
use muster_core::audit::Retention;
use muster_slurm::units::Time;
pub use verify::{Verifier, damage};

/// What a controller keeps for all that.
#[derive(Default)]
pub(crate) struct Auditing {
    recent: Arc<Mutex<events::Recent>>,
    /// Held while it checks its files.
    inspecting: tokio::sync::Mutex<()>,
    /// One more than the last `history_revision` at which no erasure was left to do.
    shredded: AtomicU64,
    /// Under this retention, all that was last used before this time has been dealt with.
    swept: Mutex<Option<(Retention, Time)>>,
}
