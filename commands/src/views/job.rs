//! The facts about a job that more than one command shows.

use std::iter::Sum;
use std::sync::LazyLock;

use muster_proto::v1::outcome::Kind;
use muster_proto::v1::{
    Answer, JobSpec, JobState, JobView, Outcome, Resources, Share, User, gpu_request, job_spec,
    memory,
};
use muster_slurm::job_options::container::image_name;
use muster_slurm::syntax::duration::padded;
use muster_slurm::syntax::{gres, hostlist};
use muster_slurm::units::Minutes;
use muster_slurm::{shape, shrink};

use super::states;
use super::tres::{DisplayedTres, GRES, LICENSE};
use crate::table::{CellValue, MemoryUnits};

/// The numbers that Slurm reports in place of a signal, for a job that could not start or ran out
/// of memory.
const LAUNCH_FAILED: u32 = 53;
const OUT_OF_MEMORY: u32 = 125;

static NO_SPEC: LazyLock<JobSpec> = LazyLock::new(JobSpec::default);
static NO_RESOURCES: LazyLock<Resources> = LazyLock::new(Resources::default);
static NO_USER: LazyLock<User> = LazyLock::new(User::default);

/// One job of an answer, with the values that commands print for it. [`Self::all`] wraps each job
/// of an answer.
#[derive(Clone, Copy)]
pub struct DisplayedJob<'a> {
    pub view: &'a JobView,
    pub spec: &'a JobSpec,
    pub resources: &'a Resources,
    pub owner: &'a User,
    pub cluster: &'a str,
    pub now_ms: i64,
    pub units: MemoryUnits,
    /// The partition to show, when a pending job has a row for each of its partitions.
    pub listed_under: Option<&'a str>,
    /// The task to show, when each task of an array has a row.
    pub listed_task: Option<u32>,
    /// One more than the `PriorityTier` of `listed_under`. It comes before the priority in a sort.
    pub tier: u32,
    pub expands_patterns: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct JobExitCode {
    pub status: u32,
    pub signal: u32,
}

impl JobExitCode {
    pub(crate) const FAILURE: Self = Self { status: 1, signal: 0 };

    /// The exit code of a job or step that has ended in `state`, or `None` if it is not known.
    pub fn of(outcome: &Outcome, state: JobState) -> Option<Self> {
        match outcome.kind() {
            Kind::Lost | Kind::Unspecified => None,
            Kind::JobFault | Kind::NodeFault | Kind::PrologFailed => {
                Some(Self { status: 0, signal: LAUNCH_FAILED })
            }
            _ if state == JobState::OutOfMemory => Some(Self { status: 0, signal: OUT_OF_MEMORY }),
            Kind::Ran | Kind::NotStarted => {
                Some(Self { status: outcome.exit_code, signal: outcome.signal })
            }
        }
    }

    /// The exit status as a shell reports it.
    pub(crate) fn for_shell(self) -> u8 {
        (if self.signal > 0 { 128 + self.signal } else { self.status })
            .try_into()
            .unwrap_or(u8::MAX)
    }

    /// The status as `wait(2)` encodes it.
    pub(crate) fn wait_status(self) -> u64 {
        u64::from(self.status) << 8 | u64::from(self.signal)
    }
}

impl From<JobExitCode> for CellValue<'_> {
    fn from(code: JobExitCode) -> Self {
        format!("{}:{}", code.status, code.signal).into()
    }
}

/// The difference between two times after each is cut to whole seconds, so that it agrees with the
/// printed times.
pub fn seconds_between(from_ms: i64, to_ms: i64) -> u64 {
    (to_ms.div_euclid(1000) - from_ms.div_euclid(1000)).max(0).unsigned_abs()
}

/// Converts a time limit to seconds. Gives `None` for no limit.
pub fn limit_s(minutes: u32) -> Option<u64> {
    Some(Minutes(minutes).duration()?.as_secs())
}

/// Sorts and folds a host list that a user typed.
fn refolded(list: &str) -> CellValue<'static> {
    let mut hosts = hostlist::expand(list).unwrap_or_default();
    hostlist::sort(&mut hosts);
    hosts.dedup();
    CellValue::hosts(hosts)
}

pub(crate) fn share_tres(share: &Share) -> DisplayedTres {
    let cpus = shape::held_cpus(share).count() as u64;
    let gpus = share.gpus.len() as u64;
    DisplayedTres { cpus, memory_mib: share.memory_mib, nodes: 1, gpus, ..DisplayedTres::default() }
        .with(GRES, &share.counted, 1)
}

impl<'a> DisplayedJob<'a> {
    pub fn all(answer: &'a Answer, units: MemoryUnits) -> impl Iterator<Item = Self> {
        answer.jobs.iter().map(move |view| {
            let spec = view.spec.as_ref().unwrap_or(&NO_SPEC);
            Self {
                view,
                spec,
                resources: spec.resources.as_ref().unwrap_or(&NO_RESOURCES),
                owner: view.owner.as_ref().unwrap_or(&NO_USER),
                cluster: &answer.cluster_name,
                now_ms: answer.now_ms,
                units,
                listed_under: None,
                listed_task: None,
                tier: 0,
                expands_patterns: false,
            }
        })
    }

    pub fn state(&self) -> JobState {
        self.view.state()
    }

    /// Whether the job runs a script, as opposed to an allocation of `srun` or `salloc`.
    pub(crate) fn is_batch(&self) -> bool {
        self.spec.kind() == job_spec::Kind::Batch
    }

    pub(crate) fn has_ended(&self) -> bool {
        !states::LIVE.contains(&self.state())
    }

    pub fn restarts(&self) -> u32 {
        let JobView { id, attempt, spec, .. } = self.view;
        spec.as_ref().map_or(*attempt, |spec| muster_slurm::shape::restarts(spec, *id, *attempt))
    }

    pub fn image_name(&self) -> Option<&'a str> {
        image_name(&self.spec.container)
    }

    pub fn is_pending(&self) -> bool {
        matches!(self.state(), JobState::Pending | JobState::SpecialExit)
    }

    pub fn reason(&self) -> &'a str {
        if self.view.reason.is_empty() { "None" } else { &self.view.reason }
    }

    pub fn user(&self) -> CellValue<'a> {
        CellValue::from(&self.owner.name).or(self.owner.uid.into())
    }

    pub fn group(&self) -> CellValue<'a> {
        CellValue::from(&self.owner.group).or(self.owner.gid.into())
    }

    /// The partition that the job was given, or else the partitions that it asks for.
    pub fn partition(&self) -> CellValue<'a> {
        let given = self.view.allocation.as_ref().map(|allocation| allocation.partition.as_str());
        match (given.or(self.listed_under), self.spec.partitions.as_slice()) {
            (Some(name), _) => name.into(),
            (None, [name]) => name.into(),
            (None, names) => names.join(",").into(),
        }
    }

    /// Sums a figure over the sizes of the attempt, which has several if it outlived nodes.
    pub(crate) fn over_sizes<T: Sum>(&self, figure: impl Fn(&DisplayedJob) -> T) -> T {
        shrink::records(self.view).map(|view| figure(&DisplayedJob { view: &view, ..*self })).sum()
    }

    pub fn shares(&self) -> &'a [Share] {
        self.view.allocation.as_ref().map_or(&[], |allocation| &allocation.shares)
    }

    pub fn nodes(&self) -> CellValue<'a> {
        CellValue::hosts(self.shares().iter().map(|share| &share.node))
    }

    pub(crate) fn required_nodes(&self) -> CellValue<'a> {
        refolded(&self.resources.required_nodes)
    }

    pub fn excluded_nodes(&self) -> CellValue<'a> {
        refolded(&self.resources.excluded_nodes)
    }

    /// The node on which the job's script runs.
    pub(crate) fn batch_host(&self) -> Option<&'a str> {
        self.batch_share().map(|share| share.node.as_str())
    }

    /// The share of the node that runs the script, or that ran it until the job lost the node.
    pub(crate) fn batch_share(&self) -> Option<&'a Share> {
        let lost = shrink::lost_host(&self.view.losses);
        lost.map(|(_, share)| share).or(self.shares().first())
    }

    /// When the job last outlived a node.
    pub(crate) fn resize_ms(&self) -> Option<i64> {
        self.view.losses.last().map(|loss| loss.at_ms)
    }

    /// As in Slurm, a job that has outlived a node counts as having asked for what is left.
    pub fn requested(&self) -> DisplayedTres {
        let has_shrunk = self.resize_ms().is_some() && self.state() != JobState::Resizing;
        if has_shrunk || self.view.is_later_record {
            return self.allocated();
        }
        let totals = self.view.requested.unwrap_or_default();
        let tres =
            DisplayedTres::from(totals).with(GRES, &self.resources.counted, totals.nodes.into());
        tres.with(LICENSE, &self.spec.licenses, 1).billed(self.view.requested_billing_millionths)
    }

    pub fn allocated(&self) -> DisplayedTres {
        let tres: DisplayedTres = self.shares().iter().map(share_tres).sum();
        let tres = tres.with(LICENSE, &self.spec.licenses, (!self.shares().is_empty()).into());
        tres.billed(self.billing_millionths())
    }

    /// The job's billing rate while it runs.
    pub fn billing_millionths(&self) -> u64 {
        let charge = self.view.allocation.as_ref().and_then(|given| given.charge.as_ref());
        charge.map_or(0, |charge| charge.billing_millionths)
    }

    /// The job for which this job was preempted.
    pub(crate) fn preempted_by(&self) -> Option<u64> {
        Some(self.view.preempted_by).filter(|job| *job != 0)
    }

    /// The allocated resources, or the requested resources if the job has no allocation.
    pub fn tres(&self) -> DisplayedTres {
        if self.shares().is_empty() { self.requested() } else { self.allocated() }
    }

    pub fn tasks(&self) -> u64 {
        match self.shares() {
            [] => self.view.requested.unwrap_or_default().tasks.into(),
            shares => shares.iter().map(|share| u64::from(share.tasks)).sum(),
        }
    }

    pub(crate) fn geometry(&self) -> [Option<u32>; 3] {
        shape::geometry(self.resources)
    }

    /// The ids of all components of a heterogeneous job, as a range.
    pub(crate) fn component_ids(&self) -> Option<String> {
        self.spec.component.map(|it| format!("{}-{}", it.first, it.first + u64::from(it.count) - 1))
    }

    pub fn cpus_per_task(&self) -> u32 {
        self.resources.cpus_per_task.unwrap_or(1)
    }

    pub(crate) fn min_cpus_per_node(&self) -> u32 {
        let tasks = self.resources.tasks_per_node.unwrap_or(1);
        let for_tasks = tasks.saturating_mul(self.cpus_per_task());
        for_tasks.max(self.resources.min_cpus_per_node.unwrap_or(0))
    }

    pub(crate) fn memory_per(&self, per: memory::Per) -> Option<u64> {
        self.resources.memory.filter(|memory| memory.per() == per).map(|memory| memory.mib)
    }

    /// The memory that the job asks for, per node or per CPU.
    pub(crate) fn min_memory(&self) -> CellValue<'a> {
        let mib = self.memory_per(memory::Per::Node).or(self.memory_per(memory::Per::Cpu));
        let mib = mib.unwrap_or(0);
        CellValue::Ranked(mib, self.units.mebibytes(mib).into())
    }

    pub(crate) fn gpus_per(&self, per: gpu_request::Per) -> CellValue<'a> {
        shape::gpus_per(self.resources, per).map(gres::format_request).into()
    }

    /// The GPUs and other generic resources that the job asks for on each node.
    pub(crate) fn gres_per_node(&self) -> CellValue<'a> {
        let gpus = self.resources.gpus.iter().filter(|gpus| gpus.per() == gpu_request::Per::Node);
        let others = self.resources.counted.iter().map(gres::format_counted);
        let all = gpus.map(gres::format_request).chain(others.map(|it| format!("gres/{it}")));
        Vec::from_iter(all).join(",").into()
    }

    /// What each task gets, such as `cpu=2,gres/gpu:a100=1`.
    pub(crate) fn tres_per_task(&self) -> CellValue<'a> {
        shape::tres_per_task(self.resources).into()
    }

    pub(crate) fn tres_bind(&self) -> CellValue<'a> {
        Some(&self.spec.gpu_bind)
            .filter(|it| !it.is_empty())
            .map(|it| format!("gres/gpu:{it}"))
            .into()
    }

    /// The QOS that the job runs under, or else all that it may.
    pub fn qos(&self) -> CellValue<'a> {
        match &self.spec.qos_choices[..] {
            choices @ [_, ..] if self.is_pending() => choices.join(",").into(),
            _ => (&self.spec.qos).into(),
        }
    }

    pub(crate) fn is_held(&self) -> bool {
        self.is_pending() && self.view.priority == 0
    }

    /// The node whose loss ended the attempt, or nothing.
    pub(crate) fn failed_node(&self) -> &'a str {
        self.view.stop.as_ref().map_or("", |stop| &stop.node)
    }

    /// The nodes that the job has, or else the fewest that could hold it.
    pub fn node_count(&self) -> u64 {
        self.tres().nodes.max(self.view.fewest_nodes.into())
    }

    /// The most nodes that a pending job would take, if that is known.
    pub(crate) fn most_nodes(&self) -> Option<u32> {
        self.resources.max_nodes.or((self.tasks() == 1).then_some(1))
    }

    pub fn licenses(&self) -> CellValue<'a> {
        Vec::from_iter(self.spec.licenses.iter().map(gres::format_counted)).join(",").into()
    }

    pub(crate) fn tmp_disk(&self) -> CellValue<'a> {
        let mib = self.resources.tmp_disk_mib;
        CellValue::Ranked(mib, self.units.mebibytes(mib).into())
    }

    /// The nodes on which the job is expected to run.
    pub(crate) fn planned_nodes(&self) -> CellValue<'a> {
        self.view
            .forecast
            .as_ref()
            .map(|forecast| CellValue::host_list(forecast.nodes.clone()))
            .into()
    }

    pub(crate) fn scheduler(&self) -> &'static str {
        if self.view.backfilled { "Backfill" } else { "Main" }
    }

    /// What accounting says of how the job was started.
    pub(crate) fn start_flags(&self) -> impl Iterator<Item = &'static str> {
        let by = if self.view.backfilled { "SchedBackfill" } else { "SchedMain" };
        self.view
            .start_ms
            .into_iter()
            .flat_map(move |_| [by, "StartReceived"])
            .chain(self.view.imported.then_some("Imported"))
    }

    /// Why a pending job waits, unless the job only waits for its turn.
    pub(crate) fn blocking_reason(&self) -> &'a str {
        match self.reason().split(',').next() {
            Some(reason) if self.is_pending() && !["Priority", "Resources"].contains(&reason) => {
                reason
            }
            _ => "None",
        }
    }

    pub(crate) fn cpus_per_gpu(&self) -> CellValue<'a> {
        self.resources.cpus_per_gpu.map(|count| format!("gres/gpu:{count}")).into()
    }

    pub(crate) fn memory_per_gpu(&self) -> CellValue<'a> {
        self.memory_per(memory::Per::Gpu).map(|mib| format!("gres/gpu:{mib}")).into()
    }

    pub(crate) fn over_subscribe(&self) -> CellValue<'a> {
        match self.resources {
            Resources { exclusive: true, .. } => "NO",
            Resources { exclusive_user: true, .. } => "USER",
            Resources { oversubscribe: true, .. } => "YES",
            _ => "OK",
        }
        .into()
    }

    /// The time limit, or `None` if there is none.
    pub fn limit_s(&self) -> Option<u64> {
        limit_s(self.spec.time_limit_minutes?)
    }

    pub fn suspended_ms(&self) -> i64 {
        self.view.suspended_ms.cast_signed()
    }

    /// The run time, not counting suspensions.
    pub fn elapsed_s(&self) -> u64 {
        self.ran_until(self.view.end_ms.unwrap_or(self.now_ms))
    }

    /// How long the job had run when it was last suspended.
    pub(crate) fn before_suspension_s(&self) -> u64 {
        match self.view.suspend_ms {
            Some(_) if self.state() == JobState::Suspended => self.elapsed_s(),
            resumed => resumed.map_or(0, |resumed| self.ran_until(resumed)),
        }
    }

    fn ran_until(&self, end_ms: i64) -> u64 {
        self.view.start_ms.map_or(0, |start| seconds_between(start, end_ms - self.suspended_ms()))
    }

    /// The start time. A job that ended without running is shown as starting when it ended.
    pub fn start_ms(&self) -> Option<i64> {
        self.view.start_ms.or(self.view.end_ms)
    }

    /// The actual start, or else the forecast, or else the begin time that the job waits for.
    pub fn expected_start_ms(&self) -> Option<i64> {
        let forecast = self.view.forecast.as_ref().map(|forecast| forecast.start_ms);
        let begin = self.view.eligible_ms.or(self.spec.begin_ms);
        let begin = begin.filter(|&begin| begin > self.now_ms && self.view.end_ms.is_none());
        self.start_ms().or(forecast).or(begin)
    }

    pub fn expected_end_ms(&self) -> Option<i64> {
        let limit_ms = || Some(self.limit_s()?.cast_signed() * 1000 + self.suspended_ms());
        self.view.end_ms.or_else(|| self.expected_start_ms()?.checked_add(limit_ms()?))
    }

    /// How the job's script ended. Gives `None` if the job has not ended or the result is not
    /// known.
    pub fn exit_code(&self) -> Option<JobExitCode> {
        match self.state() {
            JobState::Deadline => Some(JobExitCode { status: 0, signal: 1 }),
            state => JobExitCode::of(self.view.outcome.as_ref()?, state),
        }
    }

    /// The highest exit code among the job's steps.
    pub(crate) fn derived_exit_code(&self) -> JobExitCode {
        JobExitCode { status: self.view.derived_exit_code, signal: self.view.derived_signal }
    }

    /// Why the job could not start, was lost or was found idle, unless an operator has written something else.
    pub(crate) fn system_comment(&self) -> CellValue<'a> {
        let detail = self.view.outcome.as_ref().map(|outcome| &outcome.detail);
        let idle_s = self.view.stop.as_ref().map(|stop| stop.idle_s).filter(|idle_s| *idle_s > 0);
        let idle = idle_s.map(|idle_s| format!("its GPUs were idle for {}", padded(idle_s.into())));
        CellValue::from(&self.view.system_comment).or(idle.into()).or(detail.into())
    }
}
