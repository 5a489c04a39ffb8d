//! Every interval that the log runs on.
//!
//! A follower stands for election once it has heard nothing for the lease plus a random election
//! timeout: 450 to 600 ms, or four heartbeats at the least. A leader whose process has ended is
//! replaced sooner: see `log/failover.rs`.

use std::time::Duration;

pub const HEARTBEAT: Duration = Duration::from_millis(100);
/// How long the answer to a heartbeat may take, and so the longest round trip between members.
pub const HEARTBEAT_DEADLINE: Duration = Duration::from_millis(140);
/// How often a member reopens any closed connection to the other members.
pub const KEEP_OPEN: Duration = Duration::from_secs(1);
/// How long a member keeps a `Hold` request waiting. It is less than [`CALL`].
pub const HOLD: Duration = Duration::from_millis(1500);
/// How long the first follower waits to stand once the leader has gone, so that the others have
/// noticed too.
pub const NOTICE: Duration = Duration::from_millis(5);
/// How much later each further follower stands.
pub const STAGGER: Duration = Duration::from_millis(25);
pub const ELECTION_MIN: Duration = Duration::from_millis(150);
pub const ELECTION_MAX: Duration = Duration::from_millis(300);
/// How long after a heartbeat a follower refuses to elect another leader. openraft fixes this at
/// the longest election timeout.
pub const LEASE: Duration = ELECTION_MAX;
/// The pauses between attempts to replicate to a member that does not answer.
pub const BACKOFF: &str = "20ms 40ms ...200ms";
/// How long a peer may take over a call that waits for its disk.
pub const CALL: Duration = Duration::from_secs(2);
/// What each MiB of a request adds to [`CALL`].
pub const CALL_PER_MIB: Duration = Duration::from_secs(1);
/// How long the writer is idle before it spends a frame on the commit index alone.
pub const IDLE: Duration = Duration::from_millis(100);
/// How often a full disk is tried again.
pub const FULL_RETRY: Duration = Duration::from_millis(250);
/// How long a new member may make no progress before its admission fails.
pub const CATCH_UP_STALL: Duration = Duration::from_secs(30);
/// How long a dismissal waits for a change of members that is under way.
pub const CHANGE_TURN: Duration = Duration::from_secs(10);
/// How long a member that asks for pre-votes refuses them to a member of lower rank. This is less
/// than an election timeout, so a member that cannot be heard does not block the others for ever.
pub const INSIST: Duration = Duration::from_millis(100);
/// How long a member that has granted a pre-vote delays its own request for pre-votes.
pub const GIVE_WAY: Duration = Duration::from_millis(150);
/// The pause between two stretches of the background check of the log.
pub const CHECK_PAUSE: Duration = Duration::from_millis(50);
/// How long that check waits after an error that may pass, such as a shortage of descriptors.
pub const CHECK_RETRY: Duration = Duration::from_mins(1);
