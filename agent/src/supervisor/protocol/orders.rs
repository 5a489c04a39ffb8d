//! The assignment that starts a supervisor, and the orders that the agent later writes to its FIFO.

use std::fs::File;
use std::io;
use std::io::{IoSlice, IoSliceMut, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixDatagram, UnixListener};

use muster_proto::v1::{GpuUsage, Launch, Share, SignalOrder, Terms};
use muster_slurm::syntax::hostlist;
use nix::cmsg_space;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use prost::Message;

use crate::cgroup::{CgroupTree, GpuFilter};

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

    /// Returns the supervisor's standard input: a socket on which this assignment and `listener`
    /// are already queued, so that the agent may die at any time. The assignment is passed in a
    /// memfd, so no environment reaches the disk.
    pub fn pack(&self, listener: &UnixListener) -> io::Result<OwnedFd> {
        let mut file = File::from(memfd_create("assignment", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(&self.encode_to_vec())?;
        file.rewind()?;
        let (ours, theirs) = UnixDatagram::pair()?;
        let fds = [file.as_raw_fd(), listener.as_raw_fd()];
        let rights = [ControlMessage::ScmRights(&fds)];
        sendmsg::<()>(ours.as_raw_fd(), &[IoSlice::new(&[0])], &rights, MsgFlags::empty(), None)?;
        Ok(theirs.into())
    }

    pub fn unpack(input: impl AsFd) -> io::Result<(Self, UnixListener)> {
        let mut space = cmsg_space!([RawFd; 2]);
        let mut byte = [0];
        let mut data = [IoSliceMut::new(&mut byte)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC | MsgFlags::MSG_DONTWAIT;
        let received =
            recvmsg::<()>(input.as_fd().as_raw_fd(), &mut data, Some(&mut space), flags)?;
        let fds = received.cmsgs().into_iter().flatten().find_map(|message| match message {
            ControlMessageOwned::ScmRights(fds) => <[RawFd; 2]>::try_from(fds).ok(),
            _ => None,
        });
        let fds = fds.ok_or(io::ErrorKind::InvalidData)?;
        // SAFETY: the kernel has just made these descriptors, so nothing else owns them.
        let [file, listener] = fds.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
        let mut bytes = Vec::new();
        File::from(file).read_to_end(&mut bytes)?;
        Ok((Self::decode(bytes.as_slice())?, listener.into()))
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
    /// The usage of the job's GPUs since the last such order.
    #[prost(message, tag = "5")]
    GpuUsage(GpuUsage),
    /// Names the job that preempts this unit's job. A `Stop` follows.
    #[prost(uint64, tag = "6")]
    Displaced(u64),
    /// The node that the job has lost. A `Stop` follows.
    #[prost(string, tag = "7")]
    Lost(String),
    /// The machine is going down in order.
    #[prost(message, tag = "9")]
    Reboot(()),
}

#[derive(Clone, PartialEq, Message)]
struct OrderEnvelope {
    #[prost(oneof = "SupervisorOrder", tags = "1, 2, 3, 4, 5, 6, 7, 9")]
    control: Option<SupervisorOrder>,
}

/// Every order is padded to this length. A write of less than `PIPE_BUF` arrives whole or not at
/// all.
pub const FRAME_BYTES: usize = 128;

impl SupervisorOrder {
    pub fn to_frame(&self) -> Vec<u8> {
        let mut frame =
            OrderEnvelope { control: Some(self.clone()) }.encode_length_delimited_to_vec();
        frame.resize(FRAME_BYTES, 0);
        frame
    }

    pub fn from_frame(frame: &[u8]) -> Option<Self> {
        OrderEnvelope::decode_length_delimited(frame).ok()?.control
    }
}
