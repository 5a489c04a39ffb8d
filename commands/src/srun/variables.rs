//! The tasks' variables that only `srun` knows. The nodes add the rest.

use muster_proto::v1::{Environment, JobSpec, TaskOptions};
use muster_slurm::syntax::distribution;
use muster_slurm::variables;
use muster_slurm::variables::Described;

use super::pmi::MpiType;
use crate::allocation::WaitOptions;

/// The variables that describe the options in `spec`. A variable for an option that was not given
/// keeps the enclosing job's value.
pub fn of_options(spec: &JobSpec, tasks: &TaskOptions, within_job: bool) -> Described {
    let switch = |is_on: bool| is_on.then(|| "1".to_owned());
    let mut described = variables::of_request(spec);
    // Within a job, the memory variables keep describing the job.
    described.retain(|(name, _)| !(within_job && name.starts_with("SLURM_MEM_PER_")));
    described
        .retain(|&(name, _)| !["SLURM_ACCTG_FREQ", "SLURM_ARBITRARY_NODELIST"].contains(&name));
    described.push(("SLURM_LABELIO", switch(tasks.label)));
    described.retain(|(_, value)| value.is_some());
    let size = tasks.terminal_size;
    described.extend([
        ("SLURM_PTY_WIN_COL", size.map(|size| size.columns.to_string())),
        ("SLURM_PTY_WIN_ROW", size.map(|size| size.rows.to_string())),
    ]);
    described
}

/// `asked` is the value of `--distribution`. Without it, the nodes set the default.
pub fn of_distribution(asked: &str) -> Described {
    let plane = distribution::parse(asked).unwrap_or_default().plane_size();
    vec![
        ("SLURM_DISTRIBUTION", distribution::variable(asked)),
        ("SLURM_DIST_PLANESIZE", plane.map(|size| size.to_string())),
    ]
}

/// `address` is this host's, as the job's nodes reach it.
pub fn of_launch(address: &str, mpi: MpiType) -> Described {
    vec![
        ("SLURM_LAUNCH_NODE_IPADDR", Some(address.into())),
        ("SLURM_MPI_TYPE", (mpi != MpiType::None).then(|| mpi.name().into())),
        ("SLURM_SRUN_COMM_HOST", Some(address.into())),
    ]
}

/// The value of `SRUN_DEBUG`, on Slurm's scale. Unlike the other variables here, it is subject to
/// `--export`.
pub fn log_level(waiting: WaitOptions) -> &'static str {
    match waiting {
        WaitOptions { quiet: true, .. } => "2",
        WaitOptions { verbose: true, .. } => "4",
        _ => "3",
    }
}

/// Removes the variables for Hydra that `srun` offered before it knew that the site wants none.
pub fn withdraw_hydra(environment: &mut Environment) {
    let own = |name: &str| std::env::var_os(name).map(|it| it.into_encoded_bytes());
    let kept = variables::mpi_launchers(true, own);
    for (name, value) in variables::mpi_launchers(false, own) {
        if !kept.contains(&(name, value)) {
            let offered = format!("{name}={value}");
            environment.variables.retain(|entry| *entry != offered);
        }
    }
}
