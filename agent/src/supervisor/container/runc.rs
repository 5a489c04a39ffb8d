//! The runtime for a node without enroot: skopeo pulls an image, umoci unpacks it, and runc starts it.
//!
//! None of them needs a daemon, a setuid program or subordinate ids. The container has the same mounts
//! and defaults as one of enroot's.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use muster_proto::v1::ContainerMount;
use muster_slurm::syntax::image::RegistryImage;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{User, getegid, geteuid};
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::{Value, json};

use super::cdi::DeviceEdits;
use super::folders::{OwnFolder, remove_tree};
use super::holder;
use super::rootfs::{ImageConfig, Rootfs};
use super::runtime::{Runtime, Workplace};
use super::tools::{Tools, say};
use crate::machine::process::DEFAULT_PATH;

/// Each program, and the package that has it.
const PROGRAMS: [(&str, &str); 4] =
    [("runc", "runc"), ("skopeo", "skopeo"), ("umoci", "umoci"), ("unsquashfs", "squashfs-tools")];
/// The node's files that a container reads, if the node has them.
const NODE_FILES: [&str; 5] =
    ["/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/machine-id"];

pub struct Runc {
    home: PathBuf,
}

impl Runc {
    pub fn missing_packages(tools: &Tools) -> Vec<&'static str> {
        let missing = PROGRAMS.into_iter().filter(|(program, _)| tools.find(program).is_none());
        missing.map(|(_, package)| package).collect()
    }

    pub fn open(work: &mut Workplace) -> Self {
        // skopeo would otherwise lock one database in the home directory, from every node.
        work.tools.set("XDG_DATA_HOME", &work.folder.0);
        let listed = || Some(User::from_uid(geteuid()).ok()??.dir);
        let home = work.tools.variable("HOME").map(PathBuf::from).or_else(listed);
        Self { home: home.unwrap_or_else(|| "/".into()) }
    }

    /// Makes an empty OCI layout whose blobs are those of the user's cache. Each pull has a layout of
    /// its own, so that pulls share nothing but finished blobs.
    fn new_layout(&self, work: &Workplace) -> Result<PathBuf, String> {
        let base = work.tools.variable("XDG_CACHE_HOME").filter(|path| path.is_absolute());
        let cache = base.map_or_else(|| self.home.join(".cache"), PathBuf::from).join("muster");
        let made = DirBuilder::new().recursive(true).mode(0o700).create(cache.join("blobs"));
        made.map_err(|error| format!("cannot make {}: {error}", cache.display()))?;
        let layout = OwnFolder(work.folder.adopt("layout", cache.join(&work.unique))?).make()?.0;
        symlink("../blobs", layout.join("blobs"))
            .map_err(|error| format!("cannot write to {}: {error}", layout.display()))?;
        Ok(layout)
    }

    fn finish(&self, work: &Workplace, rootfs: &Path) -> Result<(), String> {
        // The user owns every file, and has to read them all to save the container.
        let mut chmod = work.tools.command("chmod")?;
        chmod.args(["-R", "u+rwX"]).arg(rootfs);
        work.tools.run(chmod)?;
        Rootfs(rootfs).add_user(&work.job.owner, getegid().as_raw(), &self.home.to_string_lossy())
    }

    fn runc(&self, work: &Workplace) -> Result<Command, String> {
        let mut command = work.tools.command("runc")?;
        command.arg("--root").arg(work.folder.0.join("runc")).arg("--rootless=true");
        Ok(command)
    }

    fn home_inside(&self, work: &Workplace) -> &Path {
        if work.options.remaps_root() { Path::new("/root") } else { &self.home }
    }

    fn variables(&self, work: &Workplace, rootfs: &Path) -> BTreeMap<String, String> {
        let Workplace { options, tools, job, .. } = work;
        let user = if options.remaps_root() { "root" } else { &job.owner.name };
        let home = self.home_inside(work).to_string_lossy();
        let defaults =
            [("PATH", DEFAULT_PATH), ("HOME", &*home), ("USER", user), ("LOGNAME", user)];
        let mut variables =
            BTreeMap::<String, String>::from(defaults.map(|(name, it)| (name.into(), it.into())));
        variables.extend(Rootfs(rootfs).variables());
        variables.extend(options.mounts_home().then(|| ("HOME".into(), home.to_string())));
        let of_job = |name: &String| Some((name.clone(), tools.variable(name)?.to_str()?.into()));
        variables.extend(options.variables.iter().filter_map(of_job));
        variables
    }

    fn mounts(
        &self,
        work: &Workplace,
        of_gpus: Vec<ContainerMount>,
        asked: &[ContainerMount],
    ) -> Result<Vec<Value>, String> {
        let mount = |source: &str, target: &str, flags: &[&str]| ContainerMount {
            source: source.into(),
            target: target.into(),
            flags: flags.iter().map(|&flag| flag.into()).collect(),
        };
        // The job's cgroup denies devices, so the container can have the node's own `/dev`.
        let mut mounts = vec![mount("/proc", "/proc", &[]), mount("/dev", "/dev", &[])];
        let present = NODE_FILES.into_iter().filter(|path| Path::new(path).exists());
        mounts.extend(present.map(|path| mount(path, path, &["ro"])));
        mounts.extend(["/tmp", "/run"].map(|path| mount("tmpfs", path, &["nosuid", "nodev"])));
        if work.options.unshared.iter().any(|kind| kind == "ipc") {
            mounts.push(mount("tmpfs", "/dev/shm", &["nosuid", "nodev", "mode=1777"]));
        }
        if work.options.mounts_home() {
            let inside = self.home_inside(work).to_string_lossy();
            mounts.push(mount(&self.home.to_string_lossy(), &inside, &[]));
        }
        mounts.extend(of_gpus);
        for mount in asked {
            if mount.source != "umount" {
                mounts.push(mount.clone());
            } else if mounts.iter().any(|earlier| earlier.target == mount.target) {
                mounts.retain(|earlier| !Path::new(&earlier.target).starts_with(&mount.target));
            } else {
                return Err(format!("--container-mounts: nothing is mounted at {}", mount.target));
            }
        }
        Ok(mounts.iter().map(oci_mount).collect())
    }
}

fn oci_mount(ContainerMount { source, target, flags }: &ContainerMount) -> Value {
    // runc makes every mount point.
    let mut options = Vec::from_iter(flags.iter().map(String::as_str));
    options.retain(|flag| !flag.starts_with("x-create"));
    let kind = if source == "tmpfs" { "tmpfs" } else { "bind" };
    if kind == "bind" {
        // In a user namespace a remount must repeat the flags that its source has.
        let found = statvfs(source.as_str()).map_or(FsFlags::empty(), |found| found.flags());
        let locked = [
            (FsFlags::ST_NOSUID, "nosuid"),
            (FsFlags::ST_NODEV, "nodev"),
            (FsFlags::ST_NOEXEC, "noexec"),
        ];
        let locked = locked.into_iter().filter(|it| found.contains(it.0) && !flags.is_empty());
        options.extend(locked.map(|(_, name)| name).chain(["rbind"]));
    }
    let destination = Path::new("/").join(target);
    json!({"source": source, "destination": destination, "type": kind, "options": options})
}

impl Runtime for Runc {
    fn store(&self) -> Option<&Path> {
        None
    }

    fn pull(
        &self,
        work: &Workplace,
        image: RegistryImage,
        rootfs: &Path,
    ) -> Result<Option<String>, String> {
        #[derive(Deserialize)]
        struct Inspected {
            config: Option<ImageConfig>,
        }
        let tools = &work.tools;
        if image.user.is_some() {
            tools.progress("USER@ has no effect without enroot: `skopeo login` chooses the user");
        }
        let repository =
            format!("docker://{}/{}", image.registry.unwrap_or("docker.io"), image.repository);
        let digest = match image.digest {
            Some(digest) => digest.to_owned(),
            None => {
                let mut inspect = tools.command("skopeo")?;
                inspect.args(["inspect", "--raw", &format!("{repository}:{}", image.tag)]);
                format!("sha256:{}", hex::encode(digest(&SHA256, &tools.output(inspect)?)))
            }
        };
        // Both programs would take a colon in the layout's path for the start of a tag.
        let layout = self.new_layout(work)?;
        let mut copy = tools.command("skopeo")?;
        // umoci reads no zstd, and the layout keeps no signatures. skopeo checks them all the same.
        copy.args([
            "copy",
            "--retry-times=3",
            "--remove-signatures",
            "--dest-compress-format=gzip",
        ]);
        copy.arg(format!("{repository}@{digest}")).arg("oci:.:image").current_dir(&layout);
        tools.run_aloud(copy, |line| line.starts_with("Copying blob"))?;
        let mut inspect = tools.command("skopeo")?;
        inspect.args(["inspect", "--config", "oci:.:image"]).current_dir(&layout);
        let Inspected { config } = serde_json::from_slice(&tools.output(inspect)?)
            .map_err(|_| "the image's configuration cannot be read")?;

        tools.progress("unpacking the layers");
        let mut unpack = tools.command("umoci")?;
        unpack.args(["raw", "unpack", "--rootless", "--image", ".:image"]);
        unpack.arg(rootfs).current_dir(&layout);
        tools.run(unpack)?;
        remove_tree(&layout);
        self.finish(work, rootfs)?;
        Rootfs(rootfs).configure(config.unwrap_or_default())?;
        Ok(Some(digest))
    }

    fn import(&self, _: &Workplace, _: &str, _: &Path) -> Result<(), String> {
        Err("only enroot can take an image from Docker or Podman".into())
    }

    fn unpack(&self, work: &Workplace, file: &Path, rootfs: &Path) -> Result<(), String> {
        let mut command = work.tools.command("unsquashfs")?;
        command.args(["-no-progress", "-no-xattrs", "-d"]).arg(rootfs).arg(file);
        work.tools.run(command)?;
        self.finish(work, rootfs)
    }

    fn start(
        &self,
        work: &Workplace,
        rootfs: &Path,
        mounts: &[ContainerMount],
    ) -> Result<Command, String> {
        let job = work.job;
        let gpus = match job.share.gpus.is_empty() {
            true => DeviceEdits::default(),
            false => DeviceEdits::of_reachable_gpus(&job.site)?.unwrap_or_else(|| {
                say(&format!(
                    "{} has no CDI specification for the job's GPUs, so their driver's libraries are not mounted",
                    job.share.node
                ));
                DeviceEdits::default()
            }),
        };
        let mut variables = self.variables(work, rootfs);
        variables.extend(gpus.variables());
        let script = Rootfs(rootfs).has_start_script().then_some(["/bin/sh", "/etc/rc"]);
        let unshared =
            work.options.unshared.iter().map(|it| if it == "net" { "network" } else { it });
        let namespaces = ["user", "mount"].into_iter().chain(unshared);
        let real = rootfs.canonicalize().map_err(|it| format!("{}: {it}", rootfs.display()))?;
        let config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": real.to_string_lossy(), "readonly": !work.options.is_writable()},
            "process": {
                "user": {"uid": 0, "gid": 0},
                "args": Vec::from_iter(script.iter().flatten().chain(&holder::WORDS)),
                "env": Vec::from_iter(variables.iter().map(|(name, it)| format!("{name}={it}"))),
                "cwd": "/",
                "noNewPrivileges": true,
            },
            "mounts": self.mounts(work, gpus.mounts(), mounts)?,
            "hooks": gpus.hooks(),
            "linux": {
                "namespaces": Vec::from_iter(namespaces.map(|kind| json!({"type": kind}))),
                "uidMappings": [{"containerID": 0, "hostID": geteuid().as_raw(), "size": 1}],
                "gidMappings": [{"containerID": 0, "hostID": getegid().as_raw(), "size": 1}],
            },
        });
        work.folder.write("config.json", config.to_string())?;
        let mut command = self.runc(work)?;
        // A detached container gets runc's own streams, and not pipes to them.
        command.args(["run", "--detach", "--no-new-keyring", "--bundle"]);
        command.arg(&work.folder.0).arg(&work.unique);
        Ok(command)
    }

    fn release(&self, work: &Workplace) {
        if let Ok(mut command) = self.runc(work) {
            command.args(["delete", "--force", &work.unique]);
            // Its state is in the unit's folder, and goes with that at the latest.
            let _ = work.tools.run(command);
        }
    }

    fn always_remaps(&self) -> bool {
        true
    }

    fn export(&self, work: &Workplace, rootfs: &Path, file: &Path) -> Result<Command, String> {
        let mut command = work.tools.command("mksquashfs")?;
        command.arg(rootfs).arg(file).args(["-all-root", "-no-xattrs", "-no-progress"]);
        command.arg("-exit-on-error");
        Ok(command)
    }
}
