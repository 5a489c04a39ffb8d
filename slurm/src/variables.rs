//! The environment variables that repeat what a job or a step requested. Agents, `salloc` and
//! `srun` all set them.

use muster_proto::v1::{JobSpec, gpu_request};

/// Environment variables by name. `None` marks a variable that is not to be set.
pub type Described = Vec<(&'static str, Option<String>)>;

/// These variables make MPICH's and Intel's `mpiexec` start its daemons with `srun`. A value that
/// the user has set is kept.
pub const MPI_LAUNCHERS: [(&str, &str); 2] =
    [("HYDRA_BOOTSTRAP", "slurm"), ("I_MPI_HYDRA_BOOTSTRAP", "slurm")];

pub fn of_request(spec: &JobSpec) -> Described {
    let asked = spec.resources.as_ref();
    let gpus = asked.and_then(|asked| asked.gpus.as_ref());
    let per_task = gpus.filter(|gpus| gpus.per() == gpu_request::Per::Task);
    let per_task = per_task.map(|gpus| (gpus.model.as_str(), gpus.count));
    let mut described = Vec::from_iter(crate::job_options::job_variables(spec));
    described.extend(of_each_task(asked.and_then(|asked| asked.cpus_per_task), per_task));
    described
}

/// `gpus` is the type, which may be empty, and the count of `--gpus-per-task`.
pub fn of_each_task(cpus: Option<u32>, gpus: Option<(&str, u32)>) -> Described {
    let gres = gpus.map(|(model, count)| match model {
        "" => format!("gres/gpu={count}"),
        model => format!("gres/gpu:{model}={count}"),
    });
    let parts = cpus.map(|cpus| format!("cpu={cpus}")).into_iter().chain(gres);
    vec![
        ("SLURM_CPUS_PER_TASK", cpus.map(|cpus| cpus.to_string())),
        ("SLURM_TRES_BIND", gpus.map(|(_, count)| format!("gres/gpu:per_task:{count}"))),
        ("SLURM_TRES_PER_TASK", parts.reduce(|cpus, gres| format!("{cpus},{gres}"))),
    ]
}
