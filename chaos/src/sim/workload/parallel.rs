//! The jobs and steps that say how they are to be laid out, and those with several components.

use std::collections::BTreeSet;

use muster_proto::v1::gpu_request::Per;
use muster_proto::v1::{
    Counted, GpuRequest, Hint, JobSpec, Resources, StartStep, Submit, Switches,
};
use muster_slurm::shape::settle_gpus;

use super::{WorkloadInputs, jobs};
use crate::sim::pick;

pub fn submit(draw: &mut WorkloadInputs) -> Submit {
    let mut job = jobs::submit(draw);
    let spec = job.spec.get_or_insert_default();
    match draw.rng.u32(..12) {
        0 => {
            shrink(draw, spec);
            job.components = (0..draw.rng.u32(1..3)).map(|_| later_component(draw)).collect();
        }
        1..5 => {
            // A job that is too large is accepted if it is held, or before an upgrade brings in
            // `MaxCPUsPerNode`. It would then wait for ever.
            spec.hold = false;
            if spec.partitions.last().is_some_and(|name| name == "own") {
                spec.partitions.push("all".into());
            }
            let asked = spec.resources.get_or_insert_default();
            asked.cpus_per_task = Some(pick(&mut draw.rng, &[1, 1, 2]));
            // GPUs come last, since their options must agree with the others.
            let options = [cores, spacing, network, shards, gpus];
            let chosen = (0..draw.rng.u32(1..3)).map(|_| draw.rng.usize(..options.len()));
            for index in BTreeSet::from_iter(chosen) {
                options[index](draw, asked);
            }
        }
        _ => {}
    }
    job
}

fn later_component(draw: &mut WorkloadInputs) -> JobSpec {
    let mut spec = jobs::submit(draw).spec.unwrap_or_default();
    shrink(draw, &mut spec);
    spec.dependency.clear();
    spec
}

/// Components are small, so that moving them to another partition never makes them crowd each other.
fn shrink(draw: &mut WorkloadInputs, spec: &mut JobSpec) {
    spec.array.clear();
    let asked = spec.resources.get_or_insert_default();
    asked.cpus_per_task = Some(draw.rng.u32(1..3));
    asked.memory = None;
    asked.exclusive = false;
    asked.constraint.clear();
    if draw.one_in(8) {
        shards(draw, asked);
    }
}

fn cores(draw: &mut WorkloadInputs, asked: &mut Resources) {
    asked.tasks = Some(draw.rng.u32(2..5));
    match draw.rng.u32(..8) {
        0 | 1 => asked.set_hint(pick(
            &mut draw.rng,
            &[Hint::ComputeBound, Hint::MemoryBound, Hint::Multithread, Hint::Nomultithread],
        )),
        2 => asked.threads_per_core = Some(draw.rng.u32(1..3)),
        3 => asked.tasks_per_core = Some(draw.rng.u32(1..3)),
        4 => asked.tasks_per_socket = Some(draw.rng.u32(1..3)),
        5 => (asked.sockets_per_node, asked.cores_per_socket) = (Some(2), Some(draw.rng.u32(1..3))),
        6 => asked.system_cores = Some(draw.rng.u32(1..3)),
        _ => (asked.overcommit, asked.tasks) = (true, Some(draw.rng.u32(2..20))),
    }
}

fn spacing(draw: &mut WorkloadInputs, asked: &mut Resources) {
    let nodes = draw.rng.u32(2..4);
    asked.min_nodes = Some(nodes);
    asked.max_nodes = Some(nodes + draw.rng.u32(..2));
    asked.tasks = Some(nodes + draw.rng.u32(..4));
    match draw.rng.u32(..7) {
        0..3 => asked.contiguous = true,
        3 => (asked.spread, asked.min_nodes) = (true, None),
        4 => asked.prefers_min_nodes = true,
        5 => {
            let kinds = ["cyclic", "block:block", "cyclic:fcyclic", "plane=2", "block,pack"];
            asked.distribution = pick(&mut draw.rng, &kinds).into();
        }
        _ => {
            (asked.min_nodes, asked.max_nodes, asked.tasks) = (Some(2), Some(2), Some(3));
            asked.distribution = "arbitrary".into();
            asked.task_nodes = "n3,n2,n3".into();
            asked.required_nodes = "n[2-3]".into();
        }
    }
}

/// Each option bears on one kind of topology, and is sent to sites of every kind.
fn network(draw: &mut WorkloadInputs, asked: &mut Resources) {
    let nodes = pick(&mut draw.rng, &[2, 2, 2, 3, 4]);
    (asked.min_nodes, asked.max_nodes) = (Some(nodes), Some(nodes));
    asked.tasks = asked.tasks.max(Some(nodes));
    if draw.rng.bool() {
        asked.switches = Some(Switches { count: 1, wait_s: Some(draw.rng.u32(1..4)) });
    } else {
        asked.segment = Some(draw.rng.u32(1..3));
    }
}

/// The options are read together as `sbatch` reads them, and dropped if they contradict each other.
fn gpus(draw: &mut WorkloadInputs, asked: &mut Resources) {
    let request = |per: Per, count| GpuRequest { count, per: per.into(), ..<_>::default() };
    let mut paired =
        Resources { near_gpus: draw.one_in(3).then(|| draw.rng.bool()), ..asked.clone() };
    let each = draw.rng.u32(1..3);
    let given = match draw.rng.u32(..5) {
        0 => vec![request(Per::Job, 2), request(Per::Node, each)],
        1 => vec![request(Per::Job, 2), request(Per::Task, each)],
        2 => vec![request(Per::Node, 2), request(Per::Task, each)],
        3 => {
            paired.sockets_per_node = Some(each);
            vec![request(Per::Socket, 1)]
        }
        _ => {
            paired.tasks_per_gpu = Some(2);
            vec![request(pick(&mut draw.rng, &[Per::Job, Per::Node]), each)]
        }
    };
    if settle_gpus(&mut paired, given).is_ok() {
        *asked = paired;
    }
}

fn shards(draw: &mut WorkloadInputs, asked: &mut Resources) {
    asked.gpus = None;
    let count = draw.rng.u64(1..3);
    asked.counted = vec![Counted { name: "shard".into(), model: String::new(), count }];
}

pub fn start_step(draw: &mut WorkloadInputs) -> StartStep {
    let mut step = step(draw);
    if let Some((ids, owner)) = draw.rng.choice(&draw.heterogeneous).cloned()
        && draw.rng.bool()
    {
        draw.uid = owner;
        let first = draw.rng.u64(ids.clone());
        step.job = first;
        let others = Vec::from_iter(ids.filter(|id| *id > first && !draw.one_in(4)));
        step.components = others.into_iter().map(|job| step_of(draw, job)).collect();
    } else if draw.one_in(8) {
        step.spec.get_or_insert_default().resources.get_or_insert_default().tasks = Some(1);
        step.components = vec![step_of(draw, step.job)];
    }
    step
}

fn step_of(draw: &mut WorkloadInputs, job: u64) -> StartStep {
    let uid = draw.uid;
    let mut step = StartStep { job, ..step(draw) };
    step.spec.get_or_insert_default().resources.get_or_insert_default().tasks = Some(1);
    draw.uid = uid;
    step
}

fn step(draw: &mut WorkloadInputs) -> StartStep {
    let mut step = jobs::start_step(draw);
    let asked = step.spec.get_or_insert_default().resources.get_or_insert_default();
    match draw.rng.u32(..20) {
        0 => asked.threads_per_core = Some(1),
        1 => asked.tasks_per_core = Some(1),
        2 => asked.packs = Some(draw.rng.bool()),
        3 => asked.overcommit = true,
        4 => asked.tasks_per_gpu = Some(1),
        _ => {}
    }
    step
}
