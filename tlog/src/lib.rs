//! The C2SP formats of a transparency log, and the rule by which a witness cosigns. The crate knows
//! nothing of jobs, and does no I/O.
//!
//! | Module | Specification |
//! |---|---|
//! | [`tree`] | The Merkle tree of RFC 6962 |
//! | `key`, `note` | signed-note |
//! | `checkpoint` | tlog-checkpoint and tlog-cosignature |
//! | `inclusion` | tlog-proof |
//! | [`witness`] | tlog-witness |
//!
//! Each type is read with `parse` and written with `to_string`.

mod checkpoint;
mod inclusion;
mod key;
mod note;
#[cfg(test)]
mod tests;
mod text;
pub mod witness;

pub use checkpoint::{SignedCheckpoint, TreeCheckpoint, origin};
pub use inclusion::InclusionProof;
pub use key::{KeyRole, SigningKey, VerifierKey};
pub use note::NoteSignature;
pub use text::Malformed;
pub use tlog_tiles::tlog as tree;

/// Why something that is well formed proves nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unproven {
    #[error("the checkpoint has no signature by the key {0}")]
    Unsigned(String),
    #[error("the signature by {0} does not fit the checkpoint")]
    BadSignature(String),
    #[error("the checkpoint is of the log {origin}, and the key is of the log {key}")]
    OtherLog { origin: String, key: String },
    #[error("the record is not in the checkpoint's tree")]
    NotIncluded,
}
