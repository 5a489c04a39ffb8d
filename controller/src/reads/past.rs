//! Rebuilds a past moment by replaying this controller's log from a landmark.

use std::ops::ControlFlow;
use std::time::Duration;

use muster_proto::v1::{Moment, User};
use muster_raft::Runtime;
use tokio::time::sleep;

use crate::controller::Controller;
use crate::controller::moment_cache::MomentCache;
use crate::error::RequestError;
use crate::limiter::per_user::CallSlot;
use crate::limiter::read_pool;
use crate::platform::Platform;
use crate::query::context::QueryContext;
use crate::replica::{ReplicaSnapshot, ReplicaView, clock_at};

/// A cached moment is as large as the state, so it is dropped once it has been unused for this
/// long, or up to twice as long.
const KEPT_FOR: Duration = Duration::from_mins(1);

impl<P: Platform> Controller<P> {
    pub(crate) async fn past(
        &self,
        user: User,
        moment: Moment,
        slot: &CallSlot,
    ) -> Result<QueryContext, RequestError> {
        let QueryContext { position, now, user, current, history, .. } = self.present(user);
        let log = self.log.clone();
        let store = self.replica.store();
        let last = self.moment_cache.clone();
        let replay = move |last: &MomentCache| {
            let (landmark, mut snapshot) = ReplicaSnapshot::before(&*store, moment)?;
            let mut flow = ControlFlow::Continue(());
            let first = landmark.map_or(0, |landmark| landmark.position.index + 1);
            let mut entries = log.entries(first..position.index + 1);
            while flow.is_continue()
                && let Some(entry) = entries.next()
            {
                read_pool::proceed()?;
                flow = snapshot.replay_towards(moment, &entry?)?;
                snapshot.forget_rows();
            }
            let snapshot = snapshot.finish_replay(moment)?;
            // The current history has all the rows that the replay made, and can tell which rows
            // came after the moment.
            let view = ReplicaView { history, ..snapshot.view(store) };
            last.put(view.clone(), flow.is_break().then_some(moment));
            Ok::<_, RequestError>(view)
        };
        let view =
            slot.run_blocking::<P, _>(move || last.get(moment).map_or_else(|| replay(&last), Ok));
        let view = view.await??;
        let then = clock_at(moment, &view.state, now);
        Ok(QueryContext::new(view, then, user, current))
    }

    pub(crate) async fn forget_moments(&self) -> ! {
        loop {
            sleep(KEPT_FOR).await;
            if let Some(unused) = self.moment_cache.take_if_unused() {
                let _ = P::Runtime::blocking(|| drop(unused)).await;
            }
        }
    }
}
