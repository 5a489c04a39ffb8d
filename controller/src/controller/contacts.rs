//! What each host's agent last said of itself in a probe. Agents probe every controller, so a new
//! leader knows this too.

use std::collections::BTreeMap;

use muster_proto::v1::Software;
use tokio::time::Instant;

/// By the name in the agent's certificate.
pub type HostContacts = BTreeMap<String, HostContact>;

#[derive(Clone)]
pub struct HostContact {
    pub heard: Instant,
    pub is_console: bool,
    /// An agent of release 0.1 sends neither of these.
    pub software: Option<Software>,
    pub certificate_expires_ms: Option<i64>,
}
