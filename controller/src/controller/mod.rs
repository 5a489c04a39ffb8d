//! The [`Controller`] and the state that its commands, reads and upkeep share.

pub mod activity;
mod attachments;
pub mod contacts;
pub mod event_cache;
mod known_users;
mod lua_processes;
pub mod moment_cache;
pub mod peers;
pub mod shared_tree;
mod status;
pub mod undo_cache;
pub mod wakeups;
pub mod watchers;

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use muster_core::policy::retention::AttachmentRetention;
use muster_proto::v1::{Founded, Refusal, Reply};
use muster_raft::Log;
use muster_slurm::units::{Time, Uid};
use tokio::sync::{Semaphore, SetOnce, oneshot};
use tokio::time::Instant;

use self::activity::LeaderActivity;
use self::event_cache::EventCache;
use self::lua_processes::LuaProcesses;
use self::moment_cache::MomentCache;
use self::peers::PeerStatuses;
use self::shared_tree::SharedTree;
use self::wakeups::JobWakeups;
use self::watchers::JobWatchers;
use crate::error::{ControllerError, RequestError, Unavailable};
use crate::leader::handle::{LeaderHandle, LeaderRequest};
use crate::limiter::per_user::PerUserLimiter;
use crate::limiter::read_pool::ReadPool;
use crate::lock::lock;
use crate::platform::Platform;
use crate::replica::Replica;
use crate::tree::EventTree;

/// How many of one user's commands, reads and history look-ups are served at once.
const COMMANDS_AT_ONCE: usize = 256;
const READS_AT_ONCE: usize = 1;
const RECALLS_AT_ONCE: usize = 2;

/// The memory that one user's large commands may take together once decoded. A command that is
/// larger still runs alone.
pub const LARGE_COMMAND_BYTES: usize = 32 << 20;

/// How many submit filters run at once, in all and for one user.
const FILTERS_AT_ONCE: usize = 16;
const FILTERS_PER_USER: usize = 4;

/// How many payloads are read at once. Thousands of jobs may start together, and a thread for each
/// would starve the leader's loop.
const PAYLOADS_AT_ONCE: usize = 8;

/// One controller, without its process and its network protocol.
///
/// Its inputs are commands ([`execute`](Self::execute)), queries ([`read`](Self::read)), agents'
/// reports ([`attend`](Self::attend)) and the committed log, which reaches it through its
/// [`Replica`]. Its outputs are replies, answers, orders, and batches proposed to the log.
///
/// Call [`new`](Self::new), then keep [`run`](Self::run) going while the other methods are called.
/// Commands, queries and sessions fail with [`Unavailable`] unless this controller leads.
pub struct Controller<P: Platform> {
    pub(crate) platform: P,
    pub(crate) log: Log<P::Runtime>,
    pub(crate) replica: Replica,
    pub(crate) tree: SharedTree,
    /// The founding event that this controller would record if it led an empty log.
    pub(crate) founded: Founded,
    /// Set while the leader's loop runs on this controller.
    pub(crate) leader: Mutex<Option<LeaderHandle>>,
    pub(crate) peers: Mutex<PeerStatuses>,
    pub(crate) watchers: Mutex<JobWatchers>,
    pub(crate) contacts: Mutex<contacts::HostContacts>,
    pub(crate) known_users: Mutex<known_users::KnownUsers>,
    /// When the leader's loop last counted the silence of nodes, or else when the controller
    /// started.
    pub(crate) counted: Mutex<Instant>,
    pub(crate) failure: SetOnce<ControllerError>,
    pub(crate) filter_users: PerUserLimiter,
    pub(crate) filter_turns: Semaphore,
    pub(crate) lua: LuaProcesses,
    payload_turns: Semaphore,
    pub(crate) event_cache: Arc<Mutex<EventCache>>,
    /// Held while the controller verifies its own files.
    pub(crate) verifying: tokio::sync::Mutex<()>,
    /// One more than the last `history_revision` at which no erasure was left to do.
    pub(crate) shredded: AtomicU64,
    /// Under this retention, every attachment last used before this time has been dealt with.
    pub(crate) swept: Mutex<Option<(AttachmentRetention, Time)>>,
    pub(crate) moment_cache: MomentCache,
    pub(crate) undo_cache: undo_cache::UndoCache,
    pub(crate) activity: LeaderActivity,
    /// The last few commands that made the leader's loop panic. They are refused when they come
    /// again.
    pub(crate) failed_requests: Mutex<VecDeque<(Uid, Bytes)>>,
    pub(crate) wakeups: JobWakeups,
    pub(crate) pool: Arc<ReadPool>,
    /// Limits large commands, by their decoded bytes.
    pub(crate) messages: PerUserLimiter,
    pub(crate) commands: PerUserLimiter,
    /// Limits commands' look-ups in the history.
    pub(crate) recalls: PerUserLimiter,
    pub(crate) reads: PerUserLimiter,
    /// Limits queries for events.
    pub(crate) followers: PerUserLimiter,
    /// Limits watches of jobs, and verifications.
    pub(crate) watches: PerUserLimiter,
    pub(crate) next_session: AtomicU64,
}

impl<P: Platform> Controller<P> {
    /// `log` must apply its entries to `replica`. Nothing is served until [`run`](Self::run) is
    /// called.
    pub fn new(
        platform: P,
        log: Log<P::Runtime>,
        replica: Replica,
        tree: EventTree,
        founded: Founded,
    ) -> Arc<Self> {
        let pool = ReadPool::new(platform.readers());
        Arc::new(Self {
            platform,
            log,
            replica,
            tree: SharedTree::new(tree),
            founded,
            leader: Mutex::default(),
            peers: Mutex::default(),
            watchers: Mutex::default(),
            contacts: Mutex::default(),
            known_users: Mutex::default(),
            counted: Instant::now().into(),
            failure: SetOnce::new(),
            filter_users: PerUserLimiter::new(FILTERS_PER_USER),
            filter_turns: Semaphore::new(FILTERS_AT_ONCE),
            lua: LuaProcesses::default(),
            payload_turns: Semaphore::new(PAYLOADS_AT_ONCE),
            event_cache: Arc::default(),
            verifying: tokio::sync::Mutex::default(),
            shredded: AtomicU64::new(0),
            swept: Mutex::default(),
            moment_cache: MomentCache::default(),
            undo_cache: undo_cache::UndoCache::default(),
            commands: PerUserLimiter::new(COMMANDS_AT_ONCE),
            activity: LeaderActivity::default(),
            failed_requests: Mutex::default(),
            wakeups: JobWakeups::default(),
            messages: PerUserLimiter::new(LARGE_COMMAND_BYTES),
            recalls: PerUserLimiter::new(RECALLS_AT_ONCE),
            reads: PerUserLimiter::new(READS_AT_ONCE).pooled(&pool),
            followers: PerUserLimiter::new(READS_AT_ONCE).pooled(&pool),
            watches: PerUserLimiter::lasting(READS_AT_ONCE),
            pool,
            next_session: AtomicU64::new(0),
        })
    }

    pub fn log(&self) -> &Log<P::Runtime> {
        &self.log
    }

    /// Turns an error into the refusal for the caller, unless the caller should try another
    /// controller.
    pub(crate) fn refusal(&self, failure: RequestError) -> Result<Refusal, Unavailable> {
        match failure {
            RequestError::Refused(refusal) => Ok(refusal),
            RequestError::Storage(error) if error.kind() == io::ErrorKind::Interrupted => {
                Err(Unavailable)
            }
            RequestError::Storage(error) => Err(self.storage_failed(error)),
            RequestError::Unavailable => Err(Unavailable),
        }
    }

    /// Sends a request to the leader's loop, and waits until its round is committed.
    pub(crate) async fn ask_leader(
        &self,
        request: impl FnOnce(oneshot::Sender<Reply>) -> LeaderRequest,
    ) -> Result<(), Unavailable> {
        let (done, committed) = oneshot::channel();
        self.leader()?.requests.send(request(done)).await.or(Err(Unavailable))?;
        committed.await.map(drop).or(Err(Unavailable))
    }

    /// Stops the controller, since one that cannot read its own files must leave the work to the
    /// others. A full disk does not stop it.
    pub(crate) fn storage_failed(&self, error: io::Error) -> Unavailable {
        if !matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            let _ = self.failure.set(ControllerError::Storage(Arc::new(error)));
        }
        Unavailable
    }

    /// Returns the handle of the leader's loop, if that runs on this controller.
    pub(crate) fn leader(&self) -> Result<LeaderHandle, Unavailable> {
        lock(&self.leader).clone().ok_or(Unavailable)
    }
}
