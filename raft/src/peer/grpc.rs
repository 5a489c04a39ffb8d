//! The peer protocol's client over gRPC. The caller supplies the channels, and so decides how peers
//! are authenticated.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::sync::Mutex;

use muster_proto::raft::peer_client::PeerClient;
use muster_proto::raft::peer_request::Kind;
use muster_proto::raft::{Member, PeerReply, PeerRequest};
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::Network;
use crate::{lock, timing};

/// This exceeds the largest message, which is one record at its limits.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// Entries have a connection to themselves, so that no heartbeat or vote queues behind megabytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PeerChannelKind {
    Entries,
    Control,
}

type Dial = dyn Fn(&Member) -> io::Result<Channel> + Send + Sync;

pub struct Grpc {
    dial: Box<Dial>,
    channels: Mutex<BTreeMap<(u64, PeerChannelKind), Channel>>,
}

impl Grpc {
    /// `dial` is called twice for each member, and should make a new channel each time. The channel
    /// should be lazy, with a connect timeout and keepalives, so that it recovers after a network
    /// partition.
    pub fn new<E: Into<Box<dyn Error + Send + Sync>>>(
        dial: impl Fn(&Member) -> Result<Channel, E> + Send + Sync + 'static,
    ) -> Self {
        Self {
            dial: Box::new(move |member| dial(member).map_err(io::Error::other)),
            channels: Mutex::default(),
        }
    }

    fn channel(&self, to: &Member, traffic: PeerChannelKind) -> io::Result<Channel> {
        if let Some(channel) = lock(&self.channels).get(&(to.id, traffic)) {
            return Ok(channel.clone());
        }
        let channel = (self.dial)(to)?;
        lock(&self.channels).insert((to.id, traffic), channel.clone());
        Ok(channel)
    }
}

/// Keeps the kind of the I/O error that caused a failure.
fn to_io_error(status: Status) -> io::Error {
    let mut causes = std::iter::successors(status.source(), |&cause| cause.source());
    let kind = causes.find_map(|cause| cause.downcast_ref()).map(io::Error::kind);
    io::Error::new(kind.unwrap_or(io::ErrorKind::Other), status)
}

impl Network for Grpc {
    async fn call(&self, to: &Member, request: PeerRequest) -> io::Result<PeerReply> {
        let traffic = match &request.kind {
            Some(Kind::Append(append)) if !append.entries.is_empty() => PeerChannelKind::Entries,
            _ => PeerChannelKind::Control,
        };
        let mut client = PeerClient::new(self.channel(to, traffic)?)
            .max_encoding_message_size(MAX_MESSAGE_BYTES);
        client.call(request).await.map(Response::into_inner).map_err(to_io_error)
    }

    /// Sends a request with no kind, which the peer refuses at once with no effect.
    fn keep_open(&self, to: &Member) {
        for channel in [PeerChannelKind::Entries, PeerChannelKind::Control]
            .iter()
            .flat_map(|traffic| self.channel(to, *traffic))
        {
            let request = PeerRequest { target: to.id, kind: None };
            let call = async move { PeerClient::new(channel).call(request).await };
            tokio::spawn(tokio::time::timeout(timing::CALL, call));
        }
    }
}
