//! The protocol on a supervisor's socket: protobuf messages, each preceded by its length.

use std::io;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};

use muster_proto::v1::{
    AdoptReply, AdoptRequest, FilePart, Frame, LiveUsage, MountNamespace, X11Display,
};
use nix::errno::Errno;
use prost::Message;
use tonic::Code;

use super::ending::EndReason;
use crate::cgroup::CgroupTree;
use crate::supervisor::sys;
use crate::supervisor::sys::PollSet;

/// The longest message, which exceeds the largest frame that an agent accepts.
pub const MESSAGE_BYTES: usize = 2 * muster_proto::MAX_MESSAGE_BYTES;
const READ_BYTES: usize = 256 << 10;

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum SupervisorRequest {
    #[prost(message, tag = "1")]
    Frame(Frame),
    /// Asks for the live usage, on behalf of this uid.
    #[prost(uint32, tag = "2")]
    Measure(u32),
    #[prost(message, tag = "3")]
    Adopt(LoginAdoption),
    /// A step's supervisor joins its job's supervisor, which then waits for this connection to
    /// close before the job ends.
    #[prost(message, tag = "4")]
    Join(()),
    /// The job's other nodes have run their Prologs. The reply is `Over`.
    #[prost(message, tag = "5")]
    Proceed(()),
    /// The reply is `Over`.
    #[prost(message, tag = "6")]
    Deliver(FilePart),
}

#[derive(Clone, PartialEq, Message)]
pub struct LoginAdoption {
    #[prost(message, required, tag = "1")]
    pub request: AdoptRequest,
    /// The pid of the process that asks.
    #[prost(int32, tag = "2")]
    pub caller: i32,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum SupervisorReply {
    #[prost(message, tag = "1")]
    Frame(Frame),
    /// The step has nothing more for this client.
    #[prost(message, tag = "2")]
    Over(()),
    #[prost(message, tag = "3")]
    Usage(LiveUsage),
    #[prost(message, tag = "4")]
    Adopted(AdoptReply),
    /// Holds the job's cgroups, under which the step creates its own.
    #[prost(message, tag = "5")]
    Joined(CgroupTree),
    /// The job is ending, and so must the step.
    #[prost(enumeration = "EndReason", tag = "6")]
    End(i32),
    #[prost(message, tag = "7")]
    Refused(RefusalStatus),
    /// `Joined` or `End` follows when the Prolog is done, however long that takes.
    #[prost(message, tag = "8")]
    Wait(()),
    /// Names the job that preempts the step's job. An `End` follows.
    #[prost(uint64, tag = "9")]
    Displaced(u64),
    /// Comes just before `Joined`, if the job has any.
    #[prost(message, tag = "250")]
    Surroundings(JobSurroundings),
}

/// What a step takes from its job, apart from the cgroups.
#[derive(Clone, PartialEq, Message)]
pub struct JobSurroundings {
    #[prost(message, optional, tag = "1")]
    pub namespace: Option<MountNamespace>,
    #[prost(message, repeated, tag = "2")]
    pub displays: Vec<X11Display>,
}

/// A gRPC status.
#[derive(Clone, PartialEq, Message)]
pub struct RefusalStatus {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

impl SupervisorReply {
    pub fn access_denied() -> Self {
        Self::refused(Code::PermissionDenied, "Access/permission denied")
    }

    pub fn refused(code: Code, message: impl ToString) -> Self {
        Self::Refused(RefusalStatus { code: code.into(), message: message.to_string() })
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct RequestEnvelope {
    #[prost(oneof = "SupervisorRequest", tags = "1, 2, 3, 4, 5, 6")]
    pub ask: Option<SupervisorRequest>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReplyEnvelope {
    #[prost(oneof = "SupervisorReply", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 250")]
    pub answer: Option<SupervisorReply>,
}

pub fn encode(message: &impl Message) -> Vec<u8> {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(4 + length);
    bytes.extend((length as u32).to_le_bytes());
    message.encode(&mut bytes).expect("a vector grows");
    bytes
}

/// The supervisor's end of a connection. It never blocks.
pub struct SupervisorConnection {
    stream: UnixStream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    is_closed: bool,
}

impl SupervisorConnection {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream, incoming: Vec::new(), outgoing: Vec::new(), is_closed: false })
    }

    pub fn register<'a>(&'a self, wait: &mut PollSet<'a>) {
        wait.readable(&self.stream);
        if !self.outgoing.is_empty() {
            wait.writable(&self.stream);
        }
    }

    pub fn descriptor(&self) -> RawFd {
        self.stream.as_raw_fd()
    }

    /// Whether the connection has ended. `next` may still return messages that were read earlier.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Reads only once, so that a flood cannot keep the supervisor from its other work.
    pub fn fill(&mut self) {
        self.incoming.reserve(READ_BYTES);
        match sys::read_appending(&self.stream, &mut self.incoming) {
            Ok(1..) | Err(Errno::EAGAIN) => {}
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

    pub fn answer(&mut self, answer: SupervisorReply) {
        self.send(&ReplyEnvelope { answer: Some(answer) });
    }

    /// Returns whether all output is sent. A write error shows up when the connection is next read.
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

/// The supervisor's listening socket, and the connections that have not yet sent a request.
pub struct SupervisorListener {
    listener: UnixListener,
    waiting: Vec<SupervisorConnection>,
}

impl SupervisorListener {
    pub fn new(listener: UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener, waiting: Vec::new() })
    }

    pub fn register<'a>(&'a self, wait: &mut PollSet<'a>) {
        wait.readable(&self.listener);
        self.waiting.iter().for_each(|connection| connection.register(wait));
    }

    pub fn calls(&mut self) -> Vec<(SupervisorRequest, SupervisorConnection)> {
        self.waiting.extend(
            self.listener.accept().and_then(|(stream, _)| SupervisorConnection::new(stream)),
        );
        let mut calls = Vec::new();
        for mut connection in std::mem::take(&mut self.waiting) {
            connection.fill();
            match connection.next() {
                Some(RequestEnvelope { ask: Some(ask) }) => calls.push((ask, connection)),
                None if !connection.is_closed() => self.waiting.push(connection),
                Some(_) | None => {}
            }
        }
        calls
    }
}
