//! Gives the site's `HeadProgram` a signed head of the log at intervals.

use std::io;
use std::time::Duration;

use muster_core::state::State;
use muster_proto::json::Json;
use muster_proto::v1::User;
use tokio::time::timeout;

use crate::controller::Controller;
use crate::platform::{Platform, ProgramCall};

const HEAD_TIME_LIMIT: Duration = Duration::from_secs(60);

impl<P: Platform> Controller<P> {
    pub(crate) async fn hand_out_heads(&self) -> ! {
        let period = |state: &State| {
            let config = state.config();
            (!config.head_program.is_empty()).then_some(config.head_interval_s.into())
        };
        self.while_leading("hand a head to HeadProgram", period, || self.hand_out_head()).await
    }

    async fn hand_out_head(&self) -> io::Result<()> {
        self.log.confirm_lead().await.map_err(io::Error::other)?;
        let context = self.present(User::default());
        let input = (self.sign(context.head())?.to_json() + "\n").into();
        let call = ProgramCall {
            program: context.state.config().head_program.clone(),
            input,
            ..ProgramCall::default()
        };
        drop(context);
        timeout(HEAD_TIME_LIMIT, self.run_program(call)).await?.map(drop)
    }
}
