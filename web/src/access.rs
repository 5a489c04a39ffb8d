//! Access control. The random token is a part of every path. It is not a cookie, because a browser would
//! also send a cookie to any other user's server on this host.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use muster_client::console::Exit;

/// The accepted values of the `Host` header. Any port is accepted, since a tunnel may change it. Any
/// other name may belong to a foreign site that has rebound its name to loopback.
const HOSTS: [&str; 3] = ["127.0.0.1", "localhost", "[::1]"];

const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

/// Admits only the requests whose path begins with this process's random token.
pub struct TokenGuard {
    token: String,
}

impl TokenGuard {
    pub fn new() -> Result<Self, Exit> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(Exit::error)?;
        Ok(Self { token: hex::encode(bytes) })
    }

    pub fn root(&self) -> String {
        format!("/{}/", self.token)
    }

    fn refusal(&self, request: &Request) -> Option<&'static str> {
        let host = request
            .headers()
            .get(header::HOST)
            .and_then(|it| Authority::try_from(it.as_bytes()).ok());
        if !host.is_some_and(|host| HOSTS.contains(&host.host())) {
            return Some("This answers only to 127.0.0.1 and localhost.\n");
        }
        // The tokens are hashed because `blake3::Hash` compares in constant time.
        let given = request.uri().path().split('/').nth(1).unwrap_or_default();
        (blake3::hash(given.as_bytes()) != blake3::hash(self.token.as_bytes()))
            .then_some("Use the whole address that `muster web` printed.\n")
    }
}

pub async fn guard(
    State(token_guard): State<Arc<TokenGuard>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match token_guard.refusal(&request) {
        Some(refusal) => (StatusCode::FORBIDDEN, refusal).into_response(),
        None => next.run(request).await,
    };
    response
        .headers_mut()
        .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
