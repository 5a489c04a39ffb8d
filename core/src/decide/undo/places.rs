//! Gives jobs their places back under the limits on accruing jobs, where those are still free.

use std::collections::BTreeMap;

use muster_proto::v1::JobAge;
use muster_slurm::units::Time;

use crate::facts::Job;
use crate::index::LimitScope;
use crate::policy::accrual;
use crate::state::State;

/// The places that are taken in each scope. They are counted when the first is asked for.
#[derive(Default)]
pub(super) struct AccrualPlaces(Option<BTreeMap<LimitScope, u64>>);

impl AccrualPlaces {
    /// The age that a job gets back, given when it had been eligible and had begun to accrue.
    pub fn age(
        &mut self,
        state: &State,
        job: &Job,
        eligible: Option<Time>,
        accruing: Option<Time>,
    ) -> JobAge {
        let accruing = accruing.filter(|_| {
            let taken = self.0.get_or_insert_with(|| accrual::places(state));
            accrual::take_place(state, taken, job)
        });
        JobAge {
            job: job.id().0,
            eligible_ms: eligible.map(|time| time.0),
            accrue_ms: accruing.map(|time| time.0),
        }
    }
}
