//! Fits a step into its job's allocation, around the steps that are running there.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{
    Config, JobSpec, Refusal, Share, StepResources, StepShare, gpu_request, memory,
};
use muster_slurm::cost::{Work, charge};
use muster_slurm::limits::{NODE_CPUS, STEPS_AT_ONCE};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::hostlist;

use crate::facts::JobRun;

/// Places a step. A step that could never fit is refused with the reason, and a step that does not
/// fit now with `NodesBusy`.
pub fn place_step(
    config: &Config,
    job: &JobSpec,
    run: &JobRun,
    asked: &StepResources,
) -> Result<Vec<StepShare>, Refusal> {
    charge(Work::Entry, run.allocation.shares.len());
    if asked.overcommit {
        check_tasks(config, asked.tasks.unwrap_or(0).into(), run.allocation.shares.len())?;
    }
    let (required, mut allowed) = nodes(run, asked)?;
    let inherited = job.resources.as_ref().and_then(|job| job.cpus_per_task);
    if let Some(cpus_per_task) = fills_with(job, asked) {
        for share in &mut allowed {
            share.tasks = (share.cpus.len() as u32 / cpus_per_task.max(1)).max(1);
        }
    }
    let mut demand = StepDemand::new(job, run, asked, required, &allowed)?;
    demand.cpus_per_task = asked.cpus_per_task.or(inherited).unwrap_or(1);
    if asked.cpus_per_task.is_none() && demand.fit(&allowed).is_err() {
        // The step has more tasks than the job planned for, so each task gets one CPU.
        demand.cpus_per_task = 1;
    }
    let alone = demand.fit(&allowed).map_err(refuse)?;
    check_tasks(config, alone.iter().map(|share| u64::from(share.tasks)).sum(), alone.len())?;
    let shares = if asked.overlap {
        alone
    } else {
        demand.fit(&left(run, &allowed, demand.is_exact())).or(Err(refuse(Code::NodesBusy)))?
    };
    if is_at_limit(run, &shares) {
        Err(refuse(Code::NodesBusy))
    } else {
        Ok(rank(shares, run, asked.plane))
    }
}

/// As in Slurm, `MaxTasksPerNode` limits the mean over a step's nodes.
fn check_tasks(config: &Config, tasks: u64, nodes: usize) -> Result<(), Refusal> {
    match u64::from(config.max_tasks_per_node) * nodes as u64 {
        most @ 1.. if tasks > most => Err(refuse(Code::InvalidTaskCount)),
        _ => Ok(()),
    }
}

/// Whether one of these nodes already runs the most steps of this job that it may. Each step takes
/// a process and descriptors that none of the job's limits count.
fn is_at_limit(run: &JobRun, shares: &[Share]) -> bool {
    if run.steps.len() < STEPS_AT_ONCE {
        return false;
    }
    let mut counts = vec![0; run.allocation.shares.len()];
    let places = run.steps.values().flat_map(|step| step.nodes()).filter_map(|it| run.place_of(it));
    places.for_each(|place| counts[place] += 1);
    charge(Work::Glance, counts.iter().sum());
    let mut places = shares.iter().filter_map(|share| run.place_of(&share.node));
    places.any(|place| counts[place] >= STEPS_AT_ONCE + run.allocation.shares[place].cpus.len())
}

/// As in Slurm, a step with CPUs per task and no count of tasks gets as many tasks as fit. Returns
/// the CPUs per task of such a step.
fn fills_with(job: &JobSpec, asked: &StepResources) -> Option<u32> {
    let uncounted = job.resources.as_ref().filter(|job| job.tasks.or(job.tasks_per_node).is_none());
    let cpus_per_task = asked.cpus_per_task.or(uncounted.and_then(|job| job.cpus_per_task));
    cpus_per_task.filter(|_| asked.tasks.or(asked.tasks_per_node).is_none())
}

/// How many nodes are required, and the job's shares that the step may use, the required ones first.
fn nodes(run: &JobRun, asked: &StepResources) -> Result<(usize, Vec<Share>), Refusal> {
    let expand = |hosts| {
        hostlist::expand(hosts)
            .map(BTreeSet::from_iter)
            .map_err(|error| refuse_with(Code::InvalidNodeName, error.to_string()))
    };
    let required = expand(&asked.required_nodes)?;
    let excluded = expand(&asked.excluded_nodes)?;
    let allowed = run
        .allocation
        .shares
        .iter()
        .skip(asked.relative as usize)
        .filter(|share| !excluded.contains(&share.node));
    let (mut first, rest): (Vec<_>, Vec<_>) =
        allowed.cloned().partition(|share| required.contains(&share.node));
    if first.len() < required.len() {
        return Err(refuse(Code::NoSuchNodes));
    }
    // A node list without a count of nodes means exactly those nodes.
    if required.is_empty() || asked.max_nodes.or(asked.min_nodes) > Some(required.len() as u32) {
        first.extend(rest);
    }
    Ok((required.len(), first))
}

/// What the running steps leave of each share. Steps with `--overlap` take nothing.
fn left(run: &JobRun, shares: &[Share], is_exact: bool) -> Vec<Share> {
    let mut left: BTreeMap<_, _> =
        shares.iter().map(|share| (&*share.node, share.clone())).collect();
    for step in run.steps.values() {
        charge(Work::Glance, step.shares.len());
        let Some(asked) = step.spec.resources.as_ref().filter(|asked| !asked.overlap) else {
            continue;
        };
        for held in step.parts().filter(|held| !step.progress.ended.contains_key(&held.node)) {
            let Some(share) = left.get_mut(&*held.node) else { continue };
            share.cpus.retain(|cpu| is_exact && held.cpus.binary_search(cpu).is_err());
            share.gpus.retain(|gpu| asked.gpus.is_none() || held.gpus.binary_search(gpu).is_err());
            // A share with 0 MiB means that memory is not counted, so a share that is used up keeps
            // 1 MiB.
            share.memory_mib =
                share.memory_mib.saturating_sub(held.memory_mib).max(share.memory_mib.min(1));
        }
    }
    shares.iter().filter_map(|share| left.remove(&*share.node)).collect()
}

struct StepDemand<'a> {
    asked: &'a StepResources,
    required: usize,
    /// The step takes as many nodes in this range as it can.
    nodes: std::ops::RangeInclusive<usize>,
    tasks: StepTaskCount,
    cpus_per_task: u32,
}

#[derive(Clone, Copy)]
enum StepTaskCount {
    InAll(u32),
    OnEachNode(u32),
    /// Each node gets as many tasks as the job's share there has.
    AsPlanned,
}

impl<'a> StepDemand<'a> {
    fn new(
        job: &JobSpec,
        run: &JobRun,
        asked: &'a StepResources,
        required: usize,
        allowed: &[Share],
    ) -> Result<Self, Refusal> {
        let least = asked.min_nodes.map(|count| count as usize);
        let most = asked.max_nodes.or(asked.min_nodes);
        if let Some(least) = least.filter(|least| *least > run.allocation.shares.len()) {
            let detail =
                format!("Only allocated {} nodes asked for {least}", run.allocation.shares.len());
            return Err(refuse_with(Code::InvalidNodeCount, detail));
        }
        let most = most.map_or(allowed.len(), |most| allowed.len().min(most as usize));
        let planned_evenly = job.resources.as_ref().is_some_and(|job| job.tasks_per_node.is_some());
        let tasks = match (asked.tasks, asked.tasks_per_node) {
            (Some(tasks), _) => StepTaskCount::InAll(tasks),
            (None, Some(each)) => StepTaskCount::OnEachNode(each),
            (None, None) if fills_with(job, asked).is_some() => StepTaskCount::AsPlanned,
            (None, None)
                if least.is_none() || planned_evenly || most == run.allocation.shares.len() =>
            {
                StepTaskCount::AsPlanned
            }
            (None, None) => StepTaskCount::OnEachNode(1),
        };
        let nodes = match tasks {
            StepTaskCount::InAll(tasks) => {
                least.unwrap_or(1).min(tasks as usize)..=most.min(tasks as usize)
            }
            StepTaskCount::OnEachNode(_) | StepTaskCount::AsPlanned => {
                least.unwrap_or(most).max(1)..=most
            }
        };
        // If the list has more nodes than the step takes, the step chooses among them.
        let required = if required > *nodes.end() { 0 } else { required };
        Ok(Self { asked, required, nodes, tasks, cpus_per_task: 1 })
    }

    fn is_exact(&self) -> bool {
        self.asked.exact || self.asked.cpus_per_task.is_some()
    }

    fn fit(&self, room: &[Share]) -> Result<Vec<Share>, Code> {
        let mut offers = Vec::new();
        let mut shortfall = Code::NoSuchNodes;
        for (index, share) in room.iter().enumerate() {
            match self.capacity(share) {
                Ok(capacity) => offers.push((share, capacity)),
                Err(code) if index < self.required => return Err(code),
                Err(code) => shortfall = code,
            }
        }
        if offers.len() < *self.nodes.start() {
            return Err(shortfall);
        }
        let width = offers.len().min(*self.nodes.end());
        let holds = |offers: &[(&Share, u32)]| match self.tasks {
            StepTaskCount::InAll(tasks) => {
                offers[..width].iter().map(|(_, capacity)| capacity).sum::<u32>() >= tasks
            }
            StepTaskCount::OnEachNode(_) | StepTaskCount::AsPlanned => true,
        };
        if !holds(&offers) {
            offers[self.required..].sort_by_key(|(_, capacity)| std::cmp::Reverse(*capacity));
        }
        let (room, capacities): (Vec<_>, Vec<_>) = offers[..width].iter().copied().unzip();
        let tasks = match self.tasks {
            StepTaskCount::InAll(tasks) => {
                round_robin(tasks, &capacities).ok_or(Code::TooManyCpus)?
            }
            StepTaskCount::OnEachNode(_) | StepTaskCount::AsPlanned => capacities,
        };
        let gpus = match self.asked.gpus.as_ref().filter(|gpus| gpus.per() == gpu_request::Per::Job)
        {
            Some(gpus) => round_robin(
                gpus.count,
                &Vec::from_iter(room.iter().map(|share| share.gpus.len() as u32)),
            )
            .ok_or(Code::InvalidGres)?,
            None => vec![0; width],
        };
        room.into_iter()
            .zip(tasks)
            .zip(gpus)
            .map(|((room, tasks), gpus)| self.share(room, tasks, gpus))
            .collect()
    }

    /// The most tasks that the step could put in this room.
    fn capacity(&self, room: &Share) -> Result<u32, Code> {
        let (least, most) = match self.tasks {
            StepTaskCount::InAll(tasks) => {
                (1, self.asked.tasks_per_node.unwrap_or(tasks).min(NODE_CPUS))
            }
            StepTaskCount::OnEachNode(each) => (each, each),
            StepTaskCount::AsPlanned => (room.tasks, room.tasks),
        };
        self.need(room, least, 0)?;
        let mut fitting = least;
        let mut too_many = most.max(least) + 1;
        while fitting + 1 < too_many {
            match fitting.midpoint(too_many) {
                tasks if self.need(room, tasks, 0).is_ok() => fitting = tasks,
                tasks => too_many = tasks,
            }
        }
        Ok(fitting)
    }

    /// The CPUs, GPUs and memory that these tasks take, with `step_gpus` of those asked for per step.
    fn need(&self, room: &Share, tasks: u32, step_gpus: u32) -> Result<(usize, usize, u64), Code> {
        let wanted = tasks as usize * self.cpus_per_task as usize;
        if room.cpus.is_empty()
            || tasks > NODE_CPUS
            || wanted > room.cpus.len() && !self.asked.overcommit
        {
            return Err(Code::TooManyCpus);
        }
        let cpus = if self.is_exact() { wanted.min(room.cpus.len()) } else { room.cpus.len() };
        let gpus = self.asked.gpus.as_ref().map_or(room.gpus.len(), |gpus| match gpus.per() {
            gpu_request::Per::Node => gpus.count as usize,
            gpu_request::Per::Task => gpus.count as usize * tasks as usize,
            gpu_request::Per::Job => step_gpus as usize,
        });
        let memory = self.asked.memory.filter(|_| room.memory_mib > 0).map_or(0, |memory| {
            match memory.per() {
                memory::Per::Node => memory.mib,
                memory::Per::Cpu => memory.mib.saturating_mul(cpus as u64),
                memory::Per::Gpu => memory.mib.saturating_mul(gpus as u64),
            }
        });
        match (gpus <= room.gpus.len(), memory <= room.memory_mib) {
            (false, _) => Err(Code::InvalidGres),
            (_, false) => Err(Code::InvalidMemory),
            _ => Ok((cpus, gpus, memory)),
        }
    }

    fn share(&self, room: &Share, tasks: u32, step_gpus: u32) -> Result<Share, Code> {
        let (cpus, gpus, memory_mib) = self.need(room, tasks, step_gpus)?;
        Ok(Share {
            node: room.node.clone(),
            cpus: room.cpus[..cpus].into(),
            gpus: room.gpus[..gpus].into(),
            memory_mib,
            tasks,
            counted: Vec::new(),
        })
    }
}

/// Deals out `count` items one at a time, skipping the positions that have reached their capacity.
fn round_robin(count: u32, capacities: &[u32]) -> Option<Vec<u32>> {
    let room: u64 = capacities.iter().copied().map(u64::from).sum();
    (u64::from(count) <= room).then(|| charge(Work::Item, count as usize))?;
    let mut dealt = vec![0; capacities.len()];
    let mut open = Vec::from_iter(0..capacities.len());
    let mut left = count as usize;
    while left > 0 {
        open.retain(|place| dealt[*place] < capacities[*place]);

        open.iter().take(left).for_each(|place| dealt[*place] += 1);
        left = left.saturating_sub(open.len());
    }
    Some(dealt)
}

/// Puts the shares in the job's order, and numbers their tasks `plane` at a time.
fn rank(mut shares: Vec<Share>, run: &JobRun, plane: u32) -> Vec<StepShare> {
    let order: BTreeMap<_, _> = run.nodes().zip(0..).collect();
    shares.sort_by_key(|share| order.get(&*share.node));
    let total = shares.iter().map(|share| share.tasks).sum();
    let mut unranked = 0..total;
    let mut ranks = vec![Vec::new(); shares.len()];
    charge(Work::Item, unranked.len());
    let mut open = Vec::from_iter(shares.iter().map(|share| share.tasks as usize).zip(&mut ranks));
    while !open.is_empty() {
        open.retain_mut(|(tasks, ranks)| {
            let room = *tasks - ranks.len();
            ranks.extend(unranked.by_ref().take(if plane == 0 {
                room
            } else {
                room.min(plane as usize)
            }));
            ranks.len() < *tasks
        });
    }
    shares
        .into_iter()
        .zip(ranks)
        .map(|(share, ranks)| StepShare { share: Some(share), ranks })
        .collect()
}
