//! When and where each job ran, and the figures by which two such schedules are compared.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::Config;
use muster_slurm::syntax::hostlist;
use muster_slurm::units::Time;

use super::{Task, coincide};
use crate::state::{Job, Load};

/// Of CPUs, and of GPUs.
type Amounts = [u64; 2];

#[derive(Default)]
pub struct Schedule {
    pub(super) courses: BTreeMap<Task, Course>,
    /// What the cluster had from each time on.
    pub(super) sizes: Vec<(Time, Amounts)>,
}

/// How one job fared. All but `runs` are of its first attempt.
pub(super) struct Course {
    pub account: String,
    pub partition: String,
    /// Empty if they are not known.
    pub nodes: String,
    /// Since it could have started but for other jobs and limits.
    pub waited: Duration,
    pub runs: Vec<(Time, Time, Amounts)>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Figures {
    pub started: usize,
    /// These are of the jobs that started in both schedules.
    pub waits: Waits,
    pub by_partition: BTreeMap<String, Waits>,
    pub by_account: BTreeMap<String, Waits>,
    /// Within the span, in thousandths: how busy the CPUs and any GPUs were, and each account's part
    /// of the CPU time.
    pub utilisation: [Option<u64>; 2],
    pub shares: BTreeMap<String, u64>,
    /// From the start of the span until the last job ended.
    pub length: Duration,
}

/// In ascending order.
#[derive(Debug, Default, PartialEq)]
pub struct Waits(Vec<Duration>);

impl Waits {
    pub fn mean(&self) -> Option<Duration> {
        self.0.iter().sum::<Duration>().checked_div(self.0.len() as u32)
    }

    /// By the nearest rank.
    pub fn percentile(&self, percent: usize) -> Option<Duration> {
        self.0.get((self.0.len() * percent).div_ceil(100).checked_sub(1)?).copied()
    }
}

impl Schedule {
    pub fn is_empty(&self) -> bool {
        self.courses.is_empty()
    }

    pub(super) fn resize(&mut self, time: Time, config: &Config) {
        let cpus = config.nodes.iter().map(|node| u64::from(Load::capacity(node).cpus));
        let gpus = config.nodes.iter().flat_map(|node| &node.gpus).map(|it| u64::from(it.count));
        self.sizes.push((time, [cpus.sum(), gpus.sum()]));
    }

    pub(super) fn add(&mut self, task: Task, job: &Job, until: Time) {
        let Some(run) = job.run() else { return };
        let course = self.courses.entry(task).or_insert_with(|| Course {
            account: job.spec.account.clone(),
            partition: run.allocation.partition.clone(),
            nodes: hostlist::fold(run.nodes()),
            waited: run.started.since(job.eligible.unwrap_or(job.submitted)),
            runs: Vec::new(),
        });
        let shares = run.allocation.shares.iter();
        let held = shares.fold([0; 2], |[cpus, gpus], share| {
            [cpus + share.cpus.len() as u64, gpus + share.gpus.len() as u64]
        });
        course.runs.push((run.started, until, held));
    }

    /// How many jobs started at the same time, and on the same nodes, in both.
    pub fn agreement(&self, other: &Self) -> usize {
        let agrees = |(task, own): &(&Task, &Course)| {
            other.courses.get(task).is_some_and(|theirs| {
                coincide(own.runs[0].0, theirs.runs[0].0)
                    && (own.nodes == theirs.nodes
                        || own.nodes.is_empty()
                        || theirs.nodes.is_empty())
            })
        };
        self.courses.iter().filter(agrees).count()
    }

    /// Jobs are put in the partitions and accounts that they have in `grouped_as`.
    pub fn figures(&self, other: &Self, grouped_as: &Self, (from, to): (Time, Time)) -> Figures {
        let within = |start: Time, end: Time, amounts: Amounts| {
            amounts
                .map(|amount| end.min(to).since(start.max(from)).as_millis() * u128::from(amount))
        };
        let add = |a: [u128; 2], b: [u128; 2]| [a[0] + b[0], a[1] + b[1]];
        let mut figures = Figures { started: self.courses.len(), ..Figures::default() };
        let mut used = BTreeMap::<&String, [u128; 2]>::new();
        for (task, course) in &self.courses {
            let Course { account, partition, .. } = grouped_as.courses.get(task).unwrap_or(course);
            for &(start, end, held) in &course.runs {
                let sum = used.entry(account).or_default();
                *sum = add(*sum, within(start, end, held));
                figures.length = figures.length.max(end.since(from));
            }
            if other.courses.contains_key(task) {
                figures.waits.0.push(course.waited);
                figures.by_partition.entry(partition.clone()).or_default().0.push(course.waited);
                figures.by_account.entry(account.clone()).or_default().0.push(course.waited);
            }
        }
        let groups = figures.by_partition.values_mut().chain(figures.by_account.values_mut());
        groups.chain([&mut figures.waits]).for_each(|waits| waits.0.sort());

        let ends = self.sizes.iter().skip(1).map(|(time, _)| *time).chain([to]);
        let had = self.sizes.iter().zip(ends).map(|(&(start, size), end)| within(start, end, size));
        let (had, all) = (had.fold([0; 2], add), used.values().copied().fold([0; 2], add));
        let thousandths =
            |part: u128, whole: u128| Some((part * 1000 + whole / 2).checked_div(whole)? as u64);
        figures.utilisation = [0, 1].map(|unit| thousandths(all[unit], had[unit]));
        let shares =
            used.into_iter().map(|(name, own)| (name.clone(), thousandths(own[0], all[0])));
        figures.shares = shares.map(|(name, share)| (name, share.unwrap_or(0))).collect();
        figures
    }
}
