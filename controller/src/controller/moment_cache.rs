//! The last past moment that was rebuilt. One command or page asks several things about its moment.

use std::sync::{Arc, Mutex};

use muster_proto::v1::Moment;

use crate::lock::lock;
use crate::replica::ReplicaView;

#[derive(Clone, Default)]
pub struct MomentCache(Arc<Mutex<Option<CachedMoment>>>);

pub struct CachedMoment {
    view: ReplicaView,
    /// The moment that was asked for. It is `None` if the same question will mean a later entry
    /// once the log has grown.
    name: Option<Moment>,
    was_used: bool,
}

impl MomentCache {
    pub fn get(&self, moment: Moment) -> Option<ReplicaView> {
        let mut cached = lock(&self.0);
        let is_wanted = |cached: &&mut CachedMoment| {
            moment.index == Some(cached.view.position.index) || cached.name == Some(moment)
        };
        let cached = cached.as_mut().filter(is_wanted)?;
        cached.was_used = true;
        Some(cached.view.clone())
    }

    /// The cached moment, whichever it is.
    pub fn last(&self) -> Option<ReplicaView> {
        lock(&self.0).as_ref().map(|cached| cached.view.clone())
    }

    /// Replaces the cached moment. This blocks while the previous one is freed.
    pub fn put(&self, view: ReplicaView, name: Option<Moment>) {
        let _freed_outside_the_lock =
            lock(&self.0).replace(CachedMoment { view, name, was_used: true });
    }

    pub fn take_if_unused(&self) -> Option<CachedMoment> {
        lock(&self.0).take_if(|it| !std::mem::take(&mut it.was_used))
    }
}
