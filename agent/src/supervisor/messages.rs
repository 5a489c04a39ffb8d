//! What an agent tells a supervisor. An upgraded agent meets older supervisors, so these are protobuf.

use muster_proto::v1::{Launch, SignalOrder};
use prost::Message;

use crate::cgroup::Tree;

/// The supervisor's standard input.
#[derive(Clone, PartialEq, Message)]
pub struct Assignment {
    #[prost(message, required, tag = "1")]
    pub launch: Launch,
    #[prost(string, tag = "2")]
    pub node: String,
    #[prost(bytes = "vec", optional, tag = "3")]
    pub slurm_conf: Option<Vec<u8>>,
    #[prost(message, required, tag = "4")]
    pub cgroups: Tree,
}

/// An order on the supervisor's FIFO.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Control {
    #[prost(enumeration = "muster_proto::v1::stop::Cause", tag = "1")]
    Stop(i32),
    #[prost(message, tag = "2")]
    Signal(SignalOrder),
    #[prost(message, tag = "3")]
    Shutdown(()),
}

#[derive(Clone, PartialEq, Message)]
struct Envelope {
    #[prost(oneof = "Control", tags = "1, 2, 3")]
    control: Option<Control>,
}

/// Every order is this long. A write of less than `PIPE_BUF` arrives whole or not at all.
pub const FRAME_BYTES: usize = 128;

impl Control {
    pub fn to_frame(&self) -> Vec<u8> {
        let mut frame = Envelope { control: Some(self.clone()) }.encode_length_delimited_to_vec();
        frame.resize(FRAME_BYTES, 0);
        frame
    }

    pub fn from_frame(frame: &[u8]) -> Option<Self> {
        Envelope::decode_length_delimited(frame).ok()?.control
    }
}
