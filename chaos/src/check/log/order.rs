//! Checks when and where a job may start: dependencies, throttles, times and reservations.

use muster_proto::v1::condition::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Allocation, Condition, JobState, Reservation, Share, Stopping};

use super::job::LoggedJob;
use super::model::LogModel;
use crate::check::{RuleResult, require};

impl LogModel {
    /// Returns an upper bound, since every version of a reservation is counted in full.
    pub fn cpu_seconds_reserved_for(&self, user: &String) -> u64 {
        let kept =
            self.all_reservations.iter().filter(|it| it.users.contains(user)).map(|reservation| {
                let nodes =
                    self.config.nodes.iter().filter(|node| reservation.nodes.contains(&node.name));
                let seconds =
                    (reservation.end_ms / 1000 - reservation.start_ms / 1000).max(0) as u64;
                nodes.map(|node| u64::from(node.cpus) * seconds).sum::<u64>()
            });
        kept.sum()
    }

    /// Returns the jobs of a submission that hold `task`, or all of them if no task is named.
    fn members(&self, family: u64, task: Option<u32>) -> Vec<&LoggedJob> {
        let holds =
            |logged_job: &&LoggedJob| task.is_none_or(|task| logged_job.tasks.contains(&task));
        let family = self.families.get(&family).into_iter().flatten();
        family.map(|id| &self.jobs[id]).filter(holds).collect()
    }

    /// Whether a condition is met, or `None` while that is undecided.
    fn is_met(
        &self,
        logged_job: &LoggedJob,
        task: Option<u32>,
        condition: &Condition,
    ) -> Option<bool> {
        let counterpart = Some(self.members(condition.job, task))
            .filter(|found| condition.kind() == Kind::AfterCorr && !found.is_empty());
        let others = counterpart.unwrap_or_else(|| self.members(condition.job, condition.task));
        let have_ended = others.iter().all(|other| other.has_ended());
        let succeeded = others.iter().all(|other| other.state() == JobState::Completed);
        match condition.kind() {
            Kind::After => others.iter().all(|other| other.has_begun()).then_some(true),
            Kind::AfterAny => have_ended.then_some(true),
            Kind::AfterOk | Kind::AfterCorr => have_ended.then_some(succeeded),
            Kind::AfterNotOk => have_ended.then_some(!succeeded),
            Kind::Singleton => self.has_its_turn(logged_job).then_some(true),
        }
    }

    fn has_its_turn(&self, logged_job: &LoggedJob) -> bool {
        let is_namesake = |other: &&LoggedJob| {
            (other.owner.uid, other.name()) == (logged_job.owner.uid, logged_job.name())
                && !other.has_ended()
        };
        let namesakes = self.jobs.values().filter(is_namesake);
        let first = namesakes.min_by_key(|other| (other.last().allocation.is_none(), other.family));
        first.is_some_and(|first| first.family == logged_job.family)
    }

    fn dependency(&self, logged_job: &LoggedJob, task: Option<u32>) -> Option<bool> {
        let Some(dependency) =
            logged_job.dependency.as_ref().filter(|it| !it.conditions.is_empty())
        else {
            return Some(true);
        };
        let results: Vec<_> =
            dependency.conditions.iter().map(|it| self.is_met(logged_job, task, it)).collect();
        let decisive = Some(dependency.any);
        if results.contains(&decisive) {
            decisive
        } else {
            (!results.contains(&None)).then_some(!dependency.any)
        }
    }

    pub(super) fn has_failed_dependency(&self, logged_job: &LoggedJob) -> bool {
        let tasks = logged_job.tasks.iter().copied().map(Some);
        let mut tasks = tasks.chain(logged_job.tasks.is_empty().then_some(None));
        tasks.all(|task| self.dependency(logged_job, task) == Some(false))
    }

    /// Whether a job, or another component of it, is pending for something that can never happen.
    pub fn can_never_start(&self, logged_job: &LoggedJob) -> bool {
        self.components(logged_job).chain([logged_job]).any(|it| self.waits_in_vain(it))
    }

    fn waits_in_vain(&self, logged_job: &LoggedJob) -> bool {
        let reservation = &logged_job.spec.reservation;
        let is_unreserved = !reservation.is_empty() && !self.reservations.contains_key(reservation);
        logged_job.last().state() == JobState::Pending
            && (is_unreserved
                || self.has_failed_dependency(logged_job)
                || self.is_barred_everywhere(logged_job))
    }

    /// Checks that a job is ended for its reservation only once `ResvOverRun` has passed.
    pub(super) fn check_overrun(&self, stopping: &Stopping) -> RuleResult {
        let id = stopping.unit.unwrap_or_default().job;
        let is_for_it =
            stopping.stop.as_ref().is_some_and(|it| it.cause() == Cause::ReservationEnded);
        let Some(logged_job) = self.jobs.get(&id).filter(|_| is_for_it) else { return Ok(()) };
        let overrun_ms = i64::from(self.config.reservation_overrun_minutes) * 60_000;
        let own = self.reservations.get(&logged_job.spec.reservation);
        let due = own.map(|own| own.overrun_end_ms.unwrap_or(own.end_ms + overrun_ms));
        require!(
            Order,
            due.is_some_and(|due| due <= self.time_ms),
            "job {id} is ended within {own:?}"
        );
        Ok(())
    }

    /// A job for which `CompleteWait` holds back the starts in a partition.
    fn completing(&self, partition: &str) -> Option<u64> {
        let wait_ms = Some(i64::from(self.config.complete_wait_s) * 1000).filter(|ms| *ms > 0)?;
        let by_partition = self.config.scheduler.is_some_and(|it| it.waits_by_partition);
        let nodes = |name: &str| {
            let found = self.config.partitions.iter().find(|it| it.name == name);
            found.map_or(&[][..], |it| &it.nodes)
        };
        let holds_back = |(_, other): &(&u64, &LoggedJob)| {
            let attempt = other.last();
            let theirs = attempt.allocation.iter().flat_map(|it| nodes(&it.partition));
            attempt.end.is_none()
                && attempt.stopped_ms.is_some_and(|since| self.time_ms < since + wait_ms)
                && (!by_partition || theirs.into_iter().any(|node| nodes(partition).contains(node)))
        };
        self.jobs.iter().find(holds_back).map(|(id, _)| *id)
    }

    /// Checks a job that is about to start.
    pub(super) fn check_start(&self, id: u64, allocation: &Allocation) -> RuleResult {
        let logged_job = &self.jobs[&id];
        let now = self.time_ms;
        let spec = &logged_job.spec;
        let starts = format!("job {id} starts");
        require!(
            Order,
            logged_job.tasks.len() <= 1,
            "{starts} with the tasks {:?}",
            logged_job.tasks
        );
        require!(Order, spec.begin_ms <= Some(now), "{starts} early");
        let has_its_least = spec.least_minutes <= spec.time_limit_minutes;
        require!(Order, has_its_least, "{starts} with less than its --time-min");
        let end = now + i64::from(spec.time_limit_minutes()) * 60_000;
        let is_late = spec.deadline_ms.is_some_and(|deadline| end > deadline);
        require!(Order, !is_late, "{starts} too late");
        let completing = self.completing(&allocation.partition);
        require!(Order, completing.is_none(), "{starts} while job {completing:?} is completing");
        self.check_partition(id, allocation)?;
        let is_met = self.dependency(logged_job, logged_job.tasks.first().copied());
        require!(Order, is_met == Some(true), "{starts} before {:?}", logged_job.dependency);

        let members = self.members(logged_job.family, None);
        let most = self.config.scheduler.unwrap_or_default().max_array_tasks as usize;
        let tasks: usize = members.iter().map(|member| member.tasks.len()).sum();
        require!(Order, most == 0 || tasks <= most, "{starts} in an array of {tasks} tasks");
        let running = members.iter().filter(|it| !it.has_ended() && it.last().allocation.is_some());
        let throttle =
            self.throttles.get(&logged_job.family).copied().filter(|throttle| *throttle > 0);
        let running = running.count() as u32;
        require!(
            Order,
            throttle.is_none_or(|it| running < it),
            "{starts} beside {running} of its array"
        );

        let own = self.reservations.get(&spec.reservation);
        let is_within = |own: &Reservation| {
            (own.start_ms..own.end_ms).contains(&now)
                && allocation.shares.iter().all(|share| own.nodes.contains(&share.node))
                && (own.users.is_empty() || own.users.contains(&logged_job.owner.name))
        };
        let is_entitled = spec.reservation.is_empty() || own.is_some_and(is_within);
        require!(Order, is_entitled, "{starts} outside its reservation {own:?}");
        let is_maintenance = |it: &Reservation| it.flags.is_some_and(|flags| flags.maintenance);
        for other in self.reservations.values() {
            let bars = own.is_none_or(|own| is_maintenance(other) && !is_maintenance(own));
            let meets =
                other.start_ms < own.map_or(end, |own| end.min(own.end_ms)) && now < other.end_ms;
            let takes_from = |share: &Share| {
                let Some(place) = other.nodes.iter().position(|node| *node == share.node) else {
                    return false;
                };
                let cpus = self
                    .config
                    .nodes
                    .iter()
                    .find(|it| it.name == share.node)
                    .map_or(0, |it| it.cpus);
                other.parts.get(place).is_none_or(|part| share.cpus.len() as u32 + part.cpus > cpus)
            };
            let shares = allocation.shares.iter().any(takes_from);
            require!(
                Order,
                !(bars && meets && shares),
                "{starts}, and may run into {}",
                other.name
            );
        }
        Ok(())
    }
}
