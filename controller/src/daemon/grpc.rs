//! The controller's API over gRPC. A caller's host is taken from its certificate, never from a
//! message.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use muster_core::decide;
use muster_core::policy::trust;
use muster_proto::MAX_MESSAGE_BYTES;
use muster_proto::tls::{Identity, PublicKey, Role};
use muster_proto::v1::controller_server::{self, ControllerServer};
use muster_proto::v1::door_server::{Door, DoorServer};
use muster_proto::v1::trust_server::{Trust, TrustServer};
use muster_proto::v1::{
    Answer, Caller, ControllerStatus, Done, Grant, HostRole, JoinRequest, Order, ProbeRequest,
    RejoinRequest, RelayedCommand, RelayedQuery, RelayedVerify, RenewRequest, Renewal, Reply,
    Report, StepCaller, StepCallerVerdict, User, Verification, controller_status,
};
use muster_raft::Member;
use muster_slurm::limits::NAME_BYTES;
use muster_slurm::units::Time;
use prost::Message;
use tokio::net::lookup_host;
use tokio::time::{Instant, timeout};
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};
use tracing::warn;

use super::ControllerDaemon;
use crate::controller::contacts::HostContact;
use crate::error::Unavailable;
use crate::lock::lock;

/// The largest request to join. It is small because anybody may send one.
const JOIN_BYTES: usize = 4096;
/// How long a request to join waits for the addresses of its node.
const RESOLVE_LIMIT: Duration = Duration::from_secs(3);

pub(super) fn routes(daemon: &Arc<ControllerDaemon>) -> Routes {
    let api =
        ControllerServer::from_arc(daemon.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let door = DoorServer::from_arc(daemon.clone()).max_decoding_message_size(JOIN_BYTES);
    Routes::new(api).add_service(door).add_service(TrustServer::from_arc(daemon.clone()))
}

impl From<Unavailable> for Status {
    fn from(Unavailable: Unavailable) -> Self {
        Self::unavailable("this controller does not lead")
    }
}

fn need<T>(field: Option<T>) -> Result<T, Status> {
    field.ok_or_else(|| Status::invalid_argument("the request lacks a part"))
}

fn caller(Identity { host, role, .. }: Identity, user: Option<User>) -> Result<Caller, Status> {
    Ok(Caller { user: Some(need(user)?), host, console: role == Role::Console })
}

fn open<T>(request: Request<T>) -> Result<(Identity, T), Status> {
    Ok((Identity::of_caller(&request)?, request.into_inner()))
}

type GrpcResult<T> = Result<Response<T>, Status>;

impl ControllerDaemon {
    fn certify(&self, identity: &Identity, key: &PublicKey) -> Result<String, Status> {
        let certificate = self.authority.certify(identity, key, self.lifetime());
        certificate.map_err(|error| Status::internal(error.to_string()))
    }

    /// Whether a request to join comes from the node that it names. The name is resolved each time,
    /// since a new machine may have a new address.
    async fn is_nodes_address(&self, request: &JoinRequest, from: IpAddr) -> Result<bool, Status> {
        self.controller.leader()?;
        let name =
            decide::join_address(&self.controller.replica.state(), request).map(String::from);
        let Some(name) = name else { return Ok(false) };
        match timeout(RESOLVE_LIMIT, lookup_host((&*name, 0))).await {
            Ok(Ok(mut found)) => Ok(found.any(|it| it.ip().to_canonical() == from)),
            Ok(Err(cause)) => Err(Status::failed_precondition(format!("{name}: {cause}"))),
            Err(_) => Err(Status::failed_precondition(format!("{name}: no name server answers"))),
        }
    }
}

#[tonic::async_trait]
impl controller_server::Controller for ControllerDaemon {
    type ReadStream = BoxStream<'static, Result<Answer, Status>>;
    type VerifyStream = BoxStream<'static, Result<Verification, Status>>;
    type AttendStream = BoxStream<'static, Result<Order, Status>>;

    async fn execute(&self, request: Request<RelayedCommand>) -> GrpcResult<Reply> {
        let (host, RelayedCommand { user, command }) = open(request)?;
        Ok(Response::new(self.controller.execute_relayed(caller(host, user)?, command).await?))
    }

    async fn read(&self, request: Request<RelayedQuery>) -> GrpcResult<Self::ReadStream> {
        let (host, RelayedQuery { user, query }) = open(request)?;
        let pages = self.controller.clone().read(caller(host, user)?, need(query)?).await?;
        Ok(Response::new(pages.map(|page| Ok(page?)).boxed()))
    }

    async fn verify(&self, request: Request<RelayedVerify>) -> GrpcResult<Self::VerifyStream> {
        let (host, RelayedVerify { user, request }) = open(request)?;
        let reports = self.controller.clone().verify(caller(host, user)?, need(request)?);
        Ok(Response::new(reports.map(Ok).boxed()))
    }

    async fn attend(&self, request: Request<Streaming<Report>>) -> GrpcResult<Self::AttendStream> {
        let (Identity { host, admitted_ms, .. }, reports) = open(request)?;
        let reports = tokio_stream::StreamExt::map_while(reports, Result::ok);
        let orders = self.controller.clone().attend(host, Time(admitted_ms), reports).await?;
        Ok(Response::new(orders.map(Ok).boxed()))
    }

    async fn probe(&self, request: Request<ProbeRequest>) -> GrpcResult<ControllerStatus> {
        let (caller, request) = open(request)?;
        let ProbeRequest { health, revocations, takes_changes, software, .. } = request;
        if caller.role != Role::Controller {
            let contact = HostContact {
                heard: Instant::now(),
                is_console: caller.role == Role::Console,
                software: software.filter(|it| it.encoded_len() <= NAME_BYTES),
                certificate_expires_ms: Some(request.certificate_expires_ms).filter(|ms| *ms > 0),
            };
            lock(&self.controller.contacts).insert(caller.host.clone(), contact);
            lock(&self.controller.watchers).hear(caller.host);
        }
        let status = self.controller.status();
        let news = |theirs: i64| {
            let state = self.controller.replica.state();
            let hosts = state.hosts();
            (theirs != hosts.revision()).then(|| match takes_changes {
                true => hosts.revocations_since(theirs),
                false => hosts.revocations(),
            })
        };
        let leads = status.role() == controller_status::Role::Leader;
        Ok(Response::new(ControllerStatus {
            revocations: revocations.filter(|_| leads).and_then(news),
            health: health.then(|| self.health()),
            witnesses: if health { lock(&self.witnesses).clone() } else { Vec::new() },
            ..status
        }))
    }

    async fn rejoin(&self, request: Request<RejoinRequest>) -> GrpcResult<Done> {
        let (Identity { host: name, .. }, RejoinRequest { id, address }) = open(request)?;
        let admitted = self.controller.log().admit(Member { id, name, address }).await;
        admitted.map_err(|error| Status::unavailable(error.to_string()))?;
        Ok(Response::new(Done {}))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> GrpcResult<Renewal> {
        let (identity, RenewRequest { key }) = open(request)?;
        Ok(Response::new(Renewal { certificate: self.certify(&identity, &key.try_into()?)? }))
    }
}

#[tonic::async_trait]
impl Door for ControllerDaemon {
    async fn join(&self, request: Request<JoinRequest>) -> GrpcResult<Grant> {
        let from = need(request.remote_addr())?.ip().to_canonical();
        let mut request = request.into_inner();
        request.address = from.to_string();
        request.is_nodes_address = self.is_nodes_address(&request, from).await?;
        let agent_key = PublicKey::try_from(request.agent_key.clone())?;
        let controller_key = PublicKey::try_from(request.controller_key.clone())?;
        let joined = match self.controller.join(request).await? {
            Ok(joined) => joined,
            Err(refusal) => {
                warn!(%from, "refused to let a host join: {:?}", refusal.detail);
                return Ok(Response::new(Grant { refused: Some(refusal), ..Grant::default() }));
            }
        };
        let certify = |role, key| {
            let identity =
                Identity { host: joined.host.clone(), role, admitted_ms: joined.admitted_ms };
            self.certify(&identity, key)
        };
        let role = if joined.role() == HostRole::Node { Role::Agent } else { Role::Console };
        let mut grant = Grant { agent_certificate: certify(role, &agent_key)?, ..Grant::default() };
        if joined.role() == HostRole::Controller {
            grant.controller_certificate = certify(Role::Controller, &controller_key)?;
            grant.ca_key = self.authority.key();
        }
        Ok(Response::new(grant))
    }
}

#[tonic::async_trait]
impl Trust for ControllerDaemon {
    /// The leader has applied whatever it has told a node to start, so this needs no quorum.
    async fn check_step_caller(
        &self,
        request: Request<StepCaller>,
    ) -> GrpcResult<StepCallerVerdict> {
        self.controller.leader()?;
        let access = trust::step_access(&self.controller.replica.state(), request.get_ref());
        Ok(Response::new(StepCallerVerdict { access: access.into() }))
    }
}
