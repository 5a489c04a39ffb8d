//! Listens for the HTTP servers that other hosts call, and sets up each connection with or without TLS.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::http::Request;
use axum::response::Response;
use clap::Args;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use muster_client::console::Exit;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::gate::{AddressGate, AdmittedConnection};

/// The time for a TLS handshake, and then for each request's headers. An idle connection ends after it.
const HEADER_TIME: Duration = Duration::from_secs(20);
const HEADER_BYTES: usize = 64 << 10;
/// The pause after a failure to accept, such as a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct TlsArgs {
    /// The server's certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

pub trait HttpService: Clone + Send + Sync + 'static {
    fn answer(
        &self,
        request: Request<Incoming>,
        connection: &AdmittedConnection,
    ) -> impl Future<Output = Response> + Send;
}

pub struct HttpListener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl TlsArgs {
    pub fn is_given(&self) -> bool {
        self.tls_cert.is_some()
    }
}

impl HttpListener {
    pub async fn bind(address: SocketAddr, tls: TlsArgs) -> Result<Self, Exit> {
        let files = tls.tls_cert.zip(tls.tls_key);
        let tls = files.map(|(chain, key)| acceptor(&chain, &key)).transpose()?;
        let unbound = |cause| Exit::error(format!("cannot listen on {address}: {cause}"));
        Ok(Self { socket: TcpListener::bind(address).await.map_err(unbound)?, tls })
    }

    pub fn url(&self) -> Result<String, Exit> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        Ok(format!("{scheme}://{}", self.socket.local_addr()?))
    }

    pub async fn serve(self, service: impl HttpService) -> ! {
        let mut gate = AddressGate::default();
        loop {
            let Ok((stream, peer)) = self.socket.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let Some(admitted) = gate.admit(peer) else { continue };
            let _ = stream.set_nodelay(true);
            let tls = self.tls.clone();
            let service = service.clone();
            tokio::spawn(async move {
                let Some(tls) = tls else { return converse(stream, admitted, service).await };
                if let Ok(Ok(stream)) = timeout(HEADER_TIME, tls.accept(stream)).await {
                    converse(stream, admitted, service).await
                }
            });
        }
    }
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor, Exit> {
    let unreadable =
        |path: &Path, cause| Exit::error(format!("cannot read {}: {cause}", path.display()));
    let certificates = CertificateDer::pem_file_iter(chain)
        .and_then(Iterator::collect)
        .map_err(|cause| unreadable(chain, cause))?;
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| unreadable(key, cause))?;
    let config = ServerConfig::builder_with_provider(muster_proto::tls::provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(certificates, secret))
        .map_err(|cause| {
            Exit::error(format!("cannot use {} with {}: {cause}", chain.display(), key.display()))
        })?;
    Ok(Arc::new(config).into())
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    admitted: AdmittedConnection,
    service: impl HttpService,
) {
    let answer = service_fn(|request| async {
        Ok::<_, Infallible>(service.answer(request, &admitted).await)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME).max_buf_size(HEADER_BYTES);
    // A connection that breaks concerns only its client.
    let _ = builder.serve_connection(TokioIo::new(stream), answer).await;
}
