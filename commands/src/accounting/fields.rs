//! Every field of `sacct`, most of which `sstat` shares. A field that Muster lacks or does not
//! measure is blank, as it is in Slurm.

use std::fmt::Display;

use super::peaks::{READ, VIRTUAL, WRITTEN};
use super::row::AccountingRow;
use crate::table::{BLANK, CellValue};

type AccountingGetter = for<'a> fn(&AccountingRow<'a>) -> CellValue<'a>;

pub struct AccountingField {
    pub name: &'static str,
    /// Negative for a field that is justified to the left.
    pub width: i32,
    job: AccountingGetter,
    step: AccountingGetter,
}

impl AccountingField {
    pub fn value<'a>(&self, row: &AccountingRow<'a>) -> CellValue<'a> {
        if row.step.is_some() { (self.step)(row) } else { (self.job)(row) }
    }
}

const fn split(
    name: &'static str,
    width: i32,
    job: AccountingGetter,
    step: AccountingGetter,
) -> AccountingField {
    AccountingField { name, width, job, step }
}

const fn both(name: &'static str, width: i32, get: AccountingGetter) -> AccountingField {
    split(name, width, get, get)
}

const fn job(name: &'static str, width: i32, get: AccountingGetter) -> AccountingField {
    split(name, width, get, |_| BLANK)
}

pub const fn step(name: &'static str, width: i32, get: AccountingGetter) -> AccountingField {
    split(name, width, |_| BLANK, get)
}

const fn blank(name: &'static str, width: i32) -> AccountingField {
    both(name, width, |_| BLANK)
}

/// An abbreviation means the first field whose name begins with it.
pub static FIELDS: &[AccountingField] = &[
    both("Account", 10, |r| (&r.job.spec.account).into()),
    job("AdminComment", 15, |r| (&r.job.spec.admin_comment).into()),
    both("AllocCPUS", 10, |r| r.allocated().cpus.into()),
    both("AllocNodes", 10, |r| r.allocated().nodes.into()),
    both("AllocTRES", 10, |r| r.allocated().sorted(r.job.units).into()),
    both("AssocID", 7, |r| r.job.spec.association.into()),
    step("AveCPU", 10, |r| r.per_task(r.used_cpu_s()).map(CellValue::Padded).into()),
    step("AveCPUFreq", 10, |_| 0.into()),
    step("AveDiskRead", 14, |r| READ.mean(r).into()),
    step("AveDiskWrite", 14, |r| WRITTEN.mean(r).into()),
    blank("AvePages", 10),
    step("AveRSS", 10, |r| r.size(r.mean_rss()).into()),
    step("AveVMSize", 10, |r| VIRTUAL.mean(r).into()),
    blank("BlockID", 16),
    both("Cluster", 10, |r| r.job.cluster.into()),
    job("Comment", 14, |r| (&r.job.spec.comment).into()),
    job("Constraints", 19, |r| (&r.job.resources.constraint).into()),
    both("ConsumedEnergy", 14, energy),
    both("ConsumedEnergyRaw", 17, energy),
    both("Container", 19, |r| r.image_name().into()),
    both("ContainerDigest", 19, |r| r.image().map(|it| it.digests.join(",")).into()),
    both("CPUTime", 10, |r| CellValue::Padded(r.cpu_time_s())),
    both("CPUTimeRAW", 10, |r| r.cpu_time_s().into()),
    both("DBIndex", 10, |_| 0.into()),
    job("DerivedExitCode", 15, |r| r.job.derived_exit_code().into()),
    both("Elapsed", 10, |r| CellValue::Padded(r.elapsed_s())),
    both("ElapsedRaw", 10, |r| r.elapsed_s().into()),
    split("Eligible", 19, |r| time(r.job.view.eligible_ms), |r| time(r.start_ms)),
    both("End", 19, |r| time(r.end_ms)),
    both("ExitCode", 8, |r| r.exit_code()),
    job("Extra", 14, |r| (&r.job.spec.extra).into()),
    job("FailedNode", 8, |r| r.job.failed_node().into()),
    job("Flags", 19, |r| Vec::from_iter(r.job.start_flags()).join(",").into()),
    job("GID", 6, |r| r.job.owner.gid.into()),
    job("Group", 9, |r| r.job.group()),
    both("JobID", -12, |r| r.id()),
    both("JobIDRaw", -12, |r| r.raw_id()),
    both("JobName", 10, |r| r.step.map_or((&r.job.spec.name).into(), |step| step.name())),
    step("Layout", 9, |r| r.step.map(|step| step.layout()).into()),
    job("Licenses", 10, |r| r.job.licenses()),
    step("MaxDiskRead", 12, |r| READ.largest(r).into()),
    step("MaxDiskReadNode", 15, |r| READ.node(r).into()),
    step("MaxDiskReadTask", 15, |r| READ.task(r).into()),
    step("MaxDiskWrite", 12, |r| WRITTEN.largest(r).into()),
    step("MaxDiskWriteNode", 16, |r| WRITTEN.node(r).into()),
    step("MaxDiskWriteTask", 16, |r| WRITTEN.task(r).into()),
    blank("MaxPages", 8),
    blank("MaxPagesNode", 12),
    blank("MaxPagesTask", 14),
    step("MaxRSS", 10, |r| r.size(r.max_rss()).into()),
    step("MaxRSSNode", 10, |r| r.max_rss_node().into()),
    step("MaxRSSTask", 10, |r| r.max_rss_task().into()),
    step("MaxVMSize", 10, |r| VIRTUAL.largest(r).into()),
    step("MaxVMSizeNode", 14, |r| VIRTUAL.node(r).into()),
    step("MaxVMSizeTask", 14, |r| VIRTUAL.task(r).into()),
    blank("McsLabel", 12),
    step("MinCPU", 10, |r| r.task_cpu_s().map(CellValue::Padded).into()),
    step("MinCPUNode", 10, |r| r.sole_node().into()),
    step("MinCPUTask", 10, |r| r.measured_task().into()),
    both("NCPUS", 10, |r| r.allocated().cpus.into()),
    both("NNodes", 8, |r| r.tres().nodes.into()),
    both("NodeList", 15, |r| r.nodes()),
    step("NTasks", 8, |r| r.step.map(|step| step.tasks()).into()),
    job("Partition", 10, |r| r.job.partition()),
    job("Planned", 10, |r| CellValue::Padded(r.waited_s())),
    job("PlannedCPU", 10, |r| CellValue::Padded(r.waited_cpu_s())),
    job("PlannedCPURAW", 13, |r| r.waited_cpu_s().into()),
    job("Priority", 10, |r| r.priority().into()),
    job("PreemptedBy", 12, |r| r.job.preempted_by().into()),
    job("QOS", 10, |r| (&r.job.spec.qos).into()),
    job("QOSRAW", 6, |r| r.qos_id.into()),
    job("QOSREQ", 10, |r| r.job.spec.qos_choices.join(",").into()),
    job("Reason", 22, |r| r.job.blocking_reason().into()),
    split("ReqCPUFreq", 10, |_| "Unknown".into(), |_| 0.into()),
    split("ReqCPUFreqGov", 13, |_| "Unknown".into(), |_| 0.into()),
    split("ReqCPUFreqMax", 13, |_| "Unknown".into(), |_| 0.into()),
    split("ReqCPUFreqMin", 13, |_| "Unknown".into(), |_| 0.into()),
    both("ReqCPUS", 8, |r| r.requested().cpus.into()),
    job("ReqMem", 10, |r| r.job.units.mebibytes(r.requested().memory_mib).into()),
    both("ReqNodes", 8, |r| r.requested().nodes.into()),
    job("ReqTRES", 10, |r| r.requested().sorted(r.job.units).into()),
    job("Reservation", 20, |r| (&r.job.spec.reservation).into()),
    blank("ReservationId", 8),
    job("Restarts", 8, |r| r.job.restarts().into()),
    blank("SLUID", 14),
    both("Start", 19, start),
    both("State", 10, |r| r.state()),
    job("StdErr", 20, |r| r.job.shown_file(2).into()),
    job("StdIn", 20, |r| r.job.shown_file(0).into()),
    job("StdOut", 20, |r| r.job.shown_file(1).into()),
    split("Submit", 19, |r| CellValue::time(r.job.view.submit_ms), |r| time(r.start_ms)),
    both("SubmitLine", 20, |r| CellValue::Text(r.submit_line.into())),
    both("Suspended", 10, |r| CellValue::Padded(r.suspended_ms().unsigned_abs() / 1000)),
    job("SystemComment", 15, |r| r.job.system_comment()),
    both("SystemCPU", 10, |r| r.used(|usage| usage.system_us)),
    job("Timelimit", 10, |r| r.job.limit_s().map_or("UNLIMITED".into(), CellValue::Padded)),
    job("TimelimitRaw", 10, |r| r.job.limit_s().map_or("UNLIMITED".into(), |s| (s / 60).into())),
    both("TotalCPU", 10, |r| r.used(|usage| usage.user_us.saturating_add(usage.system_us))),
    step("TRESUsageInAve", 14, |r| r.used_tres(r.per_task(r.used_cpu_s()), r.mean_rss()).into()),
    step("TRESUsageInMax", 14, |r| r.used_tres(r.task_cpu_s(), r.max_rss()).into()),
    step("TRESUsageInMaxNode", 18, |r| per_tres(r.sole_node(), r.max_rss_node())),
    step("TRESUsageInMaxTask", 18, |r| per_tres(r.measured_task(), r.max_rss_task())),
    step("TRESUsageInMin", 14, |r| {
        r.used_tres(r.task_cpu_s(), r.measured_task().and(r.max_rss())).into()
    }),
    step("TRESUsageInMinNode", 18, |r| per_tres(r.sole_node(), r.sole_node())),
    step("TRESUsageInMinTask", 18, |r| per_tres(r.measured_task(), r.measured_task())),
    split(
        "TRESUsageInTot",
        14,
        |r| r.allocation_gpus().into(),
        |r| r.used_tres(r.used_cpu_s(), r.total_rss()).into(),
    ),
    step("TRESUsageOutAve", 15, |r| of_disk(WRITTEN.mean(r))),
    step("TRESUsageOutMax", 15, |r| of_disk(WRITTEN.largest(r))),
    step("TRESUsageOutMaxNode", 19, |r| of_disk(WRITTEN.node(r))),
    step("TRESUsageOutMaxTask", 19, |r| of_disk(WRITTEN.task(r))),
    blank("TRESUsageOutMin", 15),
    blank("TRESUsageOutMinNode", 19),
    blank("TRESUsageOutMinTask", 19),
    step("TRESUsageOutTot", 15, |r| of_disk(WRITTEN.total(r))),
    job("UID", 6, |r| r.job.owner.uid.into()),
    job("User", 9, |r| r.job.user()),
    both("UserCPU", 10, |r| r.used(|usage| usage.user_us)),
    job("WCKey", 10, |r| (&r.job.spec.wckey).into()),
    job("WCKeyID", 10, |_| 0.into()),
    job("WorkDir", 20, |r| (&r.job.spec.work_dir).into()),
];

fn time(time_ms: Option<i64>) -> CellValue<'static> {
    CellValue::time_or(time_ms, "Unknown")
}

fn start<'a>(row: &AccountingRow<'a>) -> CellValue<'a> {
    if row.job.has_ended() && row.job.view.start_ms.is_none() {
        "None".into()
    } else {
        time(row.start_ms)
    }
}

/// Muster measures no energy. Slurm then shows 0, except in the row of a job that holds nodes.
fn energy<'a>(row: &AccountingRow<'a>) -> CellValue<'a> {
    (row.step.is_some() || row.job.shares().is_empty()).then_some(0).into()
}

fn of_disk(figure: Option<impl Display>) -> CellValue<'static> {
    figure.map(|figure| format!("fs/disk={figure}")).into()
}

/// The node or the task to which each figure belongs, where that is known.
fn per_tres(cpu: Option<impl Display>, memory: Option<impl Display>) -> CellValue<'static> {
    let cpu = cpu.map(|place| format!("cpu={place}"));
    let memory = memory.map(|place| format!("mem={place}"));
    Vec::from_iter(cpu.into_iter().chain(memory)).join(",").into()
}
