//! Decides from the lease in the spool whether a unit must be frozen. This works
//! without an agent.

use std::time::{Duration, Instant};

use muster_proto::v1::job_spec::Kind;
use muster_slurm::shape::may_move;

use crate::machine::uptime;
use crate::node::lease::{Lease, Uptime};
use crate::spool::{UnitFolder, lease};
use crate::supervisor::error_line::log;
use crate::supervisor::job::LaunchedJob;

/// The lease is reread this often, because it can be granted, renewed or shortened at any time.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct LeaseFreezer<'a> {
    job: &'a LaunchedJob,
    folder: &'a UnitFolder,
    /// The last lease that was read intact.
    lease: Lease,
    is_frozen: bool,
    pub next_check: Instant,
    /// When an agent without leases was first seen. Every agent looks like one for a moment as it
    /// starts.
    old_agent_since: Option<Instant>,
    /// A grant that no longer counts, because an agent of a release without leases has taken over
    /// and will never renew it.
    void_grant: Option<Uptime>,
}

impl<'a> LeaseFreezer<'a> {
    /// Returns `None` for a job that can never be requeued, and does not outlive a node.
    pub fn new(job: &'a LaunchedJob, folder: &'a UnitFolder) -> Option<Self> {
        (job.spec.kind() == Kind::Batch || job.spec.no_kill).then(|| Self {
            job,
            folder,
            lease: Lease::default(),
            is_frozen: false,
            next_check: Instant::now(),
            old_agent_since: None,
            void_grant: None,
        })
    }

    /// Rereads the lease, and returns whether the unit must be frozen now.
    pub fn must_freeze(&mut self) -> bool {
        let now = Instant::now();
        let spool = self.folder.spool();
        if let Some(lease) = lease::read(spool) {
            self.lease = lease;
        }
        let end = self.lease.freezes_at(self.job.attempt.job, may_move(&self.job.spec));
        let end = end.filter(|_| self.void_grant != Some(self.lease.granted_at()));
        let left = end.map_or(Duration::MAX, |end| end.saturating_sub(uptime()));
        self.next_check =
            now + if left.is_zero() { CHECK_INTERVAL } else { left.min(CHECK_INTERVAL) };

        if left.is_zero() && lease::has_agent_without_leases(spool) {
            if now >= *self.old_agent_since.get_or_insert(now) + CHECK_INTERVAL {
                self.void_grant = Some(self.lease.granted_at());
                self.is_frozen = false;
            }
        } else {
            self.old_agent_since = None;
            self.is_frozen = left.is_zero();
        }
        self.is_frozen
    }

    /// Writes the job's total frozen time to the spool, for the agent to report.
    pub fn report(&self, frozen: Duration) {
        if self.job.step.is_none()
            && let Err(error) = lease::keep_frozen_for(self.folder, frozen)
        {
            log(self.folder, &error);
        }
    }
}
