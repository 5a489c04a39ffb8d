//! Searches a long list of jobs, and cuts one page from the result.

use std::collections::BTreeMap;

use muster_proto::v1::{Excerpt, JobState, Refusal};
use muster_slurm::limits::{JOBS_EXPLAINED, NAME_BYTES};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::Attempt;

use crate::facts::Job;

pub struct JobSearch(Excerpt);

impl JobSearch {
    pub fn new(excerpt: Excerpt) -> Result<Self, Refusal> {
        if excerpt.search.len() > NAME_BYTES || excerpt.why && excerpt.count > JOBS_EXPLAINED {
            let detail = format!(
                "a search may have {NAME_BYTES} bytes, and {JOBS_EXPLAINED} jobs may be explained"
            );
            return Err(refuse_with(Code::TooLarge, detail));
        }
        Ok(Self(excerpt))
    }

    pub fn finds(&self, job: &Job) -> bool {
        self.0.search.split_whitespace().all(|word| has(job, word))
    }

    pub fn explains(&self) -> bool {
        self.0.why
    }

    /// Cuts `jobs` to the requested page, newest first. Returns how many jobs there were in each
    /// state, keyed by the state's number.
    pub fn cut<T>(
        &self,
        jobs: &mut BTreeMap<Attempt, T>,
        state: fn(&T) -> JobState,
    ) -> BTreeMap<i32, u64> {
        let skip = u64::from(self.0.skip);
        let count = u64::from(self.0.count);
        let mut found = BTreeMap::new();
        for (place, (attempt, job)) in (0..).zip(std::mem::take(jobs).into_iter().rev()) {
            *found.entry(state(&job).into()).or_default() += 1;
            jobs.extend((skip..skip + count).contains(&place).then_some((attempt, job)));
        }
        found
    }
}

fn has(job: &Job, word: &str) -> bool {
    let comment = job.labels.comment();
    let shares = job.run().into_iter().flat_map(|run| &run.allocation.shares);
    let texts = [&comment, &job.spec.account, &job.owner.name].into_iter();
    let texts = texts.chain(job.partitions()).chain(shares.map(|share| &share.node));
    let mut texts = texts.map(String::as_str).chain([job.labels.name()]);
    word.parse().is_ok_and(|id| [job.id().0, job.submitted_id().0].contains(&id))
        || texts.any(|text| {
            text.as_bytes()
                .windows(word.len())
                .any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
        })
}
