//! Imports the jobs that another scheduler ran, and its balances. An attempt is never imported
//! twice.

mod balances;
mod charge;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(in crate::decide) use charge::{half_life, mean_remainder};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{AttemptId, Import, Imported, ImportedJob, JobState, Refusal, reply};
use muster_slurm::associations::ROOT;
use muster_slurm::limits::{IMPORTED_JOB_BYTES, JOBS_PER_COMMAND};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};
use prost::Message;

use crate::decide::history::EndedJobs;
use crate::decide::select::CommandContext;
use crate::decide::{Decision, sizes};
use crate::facts::Job;
use crate::state::State;

/// The other scheduler's clock may be this far ahead.
const SKEW: Duration = Duration::from_mins(5);

/// Tells apart attempts with the same job id. They may belong to different jobs, since Slurm reuses
/// ids.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct AttemptIdentity {
    uid: u32,
    start: Option<Time>,
    end: Time,
    state: JobState,
}

impl AttemptIdentity {
    fn of_imported(job: &ImportedJob) -> Self {
        let uid = job.owner.as_ref().map_or(0, |owner| owner.uid);
        Self { uid, start: job.start_ms.map(Time), end: Time(job.end_ms), state: job.state() }
    }

    fn of_known(job: &Job) -> Self {
        let start = job.run().map(|run| run.started);
        let end = job.end().map(|end| end.at).unwrap_or_default();
        Self { uid: job.owner.uid, start, end, state: job.state() }
    }
}

pub(in crate::decide) fn import(
    CommandContext { state, past, .. }: CommandContext,
    Import { jobs, last_job, only_check, usage_since_ms, balances }: Import,
) -> Result<Decision, Refusal> {
    if let Some(balances) = balances {
        return match jobs.is_empty() {
            true => balances::import(state, balances, only_check),
            false => Err(refuse_with(Code::InvalidImport, "it has both jobs and balances")),
        };
    }
    if jobs.len() > JOBS_PER_COMMAND || last_job >= u32::MAX.into() {
        let detail = format!("it takes {JOBS_PER_COMMAND} jobs at once, with ids of 32 bits");
        return Err(refuse_with(Code::TooLarge, detail));
    }
    let mut events = Vec::new();
    let mut counts = Imported::default();
    let mut attempts = BTreeMap::new();
    let mut next = state.next_job_id().0;
    for mut job in jobs {
        let id = JobId(job.attempt.unwrap_or_default().job);
        let invalid = |cause: &str| refuse_with(Code::InvalidImport, format!("job {id} {cause}"));
        check(state, id, &job).map_err(|cause| invalid(&cause))?;
        if state.job(id).or(past.jobs.get(&id)).is_some_and(|job| !job.is_imported()) {
            return Err(invalid("has the id of a job that was submitted here"));
        }
        let (count, known) = attempts.entry(id).or_insert_with(|| known_attempts(past, id));
        if !known.insert(AttemptIdentity::of_imported(&job)) {
            counts.known += 1;
            continue;
        }
        job.attempt = Some(AttemptId { job: id.0, attempt: *count });
        *count += 1;
        // The history finds a period's jobs by their lives, which begin at their submission.
        job.submit_ms = job.submit_ms.min(job.start_ms.unwrap_or(i64::MAX));
        let is_closed = |start| state.closed_periods().cover(Time(start), Time(job.end_ms));
        counts.in_closed_period += u32::from(job.start_ms.is_some_and(is_closed));
        counts.without_association += u32::from(!associate(state, &mut job));
        let caveats = charge::charge(state, &mut job, Time(usage_since_ms));
        counts.without_qos += u32::from(caveats.lacks_qos);
        counts.roughly_billed += u32::from(caveats.is_roughly_billed);
        counts.counted_already += u32::from(caveats.is_counted_already);
        counts.added += 1;
        next = next.max(id.0 + 1);
        events.push(Kind::JobImported(Box::new(job)));
    }
    events.extend((last_job >= next).then_some(Kind::JobIdsTaken(last_job)));
    events.retain(|_| !only_check);
    Ok(Decision { events, result: reply::Result::Imported(counts) })
}

/// Fills in the association and the charge of a job that a shadow has seen.
pub fn settle_import(state: &State, job: &mut ImportedJob) {
    associate(state, job);
    charge::charge(state, job, Time(0));
}

/// The number of attempts with this id in the history, and their identities.
fn known_attempts(past: &EndedJobs, id: JobId) -> (u32, BTreeSet<AttemptIdentity>) {
    let attempts = past.imported.get(&id).map_or(&[][..], Vec::as_slice);
    (attempts.len() as u32, attempts.iter().map(|job| AttemptIdentity::of_known(job)).collect())
}

fn check(state: &State, id: JobId, job: &ImportedJob) -> Result<(), String> {
    use JobState::*;
    let spec = job.spec.as_ref().filter(|_| job.owner.is_some()).ok_or("lacks a part")?;
    sizes::check_spec(spec).map_err(|refusal| format!("is too large: {}", refusal.detail))?;
    let has_tasks = |part: &muster_proto::v1::Tasks| {
        TaskSet::from_ranges(&part.ranges).is_some_and(|tasks| !tasks.is_empty())
    };
    let is_live = [Unspecified, Pending, Running, Completing, Suspended, SpecialExit];
    let faults = [
        (!(1..u32::MAX.into()).contains(&id.0), "has an id that is out of range"),
        (!spec.mail_attachment.is_empty(), "names an attachment"),
        (!spec.former_mail_attachments.is_empty(), "names an attachment"),
        (is_live.contains(&job.state()), "has not ended"),
        (!job.tasks.iter().all(has_tasks), "is a part of an array with no task"),
        (job.start_ms.is_some() != job.allocation.is_some(), "has a start or nodes, and not both"),
        (
            job.submit_ms.min(job.end_ms) < 0 || job.start_ms.is_some_and(|it| it < 0),
            "is from before 1970",
        ),
        (job.start_ms > Some(job.end_ms), "ends before it starts"),
        (Time(job.end_ms) > state.now() + SKEW, "ends in the future; is the time zone right?"),
        (job.encoded_len() > IMPORTED_JOB_BYTES, "has too many CPUs or steps"),
    ];
    faults.iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, cause)| Err((*cause).to_owned()))
}

/// Sets the job's association, and returns whether one was found. As in Slurm, the usage of a user
/// who has left an account stays with the account.
fn associate(state: &State, job: &mut ImportedJob) -> bool {
    let (Some(spec), Some(owner)) = (&mut job.spec, &job.owner) else { return false };
    let directory = state.directory();
    let find = |partition: &str| directory.find(&spec.account, &owner.name, partition);
    let users = spec.partitions.first().and_then(|partition| find(partition)).or_else(|| find(""));
    let accounts = || directory.own(&spec.account).filter(|_| spec.account != ROOT);
    let association = users.filter(|_| !owner.name.is_empty()).or_else(accounts);
    spec.association = association.map_or(0, |association| association.id);
    spec.association != 0
}
