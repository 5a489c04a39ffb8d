//! The cluster's state: the facts that the log has established, and indexes computed from them.
//!
//! A clone costs a few pointers, so a snapshot is taken wherever one is convenient.

mod apply;
mod awaited;
mod dependents;
mod edits;
mod holdings;
mod hostnames;
mod hosts;
mod imports;
mod index;
mod invariants;
mod job;
mod jobs;
mod kin;
mod layout;
mod live;
mod load;
mod meters;
mod named;
mod places;
mod replies;
mod run;
mod saved;
mod stored;
mod tally;
mod thaw;
mod timers;
mod usage;

use std::collections::BTreeSet;
use std::ops::RangeBounds;
use std::sync::Arc;

pub use apply::{ApplyError, FORMAT_VERSION, software};
pub use awaited::{Awaited, pairs_tasks};
pub use dependents::Dependents;
pub use holdings::{Held, Holdings, Scope};
pub use hosts::{Hosts, Invitation};
use imbl::OrdMap;
use index::Index;
pub use invariants::Breach;
pub use job::{End, Job, Part, PayloadNames, Phase};
pub use kin::Kin;
pub use layout::{Layout, NodeIndex, Partition};
pub use live::Live;
pub use load::{Load, gpu_groups};
pub use meters::{Meters, Payer, rate};
use muster_proto::v1::{BatchId, Config, Founded, Hardware, Outage, Reply, Reservation, Software};
use muster_slurm::directory::Directory;
use muster_slurm::units::{AttachmentName, JobId, Minutes, RequestId, Time, Uid};
use replies::Replies;
pub use run::{Preemption, Progress, Run, Step};
use serde::{Deserialize, Serialize};
pub use tally::{Fate, Tally};
pub(crate) use timers::Timers;
pub use usage::Usage;

use crate::mail::Outbox;
use crate::schedule::Queue;

/// All that is stored in a checkpoint and compared between controllers.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Facts {
    last_batch: Option<BatchId>,
    now: Time,
    /// With the format and the CA as they are now.
    founded: Option<Arc<Founded>>,
    epoch: u64,
    hosts: Hosts,
    config: Arc<Config>,
    directory: Directory,
    meters: Meters,
    nodes: OrdMap<String, Node>,
    /// Pending and running jobs. Those that end leave for the history.
    #[serde(with = "saved")]
    jobs: OrdMap<JobId, Arc<Job>>,
    tallies: OrdMap<JobId, Tally>,
    /// How many attempts have left for the history.
    endings: u64,
    /// Rises when a job comes back from the history or is imported, and with an erasure. What was read
    /// there holds while this stands.
    history_revision: u64,
    reservations: OrdMap<String, Arc<Reservation>>,
    /// The lowest and the highest id that are taken.
    issued: Option<(JobId, JobId)>,
    owner_keys: OrdMap<Uid, AttachmentName>,
    kept: stored::Kept,
    replies: Replies,
    outbox: Outbox,
}

/// What the log knows of a node, beyond its configuration.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Node {
    pub incarnation: Option<Vec<u8>>,
    pub booted: Option<Time>,
    pub address: String,
    /// Empty unless its certificate has another name than the node.
    pub host: String,
    pub hardware: Option<Hardware>,
    pub software: Option<Software>,
    pub outage: Option<Outage>,
}

impl Node {
    /// Whether the history has forked since it last spoke.
    pub fn is_in_doubt(&self) -> bool {
        self.incarnation.as_ref().is_some_and(Vec::is_empty)
    }
}

#[derive(Clone, Default)]
pub struct State {
    facts: Facts,
    index: Index,
}

impl From<Facts> for State {
    fn from(facts: Facts) -> Self {
        Self::setting_aside(facts, [])
    }
}

impl State {
    /// A state in which these jobs and arrays never start and have no deadlines. Its facts are the same.
    pub fn setting_aside(facts: Facts, jobs: impl IntoIterator<Item = JobId>) -> Self {
        let mut state = Self { facts, index: Index::default() };
        state.index.set_aside.extend(jobs);
        state.reindex();
        state
    }

    /// Sets one more aside.
    pub fn set_aside(&mut self, id: JobId) {
        self.index.set_aside.insert(id);
        self.refile(self.kin().parts(id).chain([id]).collect());
    }

    /// Those that are set aside and have not ended.
    pub fn jobs_set_aside(&self) -> impl Iterator<Item = JobId> {
        let is_live =
            |id: &JobId| self.job(*id).is_some() || self.kin().parts(*id).next().is_some();
        self.index.set_aside.iter().copied().filter(is_live)
    }

    pub fn is_set_aside(&self, job: &Job) -> bool {
        [job.id(), job.family()].iter().any(|id| self.index.set_aside.contains(id))
    }

    /// A state that folds events to the same facts several times faster, since it keeps no queue and
    /// no sums for limits. Nothing may be decided or shown from it until it is made anew from its facts.
    pub fn for_replay(facts: Facts) -> Self {
        let mut state = Self { facts, index: Index::for_replay() };
        state.reindex();
        state
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    /// The time of the last batch.
    pub fn now(&self) -> Time {
        self.facts.now
    }

    pub fn last_batch(&self) -> Option<BatchId> {
        self.facts.last_batch
    }

    pub fn founded(&self) -> Option<&Founded> {
        self.facts.founded.as_deref()
    }

    pub fn format(&self) -> u32 {
        self.founded().map_or(FORMAT_VERSION, |founded| founded.format_version)
    }

    /// 0 unless the history has forked.
    pub fn epoch(&self) -> u64 {
        self.facts.epoch
    }

    pub fn hosts(&self) -> &Hosts {
        &self.facts.hosts
    }

    pub fn config(&self) -> &Config {
        &self.facts.config
    }

    pub fn is_configured(&self) -> bool {
        !self.config().cluster_name.is_empty()
    }

    pub fn directory(&self) -> &Directory {
        &self.facts.directory
    }

    pub fn meters(&self) -> &Meters {
        &self.facts.meters
    }

    pub fn holdings(&self) -> &Holdings {
        &self.index.holdings
    }

    pub fn layout(&self) -> &Layout {
        &self.index.layout
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.facts.nodes.get(name)
    }

    pub fn outage(&self, name: &str) -> Option<&Outage> {
        self.node(name)?.outage.as_ref()
    }

    pub fn usage(&self, node: NodeIndex) -> &Usage {
        &self.index.usage[node.0]
    }

    /// What no job has of a node.
    pub fn free(&self, node: NodeIndex) -> Load {
        self.layout().capacity(node).without(self.usage(node).load())
    }

    /// The same, if it has so many CPUs. On a busy cluster this rules out most nodes at little cost.
    pub fn room_for(&self, cpus: u64, node: NodeIndex) -> Option<Load> {
        let (all, used) = (self.layout().capacity(node), self.usage(node).load());
        (u64::from(all.cpus.saturating_sub(used.cpus)) >= cpus).then(|| all.without(used))
    }

    pub fn licenses_in_use(&self) -> &Load {
        &self.index.licenses
    }

    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> {
        self.facts.reservations.values().map(|reservation| &**reservation)
    }

    pub fn reservation(&self, name: &str) -> Option<&Reservation> {
        self.facts.reservations.get(name).map(|reservation| &**reservation)
    }

    pub fn reservations_on(&self, node: NodeIndex) -> &[Arc<Reservation>] {
        self.index.reserved.get(&node).map_or(&[], Vec::as_slice)
    }

    /// The jobs that hold a part of a node.
    pub fn jobs_on(&self, name: &str) -> impl Iterator<Item = &Arc<Job>> {
        let ids =
            self.layout().find_node(name).into_iter().flat_map(|node| self.usage(node).jobs());
        ids.filter_map(|id| self.job(id))
    }

    /// The jobs that hold a part of any node, by id.
    pub fn running(&self) -> impl Iterator<Item = &Job> {
        let ids = BTreeSet::from_iter(self.index.usage.iter().flat_map(|usage| usage.jobs()));
        ids.into_iter().filter_map(|id| self.job(id)).map(|job| &**job)
    }

    pub fn job(&self, id: JobId) -> Option<&Arc<Job>> {
        self.facts.jobs.get(&id)
    }

    pub fn jobs(&self, ids: impl RangeBounds<JobId>) -> impl Iterator<Item = &Arc<Job>> {
        self.facts.jobs.range(ids).map(|(_, job)| job)
    }

    pub fn job_count(&self) -> usize {
        self.facts.jobs.len()
    }

    /// The live jobs, with each task of an array counted as one.
    pub fn task_count(&self) -> u64 {
        self.index.task_count
    }

    pub fn kin(&self) -> &Kin {
        &self.index.kin
    }

    pub fn dependents(&self) -> &Dependents {
        &self.index.dependents
    }

    pub(crate) fn rejudgements(&self) -> u64 {
        self.index.rejudgements
    }

    /// The bytes of a user's large attachments that have not been erased.
    pub fn kept_bytes(&self, owner: Uid) -> u64 {
        self.facts.kept.of(owner)
    }

    /// The [weight](muster_slurm::lists::weight) of the lists of a user's live jobs.
    pub fn list_bytes(&self, owner: Uid) -> usize {
        self.index.lists.of(owner)
    }

    pub fn outbox(&self) -> &Outbox {
        &self.facts.outbox
    }

    pub fn history_revision(&self) -> u64 {
        self.facts.history_revision
    }

    pub fn endings(&self) -> u64 {
        self.facts.endings
    }

    /// Whether it is live, or had ended by this state. A history may be ahead of it.
    pub fn has_seen(&self, job: &Job) -> bool {
        job.end().is_none_or(|end| end.serial < self.facts.endings)
    }

    /// The jobs that last only as long as somebody watches them.
    pub fn attended(&self) -> impl Iterator<Item = JobId> {
        self.index.attended.iter().copied()
    }

    pub fn next_job_id(&self) -> JobId {
        let after_last = self.facts.issued.map_or(1, |(_, last)| last.0 + 1);
        JobId(after_last.max(self.config().first_job_id))
    }

    pub fn has_issued(&self, id: JobId) -> bool {
        self.facts.issued.is_some_and(|(first, last)| (first..=last).contains(&id))
    }

    pub fn owner_key(&self, owner: Uid) -> Option<AttachmentName> {
        self.facts.owner_keys.get(&owner).copied()
    }

    /// What this request was answered, if it has been.
    pub fn reply(&self, caller: Uid, request: RequestId) -> Option<&Reply> {
        self.facts.replies.get(caller, request)
    }

    /// When the passing of time next changes something.
    pub fn next_deadline(&self) -> Option<Time> {
        [self.next_release(), self.next_alarm(), self.next_decay()].into_iter().flatten().min()
    }

    /// When a job's time to begin next comes, or a reservation ends.
    pub(crate) fn next_release(&self) -> Option<Time> {
        let ends = self.reservations().map(|reservation| Time(reservation.end_ms));
        ends.chain(self.index.postponed.next()).min()
    }

    pub(crate) fn next_alarm(&self) -> Option<Time> {
        self.index.alarms.next()
    }

    pub(crate) fn next_decay(&self) -> Option<Time> {
        let priorities = self.config().priorities.filter(|it| it.half_life_minutes > 0)?;
        Some(self.meters().last_decay()? + Minutes(priorities.period_minutes).horizon())
    }

    /// A job whose alarm has gone off.
    pub(crate) fn alarmed(&self) -> Option<&Arc<Job>> {
        self.job(self.index.alarms.due(self.now())?)
    }

    /// Whether any job waits only for its turn.
    pub fn has_queue(&self) -> bool {
        self.index.queues.iter().any(|queue| !queue.is_empty())
    }

    pub(crate) fn queue(&self, partition: &Partition) -> &Queue {
        &self.index.queues[partition.index]
    }
}
