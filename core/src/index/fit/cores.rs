//! How a job's tasks use cores: how many CPUs the job holds for them, and how many of those it sees.

use muster_proto::v1::selection::Unit;
use muster_proto::v1::{Config, Hint, NodeConfig, Resources, StepResources};
use muster_slurm::shape;

/// A job's options for cores and threads, together with the cluster's `SelectTypeParameters`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CoreRules {
    pub unit: Unit,
    pub threads_per_core: Option<u32>,
    pub tasks_per_core: Option<u32>,
}

impl CoreRules {
    pub fn new(config: &Config, asked: &Resources) -> Self {
        let selection = config.selection.unwrap_or_default();
        let is_one_by_default = selection.one_task_per_core && asked.hint() != Hint::Multithread;
        Self {
            unit: selection.unit(),
            threads_per_core: shape::threads_per_core(asked),
            tasks_per_core: asked.tasks_per_core.or(is_one_by_default.then_some(1)),
        }
    }

    /// The rules for a step of the job. A step has no more threads of a core than its job.
    pub fn of_step(self, asked: &StepResources) -> Self {
        Self {
            unit: if self.unit == Unit::Cpu { Unit::Cpu } else { Unit::Core },
            threads_per_core: self.threads_per_core.into_iter().chain(asked.threads_per_core).min(),
            tasks_per_core: asked.tasks_per_core.or(self.tasks_per_core),
        }
    }

    /// Applies the rules to cores of `threads` CPUs.
    pub fn on(self, threads: u32, cpus_per_task: u32) -> CoreUse {
        let threads = threads.max(1);
        let visible = self.threads_per_core.map_or(threads, |most| most.clamp(1, threads));
        let for_tasks = self.tasks_per_core.map(|most| most.saturating_mul(cpus_per_task));
        CoreUse {
            threads,
            visible,
            usable: for_tasks.map_or(visible, |most| most.clamp(1, visible)),
            cpus_per_task: cpus_per_task.max(1),
            tasks_share_cores: self.tasks_per_core != Some(1),
        }
    }

    /// The CPUs that a node gives out together.
    pub fn granule(self, node: &NodeConfig, threads: u32) -> u32 {
        match self.unit {
            Unit::Cpu => 1,
            Unit::Core => threads,
            Unit::Socket => socket_size(node),
        }
    }
}

pub fn socket_size(node: &NodeConfig) -> u32 {
    (node.cpus / node.sockets.max(1)).max(1)
}

/// How a job or a step uses each core of one node.
#[derive(Clone, Copy)]
pub struct CoreUse {
    pub threads: u32,
    /// The threads that count as the job's CPUs, as for `--mem-per-cpu`.
    visible: u32,
    /// The threads that its tasks are planned on.
    pub usable: u32,
    cpus_per_task: u32,
    tasks_share_cores: bool,
}

impl CoreUse {
    /// The fewest CPUs to hold, so that `tasks` tasks fit and at least `cpus` are visible.
    pub fn held(self, tasks: u32, cpus: u64) -> u64 {
        let for_tasks = u64::from(tasks) * u64::from(self.span());
        if self.usable == self.threads {
            return for_tasks.max(cpus);
        }
        let cores = for_tasks.div_ceil(self.usable.into()).max(cpus.div_ceil(self.visible.into()));
        cores.saturating_mul(self.threads.into())
    }

    pub fn visible(self, held: u32) -> u32 {
        self.threads_among(held, self.visible)
    }

    /// The CPUs among `held` that tasks are planned on.
    pub fn usable_among(self, held: u32) -> u32 {
        self.threads_among(held, self.usable)
    }

    pub fn tasks_within(self, held: u32) -> u32 {
        self.usable_among(held) / self.span()
    }

    /// The CPUs of the cores that one task touches.
    pub fn held_by_task(self) -> u32 {
        self.cpus_per_task.div_ceil(self.usable).saturating_mul(self.threads)
    }

    /// The usable CPUs that a task keeps from other tasks.
    fn span(self) -> u32 {
        let whole_cores = self.cpus_per_task.div_ceil(self.usable).saturating_mul(self.usable);
        if self.tasks_share_cores { self.cpus_per_task } else { whole_cores }
    }

    fn threads_among(self, held: u32, of_each_core: u32) -> u32 {
        held / self.threads * of_each_core + (held % self.threads).min(of_each_core)
    }
}
