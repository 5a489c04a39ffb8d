//! Whether a unit of a batch job must be frozen, judged by the lease in the spool. It needs no agent.

use std::time::{Duration, Instant};

use muster_proto::v1::job_spec::Kind;

use super::job::Job;
use crate::lease;
use crate::machine::uptime;
use crate::node::lease::{Lease, Uptime};
use crate::spool::Folder;

/// A lease can begin, be renewed or be shortened at any time.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Freezer<'a> {
    job: &'a Job,
    folder: &'a Folder,
    /// The last that was read whole.
    lease: Lease,
    is_frozen: bool,
    pub next_look: Instant,
    /// Any agent seems to know no leases for a moment as it starts.
    old_agent_since: Option<Instant>,
    /// The grant that an agent of the last release came after, and will never renew.
    void_grant: Option<Uptime>,
}

impl<'a> Freezer<'a> {
    /// `None` for a job that can never be requeued.
    pub fn new(job: &'a Job, folder: &'a Folder) -> Option<Self> {
        (job.spec.kind() == Kind::Batch).then(|| Self {
            job,
            folder,
            lease: Lease::default(),
            is_frozen: false,
            next_look: Instant::now(),
            old_agent_since: None,
            void_grant: None,
        })
    }

    /// Returns whether the unit must be frozen now.
    pub fn look(&mut self) -> bool {
        let (now, spool) = (Instant::now(), self.folder.spool());
        if let Some(lease) = lease::read(spool) {
            self.lease = lease;
        }
        let end = self.lease.freezes_at(self.job.attempt.job, self.job.spec.requeue());
        let end = end.filter(|_| self.void_grant != Some(self.lease.granted_at()));
        let left = end.map_or(Duration::MAX, |end| end.saturating_sub(uptime()));
        self.next_look = now + if left.is_zero() { LOOK_INTERVAL } else { left.min(LOOK_INTERVAL) };

        if left.is_zero() && lease::has_agent_without_leases(spool) {
            if now >= *self.old_agent_since.get_or_insert(now) + LOOK_INTERVAL {
                (self.void_grant, self.is_frozen) = (Some(self.lease.granted_at()), false);
            }
        } else {
            (self.old_agent_since, self.is_frozen) = (None, left.is_zero());
        }
        self.is_frozen
    }

    /// Leaves the time for which a job has been frozen where its agent finds it.
    pub fn report(&self, frozen: Duration) {
        if self.job.step.is_none()
            && let Err(error) = lease::keep_frozen_for(self.folder, frozen)
        {
            super::log(self.folder, &error);
        }
    }
}
