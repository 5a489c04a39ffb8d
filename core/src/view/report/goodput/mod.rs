//! Puts each second of each CPU and GPU into one class, for `sreport cluster goodput`.
//!
//! An attempt's own record says which class its time is in (`attempt`). What no job held is divided
//! by a sweep over the period (`tally`), which also finds any time that jobs held beyond the capacity.

mod attempt;
mod kept;
mod tally;
mod timeline;

use std::collections::BTreeMap;
use std::time::Duration;

use attempt::{HeldTime, Loss, stopped_with_another, used_within};
pub use kept::kept_for_expedited;
use muster_proto::v1::{Allocation, GoodputView, PartitionConfig, Share};
use muster_slurm::curves::Curve;
use muster_slurm::shrink::lost_shares;
use muster_slurm::syntax::gres;
use muster_slurm::tres::Tres;
use muster_slurm::units::{JobId, Time};
use muster_slurm::usage::{Amounts, CPU, GPU, Period, has_goodput};
use tally::{Level, ResourceTally};
use timeline::{Span, length};

use super::{ClusterCapacity, held, seconds_within};
use crate::facts::{Job, JobRun, RunSize};
use crate::index::{JobDemand, gpu_groups};
use crate::state::State;

/// Call [`count`](Self::count) once for each attempt that was alive in the period, in any order, and
/// then [`finish`](Self::finish).
pub struct Goodput<'a> {
    state: &'a State,
    now: Time,
    asked: Period,
    /// The part of `asked` in which the cluster existed.
    period: Period,
    by_tres: BTreeMap<String, ResourceTally>,
    /// By node and GPU.
    shard_uses: BTreeMap<(String, u32), Vec<ShardUse>>,
    /// The heterogeneous jobs that lost a component, by their first component and their attempt.
    heterogeneous: BTreeMap<(JobId, u32), Loss>,
    /// The components that were stopped because another had ended. They share its loss.
    followers: Vec<Job>,
}

/// One attempt's time on a GPU that serves shards.
struct ShardUse {
    span: Span,
    loss: Loss,
    reservation: String,
}

impl<'a> Goodput<'a> {
    /// About the most memory that counting an attempt takes.
    pub const BYTES_PER_ATTEMPT: usize = 64;

    /// `asked` must end by `now`. `kept` has what [`kept_for_expedited`] gave over time.
    pub fn new(
        state: &'a State,
        now: Time,
        asked: Period,
        capacities: &[(Time, ClusterCapacity)],
        kept: &[(Time, Amounts)],
    ) -> Self {
        let founded = capacities.first().map_or(asked.until, |(time, _)| *time);
        let mut goodput = Self {
            state,
            now,
            asked,
            period: Period { since: asked.since.max(founded), ..asked },
            by_tres: BTreeMap::from([(CPU.into(), ResourceTally::default())]),
            shard_uses: BTreeMap::new(),
            heterogeneous: BTreeMap::new(),
            followers: Vec::new(),
        };
        for (capacity, from, to) in lasting(capacities) {
            goodput.add_capacity(capacity, from, to);
        }
        for (amounts, from, to) in lasting(kept) {
            let span = goodput.span(from, to);
            for (tres, amount) in classed(amounts) {
                goodput.tally(tres).add(Level::Kept, &span, amount);
            }
        }
        goodput
    }

    fn add_capacity(&mut self, capacity: &ClusterCapacity, from: Time, to: Time) {
        let span = self.span(from, to);
        for (level, amounts) in [
            (Level::Capacity, &capacity.all),
            (Level::OutOfService, &capacity.down),
            (Level::OutOfService, &capacity.powered_down),
        ] {
            classed(amounts).for_each(|(tres, amount)| self.tally(tres).add(level, &span, amount));
        }
        for (name, reserved) in capacity.reserved.iter().filter(|(_, it)| !it.ignores_jobs) {
            let span = self.span(from.max(reserved.start), to.min(reserved.end));
            for (tres, all) in classed(&reserved.all).filter(|_| !span.is_empty()) {
                let in_service = all.saturating_sub(reserved.down.get(tres).copied().unwrap_or(0));
                self.tally(tres).reserve(name, reserved.is_maintenance, &span, in_service);
            }
        }
    }

    pub fn count(&mut self, job: &Job) {
        let loss = Loss::of(job);
        match job.first_component() {
            Some(_) if stopped_with_another(job) => return self.followers.push(job.clone()),
            Some(first) if loss != Loss::None => {
                let known = self.heterogeneous.entry((first, job.attempt.number)).or_insert(loss);
                *known = loss.max(*known);
            }
            _ => {}
        }
        self.count_as(job, loss);
    }

    fn count_as(&mut self, job: &Job, loss: Loss) {
        let given = job.run().map(|run| (run, held(&run.allocation)));
        if let Some((run, amounts)) = &given {
            if job.is_imported() {
                self.count_elsewhere(job, run, amounts);
            }
            if self.is_own(job) {
                self.count_run(job, run, amounts, loss);
            }
        }
        if self.is_own(job) {
            self.count_wait(job, given.map(|(_, amounts)| amounts));
        }
    }

    /// Whether the job ran on the nodes that the log describes.
    fn is_own(&self, job: &Job) -> bool {
        !job.is_imported() || self.state.is_shadow()
    }

    fn end_of(&self, job: &Job) -> Time {
        job.end().map_or(self.now, |end| end.at)
    }

    /// Adds the time of an imported attempt for which the log has no capacity.
    fn count_elsewhere(&mut self, job: &Job, run: &JobRun, amounts: &Amounts) {
        let until = if self.is_own(job) { self.period.since } else { Time::FOR_EVER };
        let period = self.asked.within(Period { since: Time(0), until });
        let end = self.end_of(job);
        let paused_ms = run.suspension.total(end).as_millis() as u64;
        let seconds = seconds_within(run.started, end, paused_ms, period);
        for (tres, amount) in classed(amounts) {
            let imported = &mut self.tally(tres).classes.imported;
            *imported = imported.saturating_add(amount.saturating_mul(seconds));
        }
    }

    /// `left` is what the attempt had at last. What it had beyond that was lost with a node.
    fn count_run(&mut self, job: &Job, run: &JobRun, left: &Amounts, loss: Loss) {
        let period = self.period;
        let whole = self.span(run.started, self.end_of(job));
        if whole.is_empty() {
            return;
        }
        let mut times = BTreeMap::<String, HeldTime>::new();
        let mut frozen = run.suspension.frozen;
        run.each_size(self.end_of(job), |RunSize { allocation, start, end, paused }| {
            let suspended = paused.saturating_sub(frozen);
            frozen = frozen.saturating_sub(paused);
            let span = self.span(start, end);
            let without =
                |pause: Duration| seconds_within(start, end, pause.as_millis() as u64, period);
            let running_s = without(paused);
            let unsuspended_s = without(suspended).max(running_s);
            for (tres, amount) in classed(&held(allocation)) {
                // A suspended job gives up its CPUs, and keeps its GPUs.
                let (seconds, [system, system_left]) = match tres {
                    CPU => (unsuspended_s, [allocation, &*run.allocation].map(system_cpus)),
                    _ => (length(&span), [0, 0]),
                };
                let tally = self.tally(tres);
                tally.allocate(&job.spec.reservation, &span, seconds, amount + system);
                let remaining = left.get(tres).map_or(0, |left| amount.min(*left));
                tally.classes.fault += (amount - remaining + system - system_left) * seconds;
                let time = times.entry(tres.into()).or_default();
                time.all += (remaining + system_left) * seconds;
                time.running += remaining * running_s;
                time.frozen += remaining * (unsuspended_s - running_s);
            }
        });
        for (tres, time) in times {
            let of_model = |busy: u64| {
                busy.saturating_mul(left.get(&tres).copied().unwrap_or(0)) / left[GPU].max(1)
            };
            let used = match &*tres {
                CPU => used_within(job, Curve::Cpu, &whole),
                _ => used_within(job, Curve::Gpu, &whole).map(of_model),
            };
            loss.classify(&time, used, &mut self.tally(&tres).classes);
        }

        for share in &run.allocation.shares {
            self.note_shards(job, share, &whole, loss);
        }
        for node_loss in &run.losses {
            let span = self.span(run.started, Time(node_loss.at_ms));
            lost_shares(node_loss)
                .for_each(|share| self.note_shards(job, share, &span, Loss::Fault));
        }
    }

    fn note_shards(&mut self, job: &Job, share: &Share, span: &Span, loss: Loss) {
        if let Some(gpu) = share.shared_gpu.filter(|_| !span.is_empty()) {
            let reservation = job.spec.reservation.clone();
            let shard_use = ShardUse { span: span.clone(), loss, reservation };
            self.shard_uses.entry((share.node.clone(), gpu)).or_default().push(shard_use);
        }
    }

    /// Notes the wait of a job that needs several CPUs or GPUs at once. `given` is what it got.
    fn count_wait(&mut self, job: &Job, given: Option<Amounts>) {
        let eligible = match job.is_pending() {
            _ if !job.spec.reservation.is_empty() => None,
            true => self.state.eligibility(job).ok().map(|ready| ready.since),
            false => job.past_eligibility(),
        };
        let until = job.run().map(|run| run.started).or(job.end().map(|end| end.at));
        let span = eligible.map(|since| self.span(since, until.unwrap_or(self.now)));
        let Some(span) = span.filter(|span| !span.is_empty()) else { return };
        let partition = job.partitions().first().map_or("", String::as_str);
        let wanted = given.unwrap_or_else(|| self.requested(job, partition));
        if classed(&wanted).any(|(_, amount)| amount > 1) {
            for (tres, amount) in classed(&wanted) {
                self.tally(tres).wait(partition, &span, amount);
            }
        }
    }

    /// The least that a job asks for. An exclusive job asks for whole nodes.
    fn requested(&self, job: &Job, partition: &str) -> Amounts {
        let least =
            JobDemand::anywhere(&job.spec, &PartitionConfig::default(), self.state).totals();
        let asked = job.spec.resources.as_ref();
        let partition = self.state.layout().find_partition(partition);
        let whole = partition.filter(|_| asked.is_some_and(|asked| asked.exclusive));
        let cpus = least.cpus.max(whole.map_or(0, |it| it.widest.saturating_mul(least.nodes)));
        let model = asked.and_then(|asked| asked.gpus.as_ref()).map_or("", |gpus| &gpus.model);
        let mut amounts = gpus_of(model, least.gpus);
        amounts.insert(CPU.into(), cpus.into());
        amounts
    }

    /// A GPU is allocated while any job has a shard of it. Each second goes by the job that came first.
    fn count_shards(&mut self) {
        let layout = self.state.layout();
        for ((node, gpu), mut uses) in std::mem::take(&mut self.shard_uses) {
            let model = layout.find_node(&node).map(|node| layout.node(node)).and_then(|node| {
                let mut groups = node.gpus.iter().zip(gpu_groups(node));
                groups.find(|(_, indexes)| indexes.contains(&gpu)).map(|(group, _)| &*group.model)
            });
            let amounts = gpus_of(model.unwrap_or_default(), 1);
            uses.sort_by_key(|it| (it.span.start, it.span.end, it.loss));
            let mut counted_until = i64::MIN;
            for ShardUse { span, loss, reservation } in uses {
                let span = span.start.max(counted_until)..span.end;
                counted_until = counted_until.max(span.end);
                let seconds = length(&span);
                let time = HeldTime { all: seconds, running: seconds, frozen: 0 };
                for tres in amounts.keys() {
                    let tally = self.tally(tres);
                    tally.allocate(&reservation, &span, seconds, 1);
                    loss.classify(&time, None, &mut tally.classes);
                }
            }
        }
    }

    pub fn finish(mut self) -> GoodputView {
        for job in std::mem::take(&mut self.followers) {
            let whole = job.first_component().map(|first| (first, job.attempt.number));
            let loss = whole.and_then(|whole| self.heterogeneous.get(&whole));
            self.count_as(&job, loss.copied().unwrap_or(Loss::None));
        }
        self.count_shards();
        let vacancies = self.tally(CPU).vacancies();
        let by_tres = self.by_tres.into_iter().map(|(tres, mut tally)| {
            vacancies.iter().for_each(|span| tally.add(Level::Vacant, span, 1));
            (tres, tally.finish())
        });
        GoodputView { by_tres: by_tres.collect() }
    }

    fn tally(&mut self, tres: &str) -> &mut ResourceTally {
        self.by_tres.entry(tres.into()).or_default()
    }

    /// The seconds from one time to another that are within the period.
    fn span(&self, from: Time, to: Time) -> Span {
        second(from.max(self.period.since))..second(to.min(self.period.until))
    }
}

/// Each of some changes, which are in order, with when it began and when the next did.
fn lasting<T>(changes: &[(Time, T)]) -> impl Iterator<Item = (&T, Time, Time)> {
    let ends = changes.iter().skip(1).map(|(time, _)| *time).chain([Time::FOR_EVER]);
    changes.iter().zip(ends).map(|((from, value), to)| (value, *from, to))
}

fn second(time: Time) -> i64 {
    time.0.div_euclid(1000)
}

/// The CPUs and GPUs among some amounts.
fn classed(amounts: &Amounts) -> impl Iterator<Item = (&str, u64)> {
    let all = amounts.iter().map(|(tres, amount)| (tres.as_str(), *amount));
    all.filter(|(tres, amount)| has_goodput(tres) && *amount > 0)
}

/// The CPUs that `--core-spec` keeps from all jobs.
fn system_cpus(allocation: &Allocation) -> u64 {
    allocation.shares.iter().map(|share| share.system_cpus.len() as u64).sum()
}

fn gpus_of(model: &str, count: u32) -> Amounts {
    let mut tres = Tres::default();
    tres.add_gres(gres::GPU, model, count.into());
    tres.named().map(|(name, _)| (name.to_owned(), count.into())).collect()
}
