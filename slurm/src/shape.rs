//! What follows from a job's options for tasks, threads and GPUs when they are read together.

use muster_proto::v1::gpu_request::Per;
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::{GpuRequest, Hint, JobSpec, Resources, Share};

use crate::syntax::gres::SHARD;

/// `--threads-per-core`, or what `--hint` makes of it.
pub fn threads_per_core(asked: &Resources) -> Option<u32> {
    let hinted = !matches!(asked.hint(), Hint::None | Hint::Multithread);
    asked.threads_per_core.or(hinted.then_some(1))
}

/// The least sockets, cores and threads that the job asks of a node, as in `S:C:T`.
pub fn geometry(asked: &Resources) -> [Option<u32>; 3] {
    [asked.sockets_per_node, asked.cores_per_socket, threads_per_core(asked)]
}

/// A batch job runs a script, unless it is a later component of a heterogeneous job.
pub fn has_script(spec: &JobSpec) -> bool {
    spec.kind() == Kind::Batch && spec.component.is_none_or(|component| component.offset == 0)
}

/// Whether the job's work may go on elsewhere if a node is given up. Its part there must then freeze when
/// the node's lease runs out.
pub fn may_move(spec: &JobSpec) -> bool {
    spec.requeue() || spec.no_kill
}

/// How often the job with this id had been requeued before the attempt with this number.
pub fn restarts(spec: &JobSpec, job: u64, attempt: u32) -> u32 {
    let is_own = [0, job].contains(&spec.undone_part);
    attempt.saturating_sub(if is_own { spec.undone_attempts } else { 0 })
}

/// The option that counts the job's GPUs in this way, if the job has one.
pub fn gpus_per(asked: &Resources, per: Per) -> Option<&GpuRequest> {
    asked.same_gpus.iter().chain(&asked.gpus).find(|gpus| gpus.per() == per)
}

/// `--ntasks-per-node`, or what `--ntasks-per-gpu` makes of the GPUs on each node.
pub fn tasks_per_node(asked: &Resources) -> Option<u32> {
    let by_gpus = || Some(gpus_per(asked, Per::Node)?.count.saturating_mul(asked.tasks_per_gpu?));
    asked.tasks_per_node.or_else(by_gpus)
}

/// Whether the job says how many tasks it has.
pub fn counts_tasks(asked: &Resources) -> bool {
    asked.tasks.or(tasks_per_node(asked)).is_some()
}

/// The CPUs of a share that its tasks use, as `SLURM_JOB_CPUS_PER_NODE` counts them.
pub fn usable_cpus(share: &Share) -> u32 {
    (share.cpus.len() as u32).saturating_sub(share.idle_threads)
}

/// The CPUs that a share keeps from other jobs.
pub fn held_cpus(share: &Share) -> impl Iterator<Item = u32> + Clone {
    share.cpus.iter().chain(&share.system_cpus).copied()
}

/// The GPUs that a share's processes may use, whole or by shards.
pub fn visible_gpus(share: &Share) -> Vec<u32> {
    share.gpus.iter().copied().chain(share.shared_gpu).collect()
}

pub fn shards(share: &Share) -> u64 {
    let shards = share.counted.iter().filter(|counted| counted.name == SHARD);
    shards.fold(0, |sum, counted| sum.saturating_add(counted.count))
}

/// A node's part of `SLURM_TASKS_PER_NODE`. A job with no count of tasks is told how many would fit.
pub fn tasks_on(asked: &Resources, share: &Share) -> u32 {
    let fitting = || (usable_cpus(share) / asked.cpus_per_task.unwrap_or(1).max(1)).max(1);
    if counts_tasks(asked) { share.tasks } else { fitting() }
}

/// With a fixed number of nodes and no count of tasks, a job has a task for each socket, core or
/// thread that it names.
pub fn imply_tasks(asked: &mut Resources, has_extra_node_info: bool) {
    let levels = geometry(asked);
    let nodes = asked.min_nodes.or(has_extra_node_info.then_some(1));
    let is_implied = asked.min_nodes == asked.max_nodes
        && !counts_tasks(asked)
        && levels.iter().any(Option::is_some);
    if let Some(nodes) = nodes.filter(|_| is_implied) {
        asked.tasks = Some(levels.into_iter().flatten().fold(nodes, u32::saturating_mul));
    }
}

/// Makes one request of the options that count GPUs, and fills in the counts of tasks and nodes
/// that they imply together. The error names the options that contradict each other.
pub fn settle_gpus(asked: &mut Resources, mut given: Vec<GpuRequest>) -> Result<(), String> {
    let count = |per| given.iter().find(|gpus| gpus.per() == per).map(|gpus| gpus.count);
    let [in_all, on_node, on_socket, for_task] =
        [Per::Job, Per::Node, Per::Socket, Per::Task].map(count);
    let model = one_model(&given)?;
    if asked.tasks_per_gpu.is_some() && for_task.or(on_socket).or(asked.tasks_per_node).is_some() {
        return Err("--ntasks-per-gpu is mutually exclusive with --gpus-per-task, \
                    --gpus-per-socket and --ntasks-per-node"
            .into());
    }
    let mut on_node = on_node;
    if let Some(each) = on_socket {
        let sockets = asked.sockets_per_node;
        let sockets = sockets.ok_or("--gpus-per-socket option requires --sockets-per-node")?;
        agree(&mut on_node, each.saturating_mul(sockets), "--gpus-per-socket", "--gpus-per-node")?;
    }
    if let Some(nodes) = quotient((in_all, "--gpus"), (on_node, "--gpus-per-node"))? {
        if asked.min_nodes.is_some_and(|least| nodes < least)
            || asked.max_nodes.is_some_and(|most| nodes > most)
        {
            return Err(format!("--gpus and --gpus-per-node need {nodes} nodes, unlike --nodes"));
        }
        (asked.min_nodes, asked.max_nodes) = (Some(nodes), Some(nodes));
    }
    if let Some(tasks) = quotient((in_all, "--gpus"), (for_task, "--gpus-per-task"))? {
        agree(&mut asked.tasks, tasks, "--gpus with --gpus-per-task", "--ntasks")?;
    }
    if let Some(tasks) = quotient((on_node, "--gpus-per-node"), (for_task, "--gpus-per-task"))? {
        agree(&mut asked.tasks_per_node, tasks, "--gpus-per-task", "--ntasks-per-node")?;
        if asked.tasks.is_some_and(|all| all < tasks) {
            return Err(format!(
                "--gpus-per-node with --gpus-per-task needs {tasks} tasks on a node"
            ));
        }
    }
    let by_tasks = quotient((asked.tasks, "--ntasks"), (asked.tasks_per_gpu, "--ntasks-per-gpu"))?;
    if let Some((gpus, each)) = in_all.zip(asked.tasks_per_gpu) {
        let tasks = gpus.saturating_mul(each);
        agree(&mut asked.tasks, tasks, "--gpus with --ntasks-per-gpu", "--ntasks")?;
    }
    let counts = [(Per::Node, on_node), (Per::Task, for_task), (Per::Job, in_all.or(by_tasks))];
    let chosen = counts.into_iter().find_map(|(per, count)| Some((per, count?)));
    given.retain(|gpus| chosen.is_some_and(|(per, _)| gpus.per() != per));
    asked.gpus = chosen.map(|(per, count)| GpuRequest { count, per: per.into(), model });
    asked.same_gpus = given;
    Ok(())
}

fn one_model(given: &[GpuRequest]) -> Result<String, String> {
    let mut models = given.iter().map(|gpus| &gpus.model).filter(|model| !model.is_empty());
    let first = models.next().cloned().unwrap_or_default();
    match models.find(|model| !model.eq_ignore_ascii_case(&first)) {
        Some(other) => Err(format!("the options for GPUs name both {first} and {other}")),
        None => Ok(first),
    }
}

/// Divides one option's count by another's, if both were given.
fn quotient(
    (whole, whole_name): (Option<u32>, &str),
    (part, part_name): (Option<u32>, &str),
) -> Result<Option<u32>, String> {
    match whole.zip(part) {
        Some((whole, part)) if whole.is_multiple_of(part) => Ok(whole.checked_div(part)),
        Some(_) => Err(format!("{whole_name} is not a multiple of {part_name}")),
        None => Ok(None),
    }
}

/// Sets the count of `option` to what `cause` implies, unless the option says otherwise.
fn agree(count: &mut Option<u32>, implied: u32, cause: &str, option: &str) -> Result<(), String> {
    match *count.get_or_insert(implied) {
        given if given == implied => Ok(()),
        given => Err(format!("{cause} implies {option}={implied}, not {given}")),
    }
}

/// What each task was asked to get, as `--tres-per-task` writes it: `cpu=2,gres/gpu:a100=1`.
pub fn tres_per_task(asked: &Resources) -> Option<String> {
    let cpus = asked.cpus_per_task.map(|count| format!("cpu={count}"));
    let gpus = gpus_per(asked, muster_proto::v1::gpu_request::Per::Task).map(|gpus| {
        let colon = if gpus.model.is_empty() { "" } else { ":" };
        format!("gres/gpu{colon}{}={}", gpus.model, gpus.count)
    });
    cpus.into_iter().chain(gpus).reduce(|cpus, gpus| format!("{cpus},{gpus}"))
}
