//! The commands over the log's Merkle tree: its key, its checkpoints and jobs' receipts.

mod checkpoint;
mod files;
mod receipt;
mod record;

pub use checkpoint::{LogCheckpointArgs, print_log_key};
pub use files::read_key;
pub use receipt::ReceiptArgs;
