//! Keeps one copy in memory of a message that many jobs have.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use prost::Message;

/// How many messages are remembered. Forgetting one costs only a second copy.
const REMEMBERED: usize = 16_384;

/// The messages that were lately interned, by their hash. Clones share them. What is shared has no
/// effect on any decision or on any saved byte.
#[derive(Clone, Default)]
pub(in crate::facts) struct Interner<T>(Arc<Mutex<HashMap<blake3::Hash, Weak<T>>>>);

impl<T: Message> Interner<T> {
    pub fn intern(&self, message: T) -> Arc<T> {
        let hash = blake3::hash(&message.encode_to_vec());
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() == REMEMBERED {
            known.clear();
        }
        let copy = known.entry(hash).or_default();
        copy.upgrade().unwrap_or_else(|| {
            let first = Arc::new(message);
            *copy = Arc::downgrade(&first);
            first
        })
    }
}
