//! Undoes commands, as `muster undo --yes` does.

use std::sync::Arc;

use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Undo, UndoQuery, reply};

use super::WorkloadInputs;
use crate::sim::Sim;

/// One command in so many is followed by an undo of its user's latest change.
const ONE_IN: u32 = 4;

/// Names a recent entry, whoever made it, or the caller's latest change.
pub fn query(draw: &mut WorkloadInputs) -> UndoQuery {
    let index = draw.entries.saturating_sub(draw.rng.u64(..30));
    UndoQuery { index: draw.rng.bool().then_some(index), ordinal: None }
}

/// A command that no plan gave.
pub fn unplanned(draw: &mut WorkloadInputs) -> Undo {
    let index = query(draw).index.unwrap_or(0);
    Undo { index, ordinal: 0, steps: draw.rng.u64(..3), fingerprint: draw.rng.u64(..) }
}

impl Sim {
    /// Asks for a plan and carries it out. Returns whether all of it is known to be done.
    pub async fn undo(self: &Arc<Self>, uid: u32, query: UndoQuery) -> bool {
        let plan = self.read(uid, Subject::Undo(query)).await.and_then(|answer| answer.undo);
        let Some(mut rest) = plan.and_then(|plan| plan.undo) else { return false };
        while rest.steps > 0 {
            match self.execute(uid, Action::Undo(rest)).await {
                Some(reply::Result::Undoing(left)) => rest = left,
                _ => return false,
            }
        }
        self.count("seen: undos", 1);
        true
    }

    pub(super) async fn undo_at_random(self: &Arc<Self>, draw: &mut WorkloadInputs) {
        if draw.one_in(ONE_IN) {
            let query = if draw.one_in(4) { query(draw) } else { UndoQuery::default() };
            self.undo(draw.uid, query).await;
        }
    }
}
