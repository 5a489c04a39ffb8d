//! Answers `sreport cluster goodput`. It has only the cluster's totals, which everyone may see.

use muster_core::view::report::Goodput;
use muster_proto::v1::{Answer, GoodputQuery};
use muster_slurm::units::Time;
use muster_slurm::usage::Period;

use super::context::QueryContext;
use crate::error::RequestError;

impl QueryContext {
    pub fn goodput(&self, query: GoodputQuery) -> Result<Answer, RequestError> {
        let period =
            Period { since: Time(query.since_ms), until: self.now.min(Time(query.until_ms)) };
        let capacities = self.history.capacities(period, self.position.index)?;
        let kept = self.history.kept_for_expedited(period, self.position.index)?;
        let mut goodput = Goodput::new(&self.state, self.now, period, &capacities, &kept);
        let mut claim = self.claim();
        self.each_alive(period, |job| {
            claim.grow(Goodput::BYTES_PER_ATTEMPT)?;
            goodput.count(job);
            Ok(())
        })?;
        Ok(Answer { goodput: Some(goodput.finish()), ..self.heading() })
    }
}
