//! Works out a step's counts of tasks and nodes from its options and the `SLURM_*` variables.

use std::ffi::OsString;

use muster_client::console::Exit;
use muster_proto::v1::{GpuRequest, Resources, StepResources, gpu_request};
use muster_slurm::shape;
use muster_slurm::syntax::distribution::NodeOrder;
use muster_slurm::syntax::{distribution, gres, number};

/// The counts that the variables give.
pub fn inherited(variable: impl Fn(&str) -> Option<OsString>) -> Resources {
    let text = |name: &str| variable(name)?.into_string().ok();
    let count =
        |names: &[&str]| names.iter().find_map(|name| number(&text(name)?)).filter(|&it| it > 0);
    let gpus = text("SLURM_GPUS_PER_TASK").and_then(|text| {
        let asked = gres::parse_gpus(&text).ok()?.pop()?;
        let per = gpu_request::Per::Task.into();
        Some(GpuRequest { count: asked.count.try_into().ok()?, per, model: asked.model.into() })
    });
    Resources {
        tasks: count(&["SLURM_NTASKS", "SLURM_NPROCS"]),
        tasks_per_node: count(&["SLURM_NTASKS_PER_NODE"]),
        min_nodes: count(&["SLURM_JOB_NUM_NODES", "SLURM_NNODES"]),
        cpus_per_task: count(&["SLURM_CPUS_PER_TASK"]),
        gpus,
        ..Resources::default()
    }
}

/// Fills in the counts that `own` leaves unset, except those that would contradict `own`.
pub fn fill(own: &mut Resources, inherited: &Resources) {
    if !shape::counts_tasks(own) {
        own.tasks = inherited.tasks;
        own.tasks_per_node = inherited.tasks_per_node;
        if let (Some(nodes), Some(each)) = (own.max_nodes, own.tasks_per_node) {
            own.tasks = own.tasks.map(|tasks| tasks.min(nodes.saturating_mul(each)));
        }
        // A step inside a smaller step may ask for more nodes than the outer step has tasks.
        own.tasks = own.tasks.filter(|&tasks| Some(tasks) >= own.min_nodes);
    }
    if own.min_nodes.is_none() && own.required_nodes.is_empty() && own.excluded_nodes.is_empty() {
        own.min_nodes = inherited.min_nodes.map(|nodes| nodes.min(own.tasks.unwrap_or(nodes)));
        own.max_nodes = own.min_nodes;
    }
}

/// Converts a job's resources to a step's. `switches` has the options that only a step has.
pub fn step(asked: &Resources, switches: &StepResources) -> StepResources {
    let distribution = distribution::parse(&asked.distribution).unwrap_or_default();
    // The job may have fewer GPUs on a node than its sockets suggest, so such a step takes them all.
    let gpus =
        asked.gpus.clone().filter(|_| shape::gpus_per(asked, gpu_request::Per::Socket).is_none());
    StepResources {
        min_nodes: asked.min_nodes,
        max_nodes: asked.max_nodes,
        tasks: asked.tasks,
        tasks_per_node: shape::tasks_per_node(asked),
        cpus_per_task: asked.cpus_per_task,
        memory: asked.memory,
        gpus: gpus.or_else(|| switches.gpus.clone()),
        required_nodes: asked.required_nodes.clone(),
        excluded_nodes: asked.excluded_nodes.clone(),
        exact: switches.exact || asked.exclusive,
        overcommit: asked.overcommit || switches.is_launcher,
        plane: match distribution.nodes {
            Some(NodeOrder::Plane(size)) => size,
            Some(NodeOrder::Cyclic) => 1,
            Some(NodeOrder::Block | NodeOrder::Arbitrary) | None => 0,
        },
        packs: distribution.packs,
        task_nodes: asked.task_nodes.clone(),
        threads_per_core: shape::threads_per_core(asked),
        tasks_per_core: asked.tasks_per_core,
        tasks_per_gpu: asked.tasks_per_gpu,
        ..switches.clone()
    }
}

/// The resources of a step in a job that was made for it. The step uses the whole job.
pub fn in_own_job(step: StepResources) -> Result<StepResources, Exit> {
    if step.relative > 0 {
        return Err(Exit::silent(1)
            .and_named("fatal: --relative option invalid for job allocation request"));
    }
    // Without a count, a step with CPUs per task would get as many tasks as fit.
    let needs_count = step.cpus_per_task.is_some();
    Ok(StepResources {
        min_nodes: None,
        max_nodes: None,
        tasks: step.tasks.filter(|_| needs_count),
        tasks_per_node: step.tasks_per_node.filter(|_| needs_count),
        memory: None,
        required_nodes: String::new(),
        excluded_nodes: String::new(),
        ..step
    })
}

/// The resources to try within a job, in order: `filled`, and then the same without the inherited
/// counts.
pub fn candidates(
    own: &Resources,
    mut filled: StepResources,
    inherited: &Resources,
) -> Vec<StepResources> {
    let mut plain = StepResources {
        min_nodes: own.min_nodes.and(filled.min_nodes),
        max_nodes: own.max_nodes.and(filled.max_nodes),
        tasks: own.tasks,
        tasks_per_node: shape::tasks_per_node(own),
        ..filled.clone()
    };
    let has_count = |step: &StepResources| step.tasks.or(step.tasks_per_node).is_some();
    if !has_count(&filled) && filled.cpus_per_task.or(inherited.cpus_per_task).is_none() {
        // As in Slurm, the default is one task per node, whatever number of tasks the job asked
        // for.
        filled.tasks_per_node = Some(1);
        plain.tasks_per_node = Some(1);
    } else if has_count(&filled) && !has_count(&plain) && plain.cpus_per_task.is_some() {
        // Without a count, the step would silently get as many tasks as fit in place of the job's
        // number.
        match own.min_nodes {
            Some(_) => plain.tasks_per_node = inherited.tasks_per_node.or(Some(1)),
            None => {
                plain.tasks = filled.tasks;
                plain.tasks_per_node = filled.tasks_per_node;
            }
        }
    }
    filled.gpus = filled.gpus.or_else(|| inherited.gpus.clone().filter(|_| !filled.is_launcher));
    let mut candidates = vec![filled, plain];
    candidates.dedup();
    candidates
}
