//! The fields of `squeue --steps`.

use crate::table::{CellValue, FormatField, NA, NULL};
use crate::views::states;
use crate::views::step::DisplayedStep;

pub type StepGetter = for<'a> fn(&DisplayedStep<'a>) -> CellValue<'a>;

const fn field(
    letter: char,
    names: &'static str,
    heading: &'static str,
    get: StepGetter,
) -> FormatField<StepGetter> {
    FormatField { letter: Some(letter), names, heading, get }
}

const fn named(
    names: &'static str,
    heading: &'static str,
    get: StepGetter,
) -> FormatField<StepGetter> {
    FormatField { letter: None, names, heading, get }
}

pub static STEPS: &[FormatField<StepGetter>] = &[
    field('b', "tres-per-job", "TRES_PER_JOB", |_| NULL),
    field('i', "StepID", "STEPID", |s| s.full_id()),
    field('j', "StepName Name", "NAME", |s| s.name()),
    field('l', "TimeLimit", "TIME_LIMIT", |s| {
        s.limit_s().map_or("UNLIMITED".into(), CellValue::Compact)
    }),
    field('u', "UserName", "USER", |s| s.job.user()),
    field('A', "NumTasks", "TASKS", |s| s.tasks().into()),
    field('M', "TimeUsed", "TIME", |s| CellValue::Compact(s.elapsed_s())),
    field('N', "Nodes", "NODELIST", |s| s.nodes()),
    field('P', "Partition", "PARTITION", |s| s.job.partition()),
    field('S', "StartTime", "START_TIME", |s| CellValue::time_or(s.start_ms(), "N/A")),
    field('U', "UserID", "UID", |s| s.job.owner.uid.into()),
    named("ArrayJobID", "ARRAY_JOB_ID", |s| s.job.array().unwrap_or(0).into()),
    named("ArrayTaskID", "ARRAY_TASK_ID", |s| CellValue::from(s.job.index()).or(NA)),
    named("Cluster", "CLUSTER", |s| s.job.cluster.into()),
    named("Container", "CONTAINER", |s| CellValue::from(s.image_name()).or(NULL)),
    named("CPUFreq", "CPU_FREQ", |_| "0-0:0".into()),
    named("cpus-per-tres", "CPUS_PER_TRES", |_| NULL),
    named("JobID", "JOB_ID", |s| s.job.view.id.into()),
    named("mem-per-tres", "MEM_PER_TRES", |_| NULL),
    named("Network", "NETWORK", |_| NULL),
    named("NumCPUs", "NUM_CPUS", |s| s.tres().cpus.into()),
    named("ResvPort ResvPorts", "RESERVED_PORTS", |s| s.ports()),
    named("StepState", "STATE", |s| states::of(s.shown_state()).long.into()),
    named("tres-bind", "TRES_BIND", |_| NULL),
    named("tres-freq", "TRES_FREQ", |_| NULL),
    named("tres-per-node", "TRES_PER_NODE", |_| NULL),
    named("tres-per-socket", "TRES_PER_SOCKET", |_| NULL),
    named("tres-per-step", "TRES_PER_STEP", |_| NULL),
    named("tres-per-task", "TRES_PER_TASK", |_| NULL),
];
