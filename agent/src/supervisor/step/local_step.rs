//! This node's part of a step, as the launch order describes it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use muster_core::sessions::outline_step;
use muster_proto::v1::{
    Outline, Route, Share, StepShare, StepView, TaskOptions, Usage, gpu_request, route,
};
use muster_slurm::syntax::filename::{TaskPosition, expand_at};
use muster_slurm::units::{Minutes, StepId};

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
    pub share: Share,
    /// The ranks of this node's tasks, of which there is at least one.
    pub ranks: Vec<u32>,
    /// The machine's CPUs that the step is pinned to, or `None` if it is not pinned.
    pub cpus: Option<Vec<u32>>,
    pub gpus_per_task: Option<usize>,
    pub job_cgroups: CgroupTree,
}

impl<'a> LocalStep<'a> {
    pub fn new(
        job: &'a LaunchedJob,
        id: StepId,
        view: StepView,
        outline: Option<Outline>,
        job_cgroups: CgroupTree,
    ) -> Result<Self, StartFault> {
        let spec = view.spec.unwrap_or_default();
        let node = &job.share.node;
        let here = view.shares.iter().zip(0..).find_map(|(StepShare { share, ranks }, index)| {
            let share = share.as_ref().filter(|share| share.node == *node && !ranks.is_empty())?;
            Some((index, share.clone(), ranks.clone()))
        });
        let (node_index, share, ranks) =
            here.ok_or_else(|| StartFault::job(format!("the step has no task on {node}")))?;
        let outline =
            outline.unwrap_or_else(|| Outline { node_index, ..outline_step(&view.shares) });
        let asked = spec.resources.unwrap_or_default();
        let cpus_per_task = asked.cpus_per_task;
        let gpus = asked.gpus.or_else(|| job.spec.resources.as_ref()?.gpus.clone());
        let per_task = gpus.filter(|gpus| gpus.per() == gpu_request::Per::Task);
        Ok(Self {
            job,
            id,
            options: spec.tasks.unwrap_or_default(),
            time_limit: spec.time_limit_minutes.and_then(|it| Minutes(it).duration()),
            cpus_per_task: cpus_per_task.or_else(|| job.spec.resources.as_ref()?.cpus_per_task),
            outline,
            cpus: job_cgroups.pinned(&share.cpus),
            gpus_per_task: per_task.map(|gpus| gpus.count as usize),
            job_cgroups,
            share,
            ranks,
        })
    }

    /// Counts the step's tasks on all nodes.
    pub fn tasks(&self) -> usize {
        self.outline.tasks as usize
    }

    /// Returns the node's indexes of the GPUs that a task's variables name. The task can still open
    /// all of its job's GPUs.
    pub fn gpus_of(&self, index: usize) -> Vec<u32> {
        let gpus = &self.share.gpus;
        let count = self.gpus_per_task.unwrap_or(usize::MAX).min(gpus.len());
        gpus.iter().cycle().skip(index * count % gpus.len().max(1)).take(count).copied().collect()
    }

    /// Turns the index of this node's largest task into its rank, and adds the node.
    pub fn name_largest_task(&self, usage: &mut Option<Usage>) {
        if let Some(resident) = usage.as_mut().and_then(|usage| usage.resident.as_mut()) {
            resident.max_rank = self.ranks[resident.max_rank as usize];
            resident.max_node = self.outline.node_index;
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

fn kind(route: &Option<Route>) -> Option<&route::Kind> {
    route.as_ref()?.kind.as_ref()
}
