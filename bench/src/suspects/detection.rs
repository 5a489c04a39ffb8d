//! Gives a month's jobs to the search. They are placed first come, first served on the lowest free nodes,
//! which is far quicker than the real scheduler and leaves the same kind of neighbours.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use muster_core::suspects::{Run, RunClass, Sample, search};
use muster_slurm::units::{Attempt, JobId, Time, Uid};

use super::month::{GPUS, MONTH_S, Month, MonthJob, PARTITIONS, node_name};

/// What the search made of some months.
#[derive(Clone, Copy, Debug, Default)]
pub struct Detection {
    pub jobs: usize,
    pub failures: usize,
    pub bad_nodes_found: usize,
    pub months_with_false_alarm: usize,
}

/// One partition's nodes, each a bit.
struct FirstFit {
    now_s: u32,
    idle: u128,
    running: BinaryHeap<Reverse<(u32, u128)>>,
}

impl FirstFit {
    /// Starts a job as soon as it fits. Returns its nodes and its end.
    fn start(&mut self, job: &MonthJob) -> (u128, u32) {
        self.now_s = self.now_s.max(job.submitted_s);
        while let Some(&Reverse((end_s, nodes))) = self.running.peek()
            && (end_s <= self.now_s || self.idle.count_ones() < job.nodes)
        {
            self.running.pop();
            self.now_s = self.now_s.max(end_s);
            self.idle |= nodes;
        }
        let before = self.idle;
        (0..job.nodes).for_each(|_| self.idle &= self.idle - 1);
        let (nodes, end_s) = (before ^ self.idle, self.now_s + job.runs_s);
        self.running.push(Reverse((end_s, nodes)));
        (nodes, end_s)
    }
}

impl Detection {
    pub fn add(&mut self, month: &Month) {
        let time = |seconds: u32| Time(i64::from(seconds) * 1000);
        let mut sample = Sample::new(Time(0), time(MONTH_S));
        let places_of = Vec::from_iter((0..PARTITIONS[1].end).map(|node| {
            let whole = sample.node(&node_name(node));
            let gpus = (0..GPUS).filter(|_| PARTITIONS[1].contains(&node));
            Vec::from_iter([whole].into_iter().chain(gpus.map(|gpu| sample.gpu(whole, gpu))))
        }));
        let mut partitions = PARTITIONS.map(|nodes| FirstFit {
            now_s: 0,
            idle: u128::MAX >> (128 - nodes.len()),
            running: BinaryHeap::new(),
        });
        for (id, job) in (1..).zip(&month.jobs) {
            let first = PARTITIONS[job.partition].start;
            let (mut bits, end_s) = match job.pinned {
                Some(node) => (1 << (node - first), job.submitted_s + job.runs_s),
                None => partitions[job.partition].start(job),
            };
            if end_s > MONTH_S {
                continue;
            }
            let mut places = Vec::new();
            let mut has_failed = job.fails_anywhere;
            while bits != 0 {
                let node = first + bits.trailing_zeros() as usize;
                places.extend_from_slice(&places_of[node]);
                has_failed |= month.is_victim(job, |bad| bad == node);
                bits &= bits - 1;
            }
            self.jobs += 1;
            self.failures += usize::from(has_failed);
            let nodes = job.nodes as usize;
            sample.add(Run {
                attempt: Attempt { job: JobId(id), number: 0 },
                class: RunClass::new(
                    Uid(job.user),
                    job.partition as u32,
                    nodes,
                    places.len() - nodes,
                ),
                program: job.program,
                array: JobId(job.array.into()),
                submitted: time(job.submitted_s),
                ended: time(end_s),
                places: places.into(),
                failure: has_failed.then(Box::default),
            });
        }
        let found = search(&mut sample, || {}).suspects;
        let named = Vec::from_iter(found.iter().map(|it| &sample.place(it.place).node));
        let bad = month.bad_nodes.map(node_name);
        self.bad_nodes_found += bad.iter().filter(|node| named.contains(node)).count();
        self.months_with_false_alarm += usize::from(named.iter().any(|node| !bad.contains(node)));
    }
}
