//! Carries a command's calls to a step's supervisor. The agents on the way keep no state, so either
//! may restart.
//!
//! `StepRouter` takes a call from this host to the step's node. There, `StepCallers` checks the
//! calling host, and `LocalSupervisors` takes the call to the supervisor.

mod callers;
mod local;
mod prologs;
mod router;
mod server;

pub use callers::StepCallers;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
pub use local::LocalSupervisors;
use muster_proto::v1::{Frame, Target};
pub use prologs::release_scripts;
pub use router::StepRouter;
pub use server::{listen, serve};
use tonic::{Status, Streaming};

pub type Frames = BoxStream<'static, Result<Frame, Status>>;

/// A call whose first frame has been read.
pub struct AttachCall {
    first: Frame,
    rest: Streaming<Frame>,
    /// Whether the call comes through another agent. The loss of that agent does not mean that the
    /// client has gone.
    is_relayed: bool,
    /// Completes if the calling host may no longer speak for the user, which ends the call.
    withdrawn: BoxFuture<'static, ()>,
}

impl AttachCall {
    async fn begin(mut frames: Streaming<Frame>) -> Result<Self, Status> {
        let first = frames.message().await?.unwrap_or_default();
        Ok(Self {
            first,
            rest: frames,
            is_relayed: false,
            withdrawn: Box::pin(std::future::pending()),
        })
    }

    fn target(&mut self) -> Result<&mut Target, Status> {
        let target = self.first.open.as_mut().and_then(|open| open.target.as_mut());
        target.ok_or_else(|| Status::invalid_argument("the first frame names no step"))
    }
}
