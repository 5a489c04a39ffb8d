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
        let permit = self.permit.upgrade();
        let limit = if permit.is_some() { self.limit } else { LASTING_BYTES };
        if length > limit.min(MAX_MESSAGE_BYTES) {
            return Err(too_large(limit.min(MAX_MESSAGE_BYTES), ""));
        }
        if let Some(permit) = &permit {
            permit.take_memory(MessageStage::Encoded, length).await;
        }
        if !self.fill(PREFIX_BYTES + length).await? {
            return Err(Status::invalid_argument("the message is cut short"));
        }
        let message = self.buffer.split_to(PREFIX_BYTES + length).freeze();
        let shape = self.shape;
        let encoded = message.slice(PREFIX_BYTES..);
        let measure = move || shape.decoded_bytes(&encoded, limit);
        let decoded = match length {
            ..QUICK_BYTES => measure(),
            _ => spawn_blocking(measure)
                .await
                .map_err(|cause| Status::internal(cause.to_string()))?,
        };
        let decoded = decoded.ok_or_else(|| too_large(limit, " once it is decoded"))?;
        if let Some(permit) = &permit {
            permit.take_memory(MessageStage::Decoded, decoded).await;
        }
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
