//! How members talk: the seam for the network, and the two ends of a call.

mod client;
mod courtesy;
mod grpc;
mod server;
#[cfg(test)]
mod tests;
mod wire;

use std::io;

use muster_proto::raft::{Member, PeerReply, PeerRequest};

pub(crate) use self::client::Peers;
pub use self::grpc::{Grpc, MAX_MESSAGE_BYTES, service};
pub(crate) use self::server::answer;

/// Carries a request to [`Log::answer`](crate::Log::answer) on another member.
///
/// It may lose, delay, repeat or reorder requests, and need not time out: the caller drops a call
/// that is late.
pub trait Network: Send + Sync + 'static {
    fn call(
        &self,
        to: &Member,
        request: PeerRequest,
    ) -> impl Future<Output = io::Result<PeerReply>> + Send;

    /// Begins whatever would otherwise delay the next call to this member, such as a handshake.
    fn keep_open(&self, _: &Member) {}
}
