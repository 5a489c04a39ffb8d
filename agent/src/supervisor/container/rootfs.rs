//! The files in a container's `/etc` that say how to start it. Their formats are enroot's, so a
//! container that one runtime has saved starts under the other.
//!
//! An image may be hostile, and these functions run outside it. So they follow none of its links.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use muster_proto::v1::{ContainerImage, User};
use prost::Message;
use serde::Deserialize;

/// The file that `/etc/rc` reads just before it runs the entrypoint.
pub const BEFORE_ENTRYPOINT: &str = "/etc/rc.local";
/// Muster's own record of what the container was made from.
const ORIGIN: &str = "muster-image";
const FILE_BYTES: u64 = 4 << 20;

/// The part of an OCI image's configuration that says how to run it.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ImageConfig {
    env: Option<Vec<String>>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    working_dir: Option<String>,
}

pub struct Rootfs<'a>(pub &'a Path);

impl Rootfs<'_> {
    fn etc(&self) -> io::Result<PathBuf> {
        let etc = self.0.join("etc");
        // This fails if the image has the folder, as most do.
        let _ = fs::create_dir(&etc);
        let is_folder = fs::symlink_metadata(&etc)?.is_dir();
        if is_folder { Ok(etc) } else { Err(io::ErrorKind::NotADirectory.into()) }
    }

    fn read(&self, name: &str) -> Option<Vec<u8>> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = File::options().read(true).custom_flags(flags).open(self.etc().ok()?.join(name));
        let mut bytes = Vec::new();
        file.ok()?.take(FILE_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
    }

    fn replace(&self, name: &str, bytes: &[u8]) -> Result<(), String> {
        let replace = || {
            let path = self.etc()?.join(name);
            let _ = fs::remove_file(&path);
            File::create_new(path)?.write_all(bytes)
        };
        replace().map_err(|error| format!("cannot write the container's /etc/{name}: {error}"))
    }

    pub fn origin(&self) -> Option<ContainerImage> {
        ContainerImage::decode(&*self.read(ORIGIN)?).ok()
    }

    pub fn keep_origin(&self, image: &ContainerImage) -> Result<(), String> {
        self.replace(ORIGIN, &image.encode_to_vec())
    }

    pub fn has_start_script(&self) -> bool {
        self.read("rc").is_some()
    }

    /// The image's variables. A later line wins.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let entry = |line: &str| {
            let (name, value) = line.trim_start().split_once('=')?;
            let unquoted = |quote: char| value.strip_prefix(quote)?.strip_suffix(quote);
            let value = unquoted('"').or_else(|| unquoted('\'')).unwrap_or(value);
            let is_name = name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
            (is_name && !name.is_empty()).then(|| (name.into(), value.into()))
        };
        let text = self.read("environment").unwrap_or_default();
        String::from_utf8_lossy(&text).lines().filter_map(entry).collect()
    }

    pub fn configure(&self, config: ImageConfig) -> Result<(), String> {
        let line = |entry: &String| {
            let (name, value) = entry.split_once('=').filter(|_| !entry.contains('\n'))?;
            Some(format!("{name}=\"{value}\"\n"))
        };
        let variables = String::from_iter(config.env.iter().flatten().filter_map(line));
        self.replace("environment", variables.as_bytes())?;
        let quoted = |word: &String| format!(" '{}'", word.replace('\'', r"'\''"));
        let words =
            |words: &Option<Vec<String>>| String::from_iter(words.iter().flatten().map(quoted));
        let (entrypoint, command) = (words(&config.entrypoint), words(&config.cmd));
        let folder = config.working_dir.filter(|it| !it.is_empty()).unwrap_or_else(|| "/".into());
        let folder = quoted(&folder);
        let script = format!(
            "cd{folder} 2>/dev/null || {{ mkdir -p{folder} 2>/dev/null && cd{folder}; }}\n\
             [ ! -s {BEFORE_ENTRYPOINT} ] || . {BEFORE_ENTRYPOINT}\n\
             [ $# != 0 ] || set --{command}\n\
             exec{entrypoint} \"$@\"\n"
        );
        self.replace("rc", script.as_bytes())?;
        self.replace("rc.local", b"")
    }

    /// Gives the owner and their group names in the container, unless their numbers have some.
    pub fn add_user(&self, owner: &User, gid: u32, home: &str) -> Result<(), String> {
        let User { name, uid, group, .. } = owner;
        let group = if group.is_empty() { name } else { group };
        let entries = [
            ("passwd", *uid, format!("{name}:x:{uid}:{gid}::{home}:/bin/sh\n")),
            ("group", gid, format!("{group}:x:{gid}:\n")),
        ];
        for (file, number, entry) in entries {
            let known = String::from_utf8_lossy(&self.read(file).unwrap_or_default()).into_owned();
            let number = number.to_string();
            if !known.lines().any(|line| line.split(':').nth(2) == Some(number.as_str())) {
                let lines = String::from_iter(known.lines().flat_map(|line| [line, "\n"]));
                self.replace(file, (lines + &entry).as_bytes())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn an_images_links_are_neither_read_nor_written_through() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        fs::create_dir_all(at("a/etc")).unwrap();
        fs::create_dir_all(at("b")).unwrap();
        fs::write(at("passwd"), "SECRET=1").unwrap();
        for name in ["environment", "passwd", "rc"] {
            symlink(at("passwd"), at("a/etc").join(name)).unwrap();
        }
        symlink(root.path(), at("b/etc")).unwrap();
        let owner = User { name: "ann".into(), uid: 7, ..User::default() };

        let rootfs = Rootfs(&at("a"));
        assert_eq!(rootfs.variables(), BTreeMap::new());
        let env = Some(vec!["A=\"b\" c".into()]);
        rootfs.configure(ImageConfig { env, ..ImageConfig::default() }).unwrap();
        rootfs.add_user(&owner, 8, "/h").unwrap();
        assert_eq!(rootfs.variables()["A"], "\"b\" c");
        assert_eq!(rootfs.read("passwd").unwrap(), b"ann:x:7:8::/h:/bin/sh\n");
        assert!(Rootfs(&at("b")).add_user(&owner, 8, "/h").is_err());
        assert_eq!(fs::read(at("passwd")).unwrap(), b"SECRET=1");
    }
}
