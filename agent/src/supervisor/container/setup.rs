//! Finds or makes a unit's container, and starts it. This runs in the unit's first task.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use muster_proto::v1::container_options::Reuse;
use muster_proto::v1::{ContainerImage, ContainerMount};
use muster_slurm::limits::IMAGE_NAME_BYTES;
use muster_slurm::syntax::image::{self, ImageSource};
use nix::unistd::geteuid;
use ring::digest::{Context, SHA256};

use super::enroot::{self, Enroot};
use super::folders::{JobContainers, OwnFolder};
use super::holder::{self, Holder};
use super::namespaces::Namespaces;
use super::rootfs::{BEFORE_ENTRYPOINT, Rootfs};
use super::runc::Runc;
use super::runtime::{Runtime, Workplace, resolved};
use super::saver::{self, ContainerReport};
use super::tools::{check_interrupted, say};
use crate::supervisor::fault::describe;

const LOCK_PAUSE: Duration = Duration::from_millis(50);

/// A container that tasks can enter.
pub struct StartedContainer {
    pub namespaces: Namespaces,
    /// Each ends in a NUL byte.
    pub variables: Vec<u8>,
    pub work_dir: Vec<u8>,
    /// For a named container. Other steps wait for this lock, and then find the task inside.
    pub lock: Option<File>,
}

pub struct ContainerSetup<'a> {
    work: Workplace<'a>,
    runtime: Box<dyn Runtime>,
    folders: &'a JobContainers,
    /// The unit's working directory on the node.
    work_dir: &'a Path,
}

impl<'a> ContainerSetup<'a> {
    pub fn new(
        mut work: Workplace<'a>,
        folders: &'a JobContainers,
        work_dir: &'a Path,
    ) -> Result<Self, String> {
        // enroot keeps files there and skopeo looks for credentials. The default exists only during a login.
        if !work.tools.variable("XDG_RUNTIME_DIR").is_some_and(Path::is_dir) {
            work.tools.set("XDG_RUNTIME_DIR", &work.folder.0);
        }
        let missing = Runc::missing_packages(&work.tools);
        let runtime: Box<dyn Runtime> = if work.tools.find(enroot::PROGRAM).is_some() {
            Box::new(Enroot::open(&mut work)?)
        } else if missing.is_empty() {
            Box::new(Runc::open(&mut work))
        } else {
            return Err(format!(
                "{} has no container runtime: install enroot there, or these packages: {}",
                work.job.share.node,
                missing.join(" ")
            ));
        };
        Ok(Self { work, runtime, folders, work_dir })
    }

    /// `own_paths` are Muster's files that the tasks need, which are mounted where they are.
    pub fn start(
        self,
        own_paths: &[ContainerMount],
        supervisor: &UnixStream,
    ) -> Result<StartedContainer, String> {
        let Self { work, runtime, .. } = &self;
        let options = work.options;
        // A bad mount is found before a pull that may take minutes.
        let mounts = self.mounts(own_paths)?;
        let lock = (!options.name.is_empty()).then(|| self.lock_name()).transpose()?;
        let (rootfs, running) = self.find_or_make()?;
        let image = Rootfs(&rootfs).origin().map(|mut image| {
            image.name.truncate(image.name.floor_char_boundary(IMAGE_NAME_BYTES));
            image.digests.truncate(1);
            image.digests.retain(|digest| image::is_digest(digest));
            image
        });
        ContainerReport { image, ..ContainerReport::default() }.send(supervisor);
        if running.is_some() && !options.mounts.is_empty() {
            say("--container-mounts has no effect on a container that is running");
        }

        // A holder is started for a running container too, to learn the variables and the directory.
        let command = runtime.start(work, &rootfs, &mounts)?;
        let shows_output = self.runs_entrypoint() && options.logs_entrypoint();
        let holder = Holder::start(command, &rootfs, shows_output).map_err(|cause| {
            let hint = if self.runs_entrypoint() { "; try --no-container-entrypoint" } else { "" };
            format!("the container did not start: {cause}{hint}")
        })?;
        let failed = |error: io::Error| format!("cannot reach the container: {error}");
        let (variables, work_dir) = holder.surroundings().map_err(failed)?;
        let is_new = running.is_none();
        let mut namespaces =
            running.map_or_else(|| Namespaces::of(holder.pid), Ok).map_err(failed)?;
        holder.release();
        runtime.release(work);
        for kind in &options.unshared {
            if !namespaces.has_own(kind).map_err(failed)? {
                let cause =
                    if is_new { "enroot is too old for it" } else { "the container runs without" };
                return Err(format!("--container-unshare={kind} cannot be met: {cause}"));
            }
        }
        if !options.save_path.is_empty() {
            let path = resolved(self.work_dir, &options.save_path);
            saver::start(work, &**runtime, &rootfs, &path, supervisor)?;
        }
        if is_new && runtime.always_remaps() && !options.remaps_root() && !geteuid().is_root() {
            namespaces.unmap_root(work.tools.command("cat")?).map_err(failed)?;
        }
        ContainerReport { has_started: true, ..ContainerReport::default() }.send(supervisor);
        Ok(StartedContainer { namespaces, variables, work_dir, lock })
    }

    fn runs_entrypoint(&self) -> bool {
        let by_default =
            self.work.job.site.containers.as_ref().is_some_and(|it| it.runs_entrypoints);
        self.work.options.runs_entrypoint.unwrap_or(by_default)
    }

    fn mounts(&self, own_paths: &[ContainerMount]) -> Result<Vec<ContainerMount>, String> {
        let mut mounts = self.work.options.mounts.clone();
        for mount in mounts.iter_mut().filter(|mount| mount.source.starts_with(['.', '/'])) {
            let source = resolved(self.work_dir, &mount.source);
            let failed = |cause: &str| format!("cannot mount {}: {cause}", source.display());
            fs::metadata(&source).map_err(|error| failed(&describe(&error)))?;
            mount.source = source.to_str().ok_or_else(|| failed("its path is not UTF-8"))?.into();
        }
        // These come last, or a user's mount of `/tmp` would hide them.
        mounts.extend_from_slice(own_paths);
        if !self.runs_entrypoint() {
            let source = self.work.folder.write("no-entrypoint", "exec \"$@\"\n")?;
            mounts.push(ContainerMount {
                source: source.to_string_lossy().into(),
                target: BEFORE_ENTRYPOINT.into(),
                flags: vec!["ro".into()],
            });
        }
        Ok(mounts)
    }

    /// Waits until no other step of the job is making or starting the named container.
    fn lock_name(&self) -> Result<File, String> {
        let path = self.folders.of_job().write(&format!("lock.{}", self.work.options.name), "")?;
        let failed = |error| format!("cannot lock {}: {error}", path.display());
        let file = File::options().write(true).open(&path).map_err(failed)?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(failed(error)),
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
            }
            check_interrupted()?;
        }
    }

    /// Returns the container's rootfs, and its namespaces if those are to be joined.
    fn find_or_make(&self) -> Result<(PathBuf, Option<Namespaces>), String> {
        let Workplace { job, options, folder, unique, .. } = &self.work;
        let name = &options.name;
        let is_kept =
            !name.is_empty() && job.site.containers.as_ref().is_some_and(|it| it.keeps_named);
        let store = match self.runtime.store() {
            Some(store) => OwnFolder(store.into()),
            None if is_kept => self.folders.of_owner(job).make()?,
            None => self.folders.of_job(),
        };
        let unnamed = folder.adopt("rootfs", store.0.join(unique))?;
        if name.is_empty() {
            return self.make(&unnamed).map(|()| (unnamed, None));
        }
        // These are pyxis's names. The tag keeps apart nodes that share enroot's folder.
        let named = if is_kept {
            store.0.join(format!("pyxis_{name}"))
        } else {
            let named = format!("pyxis_{}_{name}.{}", job.attempt.job, self.folders.tag);
            self.folders.of_job().adopt(&format!("named.{name}"), store.0.join(named))?
        };
        let mut inside = holder::processes_inside(&named).into_iter();
        let running = inside.find_map(|pid| Namespaces::of(pid).ok());
        match options.reuse() {
            Reuse::Create if named.exists() => {
                Err(format!("a container named {name} exists already"))
            }
            Reuse::Exec if running.is_none() => {
                Err(format!("no container named {name} is running"))
            }
            Reuse::NoExec if named.exists() => Ok((named, None)),
            _ if named.exists() => Ok((named, running)),
            _ if options.image.is_empty() => Err(format!(
                "{} has no container named {name}, and --container-image is not given",
                job.share.node
            )),
            _ => {
                // A container gets its name only once it is whole. Another job may have been quicker.
                self.make(&unnamed)?;
                match fs::rename(&unnamed, &named) {
                    Err(error) if !named.exists() => {
                        Err(format!("cannot name the container: {error}"))
                    }
                    _ => Ok((named, None)),
                }
            }
        }
    }

    fn make(&self, rootfs: &Path) -> Result<(), String> {
        let Self { work, runtime, .. } = self;
        let source = image::parse(&work.options.image);
        let source = source.map_err(|expected| format!("--container-image: {expected}"))?;
        let name = image::without_user(&work.options.image);
        let pulled = |pull: &dyn Fn() -> Result<Option<String>, String>| {
            work.tools.progress(&format!("pulling {name}"));
            let is_file = resolved(self.work_dir, name).is_file();
            let hint =
                if is_file { format!("; for the file, write ./{name}") } else { String::new() };
            let digest = pull().map_err(|cause| format!("cannot pull {name}: {cause}{hint}"))?;
            work.tools
                .progress(format!("pulled {name} {}", digest.as_deref().unwrap_or("")).trim_end());
            Ok::<_, String>(digest)
        };
        let digest = match source {
            ImageSource::Registry(image) => pulled(&|| runtime.pull(work, image, rootfs))?,
            ImageSource::Engine(address) => {
                pulled(&|| runtime.import(work, address, rootfs).map(|()| None))?
            }
            ImageSource::File(path) => {
                let path = resolved(self.work_dir, path);
                let unpacked = self.unpack(&path, rootfs);
                Some(
                    unpacked
                        .map_err(|cause| format!("cannot unpack {}: {cause}", path.display()))?,
                )
            }
        };
        let digests = digest.into_iter().collect();
        Rootfs(rootfs).keep_origin(&ContainerImage { name: name.into(), digests })
    }

    /// Returns the file's digest. That is computed meanwhile, so the file is read from its disk once.
    fn unpack(&self, path: &Path, rootfs: &Path) -> Result<String, String> {
        if !fs::metadata(path).map_err(|error| describe(&error))?.is_file() {
            return Err("it is not a file".into());
        }
        let file = File::open(path).map_err(|error| describe(&error))?;
        std::thread::scope(|scope| {
            let digest = scope.spawn(|| digest_of(file));
            self.runtime.unpack(&self.work, path, rootfs)?;
            digest.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

fn digest_of(mut file: File) -> Result<String, String> {
    let mut context = Context::new(&SHA256);
    let mut chunk = vec![0; 1 << 20];
    loop {
        check_interrupted()?;
        match file.read(&mut chunk).map_err(|error| error.to_string())? {
            0 => return Ok(format!("sha256:{}", hex::encode(context.finish()))),
            length => context.update(&chunk[..length]),
        }
    }
}
