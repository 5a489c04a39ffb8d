//! Serves the client API on the local socket. Each call is relayed under the caller's name, to the
//! leader or to a step's node.

mod admission;
mod audit;
mod measure;
mod plain;
mod socket;
mod token;
mod users;

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::Either;
use futures_util::stream;
use futures_util::stream::{BoxStream, StreamExt};
use muster_core::decide;
use muster_proto::v1::client_server::{Client, ClientServer};
use muster_proto::v1::{
    AdoptReply, AdoptRequest, Answer, Command, ControllersReply, ControllersRequest, Delivered,
    EventPage, EventsQuery, FilePart, Frame, LiveUsage, OwnAddressReply, OwnAddressRequest, Query,
    Refusal, RelayedCommand, RelayedQuery, RelayedVerify, Reply, Target, User, Verification,
    VerifyRequest, command, query, reply,
};
use muster_proto::{CONNECTION_WINDOW_BYTES, FRAME_BYTES, MAX_MESSAGE_BYTES, format};
use muster_slurm::limits::{DECODED_BYTES, ROOTS_DECODED_BYTES};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::Uid;
use prost::Message;
pub use socket::CommandSocket;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};
use tower::ServiceExt;

use self::admission::{CallPermit, LASTING_PER_USER, RelayLimiter};
use self::socket::{CallerConnection, PeerCredentials};
use self::users::CallerNames;
use crate::link::controllers::ControllerConnection;
use crate::link::{CallPace, ControllerLink};
use crate::steps::{Frames, StepRouter};

pub async fn serve(
    socket: CommandSocket,
    link: Arc<ControllerLink>,
    router: StepRouter,
) -> anyhow::Result<()> {
    let relay = Arc::new(CommandRelay {
        link,
        router,
        admission: RelayLimiter::default(),
        users: CallerNames::default(),
    });
    let (to_grpc, for_grpc) = mpsc::unbounded_channel();
    let accept = async {
        loop {
            let connection = socket.accept(&relay.admission).await;
            let relay = relay.clone();
            let to_grpc = to_grpc.clone();
            tokio::spawn(async move {
                match connection.is_plain().await {
                    true => relay.serve_plain(connection).await,
                    false => drop(to_grpc.send(connection)),
                }
            });
        }
    };
    tokio::select! {
        never = accept => never,
        served = serve_grpc(relay.clone(), for_grpc) => served,
    }
}

async fn serve_grpc(
    relay: Arc<CommandRelay>,
    connections: mpsc::UnboundedReceiver<CallerConnection>,
) -> anyhow::Result<()> {
    let service =
        ClientServer::from_arc(relay.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    // A call gets its permit before its message is read, so that queued calls hold no scripts in
    // memory.
    let admit = tower::service_fn(move |mut request: http::Request<Body>| {
        let relay = relay.clone();
        let service = service.clone();
        let uid = request.extensions().get().map(|peer: &PeerCredentials| Uid(peer.uid));
        async move {
            if let Some(uid) = uid
                && let Some(permit) = relay.admission.admit(uid).await
            {
                request.extensions_mut().insert(Arc::new(permit));
            }
            let limit = uid.map_or(DECODED_BYTES, |uid| relay.decoded_limit(uid));
            service.oneshot(measure::measured(request, limit)).await
        }
    });
    let connections = UnboundedReceiverStream::new(connections).map(Ok::<_, Infallible>);
    let server = Server::builder()
        .max_concurrent_streams(LASTING_PER_USER as u32)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES);
    Ok(server.serve_with_incoming(admit, connections).await?)
}

struct CommandRelay {
    link: Arc<ControllerLink>,
    router: StepRouter,
    admission: RelayLimiter,
    users: CallerNames,
}

/// What a call must know of its caller.
#[derive(Clone, Copy)]
enum CallerDetail {
    Names,
    Uid,
}

impl CommandRelay {
    /// Returns the caller and the permit to hold until the call is over, or `None` if the call was
    /// not admitted.
    async fn caller<T>(
        &self,
        request: &mut Request<T>,
        needs: CallerDetail,
    ) -> Result<Option<(User, Arc<CallPermit>)>, Status> {
        let permit = request.extensions_mut().remove();
        let Some((permit, peer)) = permit.zip(request.extensions().get().copied()) else {
            return Ok(None);
        };
        let user = match needs {
            CallerDetail::Names => self.users.name(peer).await?,
            CallerDetail::Uid => self.users.name_or_number(peer).await,
        };
        Ok(Some((user, permit)))
    }

    /// Like `caller`, for a long-lived call.
    async fn lasting_caller<T>(
        &self,
        request: &mut Request<T>,
        needs: CallerDetail,
    ) -> Result<(User, OwnedSemaphorePermit), Status> {
        let (user, _permit) =
            self.caller(request, needs).await?.ok_or_else(|| Status::unavailable(busy()))?;
        let lasting_permit = self.admission.lasting_permit(Uid(user.uid));
        Ok((user, lasting_permit.ok_or_else(|| Status::resource_exhausted(busy()))?))
    }

    /// The memory that one of this user's messages may take once it is decoded.
    fn decoded_limit(&self, Uid(uid): Uid) -> usize {
        let is_root = uid == 0 || uid == self.link.leader_info().operator_uid;
        if is_root { ROOTS_DECODED_BYTES } else { DECODED_BYTES }
    }

    /// Relays a query, and passes each page of its answer on as the leader encoded it.
    async fn read_encoded(
        &self,
        mut request: Request<Query>,
    ) -> Result<BoxStream<'static, Result<Bytes, Status>>, Status> {
        let is_watch = matches!(request.get_ref().subject, Some(query::Subject::Watch(_)));
        let pace = if is_watch { CallPace::Held } else { CallPace::Prompt };
        let admitted = match pace {
            CallPace::Prompt => {
                let caller = self.caller(&mut request, CallerDetail::Names).await?;
                caller.map(|(user, permit)| (user, Either::Left(permit)))
            }
            CallPace::Held => {
                let caller = self.lasting_caller(&mut request, CallerDetail::Uid).await.ok();
                caller.map(|(user, permit)| (user, Either::Right(permit)))
            }
        };
        let Some((user, permit)) = admitted else {
            let refused = Answer { refused: Some(refuse(Code::Busy)), ..Answer::default() };
            return Ok(stream::iter([Ok(refused.encode_to_vec().into())]).boxed());
        };
        let query = &RelayedQuery { user: Some(user), query: Some(request.into_inner()) };
        // Until the first part has come, another leader can still answer instead.
        let begin = |leader: Arc<ControllerConnection>| async move {
            let mut parts = leader.read_encoded(query.clone()).await?;
            Ok((parts.message().await?, parts))
        };
        let (leader, (first, parts)) = self.link.call_on(pace, begin).await?;
        let state = (self.link.clone(), parts, permit, pace_after(first.as_ref()));
        let rest = stream::try_unfold(state, move |(link, mut parts, permit, pace)| async move {
            let part = link.follow(leader, pace, parts.message()).await?;
            let pace = pace_after(part.as_ref());
            Ok(part.map(|part| (part, (link, parts, permit, pace))))
        });
        Ok(stream::iter(first.map(Ok)).chain(rest).boxed())
    }
}

fn busy() -> &'static str {
    muster_slurm::refusal::message(Code::Busy)
}

#[tonic::async_trait]
impl Client for CommandRelay {
    type ReadStream = BoxStream<'static, Result<Answer, Status>>;
    type EventsStream = BoxStream<'static, Result<EventPage, Status>>;
    type VerifyStream = BoxStream<'static, Result<Verification, Status>>;
    type AttachStream = Frames;

    async fn execute(&self, mut request: Request<Command>) -> Result<Response<Reply>, Status> {
        let is_release = matches!(request.get_ref().action, Some(command::Action::Release(_)));
        let needs = if is_release { CallerDetail::Uid } else { CallerDetail::Names };
        let Some((user, _permit)) = self.caller(&mut request, needs).await? else {
            let refused = reply::Result::Refused(refuse(Code::Busy));
            return Ok(Response::new(Reply { result: Some(refused) }));
        };
        stamp_submit_host(request.get_mut());
        let user = &user;
        let command = &request.into_inner();
        let encoded = &Bytes::from(command.encode_to_vec());
        let send = |mut leader: crate::link::ControllerStub| async move {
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
        // A leader whose followers' disks are full would keep the caller waiting without an
        // explanation.
        let reply = tokio::select! {
            biased;
            status = self.link.until_disks_full() => return Err(status),
            answered = self.link.call(CallPace::Prompt, send) => answered?.1,
        };
        match reply.result {
            Some(reply::Result::Refused(refusal)) if refusal.code() == Code::DiskFull => {
                Err(Status::unavailable(refusal.detail))
            }
            _ => Ok(Response::new(reply)),
        }
    }

    async fn read(&self, request: Request<Query>) -> Result<Response<Self::ReadStream>, Status> {
        let decode = |page: Result<Bytes, Status>| {
            Answer::decode(page?).map_err(|error| Status::internal(error.to_string()))
        };
        Ok(Response::new(self.read_encoded(request).await?.map(decode).boxed()))
    }

    async fn events(
        &self,
        mut request: Request<EventsQuery>,
    ) -> Result<Response<Self::EventsStream>, Status> {
        let (user, lasting_permit) = self.lasting_caller(&mut request, CallerDetail::Names).await?;
        let pages = audit::events(self.link.clone(), user, request.into_inner());
        Ok(Response::new(pages.inspect(move |_| _ = &lasting_permit).boxed()))
    }

    async fn verify(
        &self,
        mut request: Request<VerifyRequest>,
    ) -> Result<Response<Self::VerifyStream>, Status> {
        let (user, lasting_permit) = self.lasting_caller(&mut request, CallerDetail::Names).await?;
        let request = RelayedVerify { user: Some(user), request: Some(request.into_inner()) };
        Ok(Response::new(
            audit::verify(&self.link, request)
                .inspect(move |_| _ = &lasting_permit)
                .map(Ok)
                .boxed(),
        ))
    }

    async fn controllers(
        &self,
        request: Request<ControllersRequest>,
    ) -> Result<Response<ControllersReply>, Status> {
        if request.extensions().get::<Arc<CallPermit>>().is_none() {
            return Err(Status::resource_exhausted(busy()));
        }
        let controllers = self.link.statuses().await;
        // A host that is shut out cannot tell how the controllers are.
        match self.link.certificate_fault() {
            Some(cause) => Err(Status::permission_denied(cause)),
            None => Ok(Response::new(ControllersReply { controllers })),
        }
    }

    async fn attach(
        &self,
        mut request: Request<Streaming<Frame>>,
    ) -> Result<Response<Frames>, Status> {
        let (user, lasting_permit) = self.lasting_caller(&mut request, CallerDetail::Uid).await?;
        let frames = self.router.attach(user, request.into_inner()).await?;
        Ok(Response::new(frames.inspect(move |_| _ = &lasting_permit).boxed()))
    }

    async fn deliver(&self, mut request: Request<FilePart>) -> Result<Response<Delivered>, Status> {
        let (user, _permit) = self.lasting_caller(&mut request, CallerDetail::Uid).await?;
        self.router.deliver(user, request.into_inner()).await.map(Response::new)
    }

    async fn measure(&self, mut request: Request<Target>) -> Result<Response<LiveUsage>, Status> {
        let (user, _permit) = self.lasting_caller(&mut request, CallerDetail::Uid).await?;
        self.router.measure(user, request.into_inner()).await.map(Response::new)
    }

    async fn own_address(
        &self,
        mut request: Request<OwnAddressRequest>,
    ) -> Result<Response<OwnAddressReply>, Status> {
        let (user, _permit) = self.lasting_caller(&mut request, CallerDetail::Uid).await?;
        let address = self.router.own_address(user, &request.get_ref().nodes).await?;
        Ok(Response::new(OwnAddressReply { address: address.to_string() }))
    }

    async fn adopt(&self, request: Request<AdoptRequest>) -> Result<Response<AdoptReply>, Status> {
        let Some(&PeerCredentials { uid: 0, pid: Some(caller), .. }) = request.extensions().get()
        else {
            return Err(Status::permission_denied("only root may move a process into a job"));
        };
        let reply = match self.router.local() {
            Some(local) => local.adopt(caller, request.into_inner()).await?,
            None => AdoptReply::default(),
        };
        Ok(Response::new(reply))
    }
}

/// The leader sends an empty part to say that the next part will take a while.
fn pace_after(part: Option<&Bytes>) -> CallPace {
    if part.is_some_and(Bytes::is_empty) { CallPace::Held } else { CallPace::Prompt }
}

/// Adapts a command to the leader's format, or refuses it, because an older leader would silently
/// drop the fields that it does not know. Returns `None` if the command can be sent unchanged.
fn for_leader(command: &Command, format: Option<u32>) -> Result<Option<Command>, Refusal> {
    let Some(format) = format.filter(|format| *format < format::NEWEST) else { return Ok(None) };
    let mut command = command.clone();
    // Every `srun` in a job repeats the job's `SLURM_OOM_KILL_STEP=0`. Under format 1 that is the
    // only possible rule, so the field can be dropped.
    if let Some(command::Action::StartStep(start)) = &mut command.action
        && let Some(tasks) = start.spec.as_mut().and_then(|spec| spec.tasks.as_mut())
    {
        tasks.oom_kills_step.take_if(|kills| !*kills);
    }
    decide::require(&command, format).map(|()| Some(command))
}

/// Overwrites the submit host. A partition's `AllocNodes` is checked against it, so the caller must
/// not choose it.
fn stamp_submit_host(command: &mut Command) {
    if let Some(command::Action::Submit(submit)) = &mut command.action {
        let host = nix::unistd::gethostname().unwrap_or_default();
        for spec in submit.spec.iter_mut().chain(&mut submit.components) {
            spec.submit_host = host.to_string_lossy().into();
        }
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
