//! What the events of the log have established. This is the bottom layer, and uses no other.
//!
//! The fold in `apply` is the only code that changes [`Facts`]. It uses no clock, float, local
//! setting or hash-map order, so all controllers get the same bytes. It reports each change as a
//! [`FactsChange`].

mod apply;
mod attachments;
mod change;
mod crontab;
pub mod event_traits;
mod expedited;
mod format;
mod gpu_errors;
mod hosts;
mod meters;
mod node;
mod outbox;
mod periods;
mod programs;
mod records;
mod replies;
mod waits;

use std::ops::RangeBounds;
use std::sync::Arc;

pub use apply::fields::ApplyError;
pub(crate) use apply::fields::need;
use attachments::AttachmentBytes;
pub use change::FactsChange;
pub use crontab::CrontabRecord;
pub use expedited::{ExpeditedJob, ExpeditedJobs};
pub use format::{FORMAT_VERSION, software};
pub use gpu_errors::RecentGpuErrors;
pub use hosts::{HostRegistry, Invitation};
use imbl::{OrdMap, OrdSet};
pub use meters::{Payer, UsageMeters, rate, rate_of};
use muster_proto::v1::{
    BatchId, Config, CronEntry, Founded, JobSpec, NodeRemarks, Outage, Reply, Reservation, User,
};
use muster_slurm::associations::Associations;
use muster_slurm::units::{AttachmentName, JobId, RequestId, Time, Uid};
pub use node::NodeRecord;
pub use outbox::MailOutbox;
pub use periods::ClosedPeriods;
pub use programs::DuePrograms;
pub use records::ended_row::EndedRow;
use records::interner::Interner;
pub use records::job::{ArrayPart, Job, JobEnd, JobPhase};
pub use records::labels::JobLabels;
use records::live_jobs::LiveJobs;
pub use records::live_unit::LiveUnit;
pub use records::payload::PayloadNames;
pub use records::run::{JobRun, Preemption, RunningStep, SuspensionTimes, UnitProgress};
pub use records::sizes::RunSize;
pub use records::sizing::{set_sizing, sizing_of};
use replies::RecentReplies;
use serde::{Deserialize, Serialize};
pub use waits::array_outcome::{ArrayOutcome, AwaitedStatus};
pub use waits::array_parts::ArrayParts;
pub use waits::dependency::{DependencyId, JobDependency, pairs_tasks};
pub use waits::dependents::DependentJobs;

/// All that is stored in a checkpoint and compared between controllers.
///
/// For each batch, the index layer calls `advance`, then `remember` for each request and `apply`
/// for each event, then `seal`. The fields are serialised in the order in which they are declared.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Facts {
    last_batch: Option<BatchId>,
    now: Time,
    /// The founding event, updated with the current format and CA.
    founded: Option<Arc<Founded>>,
    epoch: u64,
    hosts: HostRegistry,
    config: Arc<Config>,
    directory: Associations,
    meters: UsageMeters,
    closed_periods: ClosedPeriods,
    nodes: OrdMap<String, NodeRecord>,
    /// The nodes that the leader avoids or has drained for their failures.
    suspects: OrdSet<String>,
    /// The nodes that return to service by themselves, by the time of that.
    resumptions: OrdSet<(Time, String)>,
    /// The pending and running jobs. A job that ends leaves for the history.
    jobs: LiveJobs,
    array_outcomes: OrdMap<JobId, ArrayOutcome>,
    /// How many attempts have left for the history.
    endings: u64,
    /// How many changes have been made to the remarks on ended jobs, which the history has.
    remarks: u64,
    /// How many ended attempts have been credited. The history says which.
    credits: u64,
    /// Rises when a job is revived, imported or credited, and with each erasure. What was read from the
    /// history stays valid until this changes.
    history_revision: u64,
    reservations: OrdMap<String, Arc<Reservation>>,
    /// For each reservation, when one of its jobs last ended.
    reservation_uses: OrdMap<String, Time>,
    /// Since when each pending job under a limit on accruing jobs has gained priority by its age.
    accruing: OrdMap<JobId, Time>,
    expedited: ExpeditedJobs,
    /// The lowest and the highest id that are taken.
    issued: Option<(JobId, JobId)>,
    owner_keys: OrdMap<Uid, AttachmentName>,
    kept: AttachmentBytes,
    replies: RecentReplies,
    outbox: MailOutbox,
    programs: DuePrograms,
    crontabs: OrdMap<Uid, Arc<CrontabRecord>>,
    #[serde(skip)]
    owners: Interner<User>,
    #[serde(skip)]
    specs: Interner<JobSpec>,
    #[serde(skip)]
    labels: Interner<Vec<u8>>,
}

impl Facts {
    /// The time of the last batch.
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn last_batch(&self) -> Option<BatchId> {
        self.last_batch
    }

    pub fn founded(&self) -> Option<&Founded> {
        self.founded.as_deref()
    }

    pub fn format(&self) -> u32 {
        self.founded().map_or(FORMAT_VERSION, |founded| founded.format_version)
    }

    /// 0 unless the history has forked.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn hosts(&self) -> &HostRegistry {
        &self.hosts
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn shared_config(&self) -> Arc<Config> {
        self.config.clone()
    }

    pub fn is_configured(&self) -> bool {
        !self.config().cluster_name.is_empty()
    }

    pub fn directory(&self) -> &Associations {
        &self.directory
    }

    pub fn meters(&self) -> &UsageMeters {
        &self.meters
    }

    pub fn node(&self, name: &str) -> Option<&NodeRecord> {
        self.nodes.get(name)
    }

    pub(crate) fn node_remarks(&self, name: &str) -> NodeRemarks {
        let NodeRecord { comment, extra, instance_id, instance_type, .. } =
            self.node(name).cloned().unwrap_or_default();
        NodeRemarks { node: name.to_owned(), comment, extra, instance_id, instance_type }
    }

    pub fn outage(&self, name: &str) -> Option<&Outage> {
        self.node(name)?.outage.as_ref()
    }

    pub fn suspects(&self) -> &OrdSet<String> {
        &self.suspects
    }

    /// The next node that returns to service by itself, and when.
    pub fn next_resumption(&self) -> Option<&(Time, String)> {
        self.resumptions.get_min()
    }

    pub fn accruing(&self) -> &OrdMap<JobId, Time> {
        &self.accruing
    }

    pub fn expedited(&self) -> &ExpeditedJobs {
        &self.expedited
    }

    pub fn last_use_of(&self, reservation: &str) -> Option<Time> {
        self.reservation_uses.get(reservation).copied()
    }

    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> {
        self.reservations.values().map(|reservation| &**reservation)
    }

    pub(crate) fn shared_reservations(&self) -> impl Iterator<Item = &Arc<Reservation>> {
        self.reservations.values()
    }

    pub fn reservation(&self, name: &str) -> Option<&Reservation> {
        self.reservations.get(name).map(|reservation| &**reservation)
    }

    pub fn job(&self, id: JobId) -> Option<&Arc<Job>> {
        self.jobs.get(id)
    }

    pub fn jobs(&self, ids: impl RangeBounds<JobId>) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.range(ids)
    }

    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }

    /// The bytes of a user's large attachments that have not been erased.
    pub fn kept_bytes(&self, owner: Uid) -> u64 {
        self.kept.of(owner)
    }

    pub fn outbox(&self) -> &MailOutbox {
        &self.outbox
    }

    pub fn programs(&self) -> &DuePrograms {
        &self.programs
    }

    pub fn crontab(&self, owner: Uid) -> Option<&CrontabRecord> {
        self.crontabs.get(&owner).map(|crontab| &**crontab)
    }

    pub fn crontabs(&self) -> impl Iterator<Item = &CrontabRecord> {
        self.crontabs.values().map(|crontab| &**crontab)
    }

    /// The job's entry in its owner's crontab, if it has one.
    pub fn cron_entry(&self, job: &Job) -> Option<&CronEntry> {
        self.crontab(job.uid())?.entries.iter().find(|entry| entry.job == job.id().0)
    }

    pub fn history_revision(&self) -> u64 {
        self.history_revision
    }

    pub fn remarks(&self) -> u64 {
        self.remarks
    }

    pub fn credits(&self) -> u64 {
        self.credits
    }

    pub fn endings(&self) -> u64 {
        self.endings
    }

    /// Whether the job is live, or had ended by this state. The history may hold attempts that
    /// ended later.
    pub fn has_seen(&self, job: &Job) -> bool {
        job.end().is_none_or(|end| end.serial < self.endings)
    }

    pub fn next_job_id(&self) -> JobId {
        let after_last = self.issued.map_or(1, |(_, last)| last.0 + 1);
        JobId(after_last.max(self.config().first_job_id))
    }

    pub fn has_issued(&self, id: JobId) -> bool {
        self.issued.is_some_and(|(first, last)| (first..=last).contains(&id))
    }

    pub fn owner_key(&self, owner: Uid) -> Option<AttachmentName> {
        self.owner_keys.get(&owner).copied()
    }

    /// The reply to this request, if it has been answered.
    pub fn reply(&self, caller: Uid, request: RequestId) -> Option<Reply> {
        self.replies.get(caller, request)
    }

    pub fn array_parts(&self) -> &ArrayParts {
        self.jobs.array_parts()
    }

    pub fn dependents(&self) -> &DependentJobs {
        self.jobs.dependents()
    }

    /// Whether the lookups over the live jobs equal those that a checkpoint of these facts would give.
    pub(crate) fn has_true_lookups(&self) -> bool {
        self.jobs.has_true_lookups()
    }

    pub fn array_outcome(&self, job: JobId) -> Option<&ArrayOutcome> {
        self.array_outcomes.get(&job)
    }

    pub fn array(&self, job: JobId) -> Option<&ArrayOutcome> {
        self.array_outcome(job).filter(|array_outcome| array_outcome.is_array)
    }

    /// The status of a job, an array or a task that a live job waits for.
    pub fn awaited_status(&self, job: JobId, task: Option<u32>) -> AwaitedStatus {
        let of_live = |job: &Job| {
            let earlier = (job.restarts() > 0).then_some(job.submitted);
            AwaitedStatus {
                begun: earlier.or(job.run().map(|run| run.started)),
                ..AwaitedStatus::default()
            }
        };
        let of_array =
            self.array_outcome(job).map(|array_outcome| array_outcome.awaited_status(task));
        of_array.or_else(|| self.job(job).map(|job| of_live(job))).unwrap_or_default()
    }
}
