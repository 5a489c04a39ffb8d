//! Checks limits and preemption. The running jobs' TRES are added up afresh at every start.

use muster_proto::v1::limit::Kind;
use muster_proto::v1::{JobPreempted, Limit};

use super::job::{LIVE, LoggedJob};
use super::model::LogModel;
use crate::check::{RuleResult, require};

/// How much of a TRES a running job has. The empty name counts jobs.
fn amount(logged_job: &LoggedJob, tres: &str) -> Option<u64> {
    let shares = logged_job.last().allocation.iter().flat_map(|allocation| &allocation.shares);
    Some(match tres {
        "" => 1,
        "cpu" => shares.map(|share| share.cpus.len() as u64).sum(),
        "mem" => shares.map(|share| share.memory_mib).sum(),
        "gres/gpu" => shares.map(|share| share.gpus.len() as u64).sum(),
        _ => return None,
    })
}

impl LogModel {
    /// Checks a job that has just started. Only limits on running jobs are modelled, and a partition's
    /// QOS is not.
    pub(super) fn check_limits(&self, id: u64) -> RuleResult {
        let logged_job = &self.jobs[&id];
        let accounts = &self.accounts;
        if !self.config.enforce_limits {
            return Ok(());
        }
        let holds = |limit: &Limit, counts: &dyn Fn(&LoggedJob) -> bool| {
            let running =
                self.jobs.values().filter(|it| LIVE[1..].contains(&it.state()) && counts(it));
            let sum: u64 = running.filter_map(|it| amount(it, &limit.tres)).sum();
            let takes_none = amount(logged_job, &limit.tres).is_none_or(|own| own == 0);
            require!(
                Limits,
                takes_none || sum <= limit.value,
                "job {id} starts, and makes {sum} of {limit:?}"
            );
            Ok(())
        };
        let of_qos = accounts.qos.get(&logged_job.spec.qos).map_or(&[][..], |qos| &qos.limits);
        for limit in of_qos {
            let has_qos = |it: &LoggedJob| it.spec.qos == logged_job.spec.qos;
            match limit.kind() {
                Kind::GrpJobs | Kind::GrpTres => holds(limit, &has_qos)?,
                Kind::MaxJobs | Kind::MaxTresPerUser => {
                    holds(limit, &|it| has_qos(it) && it.owner == logged_job.owner)?
                }
                _ => {}
            }
        }
        let mut decided = Vec::from_iter(of_qos.iter().map(|limit| (limit.kind, &limit.tres)));
        for above in accounts.lineage(logged_job.spec.association) {
            for limit in &above.limits {
                let is_below = |other: &LoggedJob| {
                    accounts.lineage(other.spec.association).any(|ancestor| ancestor.id == above.id)
                };
                match limit.kind() {
                    _ if decided.contains(&(limit.kind, &limit.tres)) => {}
                    Kind::GrpJobs | Kind::GrpTres => holds(limit, &is_below)?,
                    Kind::MaxJobs => {
                        decided.push((limit.kind, &limit.tres));
                        holds(limit, &|it| it.spec.association == logged_job.spec.association)?;
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// An attempt may be preempted once, and only by a pending job with a higher partition tier or with
    /// a QOS that may preempt the attempt's QOS.
    pub(super) fn preempt(&mut self, preempted: &JobPreempted) -> RuleResult {
        let job = preempted.attempt.unwrap_or_default().job;
        let by = preempted.by;
        let attempt = self.attempt(preempted.attempt, &LIVE[1..3], "is preempted")?;
        let is_first = attempt.grace_end_ms.replace(preempted.grace_end_ms).is_none();
        let own = attempt.allocation.clone().unwrap_or_default().partition;
        let tier = |name: &String| {
            self.config.partitions.iter().find(|it| it.name == *name).map(|it| it.priority_tier)
        };
        let outranks = |other: &LoggedJob| {
            let lists = self
                .accounts
                .qos
                .get(&other.spec.qos)
                .is_some_and(|it| it.preempt.contains(&self.jobs[&job].spec.qos));
            other.state() == LIVE[0]
                && (lists || other.spec.partitions.iter().any(|it| tier(it) > tier(&own)))
        };
        let is_due =
            self.families.get(&by).is_some_and(|ids| ids.iter().any(|id| outranks(&self.jobs[id])));
        require!(Order, is_first && is_due, "job {job} makes way for job {by}");
        Ok(())
    }
}
