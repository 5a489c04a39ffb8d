//! What Muster asks of a container runtime.

use std::path::{Path, PathBuf};
use std::process::Command;

use muster_proto::v1::{ContainerMount, ContainerOptions};
use muster_slurm::syntax::image::RegistryImage;

use super::folders::OwnFolder;
use super::tools::Tools;
use crate::supervisor::job::LaunchedJob;

/// What a runtime works with. All of it belongs to one unit.
pub struct Workplace<'a> {
    pub job: &'a LaunchedJob,
    pub options: &'a ContainerOptions,
    pub tools: Tools,
    pub folder: OwnFolder,
    /// A name that no other unit has, on any node.
    pub unique: String,
}

/// A container is a folder with its files, the *rootfs*. That lies in the runtime's `store`.
pub trait Runtime {
    /// The folder of the runtime's own in which containers have to lie, if it has one.
    fn store(&self) -> Option<&Path>;

    /// Makes `rootfs` from a registry's image. Returns the digest of that image, if it can tell.
    fn pull(
        &self,
        work: &Workplace,
        image: RegistryImage,
        rootfs: &Path,
    ) -> Result<Option<String>, String>;

    /// Makes `rootfs` from an image that Docker or Podman has on the node.
    fn import(&self, work: &Workplace, address: &str, rootfs: &Path) -> Result<(), String>;

    /// Makes `rootfs` from a squashfs file.
    fn unpack(&self, work: &Workplace, file: &Path, rootfs: &Path) -> Result<(), String>;

    /// The command that runs the holder in the container, through the image's `/etc/rc`. The sources of
    /// `mounts` are absolute.
    fn start(
        &self,
        work: &Workplace,
        rootfs: &Path,
        mounts: &[ContainerMount],
    ) -> Result<Command, String>;

    /// Forgets what `start` started. The tasks keep its namespaces.
    fn release(&self, _: &Workplace) {}

    /// Whether the runtime maps the user to root, whatever the options say.
    fn always_remaps(&self) -> bool {
        false
    }

    /// The command that writes the container to a new squashfs file.
    fn export(&self, work: &Workplace, rootfs: &Path, file: &Path) -> Result<Command, String>;
}

/// Resolves a path against the job's working directory, without its `.` parts.
pub fn resolved(work_dir: &Path, path: &str) -> PathBuf {
    work_dir.join(path).components().collect()
}
