//! What a job needs of a partition, worked out from the many ways of asking.

use muster_proto::v1::qos::Flag;
use muster_proto::v1::{
    self, Counted, JobSpec, PartitionConfig, Resources, Totals, gpu_request, memory,
};
use muster_slurm::cost::{Work, charge};
use muster_slurm::directory::has_flag;
use muster_slurm::syntax::constraint;
use muster_slurm::syntax::constraint::Constraint;
use muster_slurm::units::{Mib, Minutes, Time};

use crate::policy::sizing;
use crate::state::{Layout, Load, NodeIndex, State};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    pub min_nodes: u32,
    pub max_nodes: u32,
    /// Whether a range of nodes was asked for, of which the job takes as many as it can.
    pub spreads: bool,
    /// Over the whole job. Without it, each node gets the least of `tasks_per_node`.
    pub tasks: Option<u32>,
    /// The least and the most.
    pub tasks_per_node: (u32, u32),
    pub cpus_per_task: u32,
    pub cpus_per_gpu: u32,
    pub min_cpus: u32,
    pub memory: Memory,
    pub max_memory_per_node: Option<Mib>,
    pub max_memory_per_cpu: Option<Mib>,
    pub max_cpus_per_node: Option<u32>,
    pub gpus: Gpus,
    pub gpu_model: String,
    /// The name, the model if any, and the count of each other resource, on each node.
    pub counted: Vec<(String, String, u64)>,
    pub licenses: Load,
    pub whole_nodes: bool,
    pub tmp_disk: Mib,
    pub constraint: Constraint,
    pub time_limit: Minutes,
    /// Set only where it bears on the time limit or on the choice of a partition. Any other job ends
    /// when it is too late, and so may share a group with those that have no deadline.
    pub deadline: Option<Deadline>,
    /// The partition's, unless the job's QOS lifts them: the fewest and the most nodes, and the most time.
    pub node_limits: (u32, u32),
    pub longest: Minutes,
    pub reservation: String,
    /// Sorted.
    pub required: Vec<NodeIndex>,
    pub excluded: Vec<NodeIndex>,
    /// Whether it requires a node or a licence that has since left the configuration.
    pub requires_unknown: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline {
    last_start: Time,
    pub end: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Memory {
    /// Memory is not scheduled. A node still has to be as large as the figure that was asked for.
    Uncounted(Mib),
    All,
    PerNode(Mib),
    PerCpu(Mib),
    PerGpu(Mib),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gpus {
    OnEachNode(u32),
    ForEachTask(u32),
    InAll(u32),
}

/// What a number of tasks take of one node. It is wide enough that no request overflows it.
#[derive(Clone, Copy)]
pub struct Need {
    pub cpus: u64,
    pub gpus: u64,
    pub memory: Mib,
}

impl Demand {
    pub fn new(spec: &JobSpec, partition: &PartitionConfig, state: &State) -> Self {
        let excluded = spec.resources.as_ref().map_or("", |asked| &asked.excluded_nodes);
        let excluded = resolve(excluded, state.layout()).0;
        Self { excluded, ..Self::anywhere(spec, partition, state) }
    }

    /// Without the nodes that it excludes, which bear on no total.
    pub fn anywhere(spec: &JobSpec, partition: &PartitionConfig, state: &State) -> Self {
        charge(Work::Entry, 1);
        let (config, layout, nothing) = (state.config(), state.layout(), Resources::default());
        let qos = state.directory().qos.get(&spec.qos);
        let obeys = |flag| !qos.is_some_and(|qos| has_flag(qos, flag));
        let asked = spec.resources.as_ref().unwrap_or(&nothing);
        let (required, has_lost_node) = resolve(&asked.required_nodes, layout);
        let is_known = |it: &Counted| config.licenses.iter().any(|known| known.name == it.name);
        let constraint = constraint::parse(&asked.constraint).unwrap_or_default();
        let for_counts = constraint.counts.iter().fold(0, |sum: u32, it| sum.saturating_add(it.1));
        let gpus = gpus(asked);
        let per_node = asked.tasks_per_node;

        let for_tasks =
            asked.tasks.zip(per_node).map_or(1, |(tasks, each)| tasks.div_ceil(each.max(1)));
        let min_nodes =
            asked.min_nodes.unwrap_or(1).max(required.len() as u32).max(for_tasks).max(for_counts);
        let per_job_gpus = if let Gpus::InAll(count) = gpus { Some(count) } else { None };
        let named =
            asked.max_nodes.or(asked.min_nodes.map(|named| named.max(required.len() as u32)));
        let max_nodes =
            [named, asked.tasks, per_job_gpus].into_iter().flatten().min().unwrap_or(u32::MAX);

        let sized = sizing::in_partition(spec, &partition.name);
        let max_memory = |per| {
            let max = sizing::max_memory(config, partition).filter(|max| max.per() == per);
            max.map(|max| Mib(max.mib))
        };
        let deadline = spec.deadline_ms.map(Time);
        let deadline = deadline
            .filter(|_| !spec.sizings.is_empty() || sizing::yields_to_deadline(spec, partition));
        Self {
            min_nodes,
            max_nodes,
            spreads: asked.max_nodes > asked.min_nodes,
            tasks: asked.tasks,
            tasks_per_node: match asked.tasks {
                Some(tasks) => (1, per_node.unwrap_or(tasks)),
                None => (per_node.unwrap_or(1), per_node.unwrap_or(1)),
            },
            cpus_per_task: sized.cpus_per_task.unwrap_or(1),
            cpus_per_gpu: sized.cpus_per_gpu.unwrap_or(0),
            min_cpus: sized.min_cpus_per_node.unwrap_or(1),
            memory: match config.memory_is_allocated {
                true => memory(sized.memory),
                false => Memory::Uncounted(Mib(sized.memory.map_or(0, |memory| memory.mib))),
            },
            max_memory_per_node: max_memory(memory::Per::Node),
            max_memory_per_cpu: max_memory(memory::Per::Cpu),
            max_cpus_per_node: partition.max_cpus_per_node,
            gpus,
            gpu_model: asked.gpus.as_ref().map(|gpus| gpus.model.clone()).unwrap_or_default(),
            whole_nodes: asked.exclusive || partition.whole_nodes || config.whole_nodes,
            counted: asked
                .counted
                .iter()
                .map(|it| (it.name.clone(), it.model.clone(), it.count))
                .collect(),
            licenses: layout.licenses(&spec.licenses),
            tmp_disk: Mib(asked.tmp_disk_mib),
            constraint,
            time_limit: Minutes(sized.time_limit_minutes()),
            deadline: deadline.map(|end| Deadline {
                last_start: end - sizing::least_time(spec, partition).horizon(),
                end,
            }),
            node_limits: (
                if obeys(Flag::PartitionMinNodes) { partition.min_nodes } else { 0 },
                partition.max_nodes.filter(|_| obeys(Flag::PartitionMaxNodes)).unwrap_or(u32::MAX),
            ),
            longest: if obeys(Flag::PartitionTimeLimit) {
                Minutes(partition.max_time_minutes)
            } else {
                Minutes::UNLIMITED
            },
            reservation: spec.reservation.clone(),
            required,
            excluded: Vec::new(),
            requires_unknown: has_lost_node || !spec.licenses.iter().all(is_known),
        }
    }

    pub fn is_too_late(&self, start: Time) -> bool {
        self.deadline.is_some_and(|deadline| start > deadline.last_start)
    }

    /// The time limit that the job gets if it starts then.
    pub fn time_limit_from(&self, start: Time) -> Minutes {
        let left = self.deadline.map(|deadline| deadline.end.since(start).as_secs() / 60);
        let left = left.and_then(|left| left.try_into().ok()).map_or(Minutes::UNLIMITED, Minutes);
        self.time_limit.min(left)
    }

    /// What `tasks` tasks take of a node, along with `job_gpus` of the GPUs asked for per job.
    /// [`Memory::All`] counts as none here, since its size is the node's.
    pub fn need(&self, tasks: u32, job_gpus: u32) -> Need {
        let gpus = match self.gpus {
            Gpus::OnEachNode(count) => count.into(),
            Gpus::ForEachTask(count) => u64::from(count) * u64::from(tasks),
            Gpus::InAll(_) => job_gpus.into(),
        };
        let for_tasks = u64::from(tasks) * u64::from(self.cpus_per_task);
        let cpus =
            for_tasks.max(gpus.saturating_mul(self.cpus_per_gpu.into())).max(self.min_cpus.into());
        Need { cpus, gpus, memory: self.memory_for(1, cpus, gpus) }
    }

    /// The least that the job takes of any node that it is on.
    pub fn least(&self) -> Need {
        self.need(self.tasks_per_node.0, 1)
    }

    /// The least that it takes altogether.
    pub fn totals(&self) -> Totals {
        let narrow = |count: u64| count.try_into().unwrap_or(u32::MAX);
        let nodes = u64::from(self.min_nodes);
        let tasks = self.tasks.map_or(nodes * u64::from(self.tasks_per_node.0), u64::from);
        let gpus = match self.gpus {
            Gpus::OnEachNode(count) => nodes * u64::from(count),
            Gpus::ForEachTask(count) => tasks.saturating_mul(count.into()),
            Gpus::InAll(count) => count.into(),
        };
        let cpus = (tasks.saturating_mul(self.cpus_per_task.into()))
            .max(gpus.saturating_mul(self.cpus_per_gpu.into()))
            .max(nodes * u64::from(self.min_cpus));
        let memory_mib = self.memory_for(nodes, cpus, gpus).0;
        Totals {
            nodes: self.min_nodes,
            tasks: narrow(tasks),
            cpus: narrow(cpus),
            memory_mib,
            gpus: narrow(gpus),
        }
    }

    pub fn memory_for(&self, nodes: u64, cpus: u64, gpus: u64) -> Mib {
        Mib(match self.memory {
            Memory::Uncounted(_) | Memory::All => 0,
            Memory::PerNode(each) => each.0.saturating_mul(nodes),
            Memory::PerCpu(each) => each.0.saturating_mul(cpus),
            Memory::PerGpu(each) => each.0.saturating_mul(gpus),
        })
    }
}

fn memory(asked: Option<v1::Memory>) -> Memory {
    match asked.filter(|memory| memory.mib > 0).map(|memory| (memory.per(), Mib(memory.mib))) {
        None => Memory::All,
        Some((memory::Per::Node, each)) => Memory::PerNode(each),
        Some((memory::Per::Cpu, each)) => Memory::PerCpu(each),
        Some((memory::Per::Gpu, each)) => Memory::PerGpu(each),
    }
}

fn gpus(asked: &Resources) -> Gpus {
    match asked.gpus.as_ref().filter(|gpus| gpus.count > 0).map(|gpus| (gpus.per(), gpus.count)) {
        None => Gpus::OnEachNode(0),
        Some((gpu_request::Per::Node, count)) => Gpus::OnEachNode(count),
        Some((gpu_request::Per::Task, count)) => Gpus::ForEachTask(count),
        Some((gpu_request::Per::Job, count)) => Gpus::InAll(count),
    }
}

/// The nodes of a host list that exist, and whether any does not.
fn resolve(hosts: &str, layout: &Layout) -> (Vec<NodeIndex>, bool) {
    let named = (!hosts.is_empty()).then(|| layout.resolve(hosts).ok()).flatten();
    named.map(|named| (named.nodes.clone(), named.unknown.is_some())).unwrap_or_default()
}
