//! The call to one node's part of a step. It is made again whenever it breaks, and loses nothing.

use std::time::Duration;

use bytes::Bytes;
use muster_client::Stub;
use muster_proto::lane::Duplex;
use muster_proto::v1::item::Kind;
use muster_proto::v1::{Frame, Open};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::Event;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How long a call may be silent once the controllers say that the step is over.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub struct Link {
    pub stub: Stub,
    pub open: Open,
    pub input: mpsc::Receiver<Bytes>,
    pub urgent: mpsc::UnboundedReceiver<Kind>,
    pub output: mpsc::Sender<Kind>,
    pub events: mpsc::Sender<Event>,
    /// Whether the controllers say that the step has ended.
    pub over: watch::Receiver<bool>,
}

/// What lasts from one call to the next.
#[derive(Default)]
struct Progress {
    duplex: Duplex,
    finished: bool,
    /// What had been missed when the first item came, which a late client has no claim to.
    missed_at_first: Option<u64>,
}

impl Progress {
    fn receive(&mut self, frame: Frame) -> Result<(), Status> {
        let has_output = !frame.bulk.is_empty();
        self.finished |= frame.bulk.iter().any(|item| matches!(item.kind, Some(Kind::Finished(_))));
        self.duplex.receive(frame).map_err(|error| Status::data_loss(error.to_string()))?;
        if has_output {
            self.missed_at_first.get_or_insert(self.duplex.bulk.inbox.missed());
        }
        Ok(())
    }
}

impl Link {
    pub async fn run(mut self) {
        let missed_at_first = self.open.launcher.then_some(0);
        let (mut progress, mut pause) =
            (Progress { missed_at_first, ..Progress::default() }, FIRST_PAUSE);
        while let Err(status) = self.call(&mut progress).await {
            match status.code() {
                Code::FailedPrecondition => break,
                Code::NotFound if progress.finished => break,
                code if self.is_refusal(code) => {
                    self.fail(&status).await;
                    break;
                }
                _ if *self.over.borrow() => break,
                _ => sleep(pause).await,
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        self.input.close();
        let inbox = &mut progress.duplex.bulk.inbox;
        while let Some(item) = inbox.take() {
            self.output.send(item).await.ok();
        }
        if progress.missed_at_first.is_some_and(|at_first| inbox.missed() > at_first) {
            self.events.send(Event::Lagged).await.ok();
        }
    }

    fn is_refusal(&self, code: Code) -> bool {
        match code {
            Code::PermissionDenied
            | Code::DataLoss
            | Code::InvalidArgument
            | Code::Unimplemented => true,
            // A step always has room for its launcher, so then it is the agent that is busy.
            Code::ResourceExhausted => !self.open.launcher,
            _ => false,
        }
    }

    async fn fail(&self, status: &Status) {
        let node = self.open.target.as_ref().map_or("", |target| &target.node);
        let cause = format!("cannot attach to the step on {node}: {}", status.message());
        self.events.send(Event::Failed(cause)).await.ok();
    }

    /// `Ok` when the node has no more to say.
    async fn call(&mut self, progress: &mut Progress) -> Result<(), Status> {
        let (requests, stream) = mpsc::channel(2);
        requests.send(Frame { open: Some(self.open.clone()), ..Frame::default() }).await.ok();
        let mut answers = tokio::select! {
            answers = self.stub.attach(ReceiverStream::new(stream)) => answers?.into_inner(),
            () = silence(&mut self.over) => return Ok(()),
        };
        progress.duplex.reconnect();
        let mut request = None;
        loop {
            request = request.or_else(|| progress.duplex.next_frame());
            let Duplex { bulk, urgent, .. } = &mut progress.duplex;
            tokio::select! {
                answer = answers.message() => match answer? {
                    Some(frame) => progress.receive(frame)?,
                    None => return Ok(()),
                },
                Ok(room) = requests.reserve(), if request.is_some() => {
                    room.send(request.take().unwrap_or_default());
                }
                Ok(room) = self.output.reserve(), if !bulk.inbox.is_empty() => {
                    if let Some(item) = bulk.inbox.take() {
                        room.send(item);
                    }
                }
                // A task that does not read its answers gets no more questions through.
                Ok(room) = self.events.reserve(), if !urgent.inbox.is_empty() && urgent.has_room() => {
                    if let Some(Kind::Pmi(chunk)) = urgent.inbox.take() {
                        room.send(Event::Pmi(chunk));
                    }
                }
                Some(item) = self.urgent.recv() => urgent.push(item),
                Some(data) = self.input.recv(), if bulk.has_room() => bulk.push(Kind::Stdin(data)),
                () = silence(&mut self.over) => return Ok(()),
            }
        }
    }
}

/// Ends the wait for a node that died with its call open.
async fn silence(over: &mut watch::Receiver<bool>) {
    over.wait_for(|&over| over).await.ok();
    sleep(LAST_WORDS).await;
}
