//! What the agent sends its fork server to have a supervisor started, and the answer.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::io::{IoSlice, IoSliceMut, Read, Seek, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;

use nix::cmsg_space;
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, recv, recvmsg, send, sendmsg,
};
use prost::Message;

use super::orders::UnitAssignment;
use crate::spool::UnitFolder;

/// This exceeds the name of any unit's folder.
pub const NAME_BYTES: usize = 64;

/// All that a supervisor needs. Once it has been sent, the agent may die at any time.
pub struct ForkRequest {
    pub folder: UnitFolder,
    /// A memfd, so that no environment reaches the disk or the fork server's memory.
    assignment: File,
    pub listener: UnixListener,
    /// The supervisor's end of the FIFO of orders.
    pub control: File,
}

impl ForkRequest {
    pub fn new(folder: UnitFolder, assigned: &UnitAssignment, control: File) -> io::Result<Self> {
        let mut assignment = File::from(memfd_create("assignment", MFdFlags::MFD_CLOEXEC)?);
        assignment.write_all(&assigned.encode_to_vec())?;
        assignment.rewind()?;
        Ok(Self { listener: folder.listen()?, folder, assignment, control })
    }

    pub fn send(&self, socket: BorrowedFd) -> nix::Result<()> {
        let name = [IoSlice::new(self.folder.0.file_name().unwrap_or_default().as_bytes())];
        let fds =
            [self.assignment.as_raw_fd(), self.listener.as_raw_fd(), self.control.as_raw_fd()];
        let rights = [ControlMessage::ScmRights(&fds)];
        sendmsg::<()>(socket.as_raw_fd(), &name, &rights, MsgFlags::MSG_NOSIGNAL, None).map(drop)
    }

    /// Fails once the agent has gone.
    pub fn receive(socket: BorrowedFd, spool: &std::path::Path) -> io::Result<Self> {
        let mut space = cmsg_space!([RawFd; 3]);
        let mut name = [0; NAME_BYTES];
        let mut data = [IoSliceMut::new(&mut name)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let received = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut space), flags)?;
        let fds = received.cmsgs().into_iter().flatten().find_map(|message| match message {
            ControlMessageOwned::ScmRights(fds) => <[RawFd; 3]>::try_from(fds).ok(),
            _ => None,
        });
        let length = received.bytes;
        let fds = fds.ok_or(io::ErrorKind::UnexpectedEof)?;
        // SAFETY: the kernel has just made these descriptors, so nothing else owns them.
        let [assignment, listener, control] = fds.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
        Ok(Self {
            folder: UnitFolder(spool.join(OsStr::from_bytes(&name[..length]))),
            assignment: assignment.into(),
            listener: listener.into(),
            control: control.into(),
        })
    }

    /// Reads the assignment, and closes its file.
    pub fn open(mut self) -> io::Result<(UnitAssignment, File, UnixListener)> {
        let mut bytes = Vec::new();
        self.assignment.read_to_end(&mut bytes)?;
        Ok((UnitAssignment::decode(bytes.as_slice())?, self.control, self.listener))
    }
}

/// Tells the agent how the fork went, if it is still there.
pub fn answer(socket: BorrowedFd, forked: nix::Result<()>) {
    let errno = forked.err().map_or(0, |errno| errno as i32);
    let _ = send(socket.as_raw_fd(), &errno.to_ne_bytes(), MsgFlags::MSG_NOSIGNAL);
}

/// Fails only if it is certain that no supervisor has started. That is so for `ECONNRESET`, by which
/// the fork server died with the request unread. One that died later may have started a supervisor,
/// which the unit's FIFO then shows.
pub fn await_answer(socket: BorrowedFd) -> nix::Result<()> {
    let mut errno = [0; size_of::<i32>()];
    loop {
        match recv(socket.as_raw_fd(), &mut errno, MsgFlags::empty()) {
            Err(Errno::EINTR) => {}
            Err(Errno::ECONNRESET) => return Err(Errno::ECONNRESET),
            _ => break,
        }
    }
    match i32::from_ne_bytes(errno) {
        0 => Ok(()),
        errno => Err(Errno::from_raw(errno)),
    }
}
