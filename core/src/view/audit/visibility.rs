//! Which events a user may see, and what `PrivateData` removes from those.

use std::sync::Arc;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Config, LoggedEvent, LuaFilter, User};
use muster_slurm::syntax::dependency;
use muster_slurm::units::{JobId, Uid};

use super::annotate::AnnotatedEvent;
use crate::facts::Job;
use crate::facts::event_traits::{EventAudience, EventTraits, OtherJobMention};
use crate::policy::privacy::PrivacyFilter;

impl PrivacyFilter<'_> {
    /// Users see the events of their own requests, and whatever the commands that read the cluster
    /// would show them.
    pub fn sees_event(&self, AnnotatedEvent { logged, job }: &AnnotatedEvent) -> bool {
        let is_them = |user: Option<&User>| user.is_some_and(|user| user.uid == self.user.uid);
        let kind = logged.event.as_ref().and_then(|event| event.kind.as_ref());
        self.is_auditing
            || is_them(logged.caller.as_ref().and_then(|caller| caller.user.as_ref()))
            || match kind.map_or(EventAudience::Job, |kind| EventTraits::of(kind).audience) {
                EventAudience::Everyone => true,
                EventAudience::Nobody => false,
                EventAudience::Job => job
                    .as_ref()
                    .is_some_and(|job| self.sees_job_of(Uid(job.owner.uid), &job.account)),
                EventAudience::Owner(owner) => is_them(owner),
                EventAudience::NodeWatchers => !self.hidden.events,
                EventAudience::Reservation(reservation) => self.sees_reservation(reservation),
                EventAudience::AllReservations => !self.hidden.reservations,
                EventAudience::AllAssociations => !self.hidden.directory,
            }
    }

    /// Removes the text of `job_submit.lua`, unless the reader may audit the cluster.
    pub fn redact_config(&self, config: &mut Config) {
        if let Some(filter) = config.lua_filter.as_mut().filter(|_| !self.is_auditing) {
            *filter = LuaFilter::default();
        }
    }

    /// Removes references to hidden jobs from an event. `find` looks up a live or ended job.
    pub fn redact_event(&self, logged: &mut LoggedEvent, find: impl Fn(JobId) -> Option<Arc<Job>>) {
        let mut kind = logged.event.as_mut().and_then(|event| event.kind.as_mut());
        if let Some(Kind::Configured(config)) = &mut kind {
            self.redact_config(config);
        }
        match kind.filter(|_| self.hidden.jobs).and_then(OtherJobMention::of) {
            Some(OtherJobMention::Preemptor(id)) => self.redact_id(id, &find),
            Some(OtherJobMention::Dependency(resolved, spec)) => {
                *resolved = dependency::parse(&spec.dependency).unwrap_or_default();
            }
            Some(OtherJobMention::Outage(outage)) => self.redact_outage(outage),
            None => {}
        }
    }
}
