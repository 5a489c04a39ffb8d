//! Muster's stored and spoken messages, and the mutual TLS that carries them.

/// The replicated log's own messages.
pub mod raft {
    tonic::include_proto!("muster.raft");
}
