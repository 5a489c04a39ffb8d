//! Mounts a job's private folders, in a namespace that has just been copied from the node's.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use muster_proto::v1::PrivateDirs;
use muster_slurm::config;
use muster_slurm::private_dirs::{dirs, source_name};
use nix::mount::{MsFlags, mount};

use crate::supervisor::fault::describe;
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::namespace::path_of;

const SHARED_MEMORY: &str = "/dev/shm";

pub fn mount_all(job: &LaunchedJob, settings: &PrivateDirs, source: &Path) -> io::Result<()> {
    // Under either flag, no mount of the job's reaches the node.
    let is_shared = settings.is_shared.unwrap_or(true);
    let propagation = if is_shared { MsFlags::MS_SLAVE } else { MsFlags::MS_PRIVATE };
    mount(None::<&str>, "/", None::<&str>, propagation | MsFlags::MS_REC, None::<&str>)?;
    let own_paths = musters_paths(job);
    let named = |dir: &str, error: io::Error| {
        io::Error::new(error.kind(), format!("{dir}: {}", describe(&error)))
    };
    // All are prepared before any is moved into place, where it may hide `BasePath`.
    let mut prepared = Vec::new();
    for dir in dirs(settings) {
        let made = prepare(job, dir, &source.join(source_name(dir)), &own_paths);
        prepared.push((dir, made.map_err(|error| named(dir, error))?));
    }
    prepared.iter().try_for_each(|(dir, folder)| {
        attach(path_of(folder).as_ref(), Path::new(dir), MsFlags::MS_MOVE)
            .map_err(|error| named(dir, error))
    })
}

/// Makes `folder` a mount that can take the place of `dir`, and opens it.
fn prepare(job: &LaunchedJob, dir: &str, folder: &Path, own_paths: &[PathBuf]) -> io::Result<File> {
    let hidden = fs::canonicalize(dir)?;
    let kept = Vec::from_iter(own_paths.iter().filter_map(|path| kept_path(path, &hidden)));
    fs::create_dir(folder)?;
    if dir == SHARED_MEMORY {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        mount(Some("tmpfs"), folder, Some("tmpfs"), flags, Some("mode=1777"))?;
    } else {
        attach(folder, folder, MsFlags::MS_BIND)?;
        if kept.is_empty() {
            chown(folder, Some(job.owner.uid), Some(0))?;
        }
        // Supervisors use the kept paths as root, so the user must not be able to rename them.
        let mode = if kept.is_empty() { 0o700 } else { 0o1777 };
        fs::set_permissions(folder, Permissions::from_mode(mode))?;
    }
    for (index, path) in kept.iter().enumerate() {
        let covers =
            |(at, other): (usize, &&Path)| path.starts_with(other) && (path != other || at < index);
        if !kept.iter().enumerate().any(covers) {
            show_through(&hidden, folder, path)?;
        }
    }
    File::open(folder)
}

/// The files that the job's commands and supervisors need: `slurm.conf`, the socket that it names, the
/// binary, and one that stands for the spool. A local cluster has them all below `/tmp`.
fn musters_paths(job: &LaunchedJob) -> Vec<PathBuf> {
    let conf = job.slurm_conf.as_deref().map(|path| PathBuf::from(OsStr::from_bytes(path)));
    let socket = conf.as_deref().and_then(|conf| config::socket(conf, &fs::read(conf).ok()?));
    let files = [conf, socket, std::env::current_exe().ok()].into_iter().flatten();
    // A socket is missing while its agent restarts, so only the folder is resolved.
    let resolve = |file: PathBuf| Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?));
    files.filter_map(resolve).chain([job.spool.join("lock")]).collect()
}

/// What must show through for a file's sake, relative to `hidden`. That is the file's folder, in which
/// the file may be replaced, unless that is all of `hidden`.
fn kept_path<'a>(file: &'a Path, hidden: &Path) -> Option<&'a Path> {
    let below = file.strip_prefix(hidden).ok()?;
    let folder = below.parent().filter(|folder| !folder.as_os_str().is_empty());
    folder.or(file.exists().then_some(below))
}

/// Mounts `hidden/path` on `folder/path`.
fn show_through(hidden: &Path, folder: &Path, path: &Path) -> io::Result<()> {
    let (original, place) = (hidden.join(path), folder.join(path));
    if original.is_dir() {
        fs::create_dir_all(&place)?;
        let mut made = place.ancestors().take_while(|ancestor| *ancestor != folder);
        made.try_for_each(|it| fs::set_permissions(it, Permissions::from_mode(0o755)))?;
    } else {
        File::create_new(&place)?;
    }
    attach(&original, &place, MsFlags::MS_BIND | MsFlags::MS_REC)
}

fn attach(source: &Path, target: &Path, flags: MsFlags) -> io::Result<()> {
    Ok(mount(Some(source), target, None::<&str>, flags, None::<&str>)?)
}
