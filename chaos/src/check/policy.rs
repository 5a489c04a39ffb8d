//! Judges a run's starts as `muster log verify --policy` does. The other checkers share no code with that.

use std::convert::Infallible;

use muster_core::fairness::{AuditScope, FairnessAudit, Finding, Verdict};
use muster_core::view::audit::annotate;
use muster_proto::v1::Batch;

use super::{Rule, RuleResult, require};

pub struct PolicyChecker(FairnessAudit);

impl Default for PolicyChecker {
    fn default() -> Self {
        Self(FairnessAudit::new(AuditScope::default()))
    }
}

impl PolicyChecker {
    /// Call this with each batch that is not void.
    pub fn follow(&mut self, index: u64, batch: Batch) -> RuleResult {
        let Ok(events) = annotate::<Infallible>(index, batch, |_| Ok(None));
        for event in events {
            let findings =
                self.0.follow(event.logged).map_err(|error| Rule::Policy.broken(error))?;
            for finding in findings {
                if let Finding::Exception(it) = finding {
                    require!(Policy, it.cause.verdict() != Verdict::Unexplained, "#{index}: {it}");
                }
            }
        }
        Ok(())
    }
}
