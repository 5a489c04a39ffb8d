//! When and where each job ran, and the figures by which two such schedules are compared.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::{Config, Totals};
use muster_slurm::shrink::totals;
use muster_slurm::syntax::hostlist;
use muster_slurm::units::Time;

use super::{RecordedTaskId, coincide};
use crate::facts::Job;
use crate::index::ResourceAmounts;

/// An amount of CPUs and an amount of GPUs.
type CpusAndGpus = [u64; 2];

#[derive(Default)]
pub struct ClusterSchedule {
    pub(super) timelines: BTreeMap<RecordedTaskId, JobTimeline>,
    /// The cluster's size from each time on.
    pub(super) sizes: Vec<(Time, CpusAndGpus)>,
}

/// How one job fared. All fields but `runs` describe its first attempt.
pub(super) struct JobTimeline {
    pub account: String,
    pub partition: String,
    /// Empty if the nodes are not known.
    pub nodes: String,
    /// How long the job waited after it became eligible.
    pub waited: Duration,
    pub runs: Vec<(Time, Time, CpusAndGpus)>,
}

#[derive(Debug, Default, PartialEq)]
pub struct ScheduleMetrics {
    pub started: usize,
    /// The waits here and in the next two fields cover the jobs that started in both schedules.
    pub waits: WaitTimes,
    pub by_partition: BTreeMap<String, WaitTimes>,
    pub by_account: BTreeMap<String, WaitTimes>,
    /// Within the span, in thousandths: how busy the CPUs and any GPUs were, and each account's part
    /// of the CPU time.
    pub utilisation: [Option<u64>; 2],
    pub shares: BTreeMap<String, u64>,
    /// The time from the start of the span until the last job ended.
    pub length: Duration,
}

/// Waiting times, in ascending order.
#[derive(Debug, Default, PartialEq)]
pub struct WaitTimes(Vec<Duration>);

impl WaitTimes {
    pub fn mean(&self) -> Option<Duration> {
        self.0.iter().sum::<Duration>().checked_div(self.0.len() as u32)
    }

    /// Uses the nearest-rank method.
    pub fn percentile(&self, percent: usize) -> Option<Duration> {
        self.0.get((self.0.len() * percent).div_ceil(100).checked_sub(1)?).copied()
    }
}

impl ClusterSchedule {
    pub fn is_empty(&self) -> bool {
        self.timelines.is_empty()
    }

    pub(super) fn resize(&mut self, time: Time, config: &Config) {
        let cpus = config.nodes.iter().map(|node| u64::from(ResourceAmounts::capacity(node).cpus));
        let gpus = config.nodes.iter().flat_map(|node| &node.gpus).map(|it| u64::from(it.count));
        self.sizes.push((time, [cpus.sum(), gpus.sum()]));
    }

    pub(super) fn add(&mut self, task: RecordedTaskId, job: &Job, until: Time) {
        let Some(run) = job.run() else { return };
        let timeline = self.timelines.entry(task).or_insert_with(|| JobTimeline {
            account: job.spec.account.clone(),
            partition: run.allocation.partition.clone(),
            nodes: hostlist::fold(run.nodes()),
            waited: run.started.since(job.eligible.unwrap_or(job.submitted)),
            runs: Vec::new(),
        });
        let earlier = timeline.runs.len();
        run.each_size(until, |size| {
            let Totals { cpus, gpus, .. } = totals(&size.allocation.shares);
            timeline.runs.insert(earlier, (size.start, size.end, [cpus.into(), gpus.into()]));
        });
    }

    /// How many jobs started at the same time, and on the same nodes, in both.
    pub fn agreement(&self, other: &Self) -> usize {
        let agrees = |(task, own): &(&RecordedTaskId, &JobTimeline)| {
            other.timelines.get(task).is_some_and(|theirs| {
                coincide(own.runs[0].0, theirs.runs[0].0)
                    && (own.nodes == theirs.nodes
                        || own.nodes.is_empty()
                        || theirs.nodes.is_empty())
            })
        };
        self.timelines.iter().filter(agrees).count()
    }

    /// Jobs are put in the partitions and accounts that they have in `grouped_as`.
    pub fn figures(
        &self,
        other: &Self,
        grouped_as: &Self,
        (from, to): (Time, Time),
    ) -> ScheduleMetrics {
        let within = |start: Time, end: Time, amounts: CpusAndGpus| {
            amounts
                .map(|amount| end.min(to).since(start.max(from)).as_millis() * u128::from(amount))
        };
        let add = |a: [u128; 2], b: [u128; 2]| [a[0] + b[0], a[1] + b[1]];
        let mut figures =
            ScheduleMetrics { started: self.timelines.len(), ..ScheduleMetrics::default() };
        let mut used = BTreeMap::<&String, [u128; 2]>::new();
        for (task, timeline) in &self.timelines {
            let JobTimeline { account, partition, .. } =
                grouped_as.timelines.get(task).unwrap_or(timeline);
            for &(start, end, held) in &timeline.runs {
                let sum = used.entry(account).or_default();
                *sum = add(*sum, within(start, end, held));
                figures.length = figures.length.max(end.since(from));
            }
            if other.timelines.contains_key(task) {
                figures.waits.0.push(timeline.waited);
                figures.by_partition.entry(partition.clone()).or_default().0.push(timeline.waited);
                figures.by_account.entry(account.clone()).or_default().0.push(timeline.waited);
            }
        }
        let groups = figures.by_partition.values_mut().chain(figures.by_account.values_mut());
        groups.chain([&mut figures.waits]).for_each(|waits| waits.0.sort());

        let ends = self.sizes.iter().skip(1).map(|(time, _)| *time).chain([to]);
        let had = self.sizes.iter().zip(ends).map(|(&(start, size), end)| within(start, end, size));
        let had = had.fold([0; 2], add);
        let all = used.values().copied().fold([0; 2], add);
        let thousandths =
            |part: u128, whole: u128| Some((part * 1000 + whole / 2).checked_div(whole)? as u64);
        figures.utilisation = [0, 1].map(|unit| thousandths(all[unit], had[unit]));
        let shares =
            used.into_iter().map(|(name, own)| (name.clone(), thousandths(own[0], all[0])));
        figures.shares = shares.map(|(name, share)| (name, share.unwrap_or(0))).collect();
        figures
    }
}
