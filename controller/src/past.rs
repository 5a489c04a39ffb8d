//! Brings back a moment of the past, by replaying this controller's log from a landmark. One command or
//! page asks several things of its moment, so the last one is kept for a while.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_proto::v1::{Moment, User};
use muster_raft::Runtime;
use tokio::time::sleep;

use crate::answer::{Failure, Reading};
use crate::replica::{Snapshot, View, clock_at, lock};
use crate::service::{Controller, World};
use crate::turnstile::Place;

/// A moment is as large as the state, so it goes once it has had no visit for so long, or up to twice that.
const KEPT_FOR: Duration = Duration::from_mins(1);

#[derive(Clone, Default)]
pub struct LastMoment(Arc<Mutex<Option<Kept>>>);

struct Kept {
    view: View,
    /// How it was asked for, unless that will mean a later entry once the log has grown.
    name: Option<Moment>,
    is_visited: bool,
}

impl LastMoment {
    fn visit(&self, moment: Moment) -> Option<View> {
        let mut kept = lock(&self.0);
        let is_it = |it: &&mut Kept| {
            moment.index == Some(it.view.position.index) || it.name == Some(moment)
        };
        let kept = kept.as_mut().filter(is_it)?;
        kept.is_visited = true;
        Some(kept.view.clone())
    }

    /// This blocks, while the one before is freed.
    fn keep(&self, view: View, name: Option<Moment>) {
        let _freed_outside_the_lock = lock(&self.0).replace(Kept { view, name, is_visited: true });
    }

    fn take_if_unvisited(&self) -> Option<Kept> {
        lock(&self.0).take_if(|it| !std::mem::take(&mut it.is_visited))
    }
}

impl<W: World> Controller<W> {
    pub(crate) async fn past(
        &self,
        user: User,
        moment: Moment,
        place: &Place,
    ) -> Result<Reading, Failure> {
        let Reading { position, now, user, today, history, .. } = self.present(user);
        let (log, shelf, last) = (self.log.clone(), self.replica.shelf(), self.last_moment.clone());
        let replay = move |last: &LastMoment| {
            let (landmark, mut snapshot) = Snapshot::before(&*shelf, moment)?;
            let mut flow = ControlFlow::Continue(());
            let first = landmark.map_or(0, |it| it.position.index + 1);
            let mut entries = log.entries(first..position.index + 1);
            while flow.is_continue()
                && let Some(entry) = entries.next()
            {
                crate::pool::proceed()?;
                flow = snapshot.approach(moment, &entry?)?;
                snapshot.forget_rows();
            }
            snapshot.arrive(moment)?;
            // Today's history has all those rows, and tells which of them came later.
            let view = View { history, ..snapshot.view(shelf) };
            last.keep(view.clone(), flow.is_break().then_some(moment));
            Ok::<_, Failure>(view)
        };
        let view = place.work::<W, _>(move || last.visit(moment).map_or_else(|| replay(&last), Ok));
        let view = view.await??;
        let then = clock_at(moment, &view.state, now);
        Ok(Reading::new(view, then, user, today))
    }

    pub(crate) async fn forget_moments(&self) -> ! {
        loop {
            sleep(KEPT_FOR).await;
            if let Some(unvisited) = self.last_moment.take_if_unvisited() {
                let _ = W::Runtime::blocking(|| drop(unvisited)).await;
            }
        }
    }
}
