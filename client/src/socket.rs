//! Finds the agent's socket and connects to it.

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use hyper_util::rt::TokioIo;
use muster_slurm::config;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

use crate::defaults::{DEFAULT_CONF, DEFAULT_SOCKET};
use crate::error::Error;

const ORIGIN: &str = "http://agent";
/// The longest path that `sockaddr_un` holds.
const ADDRESS_BYTES: usize = 107;

pub fn find() -> Result<PathBuf, Error> {
    let named = std::env::var_os("SLURM_CONF").filter(|path| !path.is_empty());
    let conf =
        &named.clone().map(PathBuf::from).or_else(beside_program).unwrap_or(DEFAULT_CONF.into());
    // The folder is tested because the socket may be absent while the agent restarts.
    let default = || {
        Some(PathBuf::from(DEFAULT_SOCKET)).filter(|path| path.parent().is_some_and(Path::exists))
    };
    match std::fs::read(conf) {
        Ok(text) => match config::socket(conf, &text) {
            Some(socket) => Ok(socket),
            None => default().ok_or_else(|| Error::NoSocket(conf.into())),
        },
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            default().ok_or(if named.is_some() {
                Error::Conf(conf.into(), error)
            } else {
                Error::NoCluster
            })
        }
        Err(error) => Err(Error::Conf(conf.into(), error)),
    }
}

/// Finds `etc/slurm.conf` beside the program's `bin`, as `muster up` lays them out. Some tools
/// remove `SLURM_CONF` from the environment.
fn beside_program() -> Option<PathBuf> {
    let conf = std::env::current_exe().ok()?.parent()?.parent()?.join("etc/slurm.conf");
    conf.is_file().then_some(conf)
}

pub fn dial_lazily(path: PathBuf) -> Channel {
    let connector = tower::service_fn(move |_| {
        let path = path.clone();
        async move { connect(&path).await.map(TokioIo::new) }
    });
    Endpoint::from_static(ORIGIN).connect_with_connector_lazy(connector)
}

pub async fn dial(path: &Path) -> io::Result<Channel> {
    // The channel gets only this connection, so that it cannot reconnect outside the retry loop.
    let mut stream = Some(connect(path).await?);
    let connector = tower::service_fn(move |_| {
        std::future::ready(
            stream.take().map(TokioIo::new).ok_or(io::Error::from(io::ErrorKind::NotConnected)),
        )
    });
    Endpoint::from_static(ORIGIN).connect_with_connector(connector).await.map_err(io::Error::other)
}

pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if path.as_os_str().len() > ADDRESS_BYTES => {
            let folder = open(folder, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
            UnixStream::connect(
                Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name),
            )
            .await
        }
        _ => UnixStream::connect(path).await,
    }
}
