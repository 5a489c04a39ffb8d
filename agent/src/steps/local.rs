//! Calls to the supervisors of this node. Each of them decides whom it admits.

use std::cmp::Reverse;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use muster_proto::v1::{AdoptReply, AdoptRequest, LiveUsage, Target};
use muster_slurm::units::Unit;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{Call, Frames};
use crate::host::blocking;
use crate::roster::Roster;
use crate::supervisor::wire::{Adoption, Answer, Ask, MESSAGE_BYTES, Reply, Request, encode};

/// A command can learn of its step before the node does.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(1);
/// A supervisor that is killing processes does not answer meanwhile.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Local {
    pub node: String,
    pub roster: Roster,
}

impl Local {
    pub async fn attach(&self, mut call: Call) -> Result<Frames, Status> {
        let unit = self.find(call.target()?).await?;
        let Call { first, mut rest, is_relayed } = call;
        let (answer, reader, mut writer) = self.ask(unit, Ask::Frame(first)).await?;
        let Answer::Frame(opened) = answer else { return Err(unexpected()) };
        // When either direction ends, the supervisor sees it and ends the other.
        tokio::spawn(async move {
            let mut next = rest.message().await;
            while let Ok(Some(frame)) = &mut next
                && send(&mut writer, Ask::Frame(std::mem::take(frame))).await.is_ok()
            {
                next = rest.message().await;
            }
            if next.is_err() && is_relayed {
                // The supervisor takes the client for present meanwhile.
                tokio::time::sleep(muster_core::attendance::HOST_PATIENCE).await;
            }
        });
        let frames =
            stream::try_unfold(reader, async |mut reader| match receive(&mut reader).await? {
                Answer::Frame(frame) => Ok(Some((frame, reader))),
                Answer::Over(()) => Ok(None),
                _ => Err(unexpected()),
            });
        Ok(stream::iter([Ok(opened)]).chain(frames).boxed())
    }

    pub async fn measure(&self, target: Target) -> Result<LiveUsage, Status> {
        match self.ask(self.find(&target).await?, Ask::Measure(target.uid)).await?.0 {
            Answer::Usage(usage) => Ok(usage),
            _ => Err(unexpected()),
        }
    }

    /// Lets a script start that has waited for the Prologs of other nodes.
    pub async fn proceed(&self, unit: Unit) -> Result<(), Status> {
        self.ask(unit, Ask::Proceed(())).await.map(drop)
    }

    /// Only supervisors know whose jobs they run, so they are asked in turn, the newest first.
    pub async fn adopt(&self, caller: i32, request: AdoptRequest) -> Result<AdoptReply, Status> {
        let (mut jobs, roster) = (self.roster.jobs(), self.roster.clone());
        let sort = move || {
            jobs.sort_by_cached_key(|&job| Reverse((roster.folder(job).launched_at().ok(), job)));
            Ok(jobs)
        };
        for job in blocking(sort).await? {
            match self.ask(job, Ask::Adopt(Adoption { request, caller })).await {
                Ok((Answer::Adopted(reply), ..)) if reply.job.is_some() => return Ok(reply),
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

    async fn find(&self, target: &Target) -> Result<Unit, Status> {
        let unit = target.unit.ok_or_else(|| Status::invalid_argument("no job is named"))?.into();
        match timeout(LAUNCH_PATIENCE, self.roster.await_start(unit)).await {
            Ok(()) => Ok(unit),
            Err(_) => Err(Status::not_found(format!("it is not running on {}", self.node))),
        }
    }

    async fn ask(
        &self,
        unit: Unit,
        ask: Ask,
    ) -> Result<(Answer, OwnedReadHalf, OwnedWriteHalf), Status> {
        let folder = self.roster.folder(unit);
        let exchange = async {
            let stream = blocking(move || folder.call()).await.map_err(broken)?;
            let ended = || Status::failed_precondition(format!("it has ended on {}", self.node));
            let stream = stream.ok_or_else(ended)?;
            let stream = stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream));
            let (mut reader, mut writer) = stream.map_err(broken)?.into_split();
            send(&mut writer, ask).await.map_err(broken)?;
            Ok((receive(&mut reader).await?, reader, writer))
        };
        timeout(ANSWER_LIMIT, exchange).await.map_err(|elapsed| broken(elapsed.into()))?
    }
}

async fn send(writer: &mut OwnedWriteHalf, ask: Ask) -> io::Result<()> {
    writer.write_all(&encode(&Request { ask: Some(ask) })).await
}

async fn receive(reader: &mut OwnedReadHalf) -> Result<Answer, Status> {
    let length = reader.read_u32_le().await.map_err(broken)? as usize;
    if length > MESSAGE_BYTES {
        return Err(unexpected());
    }
    let mut message = vec![0; length];
    reader.read_exact(&mut message).await.map_err(broken)?;
    match Reply::decode(Bytes::from(message))
        .ok()
        .and_then(|it| it.answer)
        .ok_or_else(unexpected)?
    {
        Answer::Refused(refusal) => Err(Status::new(refusal.code.into(), refusal.message)),
        answer => Ok(answer),
    }
}

fn broken(error: io::Error) -> Status {
    Status::unavailable(format!("no answer from the supervisor: {error}"))
}

fn unexpected() -> Status {
    Status::internal("the supervisor's answer makes no sense")
}
