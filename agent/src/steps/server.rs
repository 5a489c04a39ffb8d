//! The port on which a node's agent serves other agents.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::{fs, io};

use muster_proto::tls::{Identity, Role};
use muster_proto::v1::steps_server::{Steps, StepsServer};
use muster_proto::v1::{Frame, LiveUsage, Target};
use muster_proto::{CONNECTION_WINDOW_BYTES, FRAME_BYTES};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use super::{Call, Frames, Local};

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
    Ok((listener.with_nodelay(Some(true)), address))
}

pub async fn serve(server: Server, listener: TcpIncoming, local: Local) -> anyhow::Result<()> {
    let server = server
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        // One connection carries the calls of all another host's users, whom that host limits.
        .max_concurrent_streams(u32::MAX);
    Ok(server.serve_with_incoming(StepsServer::new(local), listener).await?)
}

/// An agent vouches for the users of its host, as it does to controllers.
fn from_agent<T>(request: Request<T>) -> Result<T, Status> {
    match Identity::of_peer(&request) {
        Some(Identity { role: Role::Agent, .. }) => Ok(request.into_inner()),
        _ => Err(Status::permission_denied("only agents may call")),
    }
}

#[tonic::async_trait]
impl Steps for Local {
    type AttachStream = Frames;

    async fn attach(&self, request: Request<Streaming<Frame>>) -> Result<Response<Frames>, Status> {
        Local::attach(self, Call::begin(from_agent(request)?).await?).await.map(Response::new)
    }

    async fn measure(&self, request: Request<Target>) -> Result<Response<LiveUsage>, Status> {
        Local::measure(self, from_agent(request)?).await.map(Response::new)
    }
}
