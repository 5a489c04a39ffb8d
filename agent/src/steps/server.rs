//! The port on which a node's agent serves other agents.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use muster_proto::tls::{AnonymousPeers, Credentials, Identity};
use muster_proto::v1::steps_server::{Steps, StepsServer};
use muster_proto::v1::witness_server::WitnessServer;
use muster_proto::v1::{Delivered, FilePart, Frame, LiveUsage, Target};
use muster_proto::{CONNECTION_WINDOW_BYTES, FRAME_BYTES};
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use super::{AttachCall, Frames, StepCallers};
use crate::session::lease_holder::LeaseHolder;

/// Returns the listener and the address for other agents to dial. A port that the kernel chose is
/// saved in `port_file` and reused if it is free, because other agents cache it.
pub fn listen(address: &str, node: &str, port_file: &Path) -> io::Result<(TcpIncoming, String)> {
    let asked = address.to_socket_addrs()?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let kept = fs::read_to_string(port_file).ok().and_then(|port| port.parse().ok());
    let port = kept.filter(|_| asked.port() == 0).unwrap_or(asked.port());
    let listener = TcpIncoming::bind(SocketAddr::new(asked.ip(), port))
        .or_else(|_| TcpIncoming::bind(asked))?;
    let bound = listener.local_addr()?;
    if asked.port() == 0 && kept != Some(bound.port()) {
        // If the write fails, other agents only have to ask the leader again.
        let _ = fs::write(port_file, bound.port().to_string());
    }
    let address = match bound.ip().is_unspecified() {
        true => format!("{node}:{}", bound.port()),
        false => bound.to_string(),
    };
    Ok((listener, address))
}

/// Serves steps and lease witnesses.
pub async fn serve(
    credentials: Credentials,
    listener: TcpIncoming,
    callers: Arc<StepCallers>,
    lease: Arc<LeaseHolder>,
) -> anyhow::Result<()> {
    let server = Server::builder()
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        // One connection carries the calls of all users of another host, and that host limits them.
        .max_concurrent_streams(u32::MAX);
    let routes = Routes::new(StepsServer::new(StepService(callers)))
        .add_service(WitnessServer::from_arc(lease));
    Ok(credentials.serve(server, listener, AnonymousPeers::Refused, routes).await?)
}

struct StepService(Arc<StepCallers>);

#[tonic::async_trait]
impl Steps for StepService {
    type AttachStream = Frames;

    async fn attach(&self, request: Request<Streaming<Frame>>) -> Result<Response<Frames>, Status> {
        let peer = Identity::of_caller(&request)?;
        let mut call = AttachCall::begin(request.into_inner()).await?;
        let withdrawn = self.0.admit(peer, call.target()?).await?;
        let call = AttachCall { is_relayed: true, withdrawn, ..call };
        self.0.local.attach(call).await.map(Response::new)
    }

    async fn deliver(&self, request: Request<FilePart>) -> Result<Response<Delivered>, Status> {
        let target = request.get_ref().target.clone().unwrap_or_default();
        drop(self.0.admit(Identity::of_caller(&request)?, &target).await?);
        self.0.local.deliver(request.into_inner()).await.map(Response::new)
    }

    async fn measure(&self, request: Request<Target>) -> Result<Response<LiveUsage>, Status> {
        drop(self.0.admit(Identity::of_caller(&request)?, request.get_ref()).await?);
        self.0.local.measure(request.into_inner()).await.map(Response::new)
    }
}
