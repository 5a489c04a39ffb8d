//! Decides whether a proof stands, given that the scheduler does not always work from the present state.
//!
//! A plan is made on a snapshot, and acted on for a few seconds. A costly plan stands for longer, and passes
//! go around its bookings. A pass over a long queue pauses, and goes on in a later state without going back.
//! Any pass may pause as it begins, if commands have filled the round.

use std::collections::BTreeMap;

use muster_slurm::units::{JobId, Time};

use super::proof::Passing;
use super::recent::{MEMORY, RecentStates};
use super::start::Start;
use crate::fairness::exception::Proof;
use crate::fairness::queue::{Waiting, group_count};
use crate::policy::preemption;
use crate::policy::priority::Priorities;
use crate::schedule::SLACK;
use crate::state::State;

/// Below this many groups times nodes, a pass is far within one slice. A group's own cost is that of so
/// many nodes.
const SHORT_PASS: usize = 10_000;
const GROUP_AS_NODES: usize = 50;

/// What is known of the time before a start.
#[derive(Default)]
pub struct Hindsight {
    pub recent: RecentStates,
    /// The state before the first of the starts that the scheduler is making now.
    pub round: Option<State>,
    /// When each waiting job of a long queue was first passed out of turn.
    passed_once: BTreeMap<JobId, Time>,
}

impl Hindsight {
    /// The proof that the start wronged the job `passed`, if it holds for every state that the scheduler may
    /// have worked from.
    pub fn confirm(&mut self, state: &State, start: &Start, passed: &Waiting) -> Option<Proof> {
        let now = state.now();
        let suspicion = prove(state, start, passed, Rigour::Alone)?;
        let may_pause = group_count(state) * (state.config().nodes.len() + GROUP_AS_NODES)
            >= SHORT_PASS
            || self.recent.has_gaps(now, SLACK);
        let always = |proof, rigour| {
            let is_any_moment = may_pause || proof == Proof::Delayed;
            let moments = self.recent.moments(now, if is_any_moment { MEMORY } else { SLACK });
            // A change of the configuration voids all that the scheduler had worked out.
            moments.filter(|it| std::ptr::eq(it.config(), state.config())).all(|moment| {
                if is_any_moment || proof == Proof::TookItsPlace && may_plan(&moment, start) {
                    prove(&moment, start, passed, rigour).is_some()
                } else {
                    !start.is_queued_in(&moment) || is_in_line(&moment, start, passed)
                }
            })
        };
        let was_in_line = self.round.as_ref().is_none_or(|round| is_in_line(round, start, passed));
        (was_in_line && always(suspicion, Rigour::Alone)).then_some(())?;
        let proof = prove(state, start, passed, Rigour::WholeQueue)?;
        always(proof, Rigour::WholeQueue).then_some(())?;
        if may_pause && proof == Proof::OutOfTurn {
            // A node that begins to answer while a pass is paused explains one such start.
            self.passed_once.retain(|id, _| state.job(*id).is_some_and(|job| job.is_pending()));
            let first = *self.passed_once.entry(passed.job.id()).or_insert(now);
            (first + SLACK < now).then_some(())?;
        }
        Some(proof)
    }
}

/// Whether a proof reckons with the jobs before the passed one, which costs a walk of all groups.
#[derive(Clone, Copy)]
enum Rigour {
    Alone,
    WholeQueue,
}

fn prove(state: &State, start: &Start, passed: &Waiting, rigour: Rigour) -> Option<Proof> {
    let priorities = Priorities::new(state.now());
    let front = passed.front(state, &priorities).filter(|it| it.job.id() == passed.job.id())?;
    front.is_ahead_of(&start.turn(state, &priorities)?).then_some(())?;
    let mut earlier = match rigour {
        Rigour::Alone => Vec::new(),
        Rigour::WholeQueue => Waiting::fronts(state, &priorities),
    };
    earlier.retain(|it| it.turn < front.turn);
    Passing { state, start, passed: &front, earlier: &earlier }.proof()
}

/// Whether the passed job was ahead of the started one, and free to start.
fn is_in_line(state: &State, start: &Start, passed: &Waiting) -> bool {
    let priorities = Priorities::new(state.now());
    let own = start.turn(state, &priorities);
    Waiting::ways(state, &priorities, passed.job.id()).iter().any(|way| {
        way.group == passed.group
            && own.as_ref().is_some_and(|own| way.is_ahead_of(own))
            && Passing { state, start, passed: way, earlier: &[] }.is_clear_of_limits()
    })
}

/// Whether a plan that was made on `state` could have had the start.
fn may_plan(state: &State, start: &Start) -> bool {
    let may_preempt =
        |job| preemption::terms(state, &start.job.spec.qos, start.partition(state), job).is_some();
    start.is_queued_in(state)
        && (start.portions.iter().all(|it| state.free(it.node).covers(&it.load))
            || state.running().any(may_preempt))
}
