//! The caller's end of a [plain call](muster_proto::plain).

use std::io;

use muster_proto::MAX_MESSAGE_BYTES;
use muster_proto::plain::{FrameKind, decode_failure, read_body, read_header, write_frame};
use muster_proto::v1::TokenCheck;
use prost::Message;
use tokio::net::UnixStream;
use tonic::Status;

/// A call whose request has been sent. Its errors are as gRPC's: a status has a source only if the
/// connection broke.
pub struct PlainCall(UnixStream);

impl PlainCall {
    pub async fn begin(
        mut stream: UnixStream,
        token: Option<&TokenCheck>,
        (kind, request): (FrameKind, &impl Message),
    ) -> Result<Self, Status> {
        if let Some(token) = token {
            write_frame(&mut stream, FrameKind::Token, &token.encode_to_vec())
                .await
                .map_err(broken)?;
        }
        write_frame(&mut stream, kind, &request.encode_to_vec()).await.map_err(broken)?;
        Ok(Self(stream))
    }

    /// Returns `None` after the last message.
    pub async fn message<T: Message + Default>(&mut self) -> Result<Option<T>, Status> {
        let garbled = || broken(io::ErrorKind::InvalidData.into());
        let (kind, length) = read_header(&mut self.0).await.map_err(broken)?;
        if length > MAX_MESSAGE_BYTES {
            return Err(garbled());
        }
        let body = read_body(&mut self.0, length).await.map_err(broken)?;
        match kind {
            FrameKind::Message => T::decode(body).map(Some).map_err(|_| garbled()),
            FrameKind::End => Ok(None),
            FrameKind::Failure => Err(decode_failure(&body).unwrap_or_else(garbled)),
            FrameKind::Execute | FrameKind::Read | FrameKind::Token => Err(garbled()),
        }
    }
}

fn broken(cause: io::Error) -> Status {
    Status::from_error(cause.into())
}
