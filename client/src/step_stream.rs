//! The stream between a command and one node's part of a step. A broken call is made again, and
//! resumes where it stopped.

use std::time::Duration;

use bytes::Bytes;
use muster_proto::step_stream::DuplexLanes;
use muster_proto::v1::item::Kind;
use muster_proto::v1::{Chunk, Frame, Open};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::connection::AgentStub;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How long a call may be silent once the controllers say that the step is over.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a [`StepStream`] reports apart from the tasks' output.
#[derive(Debug)]
pub enum StepStreamEvent {
    /// A task sent a PMI request.
    Pmi(Chunk),
    /// The node refused the stream, for this reason.
    Failed(String),
    /// The reader fell behind, and some output was dropped.
    Lagged,
}

/// Carries a step's input, output, signals and PMI between a command and one of the step's nodes.
///
/// Fill in the channels and spawn [`Self::run`]. It sends `input` and `urgent` to the node, and
/// passes what the node sends to `output` and `events`. It returns when the node's part of the step
/// is over or the node refuses the stream.
pub struct StepStream<E> {
    pub stub: AgentStub,
    pub open: Open,
    pub input: mpsc::Receiver<Bytes>,
    pub urgent: mpsc::UnboundedReceiver<Kind>,
    pub output: mpsc::Sender<Kind>,
    pub events: mpsc::Sender<E>,
    /// Whether the controllers say that the step has ended, or has lost this node.
    pub over: watch::Receiver<bool>,
}

/// The state of the stream that survives a reconnection.
#[derive(Default)]
struct StreamProgress {
    duplex: DuplexLanes,
    finished: bool,
    /// The count of missed items when the first item arrived. Output from before a client attached
    /// is not reported as lost.
    missed_at_first: Option<u64>,
}

impl StreamProgress {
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

impl<E: From<StepStreamEvent>> StepStream<E> {
    pub async fn run(mut self) {
        let missed_at_first = self.open.launcher.then_some(0);
        let mut progress = StreamProgress { missed_at_first, ..StreamProgress::default() };
        let mut pause = FIRST_PAUSE;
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
            self.events.send(StepStreamEvent::Lagged.into()).await.ok();
        }
    }

    fn is_refusal(&self, code: Code) -> bool {
        match code {
            Code::PermissionDenied
            | Code::DataLoss
            | Code::InvalidArgument
            | Code::Unimplemented => true,
            // A step always has room for its launcher, so for the launcher this code means that the
            // agent is busy.
            Code::ResourceExhausted => !self.open.launcher,
            _ => false,
        }
    }

    async fn fail(&self, status: &Status) {
        let node = self.open.target.as_ref().map_or("", |target| &target.node);
        let cause = format!("cannot attach to the step on {node}: {}", status.message());
        self.events.send(StepStreamEvent::Failed(cause).into()).await.ok();
    }

    /// Makes one call. Returns `Ok` when the node has nothing more to send.
    async fn call(&mut self, progress: &mut StreamProgress) -> Result<(), Status> {
        let (requests, stream) = mpsc::channel(2);
        requests.send(Frame { open: Some(self.open.clone()), ..Frame::default() }).await.ok();
        let mut answers = tokio::select! {
            answers = self.stub.attach(ReceiverStream::new(stream)) => answers?.into_inner(),
            () = silence_timeout(&mut self.over) => return Ok(()),
        };
        progress.duplex.reconnect();
        let mut request = None;
        loop {
            request = request.or_else(|| progress.duplex.next_frame());
            let DuplexLanes { bulk, urgent, .. } = &mut progress.duplex;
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
                // PMI requests are held back while the task does not read its answers.
                Ok(room) = self.events.reserve(), if !urgent.inbox.is_empty() && urgent.has_room() => {
                    if let Some(Kind::Pmi(chunk)) = urgent.inbox.take() {
                        room.send(StepStreamEvent::Pmi(chunk).into());
                    }
                }
                Some(item) = self.urgent.recv() => urgent.push(item),
                Some(data) = self.input.recv(), if bulk.has_room() => bulk.push(Kind::Stdin(data)),
                () = silence_timeout(&mut self.over) => return Ok(()),
            }
        }
    }
}

/// Returns shortly after the step has ended, in case the node died with its call open.
async fn silence_timeout(over: &mut watch::Receiver<bool>) {
    over.wait_for(|&over| over).await.ok();
    sleep(SILENCE_TIMEOUT).await;
}
