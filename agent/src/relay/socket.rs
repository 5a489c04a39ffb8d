//! The Unix socket on which every user of the machine reaches the agent.

use std::fs::{File, Permissions};
use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context as _, ensure};
use muster_proto::plain::FrameKind;
use muster_slurm::units::Uid;
use nix::sys::socket::{MsgFlags, recv};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::OwnedSemaphorePermit;
use tonic::transport::server::Connected;

use super::admission::RelayLimiter;
use crate::spool::{by_short_path, lock};

/// The pause after `accept` fails, because it fails at once for as long as descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The caller's identity, as the kernel reports it.
#[derive(Clone, Copy, Debug)]
pub struct PeerCredentials {
    pub uid: u32,
    pub gid: u32,
    pub pid: Option<i32>,
}

pub struct CommandSocket {
    listener: UnixListener,
    _lock: File,
}

impl CommandSocket {
    pub fn bind(path: &Path) -> anyhow::Result<Self> {
        let path = std::path::absolute(path)?;
        let (folder, name) = path.parent().zip(path.file_name()).context("it names no file")?;
        fs::create_dir_all(folder)?;
        let _lock = lock(&path.with_added_extension("lock"))?;
        if let Ok(stale) = fs::symlink_metadata(&path) {
            ensure!(stale.file_type().is_socket(), "it exists and is not a socket");
            fs::remove_file(&path)?;
        }
        let listener = by_short_path(folder, name, |path| {
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o666)).map(|()| listener)
        })?;
        Ok(Self { listener, _lock })
    }

    pub(super) async fn accept(&self, admission: &RelayLimiter) -> CallerConnection {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    if let Ok(peer) = stream.peer_cred()
                        && let Some(_permit) = admission.connect(Uid(peer.uid()))
                    {
                        let peer =
                            PeerCredentials { uid: peer.uid(), gid: peer.gid(), pid: peer.pid() };
                        return CallerConnection { stream, peer, _permit };
                    }
                }
                Err(error) => {
                    tracing::warn!("cannot accept a caller: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

/// A stream that counts against its user for as long as it is open.
pub(super) struct CallerConnection {
    stream: UnixStream,
    pub peer: PeerCredentials,
    _permit: OwnedSemaphorePermit,
}

impl CallerConnection {
    /// Waits for the caller's first byte, which tells a plain call from gRPC, and leaves it unread.
    pub async fn is_plain(&self) -> bool {
        let mut first = [0];
        let peek = || Ok(recv(self.stream.as_raw_fd(), &mut first, MsgFlags::MSG_PEEK)?);
        self.stream.async_io(Interest::READABLE, peek).await.is_ok()
            && matches!(
                FrameKind::of(first[0]),
                Some(FrameKind::Execute | FrameKind::Read | FrameKind::Token)
            )
    }
}

impl Connected for CallerConnection {
    type ConnectInfo = PeerCredentials;

    fn connect_info(&self) -> PeerCredentials {
        self.peer
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for CallerConnection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: &mut ReadBuf) -> Polled<()> {
        Pin::new(&mut self.stream).poll_read(cx, into)
    }
}

impl AsyncWrite for CallerConnection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Polled<usize> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Polled<usize> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled<()> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled<()> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
