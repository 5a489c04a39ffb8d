//! Looks for suspect nodes on a snapshot, and hands what it finds to the leader's loop.

use std::io;

use muster_core::decide::suspects;
use muster_core::state::State;
use muster_proto::v1::{SuspectsQuery, User};
use muster_raft::Runtime;
use tokio::time::{Instant, sleep};

use crate::controller::Controller;
use crate::error::RequestError;
use crate::leader::handle::LeaderRequest;
use crate::platform::Platform;

/// After a look, the next waits this many times as long as that one took.
const REST: u32 = 19;

impl<P: Platform> Controller<P> {
    pub(crate) async fn watch_for_suspects(&self) -> ! {
        let period = |state: &State| Some(suspects::interval(state.config())?.as_secs());
        self.while_leading("look for suspect nodes", period, || self.look_for_suspects()).await
    }

    async fn look_for_suspects(&self) -> io::Result<()> {
        let began = Instant::now();
        let context = self.present(User::default());
        let as_of = context.state.now();
        let look = move || context.suspects(SuspectsQuery::default());
        let report = P::Runtime::blocking(look).await?.map_err(|error| match error {
            RequestError::Storage(cause) => cause,
            RequestError::Refused(_) | RequestError::Unavailable => io::Error::other("refused"),
        })?;
        // If the lead is lost, the next leader looks for itself.
        if let Ok(leader) = self.leader() {
            let _ = leader.requests.send(LeaderRequest::Suspects(report.suspects, as_of)).await;
        }
        sleep(began.elapsed() * REST).await;
        Ok(())
    }
}
