//! Moves a supervisor into and out of its job's mount namespace. All that it starts meanwhile is
//! inside too.

use std::fs::{self, File};
use std::io;
use std::iter::successors;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use muster_proto::v1::MountNamespace;
use nix::sched::{CloneFlags, setns, unshare};

use super::sys::NODE_ROOT;

const OWN: &str = "/proc/self/ns/mnt";
/// The most symbolic links that Linux follows in one path.
const LINKS: usize = 40;

/// A job's mount namespace. It is mounted nowhere, so it ends with the last process that has it.
pub struct JobNamespace {
    of_job: File,
    of_node: File,
    address: MountNamespace,
}

impl JobNamespace {
    /// Copies the node's namespace, and runs `mount` in the copy. The process stays outside.
    pub fn create(mount: impl FnOnce() -> io::Result<()>) -> io::Result<Self> {
        let of_node = File::open(OWN)?;
        unshare(CloneFlags::CLONE_NEWNS)?;
        let of_job = mount().and_then(|()| File::open(OWN));
        setns(&of_node, CloneFlags::CLONE_NEWNS)?;
        let of_job = of_job?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), of_job.as_raw_fd());
        let address = MountNamespace { path, inode: of_job.metadata()?.ino() };
        Ok(Self { of_job, of_node, address })
    }

    pub fn address(&self) -> &MountNamespace {
        &self.address
    }

    pub fn enter(&self) -> io::Result<()> {
        enter(&self.of_job)
    }

    pub fn leave(&self) -> io::Result<()> {
        Ok(setns(&self.of_node, CloneFlags::CLONE_NEWNS)?)
    }
}

/// Enters the namespace that a job's supervisor holds.
pub fn join(address: &MountNamespace) -> io::Result<()> {
    let namespace = File::open(&address.path)?;
    if namespace.metadata()?.ino() != address.inode {
        return Err(io::ErrorKind::NotFound.into());
    }
    enter(&namespace)
}

fn enter(namespace: &File) -> io::Result<()> {
    let root = File::open("/")?;
    NODE_ROOT.get_or_init(|| root);
    Ok(setns(namespace, CloneFlags::CLONE_NEWNS)?)
}

/// Returns a path to the node's own file, even if the job's private folders hide it. As in Slurm, a
/// job's input and output files are the node's, so output in `/tmp` outlasts the job.
pub fn on_node(path: &Path) -> PathBuf {
    let Some(root) = NODE_ROOT.get().map(path_of) else { return path.into() };
    let outside =
        |path: &Path| path.strip_prefix("/").map_or(path.into(), |it| Path::new(&root).join(it));
    // The kernel would follow an absolute link from the job's root. Those in `/proc` name no path.
    let follow_first_link = |path: &PathBuf| {
        let mut outwards = Vec::from_iter(path.ancestors())
            .into_iter()
            .rev()
            .skip(1)
            .take_while(|it| *it != "/proc");
        let (link, target) =
            outwards.find_map(|it| Some((it, fs::read_link(outside(it)).ok()?)))?;
        Some(link.parent()?.join(target).join(path.strip_prefix(link).ok()?).components().collect())
    };
    let followed = successors(Some(path.into()), follow_first_link).take(LINKS);
    followed.last().map_or(path.into(), |path| outside(&path))
}

/// A path that leads to an open file, wherever that is mounted.
pub fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
