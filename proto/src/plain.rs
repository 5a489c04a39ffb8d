//! The framing of a plain call, which spares a command the handshake of HTTP/2.
//!
//! A plain call has a connection to the agent's socket to itself. The caller sends one frame, and the
//! agent answers with frames of its own. A frame is a byte for its kind, the length of its body in
//! four bytes, big-endian, and the body. Programs use gRPC on the same socket; this framing is private
//! to one release.

use std::io;

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tonic::Status;

/// No kind is the first byte that either end of HTTP/2 sends, which is `P` or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// Holds a `Command`, which is answered by one `Message`.
    Execute = 1,
    /// Holds a `Query`, which is answered by a `Message` for each page and then by `End`.
    Read,
    Message,
    End,
    /// Ends a call. It holds gRPC's status code in one byte, and then the message.
    Failure,
    /// Holds a `TokenCheck`, and comes before a call that is made as the token's user.
    Token,
}

impl FrameKind {
    pub fn of(byte: u8) -> Option<Self> {
        let all = [Self::Execute, Self::Read, Self::Message, Self::End, Self::Failure, Self::Token];
        all.into_iter().find(|kind| *kind as u8 == byte)
    }
}

pub async fn write_frame(
    stream: &mut (impl AsyncWrite + Unpin),
    kind: FrameKind,
    body: &[u8],
) -> io::Result<()> {
    let mut header = [kind as u8; 5];
    header[1..].copy_from_slice(&(body.len() as u32).to_be_bytes());
    stream.write_all_buf(&mut Buf::chain(&header[..], body)).await
}

/// Returns a frame's kind, and the length of the body that is to be read next.
pub async fn read_header(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(FrameKind, usize)> {
    let mut header = [0; 5];
    stream.read_exact(&mut header).await?;
    let [kind, length @ ..] = header;
    let kind = FrameKind::of(kind).ok_or(io::ErrorKind::InvalidData)?;
    Ok((kind, u32::from_be_bytes(length) as usize))
}

pub async fn read_body(stream: &mut (impl AsyncRead + Unpin), length: usize) -> io::Result<Bytes> {
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await?;
    Ok(body.into())
}

pub fn encode_failure(status: &Status) -> Vec<u8> {
    [&[status.code() as u8], status.message().as_bytes()].concat()
}

pub fn decode_failure(body: &[u8]) -> Option<Status> {
    let (&code, message) = body.split_first()?;
    Some(Status::new(i32::from(code).into(), String::from_utf8_lossy(message)))
}
