//! What `srun` and `sattach` do, as far as tests need it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use muster_proto::step_stream::{CHUNK_BYTES, DuplexLanes};
use muster_proto::v1::client_client::ClientClient;
use muster_proto::v1::item::Kind;
use muster_proto::v1::*;
use tokio::net::UnixStream;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::timeout;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status, Streaming};

use crate::rig::{AgentRig, socket, step_id, wait_until};

/// How long one turn waits for a frame, before the test's condition is looked at again.
const TURN: Duration = Duration::from_millis(20);

/// A client of the agent of `host`. It connects when it is used, and again when it must.
pub fn dial(runtime: &Handle, folder: &Path, host: &str) -> ClientClient<Channel> {
    let path = socket(folder, host);
    let connect = tower::service_fn(move |_| {
        let path = path.clone();
        async move {
            let folder = File::open(path.parent().unwrap())?;
            let short = format!("/proc/self/fd/{}", folder.as_raw_fd());
            UnixStream::connect(Path::new(&short).join(path.file_name().unwrap()))
                .await
                .map(TokioIo::new)
        }
    });
    let _context = runtime.enter();
    ClientClient::new(Endpoint::from_static("http://agent").connect_with_connector_lazy(connect))
}

pub fn target(unit: UnitId) -> Target {
    Target { node: "n1".into(), unit: Some(unit), uid: 0 }
}

pub struct StepViewer {
    runtime: Handle,
    agent: ClientClient<Channel>,
    open: Open,
    call: Option<(UnboundedSender<Frame>, Streaming<Frame>)>,
    pub lanes: DuplexLanes,
    /// Whether the viewer has stopped reading output.
    pub is_stalled: bool,
    pub calls: usize,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub pmi: Vec<Chunk>,
    /// Each task's end, with the number of bytes of standard output that came before it.
    pub ends: Vec<(TaskEnd, usize)>,
    pub finished: Option<Finished>,
    is_over: bool,
}

impl StepViewer {
    /// Makes a viewer for a step of job 1, which connects through the agent of `host`.
    pub fn new(rig: &AgentRig, host: &str, step: u32, launcher: bool) -> Self {
        let client = getrandom::u64().unwrap();
        Self {
            runtime: rig.runtime.handle().clone(),
            agent: rig.client(host),
            open: Open { target: Some(target(step_id(step))), client, launcher, x11: None },
            call: None,
            lanes: DuplexLanes::default(),
            is_stalled: false,
            calls: 0,
            finished: None,
            is_over: false,
            stdout: Vec::new(),
            stderr: Vec::new(),
            pmi: Vec::new(),
            ends: Vec::new(),
        }
    }

    pub fn input(&mut self, data: &[u8]) {
        data.chunks(CHUNK_BYTES)
            .for_each(|chunk| self.lanes.bulk.push(Kind::Stdin(chunk.to_vec().into())));
    }

    pub fn end_input(&mut self) {
        self.lanes.bulk.push(Kind::Stdin(Default::default()));
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    pub fn until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        wait_until(what, || {
            while !condition(self) && self.turn() {}
            condition(self)
        });
    }

    pub fn until_output(&mut self, text: &str) {
        self.until(text, |viewer| viewer.text().contains(text));
    }

    pub fn finish(mut self) -> Self {
        self.until("the step's end", |viewer| viewer.is_over);
        self
    }

    /// Returns whether a frame came.
    fn turn(&mut self) -> bool {
        let runtime = self.runtime.clone();
        runtime.block_on(self.exchange()).unwrap_or_else(|status| {
            self.call = None;
            self.is_over = status.code() == Code::FailedPrecondition;
            assert_ne!(status.code(), Code::InvalidArgument, "{status}");
            false
        })
    }

    async fn exchange(&mut self) -> Result<bool, Status> {
        if self.call.is_none() {
            let (sender, frames) = unbounded_channel();
            sender.send(Frame { open: Some(self.open.clone()), ..Frame::default() }).unwrap();
            let answers = self.agent.attach(UnboundedReceiverStream::new(frames)).await?;
            self.call = Some((sender, answers.into_inner()));
            self.lanes.reconnect();
            self.calls += 1;
        }
        self.take();
        let (sender, answers) = self.call.as_mut().unwrap();
        while let Some(frame) = self.lanes.next_frame() {
            let _ = sender.send(frame);
        }
        let Ok(answer) = timeout(TURN, answers.message()).await else { return Ok(false) };
        match answer? {
            Some(frame) => self.lanes.receive(frame).unwrap(),
            None => self.is_over = true,
        }
        Ok(!self.is_over)
    }

    fn take(&mut self) {
        while let Some(Kind::Pmi(chunk)) = self.lanes.urgent.inbox.take() {
            self.pmi.push(chunk);
        }
        while !self.is_stalled
            && let Some(kind) = self.lanes.bulk.inbox.take()
        {
            match kind {
                Kind::Stdout(chunk) => self.stdout.extend_from_slice(&chunk.data),
                Kind::Stderr(chunk) => self.stderr.extend_from_slice(&chunk.data),
                Kind::Ended(end) => self.ends.push((end, self.stdout.len())),
                Kind::Finished(finished) => self.finished = Some(finished),
                other => panic!("{other:?}"),
            }
        }
    }
}
