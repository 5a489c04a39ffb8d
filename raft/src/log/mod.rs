//! A running member of the replicated log: how it starts, takes proposals and reads, and stops.

mod applier;
mod failover;
mod members;
mod service;
mod status;

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use muster_proto::raft::{Member, PeerReply, PeerRequest, peer_request};
use openraft::async_runtime::watch::{WatchReceiver, WatchSender};
use openraft::errors::ClientWriteError;
use openraft::impls::OneshotResponder;
use openraft::{Config, ReadPolicy, SnapshotPolicy};
use tokio::time::Instant;

use self::applier::Applier;
pub use self::applier::StateMachine;
pub use self::service::service;
use self::status::Leadership;
pub use self::status::{MemberRole, MemberStatus};
use crate::peer::{self, Peers};
use crate::store::{CommitAcknowledger, LiveStore, OpenraftStorage, Raft};
use crate::watch::{Watched, Watcher};
use crate::{
    AttachmentPacks, Committed, Erasure, Error, LogReader, Network, NotLeader, Position,
    ProductionRuntime, ProposeError, Record, Runtime, Store, SyncStats, timing,
};

const ENTRIES_AT_ONCE: u64 = 1024;

pub type Entries = Box<dyn Iterator<Item = io::Result<Committed>> + Send>;

/// A handle to a running member. The member runs until [`shutdown`](Self::shutdown) or a fatal
/// error.
///
/// After [`start`](Self::start), pass peers' requests to [`answer`](Self::answer), and watch for
/// the lead with [`changed`](Self::changed) and [`status`](Self::status). A leader writes with
/// [`propose`](Self::propose), and calls [`confirm_lead`](Self::confirm_lead) before a read. Every
/// member outputs committed entries to its [`StateMachine`].
#[derive(Clone)]
pub struct Log<R: Runtime = ProductionRuntime> {
    replica: Arc<Replica<R>>,
    seen: Watcher<Leadership>,
}

struct Replica<R: Runtime> {
    me: Member,
    raft: Raft<R>,
    store: Arc<LiveStore>,
    peers: Peers,
    applied: Watched<Option<Position>>,
    /// This channel closes once the state machine has been dropped.
    applier: Watcher<()>,
    leadership: Watched<Leadership>,
    /// This lock is held during a change of members, which takes several entries.
    admitting: tokio::sync::Mutex<()>,
    /// When a leader last sent this member entries or a heartbeat, or else when this member
    /// started.
    followed: Mutex<Instant>,
}

impl<R: Runtime> Log<R> {
    /// Brings the machine up to the commit index on disk, and then joins the other members.
    ///
    /// The log's tasks run on the tokio runtime that this is called on. Keep other work off it, or
    /// a busy process will miss heartbeats.
    pub async fn start(
        store: Store,
        network: impl Network,
        machine: impl StateMachine,
    ) -> Result<Self, Error> {
        let me = store.me().clone();
        let store = LiveStore::start::<R>(store);
        let applier = Applier::new(store.clone(), machine);
        let joined =
            Self::join(me, store.clone(), Peers::new(network, store.clone()), applier).await;
        if let Err(error) = &joined {
            store.stop(error.clone());
            store.closed().await;
        }
        joined
    }

    async fn join(
        me: Member,
        store: Arc<LiveStore>,
        peers: Peers,
        applier: Applier<R>,
    ) -> Result<Self, Error> {
        let applier = applier.replay().await?;
        let storage = OpenraftStorage::<R>::new(store.clone());
        let acknowledger = CommitAcknowledger::<R>::new(&store);
        // openraft reads a few old entries, and would hide the cause if one of them is damaged.
        let cause = |error| store.progress.get().stopped.clone().unwrap_or(Error::internal(error));
        let raft = Raft::new(me.id, config()?, peers.clone(), storage, acknowledger)
            .await
            .map_err(cause)?;
        // Until openraft's core has run once, its metrics have no members and no term.
        raft.with_raft_state(|_| ()).await.map_err(Error::internal)?;

        let applied = applier.applied.clone();
        let applying = Watched::new(());
        let leadership = Watched::new(Leadership::default());
        let admitting = tokio::sync::Mutex::new(());
        let replica = Replica {
            me,
            raft,
            store,
            peers,
            applied,
            applier: applying.subscribe(),
            leadership,
            admitting,
            followed: Instant::now().into(),
        };
        let replica = Arc::new(replica);
        replica.publish_leadership();
        R::spawn(async move {
            applier.follow().await;
            drop(applying);
        });
        R::spawn(replica.clone().track_leadership());
        R::spawn(replica.clone().yield_while_full());
        R::spawn(replica.clone().stand_by());
        R::spawn(replica.store.clone().check_sealed_segments::<R>());
        Ok(Self { seen: replica.leadership.subscribe(), replica })
    }

    /// Queues a record behind those proposed before it. The returned future resolves once the
    /// record is committed and applied here, and need not be awaited before the next proposal.
    /// Queueing waits only while the disk is 64 MiB behind.
    pub async fn propose(
        &self,
        record: Record,
    ) -> impl Future<Output = Result<Position, ProposeError>> + Send + 'static + use<R> {
        let replica = self.replica.clone();
        replica.store.wait_for_backlog().await;
        let (responder, response) = OneshotResponder::new_pair();
        let queued = match replica.may_propose(&record) {
            Ok(term) => match replica.raft.client_write_ff(record.into(), Some(responder)).await {
                Ok(()) => Ok(term),
                Err(_) => Err(ProposeError::NotLeader),
            },
            Err(refusal) => Err(refusal),
        };
        async move {
            let index = match replica.while_leading(queued?, response).await {
                Ok(Ok(Ok(written))) => written.log_id.index,
                Ok(Ok(Err(ClientWriteError::ForwardToLeader(_)))) => {
                    return Err(ProposeError::NotLeader);
                }
                _ => return Err(ProposeError::Lost),
            };
            tokio::select! {
                biased;
                () = replica.has_applied(index) => {}
                _ = replica.store.stopped() => return Err(ProposeError::Lost),
            }
            replica.store.position::<R>(index).await.ok().flatten().ok_or(ProposeError::Lost)
        }
    }

    /// Asks a quorum whether this member still leads, and waits until it has applied all that was
    /// committed by then. A read of the machine after this is linearizable.
    pub async fn confirm_lead(&self) -> Result<(), NotLeader> {
        let replica = &self.replica;
        let confirm = async {
            let (read, _) =
                replica.raft.get_read_log_id(ReadPolicy::ReadIndex).await.or(Err(NotLeader))?;
            replica.has_applied(read.index()).await;
            Ok(())
        };
        replica.while_leading(replica.leading_term()?, confirm).await?
    }

    pub fn status(&self) -> MemberStatus {
        self.replica.status()
    }

    pub fn syncs(&self) -> SyncStats {
        self.replica.store.syncs()
    }

    /// Waits for a change of role, term, leader, members, `quorum`, `disk_full` or `applied_term`
    /// that this handle has not yet been woken for. Safe to cancel.
    pub async fn changed(&mut self) {
        self.seen.changed().await.expect("this handle keeps the sender alive");
    }

    /// The committed entries in a range, as far as this member has them. Iterating blocks.
    pub fn entries(&self, mut wanted: Range<u64>) -> Entries {
        let store = self.replica.store.clone();
        wanted.end = wanted.end.min(store.committed.get().map_or(0, |index| index + 1));
        let batches = std::iter::from_fn(move || {
            // Read in small batches, because entries in memory are copied and a caller may want
            // only the first few.
            let some = wanted.start..wanted.end.min(wanted.start.saturating_add(ENTRIES_AT_ONCE));
            let batch: Vec<_> = match store.read_here(some) {
                Ok(entries) => entries.into_iter().map(|entry| Ok(entry.into())).collect(),
                Err(error) => vec![Err(error.into())],
            };
            wanted.start =
                if batch.first()?.is_ok() { wanted.start + batch.len() as u64 } else { wanted.end };
            Some(batch)
        });
        Box::new(batches.flatten())
    }

    /// Opens this member's files for reading, once the entry at `index` is applied and the files
    /// record its commit.
    pub async fn files(&self, index: u64) -> Result<(LogReader, AttachmentPacks), Error> {
        self.replica.has_applied(index).await;
        self.replica.store.files::<R>(index).await
    }

    /// Removes attachments from this member's disk and memory. A member that later copies those
    /// entries from here gets only the attachments' names.
    pub async fn erase(&self, erasure: Erasure) -> Result<(), Error> {
        self.replica.store.erase::<R>(erasure).await
    }

    /// An attachment of the entry at `index`, or `None` if it was erased. Fails with `NotFound` if that
    /// entry names no such attachment. This blocks.
    pub fn attachment(&self, index: u64, name: &[u8; 32]) -> io::Result<Option<Bytes>> {
        let found = self.replica.store.attachment(index, *name)?;
        found.ok_or_else(|| {
            io::Error::new(io::ErrorKind::NotFound, format!("entry {index} has no such attachment"))
        })
    }

    /// Answers a request that a [`Network`] brought from another member.
    pub async fn answer(&self, request: PeerRequest) -> PeerReply {
        if matches!(request.kind, Some(peer_request::Kind::Append(_))) {
            *self.replica.followed.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
        }
        peer::answer(&self.replica.raft, &self.replica.store, &self.replica.peers, request).await
    }

    /// The time since another member last sent this member entries or a heartbeat.
    pub fn unled_for(&self) -> Duration {
        self.replica.followed.lock().unwrap_or_else(PoisonError::into_inner).elapsed()
    }

    /// Waits until this replica has stopped, and says why.
    pub async fn stopped(&self) -> Error {
        self.replica.store.stopped().await
    }

    /// Records the commit index, drops the state machine and unlocks the disk. A leader should
    /// [hand over](Self::hand_over) first.
    pub async fn shutdown(&self) {
        self.replica.halt_raft().await;
        self.replica.store.stop(Error::ShutDown);
        self.replica.store.closed().await;
        self.replica.applier.clone().changed().await.ok();
    }
}

impl<R: Runtime> Replica<R> {
    /// Checks that the record may be proposed now, and returns the leader's term.
    fn may_propose(&self, record: &Record) -> Result<u64, ProposeError> {
        if record.is_too_large() {
            return Err(ProposeError::TooLarge);
        }
        if self.store.is_full() {
            return Err(ProposeError::DiskFull);
        }
        let term = self.leading_term().or(Err(ProposeError::NotLeader))?;
        if !self.is_quorum(|id| !self.peers.is_full(id)) {
            return Err(ProposeError::DiskFull);
        }
        Ok(term)
    }

    fn leading_term(&self) -> Result<u64, NotLeader> {
        self.leadership.get().leading_term().ok_or(NotLeader)
    }

    /// Awaits `work`, but gives up once the lead is lost, because the work might then never end.
    async fn while_leading<T>(
        &self,
        term: u64,
        work: impl Future<Output = T>,
    ) -> Result<T, NotLeader> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = self.leadership.until(|leadership| leadership.leading_term() != Some(term)) => Err(NotLeader),
        }
    }

    async fn has_applied(&self, index: u64) {
        self.applied.until(|applied| applied.is_some_and(|applied| applied.index >= index)).await;
    }

    async fn halt_raft(&self) {
        if let Err(cause) = self.raft.shutdown().await {
            self.store.stop(Error::internal(cause));
        }
    }
}

fn config() -> Result<Arc<Config>, Error> {
    let millis = |duration: Duration| duration.as_millis() as u64;
    let config = Config {
        cluster_name: "muster".into(),
        heartbeat_interval: millis(timing::HEARTBEAT),
        election_timeout_min: millis(timing::ELECTION_MIN),
        election_timeout_max: millis(timing::ELECTION_MAX),
        backoff: Some(timing::BACKOFF.into()),
        enable_pre_vote: Some(true),
        // A restarted leader may have sent entries that it never synced, so it must not go on in
        // the same term.
        enable_leader_restore: Some(false),
        // A follower cuts a damaged last frame as if it were torn. The leader must then send those
        // entries again, and would panic without this setting.
        allow_log_reversion: Some(true),
        snapshot_policy: SnapshotPolicy::Never,
        // This count is so high that the store's limit in bytes applies first.
        max_payload_entries: 16 << 10,
        ..Config::default()
    };
    config.validate().map(Arc::new).map_err(Error::internal)
}
