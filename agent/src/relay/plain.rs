//! Serves a [plain call](muster_proto::plain), under the same limits as a call over gRPC.

use std::io;
use std::sync::{Arc, LazyLock};

use futures_util::StreamExt;
use muster_proto::measure::MessageType;
use muster_proto::plain::{FrameKind, encode_failure, read_body, read_header, write_frame};
use muster_proto::v1::client_server::Client;
use muster_slurm::units::Uid;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::select;
use tonic::{Request, Status};

use super::measure::MessageCheck;
use super::socket::CallerConnection;
use super::{CommandRelay, token};

static COMMAND: LazyLock<MessageType> = LazyLock::new(|| request_of("/muster.v1.Client/Execute"));
static QUERY: LazyLock<MessageType> = LazyLock::new(|| request_of("/muster.v1.Client/Read"));

fn request_of(call: &str) -> MessageType {
    MessageType::of_call(call).expect("the client's service has this call")
}

impl CommandRelay {
    pub(super) async fn serve_plain(&self, mut connection: CallerConnection) {
        if let Err(status) = self.answer_plain(&mut connection).await {
            // The caller may have gone.
            let _ =
                write_frame(&mut connection, FrameKind::Failure, &encode_failure(&status)).await;
        }
    }

    async fn answer_plain(&self, connection: &mut CallerConnection) -> Result<(), Status> {
        let (mut kind, mut length) = read_header(connection).await?;
        let has_token = kind == FrameKind::Token;
        if has_token {
            connection.peer = self.bearer(connection, length).await?;
            (kind, length) = read_header(connection).await?;
        }
        let is_command = kind == FrameKind::Execute;
        let mut request = Request::new(());
        request.extensions_mut().insert(connection.peer);
        let uid = Uid(connection.peer.uid);
        let permit = self.admission.admit(uid).await.map(Arc::new);
        let shape = if is_command { *COMMAND } else { *QUERY };
        let check = MessageCheck::new(shape, permit.clone(), self.decoded_limit(uid));
        permit.map(|permit| request.extensions_mut().insert(permit));
        check.admit_length(length).await?;
        let encoded = read_body(connection, length).await?;
        check.admit_contents(encoded.clone()).await?;
        drop(check);
        if has_token {
            token::permit(kind, encoded.clone())?;
        }

        let (mut from_caller, mut to_caller) = tokio::io::split(connection);
        let answer = async {
            if is_command {
                let reply = self.execute(holding(request, encoded)?).await?.into_inner();
                return Ok(send(&mut to_caller, &reply.encode_to_vec()).await?);
            }
            let mut pages = self.read_encoded(holding(request, encoded)?).await?;
            while let Some(page) = pages.next().await {
                send(&mut to_caller, &page?).await?;
            }
            Ok(write_frame(&mut to_caller, FrameKind::End, &[]).await?)
        };
        select! {
            biased;
            _ = from_caller.read_u8() => Err(Status::cancelled("the caller has gone")),
            answered = answer => answered,
        }
    }
}

fn holding<T: Message + Default>(
    request: Request<()>,
    encoded: bytes::Bytes,
) -> Result<Request<T>, Status> {
    let message = T::decode(encoded).map_err(|error| Status::internal(error.to_string()))?;
    Ok(request.map(|()| message))
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> io::Result<()> {
    write_frame(stream, FrameKind::Message, message).await
}
