//! Lays out a local cluster's folder: certificates, first logs, the commands, and the file to source.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use muster_proto::Address;
use muster_proto::tls::{Authority, Credentials, Identity, Role};
use muster_slurm::config::CERTIFICATE_LIFETIME;

use super::{CONTROLLERS, LOGIN, Site};

/// Below the range that the kernel hands out, so that no client takes a stopped controller's port.
const PORTS: std::ops::Range<u16> = 10_000..32_000;
/// For agents, for the log, and for metrics.
const PORTS_EACH: u16 = 3;
const FOLDERS: [&str; 6] = ["bin", "etc", "output", "pid", "run", "spool"];

impl Site {
    /// Makes the folder if it is missing, and sees that it is the caller's own.
    pub(super) fn claim(&self) -> Result<()> {
        let root = self.root();
        DirBuilder::new()
            .recursive(true)
            .create(root)
            .with_context(|| format!("cannot create {}", root.display()))?;
        let me = rustix::process::geteuid().as_raw();
        for owner in [root.symlink_metadata()?.uid(), root.metadata()?.uid()] {
            ensure!(
                owner == me,
                "{} belongs to uid {owner}; name a folder of your own with --dir",
                root.display()
            );
        }
        Ok(())
    }

    /// Makes a new cluster whose controllers have these addresses.
    pub(super) fn found(&self, controllers: &[Address]) -> Result<()> {
        let unfinished = self.root.join("founding");
        if unfinished.exists() {
            // No daemon has run yet, so there is nothing in these logs.
            for name in CONTROLLERS.into_iter().filter(|name| self.data(name).exists()) {
                fs::remove_dir_all(self.data(name))?;
            }
        } else if let Some(name) = FOLDERS
            .iter()
            .chain(&CONTROLLERS)
            .chain(&["env"])
            .find(|name| self.root.join(name).exists())
        {
            bail!(
                "{} has a {name} already, and is not a cluster; name another folder",
                self.root.display()
            );
        }
        File::create(&unfinished)?;
        // Other users reach the commands and the socket through it.
        fs::set_permissions(
            &self.root,
            Permissions::from_mode(self.root.metadata()?.mode() | 0o011),
        )?;
        FOLDERS.iter().try_for_each(|folder| fs::create_dir_all(self.root.join(folder)))?;

        Authority::generate()?.save(&self.authority())?;
        for name in CONTROLLERS {
            self.issue(name, controllers)?;
            muster_controller::data::found(&self.data(name), name, controllers)?;
        }
        let lines: String = controllers.iter().map(|address| format!("{address}\n")).collect();
        fs::write(&unfinished, lines)?;
        File::open(&unfinished)?.sync_all()?;
        fs::rename(&unfinished, self.address_file())?;
        Ok(File::open(self.root.join("etc"))?.sync_all()?)
    }

    /// Gives a daemon a certificate if it has none, or has been stopped for so long that its own has run out.
    pub(super) fn certify(&self, name: &str) -> Result<()> {
        match Credentials::load(&self.credentials(name)) {
            Ok(held) if held.expires_ms() > Timestamp::now().as_millisecond() => Ok(()),
            _ => self.issue(name, &self.addresses()?),
        }
    }

    fn issue(&self, name: &str, controllers: &[Address]) -> Result<()> {
        let role = match name {
            LOGIN => Role::Console,
            _ if CONTROLLERS.contains(&name) => Role::Controller,
            _ => Role::Agent,
        };
        let (identity, folder) = (Identity::founder(name, role), self.credentials(name));
        folder.keep_controllers(controllers)?;
        Ok(Authority::open(&self.authority())?.issue(&identity, CERTIFICATE_LIFETIME, &folder)?)
    }

    /// Puts `program` under every command's name, and writes what points a shell at the cluster. The
    /// copy lets the cluster outlive a rebuild, and other users run it wherever it was built.
    pub(super) fn install(&self, program: &Path) -> Result<()> {
        let (installed, source) = (self.bin().join("muster"), program.metadata()?);
        let modified = source.modified()?;
        if !installed.metadata().is_ok_and(|copy| {
            copy.len() == source.len() && copy.modified().is_ok_and(|time| time == modified)
        }) {
            replace(&installed, |new| {
                fs::copy(program, new).and_then(|_| File::open(new)?.set_modified(modified))
            })?;
        }
        for link in muster_commands::command_names()
            .map(|name| self.bin().join(name))
            .filter(|link| !link.is_symlink())
        {
            symlink("muster", link)?;
        }
        let conf = format!(
            "# The settings are in the log: see `scontrol show config`.\nMusterSocket=../run/{LOGIN}.sock\n"
        );
        let env = [
            &b"export PATH="[..],
            &quote(&self.bin()),
            b":\"$PATH\"\n",
            b"export SLURM_CONF=",
            &quote(&self.slurm_conf()),
            b"\n",
            b"export MUSTER_DIR=",
            &quote(&self.root),
            b"\n",
        ];
        for (path, text) in
            [(self.slurm_conf(), conf.into_bytes()), (self.env_file(), env.concat())]
        {
            if fs::read(&path).ok().as_ref() != Some(&text) {
                replace(&path, |new| fs::write(new, &text))?;
            }
        }
        // A file is durable only once its name is, and the names of the folders above it.
        let folders =
            [self.bin(), self.root.join("etc/hosts"), self.root.join("etc"), self.root.clone()];
        Ok(folders.iter().try_for_each(|folder| File::open(folder)?.sync_all())?)
    }
}

/// Readers see the old file or the new, never a part of one, even after a power cut.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let new = path.with_extension("new");
    write(&new)
        .and_then(|()| File::open(&new)?.sync_all())
        .and_then(|()| fs::rename(&new, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// A path as one word of a shell's.
fn quote(path: &Path) -> Vec<u8> {
    let pieces: Vec<_> = path.as_os_str().as_bytes().split(|byte| *byte == b'\'').collect();
    [&b"'"[..], &pieces.join(&b"'\\''"[..]), b"'"].concat()
}

pub(super) fn free_loopback_addresses() -> Result<Vec<Address>> {
    let count = PORTS_EACH * CONTROLLERS.len() as u16;
    let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok();
    // Ports go in blocks. This process keeps the one after the controllers' for as long as it lives, so that a
    // cluster that is founded before they listen takes another block.
    let claim = |first: &u16| {
        let marker =
            bind(first + count).filter(|_| (*first..first + count).all(|it| bind(it).is_some()));
        marker.map(std::mem::forget).is_some()
    };
    let first = std::iter::repeat_with(|| fastrand::u16(PORTS).next_multiple_of(count + 1))
        .take(100)
        .find(claim)
        .context("no free ports on loopback")?;
    let address = |(name, port): (&str, u16)| Address {
        name: name.to_owned(),
        host: Ipv4Addr::LOCALHOST.to_string(),
        port,
    };
    Ok(CONTROLLERS.into_iter().zip((first..).step_by(PORTS_EACH.into())).map(address).collect())
}
