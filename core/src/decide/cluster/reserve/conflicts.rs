//! What other reservations and running jobs leave for a reservation.

use std::collections::BTreeSet;

use muster_proto::v1::{Refusal, Reservation};
use muster_slurm::recurrence;
use muster_slurm::refusal::{Code, refuse, refuse_with};

use crate::facts::Job;
use crate::index::reserved::flags;
use crate::index::{NodePosition, ResourceAmounts};
use crate::policy::overrun::expected_end;
use crate::state::State;

pub(super) struct Conflicts<'a> {
    state: &'a State,
    pub new: &'a Reservation,
    /// The reservation as it was, if its times include the new ones. What it had is not checked
    /// again, since an administrator may have extended a job there since.
    granted: Option<&'a Reservation>,
    /// The other reservations that have time in common with the new one, and may not share.
    rivals: BTreeSet<&'a str>,
}

impl<'a> Conflicts<'a> {
    pub fn new(state: &'a State, new: &'a Reservation, old: Option<&'a Reservation>) -> Self {
        let may_share = |it: &Reservation| flags(it).maintenance || flags(it).overlap;
        let is_rival = |other: &&Reservation| {
            other.name != new.name
                && !may_share(new)
                && !may_share(other)
                && recurrence::ever_overlap(new, other)
        };
        let includes = |old: &&Reservation| {
            old.start_ms <= new.start_ms
                && new.end_ms <= old.end_ms
                && old.recurrence == new.recurrence
        };
        let rivals = state.reservations().filter(is_rival).map(|rival| &*rival.name).collect();
        Self { state, new, granted: old.filter(includes), rivals }
    }

    /// Whether the reservation has the node, or a part of it, already.
    pub fn has(&self, node: NodePosition) -> bool {
        self.state.claims_on(node).any(|it| it.name == self.new.name)
    }

    /// Refuses unless the whole node can be reserved.
    pub fn check_whole(&self, node: NodePosition) -> Result<(), Code> {
        if self.granted.is_some_and(|old| old.parts.is_empty()) && self.has(node) {
            Ok(())
        } else if self.state.claims_on(node).any(|other| self.rivals.contains(&*other.name)) {
            Err(Code::ReservationOverlap)
        } else if self.jobs_on(node).next().is_some() {
            Err(Code::NodesBusy)
        } else {
            Ok(())
        }
    }

    /// The most that can be reserved of a node.
    pub fn room(&self, node: NodePosition) -> ResourceAmounts {
        let state = self.state;
        let is_rival = |other: &Reservation| self.rivals.contains(&*other.name);
        if state.reservations_on(node).iter().any(|other| is_rival(other)) {
            return ResourceAmounts::default();
        }
        let config = state.layout().node(node);
        let mut room = state.layout().capacity(node).clone();
        let parts = state.parts_of(node).iter().filter(|(other, _)| is_rival(other));
        parts.for_each(|(_, part)| room.subtract(part));
        let jobs = self.jobs_on(node).filter(|job| !self.rivals.contains(&*job.spec.reservation));
        for share in jobs.filter_map(Job::running).flat_map(|run| run.held()) {
            if share.node == config.name {
                room.subtract(&ResourceAmounts::of_share(&share, config));
            }
        }
        room
    }

    pub fn check_licenses(&self) -> Result<(), Refusal> {
        let Self { state, new, .. } = *self;
        let layout = state.layout();
        if new.licenses.is_empty() || self.granted.is_some_and(|old| old.licenses == new.licenses) {
            return Ok(());
        }
        let wanted = layout.licenses(&new.licenses);
        let mut room = layout.licenses(&state.config().licenses);
        if !room.covers(&wanted) {
            return Err(refuse(Code::InvalidLicense));
        }
        let rivals = self.rivals.iter().filter_map(|name| state.reservation(name));
        rivals.for_each(|rival| room.subtract(&layout.licenses(&rival.licenses)));
        let jobs = state.running().filter(|job| self.is_in_the_way(job));
        let jobs = jobs.filter(|job| !self.rivals.contains(&*job.spec.reservation));
        jobs.for_each(|job| room.subtract(&layout.licenses(&job.spec.licenses)));
        let busy =
            || refuse_with(Code::InvalidLicense, "jobs or other reservations have the licences");
        if room.covers(&wanted) { Ok(()) } else { Err(busy()) }
    }

    fn jobs_on(&self, node: NodePosition) -> impl Iterator<Item = &'a Job> {
        let jobs = self.state.usage(node).jobs().filter_map(|id| self.state.job(id));
        jobs.map(|job| &**job).filter(|job| self.is_in_the_way(job))
    }

    fn is_in_the_way(&self, job: &Job) -> bool {
        let end = expected_end(self.state, job);
        let start = recurrence::occurrence(self.new, self.state.now()).start;
        !flags(self.new).ignore_jobs && job.spec.reservation != self.new.name && end > Some(start)
    }
}
