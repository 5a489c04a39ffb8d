//! Mutual TLS between hosts, under a CA of the cluster's own. A certificate names a host and a role.

mod authority;
mod credentials;
mod identity;
mod signature;

pub use authority::Authority;
pub use credentials::Credentials;
pub use identity::{Identity, Role};
pub use signature::Signature;

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: std::io::Error },
    #[error("cannot make a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    #[error("{}: not a certificate that names a host and a role", .0.display())]
    Nameless(PathBuf),
    #[error("cannot set up a connection: {0}")]
    Transport(#[from] tonic::transport::Error),
}

fn read(path: PathBuf) -> Result<String, Error> {
    std::fs::read_to_string(&path).map_err(|cause| Error::File { path, cause })
}
