//! A watch channel that wakes its receivers in a fixed order.
//!
//! tokio's channel spreads receivers over eight wait lists at random, so two runs from one seed
//! would diverge.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use openraft_rt::watch::{RecvError, SendError, Watch, WatchReceiver, WatchSender};
use tokio::sync::Notify;

struct Shared<T> {
    value: RwLock<T>,
    /// Rises only while `value` is locked for writing.
    version: AtomicU64,
    senders: AtomicUsize,
    changed: Notify,
}

impl<T> Shared<T> {
    fn read(&self) -> RwLockReadGuard<'_, T> {
        self.value.read().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A value that tasks can wait on.
pub struct Watched<T>(Arc<Shared<T>>);

impl<T: Send + Sync> Watched<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(Shared {
            value: value.into(),
            version: 0.into(),
            senders: 1.into(),
            changed: Notify::new(),
        }))
    }

    pub fn get(&self) -> RwLockReadGuard<'_, T> {
        self.0.read()
    }

    pub fn update(&self, change: impl FnOnce(&mut T)) {
        self.send_if_modified(|value| {
            change(value);
            true
        });
    }

    /// Waits until `look` finds something in the value.
    pub async fn find<U>(&self, look: impl Fn(&T) -> Option<U>) -> U {
        loop {
            let changed = self.0.changed.notified();
            if let Some(found) = look(&self.get()) {
                return found;
            }
            changed.await;
        }
    }

    pub async fn until(&self, holds: impl Fn(&T) -> bool) {
        self.find(|value| holds(value).then_some(())).await;
    }
}

impl<T> Clone for Watched<T> {
    fn clone(&self) -> Self {
        self.0.senders.fetch_add(1, SeqCst);
        Self(self.0.clone())
    }
}

impl<T> Drop for Watched<T> {
    fn drop(&mut self) {
        if self.0.senders.fetch_sub(1, SeqCst) == 1 {
            self.0.changed.notify_waiters();
        }
    }
}

impl<T: Send + Sync> WatchSender<OrderedWatch, T> for Watched<T> {
    fn send(&self, new: T) -> Result<(), SendError<T>> {
        self.update(|value| *value = new);
        Ok(())
    }

    fn send_if_modified<F: FnOnce(&mut T) -> bool>(&self, modify: F) -> bool {
        let mut value = self.0.value.write().unwrap_or_else(PoisonError::into_inner);
        let modified = modify(&mut value);
        if modified {
            self.0.version.fetch_add(1, SeqCst);
            drop(value);
            self.0.changed.notify_waiters();
        }
        modified
    }

    fn borrow_watched(&self) -> RwLockReadGuard<'_, T> {
        self.0.read()
    }

    fn subscribe(&self) -> Watcher<T> {
        Watcher { shared: self.0.clone(), seen: self.0.version.load(SeqCst) }
    }
}

/// A receiver, which remembers the version of the [`Watched`] value that it saw last.
pub struct Watcher<T> {
    shared: Arc<Shared<T>>,
    seen: u64,
}

impl<T> Clone for Watcher<T> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), seen: self.seen }
    }
}

impl<T: Send + Sync> WatchReceiver<OrderedWatch, T> for Watcher<T> {
    async fn changed(&mut self) -> Result<(), RecvError> {
        tokio::task::coop::consume_budget().await;
        loop {
            let changed = self.shared.changed.notified();
            // Read this before the version, so that a change made just before closing is not
            // missed.
            let closed = self.shared.senders.load(SeqCst) == 0;
            let version = self.shared.version.load(SeqCst);
            if version != self.seen {
                self.seen = version;
                return Ok(());
            }
            if closed {
                return Err(RecvError(()));
            }
            changed.await;
        }
    }

    fn borrow_watched(&self) -> RwLockReadGuard<'_, T> {
        self.shared.read()
    }

    fn borrow_and_update(&mut self) -> RwLockReadGuard<'_, T> {
        let value = self.shared.read();
        self.seen = self.shared.version.load(SeqCst);
        value
    }
}

/// The type by which openraft selects this channel.
pub struct OrderedWatch;

impl Watch for OrderedWatch {
    type Sender<T: Send + Sync> = Watched<T>;
    type Receiver<T: Send + Sync> = Watcher<T>;
    type Ref<'a, T: Send + 'a> = RwLockReadGuard<'a, T>;

    fn channel<T: Send + Sync>(value: T) -> (Watched<T>, Watcher<T>) {
        let watched = Watched::new(value);
        let watcher = watched.subscribe();
        (watched, watcher)
    }
}
