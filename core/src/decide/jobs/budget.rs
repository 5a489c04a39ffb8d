//! Without `AccountingStorageEnforce=safe`, stops the jobs that draw on a spent `GrpWall` or
//! `GrpTRESMins`.

use std::collections::BTreeMap;

use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_slurm::limits::JOBS_PER_COMMAND;

use super::control::{stop_for, stop_job};
use crate::facts::{Job, rate};
use crate::policy::limits::JobLimits;
use crate::state::State;

/// The events that stop such jobs, up to the limit for one transaction. This visits every running
/// job, so call it once for each review and not after every change.
pub(in crate::decide) fn stop_over_budget(state: &State) -> Vec<Kind> {
    if !state.config().judges_by_use {
        return Vec::new();
    }
    let mut spent = BTreeMap::new();
    let mut is_overspent = |job: &Job| {
        let run = job.running().filter(|run| run.progress.stop.is_none() && !run.suspension.is_on);
        let partition =
            run.and_then(|run| state.layout().find_partition(&run.allocation.partition));
        let Some(partition) = partition else { return false };
        let limits = JobLimits::new(state, job.uid(), &job.spec, &partition.config);
        limits.budgets().any(|budget| {
            let tres = &budget.limit.tres;
            let key = (budget.scope(job.uid(), &job.spec), tres.clone());
            *spent.entry(key).or_insert_with(|| limits.is_spent(budget)) && rate(job).get(tres) > 0
        })
    };
    let jobs = state.running().filter(|job| is_overspent(job)).take(JOBS_PER_COMMAND);
    jobs.map(|job| stop_job(state, job, stop_for(Cause::BudgetSpent))).collect()
}
