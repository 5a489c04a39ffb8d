//! The client API on the local socket. Each call is passed to the leader under the caller's name.

mod admission;
mod socket;
mod users;

pub use socket::Socket;

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use muster_core::refusal::{Code, refuse};
use muster_core::units::Uid;
use muster_proto::MAX_MESSAGE_BYTES;
use muster_proto::v1::client_server::{Client, ClientServer};
use muster_proto::v1::{
    Answer, Command, ControllersReply, ControllersRequest, Query, RelayedCommand, RelayedQuery,
    Reply, User, reply,
};
use tonic::body::Body;
use tonic::codegen::http;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tower::ServiceExt;

use self::admission::{Admission, Ticket};
use self::socket::Peer;
use self::users::Users;
use crate::link::Link;

/// Bounds what one connection can have the agent hold for it.
const CALLS_PER_CONNECTION: u32 = 256;

pub async fn serve(socket: Socket, link: Arc<Link>) -> anyhow::Result<()> {
    let admission = Arc::new(Admission::default());
    let connections = socket.connections(admission.clone());
    let relay = ClientServer::new(Relay { link, users: Users::default() })
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    // A call waits its turn before its message is read, so that a queue holds no scripts in memory.
    let admit = tower::service_fn(move |mut request: http::Request<Body>| {
        let (admission, relay) = (admission.clone(), relay.clone());
        async move {
            if let Some(&Peer { uid, .. }) = request.extensions().get()
                && let Some(ticket) = admission.admit(Uid(uid)).await
            {
                request.extensions_mut().insert(Arc::new(ticket));
            }
            relay.oneshot(request).await
        }
    });
    let server = Server::builder().max_concurrent_streams(CALLS_PER_CONNECTION);
    Ok(server.serve_with_incoming(admit, connections).await?)
}

struct Relay {
    link: Arc<Link>,
    users: Users,
}

impl Relay {
    /// The caller, and the ticket to hold until the call is over. `None` if it was not admitted.
    async fn caller<T>(&self, request: &mut Request<T>) -> Option<(User, Arc<Ticket>)> {
        let ticket = request.extensions_mut().remove()?;
        let peer = *request.extensions().get()?;
        Some((self.users.name(peer).await, ticket))
    }
}

#[tonic::async_trait]
impl Client for Relay {
    type ReadStream = BoxStream<'static, Result<Answer, Status>>;

    async fn execute(&self, mut request: Request<Command>) -> Result<Response<Reply>, Status> {
        let Some((user, _ticket)) = self.caller(&mut request).await else {
            let refused = reply::Result::Refused(refuse(Code::Busy));
            return Ok(Response::new(Reply { result: Some(refused) }));
        };
        let command = &RelayedCommand { user: Some(user), command: Some(request.into_inner()) };
        let send = |mut leader: crate::link::Client| async move {
            leader.execute(command.clone()).await.map(Response::into_inner)
        };
        // A leader whose followers are full would keep the caller waiting, with no word of why.
        tokio::select! {
            biased;
            status = self.link.out_of_room() => Err(status),
            answered = self.link.call(send) => Ok(Response::new(answered?.1)),
        }
    }

    async fn read(
        &self,
        mut request: Request<Query>,
    ) -> Result<Response<Self::ReadStream>, Status> {
        let Some((user, ticket)) = self.caller(&mut request).await else {
            let refused = Answer { refused: Some(refuse(Code::Busy)), ..Answer::default() };
            return Ok(Response::new(stream::iter([Ok(refused)]).boxed()));
        };
        let query = &RelayedQuery { user: Some(user), query: Some(request.into_inner()) };
        // Until the first part has come, another leader can still answer instead.
        let begin = |mut leader: crate::link::Client| async move {
            let mut parts = leader.read(query.clone()).await?.into_inner();
            Ok((parts.message().await?, parts))
        };
        let (leader, (first, parts)) = self.link.call(begin).await?;
        let state = (self.link.clone(), parts, ticket);
        let rest = stream::try_unfold(state, move |(link, mut parts, ticket)| async move {
            let part = link.follow(leader, parts.message()).await?;
            Ok(part.map(|part| (part, (link, parts, ticket))))
        });
        Ok(Response::new(stream::iter(first.map(Ok)).chain(rest).boxed()))
    }

    async fn controllers(
        &self,
        request: Request<ControllersRequest>,
    ) -> Result<Response<ControllersReply>, Status> {
        if request.extensions().get::<Arc<Ticket>>().is_none() {
            return Err(Status::resource_exhausted(muster_core::refusal::message(Code::Busy)));
        }
        Ok(Response::new(ControllersReply { controllers: self.link.statuses().await }))
    }
}
