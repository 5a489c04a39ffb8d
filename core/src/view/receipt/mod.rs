//! What a receipt proves: a job's record, and the leaf of the log's Merkle tree that holds it.
//!
//! Checkpoints that were signed years ago cover these leaves. So a log must give the same leaves in
//! every release, and nothing here may depend on the facts, on a policy or on how commands print.
//! docs/receipts.md is the specification.

mod leaf;
mod record;
mod tasks;

pub use leaf::{Leaf, LeafLines};
pub use record::{JobRecord, records_after};
