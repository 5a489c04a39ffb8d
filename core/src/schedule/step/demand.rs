//! What a step needs of its job's nodes, and how its tasks are divided among them.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use muster_proto::v1::selection::Unit;
use muster_proto::v1::{
    Config, Refusal, Resources, Share, StepResources, StepShare, gpu_request, memory,
};
use muster_slurm::limits::NODE_CPUS;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::shape;

use super::room::{StepNodes, StepRoom};
use crate::facts::JobRun;
use crate::index::{CoreRules, CoreUse, Hand, deal, largest};

#[derive(Clone)]
pub(super) struct StepDemand<'a> {
    asked: &'a StepResources,
    required: usize,
    /// The step takes as many nodes in this range as it can.
    nodes: RangeInclusive<usize>,
    tasks: StepTaskCount,
    cpus_per_task: u32,
    cores: CoreRules,
    /// Whether each node is filled before the next.
    packs: bool,
    /// Whether the step takes only the CPUs of its tasks, and not all that the job has.
    pub is_exact: bool,
}

#[derive(Clone, Copy)]
enum StepTaskCount {
    InAll(u32),
    OnEachNode(u32),
    /// Each node gets as many tasks as its room has.
    AsPlanned,
}

/// What some tasks take of one room.
struct StepNeed {
    cpus: usize,
    /// Those of `cpus` that only complete the tasks' cores.
    spare_cpus: usize,
    gpus: usize,
    memory_mib: u64,
}

impl<'a> StepDemand<'a> {
    /// A step that is to have as many tasks as fit notes their count in each of `nodes`.
    pub fn new(
        config: &Config,
        job: &Resources,
        run: &JobRun,
        asked: &'a StepResources,
        nodes: &mut StepNodes,
    ) -> Result<Self, Refusal> {
        let allocated = run.allocation.shares.len();
        let least = asked.min_nodes.map(|count| count as usize);
        if let Some(least) = least.filter(|least| *least > allocated) {
            let detail = format!("Only allocated {allocated} nodes asked for {least}");
            return Err(refuse_with(Code::InvalidNodeCount, detail));
        }
        let most = asked.max_nodes.or(asked.min_nodes);
        let most = most.map_or(nodes.rooms.len(), |most| nodes.rooms.len().min(most as usize));
        let cores = CoreRules::new(config, job).of_step(asked);
        let is_listed = !nodes.of_ranks.is_empty();
        let fills_with = fills_with(job, asked).filter(|_| !is_listed);
        if let Some(cpus_per_task) = fills_with {
            for StepRoom { share, threads } in &mut nodes.rooms {
                let cores = cores.on(*threads, cpus_per_task);
                share.tasks = cores.tasks_within(share.cpus.len() as u32).max(1);
            }
        }
        let planned_evenly = shape::tasks_per_node(job).is_some();
        let tasks = match (asked.tasks, asked.tasks_per_node) {
            _ if is_listed || fills_with.is_some() => StepTaskCount::AsPlanned,
            (Some(tasks), _) => StepTaskCount::InAll(tasks),
            (None, Some(each)) => StepTaskCount::OnEachNode(each),
            (None, None) if least.is_none() || planned_evenly || most == allocated => {
                StepTaskCount::AsPlanned
            }
            (None, None) => StepTaskCount::OnEachNode(1),
        };
        let width = match tasks {
            _ if is_listed => nodes.required..=nodes.required,
            StepTaskCount::InAll(tasks) => {
                let bundles = tasks.div_ceil(bundle(asked)) as usize;
                least.unwrap_or(1).min(bundles)..=most.min(bundles)
            }
            StepTaskCount::OnEachNode(_) | StepTaskCount::AsPlanned => {
                least.unwrap_or(most).max(1)..=most
            }
        };
        let packs_by_default = config.selection.is_some_and(|selection| selection.packs_steps);
        let cpus_per_task =
            asked.cpus_per_task.or(job.cpus_per_task).filter(|_| !asked.is_launcher);
        let demand = Self {
            asked,
            // If the list has more nodes than the step takes, the step chooses among them.
            required: if nodes.required > *width.end() { 0 } else { nodes.required },
            nodes: width,
            tasks,
            cpus_per_task: cpus_per_task.unwrap_or(1),
            cores,
            packs: asked.packs.unwrap_or(packs_by_default),
            is_exact: cpus_per_task.is_some() || asked.exact && !asked.is_launcher,
        };
        let inherits_cpus = asked.cpus_per_task.is_none() && job.cpus_per_task.is_some();
        if inherits_cpus && demand.fit(&nodes.rooms).is_err() {
            // The step has more tasks than the job planned for, so each task gets one CPU.
            return Ok(Self { cpus_per_task: 1, is_exact: asked.exact, ..demand });
        }
        Ok(demand.as_its_job(job, &nodes.rooms).unwrap_or(demand))
    }

    /// A step that asks for all the tasks of its job lays them out as `SLURM_TASKS_PER_NODE` says.
    fn as_its_job(&self, job: &Resources, rooms: &[StepRoom]) -> Option<Self> {
        let planned = || rooms.iter().map(|room| room.share.tasks);
        let is_same = rooms.len() > 1
            && *self.nodes.end() == rooms.len()
            && !self.packs
            && self.cpus_per_task == job.cpus_per_task.unwrap_or(1)
            && matches!(self.tasks, StepTaskCount::InAll(tasks) if tasks == planned().sum::<u32>())
            && self.asked.tasks_per_node.is_none_or(|most| planned().all(|tasks| tasks <= most));
        let nodes = rooms.len()..=rooms.len();
        let same =
            is_same.then(|| Self { tasks: StepTaskCount::AsPlanned, nodes, ..self.clone() })?;
        same.fit(rooms).is_ok().then_some(same)
    }

    /// The step's parts, without their ranks.
    pub fn fit(&self, rooms: &[StepRoom]) -> Result<Vec<StepShare>, Code> {
        let mut offers = Vec::new();
        let mut shortfall = Code::NoSuchNodes;
        for (index, room) in rooms.iter().enumerate() {
            match self.capacity(room) {
                Ok(capacity) => offers.push((room, capacity)),
                Err(code) if index < self.required => return Err(code),
                Err(code) => shortfall = code,
            }
        }
        if offers.len() < *self.nodes.start() {
            return Err(shortfall);
        }
        let width = offers.len().min(*self.nodes.end());
        let holds = |offers: &[(&StepRoom, u32)]| match self.tasks {
            StepTaskCount::InAll(tasks) => {
                offers[..width].iter().map(|(_, capacity)| capacity).sum::<u32>() >= tasks
            }
            StepTaskCount::OnEachNode(_) | StepTaskCount::AsPlanned => true,
        };
        if !holds(&offers) {
            offers[self.required..].sort_by_key(|(_, capacity)| Reverse(*capacity));
        }
        holds(&offers).then_some(()).ok_or(Code::TooManyCpus)?;
        let (rooms, capacities): (Vec<_>, Vec<_>) = offers[..width].iter().copied().unzip();
        let tasks = match self.tasks {
            StepTaskCount::InAll(tasks) => {
                let each = bundle(self.asked);
                let stride = if self.packs { u32::MAX } else { each };
                let least = |most: u32| most.min(if self.packs { each } else { 0 });
                let hands =
                    capacities.iter().map(|&most| Hand { least: least(most), most, stride });
                deal(tasks, &Vec::from_iter(hands))
            }
            StepTaskCount::OnEachNode(_) | StepTaskCount::AsPlanned => capacities,
        };
        let in_all = self.asked.gpus.as_ref().filter(|gpus| gpus.per() == gpu_request::Per::Job);
        let in_all = in_all.filter(|_| self.asked.tasks_per_gpu.is_none()).map_or(0, |it| it.count);
        let hands = rooms.iter().map(|room| Hand::up_to(room.share.gpus.len() as u32));
        let gpus = deal(in_all, &Vec::from_iter(hands));
        (gpus.iter().sum::<u32>() == in_all).then_some(()).ok_or(Code::InvalidGres)?;
        let parts = rooms.into_iter().zip(tasks).zip(gpus);
        parts.map(|((room, tasks), gpus)| self.part(room, tasks, gpus)).collect()
    }

    /// The most tasks that the step could put in this room.
    fn capacity(&self, room: &StepRoom) -> Result<u32, Code> {
        let (least, most) = match self.tasks {
            StepTaskCount::InAll(tasks) => {
                (1, self.asked.tasks_per_node.unwrap_or(tasks).min(NODE_CPUS))
            }
            StepTaskCount::OnEachNode(each) => (each, each),
            StepTaskCount::AsPlanned => (room.share.tasks, room.share.tasks),
        };
        self.need(room, least, 0)?;
        Ok(largest(least, most, |tasks| self.need(room, tasks, 0).is_ok()))
    }

    fn cores_in(&self, room: &StepRoom) -> CoreUse {
        self.cores.on(room.threads, self.cpus_per_task)
    }

    /// `step_gpus` are this room's part of the GPUs that were asked for per step.
    fn need(&self, room: &StepRoom, tasks: u32, step_gpus: u32) -> Result<StepNeed, Code> {
        let StepRoom { share, threads } = room;
        let cores = self.cores_in(room);
        let free = share.cpus.len();
        let wanted = cores.held(tasks, 0) as usize;
        if free == 0 || tasks > NODE_CPUS || wanted > free && !self.asked.overcommit {
            return Err(Code::TooManyCpus);
        }
        let granule = if self.cores.unit == Unit::Cpu { 1 } else { (*threads).max(1) as usize };
        let cpus = if self.is_exact { wanted.next_multiple_of(granule).min(free) } else { free };
        let visible = cores.visible(cpus as u32) as usize;
        let for_tasks = tasks as usize * self.cpus_per_task as usize;
        let counted = if self.is_exact { for_tasks.min(visible) } else { visible };
        let gpus = self.asked.gpus.as_ref().map_or(share.gpus.len(), |gpus| match gpus.per() {
            gpu_request::Per::Node | gpu_request::Per::Socket => gpus.count as usize,
            gpu_request::Per::Task => gpus.count as usize * tasks as usize,
            gpu_request::Per::Job => {
                self.asked.tasks_per_gpu.map_or(step_gpus, |each| tasks.div_ceil(each.max(1)))
                    as usize
            }
        });
        let memory_mib = self.asked.memory.filter(|_| share.memory_mib > 0).map_or(0, |memory| {
            match memory.per() {
                memory::Per::Node => memory.mib,
                memory::Per::Cpu => memory.mib.saturating_mul(counted as u64),
                memory::Per::Gpu => memory.mib.saturating_mul(gpus as u64),
            }
        });
        match (gpus <= share.gpus.len(), memory_mib <= share.memory_mib) {
            (false, _) => Err(Code::InvalidGres),
            (_, false) => Err(Code::InvalidMemory),
            _ => Ok(StepNeed { cpus, spare_cpus: cpus - counted, gpus, memory_mib }),
        }
    }

    fn part(&self, room: &StepRoom, tasks: u32, step_gpus: u32) -> Result<StepShare, Code> {
        let StepNeed { cpus, spare_cpus, gpus, memory_mib } = self.need(room, tasks, step_gpus)?;
        let share = Share {
            node: room.share.node.clone(),
            cpus: room.share.cpus[..cpus].into(),
            gpus: room.share.gpus[..gpus].into(),
            memory_mib,
            tasks,
            idle_threads: cpus as u32 - self.cores_in(room).visible(cpus as u32),
            shared_gpu: room.share.shared_gpu,
            ..Share::default()
        };
        Ok(StepShare { share: Some(share), ranks: Vec::new(), spare_cpus: spare_cpus as u32 })
    }
}

/// As in Slurm, a step with CPUs per task and no count of tasks gets as many tasks as fit. Returns
/// the CPUs per task of such a step.
fn fills_with(job: &Resources, asked: &StepResources) -> Option<u32> {
    let of_job = job.cpus_per_task.filter(|_| !shape::counts_tasks(job) && !asked.is_launcher);
    asked.cpus_per_task.or(of_job).filter(|_| asked.tasks.or(asked.tasks_per_node).is_none())
}

/// The tasks that stay together, because they share a GPU.
fn bundle(asked: &StepResources) -> u32 {
    asked.tasks_per_gpu.unwrap_or(1).max(1)
}
