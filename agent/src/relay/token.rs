//! Calls that are made with a token of `scontrol token`. The leader says whom the token stands for,
//! and the call then goes on as if that user had opened the socket.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use muster_core::policy::access::Permission;
use muster_proto::plain::{FrameKind, read_body};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Command, Query, TokenCheck};
use muster_slurm::refusal::{self, Code};
use muster_slurm::units::Uid;
use prost::Message;
use tonic::{Request, Status};

use super::socket::{CallerConnection, PeerCredentials};
use super::{CommandRelay, busy};

const TOKEN_BYTES: usize = 8 << 10;

impl CommandRelay {
    /// Reads a token of `length` bytes, and returns the credentials of its user on this host.
    pub(super) async fn bearer(
        &self,
        connection: &mut CallerConnection,
        length: usize,
    ) -> Result<PeerCredentials, Status> {
        let garbled = || Status::unauthenticated("that is no token");
        if length > TOKEN_BYTES {
            return Err(garbled());
        }
        let check =
            TokenCheck::decode(read_body(connection, length).await?).map_err(|_| garbled())?;
        let mut request =
            Request::new(Query { subject: Some(Subject::CheckToken(check)), at: None });
        let permit = self.admission.admit(Uid(connection.peer.uid)).await;
        request.extensions_mut().insert(connection.peer);
        request
            .extensions_mut()
            .insert(Arc::new(permit.ok_or_else(|| Status::unavailable(busy()))?));
        let mut answer = Answer::default();
        let mut pages = self.read_encoded(request).await?;
        while let Some(page) = pages.next().await {
            answer.merge(page?).map_err(|error| Status::internal(error.to_string()))?;
        }
        match answer.refused {
            Some(refused) if refused.code() == Code::Busy => Err(Status::unavailable(busy())),
            Some(refused) => Err(Status::unauthenticated(refused.detail)),
            None => self.users.credentials(answer.token_user).await,
        }
    }
}

/// A token is not for what needs a console, and cannot lengthen its own life by making another.
pub(super) fn permit(kind: FrameKind, encoded: Bytes) -> Result<(), Status> {
    let is_barred = match kind {
        FrameKind::Execute => {
            let action = Command::decode(encoded).ok().and_then(|command| command.action);
            action.is_some_and(|action| Permission::of_command(&action).needs_console())
        }
        _ => Query::decode(encoded)
            .is_ok_and(|it| matches!(it.subject, Some(Subject::IssueToken(_)))),
    };
    let denied = || Status::permission_denied(refusal::message(Code::AccessDenied));
    if is_barred { Err(denied()) } else { Ok(()) }
}
