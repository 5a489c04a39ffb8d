//! Rebuilds a past moment by replaying this controller's log from a landmark, or from the moment
//! that was asked for before.

use std::ops::ControlFlow;
use std::time::Duration;

use muster_core::state::LogFollower;
use muster_proto::v1::{Moment, User};
use muster_raft::{Log, Position, Runtime};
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
        let rebuild = move |last: &MomentCache| {
            let resumed =
                last.last().map(|it| ReplicaSnapshot::resume_towards(it, &*store, moment));
            let (flow, snapshot) = match resumed.transpose()?.flatten() {
                Some(mut snapshot) => {
                    let flow = replay(&log, &mut snapshot, moment, position)?;
                    snapshot.check_reached(moment)?;
                    (flow, snapshot)
                }
                None => {
                    let (_, mut snapshot) = ReplicaSnapshot::before(&*store, moment)?;
                    let flow = replay(&log, &mut snapshot, moment, position)?;
                    (flow, snapshot.finish_replay(moment)?)
                }
            };
            // The current history has all the rows that the replay made, and can tell which rows
            // came after the moment.
            let view = ReplicaView { history, ..snapshot.view(store) };
            last.put(view.clone(), flow.is_break().then_some(moment));
            Ok::<_, RequestError>(view)
        };
        let view =
            slot.run_blocking::<P, _>(move || last.get(moment).map_or_else(|| rebuild(&last), Ok));
        let view = view.await??;
        let then = clock_at(moment, &view.state, now);
        Ok(QueryContext::new(view, then, user, current))
    }

    pub(crate) async fn forget_moments(&self) -> ! {
        loop {
            sleep(KEPT_FOR).await;
            self.undo_cache.forget_unused();
            if let Some(unused) = self.moment_cache.take_if_unused() {
                let _ = P::Runtime::blocking(|| drop(unused)).await;
            }
        }
    }
}

/// Applies the entries up to `moment`, and at most up to `end`. Returns `Break` if the log goes on past
/// the moment.
fn replay<R: Runtime>(
    log: &Log<R>,
    snapshot: &mut ReplicaSnapshot<impl LogFollower>,
    moment: Moment,
    end: Position,
) -> Result<ControlFlow<()>, RequestError> {
    let first = snapshot.position().map_or(0, |reached| reached.index + 1);
    for entry in log.entries(first..end.index + 1) {
        read_pool::proceed()?;
        let flow = snapshot.replay_towards(moment, &entry?)?;
        snapshot.forget_rows();
        if flow.is_break() {
            return Ok(flow);
        }
    }
    Ok(ControlFlow::Continue(()))
}
