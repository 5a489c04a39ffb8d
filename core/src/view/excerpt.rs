//! A part of a long list of jobs, for a reader who searches and turns pages.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_proto::v1::{Excerpt, Refusal};

use crate::limits::{JOBS_EXPLAINED, NAME_BYTES};
use crate::refusal::{Code, refuse_with};
use crate::state::Job;
use crate::units::Attempt;

/// Leaves the jobs that the excerpt asks for. Gives how many its search found, by the number of their state.
pub fn excerpt(
    jobs: &mut BTreeMap<Attempt, Arc<Job>>,
    Excerpt { search, skip, count, why }: &Excerpt,
) -> Result<BTreeMap<i32, u64>, Refusal> {
    if search.len() > NAME_BYTES || *why && *count > JOBS_EXPLAINED {
        let detail = format!(
            "a search may have {NAME_BYTES} bytes, and {JOBS_EXPLAINED} jobs may be explained"
        );
        return Err(refuse_with(Code::TooLarge, detail));
    }
    let (words, mut found) = (Vec::from_iter(search.split_whitespace()), BTreeMap::new());
    let newest_first = std::mem::take(jobs).into_iter().rev();
    let wanted = u64::from(*skip)..u64::from(*skip) + u64::from(*count);
    for (place, (attempt, job)) in
        (0..).zip(newest_first.filter(|(_, job)| words.iter().all(|word| has(job, word))))
    {
        *found.entry(job.state().into()).or_default() += 1;
        jobs.extend(wanted.contains(&place).then_some((attempt, job)));
    }
    Ok(found)
}

fn has(job: &Job, word: &str) -> bool {
    let (spec, shares) = (&job.spec, job.run().into_iter().flat_map(|run| &run.allocation.shares));
    let texts = [&spec.name, &spec.comment, &spec.account, &job.owner.name].into_iter();
    let mut texts = texts.chain(job.partitions()).chain(shares.map(|share| &share.node));
    word.parse().is_ok_and(|id| [job.id().0, job.family().0].contains(&id))
        || texts.any(|text| {
            text.as_bytes()
                .windows(word.len())
                .any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
        })
}
