//! The controller's API over gRPC. A host is whoever its certificate says, never what a message claims.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use muster_proto::MAX_MESSAGE_BYTES;
use muster_proto::tls::{Identity, Role};
use muster_proto::v1::controller_server::{self, ControllerServer};
use muster_proto::v1::{
    Answer, Caller, ControllerStatus, Done, Order, ProbeRequest, RejoinRequest, RelayedCommand,
    RelayedQuery, RelayedVerify, Reply, Report, Verification,
};
use muster_raft::Member;
use tonic::{Request, Response, Status, Streaming};

use crate::service::{Controller, Unavailable, World};

pub struct Api<W: World>(Arc<Controller<W>>);

pub fn service<W: World>(controller: Arc<Controller<W>>) -> ControllerServer<Api<W>> {
    ControllerServer::new(Api(controller)).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

/// The name of the calling host, if it has this role.
pub fn host<T>(request: &Request<T>, role: Role) -> Result<String, Status> {
    let identity = Identity::of_peer(request).filter(|identity| identity.role == role);
    identity
        .map(|identity| identity.host)
        .ok_or_else(|| Status::permission_denied(format!("only for the {} role", role.as_str())))
}

impl From<Unavailable> for Status {
    fn from(Unavailable: Unavailable) -> Self {
        Self::unavailable("this controller does not lead")
    }
}

fn need<T>(field: Option<T>) -> Result<T, Status> {
    field.ok_or_else(|| Status::invalid_argument("the request lacks a part"))
}

type Served<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl<W: World> controller_server::Controller for Api<W> {
    type ReadStream = BoxStream<'static, Result<Answer, Status>>;
    type VerifyStream = BoxStream<'static, Result<Verification, Status>>;
    type AttendStream = BoxStream<'static, Result<Order, Status>>;

    async fn execute(&self, request: Request<RelayedCommand>) -> Served<Reply> {
        let (host, relayed) = (host(&request, Role::Agent)?, request.into_inner());
        Ok(Response::new(self.0.execute(host, need(relayed.user)?, need(relayed.command)?).await?))
    }

    async fn read(&self, request: Request<RelayedQuery>) -> Served<Self::ReadStream> {
        let (host, relayed) = (host(&request, Role::Agent)?, request.into_inner());
        let caller = Caller { user: Some(need(relayed.user)?), host };
        let pages = self.0.clone().read(caller, need(relayed.query)?).await?;
        Ok(Response::new(pages.map(Ok).boxed()))
    }

    async fn verify(&self, request: Request<RelayedVerify>) -> Served<Self::VerifyStream> {
        let (host, relayed) = (host(&request, Role::Agent)?, request.into_inner());
        let caller = Caller { user: Some(need(relayed.user)?), host };
        Ok(Response::new(self.0.clone().verify(caller, need(relayed.request)?).map(Ok).boxed()))
    }

    async fn attend(&self, request: Request<Streaming<Report>>) -> Served<Self::AttendStream> {
        let node = host(&request, Role::Agent)?;
        let reports = tokio_stream::StreamExt::map_while(request.into_inner(), Result::ok);
        Ok(Response::new(self.0.clone().attend(node, reports).await?.map(Ok).boxed()))
    }

    /// Open to every host of the cluster.
    async fn probe(&self, _: Request<ProbeRequest>) -> Served<ControllerStatus> {
        Ok(Response::new(self.0.status()))
    }

    async fn rejoin(&self, request: Request<RejoinRequest>) -> Served<Done> {
        let (name, RejoinRequest { id, address }) =
            (host(&request, Role::Controller)?, request.into_inner());
        let admitted = self.0.log().admit(Member { id, name, address }).await;
        admitted
            .map(|()| Response::new(Done {}))
            .map_err(|error| Status::unavailable(error.to_string()))
    }
}
