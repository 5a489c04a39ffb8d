//! The annotated events of the newest log entries, which every reader that follows the log asks
//! for.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_core::view::audit::AnnotatedEvent;
use prost::Message;

/// The most memory that the cache may take.
const RECENT_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct EventCache {
    /// Each entry's events and their size in memory, by log index.
    entries: BTreeMap<u64, (Arc<[AnnotatedEvent]>, usize)>,
    bytes: usize,
}

impl EventCache {
    pub fn get(&self, index: u64) -> Option<Arc<[AnnotatedEvent]>> {
        self.entries.get(&index).map(|(events, _)| events.clone())
    }

    pub fn insert(&mut self, index: u64, events: Arc<[AnnotatedEvent]>) {
        let nodes =
            |event: &AnnotatedEvent| event.logged.job.as_ref().map_or(0, |job| job.nodes.len());
        let size = |event: &AnnotatedEvent| {
            size_of::<AnnotatedEvent>()
                + size_of::<String>() * nodes(event)
                + 4 * event.logged.encoded_len()
                + event.replaced.as_ref().map_or(0, |it| 4 * it.encoded_len())
        };
        let bytes = size_of::<AnnotatedEvent>() + events.iter().map(size).sum::<usize>();
        self.bytes += bytes;
        self.bytes -= self.entries.insert(index, (events, bytes)).map_or(0, |(_, old)| old);
        while self.bytes > RECENT_BYTES && self.entries.len() > 1 {
            self.bytes -= self.entries.pop_first().map_or(0, |(_, (_, old))| old);
        }
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::LoggedEvent;

    use super::*;

    #[test]
    fn the_cache_is_bounded_by_bytes_however_few_its_events() {
        let mut event_cache = EventCache::default();
        for index in 0..100 {
            let logged = LoggedEvent { reporter: "x".repeat(1 << 20), ..LoggedEvent::default() };
            event_cache.insert(index, Arc::new([AnnotatedEvent { logged, ..<_>::default() }]));
        }
        assert!(event_cache.entries.len() < 16 && event_cache.entries.contains_key(&99));
    }
}
