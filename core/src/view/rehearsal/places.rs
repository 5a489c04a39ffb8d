//! Each waiting job's place in its queue, and which jobs the commands move.
//!
//! Partitions that share nodes count as one queue, since their jobs compete in one order.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap, HashSet};

use muster_proto::v1::affected_jobs::Effect;
use muster_slurm::units::JobId;

use super::RehearsalHost;
use super::prospects::Prospects;
use super::report::{PlaceChange, RehearsalReport};
use crate::facts::Job;
use crate::state::State;

struct QueuedJob<'a> {
    job: &'a Job,
    /// The partition in which its turn comes first.
    partition: &'a str,
    /// One more than the jobs and tasks ahead of it.
    place: u64,
}

/// Reports the jobs whose places differ.
pub(super) fn compare<H: RehearsalHost>(
    before: &Prospects<H>,
    after: &Prospects<H>,
    report: &mut RehearsalReport,
) -> Result<(), H::Error> {
    let branch = after.branch;
    // A task that is split off in one branch may have the id of another task in the other.
    let first_new_id = branch.privacy.state.next_job_id();
    for partitions in competing_partitions(&branch.state) {
        let old = line_up(before, &partitions)?;
        let new = line_up(after, &partitions)?;
        let ids = new.iter().map(|queued| queued.job.id());
        let staying = HashSet::<JobId>::from_iter(ids.filter(|id| *id < first_new_id));
        let old = old.iter().filter(|queued| staying.contains(&queued.job.id())).enumerate();
        let old = HashMap::<_, _>::from_iter(old.map(|(rank, it)| (it.job.id(), (rank, it.place))));
        let both = new.iter().filter_map(|queued| Some((queued, old.get(&queued.job.id())?)));
        for (rank, (queued, (old_rank, old_place))) in both.enumerate() {
            branch.host.proceed()?;
            let places = PlaceChange { before: *old_place, after: queued.place };
            let job = branch.name(queued.job);
            let partition = queued.partition;
            match (rank.cmp(old_rank), places.after.cmp(&places.before)) {
                (Ordering::Less, _) => report.add_move(Effect::Overtaking, partition, job, places),
                (Ordering::Greater, _) => {
                    report.add_move(Effect::Overtaken, partition, job, places)
                }
                (Ordering::Equal, Ordering::Less) => report.count(Effect::MovedUp, &job),
                (Ordering::Equal, Ordering::Greater) => report.count(Effect::MovedBack, &job),
                (Ordering::Equal, Ordering::Equal) => {}
            }
        }
    }
    Ok(())
}

/// The names of the partitions, in sets that have no node in common with each other.
fn competing_partitions(state: &State) -> Vec<Vec<&str>> {
    let layout = state.layout();
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for (partition, pool) in layout.partitions().iter().zip(layout.pools()) {
        names.entry(pool).or_default().push(&*partition.config.name);
    }
    names.into_values().collect()
}

/// The jobs of these partitions, in the order in which the scheduler tries them.
fn line_up<'a, H: RehearsalHost>(
    prospects: &Prospects<'a, H>,
    partitions: &[&str],
) -> Result<Vec<QueuedJob<'a>>, H::Error> {
    let state = &prospects.branch.state;
    let mut turns = Vec::new();
    for partition in partitions.iter().filter_map(|name| state.layout().find_partition(name)) {
        for (group, ranks) in state.queue(partition).groups() {
            for rank in ranks.iter().filter(|rank| !prospects.is_stuck(rank.job)) {
                prospects.branch.host.proceed()?;
                let turn = rank.turn(state, Some(&prospects.priorities), partition, group);
                turns.extend(turn.map(|turn| (turn, partition)));
            }
        }
    }
    turns.sort_unstable_by_key(|(turn, _)| *turn);
    let mut seen = HashSet::new();
    let mut next_place = 1;
    let firsts = turns.into_iter().filter(|(turn, _)| seen.insert(turn.rank.job));
    let queued = firsts.filter_map(|(turn, partition)| {
        let job = state.job(turn.rank.job)?;
        let place = next_place;
        next_place += u64::from(job.task_count());
        Some(QueuedJob { job, partition: &partition.config.name, place })
    });
    Ok(queued.collect())
}
