//! The variables that tell `salloc`'s command of its allocation.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use muster_proto::v1::{JobView, Share};
use muster_slurm::syntax::hostlist;
use muster_slurm::variables::{MPI_LAUNCHERS, of_request};

fn shares(job: &JobView) -> &[Share] {
    job.allocation.as_ref().map_or(&[], |allocation| &allocation.shares)
}

pub fn nodes(job: &JobView) -> String {
    hostlist::fold(shares(job).iter().map(|share| &share.node))
}

/// Sets the allocation's variables. Variables that this job has no value for are removed, since
/// they may be an enclosing job's.
pub fn set(command: &mut Command, job: &JobView, cluster: &str) {
    let spec = job.spec.clone().unwrap_or_default();
    let shares = shares(job);
    let asked = spec.resources.clone().unwrap_or_default();
    let text = |value: &dyn ToString| Some(value.to_string());
    let count = |value: Option<u32>| value.map(|value| value.to_string());
    let tasks =
        asked.tasks.or(asked.tasks_per_node).map(|_| shares.iter().map(|it| it.tasks).sum());
    // A job that names no count of tasks is told how many would fit.
    let fitting =
        |share: &Share| (share.cpus.len() as u32 / asked.cpus_per_task.unwrap_or(1).max(1)).max(1);
    let variables = [
        ("SLURM_CLUSTER_NAME", text(&cluster)),
        ("SLURM_JOB_ACCOUNT", text(&spec.account)),
        ("SLURM_JOB_CPUS_PER_NODE", Some(runs(shares, |share| share.cpus.len() as u32))),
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
            Some(runs(shares, |share| tasks.map_or(fitting(share), |_| share.tasks))),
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
    command.envs(MPI_LAUNCHERS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
    command.env("SLURM_SUBMIT_DIR", OsStr::from_bytes(&spec.submit_dir));
    if spec.work_dir != spec.submit_dir {
        command.current_dir(OsStr::from_bytes(&spec.work_dir));
    }
}

/// Writes a count for each node, as in `16(x2),4`.
fn runs(shares: &[Share], count: impl Fn(&Share) -> u32) -> String {
    let counts = Vec::from_iter(shares.iter().map(count));
    let runs = counts.chunk_by(u32::eq).map(|run| match run.len() {
        1 => run[0].to_string(),
        length => format!("{}(x{length})", run[0]),
    });
    Vec::from_iter(runs).join(",")
}
