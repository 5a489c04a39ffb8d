//! Answers a dry run. Its commands pass the checks that real ones do, and act on a copy of a snapshot.

use bytes::Bytes;
use muster_core::decide::{EndedJobs, HistoryLookup};
use muster_core::policy::access::{Permission, permit, permit_command};
use muster_core::policy::quota::ControllerDiskSpace;
use muster_core::view::{RehearsalHost, rehearse};
use muster_proto::measure::{MessageType, command_heading};
use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Answer, Caller, Command, Refusal, RehearsalQuery, User};
use muster_slurm::limits::{DECODED_BYTES, JOBS_PER_COMMAND, ROOTS_DECODED_BYTES};
use muster_slurm::refusal::{Code, refuse_with};
use prost::Message;

use crate::controller::Controller;
use crate::error::RequestError;
use crate::leader::round::check_size;
use crate::limiter::per_user::CallSlot;
use crate::limiter::read_pool;
use crate::platform::Platform;
use crate::query::context::QueryContext;
use crate::query::recall;

/// What a rehearsal claims of the reads' memory budget: so much for each live job, up to a limit that
/// leaves its user room for other reads.
const BYTES_PER_JOB: usize = 512;
const CLAIMED_BYTES: usize = 192 << 20;

impl<P: Platform> Controller<P> {
    pub(super) async fn rehearse(
        &self,
        caller: &Caller,
        user: User,
        query: RehearsalQuery,
        slot: &CallSlot,
    ) -> Result<Answer, RequestError> {
        // Only a leader whose loop runs knows which nodes respond.
        self.leader().or(Err(RequestError::Unavailable))?;
        let context = QueryContext { pool: Some(self.pool.clone()), ..self.present(user) };
        let caller = caller.clone();
        let room = self.room();
        slot.run_blocking::<P, _>(move || context.rehearse(&caller, &room, query.commands)).await?
    }
}

impl QueryContext {
    fn rehearse(
        &self,
        caller: &Caller,
        room: &ControllerDiskSpace,
        commands: Vec<Bytes>,
    ) -> Result<Answer, RequestError> {
        let Self { state, user, now, .. } = self;
        let mut claim = self.claim();
        claim.grow((state.job_count() * BYTES_PER_JOB).min(CLAIMED_BYTES))?;
        let actions = self.decode(caller, commands)?;
        actions.iter().try_for_each(|action| room.admit(state, user, action))?;
        let rehearsal = rehearse(self, state, &self.soft_state(), *now, user, actions)?;
        Ok(Answer { rehearsal: Some(rehearsal), ..self.heading() })
    }

    /// Each command is authorised and measured before it is decoded.
    fn decode(&self, caller: &Caller, commands: Vec<Bytes>) -> Result<Vec<Action>, Refusal> {
        let may_configure = permit(&self.state, &self.user, Permission::Configure, None).is_ok();
        let limit = if may_configure { ROOTS_DECODED_BYTES } else { DECODED_BYTES };
        let too_large = || {
            let detail = format!(
                "a dry run may have {JOBS_PER_COMMAND} commands, of {} MiB once they are decoded",
                limit >> 20
            );
            refuse_with(Code::TooLarge, detail)
        };
        if commands.len() > JOBS_PER_COMMAND {
            return Err(too_large());
        }
        let unknown = || refuse_with(Code::Malformed, "a command needs a known action");
        let mut left = limit;
        let decode = |encoded: Bytes| {
            let kind = command_heading(&encoded).action.ok_or_else(unknown)?;
            permit_command(&self.state, caller, &kind)?;
            left -=
                MessageType::of_command().decoded_bytes(&encoded, left).ok_or_else(too_large)?;
            let command = Command::decode(encoded)
                .map_err(|cause| refuse_with(Code::Malformed, cause.to_string()))?;
            command.action.ok_or_else(unknown)
        };
        commands.into_iter().map(decode).collect()
    }
}

impl RehearsalHost for QueryContext {
    type Error = RequestError;

    fn recall(&self, lookup: HistoryLookup) -> Result<EndedJobs, RequestError> {
        recall::read(&self.state, &self.history, lookup)
    }

    fn admit(&self, events: &[Kind]) -> Result<(), Refusal> {
        check_size(events.iter().map(Kind::encoded_len).sum())
    }

    fn proceed(&self) -> Result<(), RequestError> {
        Ok(read_pool::proceed()?)
    }
}
