//! A leader's gRPC server over mutual TLS, with no state behind it.

use std::net::ToSocketAddrs;

use anyhow::{Context, Result};
use futures_util::stream::{self, BoxStream, StreamExt};
use muster::local::{LOGIN, LocalCluster};
use muster_proto::tls::{AnonymousPeers, Authority, Credentials, Identity, Role};
use muster_proto::v1::controller_server::{Controller, ControllerServer};
use muster_proto::v1::{self, RelayedCommand, Reply};
use muster_slurm::config::CERTIFICATE_LIFETIME;
use tokio::sync::{mpsc, oneshot};
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

pub type WaitingCommand = (RelayedCommand, oneshot::Sender<Reply>);
type Answered<T> = Result<Response<T>, Status>;

struct BareLeader(mpsc::UnboundedSender<WaitingCommand>);

/// Returns the server's routes, and the commands that it receives. It answers a probe with an empty
/// status, and a node's session with one empty order.
pub fn routes() -> (Routes, mpsc::UnboundedReceiver<WaitingCommand>) {
    let (waiting, commands) = mpsc::unbounded_channel();
    (Routes::new(ControllerServer::new(BareLeader(waiting))), commands)
}

pub fn serve(credentials: &Credentials, address: &str, routes: Routes) -> Result<()> {
    let listener = TcpIncoming::bind(address.to_socket_addrs()?.next().context("no address")?)?;
    // This choice also gives the slow pings of a real controller's port for agents.
    let guests = AnonymousPeers::Admitted;
    tokio::spawn(credentials.clone().serve(Server::builder(), listener, guests, routes));
    Ok(())
}

pub fn callers_credentials(local: &LocalCluster) -> Result<Credentials> {
    let folder = local.credentials(LOGIN);
    let identity = Identity::founder(LOGIN, Role::Console);
    Authority::open(&local.authority())?.issue(&identity, CERTIFICATE_LIFETIME, &folder)?;
    Ok(Credentials::load(&folder)?)
}

fn unserved<T>() -> Answered<T> {
    Err(Status::unimplemented("this server has no state"))
}

#[tonic::async_trait]
impl Controller for BareLeader {
    type ReadStream = BoxStream<'static, Result<v1::Answer, Status>>;
    type VerifyStream = BoxStream<'static, Result<v1::Verification, Status>>;
    type AttendStream = BoxStream<'static, Result<v1::Order, Status>>;

    async fn execute(&self, request: Request<RelayedCommand>) -> Answered<Reply> {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send((request.into_inner(), answer));
        answered.await.map(Response::new).map_err(|_| Status::unavailable("it was not committed"))
    }

    async fn attend(
        &self,
        request: Request<Streaming<v1::Report>>,
    ) -> Answered<Self::AttendStream> {
        request.into_inner().message().await?;
        Ok(Response::new(stream::iter([Ok(v1::Order::default())]).chain(stream::pending()).boxed()))
    }

    async fn probe(&self, _: Request<v1::ProbeRequest>) -> Answered<v1::ControllerStatus> {
        Ok(Response::new(v1::ControllerStatus::default()))
    }

    async fn read(&self, _: Request<v1::RelayedQuery>) -> Answered<Self::ReadStream> {
        unserved()
    }

    async fn verify(&self, _: Request<v1::RelayedVerify>) -> Answered<Self::VerifyStream> {
        unserved()
    }

    async fn rejoin(&self, _: Request<v1::RejoinRequest>) -> Answered<v1::Done> {
        unserved()
    }

    async fn renew(&self, _: Request<v1::RenewRequest>) -> Answered<v1::Renewal> {
        unserved()
    }
}
