//! Holds each message of a call back until it has been measured, so that none is decoded which would
//! take more memory than its sender may have.

use std::sync::{Arc, Weak};

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyDataStream, BodyExt};
use muster_proto::MAX_MESSAGE_BYTES;
use muster_proto::measure::Shape;
use tokio::task::spawn_blocking;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http;

use super::admission::{Stage, Ticket};

/// gRPC's: a flag, and the length of the message.
const PREFIX_BYTES: usize = 5;
/// For a call that has no turn of its own, such as one that carries a step's input.
const LASTING_BYTES: usize = 4 << 20;
/// Measuring a longer message could hold up other users' calls, so it gets a thread of its own.
const QUICK_BYTES: usize = 128 << 10;

struct Meter {
    shape: Shape,
    ticket: Weak<Ticket>,
    limit: usize,
    body: BodyDataStream<Body>,
    buffer: BytesMut,
}

/// `limit` is what one message may take once it is decoded.
pub fn measured(request: http::Request<Body>, limit: usize) -> http::Request<Body> {
    let Some(shape) = Shape::of_call(request.uri().path()) else { return request };
    let ticket = request.extensions().get::<Arc<Ticket>>().map(Arc::downgrade).unwrap_or_default();
    request.map(|body| {
        let meter =
            Meter { shape, ticket, limit, body: body.into_data_stream(), buffer: BytesMut::new() };
        let messages = stream::try_unfold(meter, |mut meter| async {
            let frame = meter.next().await?.map(http_body::Frame::data);
            Ok::<_, Status>(frame.map(|frame| (frame, meter)))
        });
        Body::new(http_body_util::StreamBody::new(messages))
    })
}

impl Meter {
    /// With its prefix.
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        if !self.fill(PREFIX_BYTES).await? {
            return Ok(None);
        }
        let length = bytes::Buf::get_u32(&mut &self.buffer[1..]) as usize;
        let ticket = self.ticket.upgrade();
        let limit = if ticket.is_some() { self.limit } else { LASTING_BYTES };
        if length > limit.min(MAX_MESSAGE_BYTES) {
            return Err(too_large(limit.min(MAX_MESSAGE_BYTES), ""));
        }
        if let Some(ticket) = &ticket {
            ticket.take_memory(Stage::Encoded, length).await;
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
        if let Some(ticket) = &ticket {
            ticket.take_memory(Stage::Decoded, decoded).await;
        }
        Ok(Some(message))
    }

    /// Returns whether there were so many bytes.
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
