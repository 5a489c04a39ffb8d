//! The protocol between members: the [`Network`] trait, and the client and server ends of a call.

mod client;
mod grpc;
mod pre_vote;
mod server;
#[cfg(test)]
mod tests;
mod wire;

use std::io;

use muster_proto::raft::{Member, PeerReply, PeerRequest};

pub(crate) use self::client::Peers;
pub use self::grpc::{Grpc, MAX_MESSAGE_BYTES};
pub(crate) use self::server::answer;

/// Carries a request to [`Log::answer`](crate::Log::answer) on another member.
///
/// A network may lose, delay, repeat or reorder requests. It need not time out, because the caller
/// drops a late call. It fails with `ConnectionRefused` if, and only if, the member's host has said
/// that nothing listens at the address.
pub trait Network: Send + Sync + 'static {
    fn call(
        &self,
        to: &Member,
        request: PeerRequest,
    ) -> impl Future<Output = io::Result<PeerReply>> + Send;

    /// Begins whatever would otherwise delay the next call to this member, such as a handshake.
    fn keep_open(&self, _: &Member) {}
}
