//! The assignment that starts a supervisor, and the orders that the agent later writes to its FIFO.

use muster_proto::v1::{Launch, Share, SignalOrder, Terms};
use muster_slurm::syntax::hostlist;
use prost::Message;

use crate::cgroup::{CgroupTree, GpuFilter};
use crate::gpu::{GpuSample, GpuTraits};

#[derive(Clone, PartialEq, Message)]
pub struct UnitAssignment {
    #[prost(message, required, tag = "1")]
    pub launch: Launch,
    #[prost(string, tag = "2")]
    pub node: String,
    #[prost(bytes = "vec", optional, tag = "3")]
    pub slurm_conf: Option<Vec<u8>>,
    #[prost(message, required, tag = "4")]
    pub cgroups: CgroupTree,
    /// This is set only on a node whose GPUs have device files.
    #[prost(message, optional, tag = "5")]
    pub gpu_filter: Option<GpuFilter>,
    /// By the node's index of each GPU. Empty unless the job has some.
    #[prost(message, repeated, tag = "6")]
    pub gpus: Vec<GpuTraits>,
    #[prost(message, optional, tag = "7")]
    pub owner_groups: Option<OwnerGroups>,
}

/// The groups that a unit's processes take on, as the agent has just looked them up.
#[derive(Clone, PartialEq, Message)]
pub struct OwnerGroups {
    #[prost(uint32, tag = "1")]
    pub gid: u32,
    /// The groups that the account has, which need not include `gid`.
    #[prost(uint32, repeated, tag = "2")]
    pub gids: Vec<u32>,
    /// The node's uptime when the look-up began.
    #[prost(uint64, tag = "3")]
    pub asked_ms: u64,
}

impl UnitAssignment {
    /// This node's part of the allocation.
    pub fn share(&self) -> Option<&Share> {
        self.launch.allocation.as_ref()?.shares.iter().find(|share| share.node == self.node)
    }

    /// The other nodes whose Prologs the script waits for, under `PrologFlags=DeferBatch`.
    pub fn awaited_nodes(&self) -> Vec<String> {
        let Launch { payload, step, site, allocation, job_outline, .. } = &self.launch;
        let hooks = site.as_ref().and_then(|site| site.hooks.as_ref());
        let defers = hooks.is_some_and(|hooks| hooks.defers_batch && !hooks.prolog.is_empty());
        let mut nodes = match job_outline {
            _ if !defers || payload.is_none() || step.is_some() => Vec::new(),
            Some(outline) => {
                hostlist::expand(&String::from_utf8_lossy(&outline.nodes)).unwrap_or_default()
            }
            None => allocation
                .iter()
                .flat_map(|allocation| &allocation.shares)
                .map(|share| share.node.clone())
                .collect(),
        };
        nodes.retain(|node| *node != self.node);
        nodes
    }
}

/// An order on the supervisor's FIFO.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum SupervisorOrder {
    #[prost(enumeration = "muster_proto::v1::stop::Cause", tag = "1")]
    Stop(i32),
    #[prost(message, tag = "2")]
    Signal(SignalOrder),
    #[prost(message, tag = "3")]
    Shutdown(()),
    #[prost(message, tag = "4")]
    Terms(Terms),
    #[prost(message, tag = "5")]
    GpuSample(GpuSample),
    /// Names the job that preempts this unit's job. A `Stop` follows.
    #[prost(uint64, tag = "6")]
    Displaced(u64),
    /// The node that the job has lost. A `Stop` follows.
    #[prost(string, tag = "7")]
    Lost(String),
    /// The machine is going down in order.
    #[prost(message, tag = "9")]
    Reboot(()),
    /// A piece of the next `Signal`'s message, which is too long for one frame.
    #[prost(string, tag = "10")]
    MessagePart(String),
}

#[derive(Clone, PartialEq, Message)]
struct OrderEnvelope {
    #[prost(oneof = "SupervisorOrder", tags = "1, 2, 3, 4, 5, 6, 7, 9, 10")]
    control: Option<SupervisorOrder>,
}

/// Every order is padded to this length. A write of less than `PIPE_BUF` arrives whole or not at
/// all.
pub const FRAME_BYTES: usize = 128;
/// How much of a message fits a frame, beside the largest ids.
const MESSAGE_PART_BYTES: usize = 64;

impl SupervisorOrder {
    /// The frames of the longest message still fit `PIPE_BUF` together.
    pub fn into_frames(mut self) -> Vec<u8> {
        let mut frames = Vec::new();
        while let Self::Signal(SignalOrder { message, .. }) = &mut self
            && message.len() > MESSAGE_PART_BYTES
        {
            let part = message.drain(..message.floor_char_boundary(MESSAGE_PART_BYTES));
            frames.extend(Self::MessagePart(part.collect()).into_frame());
        }
        frames.extend(self.into_frame());
        frames
    }

    fn into_frame(self) -> Vec<u8> {
        let mut frame = OrderEnvelope { control: Some(self) }.encode_length_delimited_to_vec();
        frame.resize(FRAME_BYTES, 0);
        frame
    }

    pub fn from_frame(frame: &[u8]) -> Option<Self> {
        OrderEnvelope::decode_length_delimited(frame).ok()?.control
    }
}
