//! The state of the audit's model, and the look-ups that all its checks use.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use muster_proto::v1::{
    AttemptId, BatchId, Config, JobState, Outage, ProgramDue, Request, Reservation, User,
};

use super::accounts::LoggedAccounts;
use super::job::{LoggedAttempt, LoggedJob};
use super::ledger::ResourceLedger;
use super::mail_queue::MailQueue;
use super::power::LoggedPower;
use crate::check::{Rule, RuleResult};

/// An independent model of the cluster, built from the log alone.
///
/// Start from the default value, and pass every committed entry to [`follow`](Self::follow) in order.
/// The fields then say what the log has established so far.
#[derive(Default)]
pub struct LogModel {
    pub jobs: BTreeMap<u64, LoggedJob>,
    /// The ids of the jobs that each submission has become, by the submitted id. An array becomes
    /// several.
    pub families: BTreeMap<u64, Vec<u64>>,
    pub(super) throttles: BTreeMap<u64, u32>,
    pub reservations: BTreeMap<String, Reservation>,
    /// Every form that a reservation has had.
    pub(super) all_reservations: Vec<Reservation>,
    /// The logged requests by user and request id, each with the format that it was logged in.
    pub requests: BTreeMap<(u32, Bytes), (Request, u32)>,
    pub format: u32,
    pub config: Config,
    pub accounts: LoggedAccounts,
    pub periods: Vec<super::periods::LoggedPeriod>,
    pub(super) capacities: Vec<super::goodput::LoggedCapacity>,
    pub(super) imported: Vec<muster_proto::v1::ImportedJob>,
    pub mail_queue: MailQueue,
    pub power: LoggedPower,
    /// The programs that are due, by serial number.
    pub programs: BTreeMap<u64, ProgramDue>,
    pub(super) last_program: u64,
    /// The jobs of each user's crontab.
    pub crontabs: BTreeMap<u32, Vec<u64>>,
    /// The nodes that are out of service.
    pub outages: BTreeMap<String, Outage>,
    /// The number of batches that were decided on a state that was never committed.
    pub void_batches: u64,
    /// The time of the last batch.
    pub time_ms: i64,
    /// The log index of each attachment's last erasure, by the attachment's name.
    pub erased: BTreeMap<Bytes, u64>,
    /// The attachments that were stored at format 1, and have not been erased since.
    pub(super) of_format_1: BTreeSet<Bytes>,
    /// The uid and job id of each logged read of a job's payload by someone other than its owner.
    pub readings: BTreeSet<(u32, u64)>,
    /// The proofs of the tokens for joining that have not been revoked.
    pub(super) invitations: BTreeSet<Bytes>,
    /// The node, time and Xid of each GPU error.
    pub gpu_errors: BTreeSet<(String, i64, u32)>,
    /// The index of the entry that is being applied.
    pub(super) index: u64,
    pub(super) last_batch: Option<BatchId>,
    /// The uid that founded the cluster, once the log has its first event.
    pub(super) operator: Option<u32>,
    pub(super) ledger: ResourceLedger,
}

impl LogModel {
    /// Whether a user may change what belongs to `owner` or, with `None`, to the cluster.
    pub fn may(&self, uid: u32, owner: Option<u32>) -> bool {
        [Some(0), self.operator, owner].contains(&Some(uid))
    }

    /// Returns the attempt that an event names, which must be in one of the states `from`.
    pub(super) fn attempt(
        &mut self,
        id: Option<AttemptId>,
        from: &[JobState],
        happens: &str,
    ) -> RuleResult<&mut LoggedAttempt> {
        let AttemptId { job, attempt: number } = id.unwrap_or_default();
        let found = self
            .jobs
            .get_mut(&job)
            .and_then(|logged_job| logged_job.attempts.get_mut(number as usize));
        let state = found.as_ref().map(|attempt| attempt.state());
        found.filter(|attempt| from.contains(&attempt.state())).ok_or_else(|| {
            let what = format!("attempt {number} of job {job} {happens} from the state {state:?}");
            Rule::LegalTransitions.broken(what)
        })
    }

    /// Panics if there is no such job.
    pub(super) fn logged_job(&mut self, job: u64) -> &mut LoggedJob {
        self.jobs.get_mut(&job).expect("the job has an attempt")
    }

    /// Returns a job's last attempt, which must be in one of the states `from`.
    pub(super) fn latest(
        &mut self,
        job: u64,
        from: &[JobState],
        happens: &str,
    ) -> RuleResult<&mut LoggedAttempt> {
        let attempt =
            self.jobs.get(&job).map_or(0, |logged_job| logged_job.attempts.len() as u32 - 1);
        self.attempt(Some(AttemptId { job, attempt }), from, happens)
    }
}

pub(super) fn caller(request: &Request) -> User {
    request.caller.as_ref().and_then(|caller| caller.user.clone()).unwrap_or_default()
}
