//! Works out who gained by an override and who waited, from the queue before and after it and from the jobs
//! that start next.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_proto::v1::event::Kind;
use muster_proto::v1::r#override::Kind as OverrideKind;
use muster_proto::v1::{
    Affected, Allocation, LoggedEvent, MovedJob, NextStart, Override, Reservation,
};
use muster_slurm::units::{JobId, Time};

use super::places::{PLACES_COMPARED, Pools, Shift, compare};
use crate::facts::Job;
use crate::fairness::AFTERMATH;
use crate::fairness::scope::{AuditScope, NamedJob, user_name};
use crate::index::{NodePosition, overlaps, reserved};
use crate::state::State;

/// How many jobs, users and accounts each side names.
const NAMED: usize = 10;
const NEXT_STARTS: usize = 5;

/// The events of one request that make an override.
pub struct OverrideRequest {
    pub kind: OverrideKind,
    pub first: LoggedEvent,
    pub more_events: u64,
    pub jobs: BTreeSet<JobId>,
    pub before: State,
}

/// An override whose next starts are still being noted.
pub struct OverrideEffect {
    found: Override,
    time: Time,
    gained: Side,
    waited: Side,
    /// The partitions whose next starts are noted.
    partitions: BTreeSet<String>,
    /// The nodes of suspended jobs. A job that starts on one has gained.
    vacated: BTreeSet<String>,
    /// Whether the override concerns the scope's jobs, and its users.
    has_job: bool,
    has_user: bool,
}

#[derive(Default)]
struct Side {
    /// Each job with its places before and after.
    jobs: BTreeMap<JobId, (Arc<Job>, [Option<usize>; 2])>,
    users: BTreeSet<String>,
    accounts: Vec<String>,
}

impl OverrideEffect {
    pub fn new(request: OverrideRequest, after: &State, scope: &AuditScope) -> Self {
        let OverrideRequest { kind, first, more_events, jobs, before } = request;
        let pools = Pools::new(after);
        let watched = scope.pending(after).map(|job| job.id());
        let shifts =
            compare(&pools, [&before, after], watched.chain(jobs.iter().copied()).collect());
        let targets = Vec::from_iter(jobs.iter().filter_map(|id| after.job(*id)));
        let caller = first.caller.as_ref().and_then(|caller| caller.user.as_ref());
        let mut effect = Self {
            time: after.now(),
            gained: Side::default(),
            waited: Side::default(),
            partitions: BTreeSet::new(),
            vacated: BTreeSet::new(),
            has_job: scope.jobs.is_empty() || targets.iter().any(|job| scope.has_job(job)),
            has_user: caller.is_some_and(|user| scope.has_user(user))
                || targets.iter().any(|job| scope.has_user(&job.owner)),
            found: Override { kind: kind.into(), more_events, ..Override::default() },
        };
        for shift in &shifts {
            let [before, after] = [shift.before, shift.after].map(|it| it.unwrap_or(usize::MAX));
            match after.cmp(&before) {
                Ordering::Less => effect.gained.add_shift(shift),
                Ordering::Greater => effect.waited.add_shift(shift),
                Ordering::Equal => {}
            }
        }
        targets.iter().for_each(|job| effect.add_target(job, after, &shifts));
        match first.event.as_ref().and_then(|event| event.kind.as_ref()) {
            Some(Kind::Reserved(new)) => effect.add_reservation(new, false, after, &shifts),
            Some(Kind::Unreserved(name)) => {
                let old = before.reservation(name).into_iter();
                old.for_each(|old| effect.add_reservation(old, true, after, &shifts));
            }
            _ => {}
        }
        let sides = effect.gained.jobs.values().chain(effect.waited.jobs.values());
        effect.partitions = pools.around(sides.flat_map(|(job, _)| job.partitions()));
        effect.found.event = Some(first);
        effect
    }

    /// Adds what the override does to one of its own jobs, apart from the job's place.
    fn add_target(&mut self, job: &Arc<Job>, state: &State, shifts: &[Shift]) {
        let nodes = job.running().into_iter().flat_map(|run| run.nodes());
        let kind = self.found.kind();
        if kind == OverrideKind::TimeLimit {
            self.gained.add(job);
            let nodes = positions(state, nodes);
            contenders(state, shifts, &nodes).for_each(|shift| self.waited.add_shift(shift));
        } else if matches!(kind, OverrideKind::Hold | OverrideKind::Suspend) {
            self.waited.add(job);
            self.vacated.extend(nodes.filter(|_| kind == OverrideKind::Suspend).map(String::from));
        }
    }

    /// A reservation is for its users, and against the jobs that would run into it. Its deletion is the reverse.
    fn add_reservation(
        &mut self,
        it: &Reservation,
        is_deleted: bool,
        state: &State,
        shifts: &[Shift],
    ) {
        let (inside, outside) = match is_deleted {
            false => (&mut self.gained, &mut self.waited),
            true => (&mut self.waited, &mut self.gained),
        };
        inside.users.extend(it.users.iter().cloned());
        inside.accounts.extend(it.accounts.iter().take(NAMED).cloned());
        let nodes = positions(state, it.nodes.iter().map(String::as_str));
        for shift in contenders(state, shifts, &nodes) {
            let demand = shift.way.as_ref().map(|way| &way.group.demand);
            let span = demand.map(|demand| reserved::span(state, demand, state.now()));
            if shift.job.spec.reservation == it.name {
                inside.add_shift(shift);
            } else if span.is_some_and(|span| overlaps(it, &span)) {
                outside.add_shift(shift);
            }
        }
    }

    pub fn note_start(&mut self, job: &Arc<Job>, allocation: &Allocation, logged: &LoggedEvent) {
        if self.is_complete(Time(logged.time_ms))
            || !self.partitions.contains(&allocation.partition)
        {
            return;
        }
        let NamedJob { id, user } = (&**job).into();
        let LoggedEvent { index, time_ms, .. } = *logged;
        self.found.started_next.push(NextStart { id, user, index, time_ms });
        if allocation.shares.iter().any(|share| self.vacated.contains(&share.node)) {
            self.gained.add(job);
        }
    }

    pub fn is_complete(&self, now: Time) -> bool {
        self.partitions.is_empty()
            || self.found.started_next.len() == NEXT_STARTS
            || now > self.time + AFTERMATH
    }

    /// `None` if the override is outside the scope.
    pub fn finish(self, scope: &AuditScope) -> Option<Box<Override>> {
        let sides = [&self.gained, &self.waited];
        let jobs = || sides.iter().flat_map(|side| side.jobs.values()).map(|(job, _)| job);
        let is_named = |name| sides.iter().any(|side| side.users.contains(name));
        let has_job = self.has_job || jobs().any(|job| scope.has_job(job));
        let has_user = self.has_user
            || jobs().any(|job| scope.has_user(&job.owner))
            || scope.users.iter().any(is_named);
        let [gained, waited] = sides.map(|side| Some(side.summary(scope)));
        (has_job && has_user).then(|| Box::new(Override { gained, waited, ..self.found }))
    }
}

impl Side {
    fn add(&mut self, job: &Arc<Job>) {
        self.jobs.entry(job.id()).or_insert((job.clone(), [None; 2]));
    }

    fn add_shift(&mut self, Shift { job, before, after, .. }: &Shift) {
        self.jobs.entry(job.id()).or_insert((job.clone(), [*before, *after]));
    }

    /// Names the scope's own jobs and users first, and then those nearest to the head of the queue.
    fn summary(&self, scope: &AuditScope) -> Affected {
        let mut jobs = Vec::from_iter(self.jobs.values());
        jobs.sort_by_key(|(job, places)| {
            let is_asked_for = scope.has_job(job) && scope.has_user(&job.owner);
            (!is_asked_for, places.iter().flatten().min().copied())
        });
        let mut seen = BTreeSet::new();
        let owners = jobs.iter().map(|(job, _)| user_name(&job.owner));
        let users = owners.chain(self.users.iter().cloned()).filter(|it| seen.insert(it.clone()));
        let users = Vec::from_iter(users);
        let named = jobs.iter().take(NAMED).map(|(job, places)| {
            let NamedJob { id, user } = (&**job).into();
            let [place_before, place_after] =
                places.map(|place| Some(place?.min(PLACES_COMPARED + 1) as u32));
            MovedJob { id, user, place_before, place_after }
        });
        Affected {
            jobs: named.collect(),
            more_jobs: jobs.len().saturating_sub(NAMED) as u64,
            more_users: users.len().saturating_sub(NAMED) as u64,
            users: users.into_iter().take(NAMED).collect(),
            accounts: self.accounts.clone(),
        }
    }
}

fn positions<'a>(state: &State, names: impl Iterator<Item = &'a str>) -> Vec<NodePosition> {
    names.filter_map(|name| state.layout().find_node(name)).collect()
}

/// The waiting jobs that could run on any of the nodes.
fn contenders<'a>(
    state: &State,
    shifts: &'a [Shift],
    nodes: &[NodePosition],
) -> impl Iterator<Item = &'a Shift> {
    shifts.iter().filter(move |shift| {
        shift.way.as_ref().is_some_and(|way| nodes.iter().any(|it| way.contends_for(state, *it)))
    })
}
