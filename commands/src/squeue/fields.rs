//! Every field of `squeue`. A field for a feature that Muster lacks shows what Slurm shows when the
//! feature is unused.

use muster_proto::v1::JobState;
use muster_proto::v1::gpu_request::Per;

use crate::table::{CellValue, FormatField, NA, NULL};
use crate::views::array::CHOSEN_LENGTH;
use crate::views::job::{DisplayedJob, seconds_between};
use crate::views::states;

pub type JobGetter = for<'a> fn(&DisplayedJob<'a>) -> CellValue<'a>;

/// The length at which Slurm cuts an id, unless `SLURM_BITSTR_LEN` is set.
const USUAL_ID_BYTES: usize = 31;

/// The letters of the fields that read only what a brief answer has.
pub const BRIEF: &str = "aegijlprtuABCDFGKLMNPQRSTUVY";

const ZERO: CellValue = CellValue::Number(0);
const ANY: CellValue = CellValue::word("*");
const UNLIMITED: CellValue = CellValue::word("UNLIMITED");
const NOT_FEDERATED: CellValue = CellValue::word("NA");

fn or(count: Option<u32>, unset: CellValue<'static>) -> CellValue<'static> {
    count.map_or(unset, CellValue::from)
}

const fn field(
    letter: char,
    names: &'static str,
    heading: &'static str,
    get: JobGetter,
) -> FormatField<JobGetter> {
    FormatField { letter: Some(letter), names, heading, get }
}

const fn named(
    names: &'static str,
    heading: &'static str,
    get: JobGetter,
) -> FormatField<JobGetter> {
    FormatField { letter: None, names, heading, get }
}

pub static JOBS: &[FormatField<JobGetter>] = &[
    field('a', "Account", "ACCOUNT", |j| CellValue::from(&j.spec.account).or(NULL)),
    field('b', "tres-per-node gres", "TRES_PER_NODE", |j| j.gres_per_node().or(NA)),
    field('c', "MinCpus", "MIN_CPUS", |j| j.min_cpus_per_node().into()),
    field('d', "MinTmpDisk", "MIN_TMP_DISK", |j| j.tmp_disk()),
    field('e', "EndTime", "END_TIME", end_time),
    field('f', "Feature", "FEATURES", |j| CellValue::from(&j.resources.constraint).or(NULL)),
    field('g', "GroupName", "GROUP", |j| j.group()),
    field('h', "OverSubscribe", "OVER_SUBSCRIBE", |j| j.over_subscribe()),
    field('i', "JobArrayID", "JOBID", full_id),
    field('j', "Name", "NAME", |j| (&j.spec.name).into()),
    field('k', "Comment", "COMMENT", |j| CellValue::from(&j.spec.comment).or(NULL)),
    field('l', "TimeLimit", "TIME_LIMIT", |j| j.limit_s().map_or(UNLIMITED, CellValue::Compact)),
    field('m', "MinMemory", "MIN_MEMORY", |j| j.min_memory()),
    field('n', "ReqNodes", "REQ_NODES", |j| j.required_nodes()),
    field('o', "Command", "COMMAND", |j| CellValue::from(&j.spec.command).or(NULL)),
    field('p', "Priority", "PRIORITY", |j| by_tier(j, CellValue::Fraction(j.view.priority))),
    field('q', "QOS", "QOS", |j| j.qos().or(NULL)),
    field('r', "Reason", "REASON", |j| j.reason().into()),
    field('t', "StateCompact", "ST", |j| states::of(j.state()).short.into()),
    field('u', "UserName", "USER", |j| j.user()),
    field('v', "Reservation", "RESERVATION", |j| CellValue::from(&j.spec.reservation).or(NULL)),
    field('w', "WCKey", "WCKEY", |j| CellValue::from(&j.spec.wckey).or(NULL)),
    field('x', "ExcNodes", "EXC_NODES", |j| j.excluded_nodes()),
    field('y', "Nice", "NICE", |j| j.spec.nice.into()),
    field('z', "SCT", "S:C:T", |j| j.geometry().map(|it| or(it, ANY).plain()).join(":").into()),
    field('A', "JobID", "JOBID", |j| j.view.id.into()),
    field('B', "BatchHost", "EXEC_HOST", |j| j.batch_host().unwrap_or("n/a").into()),
    field('C', "NumCPUs", "CPUS", |j| j.tres().cpus.into()),
    field('D', "NumNodes", "NODES", |j| j.node_count().into()),
    field('E', "Dependency", "DEPENDENCY", |j| CellValue::from(&j.view.dependency).or(NULL)),
    field('F', "ArrayJobID", "ARRAY_JOB_ID", |j| j.array().unwrap_or(j.view.id).into()),
    field('G', "GroupID", "GROUP", |j| j.owner.gid.into()),
    field('H', "Sockets", "SOCKETS_PER_NODE", |j| or(j.geometry()[0], ANY)),
    field('I', "Cores", "CORES_PER_SOCKET", |j| or(j.geometry()[1], ANY)),
    field('J', "Threads", "THREADS_PER_CORE", |j| or(j.geometry()[2], ANY)),
    field('K', "ArrayTaskID", "ARRAY_TASK_ID", indexes),
    field('L', "TimeLeft", "TIME_LEFT", time_left),
    field('M', "TimeUsed", "TIME", |j| CellValue::Compact(j.elapsed_s())),
    field('N', "NodeList", "NODELIST", |j| j.nodes()),
    field('O', "Contiguous", "CONTIGUOUS", |j| u32::from(j.resources.contiguous).into()),
    field('P', "Partition", "PARTITION", |j| j.partition()),
    field('Q', "PriorityLong", "PRIORITY", |j| by_tier(j, j.view.priority.into())),
    field('R', "ReasonList", "NODELIST(REASON)", nodes_or_reason),
    field('S', "StartTime", "START_TIME", |j| CellValue::time_or(j.expected_start_ms(), "N/A")),
    field('T', "State", "STATE", |j| states::of(j.state()).long.into()),
    field('U', "UserID", "UID", |j| j.owner.uid.into()),
    field('V', "SubmitTime", "SUBMIT_TIME", |j| CellValue::time(j.view.submit_ms)),
    field('W', "Licenses", "LICENSES", |j| j.licenses().or(NULL)),
    field('X', "CoreSpec", "CORE_SPEC", |j| or(j.resources.system_cores, NA)),
    field('Y', "SchedNodes", "SCHEDNODES", |j| j.planned_nodes().or(NULL)),
    field('Z', "WorkDir", "WORK_DIR", |j| (&j.spec.work_dir).into()),
    named("AccrueTime", "ACCRUE_TIME", |j| CellValue::time_or(j.view.accrue_ms, "N/A")),
    named("admin_comment", "ADMIN_COMMENT", |j| CellValue::from(&j.spec.admin_comment).or(NULL)),
    named("AllocNodes", "ALLOC_NODES", |j| (&j.spec.submit_host).into()),
    named("AllocSID", "ALLOC_SID", |_| ZERO),
    named("AssocID", "ASSOC_ID", |job| job.spec.association.into()),
    named("BatchFlag", "BATCH_FLAG", |j| j.is_batch().into()),
    named("BoardsPerNode", "BOARDS_PER_NODE", |_| ZERO),
    named("BurstBuffer", "BURST_BUFFER", |_| NULL),
    named("BurstBufferState", "BURST_BUFFER_STATE", |_| NULL),
    named("Cluster", "CLUSTER", |j| j.cluster.into()),
    named("ClusterFeature", "CLUSTER_FEATURES", |_| NULL),
    named("Container", "CONTAINER", |j| CellValue::from(j.image_name()).or(NULL)),
    named("ContainerID", "CONTAINER_ID", |_| NULL),
    named("cpus-per-task CpusPerTask", "CPUS_PER_TASK", |j| j.cpus_per_task().into()),
    named("cpus-per-tres", "CPUS_PER_TRES", |j| j.cpus_per_gpu().or(NA)),
    named("Deadline", "DEADLINE", |j| CellValue::time_or(j.spec.deadline_ms, "N/A")),
    named("DelayBoot", "DELAY_BOOT", |_| CellValue::Compact(0)),
    named("DerivedEC", "DERIVED_EC", |j| j.derived_exit_code().wait_status().into()),
    named("EligibleTime", "ELIGIBLE_TIME", |j| CellValue::time_or(j.view.eligible_ms, "N/A")),
    named("exit_code", "EXIT_CODE", |j| j.exit_code().unwrap_or_default().wait_status().into()),
    named("HetJobID", "HET_JOB_ID", |j| j.spec.component.map_or(NA, |it| it.first.into())),
    named("HetJobIDSet", "HET_JOB_ID_SET", |j| j.component_ids().map_or(NA, CellValue::from)),
    named("HetJobOffset", "HET_JOB_OFFSET", |j| j.spec.component.map_or(NA, |it| it.offset.into())),
    named("LastSchedEval", "LAST_SCHED_EVAL", |j| {
        CellValue::time(j.start_ms().unwrap_or(j.now_ms))
    }),
    named("MaxCPUs", "MAX_CPUS", |j| j.tres().cpus.into()),
    named("MaxNodes", "MAX_NODES", |j| {
        CellValue::from(j.resources.max_nodes).or(j.tres().nodes.into())
    }),
    named("MCSLabel", "MCSLABEL", |_| NULL),
    named("mem-per-tres", "MEM_PER_TRES", |j| j.memory_per_gpu().or(NA)),
    named("MinTime", "TIME_MIN", |j| CellValue::Compact(u64::from(j.spec.least_minutes()) * 60)),
    named("Network", "NETWORK", |j| CellValue::from(&j.spec.network).or(NULL)),
    named("NTPerBoard", "NTASKS_PER_BOARD", |_| ZERO),
    named("NTPerCore", "NTASKS_PER_CORE", |j| or(j.resources.tasks_per_core, NA)),
    named("NTPerNode", "NTASKS_PER_NODE", |j| j.resources.tasks_per_node.unwrap_or(0).into()),
    named("NTPerSocket", "NTASKS_PER_SOCKET", |j| or(j.resources.tasks_per_socket, NA)),
    named("NumTasks", "TASKS", |j| j.tasks().into()),
    named("Origin", "ORIGIN", |_| NOT_FEDERATED),
    named("OriginRaw", "ORIGIN_RAW", |_| NOT_FEDERATED),
    named("PendingTime", "PENDING_TIME", pending_time),
    named("PreemptTime", "PREEMPT_TIME", |job| CellValue::time_or(job.view.preempt_ms, "N/A")),
    named("Prefer", "PREFER", |j| CellValue::from(&j.resources.preferred).or(NULL)),
    named("Profile", "PROFILE", |_| "NotSet".into()),
    named("Reboot", "REBOOT", |_| ZERO),
    named("ReqSwitch", "REQ_SWITCH", |j| j.resources.switches.map_or(0, |it| it.count).into()),
    named("Requeue", "REQUEUE", |j| j.spec.requeue().into()),
    named("ResizeTime", "RESIZE_TIME", |job| CellValue::time_or(job.resize_ms(), "N/A")),
    named("RestartCnt", "RESTART_COUNT", |j| j.restarts().into()),
    named("SiblingsActive", "ACTIVE_SIBLINGS", |_| NOT_FEDERATED),
    named("SiblingsActiveRaw", "ACTIVE_SIBLINGS_RAW", |_| NOT_FEDERATED),
    named("SiblingsViable", "VIABLE_SIBLINGS", |_| NOT_FEDERATED),
    // The misspelling is Slurm's.
    named("SiblingsViableRaw", "VIALBLE_SIBLINGS_RAW", |_| NOT_FEDERATED),
    named("SPerBoard", "SOCKETS_PER_BOARD", |_| ZERO),
    named("STDERR", "STDERR", |j| CellValue::from(j.shown_file(2)).or(NULL)),
    named("STDIN", "STDIN", |j| CellValue::from(j.shown_file(0)).or(NULL)),
    named("STDOUT", "STDOUT", |j| CellValue::from(j.shown_file(1)).or(NULL)),
    named("system_comment", "SYSTEM_COMMENT", |j| j.system_comment().or(NULL)),
    named("tres-alloc tres", "TRES_ALLOC", |j| j.tres().list(j.units).into()),
    named("tres-bind", "TRES_BIND", |j| j.tres_bind().or(NA)),
    named("tres-freq", "TRES_FREQ", |_| NA),
    named("tres-per-job", "TRES_PER_JOB", |j| j.gpus_per(Per::Job).or(NA)),
    named("tres-per-socket", "TRES_PER_SOCKET", |j| j.gpus_per(Per::Socket).or(NA)),
    named("tres-per-task", "TRES_PER_TASK", |j| j.tres_per_task().or(NA)),
    named("Wait4Switch", "WAIT4SWITCH", |j| {
        CellValue::Compact(j.resources.switches.map_or(0, |it| it.wait_s().into()))
    }),
];

/// Under `--priority`, a job's rows sort by their partitions' tiers first.
fn by_tier<'a>(job: &DisplayedJob, priority: CellValue<'a>) -> CellValue<'a> {
    match job.tier {
        0 => priority,
        tier => {
            let rank = u64::from(tier) << 32 | u64::from(job.view.priority);
            CellValue::Ranked(rank, priority.plain().into())
        }
    }
}

fn full_id<'a>(job: &DisplayedJob<'a>) -> CellValue<'a> {
    let mut name = job.name();
    name.truncate(CHOSEN_LENGTH.map_or(USUAL_ID_BYTES, |_| usize::MAX));
    CellValue::Id(job.rank(), None, name)
}

fn indexes<'a>(job: &DisplayedJob<'a>) -> CellValue<'a> {
    job.indexes().map_or(NA, |list| CellValue::Ranked(job.rank().1.into(), list.into()))
}

fn end_time<'a>(job: &DisplayedJob<'a>) -> CellValue<'a> {
    match (job.expected_end_ms(), job.limit_s()) {
        (Some(end), _) => CellValue::time(end),
        // An unknown end sorts first, unlike an unknown start.
        (None, Some(_)) => CellValue::Ranked(0, "N/A".into()),
        (None, None) => "NONE".into(),
    }
}

fn time_left<'a>(job: &DisplayedJob<'a>) -> CellValue<'a> {
    let left = |limit: u64| {
        limit.checked_sub(job.elapsed_s()).map_or("INVALID".into(), CellValue::Compact)
    };
    job.limit_s().map_or(UNLIMITED, left)
}

fn pending_time<'a>(job: &DisplayedJob<'a>) -> CellValue<'a> {
    seconds_between(job.view.submit_ms, job.start_ms().unwrap_or(job.now_ms)).into()
}

fn nodes_or_reason<'a>(job: &DisplayedJob<'a>) -> CellValue<'a> {
    use JobState::{Deadline, Failed, OutOfMemory, Timeout};
    let has_reason = matches!(job.state(), Failed | Timeout | OutOfMemory | Deadline);
    if job.is_pending() || has_reason { format!("({})", job.reason()).into() } else { job.nodes() }
}
