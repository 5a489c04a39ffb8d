//! One HTTP POST to a server outside the cluster.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper::{Request, StatusCode, Uri, header};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::select;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

const ANSWER_BYTES: usize = 16 << 10;

/// Trusts the host's certificate authorities, or those in `SSL_CERT_FILE`.
static TLS: LazyLock<TlsConnector> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let builder = ClientConfig::builder_with_provider(muster_proto::tls::provider())
        .with_safe_default_protocol_versions()
        .expect("ring has the default versions");
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into()
});

/// Returns the answer's status and text. A redirection is not followed.
pub async fn post(url: &str, body: String) -> Result<(StatusCode, String)> {
    let url: Uri = url.parse()?;
    let authority = url.authority().context("the URL has no host")?;
    let host = authority.host().trim_matches(['[', ']']);
    let request = Request::post(url.path())
        .header(header::HOST, authority.as_str())
        .body(Full::from(body))?;
    let connect = |usual_port| TcpStream::connect((host, url.port_u16().unwrap_or(usual_port)));
    if url.scheme_str() == Some("https") {
        let stream = connect(443).await?;
        exchange(TLS.connect(host.to_owned().try_into()?, stream).await?, request).await
    } else {
        exchange(connect(80).await?, request).await
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Full<Bytes>>,
) -> Result<(StatusCode, String)> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let answer = async {
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, ANSWER_BYTES).collect().await.map_err(|it| anyhow!(it))?;
        Ok((head.status, String::from_utf8_lossy(&body.to_bytes()).into_owned()))
    };
    select! {
        answer = answer => answer,
        Err(cause) = connection => Err(cause.into()),
    }
}
