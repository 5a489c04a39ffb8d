//! The undos that users have lately planned. One undo is a query and then a command for each page,
//! and each would otherwise replay the log again.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use muster_core::decide::{ChangeTrace, UndoSteps};
use muster_slurm::units::Uid;

use crate::lock::lock;

/// How many users' undos are kept. Each holds the jobs that its command ended.
const KEPT: usize = 8;

#[derive(Clone)]
pub struct TracedUndo {
    pub trace: ChangeTrace,
    /// The last entry that the trace has followed.
    pub through: u64,
    pub steps: Option<Arc<UndoSteps>>,
}

struct CachedUndo {
    user: Uid,
    undo: TracedUndo,
    was_used: bool,
}

#[derive(Default)]
pub struct UndoCache(Mutex<VecDeque<CachedUndo>>);

impl UndoCache {
    pub fn get(&self, user: Uid) -> Option<TracedUndo> {
        lock(&self.0).iter().find(|cached| cached.user == user).map(|cached| cached.undo.clone())
    }

    pub fn put(&self, user: Uid, undo: TracedUndo) {
        let mut all = lock(&self.0);
        all.retain(|cached| cached.user != user);
        all.truncate(KEPT - 1);
        all.push_front(CachedUndo { user, undo, was_used: true });
    }

    /// Forgets the undos that have not been used since the last call.
    pub fn forget_unused(&self) {
        lock(&self.0).retain_mut(|cached| std::mem::take(&mut cached.was_used));
    }
}
