//! One host's key and certificate, and the connections that it makes and accepts with them.

use std::path::Path;
use std::time::Duration;

use tonic::transport::{
    self, Certificate, Channel, ClientTlsConfig, Endpoint, Server, ServerTlsConfig,
};

use super::identity::{CONTROLLER_NAME, agent_name};
use super::{Error, Identity, read};
use crate::{CONNECTION_WINDOW_BYTES, FRAME_BYTES};

pub(super) const CA_FILE: &str = "ca.pem";
pub(super) const CERTIFICATE_FILE: &str = "host.pem";
pub(super) const KEY_FILE: &str = "host.key";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A connection whose other end has vanished is dropped after one interval and one timeout.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Credentials {
    identity: Identity,
    ca: String,
    proof: transport::Identity,
    /// In DER, and in PEM.
    pub(super) certificate: Vec<u8>,
    pub(super) key: String,
}

impl Credentials {
    pub fn load(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(CERTIFICATE_FILE);
        let certificate = read(path.clone())?;
        let pem = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).ok();
        let der = pem.map(|(_, pem)| pem.contents).unwrap_or_default();
        let key = read(folder.join(KEY_FILE))?;
        Ok(Self {
            identity: Identity::from_der(&der).ok_or(Error::Nameless(path))?,
            ca: read(folder.join(CA_FILE))?,
            proof: transport::Identity::from_pem(certificate, &key),
            certificate: der,
            key,
        })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The CA's certificate, in PEM.
    pub fn ca(&self) -> &str {
        &self.ca
    }

    /// A channel to the controller at `HOST:PORT`. It connects when it is used, and again when it must.
    pub fn dial(&self, address: &str) -> Result<Channel, Error> {
        Ok(self.endpoint(CONTROLLER_NAME, address)?.connect_lazy())
    }

    /// As `dial`, to the agent of `node` and no other host.
    pub fn dial_agent(&self, node: &str, address: &str) -> Result<Channel, Error> {
        Ok(self.endpoint(&agent_name(node), address)?.max_frame_size(FRAME_BYTES).connect_lazy())
    }

    fn endpoint(&self, name: &str, address: &str) -> Result<Endpoint, Error> {
        let tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(&self.ca))
            .identity(self.proof.clone())
            .domain_name(name)
            .timeout(PING_TIMEOUT);
        Ok(Endpoint::from_shared(format!("https://{address}"))?
            .tls_config(tls)?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES))
    }

    /// A server that admits only hosts of this cluster.
    pub fn server(&self) -> Result<Server, Error> {
        let tls = ServerTlsConfig::new()
            .client_ca_root(Certificate::from_pem(&self.ca))
            .identity(self.proof.clone())
            .timeout(PING_TIMEOUT);
        Ok(Server::builder()
            .tls_config(tls)?
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_TIMEOUT)))
    }
}
