//! Jobs and their steps, as `sacct` gives them.

use muster_proto::v1::Usage;
use muster_slurm::syntax::{hostlist, signal};
use serde_json::Value as Json;

use super::{object, seconds, text};
use crate::accounting::row::{AccountingRow, state_of};
use crate::views::job::JobExitCode;
use crate::views::states;
use crate::views::step::SlurmStepId;
use crate::views::tres::DisplayedTres;

pub fn job(row: &AccountingRow, steps: &[AccountingRow]) -> Json {
    let job = row.job;
    let spec = row.job.spec;
    let asked = row.requested();
    let mut time = time(row);
    time["submission"] = seconds(job.view.submit_ms).into();
    time["eligible"] = seconds(job.view.eligible_ms).into();
    time["limit"] = job.limit_s().map(|limit| limit / 60).into();
    let canceller =
        job.view.stop.as_ref().and_then(|stop| crate::host::users::user_name(stop.by_uid?));
    object!(
        "account" => &*spec.account,
        "allocation_nodes" => row.tres().nodes,
        "array" => object!(
            "job_id" => job.array().unwrap_or(0),
            "task_id" => job.index(),
            "task" => job.indexes().filter(|_| job.index().is_none()),
        ),
        "association" => object!(
            "account" => &*spec.account, "cluster" => job.cluster, "user" => text(job.user()),
        ),
        "cluster" => job.cluster,
        "comment" => object!("job" => Some(&*spec.comment).filter(|it| !it.is_empty())),
        "constraints" => &*job.resources.constraint,
        "derived_exit_code" => exit(Some(job.derived_exit_code())),
        "exit_code" => exit(row.exit_status()),
        "group" => text(job.group()),
        "imported" => job.view.imported,
        "job_id" => job.view.id,
        "kill_request_user" => canceller,
        "name" => &*spec.name,
        "nodes" => text(row.nodes()),
        "partition" => text(job.partition()),
        "priority" => row.priority(),
        "qos" => &*spec.qos,
        "required" => object!("CPUs" => asked.cpus, "memory" => asked.memory_mib),
        "state" => object!("current" => state_of(&job).long, "reason" => job.reason()),
        "steps" => Vec::from_iter(steps.iter().filter_map(step)),
        "time" => time,
        "tres" => object!("allocated" => tres(row.allocated()), "requested" => tres(asked)),
        "user" => text(job.user()),
        "wckey" => object!("wckey" => &*spec.wckey),
        "working_directory" => text(&spec.work_dir),
    )
}

fn step(row: &AccountingRow) -> Option<Json> {
    let step = row.step?;
    let nodes = text(row.nodes());
    let id = match step.id() {
        SlurmStepId::Numbered(number) => Json::from(number),
        named => named.to_string().into(),
    };
    // Slurm reports measured memory under the key `requested`, in bytes.
    let memory = |bytes: Option<u64>| Vec::from_iter(bytes.map(|bytes| amount("mem", 2, bytes)));
    let mut largest = memory(row.max_rss());
    for entry in &mut largest {
        entry["node"] = row.max_rss_node().into();
        entry["task"] = row.max_rss_task().into();
    }
    Some(object!(
        "exit_code" => exit(step.exit_code()),
        "nodes" => object!(
            "count" => row.tres().nodes,
            "list" => hostlist::expand(&nodes).unwrap_or_default(),
            "range" => &*nodes,
        ),
        "state" => states::of(step.shown_state()).long,
        "step" => object!("job_id" => row.job.view.id, "id" => id, "name" => text(step.name())),
        "task" => object!("distribution" => step.layout()),
        "tasks" => object!("count" => step.tasks()),
        "time" => time(row),
        "tres" => object!(
            "allocated" => tres(row.allocated()),
            "requested" => object!(
                "max" => largest,
                "average" => memory(row.mean_rss()),
                "total" => memory(row.total_rss()),
            ),
        ),
    ))
}

fn time(row: &AccountingRow) -> Json {
    let Usage { user_us, system_us, .. } = row.usage.unwrap_or_default();
    let split = |us: u64| object!("seconds" => us / 1_000_000, "microseconds" => us % 1_000_000);
    object!(
        "elapsed" => row.elapsed_s(),
        "start" => seconds(row.start_ms),
        "end" => seconds(row.end_ms),
        "suspended" => row.suspended_ms() / 1000,
        "system" => split(system_us),
        "user" => split(user_us),
        "total" => split(user_us.saturating_add(system_us)),
    )
}

fn exit(code: Option<JobExitCode>) -> Json {
    match code.unwrap_or_default() {
        JobExitCode { status: 0, signal: 0 } => object!("status" => "SUCCESS", "return_code" => 0),
        JobExitCode { status, signal: 0 } => object!("status" => "ERROR", "return_code" => status),
        JobExitCode { signal, .. } => object!(
            "status" => "SIGNALED",
            "return_code" => Json::Null,
            "signal" => object!("signal_id" => signal, "name" => signal::format(signal)),
        ),
    }
}

fn tres(
    DisplayedTres { cpus, memory_mib, nodes, billing, gpus, others }: DisplayedTres,
) -> Vec<Json> {
    let fixed = [
        ("cpu", cpus),
        ("mem", memory_mib),
        ("node", nodes),
        ("billing", billing),
        ("gres/gpu", gpus),
    ];
    let all = fixed.into_iter().chain(others.iter().map(|(name, count)| (&**name, *count)));
    let ids = [1, 2, 4, 5].into_iter().chain(1001..);
    all.zip(ids)
        .filter(|((_, count), _)| *count > 0)
        .map(|((name, count), id)| amount(name, id, count))
        .collect()
}

fn amount(name: &str, id: u32, count: u64) -> Json {
    let (kind, name) = name.split_once('/').map_or((name, None), |(kind, name)| (kind, Some(name)));
    object!("type" => kind, "name" => name, "id" => id, "count" => count)
}
