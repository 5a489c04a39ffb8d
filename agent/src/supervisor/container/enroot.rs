//! The site's enroot, with its hooks, credentials and caches.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use muster_proto::v1::ContainerMount;
use muster_slurm::syntax::image::{RegistryImage, is_digest};

use super::folders::{OwnFolder, remove_tree};
use super::holder;
use super::runtime::{Runtime, Workplace};

pub const PROGRAM: &str = "enroot";
/// enroot is a Bash script, and works its settings out from files that may run commands. No release up
/// to 4.1.2 prints them, so Bash is given this to read first.
const PRINT_SETTINGS: &str = r#"trap 'printf "\0%s" "${ENROOT_VERSION-}" "${ENROOT_DATA_PATH-}" "${ENROOT_TEMP_PATH-}"' EXIT"#;
/// An import that is killed leaves partial layers in the user's cache, beside those of other imports.
/// So Bash is given this, which has the unit's folder adopt each temporary file.
const ADOPT_TEMPORARY: &str = r#"mktemp() {
    local made
    made=$(command mktemp "$@") && ln -s "$made" "$MUSTER_LINKS" && echo "$made"
}
export -f mktemp"#;
/// The first release that has `enroot digest`.
const DIGESTS_SINCE: u32 = 4;

pub struct Enroot {
    data_path: PathBuf,
    has_digests: bool,
}

impl Enroot {
    /// Also gives the tools the variables that enroot takes options from.
    pub fn open(work: &mut Workplace) -> Result<Self, String> {
        let options = work.options;
        let unshares = |kind: &str| options.unshared.iter().any(|it| it == kind).then_some(true);
        let switches = [
            ("ENROOT_MOUNT_HOME", options.mounts_home),
            ("ENROOT_REMAP_ROOT", options.remaps_root),
            ("ENROOT_ROOTFS_WRITABLE", options.is_writable),
            ("ENROOT_UNSHARE_IPC", unshares("ipc")),
            ("ENROOT_UNSHARE_NET", unshares("net")),
            ("ENROOT_UNSHARE_UTS", unshares("uts")),
            // A task could not join that namespace without a fork.
            ("ENROOT_UNSHARE_PID", Some(false)),
        ];
        for (name, is_on) in switches {
            is_on.into_iter().for_each(|is_on| work.tools.set(name, if is_on { "y" } else { "n" }));
        }
        let mut version = work.tools.command(PROGRAM)?;
        version.arg("version").env("BASH_ENV", work.folder.write("settings", PRINT_SETTINGS)?);
        let output = work.tools.output(version)?;
        let fields = Vec::from_iter(output.split(|&byte| byte == 0).map(OsStr::from_bytes));
        let settings = fields[1..].chunks_exact(3).find(|it| it.iter().all(|it| !it.is_empty()));
        let Some(&[version, data_path, temp_path]) = settings else {
            return Err("enroot does not tell where it keeps containers".into());
        };
        // An import that is killed leaves whole layers there.
        let temp = Path::new(temp_path).join(&work.unique);
        let temp = OwnFolder(work.folder.adopt("temp", temp)?).make()?;
        work.tools.set("ENROOT_TEMP_PATH", temp.0);
        let major = version.to_str().and_then(|it| it.split('.').next()?.parse::<u32>().ok());
        Ok(Self { data_path: data_path.into(), has_digests: major >= Some(DIGESTS_SINCE) })
    }
}

/// Every release takes a digest in the place of a tag.
fn address(image: RegistryImage) -> String {
    let user = image.user.map(|user| format!("{user}@")).unwrap_or_default();
    let registry = image.registry.map(|registry| format!("{registry}#")).unwrap_or_default();
    format!("docker://{user}{registry}{}:{}", image.repository, image.digest.unwrap_or(image.tag))
}

/// A line of fstab, with colons between its fields.
fn fstab_entry(ContainerMount { source, target, flags }: &ContainerMount) -> String {
    let escaped = |path: &str| {
        let escape = |it: char| match it {
            ' ' | '\t' | '\n' | '\\' | ':' => format!("\\{:03o}", it as u32),
            _ => it.into(),
        };
        String::from_iter(path.chars().map(escape))
    };
    let defaults = match source.as_str() {
        "tmpfs" => "x-create=dir",
        "umount" => "x-detach",
        _ => "x-create=auto,rbind",
    };
    let flags = String::from_iter(flags.iter().map(|flag| format!(",{flag}")));
    format!("{}:{}:none:{defaults}{flags}", escaped(source), escaped(target))
}

fn name(rootfs: &Path) -> &OsStr {
    rootfs.file_name().unwrap_or_default()
}

impl Runtime for Enroot {
    fn store(&self) -> Option<&Path> {
        Some(&self.data_path)
    }

    fn pull(
        &self,
        work: &Workplace,
        image: RegistryImage,
        rootfs: &Path,
    ) -> Result<Option<String>, String> {
        let mut digest = image.digest.map(String::from);
        if digest.is_none() && self.has_digests {
            let mut command = work.tools.command(PROGRAM)?;
            command.arg("digest").arg(address(image));
            let output = work.tools.output(command)?;
            digest = Some(String::from_utf8_lossy(output.trim_ascii()).into_owned());
            digest.take_if(|digest| !is_digest(digest));
        }
        // The import names the digest, because the tag may have moved since.
        self.import(work, &address(RegistryImage { digest: digest.as_deref(), ..image }), rootfs)?;
        Ok(digest)
    }

    fn import(&self, work: &Workplace, address: &str, rootfs: &Path) -> Result<(), String> {
        let temp = work.tools.variable("ENROOT_TEMP_PATH").unwrap_or(&work.folder.0);
        let file = temp.join("image.sqsh");
        let mut command = work.tools.command(PROGRAM)?;
        command.args(["import", "--output"]).arg(&file).arg(address);
        command.env("BASH_ENV", work.folder.write("mktemp", ADOPT_TEMPORARY)?);
        command.env("MUSTER_LINKS", work.folder.links());
        work.tools.run_aloud(command, |line| line.starts_with("[INFO]"))?;
        self.unpack(work, &file, rootfs)?;
        remove_tree(&file);
        Ok(())
    }

    fn unpack(&self, work: &Workplace, file: &Path, rootfs: &Path) -> Result<(), String> {
        let mut command = work.tools.command(PROGRAM)?;
        command.args(["create", "--name"]).arg(name(rootfs)).arg(file);
        work.tools.run(command)
    }

    fn start(
        &self,
        work: &Workplace,
        rootfs: &Path,
        mounts: &[ContainerMount],
    ) -> Result<Command, String> {
        let mut command = work.tools.command(PROGRAM)?;
        // enroot takes a file of the container's name in the current directory for an image.
        command.arg("start").current_dir(&work.folder.0);
        for mount in mounts {
            command.arg("--mount").arg(fstab_entry(mount));
        }
        for variable in &work.options.variables {
            if work.tools.variable(variable).is_some() {
                command.arg("--env").arg(variable);
            }
        }
        command.arg(name(rootfs)).args(holder::WORDS);
        Ok(command)
    }

    fn export(&self, work: &Workplace, rootfs: &Path, file: &Path) -> Result<Command, String> {
        let mut command = work.tools.command(PROGRAM)?;
        command.args(["export", "--output"]).arg(file).arg(name(rootfs));
        Ok(command)
    }
}

#[cfg(test)]
mod tests {
    use muster_slurm::syntax::image::{ImageSource, parse};

    use super::*;

    #[test]
    fn images_and_mounts_are_written_as_enroot_reads_them() {
        let written = |text| match parse(text) {
            Ok(ImageSource::Registry(image)) => address(image),
            other => panic!("{other:?}"),
        };
        assert_eq!(written("ubuntu"), "docker://ubuntu:latest");
        assert_eq!(written("me@r.io:5000/a/b:1"), "docker://me@r.io:5000#a/b:1");
        let mount = ContainerMount {
            source: "/a b\\".into(),
            target: "/c".into(),
            flags: vec!["ro".into()],
        };
        assert_eq!(fstab_entry(&mount), r"/a\040b\134:/c:none:x-create=auto,rbind,ro");
    }

    #[test]
    fn a_temporary_file_of_a_nested_shell_is_adopted() {
        let root = tempfile::tempdir().unwrap();
        let folder = OwnFolder(root.path().join("unit")).make().unwrap();
        std::fs::create_dir(folder.links()).unwrap();
        let mut bash = Command::new("bash");
        bash.env("BASH_ENV", folder.write("mktemp", ADOPT_TEMPORARY).unwrap());
        bash.env("MUSTER_LINKS", folder.links()).env("TMPDIR", root.path());
        let printed = bash.args(["-c", "BASH_ENV= bash -c mktemp"]).output().unwrap().stdout;
        let made = Path::new(OsStr::from_bytes(printed.trim_ascii()));
        assert_eq!(folder.links().join(name(made)).read_link().unwrap(), made);
    }
}
