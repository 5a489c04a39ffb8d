//! What a job asks for, in the options that all commands that submit one have in common.

pub mod inherit;
mod request;
mod table;
mod value;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use muster_client::console::Exit;
use muster_proto::v1::{GpuRequest, JobSpec, Memory, Resources, gpu_request, memory};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::syntax::hostlist;
use muster_slurm::units::Mib;
pub use request::{
    chosen_cluster, chosen_status, failed, failure_status, here, invocation, refused, submitted,
    trial, warn_if_blocked,
};
pub use table::{Variables, options_with};
pub use value::{
    MISUSE, NICEST, future, hosts, invalid, licenses, long_list, open_mode, path_bytes, per_node,
    read_file, seconds,
};

/// Where an option was given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    Script,
    Variable,
    #[default]
    CommandLine,
}

/// A job as its options have described it so far.
#[derive(Debug, Default)]
pub struct Job {
    /// Of the options that are being applied.
    pub source: Source,
    pub spec: JobSpec,
    pub resources: Resources,
    /// `--clusters`.
    pub clusters: Vec<String>,
    pub name: Option<String>,
    /// Whether the last option for GPUs asked for none, as `--gres=none` and `--gpus=0` do.
    pub declines_gpus: bool,
    /// `--distribution`, as it was given, in lower case.
    pub distribution: Option<String>,
    directory: Option<PathBuf>,
    /// Each unit keeps its own request, so that two that conflict can be refused.
    memory: BTreeMap<memory::Per, (Mib, Source)>,
    gpus: BTreeMap<gpu_request::Per, GpuRequest>,
    /// Whether those on each node come from `--gres`.
    gres_has_gpus: bool,
}

/// Slurm takes a lone colon for the start of another component of a heterogeneous job.
pub fn refuse_components(words: &[impl AsRef<OsStr>]) -> Result<(), Exit> {
    if words.iter().any(|word| word.as_ref() == ":") {
        return Err(Exit::error(
            "a lone \":\" begins another component, and heterogeneous jobs are not supported yet",
        ));
    }
    Ok(())
}

impl Job {
    /// Checks the options against each other. `here` is the current directory.
    pub fn finish(
        mut self,
        default_name: &str,
        here: &Path,
        warn: impl Fn(String),
    ) -> Result<JobSpec, Exit> {
        if self.spec.begin_ms.zip(self.spec.deadline_ms).is_some_and(|(begin, end)| begin > end) {
            return Err(Exit::error("Incompatible begin and deadline time specification"));
        }
        self.resources.memory = self.one_memory_request()?;
        self.resources.gpus = self.one_gpu_request()?;
        check_gpu_options(&self.resources)?;
        fit_nodes(&mut self.resources, warn)?;
        let work_dir: PathBuf =
            here.join(self.directory.unwrap_or_default()).components().collect();
        let host = nix::unistd::gethostname().unwrap_or_default();
        Ok(JobSpec {
            name: self.name.unwrap_or_else(|| default_name.into()),
            resources: Some(self.resources),
            work_dir: path_bytes("the working directory", work_dir.as_os_str())?,
            submit_dir: path_bytes("the current directory", here.as_os_str())?,
            submit_host: host.to_string_lossy().into(),
            ..self.spec
        })
    }

    fn set_gpus(&mut self, per: gpu_request::Per, request: Option<GpuRequest>) {
        self.gpus.remove(&per);
        self.gpus.extend(request.map(|request| (per, request)));
    }

    /// As in Slurm, the command line overrides a variable of another unit, but not a directive.
    fn one_memory_request(&mut self) -> Result<Option<Memory>, Exit> {
        if self.memory.values().any(|&(_, source)| source == Source::CommandLine) {
            self.memory.retain(|_, (_, source)| *source != Source::Variable);
        }
        if self.memory.len() > 1 {
            return Err(Exit::silent(1).and_named(
                "fatal: --mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.",
            ));
        }
        Ok(self.memory.pop_first().map(|(per, (size, _))| Memory { mib: size.0, per: per.into() }))
    }

    fn one_gpu_request(&mut self) -> Result<Option<GpuRequest>, Exit> {
        if self.gpus.len() > 1 {
            return Err(Exit::error(
                "combining --gpus, --gpus-per-task and --gpus-per-node or --gres is not supported yet",
            ));
        }
        Ok(self.gpus.pop_first().map(|(_, request)| request))
    }
}

fn check_gpu_options(resources: &Resources) -> Result<(), Exit> {
    let per_task = resources.gpus.as_ref().is_some_and(|gpus| gpus.per() == gpu_request::Per::Task);
    let cause = match resources {
        Resources { gpus: None, memory: Some(memory), .. } if memory.per() == memory::Per::Gpu => {
            "--mem-per-gpu needs a request for GPUs"
        }
        Resources { gpus: None, cpus_per_gpu: Some(_), .. } => {
            "--cpus-per-gpu needs a request for GPUs"
        }
        Resources { cpus_per_gpu: Some(_), cpus_per_task: Some(_), .. } => {
            "--cpus-per-gpu is mutually exclusive with --cpus-per-task"
        }
        Resources { tasks: None, tasks_per_node: None, .. } if per_task => {
            "--gpus-per-task needs --ntasks or --ntasks-per-node"
        }
        _ => return Ok(()),
    };
    Err(Exit::error(cause).and_error(refusal::message(Code::InvalidGres)))
}

/// A job has no more nodes than tasks, and no fewer than it names.
fn fit_nodes(resources: &mut Resources, warn: impl Fn(String)) -> Result<(), Exit> {
    let (Some(min), Some(max)) = (&mut resources.min_nodes, &mut resources.max_nodes) else {
        return Ok(());
    };
    // A list that does not expand is for the controller to refuse.
    let mut named = hostlist::expand(&resources.required_nodes).unwrap_or_default();
    named.sort();
    named.dedup();
    if named.len() > *max as usize {
        let exit = Exit::error(format_args!("invalid number of nodes (-N {}-{max})", named.len()));
        return Err(exit.and_advice("--nodelist names more nodes than --nodes allows"));
    }
    if let Some(tasks) = resources.tasks {
        if tasks < *min {
            warn(format!(
                "Warning: can't run {tasks} processes on {min} nodes, setting nnodes to {tasks}"
            ));
        }
        (*min, *max) = (tasks.min(*min), tasks.min(*max));
    }
    Ok(())
}
