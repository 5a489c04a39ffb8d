//! The client end of a connection between hosts. A channel connects on first use, and reconnects
//! when needed.

use std::error::Error as _;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::{Resumption, WantsClientCert};
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{ClientConfig, ConfigBuilder, RootCertStore};
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

use super::credentials::roots;
use super::identity::{CONTROLLER_NAME, agent_name};
use super::{
    CROWDED_PING_INTERVAL, CROWDED_PING_TIMEOUT, Credentials, Error, HANDSHAKE_TIMEOUT, HTTP2,
    PING_INTERVAL, PING_TIMEOUT, names, provider,
};
use crate::{CONNECTION_WINDOW_BYTES, FRAME_BYTES};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The kernel breaks a connection on which data goes unacknowledged for this long. TCP would otherwise
/// back off for minutes, and be slow to notice that the network has healed.
const UNACKNOWLEDGED_LIMIT: Duration = Duration::from_secs(7);

impl Credentials {
    /// Makes a channel to the controller at `HOST:PORT`.
    pub fn dial(&self, address: &str) -> Result<Channel, Error> {
        Ok(channel(endpoint(), self.client()?, CONTROLLER_NAME.into(), address))
    }

    /// As [`dial`](Self::dial), for a connection that every node keeps.
    pub fn dial_with_slow_pings(&self, address: &str) -> Result<Channel, Error> {
        let endpoint = endpoint()
            .http2_keep_alive_interval(CROWDED_PING_INTERVAL)
            .keep_alive_timeout(CROWDED_PING_TIMEOUT);
        Ok(channel(endpoint, self.client()?, CONTROLLER_NAME.into(), address))
    }

    /// Makes a channel that accepts only the agent of `node` as its server.
    pub fn dial_agent(&self, node: &str, address: &str) -> Result<Channel, Error> {
        let endpoint = endpoint().max_frame_size(FRAME_BYTES);
        Ok(channel(endpoint, self.client()?, agent_name(node), address))
    }

    fn client(&self) -> Result<ClientConfig, Error> {
        Ok(trusting(self.0.roots.clone())?.with_client_cert_resolver(self.0.clone()))
    }
}

/// Makes a channel to a controller from a host that has no certificate yet. `ca` is the CA's
/// certificate, in DER.
pub fn dial_as_guest(ca: &[u8], address: &str) -> Result<Channel, Error> {
    let client = trusting(roots(ca.into())?)?.with_no_client_auth();
    Ok(channel(endpoint(), client, CONTROLLER_NAME.into(), address))
}

/// Why a call did not reach its server.
#[derive(Clone, Debug)]
pub struct DialFailure {
    pub cause: String,
    /// Whether one end refused the other's certificate.
    pub is_of_certificates: bool,
}

impl DialFailure {
    pub fn of(status: &Status) -> Self {
        let innermost = std::iter::successors(status.source(), |&error| error.source()).last();
        let cause = innermost.map_or_else(|| status.message().to_owned(), ToString::to_string);
        // h2 keeps only the text of an I/O error, so rustls's errors are known by their words.
        let words = ["invalid peer certificate", "received fatal alert"];
        Self { is_of_certificates: words.iter().any(|words| cause.contains(words)), cause }
    }
}

fn trusting(
    roots: Arc<RootCertStore>,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, Error> {
    let builder = ClientConfig::builder_with_provider(provider());
    Ok(builder.with_protocol_versions(&[&TLS13])?.with_root_certificates(roots))
}

/// The `http` scheme keeps tonic from adding its own TLS, which could not change certificates.
fn endpoint() -> Endpoint {
    Endpoint::from_static("http://muster")
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
}

fn channel(endpoint: Endpoint, mut client: ClientConfig, name: String, address: &str) -> Channel {
    client.alpn_protocols = vec![HTTP2.into()];
    client.resumption = Resumption::disabled();
    let connector = TlsConnector::from(Arc::new(client));
    let address = address.to_owned();
    endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
        // Connect in a task, so that connecting goes on when a call with a short deadline gives up.
        let connecting = tokio::spawn(connect(connector.clone(), name.clone(), address.clone()));
        async move { connecting.await?.map(TokioIo::new) }
    }))
}

async fn connect(
    connector: TlsConnector,
    name: String,
    address: String,
) -> io::Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(name).map_err(io::Error::other)?;
    let addresses = names::resolve(&address).await?;
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(&addresses[..])).await??;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_user_timeout(Some(UNACKNOWLEDGED_LIMIT))?;
    timeout(HANDSHAKE_TIMEOUT, connector.connect(name, stream)).await?
}
