//! The peer protocol over gRPC. The caller supplies the channels and serves the service, and so
//! decides who may speak.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::sync::Mutex;

use muster_proto::raft::peer_client::PeerClient;
use muster_proto::raft::peer_server::{Peer, PeerServer};
use muster_proto::raft::{Member, PeerReply, PeerRequest, peer_request::Kind};
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use super::Network;
use crate::{Log, Runtime, lock, timing};

/// Above the largest message, which is one record at its limits.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// Entries have a connection to themselves, so that no heartbeat or vote queues behind megabytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Entries,
    Signals,
}

type Dial = dyn Fn(&Member) -> io::Result<Channel> + Send + Sync;

pub struct Grpc {
    dial: Box<Dial>,
    channels: Mutex<BTreeMap<(u64, Lane), Channel>>,
}

impl Grpc {
    /// `dial` is called twice for each member, and should make a new channel each time: a lazy one,
    /// with a connect timeout and keepalives, so that it mends itself after a partition.
    pub fn new<E: Into<Box<dyn Error + Send + Sync>>>(
        dial: impl Fn(&Member) -> Result<Channel, E> + Send + Sync + 'static,
    ) -> Self {
        Self {
            dial: Box::new(move |member| dial(member).map_err(io::Error::other)),
            channels: Mutex::default(),
        }
    }

    fn channel(&self, to: &Member, lane: Lane) -> io::Result<Channel> {
        if let Some(channel) = lock(&self.channels).get(&(to.id, lane)) {
            return Ok(channel.clone());
        }
        let channel = (self.dial)(to)?;
        lock(&self.channels).insert((to.id, lane), channel.clone());
        Ok(channel)
    }
}

impl Network for Grpc {
    async fn call(&self, to: &Member, request: PeerRequest) -> io::Result<PeerReply> {
        let lane = match &request.kind {
            Some(Kind::Append(append)) if !append.entries.is_empty() => Lane::Entries,
            _ => Lane::Signals,
        };
        let mut client =
            PeerClient::new(self.channel(to, lane)?).max_encoding_message_size(MAX_MESSAGE_BYTES);
        client.call(request).await.map(Response::into_inner).map_err(io::Error::other)
    }

    /// A request of no kind is refused at once, and changes nothing.
    fn keep_open(&self, to: &Member) {
        for channel in [Lane::Entries, Lane::Signals].iter().flat_map(|it| self.channel(to, *it)) {
            let request = PeerRequest { target: to.id, kind: None };
            let call = async move { PeerClient::new(channel).call(request).await };
            tokio::spawn(tokio::time::timeout(timing::CALL, call));
        }
    }
}

/// The server for [`Grpc`]'s calls. It trusts every caller, so wrap it in a check that admits
/// controllers alone.
pub fn service<R: Runtime>(log: Log<R>) -> PeerServer<Log<R>> {
    PeerServer::new(log).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

#[tonic::async_trait]
impl<R: Runtime> Peer for Log<R> {
    async fn call(&self, request: Request<PeerRequest>) -> Result<Response<PeerReply>, Status> {
        Ok(Response::new(self.answer(request.into_inner()).await))
    }
}
