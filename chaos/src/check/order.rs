//! The audit's model of when and where a job may start: dependencies, throttles, times and reservations.

use std::collections::BTreeSet;

use muster_proto::v1::condition::Kind;
use muster_proto::v1::{Allocation, Condition, JobState, Reservation, TaskRange};

use super::log::{Audit, Story};
use super::{Verdict, require};

pub fn indexes(ranges: &[TaskRange]) -> BTreeSet<u32> {
    ranges.iter().flat_map(|it| (it.first..=it.last).step_by(it.step.max(1) as usize)).collect()
}

impl Audit {
    /// An upper bound, since it counts every form that a reservation has had in full.
    pub fn cpu_seconds_reserved_for(&self, user: &String) -> u64 {
        let kept = self.all_reservations.iter().filter(|it| it.users.contains(user)).map(|it| {
            let nodes = self.config.nodes.iter().filter(|node| it.nodes.contains(&node.name));
            let seconds = (it.end_ms / 1000 - it.start_ms / 1000).max(0) as u64;
            nodes.map(|node| u64::from(node.cpus) * seconds).sum::<u64>()
        });
        kept.sum()
    }

    /// The jobs of a family that hold a task, or any.
    fn members(&self, family: u64, task: Option<u32>) -> Vec<&Story> {
        let holds = |story: &&Story| task.is_none_or(|task| story.tasks.contains(&task));
        let family = self.families.get(&family).into_iter().flatten();
        family.map(|id| &self.jobs[id]).filter(holds).collect()
    }

    /// `None` while it may go either way.
    fn judge(&self, story: &Story, task: Option<u32>, condition: &Condition) -> Option<bool> {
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
            Kind::Singleton => self.has_its_turn(story).then_some(true),
        }
    }

    fn has_its_turn(&self, story: &Story) -> bool {
        let is_namesake = |other: &&Story| {
            (other.owner.uid, other.name()) == (story.owner.uid, story.name()) && !other.has_ended()
        };
        let namesakes = self.jobs.values().filter(is_namesake);
        let first = namesakes.min_by_key(|other| (other.last().allocation.is_none(), other.family));
        first.is_some_and(|first| first.family == story.family)
    }

    fn dependency(&self, story: &Story, task: Option<u32>) -> Option<bool> {
        let Some(dependency) = story.dependency.as_ref().filter(|it| !it.conditions.is_empty())
        else {
            return Some(true);
        };
        let verdicts: Vec<_> =
            dependency.conditions.iter().map(|it| self.judge(story, task, it)).collect();
        let decisive = Some(dependency.any);
        if verdicts.contains(&decisive) {
            decisive
        } else {
            (!verdicts.contains(&None)).then_some(!dependency.any)
        }
    }

    pub(super) fn has_failed_dependency(&self, story: &Story) -> bool {
        let tasks = story.tasks.iter().copied().map(Some);
        let mut tasks = tasks.chain(story.tasks.is_empty().then_some(None));
        tasks.all(|task| self.dependency(story, task) == Some(false))
    }

    /// Whether a job waits for something that can never be.
    pub fn is_hopeless(&self, story: &Story) -> bool {
        let reservation = &story.spec.reservation;
        let is_unreserved = !reservation.is_empty() && !self.reservations.contains_key(reservation);
        story.last().state() == JobState::Pending
            && (is_unreserved
                || self.has_failed_dependency(story)
                || self.is_barred_everywhere(story))
    }

    /// For a job that is about to start.
    pub(super) fn check_start(&self, id: u64, allocation: &Allocation) -> Verdict {
        let (story, now) = (&self.jobs[&id], self.time_ms);
        let (spec, starts) = (&story.spec, format!("job {id} starts"));
        require!(Order, story.tasks.len() <= 1, "{starts} with the tasks {:?}", story.tasks);
        require!(Order, spec.begin_ms <= Some(now), "{starts} early");
        let end = now + i64::from(spec.time_limit_minutes()) * 60_000;
        let is_late = spec.deadline_ms.is_some_and(|deadline| end > deadline);
        require!(Order, !is_late, "{starts} too late");
        self.check_partition(id, allocation)?;
        let verdict = self.dependency(story, story.tasks.first().copied());
        require!(Order, verdict == Some(true), "{starts} before {:?}", story.dependency);

        let members = self.members(story.family, None);
        let running = members.iter().filter(|it| !it.has_ended() && it.last().allocation.is_some());
        let throttle = self.throttles.get(&story.family).copied().filter(|throttle| *throttle > 0);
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
                && (own.users.is_empty() || own.users.contains(&story.owner.name))
        };
        let is_entitled = spec.reservation.is_empty() || own.is_some_and(is_within);
        require!(Order, is_entitled, "{starts} outside its reservation {own:?}");
        let is_maintenance = |it: &Reservation| it.flags.is_some_and(|flags| flags.maintenance);
        for other in self.reservations.values() {
            let bars = own.is_none_or(|own| is_maintenance(other) && !is_maintenance(own));
            let meets =
                other.start_ms < own.map_or(end, |own| end.min(own.end_ms)) && now < other.end_ms;
            let shares = allocation.shares.iter().any(|share| other.nodes.contains(&share.node));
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
