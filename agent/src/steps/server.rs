//! The port on which a node's agent serves other agents.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use muster_proto::tls::{Credentials, Guests};
use muster_proto::v1::steps_server::{Steps, StepsServer};
use muster_proto::v1::witness_server::WitnessServer;
use muster_proto::v1::{Frame, LiveUsage, Target};
use muster_proto::{CONNECTION_WINDOW_BYTES, FRAME_BYTES};
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use super::{Call, Frames, Local};
use crate::lease::LeaseHolder;

/// Returns the address for others to dial, too. A port that was left to chance is kept in `port_file`
/// and taken again if it is free, since other agents remember it.
pub fn listen(address: &str, node: &str, port_file: &Path) -> io::Result<(TcpIncoming, String)> {
    let asked = address.to_socket_addrs()?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let kept = fs::read_to_string(port_file).ok().and_then(|port| port.parse().ok());
    let port = kept.filter(|_| asked.port() == 0).unwrap_or(asked.port());
    let listener = TcpIncoming::bind(SocketAddr::new(asked.ip(), port))
        .or_else(|_| TcpIncoming::bind(asked))?;
    let bound = listener.local_addr()?;
    if asked.port() == 0 && kept != Some(bound.port()) {
        // Without it, other agents only have to ask the leader again.
        let _ = fs::write(port_file, bound.port().to_string());
    }
    let address = match bound.ip().is_unspecified() {
        true => format!("{node}:{}", bound.port()),
        false => bound.to_string(),
    };
    Ok((listener, address))
}

/// An agent vouches for the users of its host, as it does to controllers.
pub async fn serve(
    credentials: Credentials,
    listener: TcpIncoming,
    local: Local,
    lease: Arc<LeaseHolder>,
) -> anyhow::Result<()> {
    let server = Server::builder()
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        // One connection carries the calls of all another host's users, whom that host limits.
        .max_concurrent_streams(u32::MAX);
    let routes = Routes::new(StepsServer::new(local)).add_service(WitnessServer::from_arc(lease));
    Ok(credentials.serve(server, listener, Guests::Refused, routes).await?)
}

#[tonic::async_trait]
impl Steps for Local {
    type AttachStream = Frames;

    async fn attach(&self, request: Request<Streaming<Frame>>) -> Result<Response<Frames>, Status> {
        let call = Call { is_relayed: true, ..Call::begin(request.into_inner()).await? };
        Local::attach(self, call).await.map(Response::new)
    }

    async fn measure(&self, request: Request<Target>) -> Result<Response<LiveUsage>, Status> {
        Local::measure(self, request.into_inner()).await.map(Response::new)
    }
}
