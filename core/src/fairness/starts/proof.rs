//! Proves, for one state, that a start wronged a job that was ahead of it.
//!
//! The log does not say which nodes were answering. It shows only that those of the start were. So a proof
//! must hold whichever of the other nodes were silent.

use std::time::Duration;

use muster_proto::v1::SchedulerParameters;
use muster_slurm::units::Minutes;

use super::room::{MARGIN, Outlook};
use super::start::{Start, share_a_license};
use crate::fairness::exception::Proof;
use crate::fairness::queue::Waiting;
use crate::index::{NodePortion, fits_idle, is_open, is_within, reserved};
use crate::policy::limits::JobLimits;
use crate::policy::priority::shown;
use crate::schedule::{StartPermit, waiting_partitions};
use crate::state::State;

/// A start, and the first job of a group that it passed.
pub struct Passing<'a> {
    pub state: &'a State,
    pub start: &'a Start,
    pub passed: &'a Waiting,
    /// The first jobs of the groups before `passed`. With fewer than all, a proof is only a suspicion.
    pub earlier: &'a [Waiting],
}

impl<'a> Passing<'a> {
    pub fn proof(&self) -> Option<Proof> {
        let permit = self.permit().filter(|_| self.passed.job.spec.component.is_none())?;
        if self.is_out_of_turn(&permit) {
            Some(Proof::OutOfTurn)
        } else if self.took_its_place(&permit) {
            Some(Proof::TookItsPlace)
        } else {
            self.is_delayed(&permit).then_some(Proof::Delayed)
        }
    }

    /// `None` if a limit, a rule of access or `CompleteWait` holds the passed job.
    pub fn permit(&self) -> Option<StartPermit<'a>> {
        let waits = waiting_partitions(self.state).contains(&self.passed.partition);
        self.passed.permit(self.state).ok().filter(|_| !waits)
    }

    /// Whether no limit can have stopped the passed job, even as it was placed. A pass tries a job only once,
    /// so the nodes on which the job broke a limit may have been taken since.
    pub fn is_clear_of_limits(&self) -> bool {
        let Some(permit) = self.permit() else { return false };
        let (outlook, now) = (self.outlook(), self.state.now());
        !permit.has_limits()
            || outlook.hopeful(now, None).is_none_or(|portions| {
                permit.covers(&portions).is_ok() && outlook.hopeful(now, Some(self.start)).is_none()
            })
    }

    /// Why the passed job keeps no nodes from the jobs behind it, if that is so.
    pub fn yields(&self) -> Option<&'static str> {
        let Self { state, passed, .. } = *self;
        let demand = &passed.group.demand;
        let SchedulerParameters { min_age_s, min_priority, .. } = self.parameters();
        let span = reserved::span(state, demand, state.now());
        let is_clear = |node| is_open(state, demand, node, &span);
        if passed.group.keeps_nothing {
            Some("its QOS has NoReserve")
        } else if state.now().since(passed.rank.since).as_secs() < min_age_s.into() {
            Some("of bf_min_age_reserve")
        } else if shown(passed.turn.score.0) < min_priority {
            Some("of bf_min_prio_reserve")
        } else if state.config().backfill {
            None
        } else if !demand.licenses.counts.is_empty() {
            Some("it may wait for a licence")
        } else {
            (!fits_idle(demand, passed.partition(state), state, is_clear))
                .then_some("it waits for nodes that are reserved or kept")
        }
    }

    /// Whether `SchedulerParameters` may keep a plan from booking the passed job that far ahead.
    pub fn may_go_unbooked(&self, wait: Duration) -> bool {
        let window = Minutes(self.parameters().window_minutes);
        self.may_go_untried()
            || window.0 > 0 && wait + MARGIN > window.horizon()
            || self.state.config().backfill_reservations > 0
                && self.rivals().any(|rival| rival.partition == self.passed.partition)
    }

    /// Whether no job before the passed one wants the nodes of the start, or the passed job's licences.
    pub fn is_first(&self) -> bool {
        !self.rivals().any(|rival| {
            self.start.nodes().any(|node| rival.contends_for(self.state, node))
                || share_a_license(&rival.group.demand, &self.passed.group.demand)
        })
    }

    pub fn outlook(&self) -> Outlook<'a> {
        Outlook { state: self.state, waiting: self.passed }
    }

    /// Outside backfill, a job that does not fit keeps all the nodes that it could use.
    fn is_out_of_turn(&self, permit: &StartPermit) -> bool {
        let Self { state, start, passed, .. } = *self;
        let demand = &passed.group.demand;
        let backfills = state.config().backfill;
        let span = reserved::span(state, demand, state.now());
        let is_kept = |node| {
            start.load_on(node).is_some()
                && state.takes_jobs(node, |_| true)
                && is_within(state, demand, node)
                && (backfills || is_open(state, demand, node, &span))
        };
        // A job that fits may break a limit only as it is placed, and then keeps nothing.
        let is_within_limits = || {
            !permit.has_limits()
                || self.outlook().hopeful(state.now(), None).is_none()
                || self.needs_what_was_taken(permit, self.fit_on_its_nodes())
        };
        (!backfills || start.claims_order && passed.partition == start.partition)
            && self.yields().is_none()
            && fits_idle(demand, passed.partition(state), state, is_kept)
            && is_within_limits()
    }

    /// A job that is first for the nodes must get them if it fits. Any other job must if it needs no more
    /// than the start took, since then whatever let the start go ahead would have let that job.
    fn took_its_place(&self, permit: &StartPermit) -> bool {
        let fit = match self.is_first() {
            true => self.fit_on_its_nodes(),
            false if self.asks_no_more() => self.outlook().sure_now(|it| self.start.load_on(it)),
            false => None,
        };
        self.needs_what_was_taken(permit, fit)
    }

    /// Wherever a plan booked the passed job, it was no later than the nodes of the start alone allow. If
    /// there is no room beside the start even then, the start ran into that booking.
    fn is_delayed(&self, permit: &StartPermit) -> bool {
        let Self { state, start, passed, .. } = *self;
        let (spec, demand) = (&passed.job.spec, &passed.group.demand);
        let waits_once = spec.partitions.len() == 1 && spec.qos_choices.is_empty();
        let is_booked = state.config().backfill
            && waits_once
            && demand.licenses.counts.is_empty()
            && demand.max_cpus_per_node.is_none()
            && self.is_first()
            && self.yields().is_none();
        let booking = is_booked.then(|| self.outlook().sure_later(start)).flatten();
        booking.is_some_and(|(at, portions)| {
            !self.may_go_unbooked(at.since(state.now()))
                && self.is_sure_of(permit, &portions)
                && self.outlook().hopeful(at + MARGIN, Some(start)).is_none()
        })
    }

    fn fit_on_its_nodes(&self) -> Option<Vec<NodePortion>> {
        let all = |node| self.start.load_on(node).map(|_| self.state.layout().capacity(node));
        self.outlook().sure_now(all)
    }

    /// Whether the passed job could have had `fit` now, and has no room now beside the start.
    fn needs_what_was_taken(&self, permit: &StartPermit, fit: Option<Vec<NodePortion>>) -> bool {
        fit.is_some_and(|portions| self.is_sure_of(permit, &portions))
            && self.outlook().hopeful(self.state.now(), Some(self.start)).is_none()
    }

    /// Whether the passed job asks for no more time and licences than the start, on no harder terms.
    fn asks_no_more(&self) -> bool {
        let Self { state, start, passed, .. } = *self;
        let demand = &passed.group.demand;
        reserved::span(state, demand, state.now()).end <= start.end
            && (demand.time_limit <= start.demand.time_limit)
            && start.demand.licenses.covers(&demand.licenses)
            && demand.reservation == start.demand.reservation
            && demand.max_cpus_per_node.is_none()
            && !self.may_go_untried()
            && !self
                .rivals()
                .chain([passed])
                .any(|it| it.group.sharing.excludes_others || it.job.spec.component.is_some())
    }

    /// Whether the portions are within the job's limits, whatever was booked before its turn. A plan counts
    /// booked jobs against limits, and books a job or an array's throttle only once.
    fn is_sure_of(&self, permit: &StartPermit, portions: &[NodePortion]) -> bool {
        let Self { state, passed, .. } = *self;
        let job = &passed.job;
        let limits = JobLimits::new(state, job.uid(), &job.spec, &passed.partition(state).config);
        let limited = Vec::from_iter(limits.scopes());
        let counts_against_it = |rival: &Waiting| {
            let other = &rival.job;
            other.submitted_id() == job.submitted_id()
                || !limited.is_empty() && other.spec.component.is_some()
                || !limited.is_empty()
                    && (state.scopes(other.uid(), &other.spec, other.partitions()).iter())
                        .any(|scope| limited.contains(scope))
        };
        permit.covers(portions).is_ok() && !self.rivals().any(counts_against_it)
    }

    /// The earlier jobs that may keep or book anything.
    fn rivals(&self) -> impl Iterator<Item = &'a Waiting> {
        let (state, stops_at_limits) = (self.state, self.parameters().stops_at_limits);
        self.earlier.iter().filter(move |it| {
            stops_at_limits || it.job.spec.component.is_some() || it.permit(state).is_ok()
        })
    }

    fn may_go_untried(&self) -> bool {
        let most = self.parameters();
        let of_users = [most.tries_per_user, most.tries_per_user_and_partition];
        [most.tries, most.tries_per_association, most.tries_per_partition] != [0; 3]
            || of_users != [0; 2]
    }

    fn parameters(&self) -> SchedulerParameters {
        self.state.config().scheduler.unwrap_or_default()
    }
}
