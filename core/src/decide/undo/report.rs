//! The lines of a plan. They stay few, however many jobs or records the plan has.

use std::collections::BTreeMap;

use muster_slurm::syntax::array;

use crate::facts::Job;
use crate::policy::privacy::PrivacyFilter;

/// How many steps a plan lists, and how many jobs one line names.
const STEPS_LISTED: usize = 50;
const JOBS_NAMED: usize = 10;

/// What an undo will do, and what it will not.
#[derive(Default)]
pub(super) struct UndoReport {
    steps: Vec<String>,
    step_count: usize,
    /// For each cause, the first jobs that it applies to, and how many those are in all.
    losses: BTreeMap<String, (Vec<String>, usize)>,
    notes: Vec<String>,
}

impl UndoReport {
    pub fn step(&mut self, line: impl FnOnce() -> String) {
        self.steps.extend((self.step_count < STEPS_LISTED).then(line));
        self.step_count += 1;
    }

    /// Notes that a job stays as it is. A job that the reader may not see is only counted.
    pub fn lose(&mut self, privacy: &PrivacyFilter, job: &Job, cause: impl Into<String>) {
        let (named, count) = self.losses.entry(cause.into()).or_default();
        if named.len() < JOBS_NAMED && privacy.sees_job(job) {
            named.push(job_id(job));
        }
        *count += 1;
    }

    pub fn note(&mut self, loss: impl Into<String>) {
        self.notes.push(loss.into());
    }

    pub fn steps(&self) -> Vec<String> {
        let more = self.step_count - self.steps.len();
        self.steps.iter().cloned().chain((more > 0).then(|| format!("and {more} more"))).collect()
    }

    pub fn losses(&self) -> Vec<String> {
        let line = |(cause, (named, count)): (&String, &(Vec<String>, usize))| {
            let jobs = match (named.join(", "), count - named.len()) {
                (only, 0) if *count == 1 => format!("job {only}"),
                (all, 0) => format!("jobs {all}"),
                (none, 1) if none.is_empty() => "a job of another user".into(),
                (none, _) if none.is_empty() => format!("{count} jobs of other users"),
                (some, more) => format!("jobs {some} and {more} more"),
            };
            format!("{jobs}: {cause}")
        };
        self.losses.iter().map(line).chain(self.notes.iter().cloned()).collect()
    }
}

/// Such as `job 7_[1-3] ("fit", of alice)`.
pub(super) fn describe(privacy: &PrivacyFilter, job: &Job) -> String {
    match privacy.sees_job(job) {
        true => format!("job {} ({:?}, of {})", job_id(job), job.labels.name(), job.owner.name),
        false => "a job of another user".into(),
    }
}

fn job_id(job: &Job) -> String {
    const LONGEST: usize = 64;
    let Some(part) = &job.part else { return job.id().to_string() };
    match (part.tasks.only(), array::format(&part.tasks)) {
        (Some(task), _) => format!("{}_{task}", part.array),
        (None, tasks) if tasks.len() <= LONGEST => format!("{}_[{tasks}]", part.array),
        (None, tasks) => format!("{}_[{tasks:.LONGEST$}...]", part.array),
    }
}
