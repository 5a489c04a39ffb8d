//! Muster's stored and spoken messages, and the mutual TLS that carries them.

mod address;
pub mod format;
pub mod json;
pub mod lane;
pub mod measure;
pub mod pages;
mod schema;
pub mod tls;

pub use address::Address;

/// The replicated log's own messages.
pub mod raft {
    tonic::include_proto!("muster.raft");
}

/// Events, commands, queries and the agents' protocol.
// A message's variants are as large as what they carry; each is built once and moved little.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("muster.v1");
}

impl v1::ControllerStatus {
    /// Whether its disk is full, or full but for the reserve.
    pub fn is_out_of_space(&self) -> bool {
        self.disk_full || self.is_on_reserve
    }
}

/// The largest gRPC message that a client, an agent or a controller's API accepts.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// An HTTP/2 window above those of all a connection's streams together, so that one unread stream
/// stalls no other.
pub const CONNECTION_WINDOW_BYTES: u32 = (1 << 31) - 1;
/// The HTTP/2 frames of connections that carry a step's input and output.
pub const FRAME_BYTES: u32 = 256 << 10;
