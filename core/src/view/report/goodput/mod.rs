//! Puts each second of each CPU and GPU into one class, for `sreport cluster goodput`.
//!
//! An attempt's own record says which class its time is in (`attempt`). What no job held is divided
//! by a sweep over the period (`tally`), which also finds any time that jobs held beyond the capacity.

mod attempt;
mod tally;
mod timeline;

use std::collections::BTreeMap;
use std::time::Duration;

use attempt::{HeldTime, Loss, used_within};
use muster_proto::v1::{GoodputView, PartitionConfig};
use muster_slurm::curves::Curve;
use muster_slurm::syntax::gres;
use muster_slurm::tres::Tres;
use muster_slurm::units::Time;
use muster_slurm::usage::{Amounts, CPU, GPU, Period, has_goodput};
use tally::{Level, ResourceTally};
use timeline::{Span, length};

use super::{ClusterCapacity, held, seconds_within};
use crate::facts::{Job, JobRun};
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

    /// `asked` must end by `now`. Each of `capacities`, which are in order, lasts until the next.
    pub fn new(
        state: &'a State,
        now: Time,
        asked: Period,
        capacities: &[(Time, ClusterCapacity)],
    ) -> Self {
        let founded = capacities.first().map_or(asked.until, |(time, _)| *time);
        let mut goodput = Self {
            state,
            now,
            asked,
            period: Period { since: asked.since.max(founded), ..asked },
            by_tres: BTreeMap::from([(CPU.into(), ResourceTally::default())]),
            shard_uses: BTreeMap::new(),
        };
        let ends = capacities.iter().skip(1).map(|(time, _)| *time).chain([asked.until]);
        for ((from, capacity), to) in capacities.iter().zip(ends) {
            goodput.add_capacity(capacity, *from, to);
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
        let given = job.run().map(|run| (run, held(&run.allocation)));
        if let Some((run, amounts)) = &given {
            self.count_run(job, run, amounts);
        }
        if self.is_own(job) {
            self.count_wait(job, given.map(|(_, amounts)| amounts));
        }
    }

    /// Whether the job ran on the nodes that the log describes.
    fn is_own(&self, job: &Job) -> bool {
        !job.is_imported() || self.state.is_shadow()
    }

    fn count_run(&mut self, job: &Job, run: &JobRun, amounts: &Amounts) {
        let end = job.end().map_or(self.now, |end| end.at);
        let period = self.period;
        let seconds_without = |pause: Duration, period| {
            seconds_within(run.started, end, pause.as_millis() as u64, period)
        };
        let paused = run.suspension.total(end);
        if job.is_imported() {
            let elsewhere = match self.is_own(job) {
                true => self.asked.within(Period { since: Time(0), until: period.since }),
                false => self.asked,
            };
            for (tres, amount) in classed(amounts) {
                let imported = &mut self.tally(tres).classes.imported;
                let more = amount.saturating_mul(seconds_without(paused, elsewhere));
                *imported = imported.saturating_add(more);
            }
        }
        let span = self.span(run.started, end);
        if span.is_empty() || !self.is_own(job) {
            return;
        }

        let suspended = paused.saturating_sub(run.suspension.frozen);
        let running_s = seconds_without(paused, period);
        let unsuspended_s = seconds_without(suspended, period).max(running_s);
        let shares = &run.allocation.shares;
        let system_cpus: u64 = shares.iter().map(|share| share.system_cpus.len() as u64).sum();
        let loss = Loss::of(job);
        for (tres, amount) in classed(amounts) {
            // A suspended job gives up its CPUs, and keeps its GPUs.
            let (taken, taken_s, used) = match tres {
                CPU => (amount + system_cpus, unsuspended_s, used_within(job, Curve::Cpu, &span)),
                _ => {
                    let busy = used_within(job, Curve::Gpu, &span);
                    let share = |busy: u64| busy.saturating_mul(amount) / amounts[GPU].max(amount);
                    (amount, length(&span), busy.map(share))
                }
            };
            let running = amount * running_s;
            let frozen = amount * (unsuspended_s - running_s);
            let tally = self.tally(tres);
            tally.allocate(&job.spec.reservation, &span, taken_s, taken);
            let time = HeldTime { all: taken * taken_s, running, frozen, used };
            loss.classify(&time, &mut tally.classes);
        }
        for (node, gpu) in shares.iter().filter_map(|it| Some((it.node.clone(), it.shared_gpu?))) {
            let reservation = job.spec.reservation.clone();
            let shard_use = ShardUse { span: span.clone(), loss, reservation };
            self.shard_uses.entry((node, gpu)).or_default().push(shard_use);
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
                let time = HeldTime { all: seconds, running: seconds, frozen: 0, used: None };
                for tres in amounts.keys() {
                    let tally = self.tally(tres);
                    tally.allocate(&reservation, &span, seconds, 1);
                    loss.classify(&time, &mut tally.classes);
                }
            }
        }
    }

    pub fn finish(mut self) -> GoodputView {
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

fn second(time: Time) -> i64 {
    time.0.div_euclid(1000)
}

/// The CPUs and GPUs among some amounts.
fn classed(amounts: &Amounts) -> impl Iterator<Item = (&str, u64)> {
    let all = amounts.iter().map(|(tres, amount)| (tres.as_str(), *amount));
    all.filter(|(tres, amount)| has_goodput(tres) && *amount > 0)
}

fn gpus_of(model: &str, count: u32) -> Amounts {
    let mut tres = Tres::default();
    tres.add_gres(gres::GPU, model, count.into());
    tres.named().map(|(name, _)| (name.to_owned(), count.into())).collect()
}
