//! The client API on the local socket. Each call is passed on under the caller's name: to the leader,
//! or to the node of a step.

mod admission;
mod audit;
mod measure;
mod socket;
mod users;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::Either;
use futures_util::stream::{self, BoxStream, StreamExt};
use muster_core::decide;
use muster_proto::v1::client_server::{Client, ClientServer};
use muster_proto::v1::{
    AdoptReply, AdoptRequest, Answer, Command, ControllersReply, ControllersRequest, EventPage,
    EventsQuery, Frame, LiveUsage, OwnAddressReply, OwnAddressRequest, Query, Refusal,
    RelayedCommand, RelayedQuery, RelayedVerify, Reply, Target, User, Verification, VerifyRequest,
    command, query, reply,
};
use muster_proto::{CONNECTION_WINDOW_BYTES, FRAME_BYTES, MAX_MESSAGE_BYTES, format};
use muster_slurm::limits::{DECODED_BYTES, ROOTS_DECODED_BYTES};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::Uid;
use prost::Message;
pub use socket::Socket;
use tokio::sync::OwnedSemaphorePermit;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};
use tower::ServiceExt;

use self::admission::{Admission, LASTING_PER_USER, Ticket};
use self::socket::Peer;
use self::users::Users;
use crate::link::{Link, Pace};
use crate::steps::{Frames, Router};

pub async fn serve(socket: Socket, link: Arc<Link>, router: Router) -> anyhow::Result<()> {
    let admission = Arc::new(Admission::default());
    let connections = socket.connections(admission.clone());
    let relay =
        Relay { link: link.clone(), router, admission: admission.clone(), users: Users::default() };
    let relay = ClientServer::new(relay).max_decoding_message_size(MAX_MESSAGE_BYTES);
    // A call waits its turn before its message is read, so that a queue holds no scripts in memory.
    let admit = tower::service_fn(move |mut request: http::Request<Body>| {
        let (admission, relay) = (admission.clone(), relay.clone());
        let uid = request.extensions().get().map(|peer: &Peer| peer.uid);
        let is_root = uid.is_some_and(|uid| uid == 0 || uid == link.news().operator_uid);
        async move {
            if let Some(uid) = uid
                && let Some(ticket) = admission.admit(Uid(uid)).await
            {
                request.extensions_mut().insert(Arc::new(ticket));
            }
            let limit = if is_root { ROOTS_DECODED_BYTES } else { DECODED_BYTES };
            relay.oneshot(measure::measured(request, limit)).await
        }
    });
    let server = Server::builder()
        .max_concurrent_streams(LASTING_PER_USER as u32)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES);
    Ok(server.serve_with_incoming(admit, connections).await?)
}

struct Relay {
    link: Arc<Link>,
    router: Router,
    admission: Arc<Admission>,
    users: Users,
}

/// What a call must know of its caller.
#[derive(Clone, Copy)]
enum Needs {
    Names,
    Uid,
}

impl Relay {
    /// The caller, and the ticket to hold until the call is over. `None` if it was not admitted.
    async fn caller<T>(
        &self,
        request: &mut Request<T>,
        needs: Needs,
    ) -> Result<Option<(User, Arc<Ticket>)>, Status> {
        let ticket = request.extensions_mut().remove();
        let Some((ticket, peer)) = ticket.zip(request.extensions().get().copied()) else {
            return Ok(None);
        };
        let user = match needs {
            Needs::Names => self.users.name(peer).await?,
            Needs::Uid => self.users.name_or_number(peer).await,
        };
        Ok(Some((user, ticket)))
    }

    /// As `caller`, for a call that may last.
    async fn seated<T>(
        &self,
        request: &mut Request<T>,
        needs: Needs,
    ) -> Result<(User, OwnedSemaphorePermit), Status> {
        let (user, _ticket) =
            self.caller(request, needs).await?.ok_or_else(|| Status::unavailable(busy()))?;
        let seat = self.admission.seat(Uid(user.uid));
        Ok((user, seat.ok_or_else(|| Status::resource_exhausted(busy()))?))
    }
}

fn busy() -> &'static str {
    muster_slurm::refusal::message(Code::Busy)
}

#[tonic::async_trait]
impl Client for Relay {
    type ReadStream = BoxStream<'static, Result<Answer, Status>>;
    type EventsStream = BoxStream<'static, Result<EventPage, Status>>;
    type VerifyStream = BoxStream<'static, Result<Verification, Status>>;
    type AttachStream = Frames;

    async fn execute(&self, mut request: Request<Command>) -> Result<Response<Reply>, Status> {
        let is_release = matches!(request.get_ref().action, Some(command::Action::Release(_)));
        let needs = if is_release { Needs::Uid } else { Needs::Names };
        let Some((user, _ticket)) = self.caller(&mut request, needs).await? else {
            let refused = reply::Result::Refused(refuse(Code::Busy));
            return Ok(Response::new(Reply { result: Some(refused) }));
        };
        stamp_submit_host(request.get_mut());
        let (user, command) = (&user, &request.into_inner());
        let encoded = &Bytes::from(command.encode_to_vec());
        let send = |mut leader: crate::link::Client| async move {
            let command = match for_leader(command, self.link.leaders_format()) {
                Ok(None) => encoded.clone(),
                Ok(Some(lowered)) => lowered.encode_to_vec().into(),
                Err(refusal) => {
                    return Ok(Reply { result: Some(reply::Result::Refused(refusal)) });
                }
            };
            let relayed = RelayedCommand { user: Some(user.clone()), command };
            leader.execute(relayed).await.map(Response::into_inner)
        };
        // A leader whose followers are full would keep the caller waiting, with no word of why.
        let reply = tokio::select! {
            biased;
            status = self.link.out_of_room() => return Err(status),
            answered = self.link.call(Pace::Prompt, send) => answered?.1,
        };
        match reply.result {
            Some(reply::Result::Refused(refusal)) if refusal.code() == Code::DiskFull => {
                Err(Status::unavailable(refusal.detail))
            }
            _ => Ok(Response::new(reply)),
        }
    }

    async fn read(
        &self,
        mut request: Request<Query>,
    ) -> Result<Response<Self::ReadStream>, Status> {
        let is_watch = matches!(request.get_ref().subject, Some(query::Subject::Watch(_)));
        let pace = if is_watch { Pace::Held } else { Pace::Prompt };
        let admitted = match pace {
            Pace::Prompt => {
                let caller = self.caller(&mut request, Needs::Names).await?;
                caller.map(|(user, it)| (user, Either::Left(it)))
            }
            Pace::Held => {
                let caller = self.seated(&mut request, Needs::Uid).await.ok();
                caller.map(|(user, it)| (user, Either::Right(it)))
            }
        };
        let Some((user, ticket)) = admitted else {
            let refused = Answer { refused: Some(refuse(Code::Busy)), ..Answer::default() };
            return Ok(Response::new(stream::iter([Ok(refused)]).boxed()));
        };
        let query = &RelayedQuery { user: Some(user), query: Some(request.into_inner()) };
        // Until the first part has come, another leader can still answer instead.
        let begin = |mut leader: crate::link::Client| async move {
            let mut parts = leader.read(query.clone()).await?.into_inner();
            Ok((parts.message().await?, parts))
        };
        let (leader, (first, parts)) = self.link.call(pace, begin).await?;
        let state = (self.link.clone(), parts, ticket, pace_after(first.as_ref()));
        let rest = stream::try_unfold(state, move |(link, mut parts, ticket, pace)| async move {
            let part = link.follow(leader, pace, parts.message()).await?;
            let pace = pace_after(part.as_ref());
            Ok(part.map(|part| (part, (link, parts, ticket, pace))))
        });
        Ok(Response::new(stream::iter(first.map(Ok)).chain(rest).boxed()))
    }

    async fn events(
        &self,
        mut request: Request<EventsQuery>,
    ) -> Result<Response<Self::EventsStream>, Status> {
        let (user, seat) = self.seated(&mut request, Needs::Names).await?;
        let pages = audit::events(self.link.clone(), user, request.into_inner());
        Ok(Response::new(pages.inspect(move |_| _ = &seat).boxed()))
    }

    async fn verify(
        &self,
        mut request: Request<VerifyRequest>,
    ) -> Result<Response<Self::VerifyStream>, Status> {
        let (user, seat) = self.seated(&mut request, Needs::Names).await?;
        let request = RelayedVerify { user: Some(user), request: Some(request.into_inner()) };
        Ok(Response::new(
            audit::verify(&self.link, request).inspect(move |_| _ = &seat).map(Ok).boxed(),
        ))
    }

    async fn controllers(
        &self,
        request: Request<ControllersRequest>,
    ) -> Result<Response<ControllersReply>, Status> {
        if request.extensions().get::<Arc<Ticket>>().is_none() {
            return Err(Status::resource_exhausted(busy()));
        }
        Ok(Response::new(ControllersReply { controllers: self.link.statuses().await }))
    }

    async fn attach(
        &self,
        mut request: Request<Streaming<Frame>>,
    ) -> Result<Response<Frames>, Status> {
        let (user, seat) = self.seated(&mut request, Needs::Uid).await?;
        let frames = self.router.attach(user, request.into_inner()).await?;
        Ok(Response::new(frames.inspect(move |_| _ = &seat).boxed()))
    }

    async fn measure(&self, mut request: Request<Target>) -> Result<Response<LiveUsage>, Status> {
        let (user, _seat) = self.seated(&mut request, Needs::Uid).await?;
        self.router.measure(user, request.into_inner()).await.map(Response::new)
    }

    async fn own_address(
        &self,
        mut request: Request<OwnAddressRequest>,
    ) -> Result<Response<OwnAddressReply>, Status> {
        let (user, _seat) = self.seated(&mut request, Needs::Uid).await?;
        let address = self.router.own_address(user, &request.get_ref().nodes).await?;
        Ok(Response::new(OwnAddressReply { address: address.to_string() }))
    }

    async fn adopt(&self, request: Request<AdoptRequest>) -> Result<Response<AdoptReply>, Status> {
        let Some(&Peer { uid: 0, pid: Some(caller), .. }) = request.extensions().get() else {
            return Err(Status::permission_denied("only root may move a process into a job"));
        };
        let reply = match self.router.local() {
            Some(local) => local.adopt(caller, request.into_inner()).await?,
            None => AdoptReply::default(),
        };
        Ok(Response::new(reply))
    }
}

/// An empty part says that the leader is at work, and will be for a while.
fn pace_after(part: Option<&Answer>) -> Pace {
    if part == Some(&Answer::default()) { Pace::Held } else { Pace::Prompt }
}

/// A leader of an earlier release would drop in silence whatever part of a command it does not know.
/// Gives `None` if the command can go as it is.
fn for_leader(command: &Command, format: Option<u32>) -> Result<Option<Command>, Refusal> {
    let Some(format) = format.filter(|format| *format < format::NEWEST) else { return Ok(None) };
    let mut command = command.clone();
    // Every `srun` in a job repeats its `SLURM_OOM_KILL_STEP=0`. Under format 1 no job has another rule.
    if let Some(command::Action::StartStep(start)) = &mut command.action
        && let Some(tasks) = start.spec.as_mut().and_then(|spec| spec.tasks.as_mut())
    {
        tasks.oom_kills_step.take_if(|kills| !*kills);
    }
    decide::require(&command, format).map(|()| Some(command))
}

/// A partition's `AllocNodes` goes by where a job was submitted, so that is not the caller's to say.
fn stamp_submit_host(command: &mut Command) {
    if let Some(command::Action::Submit(submit)) = &mut command.action
        && let Some(spec) = &mut submit.spec
    {
        let host = nix::unistd::gethostname().unwrap_or_default();
        spec.submit_host = host.to_string_lossy().into();
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{StartStep, StepSpec, TaskOptions};

    use super::*;

    #[test]
    fn a_step_that_repeats_its_jobs_oom_rule_reaches_a_leader_of_format_1() {
        let step = |oom_kills_step| {
            let tasks = Some(TaskOptions { oom_kills_step, ..TaskOptions::default() });
            let spec = Some(StepSpec { tasks, ..StepSpec::default() });
            let action =
                Some(command::Action::StartStep(StartStep { spec, ..StartStep::default() }));
            Command { action, ..Command::default() }
        };
        let sent = |kills, format| for_leader(&step(Some(kills)), Some(format)).ok();
        assert_eq!(sent(false, 1), Some(Some(step(None))));
        assert_eq!(sent(true, 1), None);
        assert_eq!([sent(false, 2), sent(true, 2)], [Some(None), Some(None)]);
    }
}
