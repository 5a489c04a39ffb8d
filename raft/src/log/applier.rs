//! Feeds committed entries to the caller's state machine, in a task separate from Raft's.

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::runtime::lend;
use crate::store::LiveStore;
use crate::watch::Watched;
use crate::{Committed, Error, Position, Runtime};

/// The state that is computed from the log.
pub trait StateMachine: Send + 'static {
    /// The last entry that the state includes. The log calls this once, at the start.
    ///
    /// An entry may be applied before this member has synced it. So after a crash, check a saved
    /// state with [`Store::holds`](crate::Store::holds).
    fn applied(&self) -> Option<Position>;

    /// Applies the next committed entries, a few MiB at most unless one entry is larger. The call
    /// may block. Any error stops the replica, even a full disk.
    fn apply(&mut self, entries: &[Committed]) -> io::Result<()>;
}

pub struct Applier<R> {
    store: Arc<LiveStore>,
    machine: Box<dyn StateMachine>,
    pub applied: Watched<Option<Position>>,
    runtime: PhantomData<R>,
}

impl<R: Runtime> Applier<R> {
    pub fn new(store: Arc<LiveStore>, machine: impl StateMachine) -> Self {
        let applied = Watched::new(machine.applied());
        Self { store, machine: Box::new(machine), applied, runtime: PhantomData }
    }

    /// Brings the machine up to the commit index on disk.
    pub async fn replay(mut self) -> Result<Self, Error> {
        let applied = *self.applied.get();
        if let Some(Position { index, .. }) = applied {
            if self.store.position::<R>(index).await? != applied {
                return Err(Error::ForeignState { index });
            }
            self.store.commit(index);
        }
        while *self.store.committed.get() >= Some(self.next_index()) {
            self = self.apply_a_batch().await?;
        }
        Ok(self)
    }

    /// Applies entries as they are committed, until the replica stops.
    pub async fn follow(mut self) {
        let store = self.store.clone();
        loop {
            let next = self.next_index();
            tokio::select! {
                biased;
                _ = store.stopped() => return,
                () = store.committed.until(|&committed| committed >= Some(next)) => {}
            }
            match self.apply_a_batch().await {
                Ok(applier) => self = applier,
                Err(error) => return store.stop(error),
            }
        }
    }

    fn next_index(&self) -> u64 {
        self.applied.get().map_or(0, |applied| applied.index + 1)
    }

    async fn apply_a_batch(self) -> Result<Self, Error> {
        let index = self.next_index();
        let end = self.store.committed.get().map_or(0, |committed| committed + 1);
        let entries: Vec<Committed> =
            self.store.read::<R>(index..end).await?.into_iter().map(Into::into).collect();
        let last = entries
            .last()
            .ok_or_else(|| Error::internal("a committed entry is not in the log"))?
            .position;
        let (machine, result) =
            lend::<R, _, _>(self.machine, move |machine| machine.apply(&entries)).await?;
        result.map_err(|cause| Error::Apply { index, cause: Arc::new(cause) })?;
        self.applied.update(|applied| *applied = Some(last));
        Ok(Self { machine, ..self })
    }
}
