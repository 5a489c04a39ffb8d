//! Numbers a step's tasks.

use muster_proto::v1::StepShare;
use muster_slurm::cost::{Work, charge};

use crate::facts::JobRun;

/// Puts the parts in the job's order, and numbers their tasks `plane` at a time. If `places` is not
/// empty, it has the index of each rank's node among the job's.
pub(super) fn assign(parts: &mut [StepShare], run: &JobRun, plane: u32, places: &[usize]) {
    let place = |part: &StepShare| run.place_of(&part.share.as_ref()?.node);
    let tasks = |part: &StepShare| part.share.as_ref().map_or(0, |share| share.tasks as usize);
    parts.sort_by_cached_key(place);
    let mut unranked = 0..parts.iter().map(tasks).sum::<usize>() as u32;
    charge(Work::Item, unranked.len());
    if !places.is_empty() {
        let mut ranks = vec![Vec::new(); run.allocation.shares.len()];
        places.iter().zip(unranked).for_each(|(place, rank)| ranks[*place].push(rank));
        ranks.retain(|ranks| !ranks.is_empty());
        return parts.iter_mut().zip(ranks).for_each(|(part, ranks)| part.ranks = ranks);
    }
    let turn = if plane == 0 { usize::MAX } else { plane as usize };
    let mut open = Vec::from_iter(parts);
    while !open.is_empty() {
        open.retain_mut(|part| {
            let room = tasks(part) - part.ranks.len();
            part.ranks.extend(unranked.by_ref().take(room.min(turn)));
            room > turn
        });
    }
}
