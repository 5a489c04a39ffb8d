//! Mutual TLS between hosts, under a CA of the cluster's own. A certificate names a host and a role.

mod accepted;
mod authority;
mod credentials;
mod dial;
mod folder;
mod gate;
mod identity;
mod key;
mod names;
mod signature;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use authority::Authority;
pub use credentials::Credentials;
pub use dial::{DialFailure, dial_as_guest};
pub use folder::TlsFolder;
pub use gate::AnonymousPeers;
pub use identity::{Identity, Role};
pub use key::{PrivateKey, PublicKey};
pub use signature::Signature;
use tokio_rustls::rustls;

/// A connection whose other end has vanished is dropped after one interval and one timeout.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// The same for the connections that every node keeps. Thousands of quick pings would load a controller,
/// and a busy one would lose all those connections and then face their handshakes.
const CROWDED_PING_INTERVAL: Duration = Duration::from_mins(1);
const CROWDED_PING_TIMEOUT: Duration = Duration::from_secs(30);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const HTTP2: &[u8] = b"h2";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: std::io::Error },
    #[error("cannot make a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    #[error("cannot use a certificate: {0}")]
    Tls(#[from] rustls::Error),
    #[error("cannot set up a connection: {0}")]
    Transport(#[from] tonic::transport::Error),
}

/// Converts a certificate from PEM to DER.
pub fn to_der(certificate: &str) -> Option<Vec<u8>> {
    Some(pem::parse(certificate).ok()?.into_contents())
}

/// Converts a certificate from DER to PEM.
pub fn to_pem(certificate: &[u8]) -> String {
    let lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate), lines)
}

// The `ring` provider is deprecated for having no post-quantum key exchange. The provider that has
// such an exchange needs cmake.
#[allow(deprecated)]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    use rustls::crypto::ring::{default_provider, kx_group};
    // The default prefers P-384, which then takes most of a handshake's time. Every key here is
    // P-256, so it would add no strength.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    Arc::new(rustls::crypto::CryptoProvider { kx_groups, ..default_provider() })
}
