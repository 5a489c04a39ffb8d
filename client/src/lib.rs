//! A client of the agent on this host, which waits out restarts and elections.

mod blocking;
pub mod console;
mod error;
mod events;
pub mod keeper;
mod prologs;
mod socket;
#[cfg(test)]
mod tests;
mod vantage;
pub mod visible;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use blocking::{Client, block_on, runtime};
pub use error::{Error, Missing};
pub use events::{EventStream, STILL_WAITING};
use muster_proto::pages::merge;
use muster_proto::v1::client_client::ClientClient;
use muster_proto::{MAX_MESSAGE_BYTES, v1};
pub use prologs::await_prologs;
pub use socket::{DEFAULT_CONF, DEFAULT_SOCKET};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Status, Streaming};
pub use vantage::{LogCopy, Vantage, now};
pub use watch::{Lost, Watch};

const PATIENCE: Duration = Duration::from_secs(30);
/// Within the five minutes for which a request id is sure to be remembered.
const MOST_PATIENCE_S: u64 = 240;
/// How long one try waits for a word from the agent: what is left of the patience, within these.
const SHORTEST_TRY: Duration = Duration::from_secs(1);
const LONGEST_TRY: Duration = Duration::from_secs(15);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub type Stub = ClientClient<Channel>;

#[derive(Clone)]
pub struct Connection {
    socket: PathBuf,
    patience: Duration,
    /// Made by the first request, and dropped when it breaks.
    stub: Option<Stub>,
    /// `None` is the present.
    vantage: Option<Arc<Vantage>>,
}

/// Why one try failed.
enum Setback {
    /// Worth another try.
    Missing(Missing),
    Final(Error),
}

impl Connection {
    /// Finds the cluster that `SLURM_CONF` names. The connection is made by the first request.
    pub fn find() -> Result<Self, Error> {
        Self::as_of(Vantage::current())
    }

    pub fn as_of(vantage: Option<Arc<Vantage>>) -> Result<Self, Error> {
        let is_copy = vantage.as_ref().is_some_and(|vantage| vantage.copy.is_some());
        Ok(Self { vantage, ..Self::at(if is_copy { PathBuf::new() } else { socket::find()? })? })
    }

    pub fn vantage(&self) -> Option<&Vantage> {
        self.vantage.as_deref()
    }

    fn must_be_present(&self) -> Result<(), Error> {
        self.vantage().map_or(Ok(()), |_| Err(Error::Past))
    }

    pub fn at(socket: impl Into<PathBuf>) -> Result<Self, Error> {
        Ok(Self { socket: socket.into(), patience: patience()?, stub: None, vantage: None })
    }

    /// Sets how long a request is retried, in place of `MUSTER_TIMEOUT`.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience: patience.min(Duration::from_secs(MOST_PATIENCE_S)), ..self }
    }

    /// Every try carries the same request id, so the action is done at most once.
    pub async fn execute(
        &mut self,
        action: v1::command::Action,
    ) -> Result<v1::reply::Result, Error> {
        self.must_be_present()?;
        let mut id = vec![0; 16];
        getrandom::fill(&mut id)
            .map_err(|error| Error::System(std::io::Error::other(error.to_string())))?;
        let command = v1::Command { request_id: id.into(), action: Some(action) };
        let reply = self
            .retry(true, async |stub, limit| within(limit, stub.execute(command.clone())).await)
            .await?;
        reply.into_inner().result.ok_or(Error::UnexpectedReply)
    }

    pub async fn read(&mut self, subject: v1::query::Subject) -> Result<v1::Answer, Error> {
        let answer = match self.vantage.clone().as_deref() {
            Some(Vantage { copy: Some(copy), .. }) => copy.answer(subject).map_err(Error::Copy)?,
            vantage => self.read_at(vantage.map(Vantage::moment), subject).await?,
        };
        vantage::cite(&answer);
        Ok(answer)
    }

    pub async fn read_at(
        &mut self,
        at: Option<v1::Moment>,
        subject: v1::query::Subject,
    ) -> Result<v1::Answer, Error> {
        let query = v1::Query { subject: Some(subject), at };
        self.retry(false, async |stub, limit| {
            let mut pages = within(limit, stub.read(query.clone())).await?.into_inner();
            let mut answer = v1::Answer::default();
            while let Some(page) = within(limit, pages.message()).await? {
                merge(&mut answer, page);
            }
            Ok(answer)
        })
        .await
    }

    /// Needs no quorum.
    pub async fn controllers(&mut self) -> Result<Vec<v1::ControllerStatus>, Error> {
        self.must_be_present()?;
        let request = v1::ControllersRequest {};
        let reply = self
            .retry(false, async |stub, limit| within(limit, stub.controllers(request)).await)
            .await?;
        Ok(reply.into_inner().controllers)
    }

    /// Each controller's reports, as they come.
    pub async fn verify(
        &mut self,
        request: v1::VerifyRequest,
    ) -> Result<Streaming<v1::Verification>, Error> {
        let begin =
            async |stub: &mut Stub, limit| within(limit, stub.verify(request.clone())).await;
        Ok(self.retry(false, begin).await?.into_inner())
    }

    /// Needs no controller. Moving a process twice does no harm.
    pub async fn adopt(&mut self, request: v1::AdoptRequest) -> Result<v1::AdoptReply, Error> {
        let reply =
            self.retry(false, async |stub, limit| within(limit, stub.adopt(request)).await).await?;
        Ok(reply.into_inner())
    }

    /// The IP address from which this host reaches one of these nodes.
    pub async fn own_address(&mut self, nodes: Vec<String>) -> Result<String, Error> {
        let request = v1::OwnAddressRequest { nodes };
        let ask =
            async |stub: &mut Stub, limit| within(limit, stub.own_address(request.clone())).await;
        Ok(self.retry(false, ask).await?.into_inner().address)
    }

    /// For calls to nodes, which their callers repeat. It connects again whenever it must.
    pub fn lasting_stub(&self) -> Stub {
        Stub::new(socket::dial_lazily(self.socket.clone()))
    }

    async fn retry<T>(
        &mut self,
        changes_state: bool,
        request: impl AsyncFn(&mut Stub, Duration) -> Result<T, Setback>,
    ) -> Result<T, Error> {
        let Self { socket, patience, stub, .. } = self;
        let deadline = Instant::now() + *patience;
        let (mut pause, mut sent, mut last) = (FIRST_PAUSE, false, None);
        loop {
            let limit =
                deadline.saturating_duration_since(Instant::now()).clamp(SHORTEST_TRY, LONGEST_TRY);
            let attempt = async {
                let connected = match stub.take() {
                    Some(connected) => connected,
                    None => dial(socket, limit).await?,
                };
                sent = true;
                request(stub.insert(connected), limit).await
            };
            let missing = match attempt.await {
                Ok(answer) => return Ok(answer),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Missing(missing)) => missing,
            };
            if !matches!(missing, Missing::Quorum(_)) {
                *stub = None;
            }
            if Instant::now() >= deadline {
                // The deadline may have cut this try short, before the agent could repeat itself.
                let missing = match (missing, last) {
                    (Missing::Answer, Some(cause @ Missing::Quorum(_))) if limit < LONGEST_TRY => {
                        cause
                    }
                    (missing, _) => missing,
                };
                let taken = changes_state.then_some(sent);
                return Err(Error::Unavailable {
                    missing,
                    socket: socket.clone(),
                    waited: *patience,
                    taken,
                });
            }
            last = Some(missing);
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

fn patience() -> Result<Duration, Error> {
    let Some(text) = std::env::var_os("MUSTER_TIMEOUT").filter(|text| !text.is_empty()) else {
        return Ok(PATIENCE);
    };
    let seconds = text.to_str().and_then(|text| text.parse().ok());
    seconds
        .filter(|&seconds| seconds <= MOST_PATIENCE_S)
        .map(Duration::from_secs)
        .ok_or(Error::BadTimeout)
}

async fn dial(path: &std::path::Path, limit: Duration) -> Result<Stub, Setback> {
    match timeout(limit, socket::dial(path)).await {
        Ok(Ok(channel)) => Ok(Stub::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)),
        Ok(Err(error)) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            Err(Setback::Final(Error::Forbidden(path.into())))
        }
        Ok(Err(error)) => Err(Setback::Missing(Missing::Agent(error.to_string()))),
        Err(_) => Err(Setback::Missing(Missing::Answer)),
    }
}

async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, Setback> {
    let status = match timeout(limit, call).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(status)) => status,
        Err(_) => return Err(Setback::Missing(Missing::Answer)),
    };
    // A status that the agent sent has no source; one that stands for a broken connection has.
    Err(match (std::error::Error::source(&status), status.code()) {
        (Some(_), _) => Setback::Missing(Missing::Agent("the connection broke".into())),
        (None, tonic::Code::Unavailable) => {
            Setback::Missing(Missing::Quorum(status.message().into()))
        }
        (None, _) => Setback::Final(Error::Rejected(status.message().into())),
    })
}
