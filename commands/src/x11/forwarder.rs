//! Joins the X clients of one node's display to the user's X server. A broken call is made again, and
//! resumes where it stopped.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream;
use muster_client::AgentStub;
use muster_client::console::Exit;
use muster_proto::step_stream::WindowOverrun;
use muster_proto::v1::{Frame, Open};
use muster_proto::x11::tunnel::X11Tunnel;
use tokio::sync::mpsc;
use tonic::{Code, Status};

use super::server::{ServerSocket, XServer};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct NodeForwarder {
    pub stub: AgentStub,
    pub open: Open,
    pub server: Rc<XServer>,
    /// Is told once, when the node has opened the display or refused to.
    pub report: Option<mpsc::UnboundedSender<Result<(), Exit>>>,
}

impl NodeForwarder {
    /// Returns when the job has ended on the node, or the node refuses the call.
    pub async fn run(mut self) {
        use Code::{Aborted, DataLoss, InvalidArgument, PermissionDenied, Unimplemented};
        let mut tunnel = X11Tunnel::default();
        while let Err(status) = self.call(&mut tunnel).await {
            match status.code() {
                Code::FailedPrecondition => return,
                Aborted | DataLoss | InvalidArgument | PermissionDenied | Unimplemented => {
                    let node = self.open.target.as_ref().map_or("", |target| &target.node);
                    let cause = format!("cannot forward X11 from {node}: {}", status.message());
                    return self.tell(Err(Exit::error(cause)));
                }
                _ => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    fn tell(&mut self, result: Result<(), Exit>) {
        if let Some(report) = self.report.take() {
            report.send(result).ok();
        }
    }

    async fn call(&mut self, tunnel: &mut X11Tunnel<ServerSocket>) -> Result<(), Status> {
        let (requests, mut queued) = mpsc::channel(2);
        requests.send(Frame { open: Some(self.open.clone()), ..Frame::default() }).await.ok();
        let frames = stream::poll_fn(move |context| queued.poll_recv(context));
        let mut answers = self.stub.attach(frames).await?.into_inner();
        // The agent answers the call only once the supervisor has sent its first frame.
        self.open.x11.get_or_insert_default().is_resumed = true;
        self.tell(Ok(()));
        tunnel.lanes.reconnect();
        let mut request = None;
        loop {
            tunnel.pump();
            request = request.or_else(|| tunnel.lanes.next_frame());
            tokio::select! {
                answer = answers.message() => match answer? {
                    Some(frame) => self.receive(tunnel, frame).await
                        .map_err(|overrun| Status::data_loss(overrun.to_string()))?,
                    None => return Ok(()),
                },
                Ok(room) = requests.reserve(), if request.is_some() => {
                    room.send(request.take().unwrap_or_default());
                }
                () = poll_fn(|context| poll_sockets(tunnel, context)) => {}
            }
        }
    }

    async fn receive(
        &self,
        tunnel: &mut X11Tunnel<ServerSocket>,
        frame: Frame,
    ) -> Result<(), WindowOverrun> {
        tunnel.lanes.receive(frame)?;
        while let Some((channel, greeting)) = tunnel.next_opened()? {
            // A sound node refuses a client beyond the limit by itself.
            if tunnel.is_full() {
                tunnel.refuse(channel, greeting.refusal("the display has too many clients"));
                continue;
            }
            match self.server.connect(greeting).await {
                Ok(socket) => tunnel.accept(channel, socket),
                Err(error) => {
                    let reason = format!("the forwarded display is out of reach: {error}");
                    tunnel.refuse(channel, greeting.refusal(&reason));
                }
            }
        }
        Ok(())
    }
}

fn poll_sockets(tunnel: &X11Tunnel<ServerSocket>, context: &mut Context) -> Poll<()> {
    let is_ready = tunnel.awaited().any(|(ServerSocket(socket), interest)| {
        interest.reads && socket.poll_read_ready(context).is_ready()
            || interest.writes && socket.poll_write_ready(context).is_ready()
    });
    if is_ready { Poll::Ready(()) } else { Poll::Pending }
}
