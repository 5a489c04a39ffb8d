//! The audit's own count of the cluster's capacity and of what jobs held, against which it checks goodput.

use std::ops::Range;

use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::{Answer, GoodputClasses, GoodputQuery, JobState, NodeConfig};

use super::job::{LoggedAttempt, LoggedSize};
use super::model::LogModel;
use crate::check::{RuleResult, require};

/// What the cluster had from the end of one entry on.
pub struct LoggedCapacity {
    index: u64,
    second: i64,
    cpus: i64,
    gpus: i64,
    /// The CPUs of nodes out of service that no job held.
    down_cpus: i64,
}

fn cpus_of(node: &NodeConfig) -> i64 {
    i64::from(node.cpus) - node.system_cpus.len() as i64
}

impl LoggedAttempt {
    /// The CPUs that the attempt kept from others, times its seconds in `period` without suspensions.
    fn held_cpu_seconds(&self, period: &Range<i64>, now_ms: i64) -> i64 {
        let end_ms = self.end.as_ref().map_or(now_ms, |end| end.end_ms);
        let mut frozen_ms = self.frozen_ms;
        let parts = self.sizes(end_ms).into_iter().rev().map(|size| {
            let LoggedSize { allocation, lasted_ms, paused_ms } = size;
            let (start, end) = (lasted_ms.start / 1000, lasted_ms.end / 1000);
            let without = |paused_ms: i64| {
                let elapsed = ((lasted_ms.end - paused_ms) / 1000 - start).max(0);
                let by =
                    |second: i64| elapsed * (second.min(end) - start).max(0) / (end - start).max(1);
                (by(period.end) - by(period.start)).max(0)
            };
            let suspended_ms = (paused_ms - frozen_ms).max(0);
            frozen_ms = (frozen_ms - paused_ms).max(0);
            let cpus = allocation.shares.iter().map(|it| it.cpus.len() + it.system_cpus.len());
            cpus.sum::<usize>() as i64 * without(suspended_ms).max(without(paused_ms))
        });
        parts.sum()
    }
}

impl LogModel {
    /// Call this at the end of each batch.
    pub(super) fn note_capacity(&mut self) {
        let nodes = &self.config.nodes;
        let down = nodes.iter().filter(|node| self.outages.contains_key(&node.name));
        self.capacities.push(LoggedCapacity {
            index: self.index,
            second: self.time_ms / 1000,
            cpus: nodes.iter().map(cpus_of).sum(),
            gpus: nodes.iter().flat_map(|node| &node.gpus).map(|it| i64::from(it.count)).sum(),
            down_cpus: down.map(|node| cpus_of(node) - self.ledger.cpus_held(&node.name)).sum(),
        });
    }

    fn capacity(&self, index: u64, period: &Range<i64>, amount: fn(&LoggedCapacity) -> i64) -> u64 {
        let known = &self.capacities[..self.capacities.partition_point(|it| it.index <= index)];
        let ends = known.iter().skip(1).map(|next| next.second).chain([period.end]);
        let parts = known.iter().zip(ends).map(|(capacity, end)| {
            amount(capacity) * (end.min(period.end) - capacity.second.max(period.start)).max(0)
        });
        parts.sum::<i64>() as u64
    }

    pub fn check_goodput(&self, query: GoodputQuery, answer: &Answer) -> RuleResult {
        let period = query.since_ms / 1000..query.until_ms.min(answer.now_ms) / 1000;
        let capacity = |amount| self.capacity(answer.index, &period, amount);
        let of = |tres: &str| {
            let classes = answer.goodput.as_ref().and_then(|view| view.by_tres.get(tres));
            classes.copied().unwrap_or_default()
        };
        let (cpu, gpu) = (of("cpu"), of("gres/gpu"));
        for (classes, due) in [(cpu, capacity(|it| it.cpus)), (gpu, capacity(|it| it.gpus))] {
            let GoodputClasses { used, idle, fault, preempted, drained, held, free, .. } = classes;
            let sum = used + idle + fault + preempted + drained + held + free;
            let is_exact = (sum, classes.reported) == (due, due);
            require!(Goodput, is_exact, "{classes:?} in {period:?} do not add up to {due}");
        }

        let attempts = || self.jobs.values().flat_map(|job| &job.attempts);
        let may_not_fit = attempts().any(|attempt| !attempt.suspensions_ms.is_empty());
        let fits = gpu.overcommitted == 0 && (cpu.overcommitted == 0 || may_not_fit);
        require!(Goodput, fits, "time counts twice in {period:?}: {cpu:?}, {gpu:?}");

        let down = capacity(|it| it.down_cpus);
        let may_be_more = !self.all_reservations.is_empty()
            || self.config.nodes.iter().any(|node| node.state() == DeclaredState::Cloud);
        let is_drained = cpu.drained == down || may_be_more && cpu.drained > down;
        require!(Goodput, is_drained, "{cpu:?} in {period:?}, where {down} were down");

        // The model has only the present state of jobs.
        if self.index > answer.index {
            return Ok(());
        }
        let held = |state: Option<JobState>| {
            let attempts = attempts().filter(|it| state.is_none_or(|state| it.state() == state));
            attempts.map(|it| it.held_cpu_seconds(&period, answer.now_ms)).sum::<i64>() as u64
        };
        let has_shrunk = attempts().any(|attempt| !attempt.losses.is_empty());
        let has_components = self.jobs.values().any(|job| job.spec.component.is_some());
        let of_jobs = cpu.used + cpu.idle - cpu.reserved + cpu.fault + cpu.preempted;
        let [all, failed, preempted] =
            [None, Some(JobState::NodeFail), Some(JobState::Preempted)].map(held);
        require!(
            Goodput,
            of_jobs + cpu.overcommitted == all
                && cpu.fault + cpu.overcommitted >= failed
                && (cpu.preempted <= preempted || has_components)
                && (cpu.preempted + cpu.overcommitted >= preempted || has_shrunk),
            "{cpu:?} in {period:?}, where jobs held {all}, {failed} failed and {preempted} were preempted"
        );
        Ok(())
    }
}
