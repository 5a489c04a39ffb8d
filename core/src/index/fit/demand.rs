//! What a job needs of a partition, worked out from the many options that can express it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use muster_proto::v1;
use muster_proto::v1::{
    Counted, JobSpec, NodeConfig, PartitionConfig, Resources, Totals, gpu_request, memory,
};
use muster_slurm::cost::{Work, charge};
use muster_slurm::shape;
use muster_slurm::syntax::constraint::Constraint;
use muster_slurm::syntax::gres::SHARD;
use muster_slurm::syntax::{constraint, distribution, hostlist};
use muster_slurm::units::{JobId, Mib, Minutes, Time};

use super::arrange::Arrangement;
use super::cores::CoreRules;
use super::size_limits::SizeLimits;
use super::sizing;
use super::sockets::SocketRules;
use crate::index::resources::IndexedFacts;
use crate::index::resources::amounts::ResourceAmounts;
use crate::index::resources::layout::{ClusterLayout, Partition};
use crate::index::resources::node_position::NodePosition;
use crate::index::resources::summary::NodeSummary;

/// What a job needs of one partition. Jobs with equal demands fit or fail alike.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobDemand {
    pub min_nodes: u32,
    pub max_nodes: u32,
    /// Whether the job takes as many nodes as it can.
    pub spreads: bool,
    /// The node counts that the job accepts, ascending. Empty for any.
    pub node_counts: Vec<u32>,
    /// The tasks of the whole job. If `None`, each node gets the minimum of `tasks_per_node`.
    pub tasks: Option<u32>,
    /// The minimum and the maximum.
    pub tasks_per_node: (u32, u32),
    /// Whether the job gave that maximum. Its tasks are then dealt evenly.
    pub limits_tasks_per_node: bool,
    /// For the distribution `arbitrary`, the tasks on each of the job's nodes.
    pub task_nodes: BTreeMap<NodePosition, u32>,
    /// For the distribution `plane`, how many tasks are dealt to a node at a time.
    pub plane: Option<u32>,
    /// Whether a node's tasks share the CPUs of one.
    pub overcommit: bool,
    pub cores: CoreRules,
    pub sockets: SocketRules,
    pub arrangement: Arrangement,
    pub cpus_per_task: u32,
    pub cpus_per_gpu: u32,
    pub min_cpus: u32,
    pub memory: MemoryDemand,
    pub max_memory_per_node: Option<Mib>,
    pub max_memory_per_cpu: Option<Mib>,
    pub max_cpus_per_node: Option<u32>,
    pub gpus: GpuDemand,
    /// Set if `--gpus` divides the tasks evenly. They then keep to the GPUs' nodes as far as they can.
    pub tasks_by_gpu: Option<u32>,
    /// `--gpus-per-socket`. A node with fewer cores than `--sockets-per-node` gives fewer GPUs.
    pub gpus_per_socket: Option<u32>,
    pub gpu_model: String,
    /// The name, the model if any, and the count of each other resource, on each node.
    pub counted: Vec<(String, String, u64)>,
    pub licenses: ResourceAmounts,
    pub whole_nodes: bool,
    pub tmp_disk: Mib,
    pub constraint: Constraint,
    /// The least that the job accepts, which is its `--time-min` if it has one.
    pub time_limit: Minutes,
    /// With `--time-min`, the job's `--time`. `time_limit` is raised towards it as the job starts.
    pub stretches_to: Option<Minutes>,
    /// Set only if the deadline affects the time limit or the choice of a partition. Any other job
    /// is ended once it is too late to start, and so may share a group with jobs that have no
    /// deadline.
    pub deadline: Option<Deadline>,
    pub limits: SizeLimits,
    pub reservation: String,
    /// Whether the job may use nodes that are not its reservation's.
    pub roams: bool,
    /// Set by [`of_job`](Self::of_job) for a job that is first in line after the loss of a node.
    pub expedited: Option<JobId>,
    /// This list and `excluded` are sorted.
    pub required: Vec<NodePosition>,
    pub excluded: Vec<NodePosition>,
    /// Whether the job keeps off suspect nodes, if it is wide. A component of a heterogeneous job never
    /// does, since the components together may need a node that none needs alone.
    pub avoids_suspects: bool,
    /// Whether the job requires a node or a licence that has since left the configuration.
    pub requires_unknown: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline {
    last_start: Time,
    pub end: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MemoryDemand {
    /// Memory is not scheduled. A node still has to be as large as the figure that was asked for.
    Uncounted(Mib),
    All,
    PerNode(Mib),
    PerCpu(Mib),
    PerGpu(Mib),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GpuDemand {
    OnEachNode(u32),
    ForEachTask(u32),
    /// One GPU for each so many tasks.
    SharedBy(u32),
    InAll(u32),
}

/// What some tasks take of one node. The integers are wide enough that no request overflows them.
#[derive(Clone, Copy)]
pub struct NodeNeed {
    pub cpus: u64,
    pub gpus: u64,
    pub memory: Mib,
}

impl JobDemand {
    pub fn new(spec: &JobSpec, partition: &PartitionConfig, state: &IndexedFacts) -> Self {
        let mut demand = Self::anywhere(spec, partition, state);
        let Some(asked) = &spec.resources else { return demand };
        demand.excluded = match node_choice(asked, state.layout()) {
            None => resolve(&asked.excluded_nodes, state.layout()).0,
            Some(choice) => {
                charge(Work::Item, state.config().nodes.len());
                let all = state.layout().nodes().map(|(node, _)| node);
                all.filter(|node| choice.binary_search(node).is_err()).collect()
            }
        };
        demand
    }

    /// As [`new`](Self::new), but ignores the excluded nodes, which affect no total.
    pub fn anywhere(spec: &JobSpec, partition: &PartitionConfig, state: &IndexedFacts) -> Self {
        charge(Work::Entry, 1);
        let config = state.config();
        let layout = state.layout();
        let nothing = Resources::default();
        let asked = spec.resources.as_ref().unwrap_or(&nothing);
        let (task_nodes, lacks_task_node) = task_nodes(&asked.task_nodes, layout);
        let (required, has_lost_node) = match task_nodes.is_empty() {
            true if node_choice(asked, layout).is_some() => (Vec::new(), false),
            true => resolve(&asked.required_nodes, layout),
            false => (task_nodes.keys().copied().collect(), false),
        };
        let is_known =
            |asked: &Counted| config.licenses.iter().any(|known| known.name == asked.name);
        let constraint = constraint::parse(&asked.constraint).unwrap_or_default();
        let for_counts = constraint.counts.iter().fold(0, |sum: u32, it| sum.saturating_add(it.1));
        let gpus = gpus(asked);
        let per_node = shape::tasks_per_node(asked);
        let job_gpus = asked.gpus.as_ref().filter(|gpus| gpus.per() == gpu_request::Per::Job);
        let job_gpus = job_gpus.map(|gpus| gpus.count).filter(|count| *count > 0);
        let (least_tasks, tasks) = match gpus {
            _ if !task_nodes.is_empty() => (1, Some(task_nodes.values().sum())),
            GpuDemand::SharedBy(each) => (each, job_gpus.map(|gpus| gpus.saturating_mul(each))),
            _ if asked.tasks_per_gpu.is_some() && per_node.is_some() => {
                (per_node.unwrap_or(1), asked.tasks)
            }
            _ => (1, asked.tasks),
        };

        let for_tasks = tasks.zip(per_node).map_or(1, |(tasks, each)| tasks.div_ceil(each.max(1)));
        let min_nodes =
            asked.min_nodes.unwrap_or(1).max(required.len() as u32).max(for_tasks).max(for_counts);
        let named =
            asked.max_nodes.or(asked.min_nodes.map(|named| named.max(required.len() as u32)));
        let for_tasks = tasks.map(|tasks| tasks / least_tasks.max(1));
        let max_nodes = [named, for_tasks, job_gpus].into_iter().flatten().min();
        // As in Slurm, a job with a fixed number of GPUs takes as few nodes as it can.
        let is_compact = asked.prefers_min_nodes || !matches!(gpus, GpuDemand::OnEachNode(_));
        let distribution = distribution::parse(&asked.distribution).unwrap_or_default();

        let sized = sizing::in_partition(spec, &partition.name);
        let max_memory = |per| {
            let max = sizing::max_memory(config, partition).filter(|max| max.per() == per);
            max.map(|max| Mib(max.mib))
        };
        let deadline = spec.deadline_ms.map(Time);
        let least_minutes = sizing::time_min(spec);
        let deadline = deadline.filter(|_| {
            !spec.sizings.is_empty()
                || least_minutes.is_some()
                || sizing::yields_to_deadline(spec, partition)
        });
        let asked_time = Minutes(sized.time_limit_minutes());
        Self {
            min_nodes,
            max_nodes: max_nodes.unwrap_or(u32::MAX),
            spreads: asked.spread && max_nodes > Some(min_nodes)
                || asked.max_nodes > asked.min_nodes && !is_compact,
            node_counts: asked.node_counts.clone(),
            tasks,
            tasks_per_node: match tasks {
                Some(tasks) => (least_tasks, per_node.unwrap_or(tasks)),
                None => (per_node.unwrap_or(1), per_node.unwrap_or(1)),
            },
            limits_tasks_per_node: per_node.is_some(),
            task_nodes,
            plane: distribution.plane_size(),
            overcommit: asked.overcommit,
            cores: CoreRules::new(config, asked),
            sockets: SocketRules::new(config, asked, distribution),
            arrangement: Arrangement::new(config, asked),
            cpus_per_task: sized.cpus_per_task.unwrap_or(1),
            cpus_per_gpu: sized.cpus_per_gpu.unwrap_or(0),
            min_cpus: sized.min_cpus_per_node.unwrap_or(1),
            memory: match config.memory_is_allocated {
                true => memory(sized.memory),
                false => MemoryDemand::Uncounted(Mib(sized.memory.map_or(0, |memory| memory.mib))),
            },
            max_memory_per_node: max_memory(memory::Per::Node),
            max_memory_per_cpu: max_memory(memory::Per::Cpu),
            max_cpus_per_node: partition.max_cpus_per_node,
            gpus,
            tasks_by_gpu: tasks
                .filter(|_| matches!(gpus, GpuDemand::InAll(_) | GpuDemand::OnEachNode(_)))
                .zip(shape::gpus_per(asked, gpu_request::Per::Job))
                .filter(|(tasks, gpus)| per_node.is_none() && tasks.is_multiple_of(gpus.count))
                .and_then(|(tasks, gpus)| tasks.checked_div(gpus.count)),
            gpus_per_socket: shape::gpus_per(asked, gpu_request::Per::Socket).map(|it| it.count),
            gpu_model: asked.gpus.as_ref().map(|gpus| gpus.model.clone()).unwrap_or_default(),
            whole_nodes: asked.exclusive
                || asked.system_cores > Some(0)
                || partition.whole_nodes
                || config.whole_nodes,
            counted: asked
                .counted
                .iter()
                .map(|resource| (resource.name.clone(), resource.model.clone(), resource.count))
                .collect(),
            licenses: layout.licenses(&spec.licenses),
            tmp_disk: Mib(asked.tmp_disk_mib),
            constraint,
            time_limit: least_minutes.map_or(asked_time, |least| least.min(asked_time)),
            stretches_to: least_minutes.map(|_| asked_time),
            deadline: deadline.map(|end| Deadline {
                last_start: end - sizing::least_time(spec, partition).horizon(),
                end,
            }),
            limits: SizeLimits::new(partition, state.directory().qos.get(&spec.qos)),
            reservation: spec.reservation.clone(),
            roams: state
                .reservation(&spec.reservation)
                .and_then(|it| it.flags)
                .is_some_and(|it| it.flex || it.any_nodes),
            expedited: None,
            required,
            excluded: Vec::new(),
            avoids_suspects: config.suspect_avoid_width > 0 && spec.component.is_none(),
            requires_unknown: has_lost_node
                || lacks_task_node
                || !spec.licenses.iter().all(is_known),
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

    /// The demand with the longest time limit that `--time` allows and that still `fits`. A job
    /// without `--time-min` keeps its limit.
    pub fn stretched(&self, fits: impl Fn(&Self) -> bool) -> Cow<'_, Self> {
        let Some(asked) = self.stretches_to else { return Cow::Borrowed(self) };
        let Minutes(most) = asked.min(self.limits.max_time);
        let mut tried = Self { time_limit: Minutes(most), ..self.clone() };
        let (mut enough, mut too_long) = (self.time_limit.0, most);
        if enough < most && fits(&tried) {
            return Cow::Owned(tried);
        }
        while enough.saturating_add(1) < too_long {
            tried.time_limit = Minutes(enough.midpoint(too_long));
            *(if fits(&tried) { &mut enough } else { &mut too_long }) = tried.time_limit.0;
        }
        Cow::Owned(Self { time_limit: Minutes(enough), ..tried })
    }

    /// The fewest nodes of the partition that could hold the job's CPUs.
    pub fn fewest_nodes(&self, partition: &Partition) -> u32 {
        let Totals { tasks, cpus, .. } = self.totals();
        let tasks_on_one = (partition.widest / self.cpus_per_task.max(1)).max(1);
        let for_tasks = if self.overcommit { 1 } else { tasks.div_ceil(tasks_on_one) };
        let needed = for_tasks.max(cpus.div_ceil(partition.widest.max(1)));
        needed.min(self.max_nodes).max(self.min_nodes)
    }

    /// The GPUs that the job asks for per job, which its nodes may supply in any proportion.
    pub fn job_gpus(&self) -> u32 {
        if let GpuDemand::InAll(count) = self.gpus { count } else { 0 }
    }

    /// The positions in [`ResourceAmounts::counts`] of a node's groups of GPUs that suit the job.
    pub(super) fn gpu_groups(&self, node: &NodeConfig) -> impl Iterator<Item = usize> {
        (0..node.gpus.len()).filter(|group| is_model(&self.gpu_model, &node.gpus[*group].model))
    }

    /// The shards that the job takes on each node.
    pub fn shards(&self) -> u64 {
        let asked = self.counted.iter().filter(|(name, ..)| name == SHARD);
        asked.fold(0, |sum, (.., count)| sum.saturating_add(*count))
    }

    /// How many of a node's tasks have CPUs of their own.
    pub(super) fn with_cpus(&self, tasks: u32) -> u32 {
        if self.overcommit { 1 } else { tasks }
    }

    /// What `tasks` tasks take of a node, along with `job_gpus` of the GPUs asked for per job.
    /// [`MemoryDemand::All`] counts as none here, since its size is the node's.
    pub fn need(&self, tasks: u32, job_gpus: u32) -> NodeNeed {
        let gpus = match self.gpus {
            GpuDemand::OnEachNode(count) => count.into(),
            GpuDemand::ForEachTask(count) => u64::from(count) * u64::from(tasks),
            GpuDemand::SharedBy(each) => tasks.div_ceil(each).into(),
            GpuDemand::InAll(_) => job_gpus.into(),
        };
        let for_tasks = u64::from(self.with_cpus(tasks)) * u64::from(self.cpus_per_task);
        let cpus =
            for_tasks.max(gpus.saturating_mul(self.cpus_per_gpu.into())).max(self.min_cpus.into());
        NodeNeed { cpus, gpus, memory: self.memory_for(1, cpus, gpus) }
    }

    /// The least that the job takes of any node that it is on.
    pub fn least(&self) -> NodeNeed {
        self.need(self.tasks_per_node.0, 1)
    }

    /// As [`least`](Self::least), for a comparison with the nodes' summaries.
    pub(super) fn summary(&self) -> NodeSummary {
        let NodeNeed { cpus, gpus, memory } = self.least();
        NodeSummary { cpus, gpus, memory, is_whole: self.whole_nodes }
    }

    /// The least that the job takes on all its nodes together.
    pub fn totals(&self) -> Totals {
        let narrow = |count: u64| count.try_into().unwrap_or(u32::MAX);
        let nodes = u64::from(self.min_nodes);
        let tasks = self.tasks.map_or(nodes * u64::from(self.tasks_per_node.0), u64::from);
        let gpus = match self.gpus {
            GpuDemand::OnEachNode(count) => nodes * u64::from(count),
            GpuDemand::ForEachTask(count) => tasks.saturating_mul(count.into()),
            GpuDemand::SharedBy(each) => tasks.div_ceil(each.into()),
            GpuDemand::InAll(count) => count.into(),
        };
        let with_cpus = if self.overcommit { nodes } else { tasks };
        let cpus = (with_cpus.saturating_mul(self.cpus_per_task.into()))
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
            MemoryDemand::Uncounted(_) | MemoryDemand::All => 0,
            MemoryDemand::PerNode(each) => each.0.saturating_mul(nodes),
            MemoryDemand::PerCpu(each) => each.0.saturating_mul(cpus),
            MemoryDemand::PerGpu(each) => each.0.saturating_mul(gpus),
        })
    }
}

fn memory(asked: Option<v1::Memory>) -> MemoryDemand {
    match asked.filter(|memory| memory.mib > 0).map(|memory| (memory.per(), Mib(memory.mib))) {
        None => MemoryDemand::All,
        Some((memory::Per::Node, each)) => MemoryDemand::PerNode(each),
        Some((memory::Per::Cpu, each)) => MemoryDemand::PerCpu(each),
        Some((memory::Per::Gpu, each)) => MemoryDemand::PerGpu(each),
    }
}

fn gpus(asked: &Resources) -> GpuDemand {
    match asked.gpus.as_ref().filter(|gpus| gpus.count > 0).map(|gpus| (gpus.per(), gpus.count)) {
        None => GpuDemand::OnEachNode(0),
        Some((gpu_request::Per::Node | gpu_request::Per::Socket, count)) => {
            GpuDemand::OnEachNode(count)
        }
        Some((gpu_request::Per::Task, count)) => GpuDemand::ForEachTask(count),
        Some((gpu_request::Per::Job, count)) => match asked.tasks_per_gpu {
            Some(tasks @ 1..) => GpuDemand::SharedBy(tasks),
            _ => GpuDemand::InAll(count),
        },
    }
}

pub(super) fn is_model(wanted: &str, model: &str) -> bool {
    wanted.is_empty() || model.eq_ignore_ascii_case(wanted)
}

/// The nodes to choose from, if `--nodelist` names more than `--nodes` allows.
fn node_choice(asked: &Resources, layout: &ClusterLayout) -> Option<Vec<NodePosition>> {
    let most = asked.max_nodes.filter(|_| asked.task_nodes.is_empty())? as usize;
    Some(resolve(&asked.required_nodes, layout).0).filter(|named| named.len() > most)
}

/// How often a host list names each existing node, and whether it names any other.
fn task_nodes(hosts: &str, layout: &ClusterLayout) -> (BTreeMap<NodePosition, u32>, bool) {
    let mut counts = BTreeMap::new();
    if hosts.is_empty() {
        return (counts, false);
    }
    let Ok(names) = hostlist::expand(hosts) else { return (counts, true) };
    charge(Work::Name, names.len());
    let nodes = names.iter().filter_map(|name| layout.find_node(name));
    let known = nodes.map(|node| *counts.entry(node).or_default() += 1).count();
    (counts, known < names.len())
}

/// The existing nodes of a host list, and whether the list names any node that does not exist.
fn resolve(hosts: &str, layout: &ClusterLayout) -> (Vec<NodePosition>, bool) {
    let named = (!hosts.is_empty()).then(|| layout.resolve(hosts).ok()).flatten();
    named.map(|named| (named.nodes.clone(), named.unknown.is_some())).unwrap_or_default()
}
