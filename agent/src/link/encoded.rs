//! Reads from a controller without decoding the answer, which the agent only passes on.

use bytes::{Buf, Bytes};
use muster_proto::MAX_MESSAGE_BYTES;
use muster_proto::v1::RelayedQuery;
use prost::Message;
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::codegen::http::uri::PathAndQuery;
use tonic::{Request, Status, Streaming};

use super::controllers::ControllerConnection;

impl ControllerConnection {
    /// Each message of the stream is an encoded `Answer`.
    pub async fn read_encoded(&self, query: RelayedQuery) -> Result<Streaming<Bytes>, Status> {
        let mut grpc =
            Grpc::new(self.users_channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        let path = PathAndQuery::from_static("/muster.v1.Controller/Read");
        Ok(grpc.server_streaming(Request::new(query), path, EncodedAnswers).await?.into_inner())
    }
}

struct EncodedAnswers;

impl Codec for EncodedAnswers {
    type Encode = RelayedQuery;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for EncodedAnswers {
    type Item = RelayedQuery;
    type Error = Status;

    fn encode(&mut self, query: RelayedQuery, out: &mut EncodeBuf) -> Result<(), Status> {
        query.encode(out).map_err(|error| Status::internal(error.to_string()))
    }
}

impl Decoder for EncodedAnswers {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}
