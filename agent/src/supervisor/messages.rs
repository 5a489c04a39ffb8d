//! What an agent tells a supervisor. An upgraded agent meets older supervisors, so these are protobuf.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixListener};

use muster_proto::v1::{GpuUsage, Launch, Share, SignalOrder, Terms};
use muster_slurm::syntax::hostlist;
use prost::Message;
use rustix::cmsg_space;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::cgroup::Tree;
use crate::gpu::Fence;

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
    /// For a job on a node whose GPUs are devices.
    #[prost(message, optional, tag = "5")]
    pub fence: Option<Fence>,
}

impl Assignment {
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
            None => allocation.iter().flat_map(|it| &it.shares).map(|it| it.node.clone()).collect(),
        };
        nodes.retain(|node| *node != self.node);
        nodes
    }

    /// The supervisor's standard input: a socket on which this and `listener` already wait, so that the
    /// agent may die at any time. This goes by way of memory, so no environment is ever on the disk.
    pub fn pack(&self, listener: &UnixListener) -> io::Result<OwnedFd> {
        let mut file = File::from(memfd_create("assignment", MemfdFlags::CLOEXEC)?);
        file.write_all(&self.encode_to_vec())?;
        file.rewind()?;
        let (ours, theirs) = UnixDatagram::pair()?;
        let fds = [file.as_fd(), listener.as_fd()];
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(2))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&fds));
        sendmsg(ours, &[IoSlice::new(&[0])], &mut rights, SendFlags::empty())?;
        Ok(theirs.into())
    }

    pub fn unpack(input: impl AsFd) -> io::Result<(Self, UnixListener)> {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(2))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        recvmsg(input, &mut [IoSliceMut::new(&mut [0])], &mut rights, flags)?;
        let fds = rights.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next().zip(fds.next()),
            _ => None,
        });
        let (file, listener) = fds.ok_or(io::ErrorKind::InvalidData)?;
        let mut bytes = Vec::new();
        File::from(file).read_to_end(&mut bytes)?;
        Ok((Self::decode(bytes.as_slice())?, listener.into()))
    }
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
    #[prost(message, tag = "4")]
    Terms(Terms),
    /// What the job's GPUs have done since the last of these.
    #[prost(message, tag = "5")]
    GpuUsage(GpuUsage),
    /// The job that it makes way for. A `Stop` follows.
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
struct Envelope {
    #[prost(oneof = "Control", tags = "1, 2, 3, 4, 5, 6, 7, 9")]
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
