//! The server end of a connection between hosts. Each call is checked against the table `CALLERS`
//! before its message is read, and a call that the table omits is denied.

use std::future::ready;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::Either;
use futures_util::{Stream, StreamExt};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{self, ServerConfig};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::Request;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tower::ServiceExt;

use super::accepted::{AcceptedConnection, ConnectedPeer};
use super::{
    CROWDED_PING_INTERVAL, CROWDED_PING_TIMEOUT, Credentials, Error, HANDSHAKE_TIMEOUT, HTTP2,
    Identity, PING_INTERVAL, PING_TIMEOUT, Role, provider,
};

const CONTROLLERS: &[Role] = &[Role::Controller];
const AGENTS: &[Role] = &[Role::Console, Role::Agent];

const CALLERS: &[(&str, &[Role])] = &[
    ("/muster.raft.Peer/Call", CONTROLLERS),
    ("/muster.v1.Controller/Attend", AGENTS),
    ("/muster.v1.Controller/Execute", AGENTS),
    ("/muster.v1.Controller/Probe", &Role::ALL),
    ("/muster.v1.Controller/Read", AGENTS),
    ("/muster.v1.Controller/Rejoin", CONTROLLERS),
    ("/muster.v1.Controller/Renew", AGENTS),
    ("/muster.v1.Controller/Verify", AGENTS),
    ("/muster.v1.Steps/Attach", AGENTS),
    ("/muster.v1.Steps/Deliver", AGENTS),
    ("/muster.v1.Steps/Measure", AGENTS),
    ("/muster.v1.Trust/CheckStepCaller", AGENTS),
    ("/muster.v1.Witness/Ask", AGENTS),
];
/// The one call for hosts without a certificate.
const FOR_GUESTS: &str = "/muster.v1.Door/Join";

const HANDSHAKES_AT_ONCE: usize = 4096;
/// The pause after a failed `accept`, which fails at once while file descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Whether a host without a certificate may connect at all.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AnonymousPeers {
    Admitted,
    Refused,
}

impl Credentials {
    /// Serves `routes` over TLS. Each request carries its caller's [`Identity`] or, if the caller
    /// has no certificate, its address.
    pub async fn serve(
        self,
        server: Server,
        listener: TcpIncoming,
        guests: AnonymousPeers,
        routes: Routes,
    ) -> Result<(), Error> {
        let connections = handshakes(self.acceptor(guests)?, listener);
        let routes = routes.prepare();
        let gate = tower::service_fn(move |mut request| match self.admit(&mut request) {
            Ok(()) => Either::Left(routes.clone().oneshot(request)),
            Err(status) => Either::Right(ready(Ok(status.into_http()))),
        });
        // Every host of the cluster is connected to the port that admits guests, so that port pings
        // less often, and is slow to drop them.
        let (interval, timeout) = match guests {
            AnonymousPeers::Admitted => (CROWDED_PING_INTERVAL, CROWDED_PING_TIMEOUT),
            AnonymousPeers::Refused => (PING_INTERVAL, PING_TIMEOUT),
        };
        let server =
            server.http2_keepalive_interval(Some(interval)).http2_keepalive_timeout(Some(timeout));
        Ok(server.serve_with_incoming(gate, connections).await?)
    }

    fn acceptor(&self, guests: AnonymousPeers) -> Result<TlsAcceptor, Error> {
        let mut verifier =
            WebPkiClientVerifier::builder_with_provider(self.0.roots.clone(), provider());
        if guests == AnonymousPeers::Admitted {
            verifier = verifier.allow_unauthenticated();
        }
        let verifier =
            verifier.build().map_err(|error| rustls::Error::General(error.to_string()))?;
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(self.0.clone());
        config.alpn_protocols = vec![HTTP2.into()];
        // A resumed session would not have its certificate's expiry checked.
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }

    fn admit(&self, request: &mut Request<Body>) -> Result<(), Status> {
        let path = request.uri().path();
        let peer = request.extensions().get::<Arc<ConnectedPeer>>();
        let caller = peer.and_then(|peer| peer.identity.clone());
        if let Some(guest) = peer.filter(|_| caller.is_none() && path == FOR_GUESTS) {
            let addresses = guest.addresses.clone();
            request.extensions_mut().insert(addresses);
            return Ok(());
        }
        let is_listed = |caller: &Identity| {
            CALLERS.iter().any(|(call, roles)| *call == path && roles.contains(&caller.role))
        };
        let caller = caller.filter(is_listed);
        let caller = caller.ok_or_else(|| Status::permission_denied("not for this host's role"))?;
        if self.revocations().through_ms.get(&caller.host) >= Some(&caller.admitted_ms) {
            let cause = format!("the certificate of {} has been revoked", caller.host);
            return Err(Status::unauthenticated(cause));
        }
        request.extensions_mut().insert(caller);
        Ok(())
    }
}

/// Runs each TLS handshake in a task of its own, so that a slow handshake delays no other.
fn handshakes(
    acceptor: TlsAcceptor,
    listener: TcpIncoming,
) -> impl Stream<Item = io::Result<AcceptedConnection>> {
    let accepted = listener.with_nodelay(Some(true)).filter_map(async |stream| {
        if stream.is_err() {
            sleep(ACCEPT_PAUSE).await;
        }
        stream.ok()
    });
    accepted
        .map(move |stream| tokio::spawn(timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream))))
        .buffer_unordered(HANDSHAKES_AT_ONCE)
        .filter_map(|done| {
            ready(done.ok().and_then(|done| done.ok()?.ok()).map(AcceptedConnection).map(Ok))
        })
}
