//! Calls the supervisors on this node. Each supervisor decides which users it admits.

use std::cmp::Reverse;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use futures_util::stream::StreamExt;
use muster_proto::v1::{AdoptReply, AdoptRequest, Delivered, FilePart, LiveUsage, Target};
use muster_slurm::units::Unit;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{AttachCall, Frames};
use crate::blocking::blocking;
use crate::supervisor::protocol::socket::{
    LoginAdoption, MESSAGE_BYTES, ReplyEnvelope, RequestEnvelope, SupervisorReply,
    SupervisorRequest, encode,
};
use crate::units::stages::UnitStages;

/// How long a call waits for its unit to be launched, because a command can learn of its step
/// before the node does.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(1);
/// How long a call waits for a supervisor, which does not answer while it is killing processes.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// How long a call waits for a part of a file to be written.
const WRITE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct LocalSupervisors {
    pub node: String,
    pub stages: UnitStages,
}

impl LocalSupervisors {
    pub async fn attach(&self, mut call: AttachCall) -> Result<Frames, Status> {
        let unit = self.find(call.target()?).await?;
        let AttachCall { first, mut rest, is_relayed, withdrawn } = call;
        let (answer, reader, mut writer) = self.ask(unit, SupervisorRequest::Frame(first)).await?;
        let SupervisorReply::Frame(opened) = answer else { return Err(unexpected()) };
        // When either direction ends, the supervisor notices and closes the other.
        let pass_input = async move {
            let mut next = rest.message().await;
            while let Ok(Some(frame)) = &mut next
                && send(&mut writer, SupervisorRequest::Frame(std::mem::take(frame))).await.is_ok()
            {
                next = rest.message().await;
            }
            if next.is_err() && is_relayed {
                // The connection stays open meanwhile, so the supervisor still counts the client as
                // attached.
                tokio::time::sleep(muster_core::sessions::HOST_PATIENCE).await;
            }
        };
        tokio::spawn(async move {
            tokio::select! {
                () = pass_input => {}
                () = withdrawn => {}
            }
        });
        let frames =
            stream::try_unfold(reader, async |mut reader| match receive(&mut reader).await? {
                SupervisorReply::Frame(frame) => Ok(Some((frame, reader))),
                SupervisorReply::Over(()) => Ok(None),
                _ => Err(unexpected()),
            });
        Ok(stream::iter([Ok(opened)]).chain(frames).boxed())
    }

    pub async fn measure(&self, target: Target) -> Result<LiveUsage, Status> {
        match self.ask(self.find(&target).await?, SupervisorRequest::Measure(target.uid)).await?.0 {
            SupervisorReply::Usage(usage) => Ok(usage),
            _ => Err(unexpected()),
        }
    }

    pub async fn deliver(&self, part: FilePart) -> Result<Delivered, Status> {
        let unit = self.find(&part.target.clone().unwrap_or_default()).await?;
        self.ask(unit, SupervisorRequest::Deliver(part)).await.and(Ok(Delivered {}))
    }

    /// Lets a script start that has waited for the Prologs of other nodes.
    pub async fn proceed(&self, unit: Unit) -> Result<(), Status> {
        self.ask(unit, SupervisorRequest::Proceed(())).await.map(drop)
    }

    /// Moves a login into its user's newest job. Only supervisors know their jobs' owners, so each
    /// is asked in turn.
    pub async fn adopt(&self, caller: i32, request: AdoptRequest) -> Result<AdoptReply, Status> {
        let mut jobs = self.stages.jobs();
        let stages = self.stages.clone();
        let sort = move || {
            jobs.sort_by_cached_key(|&job| Reverse((stages.folder(job).launched_at().ok(), job)));
            Ok(jobs)
        };
        for job in blocking(sort).await? {
            match self.ask(job, SupervisorRequest::Adopt(LoginAdoption { request, caller })).await {
                Ok((SupervisorReply::Adopted(reply), ..)) if reply.job.is_some() => {
                    return Ok(reply);
                }
                Err(status)
                    if !matches!(status.code(), Code::FailedPrecondition | Code::Unavailable) =>
                {
                    return Err(status);
                }
                _ => {}
            }
        }
        Ok(AdoptReply::default())
    }

    pub(super) async fn find(&self, target: &Target) -> Result<Unit, Status> {
        let unit = target.unit.ok_or_else(|| Status::invalid_argument("no job is named"))?.into();
        match timeout(LAUNCH_PATIENCE, self.stages.await_start(unit)).await {
            Ok(()) => Ok(unit),
            Err(_) => Err(Status::not_found(format!("it is not running on {}", self.node))),
        }
    }

    async fn ask(
        &self,
        unit: Unit,
        ask: SupervisorRequest,
    ) -> Result<(SupervisorReply, OwnedReadHalf, OwnedWriteHalf), Status> {
        let folder = self.stages.folder(unit);
        let limit =
            if let SupervisorRequest::Deliver(_) = ask { WRITE_LIMIT } else { ANSWER_LIMIT };
        let exchange = async {
            let stream = blocking(move || folder.call()).await.map_err(broken)?;
            let ended = || Status::failed_precondition(format!("it has ended on {}", self.node));
            let stream = stream.ok_or_else(ended)?;
            let stream = stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream));
            let (mut reader, mut writer) = stream.map_err(broken)?.into_split();
            send(&mut writer, ask).await.map_err(broken)?;
            Ok((receive(&mut reader).await?, reader, writer))
        };
        timeout(limit, exchange).await.map_err(|elapsed| broken(elapsed.into()))?
    }
}

async fn send(writer: &mut OwnedWriteHalf, ask: SupervisorRequest) -> io::Result<()> {
    writer.write_all(&encode(&RequestEnvelope { ask: Some(ask) })).await
}

async fn receive(reader: &mut OwnedReadHalf) -> Result<SupervisorReply, Status> {
    let length = reader.read_u32_le().await.map_err(broken)? as usize;
    if length > MESSAGE_BYTES {
        return Err(unexpected());
    }
    let mut message = vec![0; length];
    reader.read_exact(&mut message).await.map_err(broken)?;
    match ReplyEnvelope::decode(Bytes::from(message))
        .ok()
        .and_then(|it| it.answer)
        .ok_or_else(unexpected)?
    {
        SupervisorReply::Refused(refusal) => Err(Status::new(refusal.code.into(), refusal.message)),
        answer => Ok(answer),
    }
}

fn broken(error: io::Error) -> Status {
    Status::unavailable(format!("no answer from the supervisor: {error}"))
}

fn unexpected() -> Status {
    Status::internal("the supervisor's answer makes no sense")
}
