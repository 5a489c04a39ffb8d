//! A command as an agent relays it. It is authorised and measured before it is decoded.

use bytes::Bytes;
use muster_core::access::{Act, permit, permit_command};
use muster_proto::measure::{Shape, command_heading};
use muster_proto::v1::{Caller, Command, Refusal, Reply};
use muster_raft::Runtime;
use muster_slurm::limits::{DECODED_BYTES, ROOTS_DECODED_BYTES};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::Uid;
use prost::Message;

use crate::service::{Controller, Unavailable, World, refused};

/// What one user's large commands may take together, once they are decoded. A larger one goes alone.
pub const BYTES_AT_ONCE: usize = 32 << 20;
/// A command that is small on the wire and in memory is decoded on the spot.
const SMALL_BYTES: usize = 128 << 10;

impl<W: World> Controller<W> {
    pub async fn execute_relayed(
        &self,
        caller: Caller,
        encoded: Bytes,
    ) -> Result<Reply, Unavailable> {
        if Shape::of_command().decoded_bytes(&encoded, SMALL_BYTES).is_some() {
            return match decode(encoded.clone()) {
                Ok(command) => self.execute(caller, command).await,
                Err(refusal) => {
                    self.answer_command(caller, command_heading(&encoded), Some(refusal)).await
                }
            };
        }
        self.office()?;
        let user = caller.user.clone().unwrap_or_default();
        let place = match self.messages.join(Uid(user.uid)) {
            Ok(place) => place,
            Err(refusal) => return Ok(refused(refusal)),
        };
        let (state, asker, unread) = (self.replica.state(), caller.clone(), encoded.clone());
        state.founded().ok_or(Unavailable)?;
        let examine = move || {
            let heading = command_heading(&unread);
            let permitted =
                heading.action.iter().try_for_each(|it| permit_command(&state, &asker, it));
            let is_root = permit(&state, &user, Act::Configure, None).is_ok();
            let limit = if is_root { ROOTS_DECODED_BYTES } else { DECODED_BYTES };
            (heading, permitted.and_then(|()| measure(&unread, limit)))
        };
        let (heading, measured) =
            place.serve(W::Runtime::blocking(examine)).await.or(Err(Unavailable))?;
        let bytes = match measured {
            Ok(bytes) => bytes.min(BYTES_AT_ONCE),
            Err(refusal) => return self.answer_command(caller, heading, Some(refusal)).await,
        };
        let execute = async {
            match W::Runtime::blocking(|| decode(encoded)).await.or(Err(Unavailable))? {
                Ok(command) => self.execute(caller, command).await,
                Err(refusal) => self.answer_command(caller, heading, Some(refusal)).await,
            }
        };
        place.serve_as(bytes as u32, execute).await
    }
}

fn measure(encoded: &[u8], limit: usize) -> Result<usize, Refusal> {
    Shape::of_command().decoded_bytes(encoded, limit).ok_or_else(|| {
        let detail = format!("a command may take {} MiB once it is decoded", limit >> 20);
        refuse_with(Code::TooLarge, detail)
    })
}

fn decode(encoded: Bytes) -> Result<Command, Refusal> {
    Command::decode(encoded).map_err(|cause| refuse_with(Code::Malformed, cause.to_string()))
}
