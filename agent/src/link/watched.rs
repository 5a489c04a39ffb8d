//! A shared value whose changes can be awaited.

use std::sync::{Mutex, PoisonError};

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// Tokio's watch channel wakes its waiters in a random order. This wakes them in a fixed order, which
/// the simulator needs to replay a seed.
#[derive(Default)]
pub struct WatchedValue<T> {
    value: Mutex<T>,
    changes: Notify,
}

impl<T: Copy + PartialEq> WatchedValue<T> {
    pub fn get(&self) -> T {
        *self.value.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `change` under the lock, and wakes the waiters if the value has changed.
    pub fn update(&self, change: impl FnOnce(&mut T)) {
        let mut value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
        let before = *value;
        change(&mut value);
        let has_changed = *value != before;
        drop(value);
        if has_changed {
            self.changes.notify_waiters();
        }
    }

    /// Completes at the first change after this call, even one made before the future is polled.
    pub fn next_change(&self) -> Notified<'_> {
        self.changes.notified()
    }

    pub async fn until(&self, condition: impl Fn(T) -> bool) {
        loop {
            let change = self.next_change();
            if condition(self.get()) {
                return;
            }
            change.await;
        }
    }
}
