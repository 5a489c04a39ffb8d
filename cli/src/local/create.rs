//! Creates a local cluster's folder: certificates, first logs, the commands, and the `env` file.

use std::fs::{self, DirBuilder, File, Permissions};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use muster_proto::Address;
use muster_proto::tls::{Authority, Credentials, Identity, Role};
use muster_slurm::config::CERTIFICATE_LIFETIME;

use super::{CONTROLLERS, LOGIN, LocalCluster};
use crate::output::replace_file;

/// These ports are below the kernel's ephemeral range, so no client takes a stopped controller's port.
const PORTS: std::ops::Range<u16> = 10_000..32_000;
/// A controller has one port for agents, one for Raft, and one for metrics.
const PORTS_EACH: u16 = 3;
const FOLDERS: [&str; 6] = ["bin", "etc", "output", "pid", "run", "spool"];

impl LocalCluster {
    /// Creates the folder if it is missing, and checks that the caller owns it.
    pub(super) fn claim(&self) -> Result<()> {
        let root = self.root();
        DirBuilder::new()
            .recursive(true)
            .create(root)
            .with_context(|| format!("cannot create {}", root.display()))?;
        let me = nix::unistd::geteuid().as_raw();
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
        // Other users must traverse the folder to reach the commands and the socket.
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

    /// Issues a daemon a certificate if it has none, or if its certificate expired while it was stopped.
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
        let identity = Identity::founder(name, role);
        let folder = self.credentials(name);
        folder.keep_controllers(controllers)?;
        Ok(Authority::open(&self.authority())?.issue(&identity, CERTIFICATE_LIFETIME, &folder)?)
    }

    /// Copies `program` into the cluster, links every command's name to it, and writes the `env` file.
    /// With a copy, the cluster outlives a rebuild, and other users need no access to the build folder.
    pub(super) fn install(&self, program: &Path) -> Result<()> {
        let installed = self.bin().join("muster");
        let source = program.metadata()?;
        let modified = source.modified()?;
        if !installed.metadata().is_ok_and(|copy| {
            copy.len() == source.len() && copy.modified().is_ok_and(|time| time == modified)
        }) {
            replace_file(&installed, |new| {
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
                replace_file(&path, |new| fs::write(new, &text))?;
            }
        }
        // A new file is durable only once its folder, and each new folder above that, has been synced.
        let folders =
            [self.bin(), self.root.join("etc/hosts"), self.root.join("etc"), self.root.clone()];
        Ok(folders.iter().try_for_each(|folder| File::open(folder)?.sync_all())?)
    }
}

/// Quotes a path as one shell word.
fn quote(path: &Path) -> Vec<u8> {
    let pieces: Vec<_> = path.as_os_str().as_bytes().split(|byte| *byte == b'\'').collect();
    [&b"'"[..], &pieces.join(&b"'\\''"[..]), b"'"].concat()
}

pub(super) fn free_loopback_addresses() -> Result<Vec<Address>> {
    let count = PORTS_EACH * CONTROLLERS.len() as u16;
    let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok();
    // Ports are taken in blocks. This process binds the port after the controllers' ports until it
    // exits, so a cluster that is founded before the controllers listen takes another block.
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
