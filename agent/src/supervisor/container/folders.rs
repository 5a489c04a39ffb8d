//! Where a job's containers keep their files on a node, and how those are removed.
//!
//! A job has one folder, with a random name, and in it one for each unit. The owner makes them, and
//! only the owner's rights remove them. What has to lie elsewhere, such as a container in enroot's own
//! folder, is noted by a symbolic link before it is made. So it is found however the job ends.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use muster_proto::v1::User;
use nix::unistd::geteuid;
use prost::Message;

use crate::machine::random_tag;
use crate::spool::UnitFolder;
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::process::account;

const DEFAULT_DATA_PATH: &str = "/var/tmp";
const PREFIX: &str = "muster-containers";
/// The folder of links to what lies elsewhere.
const ELSEWHERE: &str = "elsewhere";
const REMOVAL_LIMIT: Duration = Duration::from_secs(300);

/// The folder of a job's containers. The job's folder in the spool has this record, from the moment
/// that one of its units asks for a container.
#[derive(Clone, PartialEq, Message)]
pub struct JobContainers {
    #[prost(message, required, tag = "1")]
    owner: User,
    #[prost(string, tag = "2")]
    data_path: String,
    /// Random, so that no other user can make the folder first.
    #[prost(string, tag = "3")]
    pub tag: String,
}

impl JobContainers {
    /// Returns the job's record, which the first unit to ask makes.
    pub(super) fn name(job: &LaunchedJob, unit: &UnitFolder) -> io::Result<Self> {
        let configured = job.site.containers.as_ref().map_or("", |it| &it.data_path);
        let data_path = if configured.is_empty() { DEFAULT_DATA_PATH } else { configured };
        let tag = random_tag()?;
        let own = Self { owner: job.owner.clone(), data_path: data_path.into(), tag };
        let of_job = UnitFolder::of(unit.spool(), job.attempt.into());
        of_job.keep_containers(unit, &own.encode_to_vec())?;
        Self::left_in(&of_job).ok_or_else(|| ErrorKind::InvalidData.into())
    }

    pub fn left_in(folder: &UnitFolder) -> Option<Self> {
        let record = Self::decode(&*fs::read(folder.containers()).ok()?).ok();
        // A power cut may have emptied the file.
        record.filter(|record| !record.tag.is_empty())
    }

    pub(super) fn of_job(&self) -> OwnFolder {
        OwnFolder(Path::new(&self.data_path).join(format!("{PREFIX}.{}", self.tag)))
    }

    pub(super) fn of_unit(&self, job: &LaunchedJob) -> OwnFolder {
        OwnFolder(self.of_job().0.join(unit_name(job)))
    }

    /// The folder of the owner's containers that outlast their jobs.
    pub(super) fn of_owner(&self, job: &LaunchedJob) -> OwnFolder {
        let name = format!("{PREFIX}.{}.{}", job.share.node, self.owner.uid);
        OwnFolder(Path::new(&self.data_path).join(name))
    }

    pub(super) fn remove_unit(&self, job: &LaunchedJob) {
        self.remove_as_owner(&self.of_unit(job));
    }

    /// Call this once the job's processes are gone.
    pub fn remove(&self) {
        self.remove_as_owner(&self.of_job());
    }

    /// The removal is outside the job's cgroup, so it runs no program that the owner could choose.
    fn remove_as_owner(&self, folder: &OwnFolder) {
        account::run_as(&self.owner, REMOVAL_LIMIT, || folder.check().map(|()| folder.remove()));
    }
}

/// `JOB.STEP` or `JOB.batch`.
pub fn unit_name(job: &LaunchedJob) -> String {
    let step = job.step.map_or("batch".into(), |step| step.0.to_string());
    format!("{}.{step}", job.attempt.job)
}

/// A folder that only the job's owner can enter. Its methods are for the owner's processes.
#[derive(Clone)]
pub struct OwnFolder(pub PathBuf);

impl OwnFolder {
    pub fn make(self) -> Result<Self, String> {
        let made = match DirBuilder::new().mode(0o700).create(&self.0) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => self.check(),
            made => made,
        };
        made.map_err(|error| format!("cannot make {}: {error}", self.0.display()))?;
        Ok(self)
    }

    fn check(&self) -> io::Result<()> {
        let found = fs::symlink_metadata(&self.0)?;
        let is_own = found.is_dir() && found.uid() == geteuid().as_raw();
        if is_own { Ok(()) } else { Err(io::Error::other("another user has made it")) }
    }

    /// Has `path` removed with this folder, and returns it. `label` tells the folder's paths apart.
    pub fn adopt(&self, label: &str, path: PathBuf) -> Result<PathBuf, String> {
        let links = Self(self.links()).make()?;
        match symlink(&path, links.0.join(label)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(format!("cannot write to {}: {error}", links.0.display()))
            }
            _ => Ok(path),
        }
    }

    /// The folder with a symbolic link to each adopted path.
    pub fn links(&self) -> PathBuf {
        self.0.join(ELSEWHERE)
    }

    /// Writes a file here, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf, String> {
        let path = self.0.join(name);
        let written = fs::write(&path, content);
        written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        Ok(path)
    }

    /// Also removes what the folder and the units' folders in it have adopted.
    fn remove(&self) {
        let is_unit = |path: &PathBuf| {
            let starts_with_id = |name: &[u8]| name.first().is_some_and(u8::is_ascii_digit);
            path.file_name().is_some_and(|name| starts_with_id(name.as_encoded_bytes()))
        };
        let folders = entries(&self.0).filter(is_unit).chain([self.0.clone()]);
        let links = folders.flat_map(|folder| entries(&folder.join(ELSEWHERE)));
        Vec::from_iter(links.flat_map(fs::read_link)).iter().for_each(|path| remove_tree(path));
        remove_tree(&self.0);
    }
}

pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Removes a file or a tree, and follows no link.
pub fn remove_tree(path: &Path) {
    if fs::remove_file(path).is_ok() || fs::remove_dir_all(path).is_ok() {
        return;
    }
    // Images have folders that not even their owner may write to.
    let mut folders = vec![path.to_owned()];
    while let Some(folder) = folders.pop() {
        if fs::symlink_metadata(&folder).is_ok_and(|found| found.is_dir()) {
            let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
            folders.extend(entries(&folder));
        }
    }
    let _ = fs::remove_dir_all(path);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_folder_goes_with_what_its_units_adopted_and_nothing_that_an_image_links_to() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        let job = OwnFolder(at("job")).make().unwrap();
        let unit = OwnFolder(at("job/7.0")).make().unwrap();
        fs::create_dir_all(unit.adopt("rootfs", at("image")).unwrap().join("usr/bin")).unwrap();
        fs::create_dir_all(at("job/pyxis_7_name/elsewhere")).unwrap();
        fs::create_dir_all(at("home/data")).unwrap();
        for link in ["image/usr/link", "job/pyxis_7_name/elsewhere/link"] {
            symlink(at("home"), at(link)).unwrap();
        }
        fs::set_permissions(at("image/usr"), Permissions::from_mode(0o500)).unwrap();
        job.remove();
        assert_eq!(Vec::from_iter(entries(root.path())), [at("home")]);
        assert!(at("home/data").exists());
    }
}
