//! Muster's protobuf messages, both stored and sent, and the mutual TLS that carries them.
//!
//! `build.rs` generates [`v1`] and [`raft`] from the files in `muster/`; start reading at
//! `event.proto`. [`format`](mod@format) fits a message to an earlier format of the log,
//! [`measure`] bounds a message before it is decoded, [`pages`] splits and joins large answers,
//! [`plain`] frames a command's call to its agent, and [`step_stream`] carries a step's input and output.
//! [`x11`] carries X connections in the same way.

mod address;
pub mod format;
pub mod json;
pub mod measure;
pub mod pages;
pub mod plain;
mod schema;
pub mod step_stream;
pub mod tls;
pub mod x11;

pub use address::Address;

/// The replicated log's own messages.
pub mod raft {
    tonic::include_proto!("muster.raft");
}

/// Events, commands, queries and the agents' protocol.
// The variants of a oneof differ much in size. Each is built once and seldom moved, so boxing would
// gain nothing.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("muster.v1");
}

impl v1::ControllerStatus {
    /// Whether the controller's disk is full, or has only its reserve left.
    pub fn is_out_of_space(&self) -> bool {
        self.disk_full || self.is_on_reserve
    }
}

/// The largest gRPC message that a client, an agent or a controller's API accepts.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// The HTTP/2 window of a connection. It exceeds the windows of all the connection's streams
/// together, so that one unread stream stalls no other.
pub const CONNECTION_WINDOW_BYTES: u32 = (1 << 31) - 1;
/// The HTTP/2 frame size of connections that carry a step's input and output.
pub const FRAME_BYTES: u32 = 256 << 10;
