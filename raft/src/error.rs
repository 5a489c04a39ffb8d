//! The ways in which the log and its store fail.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The disk is new, or has lost everything.
    #[error("{} holds no log", path.display())]
    Empty { path: PathBuf },
    #[error("{} already holds a log", path.display())]
    Exists { path: PathBuf },
    #[error("{} is in use by another process", path.display())]
    InUse { path: PathBuf },
    /// The disk has lost a part of the store.
    #[error("{} is missing", file.display())]
    Missing { file: PathBuf },
    #[error("{} is damaged at offset {offset}: {cause}", file.display())]
    Damaged { file: PathBuf, offset: u64, cause: &'static str },
    #[error("{} has format {version}, which this release cannot read", file.display())]
    UnknownFormat { file: PathBuf, version: u32 },
    #[error("the founders must have distinct ids and names, and include this member")]
    BadFounders,
    #[error("{} holds another history", path.display())]
    Diverged { path: PathBuf },
    #[error("{}: {cause}", file.display())]
    Io { file: PathBuf, cause: io::Error },
}

impl StoreError {
    /// Whether the member must rejoin under a new id and copy the log from its peers.
    pub fn needs_repair(&self) -> bool {
        matches!(self, Self::Empty { .. } | Self::Missing { .. } | Self::Damaged { .. })
    }

    pub(crate) fn is_unreadable(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.raw_os_error() == Some(nix::libc::EIO))
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }
}

/// Why a replica stopped, or could not start.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(Arc<StoreError>),
    #[error("cannot apply the log from entry {index}: {cause}")]
    Apply { index: u64, cause: Arc<io::Error> },
    #[error("the state is at entry {index}, which this log does not hold")]
    ForeignState { index: u64 },
    #[error("replication failed: {0}")]
    Internal(String),
    #[error("the log was shut down")]
    ShutDown,
}

impl Error {
    pub(crate) fn internal(cause: impl ToString) -> Self {
        Self::Internal(cause.to_string())
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::Store(Arc::new(error))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Why a proposal failed. Unless the error is [`Lost`](Self::Lost), the record is not in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProposeError {
    /// This member is not the leader, is handing over, or has not heard from a quorum lately.
    #[error("this controller does not lead")]
    NotLeader,
    #[error("the lead was lost, and the record may or may not be committed")]
    Lost,
    /// This member's disk is full, or so many other disks are full that no quorum can write.
    #[error("the disk that holds the log is full")]
    DiskFull,
    #[error("the record is too large for the log")]
    TooLarge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this controller does not lead")]
pub struct NotLeader;

/// Why the lead was not handed over, or the members not changed. It is safe to ask again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChangeError {
    #[error("this controller does not lead")]
    NotLeader,
    #[error("no other controller can take the lead")]
    NoSuccessor,
    #[error("{0} did not answer in time")]
    NoAnswer(String),
    #[error("id {0} has been used before; a controller must join under a new one")]
    IdUsed(u64),
    #[error("{0} is the leader, and cannot be replaced")]
    ReplacesLeader(String),
    #[error("too few of the controllers that would be left are answering")]
    NoQuorumLeft,
    #[error("another change of members is under way")]
    Busy,
}

impl From<NotLeader> for ChangeError {
    fn from(_: NotLeader) -> Self {
        Self::NotLeader
    }
}
