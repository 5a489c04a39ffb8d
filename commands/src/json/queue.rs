//! Jobs and steps, as `squeue` and `scontrol show` give them.

use std::collections::BTreeMap;

use muster_proto::v1::gpu_request::Per;
use muster_proto::v1::selection::Unit;
use muster_proto::v1::{Answer, Config, MailType, Share, memory};
use muster_slurm::config::threads;
use serde_json::Value as Json;

use super::values::{NO_LIST, exit_code, infinite, limit, record, unset};
use super::{flags, number, text, time};
use crate::table::MemoryUnits;
use crate::views::job::DisplayedJob;
use crate::views::node::DisplayedNode;
use crate::views::states;
use crate::views::step::DisplayedStep;
use muster_proto::v1::JobState;

pub const MAIL_TYPES: [(MailType, &str); 11] = [
    (MailType::Begin, "BEGIN"),
    (MailType::End, "END"),
    (MailType::Fail, "FAIL"),
    (MailType::Requeue, "REQUEUE"),
    (MailType::TimeLimit, "TIME=100%"),
    (MailType::TimeLimit90, "TIME=90%"),
    (MailType::TimeLimit80, "TIME=80%"),
    (MailType::TimeLimit50, "TIME=50%"),
    (MailType::StageOut, "STAGE_OUT"),
    (MailType::ArrayTasks, "ARRAY_TASKS"),
    (MailType::InvalidDepend, "INVALID_DEPENDENCY"),
];

/// What Slurm gives for a job without `--thread-spec`.
const NO_THREAD_SPEC: u32 = 32766;

/// Makes the records of jobs, which name the cores and GPUs of the cluster's nodes.
pub struct JobRecords<'a> {
    config: Option<&'a Config>,
    nodes: BTreeMap<&'a str, DisplayedNode<'a>>,
}

impl<'a> JobRecords<'a> {
    pub fn new(cluster: &'a Answer) -> Self {
        let nodes = DisplayedNode::all(cluster).into_iter().map(|node| (&*node.config.name, node));
        Self { config: cluster.config.as_ref(), nodes: nodes.collect() }
    }

    pub fn job(&self, job: &DisplayedJob<'a>) -> Json {
        let DisplayedJob { view, spec, resources, owner, .. } = *job;
        let has_run = !job.shares().is_empty();
        let [sockets, cores, threads] = job.geometry();
        let gres = job.shares().iter().map(|share| {
            self.nodes.get(&*share.node).map(|node| node.gpus_of(share)).unwrap_or_default()
        });
        let has_gpus = job.shares().iter().any(|share| !share.gpus.is_empty());
        let by_partition = view.priorities.iter().filter(|_| spec.partitions.len() > 1);
        let [stdin, stdout, stderr] = job.expanded_files();
        let record = record!(
            "account" => &*spec.account,
            "accrue_time" => time(view.accrue_ms),
            "admin_comment" => &*spec.admin_comment,
            "allocating_node" => &*spec.submit_host,
            "array_job_id" => number(job.array().unwrap_or(0)),
            "array_max_tasks" => number(view.throttle),
            "array_task_id" => number(job.index()),
            "array_task_string" => job.indexes().filter(|_| job.index().is_none()).unwrap_or_default(),
            "association_id" => spec.association,
            "batch_features" => "",
            "batch_flag" => job.is_batch(),
            "batch_host" => job.batch_host().unwrap_or_default(),
            "billable_tres" => number(has_run.then(|| job.billing_millionths() as f64 / 1e6)),
            "burst_buffer" => "",
            "burst_buffer_state" => "",
            "cluster" => job.cluster,
            "cluster_features" => "",
            "command" => text(&spec.command),
            "comment" => &*spec.comment,
            "container" => job.image_name().unwrap_or_default(),
            "container_id" => "",
            "contiguous" => resources.contiguous,
            "core_spec" => resources.system_cores(),
            "cores_per_socket" => number(cores),
            "cpu_frequency_governor" => unset(),
            "cpu_frequency_maximum" => unset(),
            "cpu_frequency_minimum" => unset(),
            "cpus" => number(job.tres().cpus),
            "cpus_per_task" => number(job.cpus_per_task()),
            "cpus_per_tres" => text(job.cpus_per_gpu()),
            "cron" => &*view.cron_schedule,
            "current_working_directory" => text(&spec.work_dir),
            "deadline" => time(spec.deadline_ms),
            "delay_boot" => number(0),
            "dependency" => &*view.dependency,
            "derived_exit_code" => exit_code(Some(job.derived_exit_code())),
            "eligible_time" => time(view.eligible_ms),
            "end_time" => time(job.expected_end_ms()),
            "excluded_nodes" => text(job.excluded_nodes()),
            "exit_code" => exit_code(job.exit_code()),
            "extra" => &*spec.extra,
            "failed_node" => job.failed_node(),
            "features" => &*resources.constraint,
            "federation_origin" => "",
            "federation_siblings_active" => "",
            "federation_siblings_viable" => "",
            "flags" => job_flags(job),
            "gres_detail" => Vec::from_iter(gres.filter(|_| has_gpus)),
            "group_id" => owner.gid,
            "group_name" => text(job.group()),
            "het_job_id" => number(spec.component.map_or(0, |it| it.first)),
            "het_job_id_set" => job.component_ids().unwrap_or_default(),
            "het_job_offset" => number(spec.component.map_or(0, |it| it.offset)),
            "hold" => job.is_held(),
            "job_id" => view.id,
            "job_resources" => has_run.then(|| self.resources(job)),
            "job_size_str" => Vec::from_iter(resources.node_counts.iter().map(u32::to_string)),
            "job_state" => state_and_flags(job),
            "last_sched_evaluation" => time(job.start_ms().unwrap_or(job.now_ms)),
            "licenses" => text(job.licenses()),
            "mail_type" => flags(MAIL_TYPES.map(|(kind, name)| (spec.mail_types().any(|it| it == kind), name))),
            "mail_user" => text(crate::table::CellValue::from(muster_slurm::private_texts::shown_mail_user(spec)).or(job.user())),
            "max_cpus" => number(0),
            "max_nodes" => number(job.most_nodes().filter(|_| !has_run).unwrap_or(0)),
            "maximum_switch_wait_time" => resources.switches.map_or(0, |it| it.wait_s()),
            "mcs_label" => "",
            "memory_per_cpu" => number(job.memory_per(memory::Per::Cpu)),
            "memory_per_node" => number(job.memory_per(memory::Per::Node)),
            "memory_per_tres" => text(job.memory_per_gpu()),
            "minimum_cpus_per_node" => number(job.min_cpus_per_node()),
            "minimum_tmp_disk_per_node" => number(resources.tmp_disk_mib),
            "name" => &*spec.name,
            "network" => &*spec.network,
            "nice" => spec.nice,
            "node_count" => number(job.node_count()),
            "nodes" => text(job.nodes()),
            "partition" => text(job.partition()),
            "power.flags" => NO_LIST,
            "pre_sus_time" => number(job.before_suspension_s()),
            "preempt_time" => time(view.preempt_ms),
            "preemptable_time" => time(None),
            "prefer" => &*resources.preferred,
            "priority" => number(view.priority),
            "priority_by_partition" => Vec::from_iter(
                by_partition.map(|it| record!("partition" => &*it.partition, "priority" => it.priority))
            ),
            "profile" => vec!["NOT_SET"],
            "qos" => text(job.qos()),
            "reboot" => false,
            "requeue" => spec.requeue(),
            "required_nodes" => text(job.required_nodes()),
            "required_switches" => resources.switches.map_or(0, |it| it.count),
            "resize_time" => time(job.resize_ms()),
            "restart_cnt" => job.restarts(),
            "resv_name" => &*spec.reservation,
            "scheduled_nodes" => text(job.planned_nodes()),
            "selinux_context" => "",
            "shared" => flags([
                (resources.exclusive, "none"),
                (resources.oversubscribe, "oversubscribe"),
                (resources.exclusive_user, "user"),
            ]),
            "sockets_per_board" => 0,
            "sockets_per_node" => number(sockets),
            "standard_error" => text(stderr),
            "standard_input" => text(stdin),
            "standard_output" => text(stdout),
            "start_time" => time(job.expected_start_ms()),
            "state_description" => if view.reason.contains(',') { &*view.reason } else { "" },
            "state_reason" => job.reason().split(',').next(),
            "submit_time" => time(view.submit_ms),
            "suspend_time" => time(view.suspend_ms),
            "system_comment" => text(job.system_comment()),
            "tasks" => number(job.tasks()),
            "tasks_per_board" => number(0),
            "tasks_per_core" => limit(resources.tasks_per_core),
            "tasks_per_node" => number(resources.tasks_per_node()),
            "tasks_per_socket" => limit(resources.tasks_per_socket),
            "tasks_per_tres" => number(resources.tasks_per_gpu()),
            "thread_spec" => NO_THREAD_SPEC,
            "threads_per_core" => number(threads),
            "time_limit" => limit(job.limit_s().map(|limit| limit / 60)),
            "time_minimum" => number(spec.least_minutes()),
            "tres_alloc_str" => job.allocated().list(MemoryUnits::Fitting),
            "tres_bind" => text(job.tres_bind()),
            "tres_freq" => "",
            "tres_per_job" => text(job.gpus_per(Per::Job)),
            "tres_per_node" => text(job.gres_per_node()),
            "tres_per_socket" => text(job.gpus_per(Per::Socket)),
            "tres_per_task" => text(job.tres_per_task()),
            "tres_req_str" => job.requested().list(MemoryUnits::Fitting),
            "user_id" => owner.uid,
            "user_name" => text(job.user()),
            "wckey" => &*spec.wckey,
        );
        super::values::with_origin(job, record)
    }

    fn resources(&self, job: &DisplayedJob) -> Json {
        let unit = match self.config.and_then(|config| config.selection).unwrap_or_default().unit()
        {
            Unit::Core => "CORE",
            Unit::Cpu => "CPU",
            Unit::Socket => "SOCKET",
        };
        let shares = job.shares().iter().enumerate().map(|(index, share)| {
            record!(
                "index" => index,
                "name" => &*share.node,
                "cpus.count" => share.cpus.len(),
                "cpus.used" => 0,
                "memory.allocated" => share.memory_mib,
                "memory.used" => 0,
                "sockets" => self.sockets(share),
            )
        });
        record!(
            "select_type" => vec![unit],
            "cpus" => job.allocated().cpus,
            "threads_per_core" => number(job.resources.threads_per_core),
            "nodes.count" => job.shares().len(),
            "nodes.select_type" => vec!["ONE_ROW"],
            "nodes.list" => text(job.nodes()),
            "nodes.whole" => job.resources.exclusive,
            "nodes.allocation" => Vec::from_iter(shares),
        )
    }

    /// Every core of the share's node, by socket, with whether the job has it.
    fn sockets(&self, share: &Share) -> Json {
        let Some(node) = self.nodes.get(&*share.node).map(|node| node.config) else {
            return NO_LIST;
        };
        let size = threads(node).max(1);
        let socket = |socket: u32| {
            let cores = (0..node.cores_per_socket).map(|index| {
                let first = (socket * node.cores_per_socket + index) * size;
                let is_held =
                    (first..first + size).any(|cpu| share.cpus.binary_search(&cpu).is_ok());
                let status = if is_held { "ALLOCATED" } else { "UNALLOCATED" };
                record!("index" => index, "status" => vec![status])
            });
            record!("index" => socket, "cores" => Vec::from_iter(cores))
        };
        (0..node.sockets).map(socket).collect()
    }
}

fn job_flags(DisplayedJob { view, spec, resources, .. }: &DisplayedJob) -> Json {
    flags([
        (spec.kill_on_invalid_dependency == Some(true), "KILL_INVALID_DEPENDENCY"),
        (spec.kill_on_invalid_dependency == Some(false), "NO_KILL_INVALID_DEPENDENCY"),
        (resources.near_gpus == Some(true), "GRES_BINDING_ENFORCED"),
        (resources.spread, "SPREAD_JOB"),
        (resources.prefers_min_nodes, "PREFER_MINIMUM_NODE_COUNT"),
        (spec.component.is_some(), "HETEROGENEOUS_JOB"),
        (resources.tasks.is_some(), "EXACT_TASK_COUNT_REQUESTED"),
        (resources.cpus_per_task.is_some(), "EXACT_CPU_COUNT_REQUESTED"),
        (resources.near_gpus == Some(false), "GRES_BINDING_DISABLED"),
        (view.start_ms.is_some(), "JOB_WAS_RUNNING"),
        (!view.dependency.is_empty(), "DEPENDENT"),
        (spec.is_drawn_in, "MAGNETIC"),
    ])
}

fn state_and_flags(job: &DisplayedJob) -> Vec<&'static str> {
    let base = (job.state() == JobState::Configuring).then_some(JobState::Running);
    base.into_iter().chain([job.state()]).map(|state| states::of(state).long).collect()
}

/// The record of `--only-job-state`.
pub fn state(job: &DisplayedJob) -> Json {
    record!("job_id" => job.name(), "state" => state_and_flags(job))
}

pub fn step(step: &DisplayedStep) -> Json {
    let job = &step.job;
    let tres = step.tres();
    record!(
        "array.job_id" => job.array().unwrap_or(0),
        "array.task_id" => job.index().unwrap_or(0),
        "cluster" => job.cluster,
        "container" => step.image_name().unwrap_or_default(),
        "container_id" => "",
        "cpu.frequency.governor" => unset(),
        "cpu.frequency.max" => unset(),
        "cpu.frequency.min" => unset(),
        "id" => format!("{}.{}", job.view.id, step.id()),
        "name" => text(step.name()),
        "network" => "",
        "nodes" => text(step.nodes()),
        "number_cpus" => tres.cpus,
        "number_tasks" => step.tasks(),
        "partition" => text(job.partition()),
        "reserved_ports" => "",
        "srun.host" => "",
        "srun.pid" => 0,
        "state" => vec![states::of(step.shown_state()).long],
        "submit_line" => "",
        "task.distribution" => step.layout(),
        "time.limit" => step.limit_s().map_or_else(infinite, |limit| number(limit / 60)),
        "time.running" => number(step.elapsed_s()),
        "time.start" => time(step.start_ms()),
        "tres.allocation" => tres.list(MemoryUnits::Fitting),
        "tres.binding" => "",
        "tres.frequency" => "",
        "tres.per.cpu" => "",
        "tres.per.memory" => "",
        "tres.per.node" => "",
        "tres.per.socket" => "",
        "tres.per.step" => "",
        "tres.per.task" => "",
        "user" => text(job.user()),
    )
}
