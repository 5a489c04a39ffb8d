//! Adapts the store to openraft's traits for log storage and for a state machine.

use std::fmt::Debug;
use std::io;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use openraft::entry::RaftPayload;
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{LogState, RaftLogReader, RaftSnapshotBuilder, StoredMembership};

use super::LiveStore;
use crate::Runtime;
use crate::entry::{Entry, LogId, Vote};
use crate::runtime::OpenraftTypes;

/// openraft's handle to a member that runs on this store.
pub type Raft<R> = openraft::Raft<OpenraftTypes<R>, CommitAcknowledger<R>>;

#[derive(Clone)]
pub struct OpenraftStorage<R> {
    store: Arc<LiveStore>,
    runtime: PhantomData<R>,
}

impl<R: Runtime> OpenraftStorage<R> {
    pub fn new(store: Arc<LiveStore>) -> Self {
        Self { store, runtime: PhantomData }
    }

    /// The entries in a range, without their attachments' bytes, holding only a batch in memory at
    /// a time.
    fn stream(&self, wanted: Range<u64>) -> BoxStream<'static, io::Result<Entry>> {
        let batches =
            stream::try_unfold((self.store.clone(), wanted), |(store, wanted)| async move {
                let entries = store.read::<R>(wanted.clone()).await?;
                let rest = wanted.start + entries.len() as u64..wanted.end;
                io::Result::Ok((!entries.is_empty()).then_some((entries, (store, rest))))
            });
        batches
            .map_ok(|entries| stream::iter(entries.into_iter().map(|entry| Ok(entry.into()))))
            .try_flatten()
            .boxed()
    }
}

fn half_open(range: impl RangeBounds<u64>) -> Range<u64> {
    let start = match range.start_bound() {
        Bound::Included(&index) => index,
        Bound::Excluded(&index) => index + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&index) => index + 1,
        Bound::Excluded(&index) => index,
        Bound::Unbounded => u64::MAX,
    };
    start..end
}

fn never_compacted() -> io::Error {
    io::Error::new(
        io::ErrorKind::Unsupported,
        "the log is the history: it is never purged, and has no snapshots",
    )
}

impl<R: Runtime> RaftLogReader<OpenraftTypes<R>> for OpenraftStorage<R> {
    async fn try_get_log_entries<B>(&mut self, range: B) -> io::Result<Vec<Entry>>
    where
        B: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.stream(half_open(range)).try_collect().await
    }

    async fn entries_stream<B>(&mut self, range: B) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        B: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.stream(half_open(range))
    }

    /// Replication reads through this method, so only here do entries come with their attachments.
    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let entries = self.store.read_to_send::<R>(start..end).await?;
        Ok(entries.into_iter().map(Entry::from).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.store.state().vote)
    }
}

impl<R: Runtime> RaftLogStorage<OpenraftTypes<R>> for OpenraftStorage<R> {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<OpenraftTypes<R>>> {
        Ok(LogState { last_purged_log_id: None, last_log_id: self.store.state().outline.last() })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        Ok(self.store.save_vote(*vote).await?)
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        if let Some(id) = committed {
            self.store.commit(id.index);
        }
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        let state = self.store.state();
        Ok(state.committed.and_then(|index| state.outline.id(index)))
    }

    async fn append<I>(
        &mut self,
        entries: I,
        flushed: IOFlushed<OpenraftTypes<R>>,
    ) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry, IntoIter: Send> + Send,
    {
        self.store.change(|state| {
            for Entry { log_id, payload } in entries {
                if log_id.index != state.outline.length || !payload.has_its_attachments() {
                    return Err(io::Error::other(format!(
                        "entry {log_id} is out of order or incomplete"
                    )));
                }
                state.append(log_id.leader_id.term, payload);
            }
            state.when_synced(move || flushed.io_completed(Ok(())));
            Ok(())
        })
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.map_or(0, |last| last.index + 1);
        if from >= self.store.state().outline.length {
            return Ok(());
        }
        if Some(from) <= self.store.state().committed {
            return Err(io::Error::other(format!(
                "a leader would discard the committed entry {from}"
            )));
        }
        let keep = match last {
            Some(last) => self.store.position::<R>(last.index).await?,
            None => None,
        };
        self.store.change(|state| state.cut_after(keep));
        Ok(())
    }

    async fn purge(&mut self, _: LogId) -> io::Result<()> {
        Err(never_compacted())
    }
}

/// openraft's state machine, which only tells proposers that their entries are committed.
///
/// The caller's state machine follows the commit index in a task of its own, and applies all
/// waiting entries in one batch. However slow that task is, it cannot fill a queue that openraft's
/// core would wait on.
pub struct CommitAcknowledger<R: Runtime> {
    last: Option<LogId>,
    membership: StoredMembershipOf<OpenraftTypes<R>>,
}

impl<R: Runtime> CommitAcknowledger<R> {
    /// Starts from the store's commit index, which leaves openraft nothing to replay.
    pub fn new(store: &LiveStore) -> Self {
        let state = store.state();
        let last = state.committed.and_then(|index| state.outline.id(index));
        let membership =
            state.outline.memberships.iter().rfind(|(id, _)| Some(id.index) <= state.committed);
        let membership =
            membership.map(|(id, membership)| StoredMembership::new(Some(*id), membership.clone()));
        Self { last, membership: membership.unwrap_or_default() }
    }
}

impl<R: Runtime> RaftStateMachine<OpenraftTypes<R>> for CommitAcknowledger<R> {
    type SnapshotData = ();
    type SnapshotBuilder = NoSnapshots;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogId>, StoredMembershipOf<OpenraftTypes<R>>)> {
        Ok((self.last, self.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<OpenraftTypes<R>>>> + Unpin + Send,
    {
        while let Some((entry, proposer)) = entries.try_next().await? {
            self.last = Some(entry.log_id);
            if let Some(membership) = entry.payload.get_membership() {
                self.membership = StoredMembership::new(self.last, membership);
            }
            if let Some(proposer) = proposer {
                proposer.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> NoSnapshots {
        NoSnapshots
    }

    async fn install_snapshot(
        &mut self,
        _: &SnapshotMetaOf<OpenraftTypes<R>>,
        (): (),
    ) -> io::Result<()> {
        Err(never_compacted())
    }

    async fn get_current_snapshot(
        &mut self,
    ) -> io::Result<Option<SnapshotOf<OpenraftTypes<R>, ()>>> {
        Ok(None)
    }
}

pub struct NoSnapshots;

impl<R: Runtime> RaftSnapshotBuilder<OpenraftTypes<R>> for NoSnapshots {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<OpenraftTypes<R>, ()>> {
        Err(never_compacted())
    }
}
