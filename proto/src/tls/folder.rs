//! The files that hold a daemon's key, its certificates, the controllers' addresses and the
//! revocations. Only their owner can read them.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use prost::Message;

use super::{Error, PrivateKey};
use crate::Address;
use crate::v1::Revocations;

pub(super) const CA: &str = "ca.pem";
pub(super) const CA_KEY: &str = "ca.key";
/// The certificate and its key, in one file so that they are replaced together.
pub(super) const HOST: &str = "host.pem";
const ALIAS: &str = "alias";
const CONTROLLERS: &str = "controllers";
const REVOCATIONS: &str = "revocations";

#[derive(Clone, Debug)]
pub struct TlsFolder(PathBuf);

impl TlsFolder {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn has_certificate(&self) -> bool {
        self.0.join(HOST).exists()
    }

    /// The CA's certificate, in PEM.
    pub fn ca(&self) -> Result<String, Error> {
        self.text(CA)
    }

    /// Stores the CA's certificate and the host's certificate and key. Both certificates are in
    /// PEM.
    pub fn install(&self, ca: &str, certificate: &str, key: &PrivateKey) -> Result<(), Error> {
        self.write(CA, ca)?;
        self.write(HOST, certificate.to_owned() + &key.pem())
    }

    /// The `NodeHostname` by which the host joined, if its certificate bears its node's name.
    pub fn alias(&self) -> Option<String> {
        self.text(ALIAS).ok()
    }

    pub fn keep_alias(&self, name: &str) -> Result<(), Error> {
        self.write(ALIAS, name)
    }

    /// Reads the controllers' addresses. The file has one `NAME=HOST:PORT` a line, and an
    /// administrator may have to edit it.
    pub fn controllers(&self) -> Result<Vec<Address>, Error> {
        let text = self.text(CONTROLLERS)?;
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let read = |line: &str| {
            line.parse().map_err(|cause| self.unsound(CONTROLLERS, format!("{line:?}: {cause}")))
        };
        lines.filter(|line| !line.is_empty()).map(read).collect()
    }

    pub fn keep_controllers(&self, all: &[Address]) -> Result<(), Error> {
        self.write(CONTROLLERS, String::from_iter(all.iter().map(|it| format!("{it}\n"))))
    }

    /// An unreadable file counts as empty, because the leader sends the revocations again.
    pub(super) fn revocations(&self) -> Revocations {
        let bytes = fs::read(self.0.join(REVOCATIONS)).unwrap_or_default();
        Revocations::decode(&bytes[..]).unwrap_or_default()
    }

    pub fn keep_revocations(&self, revocations: &Revocations) -> Result<(), Error> {
        self.write(REVOCATIONS, revocations.encode_to_vec())
    }

    pub(super) fn text(&self, name: &str) -> Result<String, Error> {
        let path = self.0.join(name);
        fs::read_to_string(&path).map_err(|cause| Error::File { path, cause })
    }

    pub(super) fn unsound(&self, name: &str, cause: impl ToString) -> Error {
        Error::File { path: self.0.join(name), cause: io::Error::other(cause.to_string()) }
    }

    /// Replaces a file atomically. Readers see the old contents or the new, even after a power cut.
    pub(super) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<(), Error> {
        let path = self.0.join(name);
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            let draft = path.with_added_extension("new");
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(bytes.as_ref())?;
            file.sync_all()?;
            fs::rename(draft, &path)?;
            File::open(&self.0)?.sync_all()
        };
        write().map_err(|cause| Error::File { path, cause })
    }
}
