//! Answers `muster suspects`. The leader's own look for suspects comes here too.

use std::ops::ControlFlow;

use muster_core::suspects::{Evidence, USUAL_SPAN};
use muster_core::view::TimeWindow;
use muster_proto::v1::{SuspectReport, SuspectsQuery};
use muster_slurm::units::Time;

use super::context::QueryContext;
use crate::error::RequestError;
use crate::limiter::read_pool;

impl QueryContext {
    pub fn suspects(&self, query: SuspectsQuery) -> Result<SuspectReport, RequestError> {
        let since = query.since_ms.map_or(self.now - USUAL_SPAN, Time).max(Time(0));
        let mut evidence = Evidence::new(&self.state, since, self.now);
        let add_error = |time, error: &_| evidence.add_error(time, error);
        self.history.gpu_errors(since, self.position.index, add_error)?;
        let mut claim = self.claim();
        let (mut claimed, mut has_room) = (0, Ok(()));
        self.history.alive_in(TimeWindow { since, until: self.now }, |job| {
            evidence.add_job(&job);
            let more = evidence.footprint().saturating_sub(claimed);
            claimed += more;
            has_room = claim.grow(more);
            if has_room.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        has_room?;
        let find = |attempt| self.history.attempt(attempt).ok();
        Ok(evidence.report(&self.privacy(), find, || drop(read_pool::proceed())))
    }
}
