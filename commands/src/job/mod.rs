//! What `sbatch`, `salloc` and `srun` share: reading a job's options, and submitting the job.
//!
//! The options themselves are rows of [`muster_slurm::job_options`].

mod components;
mod hooks;
pub mod inherit;
mod layout;
mod request;
mod table;
mod value;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use components::{SEPARATOR, check_component_count, split_components};
use muster_client::console::Exit;
use muster_proto::v1::{GpuRequest, JobSpec, Memory, Resources, gpu_request, memory};
pub use muster_slurm::job_options::MISUSE;
use muster_slurm::job_options::container;
use muster_slurm::syntax::hostlist;
pub use request::{
    chosen_cluster, current_dir, failed, failure_status, invocation, refused, relay_filter_message,
    status_from_variable, submission, submitted, test_only, warn_if_blocked,
};
pub use table::{OptionVariables, options_with, shared_option};
pub use value::{ENVIRONMENT, future_time, hosts, invalid, path_bytes, read_file, seconds};

/// Where an option was given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OptionOrigin {
    Script,
    Variable,
    #[default]
    CommandLine,
}

/// A job as its options have described it so far.
///
/// A command applies its options to a default request, and sets `origin` before those of each
/// origin. Then [`finish`](Self::finish) returns the specification to submit.
#[derive(Debug, Default)]
pub struct JobRequest {
    /// Where the options that are now being applied were given.
    pub origin: OptionOrigin,
    /// `finish` fills in its name, resources, directories and host.
    pub spec: JobSpec,
    pub resources: Resources,
    /// `--clusters`.
    pub clusters: Vec<String>,
    /// `--job-name`.
    pub name: Option<String>,
    /// Whether the last option for GPUs asked for none, as `--gres=none` and `--gpus=0` do.
    pub declines_gpus: bool,
    /// Whether the options are those of a step in an existing job.
    pub is_step: bool,
    pub layout: layout::LayoutNotes,
    /// `--chdir`, which may be relative.
    work_dir: Option<PathBuf>,
    /// Mebibytes. Requests per node, CPU and GPU are kept apart, so that a conflict can be refused.
    memory: BTreeMap<memory::Per, (u64, OptionOrigin)>,
    gpus: BTreeMap<gpu_request::Per, GpuRequest>,
    /// Whether the request for GPUs on each node comes from `--gres`.
    gres_has_gpus: bool,
    /// The CPUs in `--tres-per-task`, which `--cpus-per-task` may not give too.
    tres_cpus: Option<u32>,
}

impl JobRequest {
    /// Checks the options against each other, and returns the job's specification.
    pub fn finish(
        mut self,
        default_name: &str,
        current_dir: &Path,
        warn: impl Fn(String),
    ) -> Result<JobSpec, Exit> {
        if self.spec.begin_ms.zip(self.spec.deadline_ms).is_some_and(|(begin, end)| begin > end) {
            return Err(Exit::error("Incompatible begin and deadline time specification"));
        }
        container::settle(&mut self.spec, &ENVIRONMENT, &warn).map_err(value::refuse)?;
        self.resources.memory = self.one_memory_request()?.or(self.resources.memory);
        self.settle_cpus_per_task()?;
        self.settle_hint(&warn)?;
        self.settle_gpus()?;
        layout::check_gpu_options(&self.resources)?;
        if !self.is_step {
            self.settle_task_nodes()?;
            self.settle_job()?;
        }
        fit_nodes(&mut self.resources, self.is_step, warn)?;
        let work_dir: PathBuf =
            current_dir.join(self.work_dir.unwrap_or_default()).components().collect();
        let host = nix::unistd::gethostname().unwrap_or_default();
        Ok(JobSpec {
            name: self.name.unwrap_or_else(|| default_name.into()),
            resources: Some(self.resources),
            work_dir: path_bytes("the working directory", work_dir.as_os_str())?,
            submit_dir: path_bytes("the current directory", current_dir.as_os_str())?,
            submit_host: host.to_string_lossy().into(),
            ..self.spec
        })
    }

    pub fn settle_cpus_per_task(&mut self) -> Result<(), Exit> {
        let Some(cpus) = self.tres_cpus.take() else { return Ok(()) };
        match self.resources.cpus_per_task.replace(cpus) {
            Some(other) if other != cpus => Err(Exit::silent(1).and_named(
                "fatal: You can not have --tres-per-task=cpu= and --cpus-per-task please use one or the other",
            )),
            _ => Ok(()),
        }
    }

    /// As in Slurm, a memory option on the command line overrides a variable for another memory
    /// option, but conflicts with a directive for one.
    fn one_memory_request(&mut self) -> Result<Option<Memory>, Exit> {
        if self.memory.values().any(|&(_, origin)| origin == OptionOrigin::CommandLine) {
            self.memory.retain(|_, (_, origin)| *origin != OptionOrigin::Variable);
        }
        if self.memory.len() > 1 {
            return Err(Exit::silent(1).and_named(
                "fatal: --mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.",
            ));
        }
        Ok(self.memory.pop_first().map(|(per, (mib, _))| Memory { mib, per: per.into() }))
    }
}

/// Lowers the node count to the task count, and refuses a step's `--nodelist` that exceeds `--nodes`.
fn fit_nodes(resources: &mut Resources, is_step: bool, warn: impl Fn(String)) -> Result<(), Exit> {
    let (Some(min), Some(max)) = (&mut resources.min_nodes, &mut resources.max_nodes) else {
        return Ok(());
    };
    // A list that does not expand is for the controller to refuse.
    let mut named = hostlist::expand(&resources.required_nodes).unwrap_or_default();
    named.sort();
    named.dedup();
    if is_step && named.len() > *max as usize {
        let exit = Exit::error(format_args!("invalid number of nodes (-N {}-{max})", named.len()));
        return Err(exit.and_advice("--nodelist names more nodes than --nodes allows"));
    }
    if let Some(tasks) = resources.tasks {
        if tasks < *min {
            warn(format!(
                "Warning: can't run {tasks} processes on {min} nodes, setting nnodes to {tasks}"
            ));
        }
        *min = tasks.min(*min);
        *max = tasks.min(*max);
    }
    Ok(())
}
