//! The connection to the agent on this host, through which every request reaches the cluster.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_proto::pages::merge;
use muster_proto::plain::FrameKind;
use muster_proto::v1::client_client::ClientClient;
use muster_proto::{MAX_MESSAGE_BYTES, v1};
use muster_slurm::limits::COMMAND_ID_BYTES;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use crate::defaults::{DEFAULT_RETRY_TIMEOUT, LONGEST_TRY, MAX_RETRY_TIMEOUT_S, SHORTEST_TRY};
use crate::error::{Error, OutageCause};
use crate::historical::{self, HistoricalSource};
use crate::plain_call::PlainCall;
use crate::socket;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// The generated gRPC client of the agent's socket. It retries nothing.
pub type AgentStub = ClientClient<Channel>;

/// Sends commands and queries to a cluster, and retries them through restarts and elections.
///
/// Make a connection with [`Self::find`], [`Self::at`] or [`Self::as_of`]. Then call
/// [`Self::execute`] to change the cluster and [`Self::read`] to query it, in any order. A refusal
/// arrives inside the reply or the answer. An [`Error`] means that there was no reply, because the
/// request failed for good or the retry timeout ran out.
#[derive(Clone)]
pub struct ClusterConnection {
    socket: PathBuf,
    pub(crate) retry_timeout: Duration,
    /// The first request makes the stub, and a broken connection drops it.
    stub: Option<AgentStub>,
    /// The past moment or copied log that answers reads. `None` stands for the live cluster.
    historical_source: Option<Arc<HistoricalSource>>,
    /// If this is set, calls are made as the token's user. Only plain calls can carry it.
    token: Option<Arc<v1::TokenCheck>>,
    /// If this is set, every request id begins with it.
    command_id: Option<[u8; COMMAND_ID_BYTES]>,
}

/// Why one try failed.
pub(crate) enum TryFailure {
    /// Another try may succeed.
    Retryable(OutageCause),
    Final(Error),
}

impl ClusterConnection {
    /// Finds the cluster that `SLURM_CONF` names. The connection is made by the first request.
    pub fn find() -> Result<Self, Error> {
        Self::as_of(HistoricalSource::current())
    }

    /// Reads from the given past moment or copied log, or with `None` from the live cluster. A copy
    /// needs no agent.
    pub fn as_of(historical_source: Option<Arc<HistoricalSource>>) -> Result<Self, Error> {
        let is_copy = historical_source
            .as_ref()
            .is_some_and(|historical_source| historical_source.copy.is_some());
        Ok(Self {
            historical_source,
            ..Self::at(if is_copy { PathBuf::new() } else { socket::find()? })?
        })
    }

    pub fn historical_source(&self) -> Option<&HistoricalSource> {
        self.historical_source.as_deref()
    }

    fn ensure_not_historical(&self) -> Result<(), Error> {
        self.historical_source().map_or(Ok(()), |_| Err(Error::Past))
    }

    /// Uses the agent at this socket.
    pub fn at(socket: impl Into<PathBuf>) -> Result<Self, Error> {
        Ok(Self {
            socket: socket.into(),
            retry_timeout: retry_timeout_from_env()?,
            stub: None,
            historical_source: None,
            token: None,
            command_id: None,
        })
    }

    /// Sets how long a request is retried, in place of `MUSTER_TIMEOUT`.
    pub fn with_retry_timeout(self, retry_timeout: Duration) -> Self {
        Self { retry_timeout: retry_timeout.min(Duration::from_secs(MAX_RETRY_TIMEOUT_S)), ..self }
    }

    /// Commands and queries are then made as the token's user. The state of the controllers, which
    /// anybody may read, is still asked for as the caller.
    pub fn with_token(self, token: v1::TokenCheck) -> Self {
        Self { token: Some(Arc::new(token)), ..self }
    }

    /// Makes the requests from here on the pages of one command, which `muster undo` takes together.
    pub fn begin_command(&mut self) -> Result<(), Error> {
        random_bytes().map(|id| self.command_id = Some(id))
    }

    /// Every try carries the same request id, so the action is done at most once.
    pub async fn execute(
        &mut self,
        action: v1::command::Action,
    ) -> Result<v1::reply::Result, Error> {
        self.ensure_not_historical()?;
        let mut id = random_bytes::<16>()?.to_vec();
        self.command_id.iter().for_each(|shared| id[..COMMAND_ID_BYTES].copy_from_slice(shared));
        let command = v1::Command { request_id: id.into(), action: Some(action) };
        let token = self.token.clone();
        let plainly = async |stream, limit| {
            let call = within(
                limit,
                PlainCall::begin(stream, token.as_deref(), (FrameKind::Execute, &command)),
            );
            within(limit, call.await?.message::<v1::Reply>()).await
        };
        let by_grpc = async |stub: &mut AgentStub, limit| {
            Ok(Some(within(limit, stub.execute(command.clone())).await?.into_inner()))
        };
        let reply = self.retry_after(true, Some(plainly), by_grpc).await?;
        reply.and_then(|reply| reply.result).ok_or(Error::UnexpectedReply)
    }

    pub async fn read(&mut self, subject: v1::query::Subject) -> Result<v1::Answer, Error> {
        Ok(self.read_jobs(subject, |(): &mut (), _| ()).await?.0)
    }

    /// Like [`read`](Self::read), but passes each page to `take` as it arrives. The jobs that `take`
    /// removes from a page are not in the answer, so a long list need never be held whole.
    pub async fn read_jobs<T: Default>(
        &mut self,
        subject: v1::query::Subject,
        take: impl Fn(&mut T, &mut v1::Answer),
    ) -> Result<(v1::Answer, T), Error> {
        let (answer, taken) = match self.historical_source.clone().as_deref() {
            Some(HistoricalSource { copy: Some(copy), .. }) => {
                let mut answer = copy.answer(subject).map_err(Error::Copy)?;
                let mut taken = T::default();
                take(&mut taken, &mut answer);
                (answer, taken)
            }
            historical_source => {
                let at = historical_source.map(HistoricalSource::moment);
                self.read_pages(v1::Query { subject: Some(subject), at }, take).await?
            }
        };
        historical::cite(&answer);
        Ok((answer, taken))
    }

    pub async fn read_at(
        &mut self,
        at: Option<v1::Moment>,
        subject: v1::query::Subject,
    ) -> Result<v1::Answer, Error> {
        let query = v1::Query { subject: Some(subject), at };
        Ok(self.read_pages(query, |(): &mut (), _| ()).await?.0)
    }

    async fn read_pages<T: Default>(
        &mut self,
        query: v1::Query,
        take: impl Fn(&mut T, &mut v1::Answer),
    ) -> Result<(v1::Answer, T), Error> {
        let add = |(answer, taken): &mut (v1::Answer, T), mut page| {
            take(taken, &mut page);
            merge(answer, page);
        };
        let token = self.token.clone();
        let plainly = async |stream, limit| {
            let mut call = within(
                limit,
                PlainCall::begin(stream, token.as_deref(), (FrameKind::Read, &query)),
            )
            .await?;
            let mut gathered = Default::default();
            while let Some(page) = within(limit, call.message()).await? {
                add(&mut gathered, page);
            }
            Ok(gathered)
        };
        let by_grpc = async |stub: &mut AgentStub, limit| {
            let mut pages = within(limit, stub.read(query.clone())).await?.into_inner();
            let mut gathered = Default::default();
            while let Some(page) = within(limit, pages.message()).await? {
                add(&mut gathered, page);
            }
            Ok(gathered)
        };
        // A program may keep thousands of watches open, and gRPC needs no descriptor for each. A
        // watch that has seen no revision is answered at once.
        let waits = matches!(
            &query.subject,
            Some(v1::query::Subject::Watch(watch)) if watch.revision != 0 || watch.room_for.is_some()
        );
        self.retry_after(false, (!waits).then_some(plainly), by_grpc).await
    }

    /// Gives each controller's status. The call needs no quorum.
    pub async fn controllers(&mut self) -> Result<Vec<v1::ControllerStatus>, Error> {
        self.ensure_not_historical()?;
        let request = v1::ControllersRequest {};
        let reply = self
            .retry(false, async |stub, limit| within(limit, stub.controllers(request)).await)
            .await?;
        Ok(reply.into_inner().controllers)
    }

    /// Asks each controller to verify its log, and streams their reports.
    pub async fn verify(
        &mut self,
        request: v1::VerifyRequest,
    ) -> Result<Streaming<v1::Verification>, Error> {
        let begin =
            async |stub: &mut AgentStub, limit| within(limit, stub.verify(request.clone())).await;
        Ok(self.retry(false, begin).await?.into_inner())
    }

    /// Moves a process into a job on this node. The call needs no controller, and a repeat does no
    /// harm.
    pub async fn adopt(&mut self, request: v1::AdoptRequest) -> Result<v1::AdoptReply, Error> {
        let reply =
            self.retry(false, async |stub, limit| within(limit, stub.adopt(request)).await).await?;
        Ok(reply.into_inner())
    }

    /// The IP address from which this host reaches one of these nodes.
    pub async fn own_address(&mut self, nodes: Vec<String>) -> Result<String, Error> {
        let request = v1::OwnAddressRequest { nodes };
        let ask = async |stub: &mut AgentStub, limit| {
            within(limit, stub.own_address(request.clone())).await
        };
        Ok(self.retry(false, ask).await?.into_inner().address)
    }

    /// Gives a stub for calls that the agent relays to nodes. The stub reconnects by itself, and
    /// its caller retries.
    pub fn reconnecting_stub(&self) -> AgentStub {
        AgentStub::new(socket::dial_lazily(self.socket.clone()))
    }

    pub(crate) async fn retry<T>(
        &mut self,
        changes_state: bool,
        request: impl AsyncFn(&mut AgentStub, Duration) -> Result<T, TryFailure>,
    ) -> Result<T, Error> {
        type NoPlainCall<T> = fn(UnixStream, Duration) -> std::future::Ready<Result<T, TryFailure>>;
        self.retry_after(changes_state, None::<NoPlainCall<T>>, request).await
    }

    /// Begins with the plain call, unless there is a connection already. If that call breaks, as it
    /// does at an agent of another release, the same try goes on over gRPC. With a token, which gRPC
    /// cannot carry, every try is a plain call.
    async fn retry_after<T>(
        &mut self,
        changes_state: bool,
        plainly: Option<impl AsyncFn(UnixStream, Duration) -> Result<T, TryFailure>>,
        request: impl AsyncFn(&mut AgentStub, Duration) -> Result<T, TryFailure>,
    ) -> Result<T, Error> {
        let Self { socket, retry_timeout, stub, token, .. } = self;
        let deadline = Instant::now() + *retry_timeout;
        let mut pause = FIRST_PAUSE;
        let mut sent = false;
        let mut last = None;
        loop {
            let limit =
                deadline.saturating_duration_since(Instant::now()).clamp(SHORTEST_TRY, LONGEST_TRY);
            let is_plain = token.is_some() || last.is_none() && stub.is_none();
            let attempt = async {
                if let Some(plainly) = plainly.as_ref().filter(|_| is_plain) {
                    let stream = reach(socket, limit, socket::connect(socket)).await?;
                    sent = true;
                    match plainly(stream, limit).await {
                        Err(TryFailure::Retryable(OutageCause::Agent(_))) if token.is_none() => {}
                        ended => return ended,
                    }
                }
                let connected = match stub.take() {
                    Some(connected) => connected,
                    None => AgentStub::new(reach(socket, limit, socket::dial(socket)).await?)
                        .max_decoding_message_size(MAX_MESSAGE_BYTES),
                };
                sent = true;
                request(stub.insert(connected), limit).await
            };
            let outage = match attempt.await {
                Ok(answer) => return Ok(answer),
                Err(TryFailure::Final(error)) => return Err(error),
                Err(TryFailure::Retryable(outage)) => outage,
            };
            if !matches!(outage, OutageCause::Quorum(_)) {
                *stub = None;
            }
            if Instant::now() >= deadline {
                // The deadline may have cut this try short before the agent could report the
                // missing quorum again.
                let outage = match (outage, last) {
                    (OutageCause::Answer, Some(cause @ OutageCause::Quorum(_)))
                        if limit < LONGEST_TRY =>
                    {
                        cause
                    }
                    (outage, _) => outage,
                };
                let taken = changes_state.then_some(sent);
                return Err(Error::Unavailable {
                    outage,
                    socket: socket.clone(),
                    waited: *retry_timeout,
                    taken,
                });
            }
            last = Some(outage);
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

fn random_bytes<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::System(std::io::Error::other(error.to_string())))?;
    Ok(bytes)
}

fn retry_timeout_from_env() -> Result<Duration, Error> {
    let Some(text) = std::env::var_os("MUSTER_TIMEOUT").filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_RETRY_TIMEOUT);
    };
    let seconds = text.to_str().and_then(|text| text.parse().ok());
    seconds
        .filter(|&seconds| seconds <= MAX_RETRY_TIMEOUT_S)
        .map(Duration::from_secs)
        .ok_or(Error::BadTimeout)
}

async fn reach<T>(
    path: &std::path::Path,
    limit: Duration,
    connecting: impl Future<Output = std::io::Result<T>>,
) -> Result<T, TryFailure> {
    match timeout(limit, connecting).await {
        Ok(Ok(connected)) => Ok(connected),
        Ok(Err(error)) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            Err(TryFailure::Final(Error::Forbidden(path.into())))
        }
        Ok(Err(error)) => Err(TryFailure::Retryable(OutageCause::Agent(error.to_string()))),
        Err(_) => Err(TryFailure::Retryable(OutageCause::Answer)),
    }
}

pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, TryFailure> {
    let status = match timeout(limit, call).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(status)) => status,
        Err(_) => return Err(TryFailure::Retryable(OutageCause::Answer)),
    };
    // A status that the agent sent has no source error, whereas the status of a broken connection
    // has one.
    Err(match (std::error::Error::source(&status), status.code()) {
        (Some(_), _) => TryFailure::Retryable(OutageCause::Agent("the connection broke".into())),
        (None, tonic::Code::Unavailable) => {
            TryFailure::Retryable(OutageCause::Quorum(status.message().into()))
        }
        (None, _) => TryFailure::Final(Error::Rejected(status.message().into())),
    })
}
