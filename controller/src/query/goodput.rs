//! Answers `sreport cluster goodput`. It has only the cluster's totals, which everyone may see.

use muster_core::view::report::Goodput;
use muster_proto::v1::{Answer, GoodputQuery};
use muster_slurm::limits::ATTEMPTS_PER_GOODPUT;
use muster_slurm::refusal::{Code, refuse_with};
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
        let mut attempts = 0;
        self.each_alive(period, |job| {
            attempts += 1;
            if attempts > ATTEMPTS_PER_GOODPUT {
                let detail = format!(
                    "the period has more than {ATTEMPTS_PER_GOODPUT} attempts; give a shorter one"
                );
                return Err(refuse_with(Code::TooLarge, detail).into());
            }
            claim.grow(Goodput::BYTES_PER_ATTEMPT)?;
            goodput.count(job);
            Ok(())
        })?;
        Ok(Answer { goodput: Some(goodput.finish()), ..self.heading() })
    }
}
