//! Which events a user may see, and what `PrivateData` removes from those.

use std::sync::Arc;

use muster_proto::v1::change::Entity;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Change, Config, Event, LoggedEvent, LuaFilter, User};
use muster_slurm::private_texts;
use muster_slurm::syntax::dependency;
use muster_slurm::units::{AttachmentName, JobId, Uid};

use super::annotate::{AnnotatedEvent, ended_in};
use super::changes::changes;
use crate::facts::Job;
use crate::facts::event_traits::{EventAudience, EventTraits, OtherJobMention};
use crate::policy::privacy::PrivacyFilter;

impl PrivacyFilter<'_> {
    /// Users see the events of their own requests, and whatever the commands that read the cluster
    /// would show them.
    pub fn sees_event(&self, AnnotatedEvent { logged, job, .. }: &AnnotatedEvent) -> bool {
        let is_them = |user: Option<&User>| user.is_some_and(|user| user.uid == self.user.uid);
        let kind = logged.event.as_ref().and_then(|event| event.kind.as_ref());
        self.is_auditing
            || is_them(logged.caller.as_ref().and_then(|caller| caller.user.as_ref()))
            || match kind.map_or(EventAudience::Job, |kind| EventTraits::of(kind).audience) {
                EventAudience::Everyone => true,
                EventAudience::Nobody => false,
                EventAudience::Job => job
                    .as_ref()
                    .is_some_and(|job| self.sees_job_of(Uid(job.owner.uid), &job.scope.account)),
                EventAudience::Owner(owner) => is_them(owner),
                EventAudience::NodeWatchers => !self.hidden.events,
                EventAudience::Reservation(reservation) => self.sees_reservation(reservation),
                EventAudience::AllReservations => !self.hidden.reservations,
                EventAudience::AllAssociations => !self.hidden.directory,
            }
    }

    /// An event that the reader [sees](Self::sees_event), with those of its changes that the reader may
    /// see. `find` looks up a live or ended job, and `read` reads an attachment of private texts.
    pub fn shown_event(
        &self,
        event: &AnnotatedEvent,
        find: impl Fn(JobId) -> Option<Arc<Job>>,
        read: impl Fn(AttachmentName) -> Option<Vec<String>>,
    ) -> LoggedEvent {
        let prepare = |event: &mut Event| {
            self.redact_event(event, &find);
            if let Some(texts) = event.kind.as_mut().and_then(private_texts::of_event) {
                private_texts::restore(texts, &read);
            }
        };
        let mut logged = event.logged.clone();
        logged.event.iter_mut().for_each(prepare);
        logged.amendments.iter_mut().for_each(|it| private_texts::restore(it, &read));
        let mut replaced = event.replaced.clone().filter(|replaced| {
            replaced.earlier.iter().all(|old| match &old.kind {
                Some(Kind::Reserved(old)) => self.is_auditing || self.sees_reservation(old),
                _ => true,
            })
        });
        if let Some(replaced) = &mut replaced {
            replaced.earlier.iter_mut().for_each(prepare);
            replaced.raw_usages.retain(|_| self.is_auditing || !self.hidden.usage);
        }
        if let Some(kind) = logged.event.as_ref().and_then(|event| event.kind.as_ref()) {
            logged.changes = changes(kind, replaced.as_deref());
            logged.changes.retain(|change| self.sees_change(change));
        }
        logged.ended = ended_in(replaced.as_deref());
        logged
    }

    /// Users see their own edits even while accounts are private. Of the earlier values, they see
    /// those of their own records and of the accounts that they coordinate today.
    fn sees_change(&self, change: &Change) -> bool {
        let (account, user) = match change.entity() {
            Entity::Account => (&*change.name, ""),
            Entity::User => ("", &*change.name),
            Entity::Association => (&*change.account, &*change.user),
            _ => return true,
        };
        self.is_auditing
            || !self.hidden.directory
            || !user.is_empty() && user == self.user.name
            || self.coordinates(account)
    }

    /// Removes the text of `job_submit.lua`, unless the reader may audit the cluster.
    pub fn redact_config(&self, config: &mut Config) {
        if let Some(filter) = config.lua_filter.as_mut().filter(|_| !self.is_auditing) {
            *filter = LuaFilter::default();
        }
    }

    /// Removes references to hidden jobs from an event. `find` looks up a live or ended job.
    fn redact_event(&self, event: &mut Event, find: impl Fn(JobId) -> Option<Arc<Job>>) {
        let mut kind = event.kind.as_mut();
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
