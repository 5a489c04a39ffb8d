//! Jobs and their steps, as `sacct` gives them.

use muster_proto::v1::{TaskPeaks, Usage, memory};
use muster_slurm::syntax::hostlist;
use muster_slurm::tasks::TaskSet;
use serde_json::Value as Json;

use super::values::{NO_LIST, exit_code, limit, record, seconds, with_origin};
use super::{TresIds, flags, number, text, time};
use crate::accounting::row::{AccountingRow, state_of};
use crate::host::users;
use crate::views::job::DisplayedJob;
use crate::views::states;

pub fn job(row: &AccountingRow, steps: &[AccountingRow], ids: &TresIds) -> Json {
    let job = row.job;
    let DisplayedJob { view, spec, .. } = job;
    let asked = row.requested();
    let [stdin, stdout, stderr] = job.file_patterns();
    let expanded = |pattern: &[u8]| text(job.expand(pattern));
    let record = record!(
        "account" => &*spec.account,
        "allocation_nodes" => row.tres().nodes,
        "array.job_id" => job.array().unwrap_or(0),
        "array.limits.max.running.tasks" => view.throttle,
        "array.task" => task_mask(&job).unwrap_or_default(),
        "array.task_id" => number(job.index()),
        "association.account" => &*spec.account,
        "association.cluster" => job.cluster,
        "association.id" => spec.association,
        "association.partition" => "",
        "association.user" => text(job.user()),
        "block" => "",
        "cluster" => job.cluster,
        "comment.administrator" => &*spec.admin_comment,
        "comment.job" => &*spec.comment,
        "comment.system" => text(job.system_comment()),
        "constraints" => &*job.resources.constraint,
        "container" => row.image_name().unwrap_or_default(),
        "derived_exit_code" => exit_code(Some(job.derived_exit_code())),
        "exit_code" => exit_code(row.exit_status()),
        "extra" => &*spec.extra,
        "failed_node" => job.failed_node(),
        "flags" => flags([
            (view.start_ms.is_some() && !view.backfilled, "STARTED_ON_SCHEDULE"),
            (view.backfilled, "STARTED_ON_BACKFILL"),
            (view.start_ms.is_some(), "START_RECEIVED"),
        ]),
        "group" => text(job.group()),
        "het.job_id" => spec.component.map_or(0, |it| it.first),
        "het.job_offset" => number(spec.component.map(|it| it.offset)),
        "hold" => job.is_held(),
        "job_id" => view.id,
        "kill_request_user" => canceller(view.stop.as_ref()),
        "licenses" => text(job.licenses()),
        "mcs.label" => "",
        "name" => &*spec.name,
        "nodes" => text(row.nodes()),
        "partition" => text(job.partition()),
        "priority" => number(row.priority()),
        "qos" => &*spec.qos,
        "qosreq" => spec.qos_choices.join(","),
        "required.CPUs" => asked.cpus,
        "required.memory_per_cpu" => number(job.memory_per(memory::Per::Cpu)),
        "required.memory_per_node" => number(job.memory_per(memory::Per::Node)),
        "reservation.id" => 0,
        "reservation.name" => &*spec.reservation,
        "restart_cnt" => job.restarts(),
        "script" => "",
        "state.current" => vec![state_of(&job).long],
        "state.reason" => job.reason(),
        "stderr_expanded" => expanded(&stderr),
        "stderr" => text(stderr),
        "stdin_expanded" => expanded(&stdin),
        "stdin" => text(stdin),
        "stdout_expanded" => expanded(&stdout),
        "stdout" => text(stdout),
        "steps" => Vec::from_iter(steps.iter().filter_map(|row| step(row, ids))),
        "submit_line" => String::from_utf8_lossy(row.submit_line),
        "time" => durations(row),
        "time.eligible" => seconds(view.eligible_ms),
        "time.end" => seconds(row.end_ms),
        "time.limit" => limit(job.limit_s().map(|limit| limit / 60)),
        "time.planned" => number(row.waited_s()),
        "time.start" => seconds(row.start_ms.filter(|_| view.start_ms.is_some())),
        "time.submission" => seconds(view.submit_ms),
        "tres.allocated" => ids.list(&row.allocated()),
        "tres.requested" => ids.list(&asked),
        "used_gres" => "",
        "user" => text(job.user()),
        "wckey.flags" => flags([(spec.wckey.starts_with('*'), "ASSIGNED_DEFAULT")]),
        "wckey.wckey" => spec.wckey.trim_start_matches('*'),
        "working_directory" => text(&spec.work_dir),
    );
    with_origin(&job, record)
}

/// The tasks of a folded row as a mask in hexadecimal, in which bit N is the task N.
fn task_mask(job: &DisplayedJob) -> Option<String> {
    let ranges = &job.view.tasks.as_ref().filter(|_| job.index().is_none())?.ranges;
    let mut digits = vec![0_u8; TaskSet::from_ranges(ranges)?.last()? as usize / 4 + 1];
    for task in job.unfolded().filter_map(|row| row.index()) {
        digits[task as usize / 4] |= 1 << (task % 4);
    }
    Some(digits.iter().rev().fold("0x".into(), |mask: String, digit| mask + &format!("{digit:X}")))
}

fn canceller(stop: Option<&muster_proto::v1::Stop>) -> String {
    stop.and_then(|stop| users::user_name(stop.by_uid?)).unwrap_or_default()
}

fn step(row: &AccountingRow, ids: &TresIds) -> Option<Json> {
    let step = row.step?;
    let nodes = text(row.nodes());
    let usage = row.usage.unwrap_or_default();
    // Slurm has what tasks took in under the key `requested`, and what they wrote under `consumed`.
    let resident = row.rss.map(|rss| TaskPeaks {
        max_bytes: rss.max_bytes,
        max_rank: rss.max_rank.unwrap_or(0),
        max_node: rss.max_node.unwrap_or(0),
        total_bytes: rss.total_bytes.unwrap_or(rss.max_bytes),
        tasks: rss.tasks,
    });
    let taken = [("mem", resident), ("fs/disk", usage.read), ("vmem", usage.virtual_size)];
    let cpu_ms = row.usage.map(|usage| usage.user_us.saturating_add(usage.system_us) / 1000);
    let figures = |measured: &[(&str, Option<TaskPeaks>)], cpu_ms: Option<u64>| {
        let each = |cpu_ms: Option<u64>, figure: &dyn Fn(&str, TaskPeaks) -> Json| {
            let others = measured.iter().filter_map(|(name, peaks)| Some(figure(name, (*peaks)?)));
            Vec::from_iter(cpu_ms.map(|ms| ids.amount("cpu", ms)).into_iter().chain(others))
        };
        let largest = |name: &str, peaks: TaskPeaks| {
            let mut amount = ids.amount(name, peaks.max_bytes);
            amount["node"] = step.node(peaks.max_node).unwrap_or_default().into();
            amount["task"] = peaks.max_rank.into();
            amount
        };
        let is_lone = step.tasks() == 1;
        record!(
            "max" => each(cpu_ms.filter(|_| is_lone), &largest),
            "min" => if is_lone { each(cpu_ms, &largest).into() } else { NO_LIST },
            "average" => each(row.per_task(cpu_ms), &|name, peaks| {
                ids.amount(name, peaks.total_bytes / u64::from(peaks.tasks.max(1)))
            }),
            "total" => each(cpu_ms, &|name, peaks| ids.amount(name, peaks.total_bytes)),
        )
    };
    Some(record!(
        "CPU.governor" => "0",
        "CPU.requested_frequency.max" => number(0),
        "CPU.requested_frequency.min" => number(0),
        "exit_code" => exit_code(step.exit_code()),
        "kill_request_user" => canceller(step.view.and_then(|view| view.stop.as_ref())),
        "nodes.count" => row.tres().nodes,
        "nodes.list" => hostlist::expand(&nodes).unwrap_or_default(),
        "nodes.range" => &*nodes,
        "pid" => "",
        "state" => vec![states::of(step.shown_state()).long],
        "statistics.CPU.actual_frequency" => 0,
        "statistics.energy.consumed" => number(0),
        "step.id" => text(row.raw_id()),
        "step.name" => text(step.name()),
        "task.distribution" => step.layout(),
        "tasks.count" => step.tasks(),
        "time" => durations(row),
        "time.end" => time(row.end_ms),
        "time.start" => time(row.start_ms),
        "tres.allocated" => ids.list(&row.allocated()),
        "tres.consumed" => figures(&[("fs/disk", usage.written)], None),
        "tres.requested" => figures(&taken, cpu_ms),
    ))
}

fn durations(row: &AccountingRow) -> Json {
    let Usage { user_us, system_us, .. } = row.usage.unwrap_or_default();
    let split = |us: u64| record!("seconds" => us / 1_000_000, "microseconds" => us % 1_000_000);
    record!(
        "elapsed" => row.elapsed_s(),
        "suspended" => row.suspended_ms() / 1000,
        "system" => split(system_us),
        "user" => split(user_us),
        "total" => split(user_us.saturating_add(system_us)),
    )
}
