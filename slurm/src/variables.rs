//! The environment variables that repeat what a job or a step requested. Agents, `salloc` and
//! `srun` all set them.

use muster_proto::v1::{ComponentOutline, JobSpec, gpu_request};

use crate::shape;

/// Environment variables by name. `None` marks a variable that is not to be set.
pub type Described = Vec<(&'static str, Option<String>)>;

/// The variables that make each MPI's `mpirun` start its daemons with `srun`, in a step that has all
/// of the job's resources. `existing` gives the user's values, which are kept. Hydra gets no
/// arguments for `srun` if the user chose another launcher, or if the site `skips_hydra` and the user
/// chose none.
pub fn mpi_launchers(
    skips_hydra: bool,
    existing: impl Fn(&str) -> Option<Vec<u8>>,
) -> Vec<(&'static str, &'static str)> {
    const EXTERNAL: &str = "--external-launcher";
    let mut all =
        vec![("OMPI_MCA_plm_slurm_args", EXTERNAL), ("PRTE_MCA_plm_slurm_args", EXTERNAL)];
    for (launcher, arguments) in [
        ("HYDRA_BOOTSTRAP", "HYDRA_LAUNCHER_EXTRA_ARGS"),
        ("I_MPI_HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"),
    ] {
        if existing(launcher).map_or(!skips_hydra, |chosen| chosen == b"slurm") {
            all.extend([(launcher, "slurm"), (arguments, EXTERNAL)]);
        }
    }
    all.retain(|(name, _)| existing(name).is_none());
    all
}

/// The number of components, in a heterogeneous job.
pub const HET_SIZE: &str = "SLURM_HET_SIZE";

pub fn of_request(spec: &JobSpec) -> Described {
    let asked = spec.resources.as_ref();
    let cpus = asked.and_then(|asked| asked.cpus_per_task);
    let mut described = Vec::from_iter(crate::job_options::job_variables(spec));
    described.extend([
        ("SLURM_CPUS_PER_TASK", cpus.map(|cpus| cpus.to_string())),
        ("SLURM_TRES_BIND", tres_bind(spec)),
        ("SLURM_TRES_PER_TASK", asked.and_then(shape::tres_per_task)),
    ]);
    described
}

/// `--gpu-bind`, or what `--gpus-per-task` or `--ntasks-per-gpu` implies.
pub fn gpu_bind(spec: &JobSpec) -> Option<String> {
    let asked = spec.resources.as_ref()?;
    let per_task = shape::gpus_per(asked, gpu_request::Per::Task);
    let per_task = per_task.map(|gpus| format!("per_task:{}", gpus.count));
    let single = asked.tasks_per_gpu.map(|tasks| format!("single:{tasks}"));
    Some(spec.gpu_bind.clone()).filter(|text| !text.is_empty()).or(per_task).or(single)
}

pub fn tres_bind(spec: &JobSpec) -> Option<String> {
    gpu_bind(spec).map(|binding| format!("gres/gpu:{binding}"))
}

/// The name under which a heterogeneous job has a component's value of a variable.
pub fn of_component(name: &str, offset: usize) -> String {
    format!("{name}_HET_GROUP_{offset}")
}

/// The variables that describe each component of a heterogeneous job. Any other job has none.
pub fn of_components(components: &[ComponentOutline]) -> Vec<(String, String)> {
    let size = (!components.is_empty()).then(|| (HET_SIZE.into(), components.len().to_string()));
    let mut variables = Vec::from_iter(size);
    for (offset, ComponentOutline { job, spec, partition, outline }) in
        components.iter().enumerate()
    {
        let (Some(spec), Some(outline)) = (spec, outline) else { continue };
        let text = |bytes: &[u8]| Some(String::from_utf8_lossy(bytes).into_owned());
        let is_counted = spec.resources.as_ref().is_some_and(shape::counts_tasks);
        let tasks = is_counted.then(|| outline.tasks.to_string());
        let own = [
            ("SLURM_JOB_ACCOUNT", Some(spec.account.clone())),
            ("SLURM_JOB_CPUS_PER_NODE", text(&outline.cpus_per_node)),
            ("SLURM_JOB_ID", Some(job.to_string())),
            ("SLURM_JOB_NAME", Some(spec.name.clone())),
            ("SLURM_JOB_NODELIST", text(&outline.nodes)),
            ("SLURM_JOB_NUM_NODES", Some(outline.node_count.to_string())),
            ("SLURM_JOB_PARTITION", Some(partition.clone())),
            ("SLURM_JOB_QOS", Some(spec.qos.clone())),
            ("SLURM_NPROCS", tasks.clone()),
            ("SLURM_NTASKS", tasks),
            ("SLURM_TASKS_PER_NODE", text(&outline.tasks_per_node)),
        ];
        let described = own.into_iter().chain(of_request(spec));
        variables
            .extend(described.filter_map(|(name, it)| Some((of_component(name, offset), it?))));
    }
    variables
}
