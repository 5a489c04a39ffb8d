//! The variables that tell `salloc`'s command of its allocation.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use muster_proto::v1::{JobView, Share};
use muster_slurm::job_options::container;
use muster_slurm::shape;
use muster_slurm::syntax::{hostlist, runs};
use muster_slurm::variables::{HET_SIZE, mpi_launchers, of_request};

fn shares(job: &JobView) -> &[Share] {
    job.allocation.as_ref().map_or(&[], |allocation| &allocation.shares)
}

pub fn nodes(job: &JobView) -> String {
    hostlist::fold(shares(job).iter().map(|share| &share.node))
}

/// Sets the allocation's variables. Variables that this job has no value for are removed, since
/// they may be an enclosing job's.
pub fn set(command: &mut Command, job: &JobView, cluster: &str, skips_hydra: bool) {
    let spec = job.spec.clone().unwrap_or_default();
    let shares = shares(job);
    let asked = spec.resources.clone().unwrap_or_default();
    let text = |value: &dyn ToString| Some(value.to_string());
    let count = |value: Option<u32>| value.map(|value| value.to_string());
    let tasks = shape::counts_tasks(&asked).then(|| shares.iter().map(|it| it.tasks).sum());
    let variables = [
        ("SLURM_CLUSTER_NAME", text(&cluster)),
        (HET_SIZE, None),
        ("SLURM_JOB_ACCOUNT", text(&spec.account)),
        ("SLURM_JOB_CPUS_PER_NODE", Some(runs(shares.iter().map(shape::usable_cpus)))),
        ("SLURM_JOB_ID SLURM_JOBID", text(&job.id)),
        ("SLURM_JOB_NAME", text(&spec.name)),
        ("SLURM_JOB_NODELIST SLURM_NODELIST", Some(nodes(job))),
        ("SLURM_JOB_NUM_NODES SLURM_NNODES", text(&shares.len())),
        ("SLURM_JOB_PARTITION", job.allocation.as_ref().map(|it| it.partition.clone())),
        ("SLURM_JOB_QOS", text(&spec.qos)),
        ("SLURM_JOB_RESERVATION", text(&spec.reservation).filter(|name| !name.is_empty())),
        ("SLURM_NODE_ALIASES", text(&"(null)")),
        ("SLURM_NTASKS SLURM_NPROCS", count(tasks)),
        ("SLURM_OOM_KILL_STEP", count(spec.oom_kills_step.map(u32::from))),
        ("SLURM_SUBMIT_HOST", text(&spec.submit_host)),
        (
            "SLURM_TASKS_PER_NODE",
            Some(runs(shares.iter().map(|share| shape::tasks_on(&asked, share)))),
        ),
    ];
    for (names, value) in variables.into_iter().chain(of_request(&spec)) {
        for name in names.split(' ') {
            match &value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
    }
    command.envs(mpi_launchers(skips_hydra, |name| {
        std::env::var_os(name).map(|it| it.into_encoded_bytes())
    }));
    command.envs(spec.container.iter().flat_map(|options| container::variables(options)));
    command.env("SLURM_SUBMIT_DIR", OsStr::from_bytes(&spec.submit_dir));
    if spec.work_dir != spec.submit_dir {
        command.current_dir(OsStr::from_bytes(&spec.work_dir));
    }
}
