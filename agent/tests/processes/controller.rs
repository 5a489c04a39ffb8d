//! A controller that does what a test tells it to.

use std::sync::{Arc, Mutex, mpsc};

use futures_util::stream::{self, BoxStream, StreamExt};
use muster_proto::tls::{AnonymousPeers, Credentials};
use muster_proto::v1::controller_server::{Controller, ControllerServer};
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::*;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

#[derive(Clone, Copy, PartialEq)]
pub enum MockRole {
    Leading {
        term: u64,
    },
    Following,
    /// The controller accepts calls and answers none.
    Frozen,
}

/// The controller's end of a node's session.
pub struct MockSession {
    pub hello: Hello,
    pub term: u64,
    pub orders: UnboundedSender<Result<Order, Status>>,
    pub ends: mpsc::Receiver<Ended>,
    pub troubles: mpsc::Receiver<String>,
}

#[derive(Clone)]
pub struct MockController {
    pub address: String,
    role: Arc<Mutex<MockRole>>,
    /// Every command that has reached the controller, answered or not.
    pub commands: Arc<Mutex<Vec<RelayedCommand>>>,
    /// The configuration that each `Welcome` carries.
    pub site: Arc<Mutex<Option<Site>>>,
    sessions: mpsc::Sender<MockSession>,
    /// The node's address, from the last `Hello`.
    node_address: Arc<Mutex<String>>,
}

impl MockController {
    pub fn start(
        credentials: &Credentials,
        role: MockRole,
        sessions: mpsc::Sender<MockSession>,
    ) -> Self {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = incoming.local_addr().unwrap().to_string();
        let mock = Self {
            address,
            role: Arc::new(role.into()),
            commands: Arc::default(),
            site: Arc::default(),
            sessions,
            node_address: Arc::default(),
        };
        let routes = Routes::new(ControllerServer::new(mock.clone()));
        tokio::spawn(credentials.clone().serve(
            Server::builder(),
            incoming,
            AnonymousPeers::Refused,
            routes,
        ));
        mock
    }

    pub fn set(&self, role: MockRole) {
        *self.role.lock().unwrap() = role;
    }

    async fn term(&self) -> Result<u64, Status> {
        let role = *self.role.lock().unwrap();
        match role {
            MockRole::Leading { term } => Ok(term),
            MockRole::Following => Err(Status::unavailable("not the leader")),
            MockRole::Frozen => std::future::pending().await,
        }
    }
}

#[tonic::async_trait]
impl Controller for MockController {
    type ReadStream = BoxStream<'static, Result<Answer, Status>>;
    type AttendStream = UnboundedReceiverStream<Result<Order, Status>>;

    /// The job id in the reply is the term.
    async fn execute(&self, request: Request<RelayedCommand>) -> Result<Response<Reply>, Status> {
        self.commands.lock().unwrap().push(request.into_inner());
        let submitted =
            reply::Result::Submitted(Submitted { job: self.term().await?, ..<_>::default() });
        Ok(Response::new(Reply { result: Some(submitted) }))
    }

    /// Answers with parts 1 and 2. A query that has a subject is then left unfinished, unless it is for
    /// one node.
    async fn read(
        &self,
        query: Request<RelayedQuery>,
    ) -> Result<Response<Self::ReadStream>, Status> {
        self.term().await?;
        let parts = stream::iter([1, 2].map(|now_ms| Ok(Answer { now_ms, ..Answer::default() })));
        Ok(Response::new(match query.into_inner().query.and_then(|query| query.subject) {
            Some(query::Subject::Cluster(ClusterQuery { node })) if !node.is_empty() => {
                let address = self.node_address.lock().unwrap().clone();
                let nodes = vec![NodeView { name: node, address, ..NodeView::default() }];
                stream::iter([Ok(Answer { nodes, ..Answer::default() })]).boxed()
            }
            Some(_) => parts.chain(stream::pending()).boxed(),
            None => parts.boxed(),
        }))
    }

    async fn attend(
        &self,
        request: Request<Streaming<Report>>,
    ) -> Result<Response<Self::AttendStream>, Status> {
        let term = self.term().await?;
        let mut reports = request.into_inner();
        let Some(Report { kind: Some(report::Kind::Hello(hello)) }) = reports.message().await?
        else {
            return Err(Status::invalid_argument("no Hello"));
        };
        self.node_address.lock().unwrap().clone_from(&hello.address);
        let (orders, outgoing) = unbounded_channel();
        let (end, ends) = mpsc::channel();
        let (trouble, troubles) = mpsc::channel();
        let site = self.site.lock().unwrap().clone();
        let welcome = order::Kind::Welcome(Welcome {
            heartbeat_interval_ms: 100,
            site,
            grants_leases: true,
            takes_gpu_reports: true,
        });
        orders.send(Ok(Order { term, kind: Some(welcome) })).unwrap();
        tokio::spawn(async move {
            while let Ok(Some(report)) = reports.message().await {
                match report.kind {
                    Some(report::Kind::Ended(ended)) => drop(end.send(ended)),
                    Some(report::Kind::Trouble(reason)) => drop(trouble.send(reason)),
                    _ => {}
                }
            }
        });
        let _ = self.sessions.send(MockSession { hello, term, orders, ends, troubles });
        Ok(Response::new(UnboundedReceiverStream::new(outgoing)))
    }

    type VerifyStream = BoxStream<'static, Result<Verification, Status>>;

    async fn verify(
        &self,
        _: Request<RelayedVerify>,
    ) -> Result<Response<Self::VerifyStream>, Status> {
        Err(Status::unimplemented("it has no log"))
    }

    async fn rejoin(&self, _: Request<RejoinRequest>) -> Result<Response<Done>, Status> {
        Err(Status::permission_denied("an agent is no member"))
    }

    async fn renew(&self, _: Request<RenewRequest>) -> Result<Response<Renewal>, Status> {
        Err(Status::unimplemented("it has no CA"))
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Result<Response<ControllerStatus>, Status> {
        let (role, term) =
            self.term().await.map_or((Role::Follower, 0), |term| (Role::Leader, term));
        Ok(Response::new(ControllerStatus { role: role.into(), term, ..<_>::default() }))
    }
}
