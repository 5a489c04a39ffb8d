//! The way from a command to a step's supervisor. Agents keep nothing of what they pass, so either
//! may restart.
//!
//! `Router` takes a call from this host to the right node. There, `Local` takes it to the supervisor.

mod local;
mod prologs;
mod router;
mod server;

use futures_util::stream::BoxStream;
pub use local::Local;
use muster_proto::v1::{Frame, Target};
pub use prologs::release_scripts;
pub use router::Router;
pub use server::{listen, serve};
use tonic::{Status, Streaming};

pub type Frames = BoxStream<'static, Result<Frame, Status>>;

/// A call whose first frame has been read.
pub struct Call {
    first: Frame,
    rest: Streaming<Frame>,
    /// Whether it comes by way of another agent, whose loss says nothing of the client.
    is_relayed: bool,
}

impl Call {
    async fn begin(mut frames: Streaming<Frame>) -> Result<Self, Status> {
        let first = frames.message().await?.unwrap_or_default();
        Ok(Self { first, rest: frames, is_relayed: false })
    }

    fn target(&mut self) -> Result<&mut Target, Status> {
        let target = self.first.open.as_mut().and_then(|open| open.target.as_mut());
        target.ok_or_else(|| Status::invalid_argument("the first frame names no step"))
    }
}
