//! Takes in an encoded command from an agent, and settles whom the agent may speak for. A large
//! command is authorised and measured before it is decoded.

use std::time::Duration;

use bytes::Bytes;
use muster_core::policy::access::{Permission, permit, permit_command};
use muster_core::policy::trust;
use muster_proto::measure::{MessageType, command_heading};
use muster_proto::v1::command::Action;
use muster_proto::v1::{Caller, Command, Refusal, Reply, User};
use muster_raft::Runtime;
use muster_slurm::limits::{DECODED_BYTES, ROOTS_DECODED_BYTES};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::Uid;
use prost::Message;
use tokio::time::timeout;

use crate::controller::{Controller, LARGE_COMMAND_BYTES};
use crate::error::{Unavailable, refused};
use crate::lock::lock;
use crate::platform::Platform;

/// A command that is no larger than this, on the wire and in memory, is decoded at once.
const SMALL_BYTES: usize = 128 << 10;
/// How long a command waits for the look-up of its user.
const LOOK_UP_LIMIT: Duration = Duration::from_secs(5);

impl<P: Platform> Controller<P> {
    pub async fn execute_relayed(
        &self,
        mut caller: Caller,
        encoded: Bytes,
    ) -> Result<Reply, Unavailable> {
        // Only a leader whose loop runs is sure to know every job that the caller's node has.
        if !caller.console {
            self.leader()?;
        }
        trust::vouch(&self.replica.state(), &mut caller);
        if MessageType::of_command().decoded_bytes(&encoded, SMALL_BYTES).is_none() {
            // The box keeps the future of a small command small.
            return Box::pin(self.execute_large(caller, encoded)).await;
        }
        let (command, refusal) = decode(encoded);
        self.answer_decoded(caller, command, refusal).await
    }

    async fn answer_decoded(
        &self,
        mut caller: Caller,
        command: Box<Command>,
        mut refusal: Option<Refusal>,
    ) -> Result<Reply, Unavailable> {
        let admits_jobs = matches!(
            command.action,
            Some(Action::Submit(_) | Action::UpdateJobs(_) | Action::Requeue(_))
        );
        if let Some(user) = &mut caller.user
            && user.limit.as_ref().is_some_and(|limit| limit.has_job)
            && admits_jobs
            && refusal.is_none()
        {
            refusal = Box::pin(self.confirm_groups(user)).await.err();
        }
        self.answer_command(caller, command, refusal).await
    }

    /// A compute node is not trusted with its users' groups, so they are looked up here.
    async fn confirm_groups(&self, user: &mut User) -> Result<(), Refusal> {
        let uid = Uid(user.uid);
        let kept = lock(&self.known_users).get(uid);
        let known = match kept {
            Some(known) => known,
            None => {
                let found = timeout(LOOK_UP_LIMIT, self.platform.look_up(uid)).await;
                let known = found.unwrap_or_else(|late| Err(late.into())).map_err(|cause| {
                    let detail = format!("the leader cannot look up uid {}: {cause}", uid.0);
                    refuse_with(Code::Busy, detail)
                })?;
                lock(&self.known_users).insert(uid, known.clone());
                known
            }
        };
        trust::confirm_groups(&self.replica.state(), user, known.as_ref())
    }

    async fn execute_large(&self, caller: Caller, encoded: Bytes) -> Result<Reply, Unavailable> {
        self.leader()?;
        let user = caller.user.clone().unwrap_or_default();
        let slot = match self.messages.admit(Uid(user.uid)) {
            Ok(slot) => slot,
            Err(refusal) => return Ok(refused(refusal)),
        };
        let state = self.replica.state();
        let asker = caller.clone();
        let unread = encoded.clone();
        state.founded().ok_or(Unavailable)?;
        let examine = move || {
            let heading = Box::new(command_heading(&unread));
            let permitted =
                heading.action.iter().try_for_each(|action| permit_command(&state, &asker, action));
            let may_configure = permit(&state, &user, Permission::Configure, None).is_ok();
            let limit = if may_configure { ROOTS_DECODED_BYTES } else { DECODED_BYTES };
            (heading, permitted.and_then(|()| measure(&unread, limit)))
        };
        let (heading, measured) =
            slot.serve(P::Runtime::blocking(examine)).await.or(Err(Unavailable))?;
        let bytes = match measured {
            Ok(bytes) => bytes.min(LARGE_COMMAND_BYTES),
            Err(refusal) => return self.answer_command(caller, heading, Some(refusal)).await,
        };
        let execute = async {
            let (command, refusal) =
                P::Runtime::blocking(|| decode(encoded)).await.or(Err(Unavailable))?;
            self.answer_decoded(caller, command, refusal).await
        };
        slot.serve_as(bytes as u32, execute).await
    }
}

fn measure(encoded: &[u8], limit: usize) -> Result<usize, Refusal> {
    MessageType::of_command().decoded_bytes(encoded, limit).ok_or_else(|| {
        let detail = format!("a command may take {} MiB once it is decoded", limit >> 20);
        refuse_with(Code::TooLarge, detail)
    })
}

/// Of a command that is malformed, returns only the heading, with the refusal.
fn decode(encoded: Bytes) -> (Box<Command>, Option<Refusal>) {
    match Box::decode(encoded.clone()) {
        Ok(command) => (command, None),
        Err(cause) => (
            Box::new(command_heading(&encoded)),
            Some(refuse_with(Code::Malformed, cause.to_string())),
        ),
    }
}
