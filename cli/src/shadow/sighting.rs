//! What one look at Slurm shows of its jobs. `squeue` has those that are live, and `sacct` has the final
//! record of each attempt that has ended.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use jiff::tz::TimeZone;
use muster_core::facts::Job;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::{Hold, ImportedJob, JobState};
use muster_slurm::syntax::number;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};

use super::log::ShadowLog;
use crate::import::{self, KnownWorkDirs, SacctJobs, SacctRow, SacctRows, UidsByName};

/// One attempt of a job, as one of Slurm's commands showed it.
#[derive(Clone, Default)]
pub struct Sighting {
    /// Its state may be a live one.
    pub job: ImportedJob,
    pub is_accounted: bool,
    pub hold: Hold,
    pub throttle: u32,
    /// As `squeue` prints it.
    pub dependency: String,
}

impl Sighting {
    pub fn id(&self) -> JobId {
        JobId(self.job.attempt.unwrap_or_default().job)
    }

    pub fn submitted(&self) -> Time {
        Time(self.job.submit_ms)
    }

    pub fn is_live(&self) -> bool {
        [JobState::Pending, JobState::Running, JobState::Suspended].contains(&self.job.state())
    }

    /// A job that is completing has neither an end nor a live state.
    pub fn end(&self) -> Option<Time> {
        let has_ended = !self.is_live() && self.job.state() != JobState::Completing;
        has_ended.then_some(Time(self.job.end_ms))
    }

    pub fn part(&self) -> Option<(JobId, TaskSet)> {
        let part = self.job.tasks.as_ref()?;
        Some((JobId(part.array), TaskSet::from_ranges(&part.ranges)?))
    }

    /// Stands in for the record of a job that is live in the log, and has ended in Slurm.
    fn of_logged(job: &Job, state: JobState, end: Time) -> Self {
        let run = job.running();
        let job = ImportedJob {
            attempt: Some(job.attempt.into()),
            owner: Some((*job.owner).clone()),
            spec: Some(job.whole_spec()),
            tasks: job.part.as_deref().map(Into::into),
            submit_ms: job.submitted.0,
            eligible_ms: job.eligible.map(|time| time.0),
            start_ms: run.map(|run| run.started.0),
            allocation: run.map(|run| (*run.allocation).clone()),
            end_ms: end.0,
            state: state.into(),
            ..ImportedJob::default()
        };
        Self { job, ..Self::default() }
    }
}

/// Reads the table of `SlurmCommands::queue`. A row that cannot be read is left out with a warning.
pub fn of_queue(log: &mut ShadowLog, table: &str) -> Result<Vec<Sighting>> {
    let directories = KnownWorkDirs::default();
    let mut rows = SacctRows::new(table.as_bytes(), TimeZone::UTC, &directories)?;
    let mut uids = UidsByName::new();
    let mut all = Vec::new();
    while let Some(row) = rows.read_next().transpose() {
        match row.and_then(|row| queued(row, &mut uids)) {
            Ok(sighting) => all.push(sighting),
            Err(cause) => log.warn(format!("a row of squeue is left out: {}", cause.root_cause())),
        }
    }
    Ok(all)
}

fn queued(mut row: SacctRow, uids: &mut UidsByName) -> Result<Sighting> {
    // The start of a job without nodes is a forecast, and `NONE` is the end of a job without a limit.
    let has_nodes = !row.text("NodeList").is_empty();
    row.clear(|column, value| match column {
        "Start" if !has_nodes => true,
        "End" if value == "NONE" => true,
        _ => ["N/A", "(null)"].contains(&value),
    });
    let id = row.read("JobIDRaw", number)?.context("it has no id")?;
    let mut job = import::without_end(id, &row, None, 0, uids)?;
    let state = match row.text("State") {
        "COMPLETING" | "STAGE_OUT" | "REQUEUED" => JobState::Completing,
        "SUSPENDED" => JobState::Suspended,
        "RESIZING" => JobState::Running,
        _ => match import::ending(&row)? {
            Some((state, _, end_ms)) => {
                job.end_ms = end_ms;
                state
            }
            None if has_nodes => JobState::Running,
            None => JobState::Pending,
        },
    };
    job.set_state(state);
    let spec = job.spec.get_or_insert_default();
    if row.text("BatchFlag") != "0" {
        spec.set_kind(JobKind::Batch);
    }
    spec.resources.get_or_insert_default().exclusive = row.text("OverSubscribe") == "NO";
    let hold = match (state, job.priority, row.text("Reason")) {
        (JobState::Pending, Some(0), _) if row.text("State") == "SPECIAL_EXIT" => Hold::SpecialExit,
        (JobState::Pending, Some(0), "JobHeldUser") => Hold::User,
        (JobState::Pending, Some(0), _) => Hold::Admin,
        _ => Hold::None,
    };
    let throttle = row.text("JobID").trim_end_matches(']').split_once('%');
    let throttle = throttle.and_then(|(_, most)| number(most)).unwrap_or(0);
    let dependency = row.text("Dependency").into();
    Ok(Sighting { job, is_accounted: false, hold, throttle, dependency })
}

/// Reads the attempts that have ended from the table of `SlurmCommands::accounting`.
pub fn of_accounting(log: &mut ShadowLog, table: &str) -> Result<Vec<Sighting>> {
    let directories = KnownWorkDirs::default();
    let mut jobs = SacctJobs::new(SacctRows::new(table.as_bytes(), TimeZone::UTC, &directories)?)?;
    jobs.marks_components = true;
    let mut all = Vec::new();
    while let Some(read) = jobs.read_next().transpose() {
        match read {
            Ok((_, job)) => all.push(Sighting { job, is_accounted: true, ..Sighting::default() }),
            Err(cause) => log.warn(format!("a row of sacct is left out: {}", cause.root_cause())),
        }
    }
    let mut counts = BTreeMap::new();
    for part in all.iter().filter_map(|it| it.job.spec.as_ref()?.component) {
        let count = counts.entry(part.first).or_insert(0);
        *count = part.count.max(*count);
    }
    for part in all.iter_mut().filter_map(|it| it.job.spec.as_mut()?.component.as_mut()) {
        part.count = counts[&part.first];
    }
    Ok(all)
}

/// Each job's attempts that have not ended in the log, oldest first.
#[derive(Default)]
pub struct SightingsByJob(pub BTreeMap<JobId, Vec<Sighting>>);

impl SightingsByJob {
    /// Where both commands show an attempt, `sacct` counts, since it was asked later.
    pub fn new(log: &ShadowLog, accounted: &[Sighting], queued: &[Sighting]) -> Self {
        let is_new = |it: &Sighting| {
            log.ended.get(&it.id()).is_none_or(|last| last.submitted < it.submitted())
        };
        let mut jobs = BTreeMap::<_, Vec<Sighting>>::new();
        for sighting in accounted.iter().filter(|it| is_new(it)) {
            jobs.entry(sighting.id()).or_default().push(sighting.clone());
        }
        for attempts in jobs.values_mut() {
            attempts.sort_by_key(Sighting::submitted);
            attempts.dedup_by_key(|attempt| attempt.submitted());
        }
        // `sacct` begins a new record when a job is resized, and `squeue` keeps the first `Submit`.
        for sighting in queued.iter().filter(|it| it.is_live() || is_new(it)) {
            let attempts = jobs.entry(sighting.id()).or_default();
            let follows = |last: &Sighting| {
                last.submitted() < sighting.submitted()
                    || sighting.is_live() && last.job.state() == JobState::Requeued
            };
            if attempts.last().is_none_or(follows) {
                attempts.push(sighting.clone());
            }
        }
        Self(jobs)
    }

    /// Adds an end for each attempt that is live in the log, and that Slurm has left behind with no record
    /// so far. The sightings must be those of the present.
    pub fn add_unrecorded_ends(&mut self, log: &ShadowLog) {
        let pending = self.0.values().flatten().filter(|it| it.job.state() == JobState::Pending);
        let mut pending_tasks = BTreeMap::<_, TaskSet>::new();
        for (array, tasks) in pending.filter_map(Sighting::part) {
            pending_tasks.entry(array).or_default().add(&tasks);
        }
        for job in log.state.jobs(..) {
            // `squeue` lists a pending task that has an id of its own together with its array.
            let is_listed = job.part.as_ref().is_some_and(|part| {
                let listed = pending_tasks.get(&part.array);
                listed.is_some_and(|listed| listed.common(&part.tasks).next().is_some())
            });
            let next = self.0.get(&job.id()).and_then(|attempts| attempts.first());
            let (state, end) = match (next, job.running()) {
                (None, None) if is_listed => continue,
                (None, _) if is_listed => (JobState::Requeued, log.state.now()),
                (None, _) => (JobState::Cancelled, log.state.now()),
                (Some(next), Some(run)) if next.is_live() && next.submitted() > run.started => {
                    (JobState::Requeued, next.submitted())
                }
                (Some(_), _) => continue,
            };
            self.0.entry(job.id()).or_default().insert(0, Sighting::of_logged(job, state, end));
        }
    }

    /// The jobs that have ended and have no record in `sacct`, each with its end.
    pub fn unaccounted(&self) -> Vec<(JobId, Time)> {
        let all = self.0.values().flatten().filter(|it| !it.is_accounted);
        all.filter_map(|it| Some((it.id(), it.end()?))).collect()
    }
}
