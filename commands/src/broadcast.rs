//! Copies a file to a job's nodes, for `sbcast` and `srun --bcast`.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use muster_client::ClusterConnection;
use muster_client::console::Exit;
use muster_proto::v1::{FileAttributes, FilePart, JobView, Target, UnitId};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

/// Each part costs a node one process, and must fit in a message of 4 MiB.
const PART_BYTES: u64 = 3 << 20;
const NODES_AT_ONCE: usize = 16;
/// How long a node may stay out of reach, or in its Prolog.
const PATIENCE: Duration = Duration::from_secs(300);
const PAUSE: Duration = Duration::from_millis(200);

pub struct Broadcast<'a> {
    pub source: &'a Path,
    /// An absolute path.
    pub destination: &'a Path,
    pub replaces: bool,
    pub keeps_times: bool,
}

/// Makes `given` absolute. A path that ends with a slash names a folder, where the file keeps its name.
pub fn destination(given: &Path, source: &Path, here: &Path) -> PathBuf {
    let name = source.file_name().filter(|_| given.as_os_str().as_bytes().ends_with(b"/"));
    name.map_or_else(|| here.join(given), |name| here.join(given).join(name))
}

pub fn targets(job: &JobView) -> impl Iterator<Item = Target> {
    let unit = Some(UnitId { job: job.id, attempt: job.attempt, step: None });
    let shares = job.allocation.iter().flat_map(|allocation| &allocation.shares);
    shares.map(move |share| Target { node: share.node.clone(), unit, uid: 0 })
}

impl Broadcast<'_> {
    pub async fn send(
        &self,
        connection: &ClusterConnection,
        targets: &[Target],
    ) -> Result<(), Exit> {
        let unreadable = |error: std::io::Error| {
            let cause = error.raw_os_error().map(nix::errno::Errno::from_raw);
            let cause = cause.map_or_else(|| error.to_string(), |errno| errno.desc().into());
            Exit::error(format_args!("Can't open `{}`: {cause}", self.source.display()))
        };
        let file = File::open(self.source).map_err(unreadable)?;
        let about = file.metadata().map_err(unreadable)?;
        let time = |seconds: i64, nanoseconds: i64| {
            self.keeps_times.then(|| seconds.saturating_mul(1000) + nanoseconds / 1_000_000)
        };
        let attributes = FileAttributes {
            mode: about.mode() & 0o777,
            accessed_ms: time(about.atime(), about.atime_nsec()),
            modified_ms: time(about.mtime(), about.mtime_nsec()),
        };
        let mut part = FilePart {
            path: Bytes::copy_from_slice(self.destination.as_os_str().as_bytes()),
            transfer: fastrand::u64(..),
            replaces: self.replaces,
            ..FilePart::default()
        };
        while part.attributes.is_none() {
            let mut data = Vec::new();
            let length =
                (&file).take(PART_BYTES).read_to_end(&mut data).map_err(unreadable)? as u64;
            part.data = data.into();
            part.attributes = (length < PART_BYTES).then_some(attributes);
            to_all(connection, targets, &part).await?;
            part.offset += length;
        }
        Ok(())
    }
}

async fn to_all(
    connection: &ClusterConnection,
    targets: &[Target],
    part: &FilePart,
) -> Result<(), Exit> {
    let stub = connection.reconnecting_stub();
    let mut targets = targets.iter().cloned();
    let mut calls = JoinSet::new();
    loop {
        for target in targets.by_ref().take(NODES_AT_ONCE - calls.len()) {
            let node = target.node.clone();
            let part = FilePart { target: Some(target), ..part.clone() };
            let mut stub = stub.clone();
            calls.spawn_local(async move {
                let deadline = Instant::now() + PATIENCE;
                loop {
                    match stub.deliver(part.clone()).await {
                        Err(status) if may_pass(&status) && Instant::now() < deadline => {
                            sleep(PAUSE).await
                        }
                        result => {
                            break result.map_err(|status| format!("{node}: {}", status.message()));
                        }
                    }
                }
            });
        }
        match calls.join_next().await {
            Some(result) => drop(result.map_err(Exit::error)?.map_err(Exit::error)?),
            None => return Ok(()),
        }
    }
}

/// A node that does not know the job yet may be about to hear of it.
fn may_pass(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::NotFound | Code::Unknown)
}
