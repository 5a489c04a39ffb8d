//! Where a client looks for its cluster by default, and the bounds on its retries.

use std::time::Duration;

pub const DEFAULT_CONF: &str = "/etc/muster/slurm.conf";
pub const DEFAULT_SOCKET: &str = "/run/muster/agent.sock";

/// How long a request is retried if `MUSTER_TIMEOUT` is not set.
pub const DEFAULT_RETRY_TIMEOUT: Duration = Duration::from_secs(30);
/// Retries must end within the five minutes for which the cluster is sure to remember a request id.
pub const MAX_RETRY_TIMEOUT_S: u64 = 240;
/// One try waits for the agent for the rest of the retry timeout, clamped to these two bounds.
pub const SHORTEST_TRY: Duration = Duration::from_secs(1);
pub const LONGEST_TRY: Duration = Duration::from_secs(15);
