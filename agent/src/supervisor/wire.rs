//! What is said on a supervisor's socket: protobuf messages, each after its length.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use muster_proto::v1::{AdoptReply, AdoptRequest, Frame, LiveUsage};
use prost::Message;
use rustix::buffer::spare_capacity;
use tonic::Code;

use super::ending::Ending;
use super::sys::Wait;
use crate::cgroup::Tree;

/// Above the largest frame that an agent accepts.
pub const MESSAGE_BYTES: usize = 2 * muster_proto::MAX_MESSAGE_BYTES;
const READ_BYTES: usize = 256 << 10;

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Ask {
    #[prost(message, tag = "1")]
    Frame(Frame),
    /// For this uid.
    #[prost(uint32, tag = "2")]
    Measure(u32),
    #[prost(message, tag = "3")]
    Adopt(Adoption),
    /// From a step's supervisor to its job's. The job lasts for as long as this connection does.
    #[prost(message, tag = "4")]
    Join(()),
    /// The job's other nodes have run their Prologs. `Over` answers it.
    #[prost(message, tag = "5")]
    Proceed(()),
}

#[derive(Clone, PartialEq, Message)]
pub struct Adoption {
    #[prost(message, required, tag = "1")]
    pub request: AdoptRequest,
    /// The pid of the process that asks.
    #[prost(int32, tag = "2")]
    pub caller: i32,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Answer {
    #[prost(message, tag = "1")]
    Frame(Frame),
    /// The step has nothing more for this client.
    #[prost(message, tag = "2")]
    Over(()),
    #[prost(message, tag = "3")]
    Usage(LiveUsage),
    #[prost(message, tag = "4")]
    Adopted(AdoptReply),
    /// The job's cgroups, for the step's to go under.
    #[prost(message, tag = "5")]
    Joined(Tree),
    /// The job is ending, and so must the step.
    #[prost(enumeration = "Ending", tag = "6")]
    End(i32),
    #[prost(message, tag = "7")]
    Refused(Refusal),
    /// `Joined` or `End` follows when the Prolog is done, however long that takes.
    #[prost(message, tag = "8")]
    Wait(()),
    /// The job that the step's own makes way for. An `End` follows.
    #[prost(uint64, tag = "9")]
    Displaced(u64),
}

/// A gRPC status.
#[derive(Clone, PartialEq, Message)]
pub struct Refusal {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

impl Answer {
    pub fn refused(code: Code, message: impl ToString) -> Self {
        Self::Refused(Refusal { code: code.into(), message: message.to_string() })
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Request {
    #[prost(oneof = "Ask", tags = "1, 2, 3, 4, 5")]
    pub ask: Option<Ask>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Reply {
    #[prost(oneof = "Answer", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9")]
    pub answer: Option<Answer>,
}

pub fn encode(message: &impl Message) -> Vec<u8> {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(4 + length);
    bytes.extend((length as u32).to_le_bytes());
    message.encode(&mut bytes).expect("a vector grows");
    bytes
}

/// A supervisor's end of a connection. It never blocks.
pub struct Wire {
    stream: UnixStream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    is_closed: bool,
}

impl Wire {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream, incoming: Vec::new(), outgoing: Vec::new(), is_closed: false })
    }

    pub fn interests<'a>(&'a self, wait: &mut Wait<'a>) {
        wait.readable(&self.stream);
        if !self.outgoing.is_empty() {
            wait.writable(&self.stream);
        }
    }

    /// Whether nothing more will come than what `next` can give now.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Reads once, so that no flood keeps the supervisor from its other work.
    pub fn fill(&mut self) {
        self.incoming.reserve(READ_BYTES);
        match rustix::io::read(&self.stream, spare_capacity(&mut self.incoming)) {
            Ok(1..) | Err(rustix::io::Errno::AGAIN) => {}
            Ok(0) | Err(_) => self.is_closed = true,
        }
    }

    pub fn next<M: Message + Default>(&mut self) -> Option<M> {
        let (length, rest) = self.incoming.split_first_chunk()?;
        let length = u32::from_le_bytes(*length) as usize;
        self.is_closed |= length > MESSAGE_BYTES;
        let message = M::decode(rest.get(..length)?).ok();
        self.is_closed |= message.is_none();
        self.incoming.drain(..4 + length);
        message
    }

    pub fn send(&mut self, message: &impl Message) {
        self.outgoing.append(&mut encode(message));
        self.flush();
    }

    pub fn answer(&mut self, answer: Answer) {
        self.send(&Reply { answer: Some(answer) });
    }

    /// Returns whether all is sent. A failure shows when the connection is next read.
    pub fn flush(&mut self) -> bool {
        if !self.outgoing.is_empty() {
            match self.stream.write(&self.outgoing) {
                Ok(length) => drop(self.outgoing.drain(..length)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => self.outgoing.clear(),
            }
        }
        self.outgoing.is_empty()
    }
}

/// The socket, and the callers who have yet to say what they want.
pub struct Desk {
    listener: UnixListener,
    waiting: Vec<Wire>,
}

impl Desk {
    pub fn new(listener: UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener, waiting: Vec::new() })
    }

    pub fn interests<'a>(&'a self, wait: &mut Wait<'a>) {
        wait.readable(&self.listener);
        self.waiting.iter().for_each(|wire| wire.interests(wait));
    }

    pub fn calls(&mut self) -> Vec<(Ask, Wire)> {
        self.waiting.extend(self.listener.accept().and_then(|(stream, _)| Wire::new(stream)));
        let mut calls = Vec::new();
        for mut wire in std::mem::take(&mut self.waiting) {
            wire.fill();
            match wire.next() {
                Some(Request { ask: Some(ask) }) => calls.push((ask, wire)),
                None if !wire.is_closed() => self.waiting.push(wire),
                Some(_) | None => {}
            }
        }
        calls
    }
}
