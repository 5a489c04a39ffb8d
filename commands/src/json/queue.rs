//! Jobs and steps, as `squeue` and `scontrol show` give them.

use muster_proto::v1::{Share, gpu_request, memory};
use serde_json::Value as Json;

use super::{object, seconds, text};
use crate::table::MemoryUnits;
use crate::views::job::DisplayedJob;
use crate::views::states;
use crate::views::step::DisplayedStep;

pub fn job(job: &DisplayedJob) -> Json {
    let DisplayedJob { view, spec, resources, owner, .. } = *job;
    let tres = job.tres();
    let share = |share: &Share| object!("nodename" => &*share.node, "cpus" => share.cpus.len(), "memory_allocated" => share.memory_mib);
    let given = object!(
        "nodes" => text(job.nodes()),
        "allocated_cpus" => job.allocated().cpus,
        "allocated_hosts" => job.shares().len(),
        "allocated_nodes" => Vec::from_iter(job.shares().iter().map(share)),
    );
    object!(
        "account" => &*spec.account,
        "accrue_time" => seconds(job.accrue_ms()),
        "array_job_id" => job.array().unwrap_or(0),
        "array_max_tasks" => view.throttle,
        "array_task_id" => job.index(),
        "array_task_string" => job.indexes().filter(|_| job.index().is_none()).unwrap_or_default(),
        "association_id" => spec.association,
        "batch_flag" => job.is_batch(),
        "batch_host" => job.batch_host().unwrap_or_default(),
        "billable_tres" => job.billing_millionths() as f64 / 1e6,
        "cluster" => job.cluster,
        "command" => text(&spec.command),
        "comment" => &*spec.comment,
        "cpus" => tres.cpus,
        "cpus_per_task" => resources.cpus_per_task,
        "current_working_directory" => text(&spec.work_dir),
        "deadline" => seconds(spec.deadline_ms),
        "dependency" => &*view.dependency,
        "derived_exit_code" => job.derived_exit_code().wait_status(),
        "eligible_time" => seconds(view.eligible_ms),
        "end_time" => seconds(job.expected_end_ms()),
        "excluded_nodes" => text(job.excluded_nodes()),
        "exit_code" => job.exit_code().unwrap_or_default().wait_status(),
        "features" => &*resources.constraint,
        "group_id" => owner.gid,
        "group_name" => text(job.group()),
        "job_id" => view.id,
        "job_resources" => if job.shares().is_empty() { object!() } else { given },
        "job_state" => states::of(job.state()).long,
        "licenses" => text(job.licenses()),
        "memory_per_cpu" => job.memory_per(memory::Per::Cpu),
        "memory_per_node" => job.memory_per(memory::Per::Node),
        "minimum_cpus_per_node" => job.min_cpus_per_node(),
        "minimum_tmp_disk_per_node" => resources.tmp_disk_mib,
        "name" => &*spec.name,
        "nice" => Some(spec.nice).filter(|nice| *nice != 0),
        "node_count" => tres.nodes,
        "nodes" => text(job.nodes()),
        "partition" => text(job.partition()),
        "preempt_time" => seconds(view.preempt_ms),
        "priority" => view.priority,
        "qos" => &*spec.qos,
        "requeue" => spec.requeue(),
        "required_nodes" => text(job.required_nodes()),
        "restart_cnt" => view.attempt,
        "resv_name" => &*spec.reservation,
        "standard_error" => text(&spec.stderr),
        "standard_input" => String::from_utf8_lossy(&job.stdin()),
        "standard_output" => text(&spec.stdout),
        "start_time" => seconds(job.expected_start_ms()),
        "state_reason" => job.reason(),
        "submit_time" => seconds(view.submit_ms),
        "suspend_time" => seconds(view.suspend_ms),
        "system_comment" => text(job.system_comment()),
        "tasks" => job.tasks(),
        "tasks_per_node" => resources.tasks_per_node(),
        "time_limit" => job.limit_s().map(|limit| limit / 60),
        "tres_alloc_str" => job.allocated().list(MemoryUnits::Fitting),
        "tres_per_job" => text(job.gpus_per(gpu_request::Per::Job)),
        "tres_per_node" => text(job.gres_per_node()),
        "tres_per_task" => text(job.gpus_per(gpu_request::Per::Task)),
        "tres_req_str" => job.requested().list(MemoryUnits::Fitting),
        "user_id" => owner.uid,
        "user_name" => text(job.user()),
        "wckey" => &*spec.wckey,
    )
}

pub fn step(step: &DisplayedStep) -> Json {
    object!(
        "job_id" => step.job.view.id,
        "step_id" => step.id().to_string(),
        "name" => text(step.name()),
        "user_id" => step.job.owner.uid,
        "state" => states::of(step.shown_state()).long,
        "partition" => text(step.job.partition()),
        "nodes" => text(step.nodes()),
        "tasks" => step.tasks(),
        "start_time" => seconds(step.start_ms()),
        "time_limit" => step.limit_s().map(|limit| limit / 60),
        "tres_alloc_str" => step.tres().list(MemoryUnits::Fitting),
    )
}
