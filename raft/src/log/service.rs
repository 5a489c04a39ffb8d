//! Serves a member's end of the peer protocol over gRPC.

use muster_proto::raft::peer_server::{Peer, PeerServer};
use muster_proto::raft::{PeerReply, PeerRequest};
use tonic::{Request, Response, Status};

use super::Log;
use crate::{MAX_MESSAGE_BYTES, Runtime};

/// The server for [`Grpc`](crate::Grpc)'s calls. The server trusts every caller, so wrap it in a
/// check that admits only controllers.
pub fn service<R: Runtime>(log: Log<R>) -> PeerServer<Log<R>> {
    PeerServer::new(log).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

#[tonic::async_trait]
impl<R: Runtime> Peer for Log<R> {
    async fn call(&self, request: Request<PeerRequest>) -> Result<Response<PeerReply>, Status> {
        Ok(Response::new(self.answer(request.into_inner()).await))
    }
}
