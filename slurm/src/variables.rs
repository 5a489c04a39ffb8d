//! The variables that repeat what a job or a step asked for. Nodes, `salloc` and `srun` all set them.

use muster_proto::v1::{JobSpec, gpu_request, memory};

/// Variables by name, with `None` for those that are not to be set.
pub type Described = Vec<(&'static str, Option<String>)>;

/// These make MPICH's and Intel's `mpiexec` start its daemons with `srun`. A value of the user's own stays.
pub const MPI_LAUNCHERS: [(&str, &str); 2] =
    [("HYDRA_BOOTSTRAP", "slurm"), ("I_MPI_HYDRA_BOOTSTRAP", "slurm")];

pub fn of_request(spec: &JobSpec) -> Described {
    let asked = spec.resources.clone().unwrap_or_default();
    let count = |count: Option<u32>| count.map(|count| count.to_string());
    let memory = |per| {
        let memory = asked.memory.filter(|memory| memory.per() == per && memory.mib > 0)?;
        Some(memory.mib.to_string())
    };
    let request = |per| asked.gpus.as_ref().filter(|gpus| gpus.per() == per);
    let gpus = |per| {
        let gpus = request(per)?;
        let separator = if gpus.model.is_empty() { "" } else { ":" };
        Some(format!("{}{separator}{}", gpus.model, gpus.count))
    };
    let interval = Some(spec.sample_interval_s).filter(|&seconds| seconds > 0);
    let mut described = vec![
        ("SLURM_ACCTG_FREQ", interval.map(|seconds| format!("task={seconds}"))),
        ("SLURM_CPUS_PER_GPU", count(asked.cpus_per_gpu)),
        ("SLURM_GPUS", gpus(gpu_request::Per::Job)),
        ("SLURM_GPUS_PER_NODE", gpus(gpu_request::Per::Node)),
        ("SLURM_GPUS_PER_TASK", gpus(gpu_request::Per::Task)),
        ("SLURM_MEM_PER_CPU", memory(memory::Per::Cpu)),
        ("SLURM_MEM_PER_GPU", memory(memory::Per::Gpu)),
        ("SLURM_MEM_PER_NODE", memory(memory::Per::Node)),
        ("SLURM_NTASKS_PER_NODE", count(asked.tasks_per_node)),
    ];
    let per_task = request(gpu_request::Per::Task).map(|gpus| (gpus.model.as_str(), gpus.count));
    described.extend(of_each_task(asked.cpus_per_task, per_task));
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
