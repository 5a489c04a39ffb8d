//! A connection that a server has accepted. The peer's certificate is parsed once, for all its calls.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;
use tonic::transport::server::{Connected, TcpConnectInfo};
use x509_parser::nom::Parser;
use x509_parser::prelude::X509CertificateParser;

use super::Identity;

pub(super) struct AcceptedConnection(pub TlsStream<TcpStream>);

/// tonic puts this into the extensions of each request.
pub(super) struct ConnectedPeer {
    /// `None` for a host without a certificate.
    pub identity: Option<Identity>,
    pub addresses: TcpConnectInfo,
}

impl Connected for AcceptedConnection {
    type ConnectInfo = Arc<ConnectedPeer>;

    fn connect_info(&self) -> Arc<ConnectedPeer> {
        let (socket, session) = self.0.get_ref();
        let identity = session.peer_certificates().and_then(|chain| {
            let mut parser = X509CertificateParser::new().with_deep_parse_extensions(false);
            Identity::of(&parser.parse(chain.first()?).ok()?.1)
        });
        Arc::new(ConnectedPeer { identity, addresses: socket.connect_info() })
    }
}

impl AsyncRead for AcceptedConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for AcceptedConnection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
