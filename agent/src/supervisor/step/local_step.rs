//! This node's part of a step, as the launch order describes it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use muster_proto::v1::{
    JobSpec, Launch, Outline, PortRange, Route, Share, StepResources, StepShare, StepView,
    TaskOptions, Usage, World, gpu_request, route,
};
use muster_slurm::outline::outline_step;
use muster_slurm::syntax::filename::{TaskPosition, expand_at};
use muster_slurm::units::{Minutes, StepId};

use super::binding::CpuBinding;
use crate::cgroup::CgroupTree;
use crate::supervisor::fault::StartFault;
use crate::supervisor::job::LaunchedJob;

/// Methods take a task's index among this node's tasks. The task's rank is `ranks[index]`.
pub struct LocalStep<'a> {
    pub job: &'a LaunchedJob,
    pub id: StepId,
    pub options: TaskOptions,
    pub time_limit: Option<Duration>,
    pub cpus_per_task: Option<u32>,
    pub outline: Outline,
    /// This node's index among the step's own nodes. The outline counts those of all components.
    index_in_component: u32,
    pub share: Share,
    /// The ranks of this node's tasks, of which there is at least one.
    pub ranks: Vec<u32>,
    /// The machine's CPUs that the step is pinned to, or `None` if it is not pinned.
    pub cpus: Option<Vec<u32>>,
    pub cpu_binding: Option<CpuBinding>,
    pub threads_per_core: Option<u32>,
    pub tasks_per_core: Option<u32>,
    /// The text of the `--gpu-bind` that applies.
    pub gpu_bind: String,
    /// Whether the step only starts other programs, which bind themselves.
    pub is_launcher: bool,
    pub ports: Vec<PortRange>,
    pub job_cgroups: CgroupTree,
}

impl<'a> LocalStep<'a> {
    pub fn new(
        job: &'a LaunchedJob,
        id: StepId,
        view: StepView,
        launch: &Launch,
        job_cgroups: CgroupTree,
    ) -> Result<Self, StartFault> {
        let spec = view.spec.unwrap_or_default();
        let node = &job.share.node;
        let here =
            view.shares.iter().zip(0..).find_map(|(StepShare { share, ranks, .. }, index)| {
                let share =
                    share.as_ref().filter(|share| share.node == *node && !ranks.is_empty())?;
                Some((index, share.clone(), ranks.clone()))
            });
        let (node_index, share, ranks) =
            here.ok_or_else(|| StartFault::job(format!("the step has no task on {node}")))?;
        let own = || Outline { node_index, ..outline_step(&view.shares) };
        let mut outline = launch.step_outline.clone().unwrap_or_else(own);
        let index_in_component = outline.node_index;
        if let Some(World { nodes, tasks_per_node, node_count, tasks, first_node }) = spec.world {
            let node_index = first_node + index_in_component;
            let (nodes, tasks_per_node) = (nodes.into(), tasks_per_node.into());
            outline = Outline { nodes, tasks_per_node, node_count, tasks, node_index, ..outline };
        }
        let asked = spec.resources.unwrap_or_default();
        let options = spec.tasks.unwrap_or_default();
        let mut step = Self {
            job,
            id,
            time_limit: spec.time_limit_minutes.and_then(|it| Minutes(it).duration()),
            cpus_per_task: asked
                .cpus_per_task
                .or_else(|| job.spec.resources.as_ref()?.cpus_per_task),
            outline,
            index_in_component,
            cpus: job_cgroups.pinned(&share.cpus),
            cpu_binding: None,
            threads_per_core: Some(launch.threads_per_core).filter(|most| *most > 0),
            tasks_per_core: Some(launch.tasks_per_core).filter(|most| *most > 0),
            gpu_bind: gpu_bind(&job.spec, &asked, &options).unwrap_or_default(),
            is_launcher: asked.is_launcher,
            ports: spec.ports,
            options,
            job_cgroups,
            share,
            ranks,
        };
        step.cpu_binding = CpuBinding::plan(&step);
        Ok(step)
    }

    /// Counts the step's tasks on all nodes.
    pub fn tasks(&self) -> usize {
        self.outline.tasks as usize
    }

    /// Turns the index of this node's largest task into its rank, and adds the node. The GPUs' totals
    /// are left out, because steps may share a GPU and accounting has the job's.
    pub fn adapt_usage(&self, usage: &mut Option<Usage>) {
        usage.iter_mut().for_each(|usage| usage.gpus = None);
        let figures = usage
            .iter_mut()
            .flat_map(|it| [&mut it.resident, &mut it.virtual_size, &mut it.read, &mut it.written]);
        for peaks in figures.flatten() {
            peaks.max_rank = self.ranks[peaks.max_rank as usize];
            peaks.max_node = self.index_in_component;
        }
    }

    pub fn work_dir(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.options.work_dir))
    }

    pub fn has_terminal(&self, index: usize) -> bool {
        self.options.terminal && self.ranks[index] == 0
    }

    /// Whether one of a task's streams is a pipe to the step's clients.
    pub fn is_piped(&self, route: &Option<Route>, index: usize) -> bool {
        match kind(route) {
            _ if self.options.terminal => false,
            None => true,
            Some(&route::Kind::Rank(rank)) => rank == self.ranks[index],
            Some(route::Kind::File(_)) => false,
        }
    }

    pub fn file(&self, route: &Option<Route>, index: usize) -> Option<PathBuf> {
        let route::Kind::File(pattern) = kind(route).filter(|_| !self.options.terminal)? else {
            return None;
        };
        let place = TaskPosition {
            step: self.id,
            node_index: self.outline.node_index,
            rank: self.ranks[index],
        };
        let path = expand_at(pattern, &self.job.fields(), Some(place));
        Some(self.work_dir().join(OsStr::from_bytes(&path)))
    }
}

/// A step that names its own GPUs takes from its job only a binding that was typed.
fn gpu_bind(job: &JobSpec, asked: &StepResources, options: &TaskOptions) -> Option<String> {
    let typed = [&options.gpu_bind, &job.gpu_bind].into_iter().find(|text| !text.is_empty());
    match asked.gpus.as_ref() {
        _ if asked.is_launcher => None,
        _ if typed.is_some() => typed.cloned(),
        Some(gpus) if gpus.per() == gpu_request::Per::Task => {
            Some(format!("per_task:{}", gpus.count))
        }
        Some(_) => None,
        None => muster_slurm::variables::gpu_bind(job),
    }
}

fn kind(route: &Option<Route>) -> Option<&route::Kind> {
    route.as_ref()?.kind.as_ref()
}
