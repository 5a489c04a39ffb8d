//! A task's variables, as Slurm 24.11 sets them.

use std::os::fd::RawFd;

use muster_proto::v1::job_spec::Kind;
use muster_slurm::syntax::ports;

use super::binding;
use super::local_step::LocalStep;
use crate::supervisor::environment;
use crate::supervisor::environment::{
    Described, Variables, always, list, matches, maybe, text, unless_empty,
};

/// The script's variables that a task is given too. A task has the others only if it inherits them.
const FROM_JOB: &str = "SLURMD_NODENAME SLURM_ARRAY_* SLURM_CLUSTER_NAME SLURM_JOBID \
    SLURM_JOB_ACCOUNT SLURM_JOB_DEPENDENCY SLURM_JOB_LICENSES SLURM_JOB_RESERVATION \
    SLURM_JOB_CPUS_PER_NODE SLURM_JOB_GID SLURM_JOB_ID SLURM_JOB_NODELIST SLURM_JOB_NUM_NODES \
    SLURM_JOB_PARTITION SLURM_JOB_QOS SLURM_JOB_UID SLURM_JOB_USER SLURM_NODELIST \
    SLURM_JOB_END_TIME SLURM_JOB_START_TIME SLURM_OOM_KILL_STEP \
    SLURM_SHARDS_ON_NODE SLURM_SUBMIT_HOST SLURM_TASK_PID SLURM_TOPOLOGY_*";
/// What `srun` sets or removes for each step, whatever job it runs in.
const FROM_SRUN: &str = "SLURM_DIST* SLURM_LABELIO SLURM_LAUNCH_NODE_IPADDR SLURM_OVERCOMMIT \
    SLURM_PTY_WIN_* SLURM_SRUN_COMM_HOST";

/// What `--preserve-env` leaves as the job has it.
const COUNTS: [&str; 4] = ["SLURM_NNODES", "SLURM_NPROCS", "SLURM_NTASKS", "SLURM_TASKS_PER_NODE"];

pub fn compose(
    local_step: &LocalStep,
    index: usize,
    pid: u32,
    mut variables: Variables,
    umask: u32,
    pmi: Option<RawFd>,
) -> Variables {
    let job = local_step.job;
    let mut described = environment::describe(job, pid);
    let id = job.shared_id().to_string();
    if variables.get(b"SLURM_JOB_ID".as_slice()).is_some_and(|outer| outer != id.as_bytes()) {
        environment::forget_enclosing(&mut variables, &described, FROM_SRUN);
    }
    // `srun --job-name` names the step here.
    variables.entry("SLURM_JOB_NAME".into()).or_insert_with(|| job.spec.name.clone().into());
    described
        .retain(|(name, _)| FROM_JOB.split(' ').any(|pattern| matches(pattern, name.as_bytes())));
    let mut own = describe(local_step, index, umask, pmi);
    own.retain(|(name, _)| !(local_step.options.preserves_counts && COUNTS.contains(name)));
    // An enclosing step may have set variables that this step leaves unset.
    variables.retain(|name, _| !own.iter().any(|(ours, _)| ours.as_bytes() == name));
    described.extend(own);
    let has_own_job = job.spec.kind() == Kind::Attended && !job.spec.command.is_empty();
    if has_own_job && local_step.id.0 == 0 {
        described.push(("SLURM_JOB_GROUP", always(&job.owner.group)));
    }
    // With no more tasks than nodes, block and cyclic are the same, and Slurm reports `cyclic`.
    let default =
        if local_step.outline.tasks > local_step.outline.node_count { "block" } else { "cyclic" };
    variables.entry("SLURM_DISTRIBUTION".into()).or_insert_with(|| default.into());
    environment::choose_gpus(
        job,
        &local_step.job_cgroups,
        &binding::gpus::of_task(local_step, index),
        &mut variables,
    );
    environment::overlay(job, variables, described)
}

fn describe(local_step: &LocalStep, index: usize, umask: u32, pmi: Option<RawFd>) -> Described {
    let LocalStep { job, share, outline, .. } = local_step;
    let step = local_step.id.0;
    let rank = local_step.ranks[index];
    let tasks = local_step.tasks();
    let gpus = list(&binding::gpus::of_task(local_step, index));
    let mut described = vec![
        ("PMI_FD", maybe(pmi)),
        ("PMI_JOBID", pmi.map(|_| format!("{}.{step}", job.attempt.job))),
        ("PMI_RANK", maybe(pmi.and(Some(rank)))),
        ("PMI_SIZE", maybe(pmi.and(Some(tasks)))),
        ("SLURMD_DEBUG", always(2)),
        (
            "SLURMD_TRES_BIND",
            unless_empty(&local_step.gpu_bind).map(|binding| format!("gres/gpu:{binding}")),
        ),
        ("SLURM_CPUS_ON_NODE", always(share.cpus.len())),
        ("SLURM_CPUS_PER_TASK", maybe(local_step.cpus_per_task)),
        ("SLURM_GPUS_ON_NODE", maybe(Some(share.gpus.len()).filter(|count| *count > 0))),
        ("SLURM_GTIDS", list(&local_step.ranks)),
        ("SLURM_LOCALID", always(index)),
        ("SLURM_NNODES", always(outline.node_count)),
        ("SLURM_NODEID", always(local_step.outline.node_index)),
        ("SLURM_NPROCS", always(tasks)),
        ("SLURM_NTASKS", always(tasks)),
        ("SLURM_PROCID", always(rank)),
        ("SLURM_STEPID", always(step)),
        ("SLURM_STEP_GPUS", gpus),
        ("SLURM_STEP_ID", always(step)),
        ("SLURM_STEP_NODELIST", text(&outline.nodes)),
        ("SLURM_STEP_NUM_NODES", always(outline.node_count)),
        ("SLURM_STEP_NUM_TASKS", always(tasks)),
        ("SLURM_STEP_RESV_PORTS", unless_empty(&ports::format(&local_step.ports))),
        ("SLURM_STEP_TASKS_PER_NODE", text(&outline.tasks_per_node)),
        ("SLURM_TASKS_PER_NODE", text(&outline.tasks_per_node)),
        ("SLURM_UMASK", always(format!("{umask:04o}"))),
    ];
    described.extend(binding::describe(local_step.cpu_binding.as_ref()));
    described
}
