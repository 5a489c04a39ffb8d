//! Measures each incoming message before it is decoded, and refuses one that would take more memory
//! than its sender may use.

use std::sync::{Arc, Weak};

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyDataStream, BodyExt};
use muster_proto::MAX_MESSAGE_BYTES;
use muster_proto::measure::MessageType;
use tokio::task::spawn_blocking;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http;

use super::admission::{CallPermit, MessageStage};

/// The length of gRPC's prefix, which holds a flag and the message's length.
const PREFIX_BYTES: usize = 5;
/// The limit on a message of a call that holds no `CallPermit`, such as one that carries a step's
/// input.
const LASTING_BYTES: usize = 4 << 20;
/// A longer message is measured on a blocking thread, so that it does not delay other users' calls.
const QUICK_BYTES: usize = 128 << 10;

/// Checks one message: first its length, and then, once it has been read, its contents.
pub struct MessageCheck {
    shape: MessageType,
    permit: Option<Arc<CallPermit>>,
    limit: usize,
}

impl MessageCheck {
    /// `limit` is the memory that the decoded message may take.
    pub fn new(shape: MessageType, permit: Option<Arc<CallPermit>>, limit: usize) -> Self {
        Self { shape, limit: if permit.is_some() { limit } else { LASTING_BYTES }, permit }
    }

    pub async fn admit_length(&self, length: usize) -> Result<(), Status> {
        let most = self.limit.min(MAX_MESSAGE_BYTES);
        if length > most {
            return Err(too_large(most, ""));
        }
        self.take_memory(MessageStage::Encoded, length).await;
        Ok(())
    }

    pub async fn admit_contents(&self, encoded: Bytes) -> Result<(), Status> {
        let Self { shape, limit, .. } = *self;
        let length = encoded.len();
        let measure = move || shape.decoded_bytes(&encoded, limit);
        let decoded = match length {
            ..QUICK_BYTES => measure(),
            _ => spawn_blocking(measure)
                .await
                .map_err(|cause| Status::internal(cause.to_string()))?,
        };
        let decoded = decoded.ok_or_else(|| too_large(limit, " once it is decoded"))?;
        self.take_memory(MessageStage::Decoded, decoded).await;
        Ok(())
    }

    async fn take_memory(&self, stage: MessageStage, bytes: usize) {
        if let Some(permit) = &self.permit {
            permit.take_memory(stage, bytes).await;
        }
    }
}

struct MeasuredBody {
    shape: MessageType,
    permit: Weak<CallPermit>,
    limit: usize,
    body: BodyDataStream<Body>,
    buffer: BytesMut,
}

/// Wraps the request's body in the check. `limit` is the memory that one decoded message may take.
pub fn measured(request: http::Request<Body>, limit: usize) -> http::Request<Body> {
    let Some(shape) = MessageType::of_call(request.uri().path()) else { return request };
    let permit =
        request.extensions().get::<Arc<CallPermit>>().map(Arc::downgrade).unwrap_or_default();
    request.map(|body| {
        let meter = MeasuredBody {
            shape,
            permit,
            limit,
            body: body.into_data_stream(),
            buffer: BytesMut::new(),
        };
        let messages = stream::try_unfold(meter, |mut meter| async {
            let frame = meter.next().await?.map(http_body::Frame::data);
            Ok::<_, Status>(frame.map(|frame| (frame, meter)))
        });
        Body::new(http_body_util::StreamBody::new(messages))
    })
}

impl MeasuredBody {
    /// Returns the next message, with its gRPC prefix.
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        if !self.fill(PREFIX_BYTES).await? {
            return Ok(None);
        }
        let length = bytes::Buf::get_u32(&mut &self.buffer[1..]) as usize;
        let check = MessageCheck::new(self.shape, self.permit.upgrade(), self.limit);
        check.admit_length(length).await?;
        if !self.fill(PREFIX_BYTES + length).await? {
            return Err(Status::invalid_argument("the message is cut short"));
        }
        let message = self.buffer.split_to(PREFIX_BYTES + length).freeze();
        check.admit_contents(message.slice(PREFIX_BYTES..)).await?;
        Ok(Some(message))
    }

    /// Reads until the buffer holds `bytes`. Returns false if the body ends first.
    async fn fill(&mut self, bytes: usize) -> Result<bool, Status> {
        while self.buffer.len() < bytes {
            let Some(data) = self.body.next().await.transpose()? else { return Ok(false) };
            self.buffer.extend_from_slice(&data);
        }
        Ok(true)
    }
}

fn too_large(limit: usize, when: &str) -> Status {
    Status::resource_exhausted(format!("a message may take {} MiB{when}", limit >> 20))
}
