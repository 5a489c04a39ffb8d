//! Finds the jobs that a start passed, and the cause for each.

use std::sync::Arc;

use super::confirm::Hindsight;
use super::line::Line;
use super::priority::false_priority;
use super::proof::Passing;
use super::room::MARGIN;
use super::start::Start;
use crate::facts::Job;
use crate::fairness::exception::{Cause, Verdict};
use crate::fairness::overrides::Favour;
use crate::fairness::queue::Waiting;
use crate::fairness::scope::AuditScope;
use crate::index::{fits_idle, is_within};
use crate::policy::priority::Priorities;
use crate::state::State;

#[derive(Default)]
pub struct OrderJudge {
    line: Line,
    pub hindsight: Hindsight,
}

/// What bears on the order of one start. `state` is the one in which the job last waited.
pub struct OrderCase<'a> {
    pub state: &'a State,
    pub start: &'a Start,
    pub favour: Option<&'a Favour>,
    pub scope: &'a AuditScope,
}

impl OrderJudge {
    /// The start's exceptions, each with the job that was passed. For a job of the scope, that is the
    /// gravest passing and any false priority. For another job, it is each passing of a job of the scope.
    pub fn judge(&mut self, case: &OrderCase) -> Vec<(Option<Arc<Job>>, Cause)> {
        let OrderCase { state, start, favour, scope } = *case;
        let priorities = self.line.renew(state);
        let Some(own) = start.turn(state, &priorities) else { return Vec::new() };
        let unfavoured = favour.and_then(|it| it.turn_without(state, &priorities, &own));
        let last = unfavoured.map_or(own.turn, |turn| turn.max(own.turn));
        let mut contenders = self.line.contenders((state, &priorities), start, last);
        contenders.retain(|it| it.is_ahead_of(&own) || it.turn < last);
        let is_own = scope.has_job(&start.job);
        let passed = match is_own {
            true => contenders.clone(),
            false => Self::watched(case, &priorities),
        };
        let mut causes = Vec::new();
        for other in passed.iter().filter(|it| is_another(it, start)) {
            let cause = if other.is_ahead_of(&own) {
                let Some(front) = other.front(state, &priorities) else { continue };
                let earlier = &contenders[..contenders.partition_point(|it| it.turn < front.turn)];
                self.cause(&Passing { state, start, passed: &front, earlier })
            } else {
                let is_overtaken = other.turn < last && other.permit(state).is_ok();
                let Some(favour) = favour.filter(|_| is_overtaken) else { continue };
                Cause::Override { index: favour.index, by: favour.by.clone() }
            };
            let is_gravest = is_own && cause.verdict() == Verdict::Unexplained;
            causes.push((Some(other.job.clone()), cause));
            if is_gravest {
                break;
            }
        }
        causes.sort_by(|(_, one), (_, other)| other.cmp(one));
        if !is_own {
            causes.dedup_by_key(|(job, _)| job.as_ref().map(|job| job.id()));
            return causes;
        }
        causes.truncate(1);
        let due = (own.turn.score.0, self.line.has_present_shares());
        causes
            .extend(false_priority(state, start, due, &self.hindsight.recent).map(|it| (None, it)));
        causes
    }

    /// The ways in which the scope's jobs wait for what the start takes.
    fn watched(
        OrderCase { state, start, scope, .. }: &OrderCase,
        priorities: &Priorities,
    ) -> Vec<Waiting> {
        let ways = scope.pending(state).flat_map(|job| Waiting::ways(state, priorities, job.id()));
        ways.filter(|way| start.is_contested_by(state, way)).collect()
    }

    fn cause(&mut self, passing: &Passing) -> Cause {
        let Passing { state, start, passed, .. } = *passing;
        if let Err(veto) = passed.permit(state) {
            return Cause::Limit(veto.reason());
        } else if passing.permit().is_none() {
            return Cause::Setting("of CompleteWait");
        } else if passing.proof().is_some() {
            let proof = self.hindsight.confirm(state, start, passed);
            return proof.map_or(Cause::MaybeStale, Cause::Passed);
        }
        let demand = &passed.group.demand;
        let in_service = |node| state.takes_jobs(node, |_| true) && is_within(state, demand, node);
        if !fits_idle(demand, passed.partition(state), state, in_service) {
            Cause::Outage
        } else if let Some(why) = passing.yields() {
            Cause::Setting(why)
        } else if !state.config().backfill {
            Cause::MaybeSilent
        } else if passing.is_first() && passed.job.spec.component.is_none() {
            self.cause_for_first(passing)
        } else {
            Cause::Backfill
        }
    }

    /// A backfill must leave the first job in line its soonest start.
    fn cause_for_first(&mut self, passing: &Passing) -> Cause {
        let Passing { state, start, .. } = *passing;
        let outlook = passing.outlook();
        let Some((soonest, nodes)) = self.line.soonest(&outlook) else { return Cause::Backfill };
        let at = state.now().max(*soonest) + MARGIN;
        let is_delayed = at < start.end
            && nodes.iter().any(|node| start.load_on(*node).is_some())
            && outlook.hopeful(at, Some(start)).is_none();
        match is_delayed {
            false => Cause::Backfill,
            true if passing.may_go_unbooked(soonest.since(state.now())) => {
                Cause::Setting("of the limits on backfill")
            }
            true => Cause::MaybeSilent,
        }
    }
}

/// A job does not pass itself, its own array, or another job's way that is only a preference.
fn is_another(other: &Waiting, start: &Start) -> bool {
    other.job.submitted_id() != start.job.submitted_id() && !other.group.variant.is_optional()
}
