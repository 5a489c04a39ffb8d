//! Settles the options for tasks, threads and GPUs that depend on each other.

use muster_client::console::Exit;
use muster_proto::v1::{Hint, Resources, gpu_request, memory};
use muster_slurm::refusal::Code;
use muster_slurm::syntax::distribution::NodeOrder;
use muster_slurm::syntax::{distribution, hostlist};
use muster_slurm::{refusal, shape};

use super::value::{ENVIRONMENT, read_hosts};
use super::{JobRequest, OptionOrigin};

/// What the options said beyond the job's resources.
#[derive(Debug, Default)]
pub struct LayoutNotes {
    /// Slurm's `srun` settles the counts of a new job by slightly other rules.
    pub is_for_srun: bool,
    pub(super) hint_origin: OptionOrigin,
    /// Whether `srun --cpu-bind` named a kind.
    pub has_binding: bool,
    /// How many levels `--extra-node-info` gave.
    pub extra_node_levels: usize,
    /// The hosts of `--nodelist` or `--nodefile`, in their order and with their repeats.
    pub(super) listed_hosts: String,
}

impl JobRequest {
    /// Makes one request of the options that count GPUs. `srun` calls this before it fills in the
    /// counts of its job, and `finish` otherwise.
    pub fn settle_gpus(&mut self) -> Result<(), Exit> {
        let given = Vec::from_iter(std::mem::take(&mut self.gpus).into_values());
        if given.is_empty() && self.resources.gpus.is_some() {
            return Ok(());
        }
        shape::settle_gpus(&mut self.resources, given).map_err(invalid_gres)
    }

    /// As in Slurm, an option that says how to use cores overrules `--hint`.
    pub fn settle_hint(&mut self, warn: impl Fn(String)) -> Result<(), Exit> {
        let asked = &mut self.resources;
        let is_overruled = asked.threads_per_core.or(asked.tasks_per_core).is_some()
            || self.layout.extra_node_levels > 0
            || self.layout.has_binding;
        if is_overruled && asked.hint() != Hint::None {
            asked.set_hint(Hint::None);
            if self.layout.hint_origin != OptionOrigin::Variable {
                warn("Warning: --hint is ignored beside --ntasks-per-core, --threads-per-core, -B or --cpu-bind".into());
            }
        }
        match asked.tasks_per_core.zip(asked.threads_per_core) {
            Some((tasks, threads)) if tasks > threads => Err(Exit::error(format_args!(
                "--ntasks-per-core ({tasks}) can not be bigger than --threads-per-core ({threads})"
            ))),
            _ => Ok(()),
        }
    }

    /// For the distribution `arbitrary`, gives each task a node from `--nodelist` or `SLURM_HOSTFILE`.
    /// That variable chooses the distribution by itself.
    pub fn settle_task_nodes(&mut self) -> Result<(), Exit> {
        let asked = &mut self.resources;
        let mut list = std::mem::take(&mut self.layout.listed_hosts);
        let file = (ENVIRONMENT.variable)("SLURM_HOSTFILE");
        if !asked.task_nodes.is_empty() {
            return Ok(());
        }
        if list.is_empty() && !file.is_empty() && asked.required_nodes.is_empty() {
            let unusable =
                |cause| Exit::error(format_args!("cannot use SLURM_HOSTFILE {file}: {cause}"));
            list = hostlist::fold(read_hosts(file.as_ref()).map_err(unusable)?);
            if !is_arbitrary(asked) {
                asked.distribution = "arbitrary".into();
            }
        }
        if !is_arbitrary(asked) {
            return Ok(());
        }
        if list.is_empty() {
            list = (ENVIRONMENT.variable)("SLURM_ARBITRARY_NODELIST");
        }
        let mut hosts = hostlist::expand(&list).map_err(Exit::error)?;
        let tasks = asked.tasks.map_or(hosts.len().max(1), |tasks| tasks as usize);
        if hosts.len() < tasks {
            let exit = Exit::error(format_args!(
                "You requested {tasks} tasks, but the list of hosts has {}",
                hosts.len()
            ));
            return Err(
                exit.and_advice("--distribution=arbitrary reads --nodelist or SLURM_HOSTFILE")
            );
        }
        hosts.truncate(tasks);
        asked.task_nodes = hostlist::fold(&hosts);
        hostlist::sort(&mut hosts);
        hosts.dedup();
        asked.tasks = Some(tasks as u32);
        asked.tasks_per_node = None;
        asked.min_nodes = Some(hosts.len() as u32);
        asked.max_nodes = asked.min_nodes;
        asked.required_nodes = hostlist::fold(hosts);
        Ok(())
    }

    /// Applies the rules that hold for a new job, and not for a step.
    pub(super) fn settle_job(&mut self) -> Result<(), Exit> {
        let asked = &mut self.resources;
        if !self.layout.is_for_srun || shape::geometry(asked).iter().all(Option::is_some) {
            shape::imply_tasks(asked, self.layout.extra_node_levels > 0);
        }
        let most = asked.tasks.filter(|_| self.layout.is_for_srun).unwrap_or(u32::MAX);
        let nodes = asked.min_nodes.unwrap_or(1).min(most);
        let per_node = shape::tasks_per_node(asked).unwrap_or(1);
        let tasks = asked.tasks.unwrap_or(nodes.saturating_mul(per_node));
        let plane = distribution::parse(&asked.distribution).unwrap_or_default().plane_size();
        if plane.is_some_and(|size| nodes.saturating_sub(1).saturating_mul(size) >= tasks) {
            return Err(Exit::error(
                "Too few processes for the requested {plane,node} distribution",
            ));
        }
        Ok(())
    }
}

fn is_arbitrary(asked: &Resources) -> bool {
    distribution::parse(&asked.distribution).is_ok_and(|it| it.nodes == Some(NodeOrder::Arbitrary))
}

fn invalid_gres(cause: impl std::fmt::Display) -> Exit {
    Exit::error(cause).and_error(refusal::message(Code::InvalidGres))
}

pub(super) fn check_gpu_options(resources: &Resources) -> Result<(), Exit> {
    let per_task = resources.gpus.as_ref().is_some_and(|gpus| gpus.per() == gpu_request::Per::Task);
    Err(invalid_gres(match resources {
        Resources { gpus: None, memory: Some(memory), .. } if memory.per() == memory::Per::Gpu => {
            "--mem-per-gpu needs a request for GPUs"
        }
        Resources { gpus: None, cpus_per_gpu: Some(_), .. } => {
            "--cpus-per-gpu needs a request for GPUs"
        }
        Resources { gpus: None, tasks_per_gpu: Some(_), .. } => {
            "--ntasks-per-gpu needs --ntasks or a request for GPUs"
        }
        Resources { cpus_per_gpu: Some(_), cpus_per_task: Some(_), .. } => {
            "--cpus-per-gpu is mutually exclusive with --cpus-per-task"
        }
        Resources { tasks: None, tasks_per_node: None, .. } if per_task => {
            "--gpus-per-task needs --ntasks or --ntasks-per-node"
        }
        _ => return Ok(()),
    }))
}
