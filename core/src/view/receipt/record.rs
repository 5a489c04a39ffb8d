//! Folds a job's events into the record of each attempt. A record has a bounded size, and names no
//! other job but its own array.

use muster_proto::v1::event::Kind;
use muster_proto::v1::{
    Allocation, AttemptId, Charge, ImportedJob, JobShrunk, JobSpec, JobState, Share, Tasks,
    TasksSplit, User,
};
use muster_slurm::units::JobId;
use prost::Message;

use super::tasks::RecordedTasks;

/// A longer text is cut to this length, and then ends with `...`.
const TEXT_BYTES: usize = 255;
const GPUS: &str = "gres/gpu";

#[derive(Clone, PartialEq, Message)]
pub struct JobRecord {
    #[prost(uint64, tag = "1")]
    pub job: u64,
    #[prost(uint32, tag = "2")]
    pub attempt: u32,
    #[prost(message, optional, tag = "3")]
    pub(super) tasks: Option<RecordedTasks>,
    #[prost(string, tag = "4")]
    pub(super) name: String,
    #[prost(string, tag = "5")]
    pub(super) user: String,
    #[prost(uint32, tag = "6")]
    pub(super) uid: u32,
    #[prost(string, tag = "7")]
    pub(super) account: String,
    #[prost(string, tag = "8")]
    pub(super) qos: String,
    /// Those that the job asked for.
    #[prost(string, tag = "9")]
    pub(super) partitions: String,
    #[prost(uint32, optional, tag = "10")]
    pub(super) limit_minutes: Option<u32>,
    #[prost(enumeration = "JobState", tag = "11")]
    pub(super) state: i32,
    #[prost(bool, tag = "12")]
    pub(super) is_imported: bool,
    #[prost(int64, tag = "13")]
    pub(super) submit_ms: i64,
    #[prost(int64, optional, tag = "14")]
    pub(super) end_ms: Option<i64>,
    #[prost(message, optional, tag = "15")]
    pub(super) run: Option<RecordedRun>,
    /// What the job's earlier attempts used together, with this one before its last loss of nodes.
    #[prost(uint64, tag = "16")]
    pub(super) earlier_cpu_s: u64,
    #[prost(uint64, tag = "17")]
    pub(super) earlier_billing_millionths_s: u64,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct RecordedRun {
    #[prost(string, tag = "1")]
    pub partition: String,
    #[prost(int64, tag = "2")]
    pub start_ms: i64,
    /// Whether the start moves to the moment at which the nodes have booted.
    #[prost(bool, tag = "3")]
    boots: bool,
    /// The suspensions that are over, and `frozen_ms`.
    #[prost(uint64, tag = "4")]
    pub suspended_ms: u64,
    #[prost(int64, optional, tag = "5")]
    suspended_since_ms: Option<i64>,
    #[prost(uint64, tag = "6")]
    frozen_ms: u64,
    #[prost(uint64, tag = "7")]
    pub nodes: u64,
    #[prost(string, tag = "8")]
    pub node_list: String,
    #[prost(uint64, tag = "9")]
    pub cpus: u64,
    #[prost(uint64, tag = "10")]
    pub memory_mib: u64,
    #[prost(uint64, tag = "11")]
    pub gpus: u64,
    #[prost(string, tag = "12")]
    pub other_tres: String,
    #[prost(uint64, tag = "13")]
    pub billing_millionths: u64,
    #[prost(uint64, tag = "14")]
    pub usage_factor_millionths: u64,
    /// How many nodes the attempt has outlived. The run then begins at the last loss.
    #[prost(uint64, tag = "210")]
    pub lost_nodes: u64,
}

/// Returns the records that an event makes or changes. `last` gives the record of a job's attempt with
/// the highest number.
pub fn records_after<E>(
    event: &Kind,
    now_ms: i64,
    last: impl Fn(JobId) -> Result<JobRecord, E>,
) -> Result<Vec<JobRecord>, E> {
    let of = |attempt: Option<AttemptId>| last(JobId(attempt.unwrap_or_default().job));
    Ok(vec![match event {
        Kind::JobSubmitted(it) => {
            let id = AttemptId { job: it.job, attempt: 0 };
            let tasks = (!it.tasks.is_empty()).then(|| RecordedTasks::new(it.job, &it.tasks));
            JobRecord { tasks, ..JobRecord::new(id, &it.owner, &it.spec, now_ms) }
        }
        Kind::JobImported(it) => JobRecord::imported(it),
        Kind::JobRevived(it) => {
            let submit_ms = it.restored.as_ref().map_or(now_ms, |restored| restored.submit_ms);
            let new =
                JobRecord::new(it.attempt.unwrap_or_default(), &it.owner, &it.spec, submit_ms);
            JobRecord { tasks: it.tasks.as_ref().map(recorded), ..new }.after(&of(it.attempt)?)
        }
        Kind::TasksSplit(it) => return Ok(last(JobId(it.from))?.split(it).into()),
        Kind::JobUpdated(it) => {
            let mut record = last(JobId(it.job))?;
            match it.sizing {
                Some(sizing) => record.limit_minutes = sizing.time_limit_minutes,
                None => it.spec.iter().for_each(|spec| record.take_spec(spec)),
            }
            record
        }
        Kind::JobStarted(it) => {
            let boots = it.setup.is_some_and(|setup| setup.boots);
            let run = |given| RecordedRun { boots, ..RecordedRun::new(given, now_ms) };
            let state = if it.setup.is_some() { JobState::Configuring } else { JobState::Running };
            JobRecord { run: it.allocation.as_ref().map(run), ..of(it.attempt)? }.in_state(state)
        }
        &Kind::JobReady(attempt) => {
            let record = of(Some(attempt))?.in_state(JobState::Running);
            record.with_run(|run| run.start_ms = if run.boots { now_ms } else { run.start_ms })
        }
        Kind::JobSuspended(it) if it.suspended => {
            let record = of(it.attempt)?.in_state(JobState::Suspended);
            record.with_run(|run| run.suspended_since_ms = Some(now_ms))
        }
        Kind::JobSuspended(it) => {
            of(it.attempt)?.in_state(JobState::Running).with_run(|run| run.resume(now_ms))
        }
        Kind::JobThawed(it) => of(it.attempt)?.with_run(|run| run.thaw(it.frozen_ms)),
        Kind::JobShrunk(it) => of(it.attempt)?.shrunk(it, now_ms),
        Kind::JobEnded(it) => {
            let record = of(it.attempt)?.with_run(|run| run.resume(it.end_ms));
            let ended = JobRecord { end_ms: Some(it.end_ms), state: it.state, ..record };
            let next = it.requeue.then(|| ended.requeued(now_ms));
            return Ok([ended].into_iter().chain(next).collect());
        }
        Kind::Founded(_)
        | Kind::Forked(_)
        | Kind::FormatRaised(_)
        | Kind::HostsInvited(_)
        | Kind::InvitationRevoked(_)
        | Kind::HostJoined(_)
        | Kind::SuspectsChanged(_)
        | Kind::HostRevoked(_)
        | Kind::UsageImported(_)
        | Kind::JobIdsTaken(_)
        | Kind::Configured(_)
        | Kind::PartitionUpdated(_)
        | Kind::OwnerKeyMade(_)
        | Kind::NodeRegistered(_)
        | Kind::GpuError(_)
        | Kind::NodeChanged(_)
        | Kind::NodeRemarked(_)
        | Kind::NodesPowered(_)
        | Kind::ProgramDue(_)
        | Kind::ProgramEnded(_)
        | Kind::CrontabSet(_)
        | Kind::TokenIssued(_)
        | Kind::PeriodClosed(_)
        | Kind::JobCredited(_)
        | Kind::Undone(_)
        | Kind::JobAgeRestored(_)
        | Kind::JobAccruing(_)
        | Kind::JobRemarked(_)
        | Kind::JobHeld(_)
        | Kind::JobWarned(_)
        | Kind::JobPreempted(_)
        | Kind::JobExpedited(_)
        | Kind::ExpediteLapsed(_)
        | Kind::Signalled(_)
        | Kind::Stopping(_)
        | Kind::StepStarted(_)
        | Kind::StepEnded(_)
        | Kind::ShareEnded(_)
        | Kind::ArrayThrottled(_)
        | Kind::Reserved(_)
        | Kind::Unreserved(_)
        | Kind::DirectoryEdited(_)
        | Kind::UsageDecayed(_)
        | Kind::RequestRefused(_)
        | Kind::PayloadRead(_)
        | Kind::Erased(_)
        | Kind::MilestonePassed(_)
        | Kind::MailDue(_)
        | Kind::MailHandled(_) => return Ok(Vec::new()),
    }])
}

impl JobRecord {
    fn new(id: AttemptId, owner: &Option<User>, spec: &Option<JobSpec>, submit_ms: i64) -> Self {
        let (uid, user) = owner.as_ref().map(|it| (it.uid, text(&it.name))).unwrap_or_default();
        let AttemptId { job, attempt } = id;
        let mut record = Self { job, attempt, uid, user, submit_ms, ..Self::default() };
        spec.iter().for_each(|spec| record.take_spec(spec));
        record.in_state(JobState::Pending)
    }

    /// Slurm reuses ids, so an imported attempt takes nothing from earlier ones with its id.
    fn imported(job: &ImportedJob) -> Self {
        let run = job.allocation.as_ref().zip(job.start_ms).map(|(given, start_ms)| RecordedRun {
            suspended_ms: job.suspended_ms,
            ..RecordedRun::new(given, start_ms)
        });
        Self {
            tasks: job.tasks.as_ref().map(recorded),
            state: job.state,
            is_imported: true,
            end_ms: Some(job.end_ms),
            run,
            ..Self::new(job.attempt.unwrap_or_default(), &job.owner, &job.spec, job.submit_ms)
        }
    }

    fn take_spec(&mut self, spec: &JobSpec) {
        self.name = text(&spec.name);
        self.account = text(&spec.account);
        self.qos = text(&spec.qos);
        self.partitions = list(&spec.partitions);
        self.limit_minutes = spec.time_limit_minutes;
    }

    fn in_state(self, state: JobState) -> Self {
        Self { state: state.into(), ..self }
    }

    fn with_run(mut self, change: impl FnOnce(&mut RecordedRun)) -> Self {
        self.run.as_mut().map(change);
        self
    }

    /// Returns what is left of the array, and the job that was split from it.
    fn split(mut self, split: &TasksSplit) -> [Self; 2] {
        let rest = self.tasks.get_or_insert_default();
        let tasks = RecordedTasks::new(rest.array, &split.tasks);
        rest.remove(&tasks);
        let split_off = Self {
            job: split.job,
            attempt: 0,
            tasks: Some(tasks),
            earlier_cpu_s: 0,
            earlier_billing_millionths_s: 0,
            ..self.clone()
        };
        [self, split_off]
    }

    fn requeued(&self, submit_ms: i64) -> Self {
        let next =
            Self { attempt: self.attempt + 1, submit_ms, end_ms: None, run: None, ..self.clone() };
        next.in_state(JobState::Pending).after(self)
    }

    /// As in `sacct`, the record begins anew at the smaller size.
    fn shrunk(self, shrunk: &JobShrunk, now_ms: i64) -> Self {
        let so_far =
            Self { end_ms: Some(now_ms), ..self.clone() }.with_run(|run| run.resume(now_ms));
        self.after(&so_far).with_run(|run| run.shrink(shrunk, now_ms))
    }

    /// Carries over what the job has used up to the end of `previous`.
    fn after(self, previous: &Self) -> Self {
        let seconds = previous.elapsed_s().unwrap_or(0);
        let total = |earlier: u64, rate: fn(&RecordedRun) -> u64| {
            earlier.saturating_add(previous.run.as_ref().map_or(0, rate).saturating_mul(seconds))
        };
        let billing = total(previous.earlier_billing_millionths_s, |run| run.billing_millionths);
        let cpus = total(previous.earlier_cpu_s, |run| run.cpus);
        Self { earlier_cpu_s: cpus, earlier_billing_millionths_s: billing, ..self }
    }

    /// `sacct`'s `Elapsed`, for an attempt that ran and has ended.
    pub(super) fn elapsed_s(&self) -> Option<u64> {
        let run = self.run.as_ref()?;
        let end_ms = self.end_ms?.saturating_sub_unsigned(run.suspended_ms);
        Some((end_ms.div_euclid(1000) - run.start_ms.div_euclid(1000)).max(0).unsigned_abs())
    }
}

impl RecordedRun {
    fn new(given: &Allocation, start_ms: i64) -> Self {
        let sum = |of: fn(&Share) -> u64| given.shares.iter().map(of).fold(0, u64::saturating_add);
        let charge = given.charge.clone().unwrap_or_default();
        Self {
            partition: text(&given.partition),
            start_ms,
            nodes: sum(|_| 1),
            node_list: list(given.shares.iter().map(|share| &share.node)),
            cpus: sum(|share| share.cpus.len() as u64),
            memory_mib: sum(|share| share.memory_mib),
            gpus: sum(|share| share.gpus.len() as u64),
            other_tres: other_tres(&charge),
            billing_millionths: charge.billing_millionths,
            usage_factor_millionths: charge.usage_factor_millionths,
            ..Self::default()
        }
    }

    fn shrink(&mut self, shrunk: &JobShrunk, now_ms: i64) {
        let left = shrunk.left.unwrap_or_default();
        let charge = shrunk.charge.clone().unwrap_or_default();
        let is_left = |node: &&str| !shrunk.nodes.iter().any(|lost| lost == node);
        self.node_list = Vec::from_iter(self.node_list.split(',').filter(is_left)).join(",");
        self.lost_nodes += shrunk.nodes.len() as u64;
        self.start_ms = now_ms;
        self.suspended_ms = 0;
        self.suspended_since_ms = self.suspended_since_ms.and(Some(now_ms));
        self.nodes = left.nodes.into();
        self.cpus = left.cpus.into();
        self.memory_mib = left.memory_mib;
        self.gpus = left.gpus.into();
        self.other_tres = other_tres(&charge);
        self.billing_millionths = charge.billing_millionths;
    }

    fn resume(&mut self, now_ms: i64) {
        let since_ms = self.suspended_since_ms.take().unwrap_or(now_ms);
        self.suspended_ms += now_ms.saturating_sub(since_ms).max(0).unsigned_abs();
    }

    fn thaw(&mut self, frozen_ms: u64) {
        let more = frozen_ms.saturating_sub(self.frozen_ms);
        self.frozen_ms += more;
        self.suspended_ms = self.suspended_ms.saturating_add(more);
    }
}

fn other_tres(charge: &Charge) -> String {
    let others = charge.named.iter().filter(|(name, _)| *name != GPUS);
    list(others.map(|(name, count)| format!("{name}={count}")))
}

fn recorded(tasks: &Tasks) -> RecordedTasks {
    RecordedTasks::new(tasks.array, &tasks.ranges)
}

/// Fits a text into one line of a leaf.
fn text(whole: &str) -> String {
    let kept = &whole[..whole.floor_char_boundary(TEXT_BYTES)];
    let ellipsis = if kept.len() < whole.len() { "..." } else { "" };
    kept.replace(|character: char| character.is_ascii_control(), "?") + ellipsis
}

fn list(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let items = Vec::from_iter(items.into_iter().take(TEXT_BYTES + 2));
    text(&Vec::from_iter(items.iter().map(AsRef::as_ref)).join(","))
}
