//! The Unix socket on which every user of the machine reaches the agent.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use futures_util::{Stream, stream};
use muster_slurm::units::Uid;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::OwnedSemaphorePermit;
use tonic::transport::server::Connected;

use super::admission::Admission;
use crate::spool::{by_short_path, lock};

/// `accept` fails at once while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The kernel's word for who connected.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub uid: u32,
    pub gid: u32,
    pub pid: Option<i32>,
}

pub struct Socket {
    listener: UnixListener,
    _lock: File,
}

impl Socket {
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

    pub(super) fn connections(
        self,
        admission: Arc<Admission>,
    ) -> impl Stream<Item = io::Result<Connection>> {
        stream::unfold((self, admission), |(socket, admission)| async move {
            let connection = socket.accept(&admission).await;
            Some((Ok(connection), (socket, admission)))
        })
    }

    async fn accept(&self, admission: &Admission) -> Connection {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    if let Ok(peer) = stream.peer_cred()
                        && let Some(_seat) = admission.connect(Uid(peer.uid()))
                    {
                        let peer = Peer { uid: peer.uid(), gid: peer.gid(), pid: peer.pid() };
                        return Connection { stream, peer, _seat };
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
pub(super) struct Connection {
    stream: UnixStream,
    peer: Peer,
    _seat: OwnedSemaphorePermit,
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: &mut ReadBuf) -> Polled<()> {
        Pin::new(&mut self.stream).poll_read(cx, into)
    }
}

impl AsyncWrite for Connection {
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
